/*
 * call_run.h
 *	  Runs a call of batchivf_search: a nested executor over the call's query,
 *	  started again for each micro-batch.
 */
#ifndef BATCHIVF_CALL_RUN_H
#define BATCHIVF_CALL_RUN_H

#include "executor/execdesc.h"

#include "executor/scan_node.h"
#include "function/call_merge.h"
#include "function/call_query.h"
#include "types/queries.h"

/* A row of the result; valid until the next. */
typedef struct Hit
{
	int query_index;
	int rank;
	double distance;
	Datum *values; /* of the fields that were asked for */
	bool *isnull;
} Hit;

typedef struct CallRun
{
	const Call *call;
	List *fields;
	CallQuery *query;
	QueryDesc *executor;
	List *scans;			 /* ScanNodes */
	struct ShardRun *shards; /* or NULL */
	BatchChannel channel;

	QueryBatch queries;
	int batch_first; /* the micro-batch, as positions in those */
	int batch_count;
	bool in_batch;
	bool has_run; /* the executor needs a rescan */
	int64 batch_hits;

	/* With query_index in the filter, a micro-batch is searched a group at a time. */
	GroupingParams *group_params;
	int *members; /* the group's queries, as positions in the micro-batch */

	/* Unless one scan's rows can be passed on as they come. */
	MemoryContext merge_context;
	Answer *answers;
	TupleTableSlot *merged;
	int merged_query;
	int64 merged_position;

	Hit hit;

	/* For EXPLAIN. */
	int64 query_total;
	int64 batch_total;
	SearchStats unsearched_stats;
} CallRun;

/*
 * Plan the call and check privileges, in the current memory context.  "fields"
 * is an integer list of attribute numbers; the last two are as for an executor.
 */
extern CallRun *call_run_begin(const Call *call, List *fields, Snapshot snapshot, int instrument,
							   int eflags);
extern void call_run_end(CallRun *run);

/* Start on a batch, which must stay valid.  A run can search any number, one after another. */
extern void call_run_start(CallRun *run, const QueryBatch *queries);

/* The next row, or NULL at the end of the batch. */
extern const Hit *call_run_next(CallRun *run);

/* For EXPLAIN ANALYZE.  Adds nothing, and returns false, unless the runs have the same plan. */
extern bool call_run_add_counters(CallRun *total, CallRun *run);

/* All the attribute numbers of a row type, for "fields". */
extern List *call_run_all_fields(TupleDesc item_type);

/* The hit's "item", in the current memory context; fields that were not asked for are NULL. */
extern Datum call_run_make_item(const CallRun *run, TupleDesc item_type);

#endif
