/*
 * join_paths.h
 *	  What is added to a query level's finished paths where a BatchIvfScan is
 *	  part of a join.
 */
#ifndef BATCHIVF_JOIN_PATHS_H
#define BATCHIVF_JOIN_PATHS_H

#include "nodes/pathnodes.h"

/* Sort the first LIMIT + OFFSET rows of each path that has a scan in SCAN_OPEN_ENDED. */
extern void join_restore_order(PlannerInfo *root, RelOptInfo *joined, RelOptInfo *ordered);

/* Put a BatchIvfReadAhead on the outer side of each nested loop that is a kNN join. */
extern void join_add_read_ahead(PlannerInfo *root);

#endif
