/*
 * table_search.c
 *	  Runs the engine over one table under the exact, mask or recheck strategy,
 *	  and changes strategy in mid-search when the estimate proves wrong.
 */
#include "postgres.h"

#include <math.h>

#include "access/genam.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "pgstat.h"
#include "storage/bufmgr.h"
#include "storage/predicate.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "compat.h"
#include "search/answer.h"
#include "table/cost.h"
#include "table/table_search.h"

/* What a range search is taken to find for each query, until it is known. */
#define RANGE_ROWS_GUESS 1000

/* A MinimalTuple's header and the allocator's. */
#define PAYLOAD_OVERHEAD 48

/* Enough to tell a filter that keeps 1% from one that keeps 5%. */
#define SAMPLED_ROWS 256

/* For fails_near_queries: the least batch, what it searches, and what counts as failing.
 * Judgements. */
#define SELECTIVITY_PROBE_BATCH 256
#define SELECTIVITY_PROBE_QUERIES 12
#define SELECTIVITY_PROBE_K 3
#define SELECTIVITY_PROBE_REFUSED_SHARE 0.6

/* One micro-batch while it is searched. */
typedef struct Attempt
{
	TableSearch *search;
	TableRows *rows;
	const MicroBatch *batch;
	SearchRequest request;
	FilterStrategy strategy;
	SearchStats stats_before;
	int64 payload_bytes; /* left to spend */
	int64 rows_held;	 /* in all the answers so far */
	bool adapts;		 /* the strategy may change between rounds */

	ExactSearch *exact;
	MemoryContext vector_context;
	bool all_have_distance;
} Attempt;

const Vectors *
micro_batch_largest(const MicroBatch *batch)
{
	const Vectors *largest = batch->queries;

	for (const Vectors *query = largest; query < batch->queries + batch->count; query++)
		if ((int64) query->count * query->dims > (int64) largest->count * largest->dims)
			largest = query;
	return largest;
}

TableSearch *
table_search_begin(CustomScanState *node, const ScanPlan *plan, List *columns)
{
	TableSearch *search = palloc0(sizeof(TableSearch));
	ListCell *cell;

	search->plan = plan;
	search->facts = &plan->facts;
	search->columns = columns;
	search->space = space_for_type(plan->facts.type, plan->facts.metric);
	search->rows = rows_begin(node, plan, search->space, columns);
	search->summary.recall = 1;
	if (OidIsValid(plan->facts.index))
	{
		search->index = index_open(plan->facts.index, AccessShareLock);
		describe_index(search->index, &search->summary);
	}
	foreach (cell, columns)
	{
		Node *column = (Node *) lfirst_node(TargetEntry, cell)->expr;

		search->row_width += 16 + get_typavgwidth(exprType(column), exprTypmod(column));
	}
	table_search_tune(search, &(Tuning){0});
	return search;
}

void
table_search_end(TableSearch *search)
{
	rows_end(search->rows);
	if (search->index != NULL)
		index_close(search->index, NoLock);
}

void
table_counters_add(TableCounters *total, const TableCounters *more)
{
	total->queries += more->queries;
	total->batches += more->batches;
	total->strategies_used |= more->strategies_used;
	total->stats.lists_probed += more->stats.lists_probed;
	total->stats.lists_read += more->stats.lists_read;
	total->stats.rows_scored += more->stats.rows_scored;
	total->stats.rows_reranked += more->stats.rows_reranked;
	total->workers_planned = Max(total->workers_planned, more->workers_planned);
	total->workers_launched = Max(total->workers_launched, more->workers_launched);
}

/* A plan that was cached before enable_indexscan was turned off must answer exactly too. */
void
table_search_tune(TableSearch *search, const Tuning *arguments)
{
	static const Tuning exact = {.names_target = true, .recall = 1};

	if (search->facts->mode != SCAN_BATCH && !enable_indexscan)
		arguments = &exact;
	search->strategy = tuning_resolve(arguments, search->summary.recall, &search->options);
}

/* Probing every list asks for the exact answer, unless "refine" limits the reranking. */
static bool
is_exact(const TableSearch *search)
{
	const SearchOptions *options = &search->options;

	return options->recall >= 1 ||
		   (options->probes > 0 && options->probes >= search->summary.lists &&
			options->refine == 0);
}

static SearchOptions
options_for(const TableSearch *search, const MicroBatch *batch, bool exact)
{
	SearchOptions options = exact ? (SearchOptions){.recall = 1} : search->options;

	options.k = batch->k;
	options.min_distance = batch->min_distance;
	options.max_distance = batch->max_distance;
	return options;
}

static int64
expected_rows(TableSearch *search, int64 k)
{
	if (k == SEARCH_ALL_ROWS)
		return RANGE_ROWS_GUESS;
	return Min(k, (int64) search->facts->table_rows * 2 + RANGE_ROWS_GUESS);
}

Size
table_search_working_bytes(TableSearch *search, const Vectors *query, const MicroBatch *batch)
{
	SearchOptions options = options_for(search, batch, is_exact(search));

	if (options.k != SEARCH_ALL_ROWS)
		options.k = expected_rows(search, options.k);
	return search_bytes_per_query(search->index, &options, query);
}

Size
table_search_answer_bytes(TableSearch *search, int64 k)
{
	return expected_rows(search, k) * (sizeof(Neighbor) + PAYLOAD_OVERHEAD + search->row_width);
}

static Workload
describe_work(const Attempt *attempt)
{
	const ScanFacts *facts = attempt->search->facts;
	const QualCache *cache = attempt->rows->cache;
	Workload work = {
		.index = &attempt->search->summary,
		.options = &attempt->request.options,
		.queries = attempt->batch->count,
		.dims = attempt->search->summary.dims,
		.table_rows = facts->table_rows,
		.matches = facts->table_rows * facts->shared_selectivity,
		.test_cost = facts->test_cost,
		.collect_cost = facts->collect_cost,
		.tested = cache->tested,
	};

	if (cache->sampled_selectivity > 0)
		work.matches = facts->table_rows * cache->sampled_selectivity;
	if (cache->collected)
	{
		bool complete = cache->matches != NULL || cache->mask != NULL;
		double found = (double) cache->match_count;

		work.matches = complete ? found : Max(work.matches, found);
		work.table_rows = Max(work.table_rows, work.matches);
		work.collect_cost = 0;
	}
	return work;
}

double
table_search_cost(TableSearch *search, const Vectors *query, int64 k, int count)
{
	MicroBatch batch = {.count = count};
	Attempt attempt = {
		.search = search, .rows = search->rows, .batch = &batch, .request.options.k = k};
	Workload work = describe_work(&attempt);

	work.dims = query->dims * query->count;
	if (search->index == NULL || is_exact(search) || search->strategy == STRATEGY_EXACT)
		return cost_of_table_scan(&work);
	return cost_of_search(&work);
}

static void
select_query(const MicroBatch *batch, int query)
{
	if (batch->select_query != NULL)
		batch->select_query(batch->select_arg, query);
}

static bool
has_overflowed(const Attempt *attempt)
{
	return attempt->batch->max_rows > 0 && attempt->rows_held > attempt->batch->max_rows;
}

static bool
accept_match(void *arg, int query, ItemPointer row)
{
	Attempt *attempt = arg;

	if (has_overflowed(attempt))
		return false;
	select_query(attempt->batch, query);
	if (attempt->rows->query_quals != NULL && !rows_pass_query(attempt->rows, row))
		return false;
	attempt->rows_held++;
	return true;
}

/* A RowFilter's "accept".  Once BUDGET_PAYLOADS is spent, rows are fetched again to be returned. */
static bool
accept_row(void *arg, int query, ItemPointer row, void **payload)
{
	Attempt *attempt = arg;
	MinimalTuple saved = NULL;

	if (payload == NULL && attempt->rows->query_quals == NULL)
		return rows_pass_shared(attempt->rows, row);
	select_query(attempt->batch, query);
	if (!rows_pass_all(attempt->rows, row))
		return false;
	if (payload == NULL)
		return true;

	attempt->rows_held++;
	if (attempt->payload_bytes > 0)
	{
		saved = ExecCopySlotMinimalTuple(rows_project(attempt->rows));
		attempt->payload_bytes -= saved->t_len + PAYLOAD_OVERHEAD;
	}
	*payload = saved;
	return true;
}

static bool
fetch_vector(void *arg, ItemPointer row, Vectors *value)
{
	return rows_read_vector(((Attempt *) arg)->rows, row, value);
}

static void
prefetch_row(void *arg, ItemPointer row, bool late)
{
	rows_prefetch(((Attempt *) arg)->rows, row, late);
}

/*
 * A filter can keep most rows, yet none near the queries.  Try a few of them on
 * their nearest lists, if a mask would cost less than a wasted round.
 */
static bool
fails_near_queries(const Attempt *attempt, const Workload *work)
{
	const QualCache *cache = attempt->rows->cache;
	Attempt selectivity_probe = *attempt;
	SearchStats unreported = {0};
	RowFilter filter = {.arg = &selectivity_probe,
						.accept = accept_row,
						.has_conditions = true,
						.per_query = attempt->rows->query_quals != NULL,
						.refused = cache->refused,
						.fetch = fetch_vector};
	double tested = cache->tested;
	double refused = (double) rowset_count(cache->refused);

	if (work->queries < SELECTIVITY_PROBE_BATCH || work->collect_cost > cost_of_search(work))
		return false;
	selectivity_probe.payload_bytes = 0;
	selectivity_probe.request.query_count = SELECTIVITY_PROBE_QUERIES;
	selectivity_probe.request.stats = &unreported;
	selectivity_probe.request.options = (SearchOptions){.k = SELECTIVITY_PROBE_K,
														.probes = 1,
														.max_probes = 1,
														.min_distance = -INFINITY,
														.max_distance = INFINITY};
	search_index(attempt->search->index, &selectivity_probe.request, &filter);
	return (double) rowset_count(cache->refused) - refused >
		   SELECTIVITY_PROBE_REFUSED_SHARE * (cache->tested - tested);
}

/* A first round under "recheck" is dear if few rows pass, so check the estimate beforehand. */
static bool
prefers_recheck(Attempt *attempt)
{
	TableRows *rows = attempt->rows;
	Workload work = describe_work(attempt);

	if (cost_choose_strategy(&work) != STRATEGY_RECHECK)
		return false;
	if (rows->cache->sampled_selectivity > 0 || attempt->search->facts->volatile_filter ||
		!cost_allows_sample(&work, SAMPLED_ROWS))
		return true;
	rows_sample(rows, SAMPLED_ROWS, work.table_rows);
	work = describe_work(attempt);
	return cost_choose_strategy(&work) == STRATEGY_RECHECK && !fails_near_queries(attempt, &work);
}

/* Under "auto": once the matches are collected, their true number decides. */
static FilterStrategy
cheapest_strategy(Attempt *attempt)
{
	TableRows *rows = attempt->rows;
	Workload work = describe_work(attempt);

	if (!rows->cache->collected)
	{
		/* A volatile filter must not be asked twice about a row. */
		if (rows->shared_quals == NULL || prefers_recheck(attempt) ||
			(attempt->search->facts->volatile_filter && work.tested > 0))
			return STRATEGY_RECHECK;
		rows_collect(rows);
		work = describe_work(attempt);
	}
	return cost_choose_strategy(&work) == STRATEGY_EXACT ? STRATEGY_EXACT : STRATEGY_MASK;
}

/* What the search has cost so far, and will at least cost with one more round, twice as wide. */
static double
cost_with_next_round(const Attempt *attempt, const Workload *work, int unfinished)
{
	SearchStats done = attempt->search->counters.stats;

	done.lists_probed -= attempt->stats_before.lists_probed;
	done.rows_scored -= attempt->stats_before.rows_scored;
	done.rows_reranked -= attempt->stats_before.rows_reranked;
	return cost_so_far(work, &done) * (1 + 2.0 * unfinished / work->queries);
}

/*
 * Correct "auto" between rounds: collect the matches once testing rows has cost
 * as much as that would, and give up on the index once it costs more than
 * comparing with every match.
 */
static bool
reconsider(Attempt *attempt, RowFilter *filter, int unfinished)
{
	TableRows *rows = attempt->rows;
	Workload work = describe_work(attempt);

	if (!rows->cache->collected)
	{
		double tests = work.tested * (1 + 2.0 * unfinished / work.queries);

		if (tests * work.test_cost <= work.collect_cost || attempt->search->facts->volatile_filter)
			return true;
		rows_collect(rows);
		work = describe_work(attempt);
		if (cost_choose_strategy(&work) == STRATEGY_EXACT)
			return false;
		filter->mask = rows_mask(rows);
		if (filter->mask != NULL)
			attempt->strategy = STRATEGY_MASK;
	}
	return work.options->max_probes > 0 ||
		   cost_with_next_round(attempt, &work, unfinished) <= cost_of_table_scan(&work);
}

static bool
start_round(void *arg, RowFilter *filter, int unfinished)
{
	Attempt *attempt = arg;

	return !has_overflowed(attempt) &&
		   (!attempt->adapts || reconsider(attempt, filter, unfinished));
}

static void
count_in_statistics(Relation index, const Answer *answers, int count)
{
	for (int i = 0; i < count; i++)
	{
		pgstat_count_index_scan(index);
		pgstat_count_index_tuples(index, answers[i].count);
		for (int64 n = 0; n < answers[i].count; n++)
			pgstat_count_heap_fetch(index);
	}
}

/* Returns NULL if the exact scan turned out to be cheaper, or the answers too large. */
static Answer *
search_with_index(Attempt *attempt, bool use_mask, bool adapt)
{
	TableRows *rows = attempt->rows;
	RowFilter filter = {
		.arg = attempt,
		.accept = accept_row,
		.has_conditions = rows->shared_quals != NULL || rows->query_quals != NULL,
		.per_query = rows->query_quals != NULL,
		.mask = use_mask ? rows_mask(rows) : NULL,
		.refused = rows->cache->refused,
		.fetch = fetch_vector,
		.next_round = start_round,
		.prefetch = prefetch_row,
	};
	Answer *answers;

	attempt->adapts = adapt;
	if (attempt->strategy == STRATEGY_MASK && filter.mask == NULL)
		attempt->strategy = STRATEGY_RECHECK;

	/* Any write to the table can change the answer; one under way has yet to reach the index. */
	PredicateLockRelation(rows->table, rows->snapshot);
	PredicateLockRelation(attempt->search->index, rows->snapshot);

	answers = search_index(attempt->search->index, &attempt->request, &filter);
	REFUSE_OLD_SNAPSHOT(rows->snapshot, rows->table);
	if (answers != NULL)
		count_in_statistics(attempt->search->index, answers, attempt->batch->count);
	return answers;
}

static bool
compare_row(void *arg, ItemPointer row)
{
	Attempt *attempt = arg;
	MemoryContext caller = MemoryContextSwitchTo(attempt->vector_context);
	Vectors value;
	bool visible = rows_read_vector(attempt->rows, row, &value);

	MemoryContextSwitchTo(caller);
	if (visible && space_has_distance(attempt->request.space, &value))
		exact_add(attempt->exact, row, &value);
	else if (visible)
		attempt->all_have_distance = false;
	MemoryContextReset(attempt->vector_context);
	return !has_overflowed(attempt);
}

static Answer *
scan_table(Attempt *attempt)
{
	TableRows *rows = attempt->rows;
	Answer *answers;

	attempt->exact = exact_begin(&attempt->request, accept_match, attempt);
	attempt->vector_context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf vector", ALLOCSET_DEFAULT_SIZES);
	attempt->all_have_distance = true;
	rows_visit_matches(rows, compare_row, attempt);
	MemoryContextDelete(attempt->vector_context);
	answers = exact_finish(attempt->exact);
	if (has_overflowed(attempt))
		return NULL;
	rows->cache->all_have_distance = attempt->all_have_distance;
	return answers;
}

/* The index's copies of the vectors are cheaper to read than the table's, if most are needed. */
static Answer *
search_exactly(Attempt *attempt)
{
	TableSearch *search = attempt->search;
	bool filtered = attempt->rows->shared_quals != NULL;
	Workload work;

	attempt->strategy = STRATEGY_EXACT;
	attempt->rows_held = 0;
	attempt->request.options = options_for(search, attempt->batch, true);
	if (search->index == NULL || !search->summary.has_vectors ||
		search->space->metric == METRIC_MAXSIM)
		return scan_table(attempt);

	if (filtered)
		rows_collect(attempt->rows);
	work = describe_work(attempt);
	if (cost_of_table_scan(&work) <= cost_of_flat_scan(&work))
		return scan_table(attempt);
	return search_with_index(attempt, filtered, false);
}

static FilterStrategy
first_strategy(Attempt *attempt)
{
	TableSearch *search = attempt->search;

	if (search->index == NULL)
		return STRATEGY_EXACT;
	if (search->strategy != STRATEGY_AUTO)
		return search->strategy;
	if (is_exact(search))
		return STRATEGY_EXACT;
	return cheapest_strategy(attempt);
}

Answer *
table_search(TableSearch *search, const MicroBatch *batch)
{
	Attempt attempt = {
		.search = search,
		.rows = search->rows,
		.batch = batch,
		.request = {.space = search->space,
					.options = options_for(search, batch, is_exact(search)),
					.queries = batch->queries,
					.query_count = batch->count,
					.first_query_index = batch->first_query_index,
					.stats = &search->counters.stats,
					.memory = budget_bytes(BUDGET_CANDIDATES)},
		.stats_before = search->counters.stats,
		.payload_bytes = (int64) (budget_bytes(BUDGET_PAYLOADS) / search->facts->tables),
	};
	Answer *answers = NULL;

	/* A round can add as many rows as this memory holds candidates, before max_rows is checked. */
	if (batch->max_rows > 0)
		attempt.request.memory /= 4;
	if (batch->payload_share > 0)
		attempt.payload_bytes = (int64) ((double) attempt.payload_bytes * batch->payload_share);
	/* The function's errors must not depend on the strategy, so on whether the index is read. */
	if (batch->first_query_index > 0 && search->summary.dims > 0)
		request_check_dims(&attempt.request, search->summary.dims, search->index);

	attempt.strategy = first_strategy(&attempt);
	if (attempt.strategy != STRATEGY_EXACT)
		answers = search_with_index(&attempt, attempt.strategy == STRATEGY_MASK,
									search->strategy == STRATEGY_AUTO);
	if (answers == NULL && !has_overflowed(&attempt))
		answers = search_exactly(&attempt);
	if (answers == NULL)
		return NULL;

	search->counters.queries += batch->count;
	search->counters.batches++;
	search->counters.strategies_used |= 1U << attempt.strategy;
	return answers;
}
