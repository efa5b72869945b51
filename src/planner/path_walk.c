/*
 * path_walk.c
 *	  Knows the children of each kind of path that can stand above a scan.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/extensible.h"
#include "optimizer/appendinfo.h"

#include "compat.h"
#include "planner/path_walk.h"

#define ONLY_CHILD(Type)                                                                           \
	case T_##Type:                                                                                 \
		return list_make1(&((Type *) path)->subpath)

static List *
places_in(List *paths)
{
	List *places = NIL;
	ListCell *cell;

	foreach (cell, paths)
		places = lappend(places, &lfirst(cell));
	return places;
}

List *
path_child_places(Path *path)
{
	switch (nodeTag(path))
	{
		ONLY_CHILD(AggPath);
		ONLY_CHILD(GatherMergePath);
		ONLY_CHILD(GatherPath);
		ONLY_CHILD(GroupPath);
		ONLY_CHILD(GroupingSetsPath);
		ONLY_CHILD(LimitPath);
		ONLY_CHILD(LockRowsPath);
		ONLY_CHILD(MaterialPath);
		ONLY_CHILD(MemoizePath);
		ONLY_CHILD(ModifyTablePath);
		ONLY_CHILD(ProjectionPath);
		ONLY_CHILD(ProjectSetPath);
		ONLY_CHILD(UniquePath);
		ONLY_CHILD(UpperUniquePath);
		ONLY_CHILD(WindowAggPath);
		case T_SortPath:
		case T_IncrementalSortPath:
			return list_make1(&((SortPath *) path)->subpath);
		case T_AppendPath:
			return places_in(((AppendPath *) path)->subpaths);
		case T_MergeAppendPath:
			return places_in(((MergeAppendPath *) path)->subpaths);
		case T_CustomPath:
			return places_in(((CustomPath *) path)->custom_paths);
		case T_NestPath:
		case T_MergePath:
		case T_HashPath:
			return list_make2(&((JoinPath *) path)->outerjoinpath,
							  &((JoinPath *) path)->innerjoinpath);
		default:
			return NIL;
	}
}

List *
path_children(Path *path)
{
	List *children = path_child_places(path);
	ListCell *cell;

	foreach (cell, children)
		lfirst(cell) = *(Path **) lfirst(cell);
	return children;
}

bool
has_scan_plan(const char *name)
{
	return strcmp(name, "BatchIvfScan") == 0 || strcmp(name, "BatchIvfShardScan") == 0;
}

List *
plan_children(Plan *plan)
{
	switch (nodeTag(plan))
	{
		case T_Append:
			return ((Append *) plan)->appendplans;
		case T_MergeAppend:
			return ((MergeAppend *) plan)->mergeplans;
		case T_SubqueryScan:
			return list_make1(((SubqueryScan *) plan)->subplan);
		case T_CustomScan:
			return ((CustomScan *) plan)->custom_plans;
		default:
			return list_make2(plan->lefttree, plan->righttree);
	}
}

ScanPlan *
scan_path_plan(const Path *path)
{
	const CustomPath *custom = (const CustomPath *) path;

	if (!IsA(path, CustomPath) || !has_scan_plan(custom->methods->CustomName))
		return NULL;
	return linitial(custom->custom_private);
}

void
path_walk(Path *path, PathFinds *finds)
{
	ScanPlan *scan = scan_path_plan(path);
	List *children = path_children(path);
	ListCell *cell;

	check_stack_depth();
	if (scan != NULL && scan->join_params != NIL)
		finds->joined_scans = lappend(finds->joined_scans, scan);
	else if (scan != NULL)
		finds->scans = lappend(finds->scans, scan);
	else if (IsA(path, SubqueryScanPath))
		finds->subqueries = lappend(finds->subqueries, path);
	else
		foreach (cell, children)
			path_walk(lfirst(cell), finds);
}

Node *
path_translate(PlannerInfo *root, Node *expression, RelOptInfo *rel)
{
	return IS_OTHER_REL(rel) ? ADJUST_TO_MEMBER(root, expression, rel) : expression;
}
