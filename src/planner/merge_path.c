/*
 * merge_path.c
 *	  Plans BatchIvfMerge.
 */
#include "postgres.h"

#include "nodes/nodeFuncs.h"
#include "optimizer/tlist.h"

#include "executor/merge_node.h"
#include "executor/node.h"
#include "planner/path_walk.h"
#include "planner/upper_paths.h"

/* LockRows finds its row ids by the names that the planner gives only to the topmost node. */
static Plan *
create_plan_node(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist, List *clauses,
				 List *children)
{
	if (boolVal(lsecond(path->custom_private)))
		apply_tlist_labeling(((Plan *) linitial(children))->targetlist, root->processed_tlist);
	return pass_through_plan(&merge_plan_methods, tlist, children, path->custom_private);
}

static const CustomPathMethods path_methods = {"BatchIvfMerge", create_plan_node};

/* The column, from 1, that has this sort key; or 0. */
static int
find_key(const PathTarget *target, const SortGroupClause *key)
{
	for (int i = 0; i < list_length(target->exprs); i++)
		if (get_pathtarget_sortgroupref(target, i) == key->tleSortGroupRef)
			return i + 1;
	return 0;
}

Path *
merge_make_path(const PlannerInfo *root, const Path *model, Path *input, bool keeps_row_marks)
{
	List *keys = NIL;
	ListCell *cell;

	foreach (cell, root->parse->sortClause)
	{
		const SortGroupClause *key = lfirst(cell);
		int column = find_key(input->pathtarget, key);

		if (column == 0)
			return NULL;
		keys = lappend(keys,
					   list_make4_oid(column, key->sortop,
									  exprCollation(list_nth(input->pathtarget->exprs, column - 1)),
									  key->nulls_first));
	}
	return node_make_path(model, &path_methods, list_make1(input),
						  list_make2(keys, makeBoolean(keeps_row_marks)));
}

static bool
has_limited_scan(Path *path)
{
	PathFinds finds = {0};

	path_walk(path, &finds);
	return finds.scans != NIL && ((ScanPlan *) linitial(finds.scans))->facts.mode == SCAN_LIMIT;
}

void
merge_replace_sorts(PlannerInfo *root, RelOptInfo *ordered)
{
	ListCell *cell;

	if (root->parse->hasWindowFuncs || root->parse->hasAggs)
		return;
	foreach (cell, ordered->pathlist)
	{
		Path **place = (Path **) &lfirst(cell);
		Path *merge = NULL;

		if (IsA(*place, ProjectionPath))
			place = &((ProjectionPath *) *place)->subpath;
		if (IsA(*place, SortPath) && has_limited_scan(*place))
			merge = merge_make_path(root, *place, ((SortPath *) *place)->subpath, false);
		if (merge != NULL)
			*place = merge;
	}
}
