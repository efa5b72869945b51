/*
 * conditions.c
 *	  Sorts a scan's conditions, and plans the ordinary scans that find the matching rows.
 *
 * A condition is tested once for a row ("shared"), or for each pair of query and
 * row.  Only its form decides, never an estimate: either way the search counts
 * its work, and can turn to the scan that PostgreSQL would run without the index.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "access/table.h"
#include "catalog/partition.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/restrictinfo.h"
#include "optimizer/tlist.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "planner/conditions.h"
#include "planner/index_conditions.h"
#include "planner/knn_order.h"
#include "table/cost.h"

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

static Bitmapset *
columns_of(Node *expression, Index relid)
{
	Bitmapset *columns = NULL;

	pull_varattnos(expression, relid, &columns);
	return columns;
}

/* Is it "column = outer column"?  Of those, few can keep many rows, so many groups mean few rows.
 */
static bool
equals_outer_column(Node *clause)
{
	OpExpr *comparison = (OpExpr *) clause;
	Node *left;
	Node *right;

	if (!is_opclause(clause) || list_length(comparison->args) != 2 ||
		get_oprrest(comparison->opno) != F_EQSEL)
		return false;
	left = strip_implicit_coercions(linitial(comparison->args));
	right = strip_implicit_coercions(lsecond(comparison->args));
	return (IsA(left, Param) && scan_plan_add_params(NULL, right) == NULL) ||
		   (IsA(right, Param) && scan_plan_add_params(NULL, left) == NULL);
}

/* The columns of "parent" that have the names of these columns of its partition. */
static Bitmapset *
columns_in_parent(const Bitmapset *columns, Oid partition, Oid parent)
{
	Bitmapset *result = NULL;

	for (int bit = -FirstLowInvalidHeapAttributeNumber; (bit = bms_next_member(columns, bit)) >= 0;)
	{
		AttrNumber column = (AttrNumber) (bit + FirstLowInvalidHeapAttributeNumber);

		result = bms_add_member(result, get_attnum(parent, get_attname(partition, column, false)) -
											FirstLowInvalidHeapAttributeNumber);
	}
	return result;
}

/* May the condition prune this partition for some outer rows?  "<>" prunes only lists. */
static bool
may_prune(PlannerInfo *root, const RelOptInfo *rel, Node *clause)
{
	bool is_unequal = is_opclause(clause) && get_oprrest(((OpExpr *) clause)->opno) == F_NEQSEL;
	Oid partition = root->simple_rte_array[rel->relid]->relid;
	bool prunes = false;

	for (const RelOptInfo *parent = rel; IS_OTHER_REL(parent) && !prunes;)
	{
		Relation table;

		parent = root->simple_rel_array[root->append_rel_array[parent->relid]->parent_relid];
		if (parent->part_scheme == NULL ||
			(is_unequal && parent->part_scheme->strategy != PARTITION_STRATEGY_LIST))
			continue;
		table = table_open(root->simple_rte_array[parent->relid]->relid, NoLock);
		prunes = has_partition_attrs(
			table,
			columns_in_parent(columns_of(clause, rel->relid), partition, RelationGetRelid(table)),
			NULL);
		table_close(table, NoLock);
	}
	return prunes;
}

/*
 * Is the condition tested for each pair?  If one on the outer row is shared
 * instead, the queries are grouped by its values.  That suits a subquery, which
 * may be hashed and would be run again for each pair.
 */
static bool
is_query_qual(PlannerInfo *root, const RelOptInfo *rel, const ScanPlan *plan, Node *clause,
			  const Bitmapset *outer)
{
	if (!bms_overlap(scan_plan_add_params(NULL, clause), outer) || contain_subplans(clause))
		return false;
	return (plan->distance != NULL && contains(clause, plan->distance)) ||
		   !(equals_outer_column(clause) || may_prune(root, rel, clause));
}

/*
 * Does it convert or compute, so that a condition written before it may be its
 * guard?  Operators that compare, match or extract are taken not to, and nor is
 * arithmetic with a constant.
 */
static bool
may_need_guard(Node *node, void *unused)
{
	if (node == NULL || !contain_var_clause(node))
		return false;
	if (IsA(node, CoerceViaIO) || IsA(node, CoerceToDomain) || IsA(node, SubPlan) ||
		(IsA(node, FuncExpr) && !get_func_leakproof(((FuncExpr *) node)->funcid)) ||
		(IsA(node, OpExpr) && exprType(node) != BOOLOID &&
		 !IsA(llast(((OpExpr *) node)->args), Const)))
		return true;
	return expression_tree_walker(node, may_need_guard, unused);
}

/* Would PostgreSQL test "first" before "second", and might it be there to prevent an error? */
static bool
may_guard(PlannerInfo *root, const RelOptInfo *rel, RestrictInfo *first, RestrictInfo *second)
{
	Node *guard = (Node *) first->clause;
	QualCost first_cost;
	QualCost second_cost;
	ListCell *cell;

	/* As in "id <> q.id", which drops one value. */
	if (is_opclause(guard) && get_oprrest(((OpExpr *) guard)->opno) == F_NEQSEL &&
		!bms_overlap(columns_of(guard, rel->relid),
					 columns_of((Node *) second->clause, rel->relid)))
		return false;
	cost_qual_eval_node(&first_cost, (Node *) first, root);
	cost_qual_eval_node(&second_cost, (Node *) second, root);
	if (first_cost.per_tuple != second_cost.per_tuple)
		return first_cost.per_tuple < second_cost.per_tuple;
	foreach (cell, rel->baserestrictinfo)
		if (lfirst(cell) == first || lfirst(cell) == second)
			break;
	return cell != NULL && lfirst(cell) == first;
}

/* Shared conditions are tested first, so one that a pair's condition guards must follow it. */
static void
keep_guards_first(PlannerInfo *root, const RelOptInfo *rel, const Bitmapset *outer, List **shared,
				  List **pairs)
{
	for (int i = 0; i < list_length(*pairs); i++)
	{
		ListCell *cell;

		foreach (cell, *shared)
		{
			RestrictInfo *info = lfirst(cell);
			Node *clause = (Node *) info->clause;

			if (info->security_level < root->qual_security_level || contain_subplans(clause) ||
				bms_overlap(scan_plan_add_params(NULL, clause), outer) ||
				!may_need_guard(clause, NULL) || !may_guard(root, rel, list_nth(*pairs, i), info))
				continue;
			*pairs = lappend(*pairs, info);
			*shared = foreach_delete_current(*shared, cell);
		}
	}
}

/*
 * Fill in the plan's gating and range conditions, and divide the rest.
 *
 * Row security must be shared, so that it comes first.  It too can name the outer
 * row: the planner merges "x = policy" and "x = outer" into one class.  A volatile
 * filter is never batched, so all of it is shared.
 */
void
conditions_sort(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan, List **shared, List **pairs)
{
	Bitmapset *outer = scan_plan_add_join_params(conditions_outer_params(root), plan->join_params);
	ListCell *cell;

	plan->index_conditions = index_conditions_match(root, rel, plan->facts.index, outer);
	plan->facts.volatile_filter = contain_volatile_functions((Node *) rel->baserestrictinfo);
	foreach (cell, rel->baserestrictinfo)
	{
		RestrictInfo *info = lfirst(cell);
		Node *clause = (Node *) info->clause;
		Expr *range = plan->distance != NULL ? knn_match_bound(plan, info->clause) : NULL;
		bool is_policy = info->security_level < root->qual_security_level;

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
		else if (!is_policy && !plan->facts.volatile_filter &&
				 !index_conditions_have(plan->index_conditions, info) &&
				 is_query_qual(root, rel, plan, clause, outer))
			*pairs = lappend(*pairs, info);
		else
			*shared = lappend(*shared, info);
	}
	keep_guards_first(root, rel, outer, shared, pairs);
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
	if (list_length(conditions) != list_length(rel->baserestrictinfo))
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
			conditions, list_difference_ptr(rel->baserestrictinfo, index->indrestrictinfo));
		copy->indexlist = lappend(copy->indexlist, index);
	}
	return copy;
}

static Path *
plan_rows(PlannerInfo *root, RelOptInfo *rel, List *conditions, FilterFacts *facts)
{
	RelOptInfo *narrow = narrow_relation(root, rel, conditions);

	add_path(narrow, create_seqscan_path(root, narrow, NULL, 0));
	if (conditions != NIL)
	{
		create_index_paths(root, narrow);
		create_tidscan_paths(root, narrow);
	}
	set_cheapest(narrow);

	facts->selectivity = Min(narrow->rows / Max(rel->tuples, 1), 1);
	facts->test_cost = cost_of_test(&narrow->baserestrictcost);
	facts->collect_cost =
		cost_of_collecting(narrow->cheapest_total_path, &narrow->baserestrictcost);
	facts->reads_whole_table = narrow->cheapest_total_path->pathtype == T_SeqScan;
	return narrow->cheapest_total_path;
}

List *
conditions_plan(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan)
{
	List *shared = NIL;
	List *pairs = NIL;
	List *paths;
	ListCell *cell;

	conditions_sort(root, rel, plan, &shared, &pairs);
	foreach (cell, plan->query_quals)
	{
		RestrictInfo *info = make_simple_restrictinfo(root, lfirst(cell));

		info->security_level = root->qual_security_level;
		pairs = lappend(pairs, info);
	}
	plan->facts.table_rows = Max(rel->tuples, 1);
	plan->facts.table_pages = rel->pages;
	paths = list_make1(plan_rows(root, rel, shared, &plan->facts.shared));
	if (pairs == NIL)
		return paths;

	/* Conditions that cost the same are tested in the order in which they were written. */
	pairs = list_concat_copy(shared, pairs);
	pairs = list_concat_unique_ptr(
		list_difference_ptr(rel->baserestrictinfo,
							list_difference_ptr(rel->baserestrictinfo, pairs)),
		pairs);
	return lappend(paths, plan_rows(root, rel, pairs, &plan->facts.own));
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

void
conditions_note_init_plans(const PlannerInfo *root, ScanPlan *plan)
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
	List *all = ((Path *) llast(path->custom_paths))->parent->baserestrictinfo;
	ListCell *cell;

	plan->query_quals = NIL;
	clauses = list_concat_unique_ptr(list_copy(clauses), all);
	foreach (cell, clauses)
	{
		Expr *clause = lfirst_node(RestrictInfo, cell)->clause;

		if (list_member_ptr(shared, lfirst(cell)))
			plan->shared_quals = lappend(plan->shared_quals, clause);
		else if (list_member_ptr(all, lfirst(cell)))
			plan->query_quals = lappend(plan->query_quals, clause);
	}
	index_conditions_finish(plan);
	if (plan->facts.batching != BATCHING_NEEDLESS)
	{
		plan->facts.query_quals_can_fail = can_fail(plan->query_quals);
		conditions_note_init_plans(root, plan);
	}
}
