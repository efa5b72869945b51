/*
 * call_run.c
 *	  Cuts a batch into micro-batches, hands each to the tables, and returns the
 *	  rows in order.
 */
#include "postgres.h"

#include <limits.h>

#include "access/htup_details.h"
#include "executor/executor.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "function/call_run.h"
#include "parallel/parallel_search.h"
#include "shard/shard_run.h"

/* How many rows a range search finds is learned from micro-batches that start small. */
#define FIRST_RANGE_BATCH 16
#define RANGE_BATCH_GROWTH 8

/* What a row takes in a merge, beside its fields. */
#define MERGED_ROW_BYTES 128

static void
prepare_merge(CallRun *run)
{
	TupleDesc fields = CreateTemplateTupleDesc(run->query->field_count);

	for (int i = 1; i <= fields->natts; i++)
		TupleDescCopyEntry(fields, (AttrNumber) i, run->executor->tupDesc, (AttrNumber) i);
	run->merged = MakeSingleTupleTableSlot(fields, &TTSOpsMinimalTuple);
	run->merge_context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf merge", ALLOCSET_DEFAULT_SIZES);
}

CallRun *
call_run_begin(const Call *call, List *fields, Snapshot snapshot, int instrument, int eflags)
{
	CallRun *run = palloc0(sizeof(CallRun));
	bool only_scans;
	ListCell *cell;

	run->call = call;
	run->fields = fields;
	PushActiveSnapshot(snapshot);
	run->query = call_query_plan(call, fields);
	run->executor = CreateQueryDesc(run->query->plan, call->filter != NULL ? call->filter : "",
									GetActiveSnapshot(), InvalidSnapshot, None_Receiver,
									run->query->params, NULL, instrument);
	ExecutorStart(run->executor, eflags);
	PopActiveSnapshot();

	run->scans = scan_find_nodes(run->executor->planstate);
	foreach (cell, run->scans)
	{
		ScanNode *scan = lfirst(cell);

		scan->channel = &run->channel;
		table_search_tune(scan->search, &call->tuning);
	}
	run->channel.batch.k = call->k;
	run->channel.batch.min_distance = call->min_distance;
	run->channel.batch.max_distance = call->max_distance;
	if (run->query->shards != NIL)
		run->shards = shard_run_begin(run->query->shards, run->query->space->metric,
									  run->executor->planstate);
	only_scans = run->query->unsearched == NULL && run->shards == NULL;
	if (run->query->each != NULL)
		run->group_params =
			call_each_begin(run->query->each, run->executor->estate, only_scans ? run->scans : NIL);
	if (list_length(run->scans) != 1 || !only_scans || run->query->each != NULL)
		prepare_merge(run);
	return run;
}

void
call_run_end(CallRun *run)
{
	if (!(run->executor->estate->es_top_eflags & EXEC_FLAG_EXPLAIN_ONLY))
		ExecutorFinish(run->executor);
	ExecutorEnd(run->executor);
	FreeQueryDesc(run->executor);
}

void
call_run_start(CallRun *run, const QueryBatch *queries)
{
	bool all_skipped = run->call->skip_unindexed && !run->query->has_only_tables;

	if (run->query->each != NULL)
		call_each_check_count(run->query->each, queries->count);
	run->queries = *queries;
	run->batch_first = all_skipped ? queries->count : 0;
	run->in_batch = false;
	run->hit.query_index = 0;
}

static Size
merged_row_bytes(const CallRun *run)
{
	return MERGED_ROW_BYTES + run->executor->plannedstmt->planTree->plan_width;
}

static int64
most_range_rows(const CallRun *run)
{
	return (int64) (budget_bytes(BUDGET_QUERIES) / merged_row_bytes(run));
}

/* With no k, size the next micro-batch by the rows that the last one found, with room to spare. */
static int
most_range_queries(CallRun *run)
{
	double last = run->batch_count;
	double fitting = last * (double) most_range_rows(run) / 2 / (double) (run->batch_hits + 1);

	if (run->channel.overflowed)
		fitting = last / RANGE_BATCH_GROWTH;
	return last > 0 ? (int) Max(Min(fitting, last * RANGE_BATCH_GROWTH), 1) : FIRST_RANGE_BATCH;
}

/* How many of the next queries fit in memory.  The tables take turns, so the hungriest decides. */
static int
micro_batch_size(CallRun *run)
{
	MicroBatch batch = run->channel.batch;
	SearchOptions exact = {.k = batch.k == SEARCH_ALL_ROWS ? 1 : Min(batch.k, INT_MAX)};
	Size merged = run->merge_context != NULL ? 2 * exact.k * merged_row_bytes(run) : 0;
	Size budget = budget_bytes(BUDGET_QUERIES);
	int size = run->queries.count - run->batch_first;
	ListCell *cell;

	if (batch.k == SEARCH_ALL_ROWS)
		size = Min(size, most_range_queries(run));
	batch.queries = run->queries.queries + run->batch_first;
	batch.count = size = (int) Min(size, budget / (merged + MERGED_ROW_BYTES) + 1);
	if (run->query->unsearched != NULL)
	{
		Size each =
			search_bytes_per_query(NULL, NULL, &exact, micro_batch_largest(&batch)) + merged;

		size = (int) Min(size, Max(budget / each, 1));
	}
	foreach (cell, size > 1 ? run->scans : NIL)
	{
		TableSearch *search = ((ScanNode *) lfirst(cell))->search;

		size = parallel_batch_size(search, &batch, size,
								   table_search_answer_bytes(search, exact.k) + merged, budget);
	}
	return size;
}

/* The next row of the call's query.  The channel then says whether a scan has searched for it. */
static TupleTableSlot *
next_row(CallRun *run)
{
	MemoryContext caller = MemoryContextSwitchTo(run->executor->estate->es_query_cxt);
	TupleTableSlot *row;

	run->channel.query = -1;
	row = ExecProcNode(run->executor->planstate);
	MemoryContextSwitchTo(caller);
	if (TupIsNull(row))
		return NULL;
	if (run->shards != NULL)
		shard_run_read_row(run->shards, row, &run->channel);
	return row;
}

/* Start the plan, or start it again, for the batch in the channel. */
static void
start_plan(CallRun *run)
{
	MemoryContext caller = MemoryContextSwitchTo(run->executor->estate->es_query_cxt);

	if (run->shards != NULL)
		shard_run_set_batch(run->shards, &run->channel.batch, NULL);
	if (run->has_run)
		ExecReScan(run->executor->planstate);
	run->has_run = true;
	MemoryContextSwitchTo(caller);
}

/* Have every table search the batch in the channel, and return each query's best rows. */
static Nearest *
search_tables(CallRun *run)
{
	const MicroBatch *batch = &run->channel.batch;
	SearchRequest request = {
		.space = run->query->space,
		.options = {.k = batch->k,
					.recall = 1,
					.min_distance = batch->min_distance,
					.max_distance = batch->max_distance},
		.queries = batch->queries,
		.query_count = batch->count,
		.first_query_index = batch->first_query_index,
		.stats = &run->unsearched_stats,
	};
	Merge *merge = merge_begin(&request, run->merged->tts_tupleDescriptor, batch->max_rows);
	TupleTableSlot *row;

	if (run->query->group_keys != NULL)
		merge_by_groups(merge, run->query->group_keys, run->query->group_fields);
	start_plan(run);
	while ((row = next_row(run)) != NULL)
	{
		CHECK_FOR_INTERRUPTS();
		if (run->channel.query >= 0)
			merge_add(merge, run->channel.query, run->channel.distance, run->channel.table, row);
		else
			merge_add_unsearched(merge, row);
	}
	run->channel.overflowed |= !merge_finish(merge);
	if (batch->max_rows > 0)
		run->channel.batch.max_rows = Max(merge->room, 1);
	return merge->nearest;
}

static void
select_query(void *arg, int position)
{
	const CallRun *run = arg;

	call_each_select(run->query->each, run->batch_first + position + 1);
}

static void
select_member(void *arg, int member)
{
	select_query(arg, ((CallRun *) arg)->members[member]);
}

/*
 * Search the micro-batch one group at a time.  A query of another length than its
 * group's first waits to start a group itself, so that an error has its number.
 */
static void
search_groups(CallRun *run)
{
	MicroBatch *batch = &run->channel.batch;
	int count = run->batch_count;
	int *next_in_group = query_groups_link(run->group_params, count, select_query, run);
	Vectors *open =
		memcpy(palloc(count * sizeof(Vectors)), batch->queries, count * sizeof(Vectors));
	Vectors *queries = palloc(count * sizeof(Vectors));

	run->members = palloc(count * sizeof(int));
	batch->queries = queries;
	batch->select_query = select_member;
	batch->select_arg = run;
	for (int first = 0; first < count && !run->channel.overflowed; first++)
	{
		const Nearest *nearest;

		if (open[first].count == 0)
			continue;
		batch->count = 0;
		batch->first_query_index = run->batch_first + first + 1;
		for (int query = first; query < count; query = next_in_group[query])
			if (open[query].count > 0 && open[query].dims == open[first].dims)
			{
				run->members[batch->count] = query;
				queries[batch->count++] = open[query];
				open[query].count = 0;
			}
		select_query(run, first);
		nearest = search_tables(run);
		for (int member = 0; member < batch->count; member++)
			run->answers[run->members[member]] = nearest[member].answer;
	}
}

static void
merge_micro_batch(CallRun *run)
{
	MemoryContext caller = MemoryContextSwitchTo(run->merge_context);

	MemoryContextReset(run->merge_context);
	run->answers = palloc0(run->batch_count * sizeof(Answer));
	run->merged_query = 0;
	run->merged_position = 0;
	if (run->query->each != NULL)
		search_groups(run);
	else
	{
		const Nearest *nearest = search_tables(run);

		for (int query = 0; query < run->batch_count; query++)
			run->answers[query] = nearest[query].answer;
	}
	MemoryContextSwitchTo(caller);
}

static void
start_micro_batch(CallRun *run)
{
	MicroBatch *batch = &run->channel.batch;

	batch->count = micro_batch_size(run);
	batch->queries = run->queries.queries + run->batch_first;
	batch->first_query_index = run->batch_first + 1;
	if (run->shards != NULL)
		batch->count = shard_run_batch_size(batch->queries, batch->count);
	batch->max_rows = batch->k == SEARCH_ALL_ROWS && batch->count > 1 ? most_range_rows(run) : 0;
	run->channel.overflowed = false;
	run->batch_count = batch->count;
	run->batch_hits = 0;
	run->in_batch = true;
	run->query_total += batch->count;
	run->batch_total++;
	if (run->merge_context != NULL)
		merge_micro_batch(run);
	else
		start_plan(run);
}

/* One whose answers outgrew their memory has returned none, and is searched again in parts. */
static void
end_micro_batch(CallRun *run)
{
	Assert(!run->channel.overflowed || run->batch_hits == 0);
	run->in_batch = false;
	if (!run->channel.overflowed)
		run->batch_first += run->batch_count;
	else
	{
		run->query_total -= run->batch_count;
		run->batch_total--;
	}
}

static void
set_hit(CallRun *run, int query, double distance, TupleTableSlot *row)
{
	int query_index = run->batch_first + query + 1;
	int rank = query_index == run->hit.query_index ? run->hit.rank + 1 : 1;

	slot_getallattrs(row);
	run->hit = (Hit){query_index, rank, distance, row->tts_values, row->tts_isnull};
	run->batch_hits++;
}

static bool
next_merged(CallRun *run)
{
	for (; run->merged_query < run->batch_count; run->merged_query++)
	{
		const Answer *answer = &run->answers[run->merged_query];

		if (run->merged_position < answer->count)
		{
			const Neighbor *best = &answer->neighbors[run->merged_position++];

			set_hit(run, run->merged_query, best->distance,
					ExecStoreMinimalTuple(best->payload, run->merged, false));
			return true;
		}
		run->merged_position = 0;
	}
	return false;
}

static bool
next_passed_on(CallRun *run)
{
	TupleTableSlot *row = next_row(run);

	if (row == NULL)
		return false;
	set_hit(run, run->channel.query, run->channel.distance, row);
	return true;
}

const Hit *
call_run_next(CallRun *run)
{
	for (;;)
	{
		CHECK_FOR_INTERRUPTS();
		if (run->in_batch && !run->channel.overflowed &&
			(run->merge_context != NULL ? next_merged(run) : next_passed_on(run)))
			return &run->hit;
		if (run->in_batch)
			end_micro_batch(run);
		if (run->batch_first == run->queries.count)
			return NULL;
		start_micro_batch(run);
	}
}

static bool
list_nodes(PlanState *node, void *nodes)
{
	*(List **) nodes = lappend(*(List **) nodes, node);
	return planstate_tree_walker(node, list_nodes, nodes);
}

static bool
is_same_node(const PlanState *a, const PlanState *b)
{
	bool is_scan = IsA(a, CustomScanState) || IsA(a, ForeignScanState);

	return nodeTag(a) == nodeTag(b) &&
		   (!is_scan || ((const ScanState *) a)->ss_currentRelation ==
							((const ScanState *) b)->ss_currentRelation);
}

bool
call_run_add_counters(CallRun *total, CallRun *run)
{
	MemoryContext caller = MemoryContextSwitchTo(GetMemoryChunkContext(run));
	List *sums = NIL;
	List *nodes = NIL;
	ListCell *sum;
	ListCell *node;

	list_nodes(total->executor->planstate, &sums);
	list_nodes(run->executor->planstate, &nodes);
	MemoryContextSwitchTo(caller);
	if (list_length(sums) != list_length(nodes))
		return false;
	forboth (sum, sums, node, nodes)
		if (!is_same_node(lfirst(sum), lfirst(node)))
			return false;

	forboth (sum, sums, node, nodes)
	{
		InstrEndLoop(((PlanState *) lfirst(sum))->instrument);
		InstrEndLoop(((PlanState *) lfirst(node))->instrument);
		InstrAggNode(((PlanState *) lfirst(sum))->instrument,
					 ((PlanState *) lfirst(node))->instrument);
	}
	forboth (sum, total->scans, node, run->scans)
		table_counters_add(&((ScanNode *) lfirst(sum))->search->counters,
						   &((ScanNode *) lfirst(node))->search->counters);
	total->query_total += run->query_total;
	total->batch_total += run->batch_total;
	total->unsearched_stats.rows_scored += run->unsearched_stats.rows_scored;
	return true;
}

List *
call_run_all_fields(TupleDesc item_type)
{
	List *fields = NIL;

	for (int i = 0; i < item_type->natts; i++)
		if (!TupleDescAttr(item_type, i)->attisdropped)
			fields = lappend_int(fields, i + 1);
	return fields;
}

Datum
call_run_make_item(const CallRun *run, TupleDesc item_type)
{
	Datum *values = palloc0(item_type->natts * sizeof(Datum));
	bool *isnull = memset(palloc(item_type->natts), true, item_type->natts);
	ListCell *cell;

	foreach (cell, run->fields)
	{
		values[lfirst_int(cell) - 1] = run->hit.values[foreach_current_index(cell)];
		isnull[lfirst_int(cell) - 1] = run->hit.isnull[foreach_current_index(cell)];
	}
	return HeapTupleGetDatum(heap_form_tuple(item_type, values, isnull));
}
