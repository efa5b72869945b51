/*
 * maxsim.c
 *	  Searching an index whose rows have several vectors each, by ColBERT's
 *	  MaxSim (Khattab and Zaharia, 2020).
 *
 * Candidates come from the scan that every search uses.  Their gains bound no
 * distance, so rerank.c's stopping rule cannot serve.  Instead they are
 * reranked in order of gain until some beyond the last winner have brought
 * nothing, and the distances so far predict few more.  A query that runs out of
 * candidates searches again more widely, and in the end is compared with every
 * row.  The constants here are judgements; tests check the recall that results.
 */
#include "postgres.h"

#include "maxsim/maxsim.h"

#define STAGES 3
#define NEEDS_WIDER_SEARCH (-1)

/* The most entries that a query vector keeps; beyond that, every row is compared. */
#define DEEPEST 16384

/* The prediction is rough, so it aims at only this share of the misses allowed. */
#define SHARE_OF_MISSES 0.5

#define BYTES_FOR_AN_ENTRY 96

typedef struct MaxsimQuery
{
	int number; /* in the request */
	CandidateRows candidates;
	int examined;
	int64 passed;
	int64 vectors; /* in the rows reranked */
	DistanceFit fit;
	Nearest nearest; /* a neighbour's payload points to its place among the candidates */
} MaxsimQuery;

typedef struct Maxsim
{
	Batch *batch;
	const SearchOptions *options;
	double strictness; /* 1 at a recall of 0.95 */
	double entries;
	MaxsimQuery *states;
} Maxsim;

static double
strictness_for(const SearchOptions *options)
{
	return Max(0.4, log(1 - Min(options->recall, 0.9999)) / log(0.05));
}

static double
rows_expected(const SearchOptions *options)
{
	return options->k == SEARCH_ALL_ROWS ? 10 : (double) options->k;
}

static int
first_depth(const SearchOptions *options)
{
	double strictness = strictness_for(options);

	return (int) Min(DEEPEST, (400 + 60 * rows_expected(options)) * strictness * strictness);
}

static double
maxsim_bytes_per_query(const GenerationView *view, const SearchOptions *options,
					   const Vectors *query)
{
	double entries = Min(first_depth(options), view->entries + 1000);

	return query->count * (sizeof(QueryState) + 12.0 * query->dims + BYTES_FOR_AN_ENTRY * entries);
}

static bool
is_short(const Maxsim *maxsim, const MaxsimQuery *state)
{
	return state->nearest.answer.count < maxsim->options->k &&
		   maxsim->options->max_distance == INFINITY;
}

/* How many candidates the fit says to examine, if later rows are like those so far. */
static int
predicted_depth(const Maxsim *maxsim, const MaxsimQuery *state)
{
	const Nearest *nearest = &state->nearest;
	double reranked = Max(state->fit.count, 1);
	double rows = maxsim->entries * reranked / (double) Max(state->vectors, 1);
	double misses =
		(1 - Min(maxsim->options->recall, 0.9999)) * (double) Max(nearest->answer.count, 1);

	return distance_fit_depth(&state->fit, &state->candidates,
							  Max(0, rows - state->candidates.count),
							  Min(nearest->limit, maxsim->options->max_distance),
							  misses * SHARE_OF_MISSES * state->examined / reranked);
}

/* How many candidates a query should have examined, given its results; or NEEDS_WIDER_SEARCH. */
static double
wanted_depth(const Maxsim *maxsim, const MaxsimQuery *state)
{
	const Answer *answer = &state->nearest.answer;
	double k = rows_expected(maxsim->options);
	int64 deepest = 0;
	double wanted;
	int predicted;

	if (maxsim->options->refine > 0)
		return state->examined +
			   Max(0, ceil((double) maxsim->options->k * Max(1, maxsim->options->refine)) -
						  (double) state->passed);
	if (is_short(maxsim, state))
		return 2 * (state->examined + k);
	for (int64 i = 0; i < answer->count; i++)
		deepest =
			Max(deepest, (uint64 *) answer->neighbors[i].payload - state->candidates.rows + 1);
	wanted = (double) deepest * (1 + maxsim->strictness / 2) + 12 * maxsim->strictness;
	if (wanted > state->examined)
		return ceil(wanted);

	/* If rows that are not candidates look likely to win too, a wider search is cheaper. */
	predicted = predicted_depth(maxsim, state);
	if (predicted > state->candidates.count && state->examined >= 2 * wanted)
		return NEEDS_WIDER_SEARCH;
	return ceil(Min(predicted, 1.5 * state->examined + k));
}

static void
rerank_candidate(void *arg, const Task *task, const Vectors *value)
{
	const Maxsim *maxsim = arg;
	const SearchRequest *request = maxsim->batch->request;
	MaxsimQuery *state = &maxsim->states[task->query];
	double distance = space_distance(request->space, value, &request->queries[state->number]);

	request->stats->rows_reranked++;
	state->vectors += value->count;
	distance_fit_add(&state->fit, state->candidates.gains[task->item], distance);
	state->passed += distance >= maxsim->options->min_distance;
	if (distance_in_range(maxsim->options, distance))
		nearest_add(&state->nearest, maxsim->options->k,
					(Neighbor){distance, row_from_number(task->key), 0,
							   &state->candidates.rows[task->item]});
}

static bool
passes(const Batch *batch, int number, ItemPointer row)
{
	return (batch->filter->mask == NULL || rowset_contains(batch->filter->mask, row)) &&
		   row_filter_accept(batch, number, row, NULL);
}

/* Rerank candidates in steps, until each query has seen enough or has no more. */
static void
rerank_in_steps(Maxsim *maxsim, int count)
{
	TaskList tasks = {0};
	bool moved = true;

	while (moved)
	{
		moved = false;
		tasks.count = 0;
		for (int c = 0; c < count; c++)
		{
			MaxsimQuery *state = &maxsim->states[c];
			int end;

			nearest_trim(&state->nearest, maxsim->options->k);
			end = (int) Min(wanted_depth(maxsim, state), state->candidates.count);
			for (; state->examined < end; state->examined++, moved = true)
			{
				uint64 number = state->candidates.rows[state->examined];
				ItemPointerData row = row_from_number(number);

				if (passes(maxsim->batch, state->number, &row))
					tasks_add(&tasks, number, c, state->examined);
			}
		}
		row_filter_fetch_each(maxsim->batch, &tasks, rerank_candidate, maxsim);
	}
}

static bool
is_decided(const Maxsim *maxsim, const MaxsimQuery *state, bool all_lists)
{
	double wanted;

	if (maxsim->options->probes > 0 && !all_lists)
		return !is_short(maxsim, state);
	wanted = wanted_depth(maxsim, state);
	return wanted != NEEDS_WIDER_SEARCH && wanted <= state->examined;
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

/* Search for some queries; those left undecided are appended to "undecided". */
static void
run_group(Maxsim *maxsim, const int32 *numbers, int count, SearchWidth width, Answer *answers,
		  int32 *undecided, int *undecided_count)
{
	MemoryContext outer = enter_new_context("batchivf maxsim");
	CandidateRows *candidates = palloc(sizeof(CandidateRows) * count);
	bool all_lists = maxsim->options->probes >= most_lists(maxsim->batch->reader);

	maxsim_generate_candidates(maxsim->batch, numbers, count, width, candidates);
	maxsim->states = palloc(sizeof(MaxsimQuery) * count);
	for (int c = 0; c < count; c++)
		maxsim->states[c] = (MaxsimQuery){numbers[c], candidates[c], .nearest.limit = INFINITY};
	rerank_in_steps(maxsim, count);
	for (int c = 0; c < count; c++)
	{
		const MaxsimQuery *state = &maxsim->states[c];

		keep_answer(maxsim->batch, &state->nearest.answer, &answers[state->number]);
		if (!request_gave_up(maxsim->batch->request, state->number) &&
			!is_decided(maxsim, state, all_lists))
			undecided[(*undecided_count)++] = state->number;
	}
	leave_context(outer);
}

/* Take as many queries at a time as fit in memory.  Returns how many are left in "numbers". */
static int
run_stage(Maxsim *maxsim, int32 *numbers, int count, int stage, Answer *answers)
{
	const SearchRequest *request = maxsim->batch->request;
	SearchWidth width = {first_depth(maxsim->options) << 2 * stage, 1 << stage};
	Size room = request_memory(request) * (stage == 0 ? 2 : 1);
	int undecided = 0;

	for (int first = 0, end = 0; first < count && !maxsim->batch->reader->stale; first = end)
	{
		Size vectors = request->queries[numbers[end++]].count;

		while (end < count && (vectors += request->queries[numbers[end]].count) * width.depth *
									  BYTES_FOR_AN_ENTRY <=
								  room)
			end++;
		run_group(maxsim, numbers + first, end - first, width, answers, numbers, &undecided);
	}
	return undecided;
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
				(batch->filter->per_query || passes(batch, all->numbers[0], row)))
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

static bool
maxsim_search(Batch *batch, Answer *answers)
{
	const SearchRequest *request = batch->request;
	const SearchOptions *options = &request->options;
	Maxsim maxsim = {batch, options, strictness_for(options)};
	int lists = most_lists(batch->reader);
	bool capped = options->max_probes > 0 && options->max_probes < lists;
	bool exact = lists == 0 || (options->recall >= 1 && options->probes == 0 && !capped);
	int32 *numbers = palloc(sizeof(int32) * request->query_count);
	int count = 0;

	for (int g = 0; g < batch->reader->generation_count; g++)
		maxsim.entries += selector_entries(batch->selector, g);
	exact |= selector_fixes_keys(batch->selector) && maxsim.entries <= first_depth(options);
	capped &= !exact;
	for (int q = 0; q < request->query_count; q++)
		if (space_has_distance(request->space, &request->queries[q]))
			numbers[count++] = q;
	for (int stage = 0; stage < STAGES && count > 0 && !exact; stage++)
	{
		if (first_depth(options) << 2 * stage > DEEPEST)
			break;
		count = run_stage(&maxsim, numbers, count, stage, answers);
		if (batch->reader->stale)
			return true;
		if (count > 0 && !row_filter_next_round(batch, count))
			return false;
	}
	if (count > 0 && !capped)
		compare_all_rows(batch, numbers, count, answers);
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
