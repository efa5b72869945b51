/*
 * join_read_ahead.c
 *	  Plans BatchIvfReadAhead for kNN joins, and judges what may be read ahead.
 *
 * The node changes neither rows nor order, and costs next to nothing, so it is
 * put into the nested loops in place, once the planner has made them all.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "optimizer/paramassign.h"
#include "optimizer/pathnode.h"

#include "executor/node.h"
#include "executor/read_ahead.h"
#include "planner/join_read_ahead.h"
#include "planner/path_walk.h"
#include "planner/upper_paths.h"
#include "settings.h"

/* A kNN join's inner side. */
typedef struct InnerSide
{
	List *scans;   /* ScanPlans */
	List *certain; /* those that run whenever the inner side does, gating_quals aside */
	List *params;  /* the PlannerParamItems that come from the outer side */
} InnerSide;

static List *
scans_within(Path *path)
{
	PathFinds finds = {0};

	path_walk(path, &finds);
	for (int i = 0; i < list_length(finds.subqueries); i++)
		path_walk(((SubqueryScanPath *) list_nth(finds.subqueries, i))->subpath, &finds);
	return finds.scans;
}

static bool
is_table(const RelOptInfo *rel)
{
	return IS_SIMPLE_REL(rel) && rel->rtekind == RTE_RELATION;
}

/*
 * Might a condition that names no column, and that no scan tests, keep the
 * subquery from running?
 */
static bool
is_gated(const PlannerInfo *level)
{
	int relid;

	return level == NULL || (level->hasPseudoConstantQuals &&
							 !(bms_get_singleton_member(level->all_baserels, &relid) &&
							   is_table(level->simple_rel_array[relid])));
}

/* A LIMIT of 0 reads nothing.  A scan knows that of its own query level. */
static bool
may_read_nothing(Path *path)
{
	Node *count = IsA(path, LimitPath) ? ((LimitPath *) path)->limitCount : NULL;
	PathFinds finds = {0};

	if (count == NULL || IsA(count, Const))
		return false;
	path_walk(path, &finds);
	return finds.scans == NIL;
}

/*
 * The scans that run whenever the path does.  That holds for all the partitions
 * of a table, but only for the first branch of a UNION and a nested loop's outer side.
 */
static List *
certain_scans(Path *path)
{
	ScanPlan *scan = scan_path_plan(path);
	List *children = path_children(path);
	List *found = NIL;
	ListCell *cell;

	check_stack_depth();
	if (scan != NULL)
		return scan->facts.has_other_gates ? NIL : list_make1(scan);
	if (IsA(path, SubqueryScanPath))
		return is_gated(path->parent->subroot)
				   ? NIL
				   : certain_scans(((SubqueryScanPath *) path)->subpath);
	if (IsA(path, HashPath) || IsA(path, MergePath) || may_read_nothing(path))
		return NIL;
	foreach (cell, children)
		if (foreach_current_index(cell) == 0 || is_table(path->parent))
			found = list_concat(found, certain_scans(lfirst(cell)));
	return found;
}

bool
ahead_runs_every_scan(PlannerInfo *level)
{
	ListCell *cell;

	if (is_gated(level))
		return false;
	foreach (cell, fetch_upper_rel(level, UPPERREL_FINAL, NULL)->pathlist)
		if (list_difference_ptr(scans_within(lfirst(cell)), certain_scans(lfirst(cell))) != NIL)
			return false;
	return true;
}

static bool
is_supplied_by(const Node *item, Relids outer)
{
	if (IsA(item, Var))
		return bms_is_member(((const Var *) item)->varno, outer);
	return IsA(item, PlaceHolderVar) && bms_overlap(((const PlaceHolderVar *) item)->phrels, outer);
}

static InnerSide *
examine_inner_side(const JoinPath *join)
{
	InnerSide *inner = palloc0(sizeof(InnerSide));
	PathFinds finds = {0};
	ListCell *cell;
	ListCell *param;

	path_walk(join->innerjoinpath, &finds);
	foreach (cell, finds.subqueries)
	{
		SubqueryScanPath *subquery = lfirst(cell);
		int before = list_length(inner->params);

		foreach (param, subquery->path.parent->subplan_params)
			if (is_supplied_by(((PlannerParamItem *) lfirst(param))->item,
							   join->outerjoinpath->parent->relids))
				inner->params = lappend(inner->params, lfirst(param));
		if (list_length(inner->params) > before)
			inner->scans = list_concat(inner->scans, scans_within(subquery->subpath));
	}
	foreach (cell, IS_SIMPLE_REL(join->innerjoinpath->parent) ? finds.joined_scans : NIL)
	{
		inner->scans = lappend(inner->scans, lfirst(cell));
		inner->params =
			list_concat_unique_ptr(inner->params, ((ScanPlan *) lfirst(cell))->join_params);
	}
	if (inner->scans != NIL)
		inner->certain = certain_scans(join->innerjoinpath);
	return inner;
}

/* Looks only into what contain_volatile_functions does not, and for row locks. */
static bool
hides_side_effects(Node *node, void *arg)
{
	PlannerInfo *root = arg;

	if (node == NULL)
		return false;
	if (IsA(node, RestrictInfo))
		return hides_side_effects((Node *) ((RestrictInfo *) node)->clause, root);
	if (IsA(node, SubPlan))
	{
		PlannerInfo *subroot = list_nth(root->glob->subroots, ((SubPlan *) node)->plan_id - 1);

		if (subroot != NULL && (contain_volatile_functions((Node *) subroot->parse) ||
								hides_side_effects((Node *) subroot->parse, root)))
			return true;
	}
	if (IsA(node, Query))
		return ((Query *) node)->rowMarks != NIL ||
			   query_tree_walker((Query *) node, hides_side_effects, root, 0);
	return expression_tree_walker(node, hides_side_effects, root);
}

bool
ahead_has_side_effects(PlannerInfo *root, void *node)
{
	return contain_volatile_functions(node) || hides_side_effects(node, root);
}

static Node *
find_cte(PlannerInfo *root, const RangeTblEntry *rte)
{
	ListCell *cell;

	for (Index level = 0; level < rte->ctelevelsup; level++)
		root = root->parent_root;
	foreach (cell, root->parse->cteList)
		if (strcmp(lfirst_node(CommonTableExpr, cell)->ctename, rte->ctename) == 0)
			return lfirst_node(CommonTableExpr, cell)->ctequery;
	return NULL;
}

/* Could anyone tell that more rows were read from these relations than were used? */
static bool
reading_is_observable(PlannerInfo *root, Relids relids)
{
	for (int i = 1; i < root->simple_rel_array_size; i++)
	{
		RelOptInfo *rel = root->simple_rel_array[i];
		RangeTblEntry *rte = root->simple_rte_array[i];

		if (rel == NULL ||
			!(bms_is_member(i, relids) || bms_overlap(rel->top_parent_relids, relids)))
			continue;
		if (ahead_has_side_effects(root, list_make4(rte->subquery, rte->functions,
													rte->values_lists, rte->tablefunc)) ||
			ahead_has_side_effects(root, list_make2(rel->baserestrictinfo, rel->joininfo)) ||
			(rte->rtekind == RTE_CTE && ahead_has_side_effects(root, find_cte(root, rte))))
			return true;
	}
	return false;
}

static bool
computes_side_effects(PlannerInfo *root, List *paths)
{
	ListCell *cell;

	check_stack_depth();
	foreach (cell, paths)
		if (ahead_has_side_effects(root, ((Path *) lfirst(cell))->pathtarget->exprs) ||
			computes_side_effects(root, path_children(lfirst(cell))))
			return true;
	return false;
}

/* A custom scan cannot carry the row id of a partitioned table that is being changed. */
static bool
carries_row_identity(const Path *path)
{
	ListCell *cell;

	foreach (cell, path->pathtarget->exprs)
		if (IsA(lfirst(cell), Var) && lfirst_node(Var, cell)->varno == ROWID_VAR)
			return true;
	return false;
}

Batching
ahead_judge_outer_side(PlannerInfo *root, Path *outer, bool with_target)
{
	bool is_upper = IS_UPPER_REL(outer->parent);

	if (!settings_enable_batching)
		return BATCHING_DISABLED;
	if (reading_is_observable(root, is_upper ? root->all_baserels : outer->parent->relids) ||
		computes_side_effects(root, with_target ? list_make1(outer) : path_children(outer)) ||
		(is_upper && ahead_has_side_effects(root, root->parse->havingQual)))
		return BATCHING_SIDE_EFFECTS;
	return carries_row_identity(outer) ? BATCHING_UPDATES_PARTITIONS : BATCHING_ON;
}

Batching
ahead_judge_scan(const ScanPlan *scan)
{
	if (scan->facts.volatile_filter)
		return BATCHING_VOLATILE_FILTER;
	if (contain_subplans((Node *) list_make3(scan->query, scan->limit, scan->range_quals)))
		return BATCHING_INDIRECT;
	return BATCHING_ON;
}

/* Outer joins may have marked either the value or the column. */
int
ahead_find_column(List *tlist, Node *item)
{
	ListCell *cell;

	foreach (cell, tlist)
	{
		Node *column = (Node *) lfirst_node(TargetEntry, cell)->expr;

		if (IsA(item, Var) && IsA(column, Var) &&
			((Var *) item)->varno == ((Var *) column)->varno &&
			((Var *) item)->varattno == ((Var *) column)->varattno)
			return foreach_current_index(cell);
		if (IsA(item, PlaceHolderVar) && IsA(column, PlaceHolderVar) &&
			((PlaceHolderVar *) item)->phid == ((PlaceHolderVar *) column)->phid)
			return foreach_current_index(cell);
		if (equal(item, column))
			return foreach_current_index(cell);
	}
	return -1;
}

bool
ahead_reads_every_row(const PlannerInfo *root)
{
	for (; root != NULL; root = root->parent_root)
		if (root->tuple_fraction > 0)
			return false;
	return true;
}

/* A join plans its outer side first, so the scans can still be told where to find the node. */
static Plan *
create_plan_node(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist, List *clauses,
				 List *children)
{
	InnerSide *inner = linitial(path->custom_private);
	List *input = ((Plan *) linitial(children))->targetlist;
	FeedPlan feed = {.self = assign_special_exec_param(root)};
	RowDemand demand = {.every_row = ahead_reads_every_row(root)};
	ListCell *cell;

	foreach (cell, inner->params)
	{
		PlannerParamItem *param = lfirst(cell);
		int column = ahead_find_column(input, param->item);

		if (column < 0)
			continue;
		feed.params = lappend_int(feed.params, param->paramId);
		feed.columns = lappend_int(feed.columns, column);
	}
	foreach (cell, inner->scans)
	{
		ScanPlan *scan = lfirst(cell);

		scan->facts.batching = ahead_judge_scan(scan);
		scan->facts.read_ahead_param = feed.self;
		scan->facts.runs_for_every_row = list_member_ptr(inner->certain, scan);
	}

	return read_ahead_make_plan(tlist, children, list_make1(&feed), &demand);
}

static const CustomPathMethods path_methods = {"BatchIvfReadAhead", create_plan_node};

bool
ahead_serves_join(const Path *path)
{
	return IsA(path, CustomPath) && ((const CustomPath *) path)->methods == &path_methods;
}

void
join_consider_read_ahead(PlannerInfo *root, JoinPath *join)
{
	Path *outer = join->outerjoinpath;
	InnerSide *inner;
	Batching verdict;
	bool useful = false;
	ListCell *cell;

	if (ahead_serves_join(outer))
		return;
	inner = examine_inner_side(join);
	if (inner->scans == NIL)
		return;

	verdict = ahead_judge_outer_side(root, outer, true);
	foreach (cell, inner->scans)
	{
		ScanPlan *scan = lfirst(cell);
		Batching own = verdict == BATCHING_ON ? ahead_judge_scan(scan) : verdict;

		if (own == BATCHING_ON)
			useful = true;
		else
			scan->facts.batching = own;
	}
	if (useful)
		join->outerjoinpath =
			node_make_path(outer, &path_methods, list_make1(outer), list_make1(inner));
}

void
join_add_read_ahead(PlannerInfo *root)
{
	ListCell *rel;
	ListCell *cell;

	if (!root->hasLateralRTEs)
		return;
	foreach (rel, root->join_rel_list)
		foreach (cell, lfirst_node(RelOptInfo, rel)->pathlist)
		{
			Path *path = lfirst(cell);

			while (IsA(path, ProjectionPath) || IsA(path, ProjectSetPath))
				path = IsA(path, ProjectionPath) ? ((ProjectionPath *) path)->subpath
												 : ((ProjectSetPath *) path)->subpath;
			if (IsA(path, NestPath))
				join_consider_read_ahead(root, (JoinPath *) path);
		}
}
