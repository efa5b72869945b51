/*
 * scan_path.h
 *	  The planner's paths for BatchIvfScan.
 */
#ifndef BATCHIVF_SCAN_PATH_H
#define BATCHIVF_SCAN_PATH_H

#include "nodes/pathnodes.h"

#include "planner/index_choice.h"

/*
 * What a scan for a threshold is taken to cost, beside the plain scan that
 * computes each distance.
 */
#define THRESHOLD_COST_SHARE 0.25

/* Is this a table whose rows a BatchIvfScan can fetch: a local heap, not a parent of others? */
extern bool scan_path_applies(PlannerInfo *root, RelOptInfo *rel, const RangeTblEntry *rte);

/* Plain SQL: give the relation a BatchIvfScan if the query is a kNN search that has an index. */
extern void scan_path_consider(PlannerInfo *root, RelOptInfo *rel, const RangeTblEntry *rte);

/* A path for the plan, which is offered to nobody. */
extern Path *scan_path_make(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan,
							const IndexChoice *choice);

/* Set the rows and costs of a search to which the LIMIT applies directly. */
extern void scan_path_cost_limited(PlannerInfo *root, Path *path, const ScanPlan *plan);

/* The function: make a scan in SCAN_BATCH, of the plan's vector, the relation's only path. */
extern void scan_path_for_batch(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan,
								const IndexChoice *choice);

#endif
