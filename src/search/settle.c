/*
 * settle.c
 *	  From each query's pool of candidates to its best k rows.
 *
 * Candidates are admitted in order, a few at a time, and reranked, until the
 * next one's score is above the k-th key.  Rows are assumed to pass until
 * then, and only the winners are fetched; if one is refused, admission goes
 * on.  A budget counts passing rows, so when it runs out all that were
 * admitted are checked.
 *
 * The queries take their steps together, so that pages are visited in order.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "kernels/select.h"
#include "search/batch.h"

#define FOUND_RANKED 0x01  /* it has a key, and is in range */
#define FOUND_CHECKED 0x02 /* it passes the filter */
#define FOUND_FETCHED 0x04 /* and has its payload */
#define FOUND_SEEN 0x08	   /* its vector was read */
#define FOUND_GONE 0x10	   /* it does not count, and has returned its share of the budget */

#define BYTES_FOR_A_CANDIDATE 128
#define POOL_GROWTH 4
#define DEAD_ROWS_MATTER 6 /* from one in this many */

/* A query that has needed this many times its first probes is looking far away. */
#define FAR_PROBES 4

typedef struct Settler
{
	Batch *batch;
	TaskList checks;
	TaskList reranks;
	TaskList fetches;
	int32 *busy;
	float *keys;
	int key_capacity;
} Settler;

static inline int
compare_findings(const Finding *a, const Finding *b)
{
	if (a->key != b->key)
		return a->key < b->key ? -1 : 1;
	if (a->distance != b->distance)
		return a->distance < b->distance ? -1 : 1;
	return (row_number(&a->row) > row_number(&b->row)) -
		   (row_number(&a->row) < row_number(&b->row));
}

#define ST_SORT sort_findings
#define ST_ELEMENT_TYPE Finding
#define ST_COMPARE(a, b) compare_findings(a, b)
#define ST_CHECK_FOR_INTERRUPTS
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

static inline bool
is_contender(const Finding *finding)
{
	return (finding->flags & (FOUND_RANKED | FOUND_GONE)) == FOUND_RANKED;
}

static float
range_limit(const Batch *batch, const Query *query)
{
	return float_above(key_of(&query->row_keys, batch->request->options.max_distance));
}

/* Between scans: the highest score that could still matter. */
static float
settled_limit(const Batch *batch, const Query *query)
{
	if (!query->prune)
		return query->cutoff;
	if (query->finding_count < batch->request->options.k)
		return range_limit(batch, query);
	return query->findings[query->finding_count - 1].score;
}

double
settle_furthest(const Batch *batch, const Query *query)
{
	double furthest = -INFINITY;

	if (query->finding_count < batch->request->options.k)
		return batch->request->options.max_distance;
	for (int i = 0; i < query->finding_count; i++)
		furthest = Max(furthest, query->findings[i].distance);
	return furthest;
}

/* A pool's size never changes an answer, only how often lists are scanned for it. */
static int
affordable_keep(const Batch *batch, int64 wanted)
{
	int64 most =
		(int64) (request_memory(batch->request) / BYTES_FOR_A_CANDIDATE / batch->query_count);

	if (batch->request->options.k != SEARCH_ALL_ROWS && !batch->tactics.blind)
		most = Max(most, batch->tactics.keep);
	return (int) Min(Min(wanted, Max(most, 256)), PG_INT32_MAX / 8);
}

/* Rows found in other generations take part with their true distances. */
void
settle_prepare(Batch *batch, Query *query)
{
	for (int i = 0; i < query->finding_count; i++)
	{
		Finding *finding = &query->findings[i];

		finding->key = key_of(&query->row_keys, finding->distance);
		finding->score = float_above(finding->key);
	}
	if (query->finding_count > 1)
		sort_findings(query->findings, query->finding_count);
	query->cutoff = INFINITY;
	query->wary = !batch->tactics.prune;
	query->trusting = batch->tactics.trusting;
}

void
settle_start_wave(Batch *batch, Query *query)
{
	const Tactics *tactics = &batch->tactics;
	bool widened = !tactics->adaptive && query->probed > tactics->first_probes;

	/* Fixed probes are widened for so few rows that all of them can be reranked. */
	query->prune = tactics->prune && !(widened && tactics->budget != NO_BUDGET);
	query->margin = query->probed > FAR_PROBES * (tactics->first_probes + 2) ? tactics->far_margin
																			 : tactics->margin;
	query->budget = query->blind ? NO_BUDGET : tactics->budget;
	if (tactics->headroom > 0 && !query->blind && tactics->keep < PG_INT32_MAX / 64)
		pool_start(&query->pool, (int) tactics->keep * 2, (int) batch->request->options.k,
				   settled_limit(batch, query));
	else
		pool_start(&query->pool, affordable_keep(batch, tactics->keep), 0,
				   settled_limit(batch, query));
}

bool
settle_needs_rescan(Batch *batch, Query *query)
{
	Pool *pool = &query->pool;
	float limit = settled_limit(batch, query);

	if (!pool->has_horizon || query->admitted < pool->count || query->budget == 0 ||
		pool->horizon.score > limit)
		return false;
	pool_continue(pool, affordable_keep(batch, (int64) pool->keep * POOL_GROWTH), limit);
	return true;
}

static void
discard(Query *query, Finding *finding)
{
	finding->flags |= FOUND_GONE;
	query->budget += query->budget != NO_BUDGET;
}

/*
 * Drop what no longer counts, and return a score just above the k-th key,
 * were all the rest to pass.  *missing is how many rows short of k it is.
 */
static float
hopeful_limit(Settler *settler, Query *query, int64 *missing)
{
	int64 k = settler->batch->request->options.k;
	int contenders = 0;
	int kept = 0;

	if (query->finding_count > settler->key_capacity)
	{
		if (settler->keys != NULL)
			pfree(settler->keys);
		settler->key_capacity = query->finding_capacity;
		settler->keys =
			MemoryContextAllocHuge(CurrentMemoryContext, sizeof(float) * settler->key_capacity);
	}
	for (int i = 0; i < query->finding_count; i++)
	{
		const Finding *finding = &query->findings[i];

		if (finding->flags & FOUND_GONE)
			continue;
		if (finding->flags & FOUND_RANKED)
			settler->keys[contenders++] = finding->score;
		if (kept++ != i)
			query->findings[kept - 1] = *finding;
	}
	query->finding_count = kept;
	*missing = Max(0, k - contenders);
	if (contenders < k)
		return range_limit(settler->batch, query);
	return select_nth(settler->keys, contenders, (int) k);
}

static void
reserve_findings(Query *query, int more)
{
	int64 needed = (int64) query->finding_count + more;
	Size bytes;

	if (needed <= query->finding_capacity)
		return;
	if (needed > PG_INT32_MAX / 2)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("a query has more than %d neighbors", PG_INT32_MAX / 2)));
	query->finding_capacity = (int) Max(21, needed + needed / 2);
	bytes = sizeof(Finding) * query->finding_capacity;
	query->findings = query->findings ? repalloc_huge(query->findings, bytes)
									  : MemoryContextAllocHuge(CurrentMemoryContext, bytes);
}

static void
queue_rerank(Settler *settler, int q, int at)
{
	const Finding *finding = &settler->batch->queries[q].findings[at];

	tasks_add(&settler->reranks,
			  settler->batch->view->has_vectors ? finding->vector : row_number(&finding->row), q,
			  at);
}

/* How many candidates to admit now.  Reranking half of those in question often spares the rest. */
static int
admission_quota(const Query *query, float limit, int64 missing)
{
	const Pool *pool = &query->pool;
	int low = query->admitted;
	int high = pool->count;
	int64 quota;

	while (query->prune && low < high)
	{
		int middle = low + (high - low) / 2;

		if (pool->scores[pool->order[middle]] <= limit)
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
admit(Settler *settler, int q, int count)
{
	Query *query = &settler->batch->queries[q];
	const Pool *pool = &query->pool;

	reserve_findings(query, count);
	query->budget -= query->budget != NO_BUDGET ? count : 0;
	for (int i = 0; i < count; i++)
	{
		int position = pool->order[query->admitted++];
		const Candidate *candidate = &pool->candidates[position];
		int at = query->finding_count++;

		query->findings[at] = (Finding){.vector = candidate->vector,
										.row = row_from_number(candidate->row),
										.score = pool->scores[position]};
		if (query->wary)
			tasks_add(&settler->checks, candidate->row, q, at);
		else
			queue_rerank(settler, q, at);
	}
}

/* Bring the best k contenders to the front, in order; returns how many there are. */
static int
rank_winners(const Batch *batch, Query *query, float limit)
{
	int front = 0;

	for (int i = 0; i < query->finding_count; i++)
	{
		Finding finding = query->findings[i];

		if (!is_contender(&finding) || finding.score > limit)
			continue;
		query->findings[i] = query->findings[front];
		query->findings[front++] = finding;
	}
	if (front > 1)
		sort_findings(query->findings, front);
	return (int) Min(front, batch->request->options.k);
}

/* Queue a task for each of the first findings that lacks a flag; false if none does. */
static bool
queue_lacking(TaskList *list, const Query *query, int q, int count, uint8 flag)
{
	int before = list->count;

	for (int i = 0; i < count; i++)
		if (!(query->findings[i].flags & flag))
			tasks_add(list, row_number(&query->findings[i].row), q, i);
	return list->count > before;
}

/* Is the budget all that may stand between the query and a candidate that matters? */
static bool
budget_matters(const Query *query, float limit)
{
	const Pool *pool = &query->pool;

	if (query->budget == NO_BUDGET)
		return false;
	if (!query->prune)
		return true;
	if (query->admitted < pool->count)
		return pool->scores[pool->order[query->admitted]] <= limit;
	return pool->has_horizon && pool->horizon.score <= limit;
}

/*
 * After its first fetches, a query knows how many of the index's nearest rows
 * are dead.  A few matter little, but more act as a filter does.
 */
static void
review_trust(const Batch *batch, Query *query)
{
	int64 fetched = 0;
	int64 refused = 0;

	for (int i = 0; i < query->finding_count; i++)
	{
		fetched += (query->findings[i].flags & FOUND_FETCHED) != 0;
		refused += (query->findings[i].flags & FOUND_GONE) != 0;
	}
	if (refused * DEAD_ROWS_MATTER >= refused + fetched)
		probe_distrust(batch, query);
	query->trusting = false;
}

/* Queue the query's next tasks, or return false if its pool is used up. */
static bool
plan_step(Settler *settler, int q)
{
	Query *query = &settler->batch->queries[q];
	int64 missing;
	float limit = hopeful_limit(settler, query, &missing);
	int quota = admission_quota(query, limit, missing);
	int winners;

	if (quota > 0)
	{
		admit(settler, q, quota);
		return true;
	}
	winners = rank_winners(settler->batch, query, limit);
	if (queue_lacking(&settler->fetches, query, q, winners, FOUND_FETCHED))
		return true;
	if (budget_matters(query, limit) &&
		queue_lacking(&settler->checks, query, q, query->finding_count, FOUND_CHECKED))
		return true;
	query->finding_count = winners;

	/* It found nothing to fetch, and later scans leave out rows that others found dead. */
	if (query->trusting)
		probe_distrust(settler->batch, query);
	query->trusting = false;
	if (query->budget == 0 && !query->prune)
		query->cutoff = query->pool.scores[query->pool.order[query->admitted - 1]];
	return false;
}

/* Tasks come in page order, which is no order at all for the queries' own memory. */
static inline void
prefetch_findings(const Batch *batch, const TaskList *list, int at)
{
	int near = Min(at + PREFETCH_BURST, list->count);
	int far = Min(near + PREFETCH_BURST, list->count);

	if (at % PREFETCH_BURST != 0)
		return;
	for (int i = far; i < Min(far + PREFETCH_BURST, list->count); i++)
		__builtin_prefetch(&batch->queries[list->tasks[i].query]);
	for (int i = near; i < far; i++)
	{
		const Query *query = &batch->queries[list->tasks[i].query];

		__builtin_prefetch(&query->findings[list->tasks[i].item]);
		__builtin_prefetch(&query->findings[list->tasks[i].item].score);
		__builtin_prefetch(query->value.values);
	}
}

static void
ask_filter(Settler *settler, TaskList *list, bool fetch)
{
	Batch *batch = settler->batch;

	tasks_sort(list);
	for (int i = 0; i < list->count; i++)
	{
		const Task *task = &list->tasks[i];
		Query *query = &batch->queries[task->query];
		Finding *finding = &query->findings[task->item];
		ItemPointerData row = row_from_number(task->key);

		prefetch_findings(batch, list, i);
		if (fetch)
			verdict_look_ahead(batch, list, i);
		if (!verdict_accept(batch, query->number, &row, fetch ? &finding->payload : NULL))
		{
			discard(query, finding);
			query->wary = true;
			continue;
		}
		finding->flags |= fetch ? FOUND_CHECKED | FOUND_FETCHED : FOUND_CHECKED;
		if (!(finding->flags & FOUND_SEEN))
			queue_rerank(settler, task->query, task->item);
	}
	list->count = 0;
}

static void
rank_finding(void *arg, const Task *task, const Vectors *value)
{
	const Batch *batch = arg;
	const SearchOptions *options = &batch->request->options;
	Query *query = &batch->queries[task->query];
	Finding *finding = &query->findings[task->item];
	double distance = space_distance(batch->request->space, value, &query->value);

	finding->distance = distance;
	finding->key = key_of(&query->row_keys, distance);
	if (query->prune)
		finding->key = Max(finding->key, finding->score);
	finding->score = float_above(finding->key);
	finding->flags |= FOUND_SEEN;
	if (distance < options->min_distance)
		discard(query, finding);
	else if (distance <= options->max_distance)
		finding->flags |= FOUND_RANKED;
}

static void
visit_vector(void *arg, int position, const float *vector)
{
	const Settler *settler = arg;
	Vectors value = {vector, settler->batch->reader->dims, 1};

	prefetch_findings(settler->batch, &settler->reranks, position);
	rank_finding(settler->batch, &settler->reranks.tasks[position], &value);
}

static void
rerank_from_index(Settler *settler)
{
	TaskList *list = &settler->reranks;
	VectorRef *refs = MemoryContextAllocHuge(CurrentMemoryContext, sizeof(VectorRef) * list->count);

	tasks_sort(list);
	for (int i = 0; i < list->count; i++)
		refs[i] = list->tasks[i].key;
	reader_visit_vectors(settler->batch->reader, refs, list->count, visit_vector, settler);
	pfree(refs);
}

static void
rerank_from_table(Settler *settler)
{
	Batch *batch = settler->batch;
	TaskList *list = &settler->reranks;

	verdict_fetch_each(batch, list, rank_finding, batch);
	for (int i = 0; i < list->count; i++)
	{
		Query *query = &batch->queries[list->tasks[i].query];
		Finding *finding = &query->findings[list->tasks[i].item];

		if (!(finding->flags & FOUND_SEEN))
			discard(query, finding);
	}
}

static void
run_tasks(Settler *settler)
{
	Batch *batch = settler->batch;

	ask_filter(settler, &settler->checks, false);
	if (settler->reranks.count > 0)
	{
		if (batch->view->has_vectors)
			rerank_from_index(settler);
		else
			rerank_from_table(settler);
		batch->request->stats->rows_reranked += settler->reranks.count;
		settler->reranks.count = 0;
	}
}

/* A batch's state is far larger than the cache, so fetch that of the queries next in line. */
static inline void
prefetch_queries(const Batch *batch, const int32 *queries, int at, int count)
{
	const Query *near = &batch->queries[queries[Min(at + 2, count - 1)]];
	const char *far = (const char *) &batch->queries[queries[Min(at + 4, count - 1)]];

	for (Size offset = 0; offset < sizeof(Query); offset += CACHE_LINE)
		__builtin_prefetch(far + offset);
	for (int i = 0; i < Min(near->finding_count, 32); i++)
		__builtin_prefetch(&near->findings[i]);
	for (int i = 0; i < Min(near->pool.count, 64); i += 4)
		__builtin_prefetch(&near->pool.candidates[i]);
	for (int i = 0; i < Min(near->pool.count, 64); i += 16)
	{
		__builtin_prefetch(&near->pool.scores[i]);
		__builtin_prefetch(&near->pool.order[i]);
	}
}

/* Fetches wait until no query has anything else to do, so that they are made in one pass. */
void
settle_pools(Batch *batch)
{
	Settler *settler = batch->settler;
	int busy = batch->active_count;
	int waiting = 0;
	int32 *waiters;

	if (settler == NULL)
	{
		batch->settler = settler = palloc0(sizeof(Settler));
		settler->batch = batch;
		settler->busy = palloc(sizeof(int32) * 2 * batch->query_count);
	}
	waiters = settler->busy + batch->query_count;
	memcpy(settler->busy, batch->active, sizeof(int32) * busy);
	for (int a = 0; a < busy; a++)
	{
		prefetch_queries(batch, batch->active, a, busy);
		pool_sort(&batch->queries[batch->active[a]].pool);
		batch->queries[batch->active[a]].admitted = 0;
	}
	while (busy > 0 && !batch->reader->stale)
	{
		int planned = busy;

		CHECK_FOR_INTERRUPTS();
		busy = 0;
		for (int i = 0; i < planned; i++)
		{
			int q = settler->busy[i];
			int fetches = settler->fetches.count;

			prefetch_queries(batch, settler->busy, i, planned);
			if (!plan_step(settler, q))
				continue;
			if (settler->fetches.count > fetches)
				waiters[waiting++] = q;
			else
				settler->busy[busy++] = q;
		}
		run_tasks(settler);
		if (busy == 0)
		{
			ask_filter(settler, &settler->fetches, true);
			for (int i = 0; i < waiting; i++)
				if (batch->queries[waiters[i]].trusting)
					review_trust(batch, &batch->queries[waiters[i]]);
			memcpy(settler->busy, waiters, sizeof(int32) * waiting);
			busy = waiting;
			waiting = 0;
		}
	}
}
