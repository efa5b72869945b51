/*
 * maxsim.c
 *	  Searching an index whose rows have several vectors each, by ColBERT's
 *	  MaxSim (Khattab and Zaharia, 2020).
 *
 * Queries go in waves, each through all its stages.  Those that cost too much
 * give way to one exact scan at the end, and so do the waves still to come if
 * those so far were no cheaper.  The constants here are judgements.
 */
#include "postgres.h"

#include "maxsim/maxsim.h"
#include "maxsim/maxsim_state.h"

#define FIRST_WAVE 4
#define WAVE_GROWTH 4
#define LARGEST_WAVE 256

/* Twice as many are held for a while, and then each has a place in its row's gain. */
#define BYTES_FOR_A_KEPT_ENTRY 80

/* Where fewer rows than this pass, the caller may know a better way to find them. */
#define SELECTIVE_SHARE 0.25

/* If this share of the queries give way, the caller's own exact scan serves them all. */
#define MOST_QUERIES 0.75

/* What the waves so far have shown. */
typedef struct Ledger
{
	int queries;
	double spent; /* with the comparing of those that gave way */
	double comparing;
	double passing;

	int32 *given_way; /* their numbers */
	int given_way_count;
} Ledger;

/* Stages take their memory from the request's, a few queries at a time. */
static double
maxsim_bytes_per_query(const GenerationView *view, const SearchOptions *options,
					   const Vectors *query)
{
	return 8192 + 200 * maxsim_rows_expected(options) +
		   2 * sizeof(float) * query->dims * (double) query->count;
}

static void
keep_answer(const Batch *batch, const Answer *found, Answer *answer)
{
	Size bytes = sizeof(Neighbor) * found->count;

	if (answer->neighbors != NULL)
		pfree(answer->neighbors);
	*answer = (Answer){MemoryContextAllocHuge(batch->caller, bytes), found->count};
	if (bytes > 0)
		memcpy(answer->neighbors, found->neighbors, bytes);
}

static int
most_lists(const Reader *reader)
{
	int lists = 0;

	for (int g = 0; g < reader->generation_count; g++)
		if (reader->generations[g].model->trained)
			lists = Max(lists, reader->generations[g].model->lists);
	return lists;
}

/* Take as many queries at a time as fit in memory. */
static void
run_stage(Maxsim *maxsim, MaxsimQuery *const *queries, int count)
{
	for (int first = 0, end = 0; first < count && !maxsim->batch->reader->stale; first = end)
	{
		double room = (double) request_memory(maxsim->batch->request);

		for (; end < count; end++)
		{
			const Vectors *query = queries[end]->value;

			room -= query->count *
					(sizeof(QueryState) + 12.0 * query->dims +
					 BYTES_FOR_A_KEPT_ENTRY * maxsim_stage_work(maxsim, maxsim->stage, query).kept);
			if (room < 0 && end > first)
				break;
		}
		maxsim_generate_candidates(maxsim, queries + first, end - first);
		maxsim_rerank(maxsim, queries + first, end - first);
		for (int q = first; q < end; q++)
			pfree(queries[q]->stage.candidates.rows);
	}
}

/* Take some queries through their stages.  Returns false if the search was abandoned. */
static bool
run_stages(Maxsim *maxsim, MaxsimQuery *wave, int count)
{
	const SearchOptions *options = maxsim->options;
	bool capped =
		options->max_probes > 0 && options->max_probes < most_lists(maxsim->batch->reader);
	MaxsimQuery **open = palloc(sizeof(MaxsimQuery *) * count);

	for (maxsim->stage = 0; !maxsim->batch->reader->stale; maxsim->stage++)
	{
		int open_count = 0;
		bool selective = false;

		/* Fixed probes are a wish for that much work, and no more unless rows are lacking. */
		maxsim->is_widest = maxsim_stage_work(maxsim, maxsim->stage, wave->value).is_widest;
		maxsim->may_give_way =
			!capped && (options->probes == 0 || maxsim->stage > 0 || maxsim->is_widest);
		for (MaxsimQuery *query = wave; query < wave + count; query++)
		{
			if (query->verdict != VERDICT_WIDEN ||
				!maxsim_spend(maxsim, query, maxsim_cost_of_stage(maxsim, maxsim->stage, query)))
				continue;
			query->verdict = VERDICT_OPEN;
			open[open_count++] = query;
			selective |= query->passing < SELECTIVE_SHARE;
		}
		if (open_count == 0)
			break;
		if (selective && !row_filter_next_round(maxsim->batch, open_count))
			return false;
		run_stage(maxsim, open, open_count);
	}
	return true;
}

static bool
run_wave(Maxsim *maxsim, const int32 *numbers, int count, Ledger *ledger, Answer *answers)
{
	MemoryContext outer = enter_new_context("batchivf maxsim");
	MaxsimQuery *wave = palloc(sizeof(MaxsimQuery) * count);
	bool finished;

	for (int q = 0; q < count; q++)
		wave[q] = (MaxsimQuery){numbers[q], &maxsim->batch->request->queries[numbers[q]],
								VERDICT_WIDEN, .nearest.limit = INFINITY, .passing = 1};
	finished = run_stages(maxsim, wave, count);
	for (const MaxsimQuery *query = wave; query < wave + count; query++)
	{
		double comparing = maxsim_cost_of_comparing(maxsim, query);

		ledger->queries++;
		ledger->spent += query->spent + (query->verdict == VERDICT_EXACT ? comparing : 0);
		ledger->comparing += comparing;
		ledger->passing += query->passing;
		maxsim_settle(maxsim, query);
		if (query->verdict == VERDICT_EXACT)
			ledger->given_way[ledger->given_way_count++] = query->number;
		else
			keep_answer(maxsim->batch, &query->nearest.answer, &answers[query->number]);
	}
	leave_context(outer);
	return finished;
}

/* Would so many more queries like those so far cost less than their exact scan? */
static bool
stages_pay(const Maxsim *maxsim, const Ledger *ledger, int count)
{
	double reading = 0;

	if (ledger->queries == 0 || maxsim->options->probes > 0 || maxsim->options->max_probes > 0)
		return true;
	if (ledger->given_way_count == 0)
		reading = maxsim_cost_of_reading(maxsim, ledger->passing / ledger->queries);
	return (ledger->spent - ledger->comparing) / ledger->queries * count < reading;
}

typedef struct Exhaustive
{
	Batch *batch;
	const int32 *numbers;
	ExactSearch *exact;
	RowSet *met;
	TaskList rows;
} Exhaustive;

static bool
accept_exact(void *arg, int query, ItemPointer row)
{
	const Exhaustive *all = arg;

	return row_filter_accept(all->batch, all->numbers[query], row, NULL);
}

static void
add_value(void *arg, const Task *task, const Vectors *value)
{
	ItemPointerData row = row_from_number(task->key);

	exact_add(((Exhaustive *) arg)->exact, &row, value);
}

static bool
passes_shared(const Exhaustive *all, ItemPointer row)
{
	const RowSet *mask = all->batch->filter->mask;

	return (mask == NULL || rowset_contains(mask, row)) &&
		   row_filter_accept(all->batch, all->numbers[0], row, NULL);
}

/* For ALL_LISTS, the rows of the request's keys. */
static void
compare_list(Exhaustive *all, int generation, int list)
{
	Batch *batch = all->batch;
	Chunk chunk;

	batch->request->stats->lists_read++;
	if (list == ALL_LISTS)
		selector_start_keys(batch->selector, generation, list);
	else
		selector_start_list(batch->selector, generation, list);
	while (selector_next_chunk(batch->selector, &chunk))
	{
		all->rows.count = 0;
		for (int entry = 0; entry < chunk.count; entry++)
		{
			ItemPointer row = chunk_row_id(&chunk, entry);

			if (selector_takes(batch->selector, &chunk, entry) && rowset_add_new(all->met, row) &&
				(batch->filter->per_query || passes_shared(all, row)))
				tasks_add(&all->rows, row_number(row), 0, 0);
		}
		row_filter_fetch_each(batch, &all->rows, add_value, all);
	}
}

/* The exact shared scan of every row in the index. */
static void
compare_all_rows(Batch *batch, const int32 *numbers, int count, Answer *answers)
{
	Exhaustive all = {batch, numbers, .met = rowset_create(MaxAllocHugeSize)};
	SearchRequest request = *batch->request;
	Vectors *queries = palloc(sizeof(Vectors) * count);
	Answer *found;

	for (int i = 0; i < count; i++)
		queries[i] = request.queries[numbers[i]];
	request.queries = queries;
	request.query_count = count;
	request.given_up = NULL;
	all.exact = exact_begin(&request, batch->filter->per_query ? accept_exact : NULL, &all);
	for (int g = 0; g < batch->reader->generation_count; g++)
	{
		if (selector_fixes_keys(batch->selector))
			compare_list(&all, g, ALL_LISTS);
		else
			for (int list = 0; list < batch->reader->generations[g].model->lists; list++)
				compare_list(&all, g, list);
	}
	found = exact_finish(all.exact);
	for (int i = 0; i < count; i++)
		keep_answer(batch, &found[i], &answers[numbers[i]]);
}

/* A winner has been read under the snapshot already, so only a volatile filter refuses it now. */
static void
fetch_winners(const Batch *batch, Answer *answers)
{
	for (int q = 0; q < batch->request->query_count; q++)
	{
		int64 kept = 0;

		for (int64 i = 0; i < answers[q].count; i++)
		{
			Neighbor neighbor = {answers[q].neighbors[i].distance, answers[q].neighbors[i].row};

			if (row_filter_accept(batch, q, &neighbor.row, &neighbor.payload))
				answers[q].neighbors[kept++] = neighbor;
		}
		answers[q].count = kept;
	}
}

static Maxsim
start_search(Batch *batch)
{
	const SearchOptions *options = &batch->request->options;
	Maxsim maxsim = {batch, options, .slack = 1};
	double vectors_in_a_row = 1;

	maxsim.strictness = Max(0.4, log(1 - Min(options->recall, HIGHEST_RECALL)) / log(0.05));
	for (int g = 0; g < batch->reader->generation_count; g++)
	{
		maxsim.entries += selector_entries(batch->selector, g);
		vectors_in_a_row = Max(vectors_in_a_row, batch->reader->generations[g].entries_for_a_row);
	}
	maxsim.rows = maxsim.entries / vectors_in_a_row;
	return maxsim;
}

static bool
maxsim_search(Batch *batch, Answer *answers)
{
	const SearchRequest *request = batch->request;
	const SearchOptions *options = &request->options;
	Maxsim maxsim = start_search(batch);
	int lists = most_lists(batch->reader);
	bool capped = options->max_probes > 0 && options->max_probes < lists;
	bool exact = lists == 0 || (options->recall >= 1 && options->probes == 0 && !capped);
	int32 *numbers = palloc(sizeof(int32) * request->query_count);
	Ledger ledger = {.given_way = palloc(sizeof(int32) * request->query_count)};
	int count = 0;
	int done = 0;

	for (int q = 0; q < request->query_count; q++)
		if (space_has_distance(request->space, &request->queries[q]))
			numbers[count++] = q;
	for (int wave = FIRST_WAVE;
		 done < count && !exact && stages_pay(&maxsim, &ledger, count - done);
		 wave = Min(wave * WAVE_GROWTH, LARGEST_WAVE))
	{
		if (!run_wave(&maxsim, numbers + done, Min(wave, count - done), &ledger, answers))
			return false;
		if (batch->reader->stale)
			return true;
		done += Min(wave, count - done);
	}
	while (done < count)
		ledger.given_way[ledger.given_way_count++] = numbers[done++];

	if (!exact && request->selection == NULL && ledger.given_way_count > MOST_QUERIES * count)
		return false;
	if (ledger.given_way_count > 0)
		compare_all_rows(batch, ledger.given_way, ledger.given_way_count, answers);
	if (!batch->reader->stale)
		fetch_winners(batch, answers);
	return true;
}

const SearchMethod *
maxsim_method_for(const Space *space)
{
	static const SearchMethod method = {maxsim_search, maxsim_bytes_per_query};

	return space->metric == METRIC_MAXSIM ? &method : NULL;
}
