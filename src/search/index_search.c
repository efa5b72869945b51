/*
 * index_search.c
 *	  Searching an index: the entry points, and the loop of rounds.
 */
#include "postgres.h"

#include "search/graph_search.h"

/* What a search is taken to hold for a query that asks for everything in range. */
#define ROWS_IN_A_RANGE 500

/* Queries that need another scan of the same lists stay active, and the rest get new lists. */
static void
advance_queries(Batch *batch)
{
	int32 *moving = palloc(sizeof(int32) * batch->active_count);
	int moving_count = 0;
	int next = 0;
	int kept = 0;

	for (int a = 0; a < batch->active_count; a++)
		if (!request_gave_up(batch->request, batch->queries[batch->active[a]].number))
			batch->active[kept++] = batch->active[a];
	batch->active_count = kept;
	kept = 0;
	for (int a = 0; a < batch->active_count; a++)
		if (!rerank_needs_rescan(batch, &batch->queries[batch->active[a]]))
			moving[moving_count++] = batch->active[a];
	probe_next(batch, moving, moving_count);
	for (int a = 0; a < batch->active_count; a++)
	{
		QueryState *query = &batch->queries[batch->active[a]];

		if (next < moving_count && moving[next] == batch->active[a])
		{
			next++;
			if (query->probe_count == 0)
				continue;
			rerank_start_probe_set(batch, query);
		}
		batch->active[kept++] = batch->active[a];
	}
	batch->active_count = kept;
	pfree(moving);
}

/* Returns false if the search was abandoned. */
static bool
search_generation(Batch *batch, int generation)
{
	RowFilter *filter = batch->filter;

	probe_start(
		batch, generation,
		key_route_params(batch, generation, &batch->request->options, filter->has_conditions));
	for (int q = 0; q < batch->query_count; q++)
	{
		rerank_prepare(batch, &batch->queries[q]);
		rerank_start_probe_set(batch, &batch->queries[q]);
	}
	for (bool assume_visible = batch->params.assume_visible;; assume_visible = false)
	{
		/*
		 * A query that assumes visibility counts the dead rows in its first scan.  Leaving
		 * out those that other queries found would make its answer depend on the batch.
		 */
		scan_probe_sets(batch, assume_visible ? NULL : filter->mask,
						assume_visible ? NULL : filter->refused);
		rerank_candidates(batch);
		if (batch->reader->stale)
			return true;
		advance_queries(batch);
		if (batch->active_count == 0)
			return true;
		if (!row_filter_next_round(batch, batch->active_count))
			return false;
	}
}

static void
collect_answers(const Batch *batch, Answer *answers)
{
	Size total = 0;
	Neighbor *neighbor;

	for (int q = 0; q < batch->query_count; q++)
		total += batch->queries[q].result_count;
	neighbor = MemoryContextAllocHuge(batch->caller, sizeof(Neighbor) * total);
	for (int q = 0; q < batch->query_count; q++)
	{
		const QueryState *query = &batch->queries[q];
		Answer *answer = &answers[query->number];

		*answer = (Answer){neighbor, query->result_count};
		for (int i = 0; i < query->result_count; i++)
		{
			const ResultRow *result = &query->results[i];

			Assert(i < batch->request->options.k);
			*neighbor++ = (Neighbor){result->distance, result->row, 0, result->payload};
		}
		answer_sort(answer);
	}
}

static bool
search_vectors(Batch *batch, Answer *answers)
{
	const SearchRequest *request = batch->request;
	int all;

	batch->queries = palloc_huge(sizeof(QueryState) * request->query_count);
	for (int q = 0; q < request->query_count; q++)
		if (space_has_distance(request->space, &request->queries[q]))
			batch->queries[batch->query_count++] =
				(QueryState){.number = q, .value = request->queries[q]};
	all = batch->query_count;
	batch->query_count = graph_search(batch, NULL);
	if (batch->reader->stale)
		return true;
	for (int g = 0; g < batch->reader->generation_count && batch->query_count > 0; g++)
	{
		if (!search_generation(batch, g))
			return false;
		if (batch->reader->stale)
			return true;
	}
	batch->query_count = all;
	collect_answers(batch, answers);
	return true;
}

/* The context's first block holds all that a single query needs. */
static MemoryContext
enter_search_context(void)
{
	return MemoryContextSwitchTo(AllocSetContextCreate(CurrentMemoryContext, "batchivf search", 0,
													   (Size) 32 * 1024,
													   ALLOCSET_DEFAULT_MAXSIZE / 8));
}

Answer *
search_index(Relation index, const SearchMethod *method, const SearchRequest *request,
			 RowFilter *filter)
{
	Answer *answers = palloc0(sizeof(Answer) * request->query_count);
	bool finished = true;
	bool stale;

	request_keep_heap(request);
	do
	{
		Selector selector = {.selection = request->selection};
		Batch batch = {.request = request,
					   .filter = filter,
					   .caller = enter_search_context(),
					   .selector = &selector};

		batch.reader = selector.reader = reader_open(index);
		if (batch.reader->dims > 0 && !batch.reader->stale)
		{
			request_check_dims(request, batch.reader->dims, index);
			finished = (method != NULL ? method->search : search_vectors)(&batch, answers);
		}
		stale = batch.reader->stale;
		leave_context(batch.caller);
	} while (stale && finished);
	return finished ? answers : NULL;
}

/* A query's memory in one generation.  The factors are judgements from the sizes of its arrays. */
static double
bytes_in_generation(const GenerationView *view, const SearchOptions *options, int dims, double rows)
{
	const Model *model = view->model;
	SearchParams params = search_params_for(view, options, true);
	double keep = options->k == SEARCH_ALL_ROWS || params.rerank_all ? rows : (double) params.keep;
	double bytes =
		sizeof(QueryState) + (params.flat ? sizeof(float) * dims : model->codec->table_bytes);

	if (!params.every_list)
		bytes += (double) int16_vector_bytes(dims) + model->lists / 8.0 +
				 160.0 * (params.first_probes + 2);
	keep = Min(keep, view->entries * 1.25 + 1000);
	return bytes + 2000 + 60 * keep + 180 * (params.prune ? Min(keep, 1.5 * rows) : keep);
}

Size
search_bytes_per_query(Relation index, const SearchMethod *method, const SearchOptions *options,
					   const Vectors *query)
{
	double rows = options->k == SEARCH_ALL_ROWS ? ROWS_IN_A_RANGE : (double) options->k;
	double bytes = 0;

	if (index == NULL)
		bytes =
			500 + 3 * sizeof(Neighbor) * rows + sizeof(float) * query->dims * (double) query->count;
	else
	{
		MemoryContext caller = enter_search_context();
		Reader *reader = reader_open(index);

		for (int g = 0; g < reader->generation_count; g++)
		{
			const GenerationView *view = &reader->generations[g];

			bytes += method != NULL ? method->bytes_per_query(view, options, query)
									: bytes_in_generation(view, options, query->dims, rows);
		}
		leave_context(caller);
	}
	return (Size) Min(Max(bytes, 1), (double) MaxAllocSize);
}

typedef struct RowWalk
{
	Selector selector;
	RowSet *visited;
	MemoryContext caller;
	bool (*visit)(void *arg, ItemPointer row);
	void *arg;
	bool more;
} RowWalk;

static void
visit_started_list(RowWalk *walk)
{
	MemoryContext own = MemoryContextSwitchTo(walk->caller);
	Chunk chunk;

	while (walk->more && selector_next_chunk(&walk->selector, &chunk))
		for (int i = 0; walk->more && i < chunk.count; i++)
			if (selector_takes(&walk->selector, &chunk, i) &&
				rowset_add_new(walk->visited, chunk_row_id(&chunk, i)))
				walk->more = walk->visit(walk->arg, chunk_row_id(&chunk, i));
	MemoryContextSwitchTo(own);
}

static void
visit_generation(RowWalk *walk, int generation)
{
	Selector *selector = &walk->selector;

	if (selector_fixes_keys(selector))
	{
		selector_start_keys(selector, generation, ALL_LISTS);
		visit_started_list(walk);
		return;
	}
	for (int list = 0; list < selector->reader->generations[generation].model->lists; list++)
	{
		selector_start_list(selector, generation, list);
		visit_started_list(walk);
	}
}

/* A walk that meets a reused page starts again, and skips the rows that it has visited. */
void
search_visit_rows(Relation index, const Selection *selection, bool all,
				  bool (*visit)(void *arg, ItemPointer row), void *arg)
{
	RowWalk walk = {.caller = enter_search_context(), .visit = visit, .arg = arg, .more = true};

	walk.visited = rowset_create(MaxAllocHugeSize);
	do
	{
		walk.selector = (Selector){.reader = reader_open(index), .selection = selection};
		for (int g = 0; all && g < walk.selector.reader->generation_count; g++)
			visit_generation(&walk, g);
		for (int list = 0; list < UNRANKED_LISTS; list++)
		{
			selector_start_unranked(&walk.selector, list);
			visit_started_list(&walk);
		}
	} while (walk.more && walk.selector.reader->stale);
	leave_context(walk.caller);
}
