/*
 * join_order.c
 *	  Keeps the sort order when a join or a row lock drops rows of a BatchIvfScan.
 *
 * Such a scan cannot know how many rows are needed, and a deeper search can find
 * nearer rows than it has returned.  Its path claims the order all the same, so
 * that the planner builds joins that keep it and stop early.  This is the other
 * half of that claim.
 *
 * The scan's sequence does not depend on the OFFSET.  Each page is cut from that sequence
 * and only then sorted, so pages do not overlap.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "utils/lsyscache.h"

#include "planner/demand.h"
#include "planner/path_walk.h"
#include "planner/upper_paths.h"

/* Reading a vector from TOAST, in units of cpu_tuple_cost; a judgement.  The planner counts 0. */
#define TOAST_TUPLES 100

/* The rows that a demand is taken to count when that is not yet known. */
#define UNKNOWN_COUNT 10

/* The planner knows only the width in the row, which for a TOAST pointer is at most this. */
#define TOAST_POINTER_WIDTH 18

static ScanPlan *
open_ended_scan(Path *path)
{
	PathFinds finds = {0};
	ListCell *cell;

	path_walk(path, &finds);
	foreach (cell, finds.scans)
		if (((ScanPlan *) lfirst(cell))->facts.mode == SCAN_OPEN_ENDED)
			return lfirst(cell);
	return NULL;
}

static int64
estimate_count(PlannerInfo *root, Node *count)
{
	Const *value = (Const *) estimate_expression_value(root, count);

	return IsA(value, Const) && !value->constisnull ? Max(DatumGetInt64(value->constvalue), 1)
													: UNKNOWN_COUNT;
}

static Path *
first_rows(PlannerInfo *root, RelOptInfo *rel, Path *path, const Demand *demand)
{
	return (Path *) create_limit_path(root, rel, path, NULL, (Node *) demand->count,
									  LIMIT_OPTION_COUNT, 0,
									  estimate_count(root, (Node *) demand->count));
}

/* The first rows that the demand counts, in the order that the path claims. */
static Path *
sort_first_rows(PlannerInfo *root, RelOptInfo *rel, Path *path, const Demand *demand)
{
	return (Path *) create_sort_path(root, rel, first_rows(root, rel, path, demand),
									 root->query_pathkeys, -1);
}

static bool
sorts_after_limit(const PlannerInfo *root, const Demand *demand)
{
	return !root->parse->hasWindowFuncs &&
		   (demand->level == root->query_level || root->parse->rowMarks != NIL);
}

/* Windows must see their rows in order, so the sort goes under the lowest. */
static void
sort_under_windows(PlannerInfo *root, RelOptInfo *rel, WindowAggPath *window, const Demand *demand)
{
	Path *input = window->subpath;
	Cost per_row = (window->path.total_cost - input->total_cost) / Max(input->rows, 1);

	if (IsA(input, WindowAggPath))
		sort_under_windows(root, rel, (WindowAggPath *) input, demand);
	else
		input = window->subpath = sort_first_rows(root, rel, input, demand);
	window->path.rows = input->rows;
	window->path.startup_cost = input->startup_cost;
	window->path.total_cost = input->total_cost + per_row * input->rows;
}

static bool
is_toasted(PlannerInfo *root, const ScanPlan *scan)
{
	List *vars = pull_var_clause((Node *) scan->vector, PVC_RECURSE_PLACEHOLDERS);
	Var *column = vars != NIL ? linitial(vars) : NULL;

	return column != NULL && get_attavgwidth(root->simple_rte_array[column->varno]->relid,
											 column->varattno) <= TOAST_POINTER_WIDTH;
}

void
join_restore_order(PlannerInfo *root, RelOptInfo *joined, RelOptInfo *sorted)
{
	ScanPlan *scan = NULL;
	List *others = NIL;
	Demand demand;
	ListCell *cell;

	if (bms_membership(root->all_baserels) != BMS_MULTIPLE)
		return;
	foreach (cell, sorted->pathlist)
	{
		ScanPlan *found = open_ended_scan(lfirst(cell));

		if (found == NULL || !demand_of_level(root, &demand))
		{
			others = lappend(others, lfirst(cell));
			continue;
		}
		scan = found;
		if (IsA(lfirst(cell), WindowAggPath))
			sort_under_windows(root, sorted, lfirst(cell), &demand);
		else if (!sorts_after_limit(root, &demand))
			lfirst(cell) = sort_first_rows(root, sorted, lfirst(cell), &demand);
	}
	if (scan == NULL)
		return;

	/* The other paths compute the distance of every joined row. */
	foreach (cell, is_toasted(root, scan) ? others : NIL)
	{
		Path *path = lfirst(cell);
		Cost reads = joined->cheapest_total_path->rows * TOAST_TUPLES * cpu_tuple_cost;

		path->startup_cost += reads;
		path->total_cost += reads;
	}
	set_cheapest(sorted);
}

/* Every page must come from the same plan, so give the LIMIT the best input for the first. */
static void
plan_as_first_page(PlannerInfo *root, const RelOptInfo *ordered, RelOptInfo *final)
{
	LimitPath *limit = linitial(final->pathlist);
	int64 count = estimate_count(root, limit->limitCount);
	int64 offset = estimate_count(root, limit->limitOffset);
	LimitPath *best = NULL;
	ListCell *cell;

	foreach (cell, ordered->pathlist)
	{
		LimitPath *first = create_limit_path(root, final, lfirst(cell), NULL, limit->limitCount,
											 LIMIT_OPTION_COUNT, 0, count);

		if (best == NULL || first->path.total_cost < best->path.total_cost)
			best = first;
	}
	final->pathlist =
		list_make1(create_limit_path(root, final, best->subpath, limit->limitOffset,
									 limit->limitCount, LIMIT_OPTION_COUNT, offset, count));
}

static bool
has_open_ended_scan(const RelOptInfo *rel)
{
	ListCell *cell;

	foreach (cell, rel->pathlist)
		if (open_ended_scan(lfirst(cell)) != NULL)
			return true;
	return false;
}

void
join_sort_after_limit(PlannerInfo *root, RelOptInfo *ordered, RelOptInfo *final)
{
	bool locks = root->parse->rowMarks != NIL;
	Demand demand;
	ListCell *cell;

	if (root->parse->sortClause == NIL || !has_open_ended_scan(ordered) ||
		!demand_of_level(root, &demand) || !sorts_after_limit(root, &demand))
		return;
	if (demand.page != NULL && !locks)
		plan_as_first_page(root, ordered, final);
	foreach (cell, final->pathlist)
	{
		Path *path = lfirst(cell);

		if (open_ended_scan(path) == NULL)
			continue;
		if (demand.level != root->query_level)
			path = first_rows(root, final, path, &demand);
		if (locks)
			lfirst(cell) = merge_make_path(root, path, path, true);
		else
		{
			if (list_length(root->sort_pathkeys) > 1)
				page_block_bound(castNode(LimitPath, path));
			lfirst(cell) = create_sort_path(root, final, path, root->sort_pathkeys, -1);
		}
		if (lfirst(cell) == NULL)
			elog(ERROR, "a sort key is missing from the level's target list");
	}
}
