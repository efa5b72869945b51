/*
 * scan_path.c
 *	  Makes BatchIvfScan paths: sets their costs, and offers them to the planner.
 *
 * Where a LIMIT applies to the scan directly, its path replaces the table's
 * others.  It can run the best of them itself, as its exact strategy, and
 * chooses by true counts, so a comparison of estimates could only lose.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/paramassign.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/restrictinfo.h"
#include "optimizer/tlist.h"
#include "utils/rel.h"

#include "executor/scan_node.h"
#include "planner/conditions.h"
#include "planner/join_filter.h"
#include "planner/join_shapes.h"
#include "planner/knn_order.h"
#include "planner/path_walk.h"
#include "planner/scan_path.h"
#include "types/space.h"

/*
 * A search, and each row that it returns, in units of cpu_tuple_cost.  Judgements:
 * a search is set near ten random page reads, and below hnsw's on a large table.
 */
#define SEARCH_TUPLES 800
#define ROW_TUPLES 25

/* The rows that a LIMIT is taken to want when its value is not yet known. */
#define UNKNOWN_LIMIT 10

/* With fewer of the table's rows than this to compare, a lone threshold needs no index. */
#define LEAST_THRESHOLD_SHARE 0.05

bool
scan_path_applies(PlannerInfo *root, RelOptInfo *rel, const RangeTblEntry *rte)
{
	Relation table;
	bool is_heap;

	if (rte->rtekind != RTE_RELATION || rte->inh || rte->tablesample != NULL || IS_DUMMY_REL(rel) ||
		!bms_is_empty(rel->lateral_relids))
		return false;
	table = table_open(rte->relid, NoLock);
	is_heap = table->rd_tableam == GetHeapamTableAmRoutine() && rte->relkind != RELKIND_SEQUENCE;
	table_close(table, NoLock);
	return is_heap;
}

/* The columns of the function's query that some target entry reads. */
static List *
read_by_target_list(PlannerInfo *root, RelOptInfo *rel)
{
	List *vars = pull_var_clause((Node *) root->processed_tlist, PVC_RECURSE_PLACEHOLDERS);

	return pull_var_clause(path_translate(root, (Node *) vars, rel), PVC_RECURSE_PLACEHOLDERS);
}

/* The relation's target may by now be the query's, and a gating Result keeps the path's own. */
static List *
make_scan_tlist(PlannerInfo *root, RelOptInfo *rel, const Path *path, const ScanPlan *plan)
{
	List *sources = list_make5(list_concat_copy(rel->reltarget->exprs, path->pathtarget->exprs),
							   plan->vector, plan->shared_quals, plan->query_quals, plan->distance);
	List *tlist = add_to_flat_tlist(
		NIL, pull_var_clause((Node *) list_make3(sources, plan->groups, plan->recheck_quals),
							 PVC_RECURSE_PLACEHOLDERS));
	List *read;
	ListCell *cell;

	if (plan->distance != NULL)
		return lappend(tlist, makeTargetEntry(copyObject(plan->distance),
											  (AttrNumber) (list_length(tlist) + 1), NULL, false));
	read = read_by_target_list(root, rel);
	foreach (cell, tlist)
		lfirst_node(TargetEntry, cell)->resjunk =
			!list_member(read, lfirst_node(TargetEntry, cell)->expr);
	return tlist;
}

static Plan *
create_plan_node(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist, List *clauses,
				 List *children)
{
	ScanPlan plan = *scan_path_plan(&path->path);
	CustomScan *node = makeNode(CustomScan);

	conditions_finish(root, clauses, &plan);
	process_subquery_nestloop_params(root, plan.join_params);
	if (root->rowMarks != NIL)
		plan.recheck_quals = extract_actual_clauses(clauses, false);
	node->scan.scanrelid = rel->relid;
	node->scan.plan.targetlist = tlist;
	node->flags = path->flags;
	node->methods = &scan_plan_methods;
	node->custom_plans = children;
	node->custom_scan_tlist = make_scan_tlist(root, rel, &path->path, &plan);
	scan_plan_store(&plan, node);
	return &node->scan.plan;
}

static const CustomPathMethods path_methods = {"BatchIvfScan", create_plan_node};

Path *
scan_path_make(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan, const IndexChoice *choice)
{
	CustomPath *path = makeNode(CustomPath);

	plan->facts.index = choice->index;
	plan->facts.no_index = choice->reason;
	plan->facts.tables = IS_OTHER_REL(rel) ? list_length(root->append_rel_list) : 1;

	path->custom_paths = conditions_plan(root, rel, plan);
	path->custom_private = list_make1(plan);
	path->methods = &path_methods;
	path->flags = CUSTOMPATH_SUPPORT_PROJECTION;
	path->path.pathtype = T_CustomScan;
	path->path.parent = rel;
	path->path.pathtarget = rel->reltarget;
	path->path.rows = rel->rows;
	path->path.startup_cost = SEARCH_TUPLES * cpu_tuple_cost;
	path->path.total_cost = path->path.startup_cost + rel->rows * ROW_TUPLES * cpu_tuple_cost;
	return &path->path;
}

static void
replace_paths(RelOptInfo *rel, Path *path)
{
	rel->pathlist = list_make1(path);
	rel->partial_pathlist = NIL;
}

void
scan_path_for_batch(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan, const IndexChoice *choice)
{
	plan->facts.mode = SCAN_BATCH;
	replace_paths(rel, scan_path_make(root, rel, plan, choice));
}

/* A partition without an index joins the shared scan if another partition has one. */
static bool
sibling_has_index(PlannerInfo *root, const RelOptInfo *rel)
{
	for (int i = 1; IS_OTHER_REL(rel) && i < root->simple_rel_array_size; i++)
	{
		RelOptInfo *other = root->simple_rel_array[i];
		ScanPlan plan = {0};

		if (other != NULL && other != rel && index_choice_is_possible(root, other) &&
			!root->simple_rte_array[i]->inh &&
			bms_equal(other->top_parent_relids, rel->top_parent_relids) &&
			knn_match_demand(root, other, &plan) &&
			OidIsValid(index_choose(other, plan.vector, plan.facts.metric, InvalidOid).index))
			return true;
	}
	return false;
}

/* Does it come from an index that sorts by an operator, as hnsw and ivfflat do? */
static bool
is_rival(const Path *path)
{
	return IsA(path, IndexPath) && ((const IndexPath *) path)->indexorderbys != NIL;
}

/* Under a join the path competes, since a selective join is better done first. */
static void
offer_open_ended(RelOptInfo *rel, Path *path)
{
	Cost whole_table = ((Path *) linitial(((CustomPath *) path)->custom_paths))->total_cost;
	ListCell *cell;

	foreach (cell, rel->pathlist)
		if (is_rival(lfirst(cell)))
			rel->pathlist = foreach_delete_current(rel->pathlist, cell);
	if (rel->pathlist == NIL)
	{
		replace_paths(rel, path);
		return;
	}
	path->total_cost += whole_table;
	add_path(rel, path);
}

void
scan_path_cost_limited(PlannerInfo *root, Path *path, const ScanPlan *plan)
{
	Const *limit = (Const *) estimate_expression_value(root, (Node *) plan->limit);
	bool is_known = IsA(limit, Const) && !limit->constisnull;
	double wanted = is_known ? (double) DatumGetInt64(limit->constvalue) : UNKNOWN_LIMIT;

	path->rows = clamp_row_est(Min(wanted, path->parent->rows));
	path->startup_cost = SEARCH_TUPLES * cpu_tuple_cost;
	path->total_cost = path->startup_cost + path->rows * ROW_TUPLES * cpu_tuple_cost;
}

/* One unfiltered query may go to another vector index, if that is cheaper. */
static void
offer_limited(PlannerInfo *root, RelOptInfo *rel, Path *path, const ScanPlan *plan)
{
	bool plain = rel->baserestrictinfo == NIL && plan->shared_conditions == NIL &&
				 plan->facts.batching == BATCHING_NEEDLESS;
	ListCell *cell;

	scan_path_cost_limited(root, path, plan);
	foreach (cell, rel->pathlist)
	{
		Path *other = lfirst(cell);

		if (plain && is_rival(other) && other->startup_cost < path->startup_cost)
			return;
	}
	replace_paths(rel, path);
}

static bool
can_search(PlannerInfo *root, RelOptInfo *rel, const RangeTblEntry *rte, ScanPlan *plan,
		   IndexChoice *choice)
{
	if ((!IS_OTHER_REL(rel) && !index_choice_is_possible(root, rel)) ||
		!knn_match_demand(root, rel, plan) || !scan_path_applies(root, rel, rte))
		return false;
	*choice = index_choose(rel, plan->vector, plan->facts.metric, InvalidOid);
	return OidIsValid(choice->index) || sibling_has_index(root, rel);
}

/*
 * A threshold with no LIMIT.  The scan turns to the plain one by itself where that is
 * better, but it has no parallel workers and no first row until it has them all, so it competes.
 */
static void
offer_threshold(PlannerInfo *root, RelOptInfo *rel, const RangeTblEntry *rte)
{
	ScanPlan *plan = NULL;
	IndexChoice choice = {0};
	Path *plain = get_cheapest_path_for_pathkeys(rel->pathlist, NIL, NULL, TOTAL_COST, false);
	bool has_outer_row = conditions_outer_params(root) != NULL;
	Path *path;
	ListCell *cell;

	if (plain == NULL || !join_mentions_distance(rel->baserestrictinfo) ||
		contain_volatile_functions((Node *) rel->baserestrictinfo) ||
		!scan_path_applies(root, rel, rte))
		return;
	plan = palloc0(sizeof(ScanPlan));
	foreach (cell, rel->baserestrictinfo)
		if (!OidIsValid(choice.index) && join_match_threshold(root, lfirst(cell), false, plan))
			choice = index_choose(rel, plan->vector, plan->facts.metric, InvalidOid);
	if (!OidIsValid(choice.index) || !(has_outer_row || choice.has_vectors))
		return;

	plan->facts.batching = has_outer_row ? BATCHING_NO_JOIN : BATCHING_NEEDLESS;
	path = scan_path_make(root, rel, plan, &choice);
	if (plan->facts.shared.selectivity < LEAST_THRESHOLD_SHARE &&
		(!has_outer_row || !plan->facts.shared.reads_whole_table))
		return;
	path->startup_cost = path->total_cost = plain->total_cost * THRESHOLD_COST_SHARE;
	add_path(rel, path);
}

void
scan_path_consider(PlannerInfo *root, RelOptInfo *rel, const RangeTblEntry *rte)
{
	ScanPlan found = {0};
	ScanPlan *plan;
	IndexChoice choice;
	Path *path;

	if (!can_search(root, rel, rte, &found, &choice))
	{
		offer_threshold(root, rel, rte);
		return;
	}

	plan = memcpy(palloc(sizeof(ScanPlan)), &found, sizeof(ScanPlan));
	if (conditions_outer_params(root) != NULL)
		plan->facts.batching = BATCHING_NO_JOIN;
	if (plan->facts.mode == SCAN_OPEN_ENDED && join_filter_absorb(root, rel, plan))
		plan->facts.mode = knn_limited_mode(root);
	if (plan->facts.mode == SCAN_OPEN_ENDED && !knn_allows_open_ended(root))
		return;
	path = scan_path_make(root, rel, plan, &choice);
	path->pathkeys = knn_pathkeys(root, rel, plan);

	/* With the distance in the target, a join or a gating Result above need not compute it. */
	if (!IS_OTHER_REL(rel))
	{
		path->pathtarget = copy_pathtarget(rel->reltarget);
		add_column_to_pathtarget(path->pathtarget, plan->distance, 0);
	}
	if (plan->facts.mode == SCAN_OPEN_ENDED && bms_membership(root->all_baserels) != BMS_SINGLETON)
		offer_open_ended(rel, path);
	else
		offer_limited(root, rel, path, plan);
}
