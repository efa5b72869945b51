/*
 * maxsim_candidates.c
 *	  Candidate generation: the rows that are worth a true maxsim distance.
 *
 * Every vector of every query goes through one shared scan and keeps its best
 * entries.  The last one kept stands in for the rows that it missed, as in XTR
 * (Lee et al., 2023).  So a row's gain is how far its best entry beats that
 * one, summed over the query's vectors.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "maxsim/maxsim.h"

typedef struct CandidateSearch
{
	Batch batch; /* a QueryState for each vector, numbered by its query's place here */
	SearchWidth width;
	TaskList *hits; /* for each query: row, vector and estimated distance */
	float *floors;	/* for each vector: the distance of the last entry kept */
} CandidateSearch;

/* Probe as for a sixteenth of the entries that a vector keeps (a judgement), in one probe set. */
static SearchParams
choose_params(const CandidateSearch *search, int generation)
{
	const GenerationView *view = &search->batch.reader->generations[generation];
	Selector *selector = search->batch.selector;
	SearchOptions options = search->batch.request->options;
	SearchParams params;

	options.k = search->width.depth / 16;
	options.max_distance = INFINITY;
	params = key_route_params(&search->batch, generation, &options, true);

	/* There are no later probe sets to make up for the entries that other keys have. */
	if (selector_fixes_keys(selector) && !params.every_list)
	{
		double share = selector_entries(selector, generation) / Max(view->entries, 1);

		options.k = (int64) ((double) options.k / Min(share, 1));
		params.first_probes = search_params_for(view, &options, true).first_probes;
	}
	params.first_probes = Min(params.first_probes * search->width.widening, params.max_probes);
	params.adaptive = false;
	return params;
}

static void
record_hits(CandidateSearch *search, int vector)
{
	QueryState *query = &search->batch.queries[vector];
	const Candidates *candidates = &query->candidates;
	float distance = INFINITY;

	candidates_sort(&query->candidates);
	for (int i = 0; i < Min(candidates->count, search->width.depth); i++)
	{
		int at = candidates->order[i];
		double estimate = candidates->scores[at] / query->row_keys.factor - query->row_keys.shift;

		distance = (float) Max(-1e30, Min(1e30, estimate));
		tasks_add(&search->hits[query->number], candidates->rows[at].row, vector, 0)->score =
			distance;
	}

	/* A generation that is being built may hold only a few near entries, which set no floor. */
	if (search->batch.generation == 0 || candidates->count >= search->width.depth ||
		search->floors[vector] == INFINITY)
		search->floors[vector] = Min(search->floors[vector], distance);
}

static void
scan_generation(CandidateSearch *search, int generation)
{
	Batch *batch = &search->batch;

	probe_start(batch, generation, choose_params(search, generation));
	for (int v = 0; v < batch->query_count; v++)
		candidates_start(&batch->queries[v].candidates, search->width.depth, 0, INFINITY);
	scan_probe_sets(batch, NULL, NULL);
	for (int v = 0; v < batch->query_count; v++)
	{
		CHECK_FOR_INTERRUPTS();
		record_hits(search, v);
	}
}

/*
 * Order a query's rows by gain.  A stable sort keeps a vector's hits on a row together,
 * best first.
 */
static CandidateRows
rank_rows(const CandidateSearch *search, TaskList *hits, MemoryContext context)
{
	TaskList ranking = {0};
	CandidateRows candidates;

	tasks_sort(hits);
	for (int first = 0, at = 0; first < hits->count; first = at)
	{
		float gain = 0;
		uint32 bits;

		for (; at < hits->count && hits->tasks[at].key == hits->tasks[first].key; at++)
			if (at == first || hits->tasks[at].query != hits->tasks[at - 1].query)
				gain += fmaxf(0, search->floors[hits->tasks[at].query] - hits->tasks[at].score);

		/* Floats above zero order as their bits do. */
		memcpy(&bits, &gain, sizeof(bits));
		tasks_add(&ranking, PG_UINT32_MAX - bits, 0, first);
	}
	tasks_sort(&ranking);
	candidates.count = ranking.count;
	candidates.rows = MemoryContextAllocHuge(context, sizeof(uint64) * ranking.count);
	candidates.gains = MemoryContextAllocHuge(context, sizeof(float) * ranking.count);
	for (int i = 0; i < ranking.count; i++)
	{
		uint32 bits = PG_UINT32_MAX - (uint32) ranking.tasks[i].key;

		candidates.rows[i] = hits->tasks[ranking.tasks[i].item].key;
		memcpy(&candidates.gains[i], &bits, sizeof(bits));
	}
	if (ranking.tasks != NULL)
		pfree(ranking.tasks);
	return candidates;
}

void
maxsim_generate_candidates(const Batch *batch, const int32 *numbers, int count, SearchWidth width,
						   CandidateRows *candidates)
{
	MemoryContext caller = enter_new_context("batchivf maxsim candidates");
	CandidateSearch search = {
		.batch = {.request = batch->request, .reader = batch->reader, .selector = batch->selector},
		.width = width};
	Size total = 0;

	for (int i = 0; i < count; i++)
		total += batch->request->queries[numbers[i]].count;
	search.batch.queries = palloc_huge(sizeof(QueryState) * total);
	search.floors = palloc(sizeof(float) * total);
	search.hits = palloc0(sizeof(TaskList) * count);
	for (int i = 0; i < count; i++)
	{
		const Vectors *query = &batch->request->queries[numbers[i]];

		for (Size v = 0; v < (Size) query->count; v++)
		{
			Vectors one = {query->values + v * query->dims, query->dims, 1};

			if (vector_is_zero(one.values, one.dims))
				continue;
			search.floors[search.batch.query_count] = INFINITY;
			search.batch.queries[search.batch.query_count++] =
				(QueryState){.number = i, .value = one};
		}
	}
	for (int g = 0; g < batch->reader->generation_count && !batch->reader->stale; g++)
		scan_generation(&search, g);
	for (int i = 0; i < count; i++)
		candidates[i] = rank_rows(&search, &search.hits[i], caller);
	leave_context(caller);
}
