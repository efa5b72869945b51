/*
 * conditions.c
 *	  Sorts a scan's conditions, and plans the ordinary scan that finds the matching rows.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/tlist.h"

#include "planner/conditions.h"
#include "planner/knn_order.h"
#include "table/cost.h"

/* A condition on the outer row that keeps less than this groups the queries by its values. */
#define GROUPING_SELECTIVITY 0.25

Bitmapset *
conditions_outer_params(const PlannerInfo *root)
{
	Bitmapset *params = NULL;
	ListCell *cell;

	for (root = root->parent_root; root != NULL; root = root->parent_root)
		foreach (cell, root->plan_params)
			params = bms_add_member(params, ((PlannerParamItem *) lfirst(cell))->paramId);
	return params;
}

static bool
contains(Node *node, void *wanted)
{
	return node != NULL && (equal(node, wanted) || expression_tree_walker(node, contains, wanted));
}

/*
 * Is the condition best tested for each pair of query and row?  Not if it has a
 * subquery, which may be hashed and would be run again for each pair.
 */
static bool
is_query_qual(PlannerInfo *root, const ScanPlan *plan, RestrictInfo *info, const Bitmapset *outer)
{
	Node *clause = (Node *) info->clause;

	if (!bms_overlap(scan_plan_add_params(NULL, clause), outer) || contain_subplans(clause))
		return false;
	return contains(clause, plan->distance) ||
		   clause_selectivity(root, (Node *) info, 0, JOIN_INNER, NULL) >= GROUPING_SELECTIVITY;
}

/*
 * Fill in the plan's lists of conditions, but for the shared ones, which are returned.
 *
 * Those are tested first, so row security must be among them.  It too can name
 * the outer row: the planner merges "x = policy" and "x = outer" into one class.
 */
static List *
sort_conditions(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan)
{
	Bitmapset *outer = conditions_outer_params(root);
	List *shared = NIL;
	ListCell *cell;

	foreach (cell, rel->baserestrictinfo)
	{
		RestrictInfo *info = lfirst(cell);
		Node *clause = (Node *) info->clause;
		Expr *range = plan->distance != NULL ? knn_match_range(plan, info->clause) : NULL;
		bool is_policy = info->security_level < root->qual_security_level;

		plan->facts.volatile_filter |= contain_volatile_functions(clause);
		if (info->pseudoconstant)
		{
			if (contain_subplans(clause) ||
				!bms_is_subset(scan_plan_add_params(NULL, clause), outer))
				plan->facts.has_other_gates = true;
			else
				plan->gating_quals = lappend(plan->gating_quals, clause);
		}
		else if (!is_policy && range != NULL)
			plan->range_quals = lappend(plan->range_quals, range);
		else if (!is_policy && is_query_qual(root, plan, info, outer))
			plan->query_quals = lappend(plan->query_quals, clause);
		else
			shared = lappend(shared, info);
	}
	return shared;
}

/* A stand-in for the relation that has only these conditions, no joins, and returns row ids. */
static RelOptInfo *
narrow_relation(PlannerInfo *root, const RelOptInfo *rel, List *conditions)
{
	RelOptInfo *copy = memcpy(palloc(sizeof(RelOptInfo)), rel, sizeof(RelOptInfo));
	ListCell *cell;

	copy->pathlist = copy->partial_pathlist = copy->ppilist = NIL;
	copy->consider_startup = copy->consider_param_startup = copy->consider_parallel = false;
	copy->joininfo = NIL;
	copy->has_eclass_joins = false;
	copy->reltarget = create_empty_pathtarget();
	add_column_to_pathtarget(copy->reltarget,
							 (Expr *) makeVar((int) rel->relid, SelfItemPointerAttributeNumber,
											  TIDOID, -1, InvalidOid, 0),
							 0);
	copy->reltarget->width = sizeof(ItemPointerData);
	copy->baserestrictinfo = conditions;
	cost_qual_eval(&copy->baserestrictcost, conditions, root);
	if (list_length(conditions) < list_length(rel->baserestrictinfo))
		copy->rows = clamp_row_est(rel->tuples *
								   clauselist_selectivity(root, conditions, 0, JOIN_INNER, NULL));

	copy->indexlist = NIL;
	foreach (cell, rel->indexlist)
	{
		IndexOptInfo *index = lfirst(cell);

		if (conditions == NIL || (!index->amhasgettuple && !index->amhasgetbitmap))
			continue;
		index = memcpy(palloc(sizeof(IndexOptInfo)), index, sizeof(IndexOptInfo));
		index->rel = copy;
		index->amcanorderbyop = false; /* an approximate index would leave rows out */
		index->indrestrictinfo = list_difference_ptr(
			index->indrestrictinfo, list_difference_ptr(rel->baserestrictinfo, conditions));
		copy->indexlist = lappend(copy->indexlist, index);
	}
	return copy;
}

static Path *
plan_rows(PlannerInfo *root, RelOptInfo *rel, ScanFacts *facts, List *conditions)
{
	RelOptInfo *narrow = narrow_relation(root, rel, conditions);

	add_path(narrow, create_seqscan_path(root, narrow, NULL, 0));
	if (conditions != NIL)
	{
		create_index_paths(root, narrow);
		create_tidscan_paths(root, narrow);
	}
	set_cheapest(narrow);

	facts->table_rows = Max(rel->tuples, 1);
	facts->shared_selectivity = Min(narrow->rows / facts->table_rows, 1);
	facts->test_cost = cost_of_test(&narrow->baserestrictcost);
	facts->collect_cost =
		cost_of_collecting(narrow->cheapest_total_path, &narrow->baserestrictcost);
	return narrow->cheapest_total_path;
}

List *
conditions_plan(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan)
{
	return list_make1(plan_rows(root, rel, &plan->facts, sort_conditions(root, rel, plan)));
}

static Node *
params_as_columns(Node *node, void *unused)
{
	if (node != NULL && IsA(node, Param))
		return (Node *) makeVar(1, 1, exprType(node), -1, InvalidOid, 0);
	return expression_tree_mutator(node, params_as_columns, unused);
}

/* A leakproof function raises no error that depends on its arguments. */
static bool
can_fail(List *conditions)
{
	return contain_leaked_vars(params_as_columns((Node *) conditions, NULL));
}

static void
note_init_plans(const PlannerInfo *root, ScanPlan *plan)
{
	ListCell *init_plan;
	ListCell *param;

	for (; root != NULL; root = root->parent_root)
		foreach (init_plan, root->init_plans)
			foreach (param, lfirst_node(SubPlan, init_plan)->setParam)
			{
				plan->init_params = lappend_int(plan->init_params, lfirst_int(param));
				plan->init_plans =
					lappend_int(plan->init_plans, lfirst_node(SubPlan, init_plan)->plan_id);
			}
}

void
conditions_finish(PlannerInfo *root, const CustomPath *path, List *clauses, ScanPlan *plan)
{
	List *shared = ((Path *) linitial(path->custom_paths))->parent->baserestrictinfo;
	ListCell *cell;

	foreach (cell, clauses)
		if (list_member_ptr(shared, lfirst(cell)))
			plan->shared_quals =
				lappend(plan->shared_quals, lfirst_node(RestrictInfo, cell)->clause);
	if (plan->facts.batching == BATCHING_ON)
	{
		plan->facts.query_quals_can_fail = can_fail(plan->query_quals);
		note_init_plans(root, plan);
	}
}
