/*
 * shard_filter.c
 *	  Prepares conditions for a shard, and has postgres_fdw judge and spell them.
 *
 * Whatever does not depend on the row is evaluated on this server and sent as a
 * parameter.  So current_user, current_setting() and subqueries mean what they
 * mean to the caller, and no value becomes SQL text.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/pg_type.h"
#include "foreign/fdwapi.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/paramassign.h"
#include "optimizer/restrictinfo.h"
#include "rewrite/rewriteManip.h"
#include "utils/lsyscache.h"
#include "utils/partcache.h"

#include "shard/fdw_internals.h"
#include "shard/shard_filter.h"

typedef struct Hoisting
{
	PlannerInfo *root;
	ShardFilter *filter;
} Hoisting;

/* A CaseTestExpr stands for a value from an enclosing expression, which may be the row's. */
static bool
depends_on_row(Node *node, void *arg)
{
	if (node == NULL)
		return false;
	if (IsA(node, Var) || IsA(node, PlaceHolderVar) || IsA(node, CaseTestExpr) ||
		IsA(node, SubPlan) || IsA(node, AlternativeSubPlan))
		return true;
	return expression_tree_walker(node, depends_on_row, arg);
}

static Node *
hoist_values(Node *node, void *arg)
{
	Hoisting *hoisting = arg;
	Param *param;

	if (node == NULL || IsA(node, List) || IsA(node, CaseWhen) || depends_on_row(node, NULL) ||
		contain_volatile_functions(node) || get_typtype(exprType(node)) == TYPTYPE_PSEUDO)
		return expression_tree_mutator(node, hoist_values, arg);

	param = generate_new_exec_param(hoisting->root, exprType(node), exprTypmod(node),
									exprCollation(node));
	node = copyObject(node);
	fix_opfuncids(node);
	hoisting->filter->targets = lappend(hoisting->filter->targets, param);
	hoisting->filter->sources = lappend(hoisting->filter->sources, node);
	return (Node *) param;
}

/* As a condition, "x IS TRUE" means x; postgres_fdw can send only the latter. */
static Node *
bare_condition(const RestrictInfo *info)
{
	Node *clause = (Node *) info->clause;

	if (IsA(clause, BooleanTest) && ((BooleanTest *) clause)->booltesttype == IS_TRUE)
		return (Node *) ((BooleanTest *) clause)->arg;
	return clause;
}

static Expr *
only_if(Expr *guard, Expr *condition)
{
	CaseWhen *when = makeNode(CaseWhen);
	CaseExpr *result = makeNode(CaseExpr);

	when->expr = guard;
	when->result = condition;
	result->casetype = BOOLOID;
	result->args = list_make1(when);
	result->defresult = (Expr *) makeBoolConst(false, false);
	return (Expr *) result;
}

static int
compare_security_levels(const ListCell *a, const ListCell *b)
{
	return (int) lfirst_node(RestrictInfo, a)->security_level -
		   (int) lfirst_node(RestrictInfo, b)->security_level;
}

/*
 * The shard does not know which conditions are row security, and may test them
 * in any order.  So one that could leak a hidden row goes inside a CASE on them.
 */
static List *
prepare_conditions(PlannerInfo *root, RelOptInfo *rel, List *conditions, ShardFilter *filter)
{
	List *originals = list_copy(conditions);
	List *hoisted = NIL;
	List *prepared = NIL;
	ListCell *cell;

	list_sort(originals, compare_security_levels);
	foreach (cell, originals)
	{
		RestrictInfo *original = lfirst(cell);
		RestrictInfo *info = makeNode(RestrictInfo);

		info->clause = (Expr *) hoist_values(bare_condition(original), &(Hoisting){root, filter});
		hoisted = lappend(hoisted, info->clause);
		for (int i = foreach_current_index(cell) - 1;
			 i >= 0 && !restriction_is_securely_promotable(original, rel); i--)
			if (list_nth_node(RestrictInfo, originals, i)->security_level <
				original->security_level)
				info->clause = only_if(list_nth(hoisted, i), info->clause);
		prepared = lappend(prepared, info);
	}
	return prepared;
}

static ForeignScan *
plan_plain_scan(PlannerInfo *root, RelOptInfo *rel, List *conditions)
{
	return rel->fdwroutine->GetForeignPlan(root, rel, root->simple_rte_array[rel->relid]->relid,
										   makeNode(ForeignPath), NIL, conditions, NULL);
}

/* The filter is what the conditions add to the statement of a scan that has none. */
bool
shard_filter_make(PlannerInfo *root, RelOptInfo *rel, List *conditions, ShardFilter *filter)
{
	ForeignScan *scan;
	const char *start;

	*filter = (ShardFilter){0};
	if (conditions == NIL)
		return true;
	start = psprintf("%s WHERE ", FDW_STATEMENT(plan_plain_scan(root, rel, NIL)));
	scan = plan_plain_scan(root, rel, prepare_conditions(root, rel, conditions, filter));
	if (scan->scan.plan.qual != NIL || strncmp(FDW_STATEMENT(scan), start, strlen(start)) != 0)
		return false;
	filter->text = FDW_STATEMENT(scan) + strlen(start);
	filter->params = scan->fdw_exprs;
	return true;
}

/* The plan serves one statement, so stable functions are as good as constants. */
bool
shard_filter_excludes(PlannerInfo *root, RelOptInfo *rel, Oid table)
{
	Relation relation = table_open(table, NoLock);
	Node *bounds = (Node *) RelationGetPartitionQual(relation);
	List *conditions = NIL;
	ListCell *cell;

	table_close(relation, NoLock);
	if (bounds == NULL || !enable_partition_pruning)
		return false;
	bounds = eval_const_expressions(root, bounds);
	ChangeVarNodes(bounds, 1, (int) rel->relid, 0);
	foreach (cell, rel->baserestrictinfo)
	{
		Node *condition = bare_condition(lfirst(cell));

		if (contain_subplans(condition))
			continue;
		condition = estimate_expression_value(root, condition);
		if (!contain_mutable_functions(condition))
			conditions = lappend(conditions, condition);
	}
	return predicate_refuted_by((List *) bounds, conditions, false);
}
