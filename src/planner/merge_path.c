/*
 * merge_path.c
 *	  Plans BatchIvfMerge.
 */
#include "postgres.h"

#include "access/stratnum.h"
#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"

#include "compat.h"
#include "executor/merge_node.h"
#include "executor/node.h"
#include "planner/path_walk.h"
#include "planner/upper_paths.h"

static Plan *
create_plan_node(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist, List *clauses,
				 List *children)
{
	return pass_through_plan(&merge_plan_methods, tlist, children, path->custom_private);
}

static const CustomPathMethods path_methods = {"BatchIvfMerge", create_plan_node};

static bool
has_limited_scan(Path *path)
{
	PathFinds finds = {0};

	path_walk(path, &finds);
	return finds.scans != NIL && ((ScanPlan *) linitial(finds.scans))->facts.mode == SCAN_LIMIT;
}

static Path *
replace_sort(SortPath *sort)
{
	EquivalenceClass *key = linitial_node(PathKey, sort->path.pathkeys)->pk_eclass;
	Expr *distance = linitial_node(EquivalenceMember, key->ec_members)->em_expr;
	PathKey *order = linitial(sort->path.pathkeys);
	ListCell *cell;

	if (list_length(sort->path.pathkeys) > 1 || exprType((Node *) distance) != FLOAT8OID ||
		!PATHKEY_ASCENDS(order) || order->pk_nulls_first || key->ec_has_volatile)
		return &sort->path;

	foreach (cell, sort->subpath->pathtarget->exprs)
		if (equal(lfirst(cell), distance))
			return node_make_path(&sort->path, &path_methods, list_make1(sort->subpath),
								  list_make1_int(foreach_current_index(cell) + 1));
	return &sort->path;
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

		if (IsA(*place, ProjectionPath))
			place = &((ProjectionPath *) *place)->subpath;
		if (IsA(*place, SortPath) && has_limited_scan(*place))
			*place = replace_sort((SortPath *) *place);
	}
}
