/*
 * path_walk.h
 *	  Moves about the planner's structures: down trees of paths, and from a
 *	  parent table to a partition.
 */
#ifndef BATCHIVF_PATH_WALK_H
#define BATCHIVF_PATH_WALK_H

#include "nodes/pathnodes.h"

#include "table/scan_plan.h"

typedef struct PathFinds
{
	List *scans;		/* the ScanPlans of this query level */
	List *joined_scans; /* those, kept apart, whose queries come from a join of that level */
	List *subqueries;	/* its SubqueryScanPaths, which are not entered */
} PathFinds;

/*
 * The inputs of a path that can stand above a scan, at its own query level; a
 * join's outer first.
 */
extern List *path_children(Path *path);

/* The same as pointers to where the path keeps them, so that they can be replaced. */
extern List *path_child_places(Path *path);

/* Is the custom path or node of this name a search, with a ScanPlan? */
extern bool has_scan_plan(const char *name);

/* The inputs of a finished plan, subqueries in FROM included; some may be NULL. */
extern List *plan_children(Plan *plan);

/* The plan that a BatchIvfScan path will become, which may still be changed; else NULL. */
extern ScanPlan *scan_path_plan(const Path *path);

/* Append the scans and subqueries in the tree to "finds". */
extern void path_walk(Path *path, PathFinds *finds);

/* An expression of the query's, in terms of a relation that may be a partition or a branch. */
extern Node *path_translate(PlannerInfo *root, Node *expression, RelOptInfo *rel);

#endif
