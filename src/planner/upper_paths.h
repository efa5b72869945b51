/*
 * upper_paths.h
 *	  What is added to a query level's finished paths around its BatchIvfScans.
 */
#ifndef BATCHIVF_UPPER_PATHS_H
#define BATCHIVF_UPPER_PATHS_H

#include "nodes/pathnodes.h"

/* A BatchIvfMerge by the level's ORDER BY, like "model"; NULL if the input lacks a key. */
extern Path *merge_make_path(const PlannerInfo *root, const Path *model, Path *input,
							 bool keeps_row_marks);

/* Put a BatchIvfMerge in the place of each Sort by distance over scans in SCAN_LIMIT. */
extern void merge_replace_sorts(PlannerInfo *root, RelOptInfo *ordered);

/*
 * Sort the rows that the level needs, in each path that has a scan in SCAN_OPEN_ENDED.
 * "sorted" is the first step that relies on their order: the windows, or else ORDER BY.
 */
extern void join_restore_order(PlannerInfo *root, RelOptInfo *joined, RelOptInfo *sorted);

/* The same where that waits for the level's LIMIT, or its row locks. */
extern void join_sort_after_limit(PlannerInfo *root, RelOptInfo *ordered, RelOptInfo *final);

/* Put a BatchIvfPages under each LIMIT with an OFFSET that bounds scans. */
extern void page_add_steps(PlannerInfo *root, RelOptInfo *final);

/* Put one under this LIMIT that only keeps a sort below from knowing the bound. */
extern void page_block_bound(LimitPath *limit);

/* Raise a NOTICE for each table that the level compares by distance without its index. */
extern void index_misses_report(PlannerInfo *root, RelOptInfo *final);

/* Put a BatchIvfReadAhead on the outer side of each nested loop that is a kNN join. */
extern void join_add_read_ahead(PlannerInfo *root);

/* The same for one nested loop. */
extern void join_consider_read_ahead(PlannerInfo *root, JoinPath *join);

/* Likewise below each evaluation of a correlated subquery that holds a BatchIvfScan. */
extern void subquery_add_read_ahead(PlannerInfo *root, RelOptInfo *final);

#endif
