/*
 * parallel_search.h
 *	  Decides whether a batch is searched with parallel workers, and with how many.
 */
#ifndef BATCHIVF_PARALLEL_SEARCH_H
#define BATCHIVF_PARALLEL_SEARCH_H

#include "planner/table_search.h"

/*
 * How many of "available" queries like this one to hand to parallel_search at
 * once; 0 if they would get no workers.  It may be more than one process could
 * search, so that workers start seldom.  The answers, of "kept_bytes" each, may
 * take "budget" for each process.
 */
extern int parallel_batch_size(TableSearch *search, const Vectors *query, int64 k, int available,
							   Size kept_bytes, Size budget);

/* Like table_search, for a batch of any size. */
extern Answer *parallel_search(TableSearch *search, const MicroBatch *batch);

#endif
