/*
 * table_search.h
 *	  Searches one micro-batch in one table: chooses the filter strategy and
 *	  runs the engine.  The function and plain SQL both come through here.
 */
#ifndef BATCHIVF_TABLE_SEARCH_H
#define BATCHIVF_TABLE_SEARCH_H

#include "index/describe.h"
#include "table/table_rows.h"
#include "table/tuning.h"

typedef struct TableCounters
{
	int64 queries;
	int64 batches;
	uint32 strategies_used; /* a bit for each FilterStrategy */
	SearchStats stats;
	int workers_planned; /* the most for any batch */
	int workers_launched;
} TableCounters;

typedef struct TableSearch
{
	const ScanPlan *plan;
	const ScanFacts *facts;
	List *columns;
	const Space *space;
	TableRows *rows;
	Relation index; /* or NULL */
	IndexSummary summary;
	int row_width; /* of the columns that the nodes above need; an estimate */

	/* The recall, probes and refine in force; each batch brings its k and distances. */
	SearchOptions options;
	FilterStrategy strategy;

	/* For EXPLAIN. */
	TableCounters counters;
	const char *not_parallel; /* why a batch that was worth workers got none */
} TableSearch;

/* How the state of every BatchIvfScan starts. */
typedef struct TableScanState
{
	CustomScanState node;
	TableSearch *search;
} TableScanState;

typedef struct MicroBatch
{
	const Vectors *queries;
	int count;
	int64 first_query_index; /* as in SearchRequest */
	int64 k;
	double min_distance;
	double max_distance;

	/* In a range search, whose size nobody knows: give up once the answers hold more.  Or 0. */
	int64 max_rows;

	/* With conditions on the outer row: sets the parameters to those of one query. */
	void (*select_query)(void *arg, int query);
	void *select_arg;

	/* For a slice of a larger batch: its part of the memory for payloads.  Otherwise 0. */
	double payload_share;
} MicroBatch;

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
 * An Answer per query, in the current memory context; NULL past max_rows.  A
 * neighbour's payload is a MinimalTuple of "columns", or NULL if the row has yet to be fetched.
 */
extern Answer *table_search(TableSearch *search, const MicroBatch *batch);

/* Prefetch an answer's payloads, which lie in memory in the table's order and not in its own. */
static inline void
table_search_prefetch(const Answer *answer)
{
	for (int64 i = 0; i < Min(answer->count, 16); i++)
		__builtin_prefetch(answer->neighbors[i].payload);
}

#endif
