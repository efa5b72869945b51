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
#include "catalog/pg_am.h"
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
#include "utils/syscache.h"

#include "compat.h"
#include "planner/conditions.h"
#include "planner/index_conditions.h"
#include "planner/knn_order.h"
#include "planner/subquery_filter.h"
#include "table/cost.h"

/* An estimate that is better by this factor is believed.  A judgement. */
#define CLEAR_GAIN 10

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

Bitmapset *
conditions_columns(void *expression, Index relid)
{
	Bitmapset *columns = NULL;

	pull_varattnos(expression, relid, &columns);
	return columns;
}

/*
 * Is it "column = outer column"?  Of those, few can keep many rows, so many
 * groups mean few rows.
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

bool
conditions_may_prune(PlannerInfo *root, const RelOptInfo *rel, Node *clause)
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
		prunes = has_partition_attrs(table,
									 columns_in_parent(conditions_columns(clause, rel->relid),
													   partition, RelationGetRelid(table)),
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
		   !(equals_outer_column(clause) || conditions_may_prune(root, rel, clause));
}

/*
 * Does the node itself convert or compute?  Operators that compare, match or extract are
 * taken not to, and nor is arithmetic with a constant.
 */
static bool
computes(Node *node)
{
	return IsA(node, CoerceViaIO) || IsA(node, CoerceToDomain) ||
		   (IsA(node, FuncExpr) && !get_func_leakproof(((FuncExpr *) node)->funcid)) ||
		   (IsA(node, OpExpr) && exprType(node) != BOOLOID &&
			!IsA(llast(((OpExpr *) node)->args), Const));
}

/* A subquery that is run for the row fails if it gives a value twice, or if its own parts do. */
static bool
body_may_fail(Node *node, void *root)
{
	const SubPlan *call = (const SubPlan *) node;

	if (node == NULL)
		return false;
	if (IsA(node, Query))
		return query_tree_walker((Query *) node, body_may_fail, root, 0);
	if (IsA(node, SubPlan) &&
		(call->subLinkType == EXPR_SUBLINK || call->subLinkType == ROWCOMPARE_SUBLINK ||
		 body_may_fail((Node *) subquery_filter_query(root, call), root)))
		return true;
	return computes(node) || expression_tree_walker(node, body_may_fail, root);
}

static bool
may_need_guard(Node *node, void *root)
{
	if (node == NULL || !contain_var_clause(node))
		return false;
	if (IsA(node, SubPlan) && contain_var_clause((Node *) ((SubPlan *) node)->args))
		return body_may_fail(node, root);
	return computes(node) || expression_tree_walker(node, may_need_guard, root);
}

bool
conditions_may_fail(PlannerInfo *root, Node *expression)
{
	return may_need_guard(expression, root);
}

/* May one test take any time?  So may a subquery that has no hashed form, or a subquery's array. */
static bool
may_be_dear(Node *node, void *unused)
{
	if (node == NULL || IsA(node, AlternativeSubPlan))
		return false;
	if (IsA(node, SubPlan))
		return !((SubPlan *) node)->useHashTable;
	if (IsA(node, ScalarArrayOpExpr) && IsA(lsecond(((ScalarArrayOpExpr *) node)->args), Param))
		return lsecond_node(Param, ((ScalarArrayOpExpr *) node)->args)->paramkind == PARAM_EXEC;
	return expression_tree_walker(node, may_be_dear, unused);
}

/*
 * Would PostgreSQL test "first" before "second", and might it be there to prevent an error,
 * as in "kind = q.kind AND code::int > 1"?  A bound on the distance may prevent great cost too.
 */
static bool
may_guard(PlannerInfo *root, const RelOptInfo *rel, const ScanPlan *plan, RestrictInfo *first,
		  RestrictInfo *second)
{
	Node *guard = (Node *) first->clause;
	QualCost first_cost;
	QualCost second_cost;
	ListCell *cell;

	if (second->security_level < root->qual_security_level || second->pseudoconstant)
		return false;
	if (!may_need_guard((Node *) second->clause, root) &&
		!(plan->distance != NULL && contains(guard, plan->distance) &&
		  may_be_dear((Node *) second->clause, NULL) &&
		  !index_conditions_have(plan->index_conditions, second)))
		return false;

	/* As in "id <> q.id", which drops one value. */
	if (is_opclause(guard) && get_oprrest(((OpExpr *) guard)->opno) == F_NEQSEL &&
		!bms_overlap(conditions_columns(guard, rel->relid),
					 conditions_columns(second->clause, rel->relid)))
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

/*
 * Shared conditions are tested first, so a guarded one follows its guard to the pairs.  But one
 * whose hash table depends on the outer row would build it for each pair, so then all are shared,
 * and the queries are grouped.
 */
static void
keep_guards_first(PlannerInfo *root, const RelOptInfo *rel, const ScanPlan *plan,
				  const Bitmapset *outer, List **shared, List **pairs)
{
	for (int i = 0; i < list_length(*pairs); i++)
	{
		ListCell *cell;

		foreach (cell, *shared)
		{
			RestrictInfo *info = lfirst(cell);

			if (!may_guard(root, rel, plan, list_nth(*pairs, i), info))
				continue;
			if (subquery_filter_hashes_by(root, (Node *) info->clause, outer))
			{
				*shared = list_concat(*shared, *pairs);
				*pairs = NIL;
				return;
			}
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
	keep_guards_first(root, rel, plan, outer, shared, pairs);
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
	copy->rows =
		clamp_row_est(rel->tuples * clauselist_selectivity(root, conditions, 0, JOIN_INNER, NULL));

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

/* The condition as a scan of the table tests it, unless it is the one whose keys are looked up. */
static const ConditionForm *
scan_form(const Condition *condition, const Condition *keyed)
{
	return condition == keyed ? &condition->keys : &condition->scan;
}

/* The cheapest plain scan of a btree that looks up these keys; or NULL. */
static Path *
look_up_keys(PlannerInfo *root, RelOptInfo *narrow, const RestrictInfo *keys)
{
	ListCell *cell;
	ListCell *clause;

	foreach (cell, narrow->indexlist)
	{
		IndexOptInfo *index = lfirst(cell);

		index->amhasgetbitmap = false;
		if (index->relam != BTREE_AM_OID)
			narrow->indexlist = foreach_delete_current(narrow->indexlist, cell);
	}
	create_index_paths(root, narrow);
	foreach (cell, narrow->pathlist)
		foreach (clause, lfirst_node(IndexPath, cell)->indexclauses)
			if (lfirst_node(IndexClause, clause)->rinfo == keys)
				return lfirst(cell);
	return NULL;
}

/*
 * PostgreSQL tests a join after its scan, so what that costs must not count against reading
 * the whole table.  The costs are put back, since they give the order of the tests.
 */
static Path *
cheapest_scan(PlannerInfo *root, const RelOptInfo *rel, RelOptInfo *narrow, const List *conditions)
{
	QualCost *costs = palloc(list_length(conditions) * sizeof(QualCost));
	ListCell *cell;

	foreach (cell, conditions)
	{
		const Condition *condition = lfirst(cell);

		costs[foreach_current_index(cell)] = condition->scan.info->eval_cost;
		if (!list_member_ptr(rel->baserestrictinfo, condition->original))
			condition->scan.info->eval_cost = (QualCost){0};
	}
	cost_qual_eval(&narrow->baserestrictcost, narrow->baserestrictinfo, root);

	add_path(narrow, create_seqscan_path(root, narrow, NULL, 0));
	if (conditions != NIL)
	{
		create_index_paths(root, narrow);
		create_tidscan_paths(root, narrow);
	}
	set_cheapest(narrow);

	foreach (cell, conditions)
		((Condition *) lfirst(cell))->scan.info->eval_cost = costs[foreach_current_index(cell)];
	return narrow->cheapest_total_path;
}

/* Does an index of the path find the rows that pass the condition, so that none is tested? */
static bool
is_settled_by(const Path *path, const RestrictInfo *info)
{
	ListCell *cell;

	if (IsA(path, BitmapHeapPath))
		return is_settled_by(((const BitmapHeapPath *) path)->bitmapqual, info);
	if (IsA(path, BitmapAndPath))
		foreach (cell, ((const BitmapAndPath *) path)->bitmapquals)
			if (is_settled_by(lfirst(cell), info))
				return true;
	return IsA(path, IndexPath) &&
		   is_redundant_with_indexclauses((RestrictInfo *) info,
										  ((const IndexPath *) path)->indexclauses);
}

/* With "keyed", NULL unless an index can look up that condition's keys. */
static Path *
plan_scan(PlannerInfo *root, RelOptInfo *rel, const List *conditions, const Condition *keyed,
		  FilterFacts *facts)
{
	QualCost cost = {0};
	List *infos = NIL;
	RelOptInfo *narrow;
	Path *path;
	ListCell *cell;

	foreach (cell, conditions)
		infos = lappend(infos, scan_form(lfirst(cell), keyed)->info);
	narrow = narrow_relation(root, rel, infos);
	path = keyed != NULL ? look_up_keys(root, narrow, keyed->keys.info)
						 : cheapest_scan(root, rel, narrow, conditions);
	if (path == NULL)
		return NULL;

	facts->startup_cost = cost_of_bitmap(path);
	foreach (cell, conditions)
	{
		const ConditionForm *form = scan_form(lfirst(cell), keyed);

		facts->startup_cost += form->startup;
		cost.per_tuple += is_settled_by(path, form->info) ? 0 : form->per_row;
	}
	facts->selectivity = Min(narrow->rows / Max(rel->tuples, 1), 1);
	facts->visit_cost = cost_of_test(&cost);
	facts->collect_cost = facts->startup_cost + cost_of_collecting(path, &cost);
	facts->reads_whole_table = path->pathtype == T_SeqScan;
	return path;
}

/*
 * A few keys may match far fewer rows than the average, and only an index can find that out.
 * But unless they come from a join, PostgreSQL would not look them up, so a scan of
 * another index that it has chosen stays, if the estimates are at all close.
 */
static bool
prefers_keys(const RelOptInfo *rel, const Condition *condition, const FilterFacts *keyed,
			 const FilterFacts *best)
{
	if (best->reads_whole_table)
		return keyed->collect_cost < best->collect_cost || !condition->has_many_keys;
	return keyed->collect_cost *
			   (list_member_ptr(rel->baserestrictinfo, condition->original) ? CLEAR_GAIN : 1) <
		   best->collect_cost;
}

static Path *
plan_rows(PlannerInfo *root, RelOptInfo *rel, const List *conditions, FilterFacts *facts)
{
	Path *best = plan_scan(root, rel, conditions, NULL, facts);
	QualCost test = {0};
	ListCell *cell;

	foreach (cell, conditions)
	{
		const Condition *condition = lfirst(cell);
		FilterFacts keyed = {0};
		Path *path = condition->keys.info != NULL
						 ? plan_scan(root, rel, conditions, condition, &keyed)
						 : NULL;

		test.per_tuple += condition->test.per_row;
		if (path != NULL && prefers_keys(rel, condition, &keyed, facts))
		{
			best = path;
			*facts = keyed;
		}
	}
	facts->test_cost = cost_of_test(&test);
	return best;
}

/* Conditions that stand for joins come after row security. */
static List *
add_join_conditions(PlannerInfo *root, List *infos, const List *clauses)
{
	ListCell *cell;

	foreach (cell, clauses)
		infos =
			lappend(infos, MAKE_RESTRICTINFO(root, lfirst(cell), false, root->qual_security_level));
	return infos;
}

static bool
lacks_statistics(PlannerInfo *root, const RelOptInfo *rel, List *infos)
{
	Bitmapset *columns = conditions_columns(extract_actual_clauses(infos, false), rel->relid);

	for (int bit = -FirstLowInvalidHeapAttributeNumber; (bit = bms_next_member(columns, bit)) >= 0;)
		if (!SearchSysCacheExists3(
				STATRELATTINH, ObjectIdGetDatum(root->simple_rte_array[rel->relid]->relid),
				Int16GetDatum(bit + FirstLowInvalidHeapAttributeNumber), BoolGetDatum(false)))
			return true;
	return false;
}

/* A Condition for each of "infos", which are tested together with "others". */
static List *
make_conditions(PlannerInfo *root, RelOptInfo *rel, const ScanPlan *plan, const List *infos,
				const List *others, bool is_per_pair)
{
	Bitmapset *outer = scan_plan_add_join_params(conditions_outer_params(root), plan->join_params);
	TestLoad load = {.is_batch = plan->facts.mode == SCAN_BATCH || outer != NULL,
					 .is_per_pair = is_per_pair,
					 .tables = plan->facts.tables,
					 .outer_params = outer};
	List *plain = list_concat_copy(infos, others);
	int count = list_length(plain);
	List *conditions = NIL;
	ListCell *cell;

	foreach (cell, plain)
		if (contain_subplans((Node *) lfirst_node(RestrictInfo, cell)->clause))
			plain = foreach_delete_current(plain, cell);
	if (list_length(plain) < count)
	{
		FilterFacts facts;

		plan_scan(root, rel, subquery_filter_plain_forms(root, plain), NULL, &facts);
		load.rows = Max(rel->tuples * facts.selectivity, 1);
		load.scan_time = facts.reads_whole_table ? facts.collect_cost : 0;
		load.is_guess = lacks_statistics(root, rel, plain);
	}
	foreach (cell, infos)
		conditions = lappend(conditions, subquery_filter_forms(root, rel, lfirst(cell), &load));
	return conditions;
}

/* The conditions in the order of their originals in "infos"; those from joins come last. */
static List *
in_order_of(const List *infos, List *conditions)
{
	List *ordered = NIL;
	ListCell *info;
	ListCell *cell;

	foreach (info, infos)
		foreach (cell, conditions)
			if (((Condition *) lfirst(cell))->original == lfirst(info))
				ordered = lappend(ordered, lfirst(cell));
	return list_concat_unique_ptr(ordered, conditions);
}

/*
 * A search applies a bound on the distance last.  One that guards another condition is
 * tested in its turn too, like any other.
 */
static void
add_guarding_bounds(PlannerInfo *root, RelOptInfo *rel, const ScanPlan *plan, List **shared,
					List **pairs)
{
	Bitmapset *outer = scan_plan_add_join_params(conditions_outer_params(root), plan->join_params);
	List *sorted = list_concat_copy(*shared, *pairs);
	ListCell *cell;
	ListCell *other;

	foreach (cell, list_difference_ptr(rel->baserestrictinfo, sorted))
	{
		RestrictInfo *bound = lfirst(cell);
		bool is_own = !plan->facts.volatile_filter &&
					  bms_overlap(scan_plan_add_params(NULL, (Node *) bound->clause), outer);
		List **list = is_own ? pairs : shared;

		foreach (other, sorted)
			if (!bound->pseudoconstant && may_guard(root, rel, plan, bound, lfirst(other)))
				*list = list_append_unique_ptr(*list, bound);
	}
	keep_guards_first(root, rel, plan, outer, shared, pairs);
}

List *
conditions_plan(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan)
{
	List *shared = NIL;
	List *pairs = NIL;
	List *own = rel->baserestrictinfo;
	List *all;
	List *paths;

	/* While they are sorted, the joins count as the table's own, so that they can fix a key. */
	rel->baserestrictinfo = add_join_conditions(root, list_copy(own), plan->shared_quals);
	conditions_sort(root, rel, plan, &shared, &pairs);
	if (plan->range_quals != NIL)
		add_guarding_bounds(root, rel, plan, &shared, &pairs);
	rel->baserestrictinfo = own;
	pairs = add_join_conditions(root, pairs, plan->query_quals);
	plan->shared_conditions = make_conditions(root, rel, plan, shared, NIL, false);
	plan->query_conditions = make_conditions(root, rel, plan, pairs, shared, true);
	plan->facts.table_rows = Max(rel->tuples, 1);
	plan->facts.table_pages = rel->pages;
	paths = list_make1(plan_rows(root, rel, plan->shared_conditions, &plan->facts.shared));
	if (pairs == NIL)
		return paths;

	/* Conditions that cost the same are tested in the order in which they were written. */
	all = in_order_of(rel->baserestrictinfo,
					  list_concat_copy(plan->shared_conditions, plan->query_conditions));
	return lappend(paths, plan_rows(root, rel, all, &plan->facts.own));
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

static List *
clauses_of(List *conditions, bool as_tested)
{
	List *clauses = NIL;
	ListCell *cell;

	foreach (cell, conditions)
	{
		const Condition *condition = lfirst(cell);

		clauses =
			lappend(clauses, (as_tested ? condition->test.info : condition->original)->clause);
	}
	return clauses;
}

void
conditions_finish(PlannerInfo *root, List *clauses, ScanPlan *plan)
{
	List *shared = in_order_of(clauses, plan->shared_conditions);

	/* The index's conditions know their sources by the original clauses. */
	plan->shared_quals = clauses_of(shared, false);
	index_conditions_finish(plan);
	plan->shared_quals = clauses_of(shared, true);
	plan->query_quals = clauses_of(in_order_of(clauses, plan->query_conditions), true);
	if (plan->facts.batching != BATCHING_NEEDLESS)
	{
		plan->facts.query_quals_can_fail = can_fail(plan->query_quals);
		conditions_note_init_plans(root, plan);
	}
}
