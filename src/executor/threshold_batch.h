/*
 * threshold_batch.h
 *	  Finds all the rows within a distance of each query in a batch, exactly.
 */
#ifndef BATCHIVF_THRESHOLD_BATCH_H
#define BATCHIVF_THRESHOLD_BATCH_H

#include "executor/scan_batcher.h"

/* The count of an Answer that was not searched for, since a plain scan is the better way. */
#define ANSWER_BY_PLAIN_SCAN (-2)

/* A batcher whose searches have a k of SEARCH_ALL_ROWS, or of 1 if any row in range will do. */
extern Batcher *threshold_batcher(ScanPlan *plan, TableSearch *search);

/* Can another index find the rows that pass a query's own conditions? */
static inline bool
has_own_index(const TableSearch *search)
{
	return search->plan->query_quals != NIL && !search->facts->own.reads_whole_table;
}

#endif
