/*
 * rerank.c
 *	  From each query's candidates to its best k rows.
 *
 * Candidates are admitted in order, a few at a time, and reranked, until the
 * next one's score is above the k-th key, as in RaBitQ's reranking by error
 * bound.  Rows are assumed to pass until then, and only the winners are
 * fetched; if one is refused, admission goes on.  A budget counts passing rows,
 * so when it runs out all that were admitted are checked.
 *
 * The queries take their steps together, so that pages are visited in order.
 * The constants here are judgements.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "kernels/select.h"
#include "search/batch.h"

#define RESULT_RANKED 0x01	/* it has a key, and is in range */
#define RESULT_CHECKED 0x02 /* it passes the filter */
#define RESULT_FETCHED 0x04 /* and has its payload */
#define RESULT_SEEN 0x08	/* its vector was read */
#define RESULT_GONE 0x10	/* it does not count, and has returned its share of the budget */

/* Queries are reranked in groups whose state takes about so much. */
#define GROUP_BYTES (384 * 1024)
#define BYTES_FOR_A_QUERY 1024
#define BYTES_FOR_A_ROW 200
#define SMALLEST_GROUP 16

#define FEWEST_SORTED_BY_SCORE 24

#define BYTES_FOR_A_CANDIDATE 128
#define WINDOW_GROWTH 4
#define DEAD_ROWS_MATTER 6 /* from one dead row in this many, probe as under a filter */

/* A query that has needed this many times its first probes is looking far away. */
#define FAR_PROBES 4

/* Standard errors that a sum of rounding errors all but never exceeds. */
#define ROUNDING_MARGIN 4.5f

/* Fractions with denominators up to this differ by more than rounding to a float does. */
#define DISTINCT_JACCARD_DIMS 2048

typedef struct Reranker
{
	Batch *batch;
	TaskList checks;
	TaskList reranks;
	TaskList fetches;
	int32 *busy;
	Scratch keys;
} Reranker;

static inline int
compare_results(const ResultRow *a, const ResultRow *b)
{
	if (a->key != b->key)
		return a->key < b->key ? -1 : 1;
	if (a->distance != b->distance)
		return a->distance < b->distance ? -1 : 1;
	return (row_number(&a->row) > row_number(&b->row)) -
		   (row_number(&a->row) < row_number(&b->row));
}

#define ST_SORT sort_results
#define ST_ELEMENT_TYPE ResultRow
#define ST_COMPARE(a, b) compare_results(a, b)
#define ST_CHECK_FOR_INTERRUPTS
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

static inline bool
is_contender(const ResultRow *result)
{
	return (result->flags & (RESULT_RANKED | RESULT_GONE)) == RESULT_RANKED;
}

static float
range_limit(const Batch *batch, const QueryState *query)
{
	return float_above(key_of(&query->row_keys, batch->request->options.max_distance));
}

/* Between scans: the highest score that could still matter. */
static float
score_limit(const Batch *batch, const QueryState *query)
{
	if (!query->prune)
		return query->cutoff;
	if (query->result_count < batch->request->options.k)
		return range_limit(batch, query);
	return query->results[query->result_count - 1].score;
}

/* How many candidates memory allows a query.  Fewer mean more scans, never another answer. */
static int
affordable_keep(const Batch *batch, int64 wanted)
{
	int64 most =
		(int64) (request_memory(batch->request) / BYTES_FOR_A_CANDIDATE / batch->query_count);

	if (batch->request->options.k != SEARCH_ALL_ROWS && !batch->params.rerank_all)
		most = Max(most, batch->params.keep);
	return (int) Min(Min(wanted, Max(most, 256)), PG_INT32_MAX / 8);
}

/* Results from an earlier generation stay, with keys made anew from their true distances. */
void
rerank_prepare(Batch *batch, QueryState *query)
{
	for (int i = 0; i < query->result_count; i++)
	{
		ResultRow *result = &query->results[i];

		result->key = key_of(&query->row_keys, result->distance);
		result->score = float_above(result->key);
		result->shell = 0;
		result->priority = -INFINITY;
	}
	if (query->result_count > 1)
		sort_results(query->results, query->result_count);
	query->cutoff = INFINITY;
	query->filter_first = !batch->params.prune;
	query->assume_visible = batch->params.assume_visible;
}

/*
 * The margin at which a row equal to the query is sure to be reranked.  Its code adds no
 * error to its estimate, but rounding the table does, and in few dimensions that is most.
 */
static float
margin_for_itself(const Batch *batch, const QueryState *query)
{
	const Model *model = batch->view->model;
	float nearest = INFINITY;

	if (batch->request->options.k > 1 || query->margin == 0 || batch->params.every_list ||
		pretransform_is_ip(model->transform))
		return 0;
	for (int p = 0; p < query->probe_count; p++)
		nearest = Min(nearest, query->probe_set[p].score);
	return ROUNDING_MARGIN * codes_error(model->transform, model->codec, &query->table, 0) /
		   Max(codes_error(model->transform, model->codec, &query->table, nearest), FLT_MIN);
}

void
rerank_start_probe_set(Batch *batch, QueryState *query)
{
	const SearchParams *params = &batch->params;
	bool widened = !params->adaptive && query->probed > params->first_probes;

	/* Fixed probes are exceeded only when few rows pass, so rerank those without pruning. */
	query->prune = params->prune && !(widened && params->budget != NO_BUDGET);
	query->margin = query->probed > FAR_PROBES * (params->first_probes + 2) ? params->far_margin
																			: params->margin;
	query->margin = fmaxf(query->margin, margin_for_itself(batch, query));
	query->budget = query->rerank_all ? NO_BUDGET : params->budget;
	if (params->headroom > 0 && !query->rerank_all && params->keep < PG_INT32_MAX / 64)
		candidates_start(&query->candidates, (int) params->keep * 2,
						 (int) batch->request->options.k, score_limit(batch, query));
	else
		candidates_start(&query->candidates, affordable_keep(batch, params->keep), 0,
						 score_limit(batch, query));
}

/*
 * A flat score is the true key, rounded down, so a row with a higher one cannot win.  Nor can a
 * later row with the same score, where distances are too far apart to share one.
 */
static bool
window_holds_winners(const Batch *batch, const QueryState *query)
{
	SortKey end = query->candidates.window_end;
	Metric metric = batch->request->space->metric;
	const ResultRow *last;

	if (!batch->params.flat || query->result_count < batch->request->options.k)
		return false;
	last = &query->results[query->result_count - 1];
	if (float_below(last->key) != end.score)
		return float_below(last->key) < end.score;
	return end.row == PG_UINT64_MAX ||
		   (row_number(&last->row) <= end.row &&
			(metric == METRIC_HAMMING ||
			 (metric == METRIC_JACCARD && query->value.dims <= DISTINCT_JACCARD_DIMS)));
}

bool
rerank_needs_rescan(Batch *batch, QueryState *query)
{
	Candidates *candidates = &query->candidates;
	float limit = score_limit(batch, query);

	if (!candidates->has_end || query->admitted < candidates->count || query->budget == 0 ||
		candidates->window_end.score > limit || window_holds_winners(batch, query))
		return false;
	candidates_continue(candidates,
						affordable_keep(batch, (int64) candidates->keep * WINDOW_GROWTH), limit);
	return true;
}

static void
discard(QueryState *query, ResultRow *result)
{
	Assert(!(result->flags & RESULT_GONE));
	result->flags |= RESULT_GONE;
	query->budget += query->budget != NO_BUDGET;
}

/*
 * Drop the results that no longer count, and return a score just above the k-th key,
 * supposing that all the rest pass the filter.  *missing is how many rows short of k the
 * query is.
 */
static float
provisional_limit(Reranker *reranker, QueryState *query, int64 *missing)
{
	int64 k = reranker->batch->request->options.k;
	int contenders = 0;
	int kept = 0;
	float *keys = scratch_reserve(&reranker->keys, CurrentMemoryContext,
								  sizeof(float) * query->result_capacity);

	for (int i = 0; i < query->result_count; i++)
	{
		const ResultRow *result = &query->results[i];

		if (result->flags & RESULT_GONE)
			continue;
		if (result->flags & RESULT_RANKED)
			keys[contenders++] = result->score;
		if (kept++ != i)
			query->results[kept - 1] = *result;
	}
	query->result_count = kept;
	*missing = Max(0, k - contenders);
	if (contenders < k)
		return range_limit(reranker->batch, query);
	return select_nth(keys, contenders, (int) k);
}

static void
reserve_results(QueryState *query, int more)
{
	int64 needed = (int64) query->result_count + more;
	Size bytes;

	if (needed <= query->result_capacity)
		return;
	if (needed > PG_INT32_MAX / 2)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("a query has more than %d neighbors", PG_INT32_MAX / 2)));
	query->result_capacity = (int) Max(21, needed + needed / 2);
	bytes = sizeof(ResultRow) * query->result_capacity;
	query->results = query->results ? repalloc_huge(query->results, bytes) : palloc_huge(bytes);
}

static void
queue_rerank(Reranker *reranker, int q, int at)
{
	const ResultRow *result = &reranker->batch->queries[q].results[at];

	tasks_add(&reranker->reranks,
			  reranker->batch->view->has_vectors ? result->vector : row_number(&result->row), q,
			  at);
}

/* How many candidates to admit now.  Reranking half of those in question often spares the rest. */
static int
admission_quota(const QueryState *query, float limit, int64 missing)
{
	const Candidates *candidates = &query->candidates;
	int low = query->admitted;
	int high = candidates->count;
	int64 quota;

	while (query->prune && low < high)
	{
		int middle = low + (high - low) / 2;

		if (candidates->scores[candidates->order[middle]] <= limit)
			low = middle + 1;
		else
			high = middle;
	}
	quota = high - query->admitted;
	if (query->prune && missing > 0)
		quota = Min(quota, Max(missing, query->admitted / 2));
	else if (query->prune)
		quota = Min(quota, Max(3, quota * 2 / 5));
	return (int) Min(quota, query->budget);
}

static void
admit(Reranker *reranker, int q, int count)
{
	QueryState *query = &reranker->batch->queries[q];
	const Candidates *candidates = &query->candidates;

	Assert(count <= query->budget && query->admitted + count <= candidates->count);
	reserve_results(query, count);
	query->budget -= query->budget != NO_BUDGET ? count : 0;
	for (int i = 0; i < count; i++)
	{
		int position = candidates->order[query->admitted++];
		const Candidate *candidate = &candidates->rows[position];
		int at = query->result_count++;

		query->results[at] = (ResultRow){.vector = candidate->vector,
										 .row = row_from_number(candidate->row),
										 .shell = SHELL_NOT_KNOWN,
										 .list = vector_ref_list(candidate->vector),
										 .score = candidates->scores[position]};
		if (query->filter_first)
			tasks_add(&reranker->checks, candidate->row, q, at);
		else
			queue_rerank(reranker, q, at);
	}
}

/* Sort results.  Their scores are their keys rounded, so only equal ones need comparing. */
static void
sort_ranked(Reranker *reranker, ResultRow *results, int count)
{
	ResultRow *copy;
	float *scores;
	int32 *order;
	bool sorted = true;

	for (int i = 1; i < count && sorted; i++)
		sorted = compare_results(&results[i - 1], &results[i]) <= 0;
	if (sorted)
		return;
	if (count < FEWEST_SORTED_BY_SCORE || count > MOST_SORTED)
	{
		sort_results(results, count);
		return;
	}
	copy = scratch_reserve(&reranker->keys, CurrentMemoryContext,
						   (sizeof(ResultRow) + sizeof(float) + sizeof(int32)) * count);
	scores = (float *) (copy + count);
	order = (int32 *) (scores + count);
	for (int i = 0; i < count; i++)
	{
		copy[i] = results[i];
		scores[i] = results[i].score;
		order[i] = i;
	}
	if (!select_sort(order, count, scores))
	{
		sort_results(results, count);
		return;
	}
	for (int i = 0, first = 0; i < count; i++)
	{
		results[i] = copy[order[i]];
		if (i + 1 < count && scores[order[i + 1]] == scores[order[i]])
			continue;
		if (i > first)
			sort_results(results + first, i + 1 - first);
		first = i + 1;
	}
}

/* Bring the best k contenders to the front, in order; returns how many there are. */
static int
rank_winners(Reranker *reranker, QueryState *query, float limit)
{
	int front = 0;

	for (int i = 0; i < query->result_count; i++)
	{
		ResultRow result = query->results[i];

		if (!is_contender(&result) || result.score > limit)
			continue;
		query->results[i] = query->results[front];
		query->results[front++] = result;
	}
	sort_ranked(reranker, query->results, front);
	return (int) Min(front, reranker->batch->request->options.k);
}

/* Queue a task for each of the first results that lacks a flag; false if none does. */
static bool
queue_lacking(TaskList *list, const QueryState *query, int q, int count, uint8 flag)
{
	int before = list->count;

	for (int i = 0; i < count; i++)
		if (!(query->results[i].flags & flag))
			tasks_add(list, row_number(&query->results[i].row), q, i);
	return list->count > before;
}

/* Could a candidate that matters be left out only because the budget has run out? */
static bool
budget_matters(const QueryState *query, float limit)
{
	const Candidates *candidates = &query->candidates;

	if (query->budget == NO_BUDGET)
		return false;
	if (!query->prune)
		return true;
	if (query->admitted < candidates->count)
		return candidates->scores[candidates->order[query->admitted]] <= limit;
	return candidates->has_end && candidates->window_end.score <= limit;
}

/*
 * After its first fetches, a query knows how many of the index's nearest rows
 * are dead.  A few matter little, but more act as a filter does.
 */
static void
review_visibility(const Batch *batch, QueryState *query)
{
	int64 fetched = 0;
	int64 refused = 0;

	for (int i = 0; i < query->result_count; i++)
	{
		fetched += (query->results[i].flags & RESULT_FETCHED) != 0;
		refused += (query->results[i].flags & RESULT_GONE) != 0;
	}
	if (refused * DEAD_ROWS_MATTER >= refused + fetched)
		probe_as_filtered(batch, query);
	query->assume_visible = false;
}

/* Queue the query's next tasks, or return false if it is done with its candidates. */
static bool
plan_step(Reranker *reranker, int q)
{
	QueryState *query = &reranker->batch->queries[q];
	int64 missing;
	float limit = provisional_limit(reranker, query, &missing);
	int quota = admission_quota(query, limit, missing);
	int winners;

	if (request_gave_up(reranker->batch->request, query->number))
	{
		query->result_count = 0;
		return false;
	}
	if (quota > 0)
	{
		admit(reranker, q, quota);
		return true;
	}
	winners = rank_winners(reranker, query, limit);
	if (queue_lacking(&reranker->fetches, query, q, winners, RESULT_FETCHED))
		return true;
	if (budget_matters(query, limit) &&
		queue_lacking(&reranker->checks, query, q, query->result_count, RESULT_CHECKED))
		return true;
	query->result_count = winners;

	/* It fetched nothing, so it cannot know how many rows are dead: assume many. */
	if (query->assume_visible)
		probe_as_filtered(reranker->batch, query);
	query->assume_visible = false;
	if (query->budget == 0 && !query->prune)
		query->cutoff = query->candidates.scores[query->candidates.order[query->admitted - 1]];
	return false;
}

/* Prefetch the results that tasks will touch: page order scatters them over the queries' memory. */
static inline void
prefetch_results(const Batch *batch, const TaskList *list, int at)
{
	int near = Min(at + PREFETCH_BURST, list->count);
	int far = Min(near + PREFETCH_BURST, list->count);

	if (at % PREFETCH_BURST != 0)
		return;
	for (int i = far; i < Min(far + PREFETCH_BURST, list->count); i++)
		__builtin_prefetch(&batch->queries[list->tasks[i].query]);
	for (int i = near; i < far; i++)
	{
		const QueryState *query = &batch->queries[list->tasks[i].query];

		__builtin_prefetch(&query->results[list->tasks[i].item]);
		__builtin_prefetch(&query->results[list->tasks[i].item].score);
		__builtin_prefetch(query->value.values);
	}
}

/* Give the tasks for rows that links led to their row numbers.  Those of dead rows are dropped. */
static void
name_rows(const Batch *batch, TaskList *list)
{
	VectorRef *nodes = palloc_huge((sizeof(VectorRef) + sizeof(ItemPointerData)) * list->count);
	ItemPointerData *rows = (ItemPointerData *) (nodes + list->count);
	int count = 0;
	int kept = 0;

	for (int i = 0; i < list->count; i++)
		if (list->tasks[i].key == 0)
			nodes[count++] =
				batch->queries[list->tasks[i].query].results[list->tasks[i].item].vector;
	if (!graph_read_rows(batch->graph, nodes, count, rows))
		list->count = 0;
	for (int i = 0; i < list->count; i++)
	{
		Task task = list->tasks[i];
		QueryState *query = &batch->queries[task.query];

		if (task.key == 0 && !ItemPointerIsValid(rows))
		{
			discard(query, &query->results[task.item]);
			query->refused++;
			rows++;
			continue;
		}
		if (task.key == 0)
		{
			query->results[task.item].row = *rows;
			task.key = row_number(rows++);
		}
		list->tasks[kept++] = task;
	}
	list->count = kept;
	pfree(nodes);
}

static void
ask_filter(Reranker *reranker, TaskList *list, bool fetch)
{
	Batch *batch = reranker->batch;

	if (batch->graph != NULL && list->count > 0)
		name_rows(batch, list);
	tasks_sort(list);
	for (int i = 0; i < list->count; i++)
	{
		const Task *task = &list->tasks[i];
		QueryState *query = &batch->queries[task->query];
		ResultRow *result = &query->results[task->item];
		ItemPointerData row = row_from_number(task->key);

		prefetch_results(batch, list, i);
		if (fetch)
			row_filter_prefetch(batch, list, i);
		if (!row_filter_accept(batch, query->number, &row, fetch ? &result->payload : NULL))
		{
			discard(query, result);
			query->filter_first |= batch->graph == NULL;
			query->refused++;
			continue;
		}
		result->flags |= fetch ? RESULT_CHECKED | RESULT_FETCHED : RESULT_CHECKED;
		if (!(result->flags & RESULT_SEEN))
			queue_rerank(reranker, task->query, task->item);
	}
	list->count = 0;
}

static void
rank_result(void *arg, const Task *task, const Vectors *value)
{
	const Batch *batch = arg;
	const SearchOptions *options = &batch->request->options;
	QueryState *query = &batch->queries[task->query];
	ResultRow *result = &query->results[task->item];
	double distance = space_distance(batch->request->space, value, &query->value);

	result->distance = distance;
	result->key = key_of(&query->row_keys, distance);
	if (query->prune)
		result->key = Max(result->key, result->score);
	result->score = float_above(result->key);
	result->flags |= RESULT_SEEN;
	if (distance < options->min_distance)
		discard(query, result);
	else if (distance <= options->max_distance)
		result->flags |= RESULT_RANKED;
}

static void
visit_vector(void *arg, int position, const float *vector)
{
	const Reranker *reranker = arg;
	Vectors value = {vector, reranker->batch->reader->dims, 1};

	prefetch_results(reranker->batch, &reranker->reranks, position);
	rank_result(reranker->batch, &reranker->reranks.tasks[position], &value);
}

/* Replace serials by places, in the same order.  A row that has left its list is dead. */
static void
resolve_serials(Reranker *reranker)
{
	TaskList *list = &reranker->reranks;
	int kept = 0;

	for (int i = 0; i < list->count; i++)
	{
		Task task = list->tasks[i];
		QueryState *query = &reranker->batch->queries[task.query];

		if (!(task.key & VECTOR_BY_SERIAL) || reader_resolve(reranker->batch->reader, &task.key))
			list->tasks[kept++] = task;
		else
			discard(query, &query->results[task.item]);
	}
	list->count = kept;
}

static void
rerank_from_index(Reranker *reranker)
{
	TaskList *list = &reranker->reranks;
	VectorRef *refs = palloc_huge(sizeof(VectorRef) * list->count);

	tasks_sort(list);
	if (reranker->batch->params.route != ROUTE_LISTS)
		resolve_serials(reranker);
	for (int i = 0; i < list->count; i++)
		refs[i] = list->tasks[i].key;
	for (int i = 0; reranker->batch->graph != NULL && i < list->count; i++)
		if (!(refs[i] & PLACE_PENDING) && !graph_open_node(reranker->batch->graph, refs[i]))
			break;
	reader_visit_vectors(reranker->batch->reader, refs, list->count, visit_vector, reranker);
	pfree(refs);
}

static void
rerank_from_table(Reranker *reranker)
{
	Batch *batch = reranker->batch;
	TaskList *list = &reranker->reranks;

	if (batch->graph != NULL)
		name_rows(batch, list);
	row_filter_fetch_each(batch, list, rank_result, batch);
	for (int i = 0; i < list->count; i++)
	{
		QueryState *query = &batch->queries[list->tasks[i].query];
		ResultRow *result = &query->results[list->tasks[i].item];

		if (result->flags & RESULT_SEEN)
			continue;
		discard(query, result);
		query->refused++;
	}
}

static void
run_tasks(Reranker *reranker)
{
	Batch *batch = reranker->batch;

	ask_filter(reranker, &reranker->checks, false);
	if (reranker->reranks.count > 0)
	{
		if (batch->view->has_vectors)
			rerank_from_index(reranker);
		else
			rerank_from_table(reranker);
		batch->request->stats->rows_reranked += reranker->reranks.count;
		reranker->reranks.count = 0;
	}
}

/* A batch's state is far larger than the cache, so fetch that of the queries next in line. */
static inline void
prefetch_queries(const Batch *batch, const int32 *queries, int at, int count)
{
	const QueryState *near = &batch->queries[queries[Min(at + 2, count - 1)]];
	const char *far = (const char *) &batch->queries[queries[Min(at + 4, count - 1)]];

	for (Size offset = 0; offset < sizeof(QueryState); offset += CACHE_LINE)
		__builtin_prefetch(far + offset);
	for (int i = 0; i < Min(near->result_count, 32); i++)
		__builtin_prefetch(&near->results[i]);
	for (int i = 0; i < Min(near->candidates.count, 64); i += 4)
		__builtin_prefetch(&near->candidates.rows[i]);
	for (int i = 0; i < Min(near->candidates.count, 64); i += 16)
	{
		__builtin_prefetch(&near->candidates.scores[i]);
		__builtin_prefetch(&near->candidates.order[i]);
	}
}

/* Fetches wait until no query has anything else to do, so that they are made in one pass. */
static void
rerank_group(Reranker *reranker, const int32 *group, int busy)
{
	Batch *batch = reranker->batch;
	int waiting = 0;
	int32 *waiters = reranker->busy + batch->query_count;

	memcpy(reranker->busy, group, sizeof(int32) * busy);
	for (int a = 0; a < busy; a++)
	{
		prefetch_queries(batch, group, a, busy);
		candidates_sort(&batch->queries[group[a]].candidates);
		batch->queries[group[a]].admitted = 0;
	}
	while (busy > 0 && !batch->reader->stale)
	{
		int planned = busy;

		CHECK_FOR_INTERRUPTS();
		busy = 0;
		for (int i = 0; i < planned; i++)
		{
			int q = reranker->busy[i];
			int fetches = reranker->fetches.count;

			prefetch_queries(batch, reranker->busy, i, planned);
			if (!plan_step(reranker, q))
				continue;
			if (reranker->fetches.count > fetches)
				waiters[waiting++] = q;
			else
				reranker->busy[busy++] = q;
		}
		run_tasks(reranker);
		if (busy == 0)
		{
			ask_filter(reranker, &reranker->fetches, true);
			for (int i = 0; i < waiting; i++)
				if (batch->queries[waiters[i]].assume_visible)
					review_visibility(batch, &batch->queries[waiters[i]]);
			memcpy(reranker->busy, waiters, sizeof(int32) * waiting);
			busy = waiting;
			waiting = 0;
		}
	}
}

/*
 * While pages are in memory, it matters more that the queries' own state stays in the processor's
 * cache than that each page is visited once.
 */
int
rerank_group_size(const Batch *batch)
{
	Size each = sizeof(float) * batch->reader->dims +
				BYTES_FOR_A_ROW * (Size) Min(batch->request->options.k, GROUP_BYTES) +
				BYTES_FOR_A_QUERY;

	if (!batch->view->has_vectors || reader_store(batch->reader)->recent.cold > 0)
		return batch->query_count;
	return (int) Max(GROUP_BYTES / each, SMALLEST_GROUP);
}

void
rerank_candidates(Batch *batch)
{
	Reranker *reranker = batch->reranker;

	if (reranker == NULL)
	{
		batch->reranker = reranker = palloc0(sizeof(Reranker));
		reranker->batch = batch;
		reranker->busy = palloc(sizeof(int32) * 2 * batch->query_count);
	}
	for (int done = 0, size; done < batch->active_count; done += size)
	{
		size = Min(rerank_group_size(batch), batch->active_count - done);
		rerank_group(reranker, batch->active + done, size);
	}
}
