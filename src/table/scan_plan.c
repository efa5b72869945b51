/*
 * scan_plan.c
 *	  Packs a ScanPlan into nodes that the server can copy, and unpacks it.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "nodes/pathnodes.h"

#include "compat.h"
#include "table/scan_plan.h"

void
scan_plan_store(const ScanPlan *plan, CustomScan *node)
{
	bytea *facts = palloc(VARHDRSZ + sizeof(ScanFacts));

	SET_VARSIZE(facts, VARHDRSZ + sizeof(ScanFacts));
	memcpy(VARDATA(facts), &plan->facts, sizeof(ScanFacts));
	node->custom_private =
		list_make5(makeConst(BYTEAOID, -1, InvalidOid, -1, PointerGetDatum(facts), false, false),
				   plan->init_params, plan->init_plans, plan->group_operators,
				   list_make2(plan->index_columns, plan->index_sources));
	node->custom_exprs =
		list_make3(list_make4(plan->vector, plan->distance, plan->query, plan->limit),
				   list_make5(plan->shared_quals, plan->query_quals, plan->range_quals,
							  plan->gating_quals, plan->index_quals),
				   list_make4(plan->page, plan->order, plan->groups, plan->recheck_quals));
}

void
scan_plan_update(const ScanFacts *facts, CustomScan *node)
{
	Const *stored = linitial_node(Const, node->custom_private);

	memcpy(VARDATA(DatumGetPointer(stored->constvalue)), facts, sizeof(ScanFacts));
}

/* Undo the planner's last step, which made the expressions refer to the scan tuple. */
static Node *
expand_scan_columns(Node *node, void *scan_tlist)
{
	if (node == NULL)
		return NULL;
	if (IsA(node, Var) && ((Var *) node)->varno == INDEX_VAR)
		return (Node *) list_nth_node(TargetEntry, scan_tlist, ((Var *) node)->varattno - 1)->expr;
	return expression_tree_mutator(node, expand_scan_columns, scan_tlist);
}

void
scan_plan_load(const CustomScan *node, ScanPlan *plan)
{
	Const *facts = linitial_node(Const, node->custom_private);
	List *parts =
		(List *) expand_scan_columns((Node *) node->custom_exprs, node->custom_scan_tlist);
	List *values = linitial(parts);
	List *quals = lsecond(parts);
	List *demand = lthird(parts);

	memcpy(&plan->facts, VARDATA(DatumGetPointer(facts->constvalue)), sizeof(ScanFacts));
	plan->vector = linitial(values);
	plan->distance = lsecond(values);
	plan->query = lthird(values);
	plan->limit = lfourth(values);
	plan->shared_quals = linitial(quals);
	plan->query_quals = lsecond(quals);
	plan->range_quals = lthird(quals);
	plan->gating_quals = lfourth(quals);
	plan->page = linitial(demand);
	plan->order = lsecond(demand);
	plan->groups = lthird(demand);
	plan->recheck_quals = lfourth(demand);
	plan->group_operators = lfourth(node->custom_private);
	plan->index_quals = list_nth(quals, 4);
	plan->index_columns = linitial(list_nth(node->custom_private, 4));
	plan->index_sources = lsecond(list_nth(node->custom_private, 4));
	plan->init_params = lsecond(node->custom_private);
	plan->init_plans = lthird(node->custom_private);
}

static bool
find_params(Node *node, void *arg)
{
	Bitmapset **params = arg;

	if (node == NULL)
		return false;
	if (IsA(node, Param) && ((Param *) node)->paramkind == PARAM_EXEC)
		*params = bms_add_member(*params, ((Param *) node)->paramid);
	return expression_tree_walker(node, find_params, arg);
}

Bitmapset *
scan_plan_add_params(Bitmapset *params, Node *expression)
{
	find_params(expression, &params);
	return params;
}

Bitmapset *
scan_plan_add_join_params(Bitmapset *params, const List *items)
{
	ListCell *cell;

	foreach (cell, items)
		params = bms_add_member(params, lfirst_node(PlannerParamItem, cell)->paramId);
	return params;
}
