/*
 * join_order.c
 *	  Keeps the sort order when a join filters the rows of a BatchIvfScan.
 *
 * Such a scan cannot know how many rows are needed, and a deeper search can find
 * nearer rows than it has returned.  Its path claims the order all the same, so
 * that the planner builds joins that keep it and stop early.  This is the other
 * half of that claim.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "utils/lsyscache.h"

#include "planner/knn_order.h"
#include "planner/path_walk.h"
#include "planner/upper_paths.h"

/* Reading a vector from TOAST, in units of cpu_tuple_cost; a judgement.  The planner counts 0. */
#define TOAST_TUPLES 100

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

static Path *
sort_first_rows(PlannerInfo *root, RelOptInfo *ordered, Path *path)
{
	int64 estimate = root->limit_tuples > 0 ? (int64) Min(root->limit_tuples, 1e18) : 10;
	LimitPath *first =
		create_limit_path(root, ordered, path, NULL, (Node *) knn_rows_wanted(root->parse),
						  LIMIT_OPTION_COUNT, 0, estimate);

	return (Path *) create_sort_path(root, ordered, &first->path, root->sort_pathkeys, -1);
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
join_restore_order(PlannerInfo *root, RelOptInfo *joined, RelOptInfo *ordered)
{
	ScanPlan *scan = NULL;
	List *others = NIL;
	ListCell *cell;

	if (root->parse->limitCount == NULL || bms_membership(root->all_baserels) != BMS_MULTIPLE)
		return;
	foreach (cell, ordered->pathlist)
	{
		ScanPlan *found = open_ended_scan(lfirst(cell));

		if (found == NULL)
			others = lappend(others, lfirst(cell));
		else
		{
			scan = found;
			lfirst(cell) = sort_first_rows(root, ordered, lfirst(cell));
		}
	}
	if (scan == NULL || !is_toasted(root, scan))
		return;

	/* The other paths compute the distance of every joined row. */
	foreach (cell, others)
	{
		Path *path = lfirst(cell);
		Cost reads = joined->cheapest_total_path->rows * TOAST_TUPLES * cpu_tuple_cost;

		path->startup_cost += reads;
		path->total_cost += reads;
	}
}
