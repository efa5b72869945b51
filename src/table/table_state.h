/*
 * table_state.h
 *	  The state of one table's search, and the micro-batches that it is given.
 */
#ifndef BATCHIVF_TABLE_STATE_H
#define BATCHIVF_TABLE_STATE_H

#include "index/describe.h"
#include "table/index_quals.h"
#include "table/query_groups.h"
#include "table/table_rows.h"
#include "table/tuning.h"

/* A MinimalTuple's header and the allocator's. */
#define PAYLOAD_OVERHEAD 48

typedef struct TableCounters
{
	int64 queries;
	int64 batches;
	int64 own_queries;		/* that turned to their own rows plan */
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
	IndexQuals *index_quals; /* or NULL */
	int row_width;			 /* of the columns that the nodes above need; an estimate */

	/* The recall, probes and refine in force; each batch brings its k and distances. */
	SearchOptions options;
	FilterStrategy strategy;

	/* With query_quals: the search that takes them as shared conditions.  NULL until it is needed.
	 */
	struct TableSearch *own;
	GroupingParams *query_params;
	GroupingParams *own_params; /* all that the own search's conditions read; or NULL */
	StringInfoData own_image;
	bool own_has_image;

	struct Grouping *grouping; /* see group_search.h; or NULL */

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

	/* If this is above k, a search that turns to the exact scan finds so many instead. */
	int64 exact_k;

	/* In a range search, whose size nobody knows: give up once the answers hold more.  Or 0. */
	int64 max_rows;

	/* In an exact search that keeps many rows: read the table, and leave the answers in its order.
	 */
	bool in_table_order;

	/* With conditions on the outer row: sets the parameters to those of one query. */
	QuerySelector select_query;
	void *select_arg;

	/* For a slice of a larger batch: its part of the memory for payloads.  Otherwise 0. */
	double payload_share;
} MicroBatch;

static inline void
micro_batch_select(const MicroBatch *batch, int query)
{
	if (batch->select_query != NULL)
		batch->select_query(batch->select_arg, query);
}

#endif
