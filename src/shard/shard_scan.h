/*
 * shard_scan.h
 *	  The executor nodes of plain SQL over shards.
 *
 * A BatchIvfShardScan stands for one foreign table, so PostgreSQL prunes it and
 * merges it with local partitions as it would any scan.  Its child is the table's
 * ordinary plan.  One BatchIvfShards, above them all, lets their shards work at once.
 */
#ifndef BATCHIVF_SHARD_SCAN_H
#define BATCHIVF_SHARD_SCAN_H

#include "shard/shard_plan.h"
#include "table/scan_plan.h"

extern const CustomScanMethods shard_scan_methods;
extern const CustomScanMethods shards_methods;

/* Fill in a BatchIvfShardScan's custom_exprs and custom_private. */
extern void shard_scan_store(const ScanPlan *plan, const Shard *shard, CustomScan *node);

#endif
