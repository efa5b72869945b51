/*
 * table_merge.h
 *	  BatchIvfMerge, which sorts the nearest rows of several tables in plain SQL.
 *	  Unlike Sort and Merge Append it is stable, so ties break by table and then
 *	  by row position, as they do in batchivf_search.
 */
#ifndef BATCHIVF_TABLE_MERGE_H
#define BATCHIVF_TABLE_MERGE_H

#include "nodes/extensible.h"

extern const CustomScanMethods table_merge_plan_methods;

/* Put the node in the place of each Sort by distance over scans in SCAN_LIMIT. */
extern void table_merge_replace_sorts(PlannerInfo *root, RelOptInfo *ordered);

#endif
