/*
 * shard_path.h
 *	  The planner's paths for plain SQL over shards; see shard_scan.h.
 */
#ifndef BATCHIVF_SHARD_PATH_H
#define BATCHIVF_SHARD_PATH_H

#include "nodes/pathnodes.h"

/* Give a foreign table a BatchIvfShardScan if the query is a kNN search that its shard can run. */
extern void shard_path_consider(PlannerInfo *root, RelOptInfo *rel, const RangeTblEntry *rte);

/* Put a BatchIvfShards on each sorted path that has such scans. */
extern void shard_path_gather(RelOptInfo *ordered);

#endif
