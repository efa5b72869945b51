/*
 * scan_batcher.h
 *	  Answers the query that a plain-SQL scan has been started for, searching it
 *	  together with those of the outer rows that have been read ahead.
 */
#ifndef BATCHIVF_SCAN_BATCHER_H
#define BATCHIVF_SCAN_BATCHER_H

#include "table/table_search.h"

/* A scan that needs more rows searches again for more: each such search is one depth. */
#define MAX_DEPTHS 16

/* A search for up to this many rows fits in any memory. */
#define ALWAYS_SEARCHED 2048

/* As an Answer's count: memory has no room for it, nor for those after it.  Never the first's. */
#define ANSWER_POSTPONED (-1)

typedef struct Batcher Batcher;

/* Where a batcher sends its micro-batches. */
typedef struct BatchTarget
{
	PlanState *node;
	const Space *space;
	const Bitmapset *shared_params; /* a micro-batch's queries have equal values for these */
	TableRows *rows;				/* NULL unless it is a local table */

	/* How many queries, from 1 to "most", fit in the budget if each is like the one given. */
	int (*batch_size)(void *arg, const MicroBatch *like, int most, Size budget);

	/* An Answer per query, in the current memory context. */
	Answer *(*search)(void *arg, const MicroBatch *batch);
	void *arg;
} BatchTarget;

/* Updates plan->facts.batching whenever it finds that it cannot batch. */
extern Batcher *batcher_begin(ScanPlan *plan, TableSearch *search);
extern Batcher *batcher_begin_for(ScanPlan *plan, BatchTarget target);

/* The scan starts again, with new values for the parameters in "changed". */
extern void batcher_rescan(Batcher *batcher, const Bitmapset *changed);

/* Call before each scan first reads rows: it selects the QualCache for the current parameters. */
extern void batcher_start_query(Batcher *batcher);

/* The current query, in the current memory context. */
extern void batcher_read_query(Batcher *batcher, Vectors *query);

/*
 * Go on to another step of a page.  Each has its own answers and batches, so that they do
 * not depend on how many steps follow.
 */
extern void batcher_switch_step(Batcher *batcher, int step);

/*
 * The current query's answer for the k and distances in "wanted"; valid until the next rescan.
 * Lowers its exact_k to what memory had room for.
 */
extern Answer batcher_answer(Batcher *batcher, int depth, MicroBatch *wanted);

#endif
