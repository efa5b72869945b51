/*
 * join_filter.h
 *	  Turns the joins above a search back into conditions on its table's rows.
 */
#ifndef BATCHIVF_JOIN_FILTER_H
#define BATCHIVF_JOIN_FILTER_H

#include "nodes/pathnodes.h"

#include "table/scan_plan.h"

/*
 * Give the plan conditions that a row passes just if the query level's joins will
 * keep it.  Returns false, and leaves the plan alone, if there are none to be had
 * or they would cost too much.
 */
extern bool join_filter_absorb(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan);

/*
 * The same where the query vector comes from the other side of "joinrel", for the joins that are
 * still to come.  "leaf" is the searched table or its first partition, and the conditions are
 * on the table.
 */
extern bool join_filter_absorb_later(PlannerInfo *root, const RelOptInfo *joinrel, RelOptInfo *leaf,
									 ScanPlan *plan);

/* For each join as it is planned: tell it how few rows such a scan has, or do without it. */
extern void join_filter_adjust(PlannerInfo *root, RelOptInfo *joinrel);

#endif
