/*
 * parallel_search.h
 *	  Decides whether a batch is searched with parallel workers, and with how many.
 */
#ifndef BATCHIVF_PARALLEL_SEARCH_H
#define BATCHIVF_PARALLEL_SEARCH_H

#include "table/table_search.h"

/*
 * How many of "available" queries like the largest in "batch" to hand to
 * parallel_search at once; at least one.  Each keeps this many bytes until its
 * rows have been returned, and each process may take "budget".
 */
extern int parallel_batch_size(TableSearch *search, const MicroBatch *batch, int available,
							   Size kept, Size budget);

/* Like table_search, for a batch of any size. */
extern Answer *parallel_search(TableSearch *search, const MicroBatch *batch);

#endif
