/*
 * threshold_batch.c
 *	  Chooses how each query with a threshold and no LIMIT is answered.
 *
 * A search of the index rules a row out for a fraction of what PostgreSQL's own
 * scan pays, but pays more for each row that it keeps, and has nothing to return
 * until it has read them all.  So the batch is first compared with a few rows.  If
 * many are in range, the batch shares a scan of the table instead.  A query that
 * shares too little either way is left to the plain scan, which streams.
 *
 * Where one row is enough, as under EXISTS, the few rows are those that the plain
 * scan would read first, and they answer the queries that it would answer quickly.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "executor/threshold_batch.h"
#include "parallel/parallel_search.h"
#include "table/strategy.h"

/* The constants are judgements. */

/* With more than one row in this many in range, a query gains only by sharing the table's pages. */
#define DENSE_RATIO 8
#define SAMPLED_ROWS 64

/* The head start reads this share of the table, which costs about what a search does. */
#define HEAD_START_SHARE 0.125
#define SHORTEST_HEAD_START 256
#define ROUND_GROWTH 4

/* This part of it will do, once the queries that still wait would have read a table between them.
 */
#define LEAST_HEAD_START 4

/* A query leaves the head start once this many rows in range have failed its own conditions. */
#define MOST_FAILURES 16

/* Fewer queries than this share too little to repay a head start, or a search of a small table. */
#define FEWEST_QUERIES 4
#define SMALL_TABLE 512

/* The rows that a query is given room for.  A batch whose queries find more is cut short. */
#define USUAL_ROWS 16

/* What the engine holds for each row of an answer, beside the answer. */
#define WORKING_BYTES 128

/* Microseconds that a row in range costs from the index, beyond what it does from the table. */
#define KEPT_ROW_COST 0.8

/* A plain scan of this share of the table, and so many rows more, costs what a search does. */
#define FEW_ROWS_SHARE 0.01
#define FEW_ROWS 32

/* A batch while it is compared with a few rows, in rounds. */
typedef struct Trial
{
	TableSearch *search;
	const MicroBatch *batch;
	Answer *answers;
	bool *settled; /* the query has its answer */
	int *in_range; /* for each query: how many of the rows so far */
	int64 compared;
	int64 visible; /* rows sampled, whether or not they pass the shared conditions */
	int64 round_end;
	int64 last_row;
	double enough_pairs; /* of rows and waiting queries, to end a head start early */

	/* The queries that take part, and their positions in the batch. */
	int count;
	int *members;
	Vectors *queries;

	SearchRequest request;
	ExactSearch *exact;
	MemoryContext vector_context;
} Trial;

static bool
note_row_in_range(void *arg, int member, ItemPointer row)
{
	Trial *trial = arg;
	TableRows *rows = trial->search->rows;
	int query = trial->members[member];

	if (trial->settled[query] || ++trial->in_range[query] > MOST_FAILURES || trial->batch->k > 1)
		return false;
	if (rows->query_quals != NULL)
		micro_batch_select(trial->batch, query);
	trial->settled[query] = rows->query_quals == NULL || rows_pass_query(rows, row);
	return trial->settled[query];
}

static void
start_round(Trial *trial)
{
	for (int i = 0; i < trial->count; i++)
		trial->queries[i] = trial->batch->queries[trial->members[i]];
	trial->request.queries = trial->queries;
	trial->request.query_count = trial->count;
	trial->exact = exact_begin(&trial->request, note_row_in_range, trial);
}

static void
leave_to_plain_scan(Trial *trial, int query)
{
	trial->answers[query].count = ANSWER_BY_PLAIN_SCAN;
	trial->settled[query] = true;
}

static bool
is_dense(const Trial *trial, int query)
{
	return trial->compared >= DENSE_RATIO &&
		   (int64) trial->in_range[query] * DENSE_RATIO > trial->compared;
}

static void
finish_round(Trial *trial)
{
	Answer *found = exact_finish(trial->exact);
	int kept = 0;

	for (int i = 0; i < trial->count; i++)
	{
		int query = trial->members[i];
		bool has_failed = trial->batch->k == 1 && trial->in_range[query] > MOST_FAILURES;

		if (trial->settled[query])
			trial->answers[query] = found[i];
		else if (has_failed && is_dense(trial, query))
			leave_to_plain_scan(trial, query);
		else if (!has_failed)
			trial->members[kept++] = query;
	}
	trial->count = kept;
	trial->exact = NULL;
	pfree(found);
}

/* A RowVisitor, for rows that pass the shared conditions. */
static bool
compare_row(void *arg, ItemPointer row)
{
	Trial *trial = arg;
	MemoryContext caller;
	Vectors value;
	bool visible;

	if (trial->exact == NULL)
		start_round(trial);
	caller = MemoryContextSwitchTo(trial->vector_context);
	visible = rows_read_vector(trial->search->rows, row, &value);
	MemoryContextSwitchTo(caller);
	if (visible)
		exact_add(trial->exact, row, &value);
	MemoryContextReset(trial->vector_context);

	if (++trial->compared == trial->round_end)
	{
		finish_round(trial);
		trial->round_end *= ROUND_GROWTH;
	}
	if (trial->batch->k == 1 && (double) trial->compared * trial->count >= trial->enough_pairs &&
		trial->compared * LEAST_HEAD_START >= trial->last_row)
		trial->last_row = trial->compared;
	return trial->count > 0 && trial->compared < trial->last_row;
}

static bool
compare_if_passing(void *arg, ItemPointer row)
{
	Trial *trial = arg;

	trial->visible++;
	return !rows_pass_shared(trial->search->rows, row) || compare_row(trial, row);
}

/* Does another index find only a few rows for the batch's first, middle and last query? */
static bool
own_rows_are_few(TableSearch *search, const MicroBatch *batch)
{
	for (int half = 0; half <= 2; half++)
	{
		micro_batch_select(batch, (batch->count - 1) * half / 2);
		if (!rows_try_to_collect(table_search_query_rows(search),
								 FEW_ROWS + search->facts->table_rows * FEW_ROWS_SHARE))
			return false;
	}
	return true;
}

static double
expected_rows(const Trial *trial, int query)
{
	return trial->batch->k == 1 ? 1
								: trial->in_range[query] * trial->search->facts->table_rows /
									  (double) Max(trial->visible, 1);
}

/* How many rows the answers of one search may hold. */
static int64
room_for_rows(TableSearch *search, bool in_table_order)
{
	Size row_bytes = in_table_order ? 2 * sizeof(Neighbor)
									: table_search_answer_bytes(search, 1) + WORKING_BYTES;

	return (int64) Max(budget_bytes(BUDGET_QUERIES) / search->facts->tables / row_bytes, 1);
}

static void
take_sample(Trial *trial)
{
	TableSearch *search = trial->search;
	bool can_share = trial->batch->count >= FEWEST_QUERIES && !has_own_index(search);
	double most = can_share ? (double) room_for_rows(search, true) / FEWEST_QUERIES : 0;

	trial->last_row = PG_INT64_MAX;
	rows_visit_sample(search->rows, SAMPLED_ROWS, search->facts->table_rows, compare_if_passing,
					  trial);
	if (trial->exact != NULL)
		finish_round(trial);
	for (int query = 0; query < trial->batch->count; query++)
		if (is_dense(trial, query) && expected_rows(trial, query) > most)
			leave_to_plain_scan(trial, query);
}

static void
give_head_start(Trial *trial)
{
	TableSearch *search = trial->search;
	double rows = has_own_index(search) ? 0 : search->facts->table_rows * HEAD_START_SHARE;

	trial->round_end = 1;
	trial->enough_pairs = Max(search->facts->table_rows, SHORTEST_HEAD_START * trial->count);
	trial->last_row = (int64) Max(rows, SHORTEST_HEAD_START);
	if (search->rows->cache->collected)
		rows_visit_matches(search->rows, compare_row, trial);
	else
		rows_scan(search->rows, compare_row, trial);
	if (trial->exact != NULL)
		finish_round(trial);

	/* If the rows ran out, those that are still waiting have none. */
	for (int i = 0; trial->compared < trial->last_row && i < trial->count; i++)
		trial->settled[trial->members[i]] = true;
}

/* Is it cheaper to read the vectors from the index than from the table, given the rows to keep? */
static bool
index_is_cheaper(const Trial *trial, double kept)
{
	TableSearch *search = trial->search;
	Workload work = strategy_workload(search, &trial->request.options, trial->batch->count);
	double saving;

	work.matches = work.table_rows;
	if (trial->visible > 0)
		work.matches *= (double) trial->compared / (double) trial->visible;
	saving = cost_of_table_scan(&work) - cost_of_flat_scan(&work);

	/* The index's lists let it skip pairs; take that to halve what the queries add. */
	saving += cost_of_flat_scan(&work) / 2;
	work.queries = 1;
	saving -= cost_of_flat_scan(&work) / 2;
	return search->summary.has_vectors && search->space->metric != METRIC_MAXSIM &&
		   saving > kept * KEPT_ROW_COST;
}

static void
run_trial(Trial *trial)
{
	TableSearch *search = trial->search;
	const MicroBatch *batch = trial->batch;
	bool pays = batch->count >= FEWEST_QUERIES ||
				(batch->k > 1 && search->facts->table_rows >= SMALL_TABLE &&
				 (batch->count > 1 || (!has_own_index(search) && index_is_cheaper(trial, 0))));

	if (pays && has_own_index(search))
		pays = !own_rows_are_few(search, batch);
	if (pays)
	{
		trial->vector_context =
			AllocSetContextCreate(CurrentMemoryContext, "batchivf vector", ALLOCSET_DEFAULT_SIZES);
		if (batch->k > 1)
			take_sample(trial);
		else
			give_head_start(trial);
		MemoryContextDelete(trial->vector_context);
	}

	/* A query that is alone gains only by reading the vectors from the index. */
	if (pays && batch->count == 1)
		pays = index_is_cheaper(trial, expected_rows(trial, 0));
	for (int query = 0; !pays && query < batch->count; query++)
		leave_to_plain_scan(trial, query);
}

static void
select_member(void *arg, int member)
{
	const Trial *trial = arg;

	micro_batch_select(trial->batch, trial->members[member]);
}

/* Search for the first "count" members; returns false if their answers outgrow the memory. */
static bool
search_members(Trial *trial, int count, bool in_table_order)
{
	TableSearch *search = trial->search;
	FilterStrategy strategy = search->strategy;
	MicroBatch batch = *trial->batch;
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf answers", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Answer *found;

	batch.queries = trial->queries;
	batch.count = count;
	batch.in_table_order = in_table_order;
	batch.max_rows = batch.k > 1 ? room_for_rows(search, in_table_order) : 0;
	batch.select_query = batch.select_query != NULL ? select_member : NULL;
	batch.select_arg = trial;

	/* For one query, testing the few rows in range costs less than finding all that pass. */
	if (trial->batch->count == 1 && strategy == STRATEGY_AUTO && search->rows->shared_quals != NULL)
		search->strategy = STRATEGY_RECHECK;
	if (count == 1)
		micro_batch_select(&batch, 0);
	found = parallel_search(search, &batch);
	search->strategy = strategy;

	MemoryContextSwitchTo(caller);
	for (int i = 0; found != NULL && i < count; i++)
		trial->answers[trial->members[i]] = found[i];
	if (found == NULL)
		MemoryContextDelete(context);
	return found != NULL;
}

/* Search for as many unsettled queries as memory allows; returns the first that is left out. */
static int
search_unsettled(Trial *trial)
{
	double expected = 0;
	double room;
	bool in_table_order;
	int total = 0;
	int count = 1;

	for (int query = 0; query < trial->batch->count; query++)
	{
		if (trial->settled[query])
			continue;
		trial->queries[total] = trial->batch->queries[query];
		trial->members[total++] = query;
		expected += expected_rows(trial, query);
	}
	if (total == 0)
		return trial->batch->count;

	/* Half the room is left for the sample's error. */
	in_table_order = trial->batch->k > 1 && !index_is_cheaper(trial, expected);
	room = (double) room_for_rows(trial->search, in_table_order) / 2 -
		   expected_rows(trial, trial->members[0]);
	for (; count < total && expected_rows(trial, trial->members[count]) <= Max(room, 0); count++)
		room -= expected_rows(trial, trial->members[count]);
	while (!search_members(trial, count, in_table_order))
	{
		if (count == 1)
		{
			leave_to_plain_scan(trial, trial->members[0]);
			break;
		}
		count = Max(count / 4, 1);
	}
	return count < total ? trial->members[count] : trial->batch->count;
}

static Answer *
search_batch(void *arg, const MicroBatch *batch)
{
	TableSearch *search = arg;
	int answered;
	TableCounters *counters = &search->counters;
	TableCounters before = *counters;
	Trial trial = {
		.search = search,
		.batch = batch,
		.answers = palloc0(batch->count * sizeof(Answer)),
		.settled = palloc0(batch->count * sizeof(bool)),
		.in_range = palloc0(batch->count * sizeof(int)),
		.count = batch->count,
		.members = palloc(batch->count * sizeof(int)),
		.queries = palloc(batch->count * sizeof(Vectors)),
		.request = {.space = search->space,
					.options = strategy_options(search, batch),
					.stats = &counters->stats},
	};

	for (int query = 0; query < batch->count; query++)
		trial.members[query] = query;
	run_trial(&trial);
	answered = search_unsettled(&trial);
	if (answered < batch->count)
		trial.answers[answered].count = ANSWER_POSTPONED;
	counters->queries = before.queries + answered;
	counters->batches = Max(counters->batches, before.batches + 1);
	return trial.answers;
}

static int
batch_size(void *arg, const MicroBatch *like, int most, Size budget)
{
	TableSearch *search = arg;
	MicroBatch usual = *like;

	usual.k = Min(like->k, USUAL_ROWS);
	return parallel_batch_size(search, &usual, most,
							   table_search_answer_bytes(search, usual.k) * search->facts->tables,
							   budget);
}

Batcher *
threshold_batcher(ScanPlan *plan, TableSearch *search)
{
	TableRows *rows = search->rows;

	return batcher_begin_for(plan, (BatchTarget){rows->node, search->space, rows->shared_params,
												 rows, batch_size, search_batch, search});
}
