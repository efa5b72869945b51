/*
 * table_search.h
 *	  Searches one micro-batch in one table: the entry point to this folder.
 *	  The function and plain SQL both come through here.
 */
#ifndef BATCHIVF_TABLE_SEARCH_H
#define BATCHIVF_TABLE_SEARCH_H

#include "table/table_state.h"

/* A query that takes as much memory as any in the batch. */
extern const Vectors *micro_batch_largest(const MicroBatch *batch);

extern TableSearch *table_search_begin(CustomScanState *node, const ScanPlan *plan, List *columns);
extern void table_search_end(TableSearch *search);

extern void table_counters_add(TableCounters *total, const TableCounters *more);

/* Put a call's arguments in force, over the settings. */
extern void table_search_tune(TableSearch *search, const Tuning *arguments);

/* About how much memory a query takes while it is searched, and how much its answer keeps. */
extern Size table_search_working_bytes(TableSearch *search, const Vectors *query,
									   const MicroBatch *batch);
extern Size table_search_answer_bytes(TableSearch *search, int64 k);

/* About how long "count" such queries take, in the units of cost.h. */
extern double table_search_cost(TableSearch *search, const Vectors *query, int64 k, int count);

/*
 * Is a search for k rows, with the shallower ones before it, worth trying before an exact scan?
 * "spent" is the sum of their Answers' costs.  The second function asks only about that.
 */
extern bool table_search_depth_pays(TableSearch *search, const Vectors *query, int64 k, int count,
									double spent);
extern bool table_search_has_overspent(TableSearch *search, const Vectors *query, double spent);

/* Go on to another step of a page; see qual_caches.h. */
extern void table_search_switch_step(TableSearch *search, int step);

/* The rows under all the conditions as shared ones, for the query whose parameters are set. */
extern TableRows *table_search_query_rows(TableSearch *search);

/* How many rows may be tested one at a time, before reading all of those would have been better. */
extern double table_search_tests_allowed(TableSearch *search);

/*
 * An Answer per query, in the current memory context; NULL past max_rows.  A
 * neighbour's payload is a MinimalTuple of "columns", or NULL if the row has yet to be fetched.
 */
extern Answer *table_search(TableSearch *search, const MicroBatch *batch);

#define PAYLOADS_AHEAD 16

/* Prefetch an answer's payloads, which lie in memory in the table's order and not in its own. */
static inline void
table_search_prefetch(const Answer *answer)
{
	for (int64 i = 0; i < Min(answer->count, PAYLOADS_AHEAD); i++)
		__builtin_prefetch(answer->neighbors[i].payload);
}

/* The same for the rest, as the row at "position" is returned. */
static inline void
table_search_prefetch_later(const Answer *answer, int64 position)
{
	if (position + PAYLOADS_AHEAD < answer->count)
		__builtin_prefetch(answer->neighbors[position + PAYLOADS_AHEAD].payload);
}

#endif
