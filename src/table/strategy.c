/*
 * strategy.c
 *	  Runs the engine over one table under the exact, mask or recheck strategy.
 *
 * A search has two ways to its answer: the index, and the rows plan, which is the
 * scan that PostgreSQL would run without it.  Estimates choose only where to start.
 * The work is counted as it is done, and once the index has cost a share of what
 * the other way would, the search turns to that.  What a scan of the whole table
 * costs is known.  What a scan through another index costs is not, so that is run
 * for as many rows as the work so far would have paid for.
 */
#include "postgres.h"

#include <math.h>

#include "pgstat.h"
#include "storage/bufmgr.h"
#include "storage/predicate.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "compat.h"
#include "maxsim/maxsim.h"
#include "search/answer.h"
#include "table/strategy.h"

/* A query that has found no row yet is expected to need this many times its work so far. */
#define HOPELESS_FACTOR 4

/* The shared matches are collected once own searches would have cost this many times as much. */
#define SHARING_FACTOR 1.5

/* Within a round, "auto" is reconsidered after so many refused rows, and at each doubling. */
#define FIRST_CHECK 64

/* So many rows are fetched in less time than any search takes. */
#define FEW_MATCHES 64

/* Enough to tell a filter that keeps 1% from one that keeps 5%. */
#define SAMPLED_ROWS 256

/* For fails_near_queries: the least batch, what it searches, and what counts as failing.
 * Judgements. */
#define SELECTIVITY_PROBE_BATCH 256
#define SELECTIVITY_PROBE_QUERIES 12
#define SELECTIVITY_PROBE_K 3
#define SELECTIVITY_PROBE_REFUSED_SHARE 0.6

typedef struct QueryWork
{
	double tests_failed;
	double tests_passed;
} QueryWork;

/* One micro-batch while it is searched. */
typedef struct Attempt
{
	TableSearch *search;
	TableRows *rows;
	const MicroBatch *batch;
	SearchRequest request;
	FilterStrategy strategy;
	SearchStats stats_before;
	int64 payload_bytes;	/* left to spend */
	int64 rows_held;		/* in all the answers so far */
	Allowances *allowances; /* or NULL */
	QueryWork *work;		/* with those: for each query */
	int given_up;
	double rounds_cost; /* of the rounds after the first, for a query that is still at work */
	double cost_before_round;
	int in_round;	/* queries */
	bool adapts;	/* the strategy may change as the search goes */
	int64 refusals; /* by the shared conditions */
	bool abandoned; /* in the middle of a round */

	ExactSearch *exact;
	MemoryContext vector_context;
	bool all_have_distance;
} Attempt;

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

SearchOptions
strategy_options(const TableSearch *search, const MicroBatch *batch)
{
	return options_for(search, batch, is_exact(search));
}

static Workload
describe_work(const Attempt *attempt)
{
	return strategy_workload(attempt->search, &attempt->request.options, attempt->batch->count);
}

static bool reconsider(Attempt *attempt, int unfinished);

/* Count a test of a query's own conditions, and give up on it once they have cost too much. */
static bool
count_test(Attempt *attempt, int query, bool passed)
{
	QueryWork *work;
	double spent;

	if (attempt->allowances == NULL)
		return passed;
	work = &attempt->work[query];
	work->tests_passed += passed;
	work->tests_failed += !passed;
	spent = work->tests_failed * cost_of_refusal(attempt->search->facts->own.test_cost) +
			attempt->rounds_cost;
	if (!passed && !attempt->allowances->given_up[query] &&
		spent * Max(Min(HOPELESS_FACTOR, attempt->batch->k) / (work->tests_passed + 1), 1) >
			attempt->allowances->costs[query])
	{
		attempt->allowances->given_up[query] = true;
		attempt->allowances->left_exact_scan[query] = attempt->strategy == STRATEGY_EXACT;
		attempt->given_up++;
	}
	return passed;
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

	if (has_overflowed(attempt) || request_gave_up(&attempt->request, query))
		return false;
	micro_batch_select(attempt->batch, query);
	if (attempt->rows->query_quals != NULL &&
		!count_test(attempt, query, rows_pass_query(attempt->rows, row)))
		return false;
	attempt->rows_held++;
	return true;
}

/* One round can test any number of rows.  Returns false, for the row that was refused. */
static bool
count_refusal(Attempt *attempt)
{
	int64 count = ++attempt->refusals;

	if (attempt->adapts && count >= FIRST_CHECK && (count & (count - 1)) == 0)
		attempt->abandoned = !reconsider(attempt, 0);
	return false;
}

/*
 * A RowFilter's "accept".  Once BUDGET_PAYLOADS is spent, rows are fetched again to be returned.
 * An abandoned search takes any row, which ends its round soonest.
 */
static bool
accept_row(void *arg, int query, ItemPointer row, void **payload)
{
	Attempt *attempt = arg;
	MinimalTuple saved = NULL;

	if (attempt->abandoned)
	{
		if (payload != NULL)
			*payload = NULL;
		return true;
	}
	if (payload == NULL && attempt->rows->query_quals == NULL)
		return rows_pass_shared(attempt->rows, row) || count_refusal(attempt);
	micro_batch_select(attempt->batch, query);
	if (request_gave_up(&attempt->request, query))
		return false;
	switch (rows_test_all(attempt->rows, row))
	{
		case ROW_FAILS_SHARED:
			return count_refusal(attempt);
		case ROW_FAILS_QUERY:
			return count_test(attempt, query, false);
		case ROW_PASSES:
			count_test(attempt, query, true);
	}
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

static bool
prefetch_row(void *arg, ItemPointer row, bool late)
{
	return rows_prefetch(((Attempt *) arg)->rows, row, late);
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
						.refused = rows_refused(attempt->rows),
						.fetch = fetch_vector};
	double tested = cache->tested;
	double refused = (double) rowset_count(rows_refused(attempt->rows));

	if (work->queries < SELECTIVITY_PROBE_BATCH || work->collect_cost > cost_of_search(work))
		return false;
	selectivity_probe.payload_bytes = 0;
	selectivity_probe.allowances = NULL;
	selectivity_probe.request.query_count = SELECTIVITY_PROBE_QUERIES;
	selectivity_probe.request.stats = &unreported;
	selectivity_probe.request.options = (SearchOptions){.k = SELECTIVITY_PROBE_K,
														.probes = 1,
														.max_probes = 1,
														.min_distance = -INFINITY,
														.max_distance = INFINITY};
	search_index(attempt->search->index, maxsim_method_for(attempt->request.space),
				 &selectivity_probe.request, &filter);
	return (double) rowset_count(rows_refused(attempt->rows)) - refused >
		   SELECTIVITY_PROBE_REFUSED_SHARE * (cache->tested - tested);
}

/* Would the least search of the index be more than its share of collecting the matches? */
static bool
is_dear_to_start(const Workload *work)
{
	return cost_of_plain_search(work) >
		   RACE_START + INDEX_SHARE * work->collect_cost * work->queries;
}

/* A first round under "recheck" is dear if few rows pass, so check the estimate beforehand. */
static bool
prefers_recheck(Attempt *attempt)
{
	TableRows *rows = attempt->rows;
	Workload work = describe_work(attempt);

	if (cost_choose_strategy(&work) != STRATEGY_RECHECK || is_dear_to_start(&work))
		return false;
	if (rows->cache->sampled_selectivity > 0 || attempt->search->facts->volatile_filter ||
		!cost_allows_sample(&work, SAMPLED_ROWS))
		return true;
	rows_sample(rows, SAMPLED_ROWS, work.table_rows);
	work = describe_work(attempt);
	return cost_choose_strategy(&work) == STRATEGY_RECHECK && !fails_near_queries(attempt, &work);
}

/*
 * Collect the rows that pass the shared conditions, unless the queries' own rows
 * plans would together cost little more.  Then all of them give up, and this returns false.
 */
static bool
collect(Attempt *attempt)
{
	Allowances *allowances = attempt->allowances;
	const FilterFacts *own = &attempt->search->facts->own;
	double cost = describe_work(attempt).collect_cost;

	/* Sharing is never worth it for one query's scan of the table. */
	if (cost > 0 && own->reads_whole_table)
		cost = Max(cost, own->collect_cost);
	if (allowances == NULL || attempt->rows->cache->own_cost >= SHARING_FACTOR * cost)
	{
		rows_collect(attempt->rows);
		return true;
	}
	memset(allowances->given_up, true, attempt->batch->count * sizeof(bool));
	attempt->given_up = attempt->batch->count;
	return false;
}

/* Under "auto": once the matches are collected, their true number decides. */
static FilterStrategy
cheapest_strategy(Attempt *attempt)
{
	TableSearch *search = attempt->search;
	TableRows *rows = attempt->rows;
	Workload work = describe_work(attempt);
	Workload unfiltered = work;

	unfiltered.matches = work.table_rows;
	/* A volatile filter must not be asked twice about a row. */
	if (!rows->cache->collected &&
		(rows->shared_quals == NULL || (search->facts->volatile_filter && work.tested > 0)))
		return STRATEGY_RECHECK;
	if (!rows->cache->collected && prefers_recheck(attempt) &&
		(search->facts->shared.reads_whole_table || search->facts->volatile_filter ||
		 rows->cache->match_count > 0 ||
		 !strategy_wants_trial(search, cost_of_plain_search(&work), work.queries) ||
		 !strategy_try_rows_plan(search, cost_break_even_matches(&unfiltered, work.queries))))
		return STRATEGY_RECHECK;
	if (!collect(attempt))
		return STRATEGY_EXACT;
	work = describe_work(attempt);
	return cost_choose_strategy(&work) == STRATEGY_EXACT ? STRATEGY_EXACT : STRATEGY_MASK;
}

static double
cost_of_attempt(const Attempt *attempt, const Workload *work)
{
	SearchStats done = attempt->search->counters.stats;

	done.lists_probed -= attempt->stats_before.lists_probed;
	done.lists_read -= attempt->stats_before.lists_read;
	done.rows_scored -= attempt->stats_before.rows_scored;
	done.rows_reranked -= attempt->stats_before.rows_reranked;
	return cost_so_far(work, &done);
}

/* Collect the matches if that costs no more than it is worth; see the top of this file. */
static bool
race_rows_plan(Attempt *attempt, const Workload *work, double worth)
{
	TableRows *rows = attempt->rows;
	double most = worth / attempt->search->facts->shared.visit_cost;

	if (attempt->search->facts->volatile_filter)
		return false;
	if (worth > INDEX_SHARE * work->collect_cost)
		collect(attempt);
	else if (!attempt->search->facts->shared.reads_whole_table &&
			 worth > RACE_START + attempt->search->facts->shared.startup_cost &&
			 most > 4 * (double) rows->cache->match_count)
		rows_try_to_collect(rows, most);
	return rows->cache->collected;
}

/*
 * Correct "auto" as the search goes: collect the matches once testing rows has cost
 * as much as that, or the average query its share of it, and give up on the index once it
 * costs more than comparing with every match.  The next round is taken to be twice as wide.
 */
static bool
reconsider(Attempt *attempt, int unfinished)
{
	Workload work = describe_work(attempt);
	double with_next_round = 1 + 2.0 * unfinished / work.queries;
	double spent = cost_of_attempt(attempt, &work) * with_next_round;

	if (!attempt->rows->cache->collected)
	{
		/* A mask saves the tests that fail, once.  Without the index, each query would run the rows
		 * plan. */
		double tests =
			(double) rowset_count(rows_refused(attempt->rows)) * with_next_round * work.test_cost;
		double each = work.options->max_probes > 0 ? 0 : (spent + tests) / work.queries;

		/* With no filter and few dead rows there is nothing to collect. */
		if (attempt->rows->shared_quals == NULL && tests < spent / 2)
			return spent < RACE_START || each < INDEX_SHARE * cost_without_index(&work);
		if (!race_rows_plan(attempt, &work, Max(INDEX_SHARE * tests, each)))
			return attempt->given_up < attempt->batch->count;
		work = describe_work(attempt);
		if (cost_choose_strategy(&work) == STRATEGY_EXACT)
			return false;
	}
	return work.options->max_probes > 0 || spent <= cost_of_table_scan(&work);
}

static bool
start_round(void *arg, RowFilter *filter, int unfinished)
{
	Attempt *attempt = arg;

	if (attempt->allowances != NULL)
	{
		Workload work = describe_work(attempt);
		double cost = cost_of_attempt(attempt, &work);

		if (attempt->in_round > 0)
			attempt->rounds_cost += (cost - attempt->cost_before_round) / attempt->in_round;
		attempt->cost_before_round = cost;
		attempt->in_round = unfinished;
	}
	if (has_overflowed(attempt) || attempt->abandoned ||
		(attempt->adapts && !reconsider(attempt, unfinished)))
		return false;

	if (attempt->adapts && filter->mask == NULL && attempt->rows->cache->collected)
		filter->mask = rows_mask(attempt->rows);
	if (filter->mask != NULL && attempt->adapts)
		attempt->strategy = STRATEGY_MASK;
	return true;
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
		.refused = rows_refused(rows),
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

	answers = search_index(attempt->search->index, maxsim_method_for(attempt->request.space),
						   &attempt->request, &filter);
	REFUSE_OLD_SNAPSHOT(rows->snapshot, rows->table);
	if (attempt->abandoned)
		answers = NULL;
	attempt->abandoned = false;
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
	return !has_overflowed(attempt) && attempt->given_up < attempt->batch->count;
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
	if (attempt->given_up < attempt->batch->count)
		rows->cache->all_have_distance = attempt->all_have_distance;
	return answers;
}

/* Does the index read less of itself than the rows plan would of the table, whatever passes? */
static bool
selection_beats_rows_plan(const Attempt *attempt)
{
	const Selection *selection = attempt->request.selection;

	return selection != NULL && !attempt->rows->cache->collected &&
		   (selection->fixes_keys || attempt->search->facts->shared.reads_whole_table);
}

/* A threshold's few rows are cheaper to test than a loose filter's many are to collect. */
static bool
only_range_needs_tests(const Attempt *attempt)
{
	Workload work = describe_work(attempt);

	return attempt->search->facts->mode == SCAN_THRESHOLD && attempt->batch->k > 1 &&
		   attempt->search->facts->shared.reads_whole_table && !attempt->rows->cache->collected &&
		   cost_of_flat_scan(&work) < cost_of_table_scan(&work);
}

/* The index's copies of the vectors are cheaper to read than the table's, if most are needed. */
static Answer *
search_exactly(Attempt *attempt)
{
	TableSearch *search = attempt->search;
	bool filtered = attempt->rows->shared_quals != NULL;
	bool in_index = !attempt->batch->in_table_order && search->index != NULL &&
					search->summary.has_vectors && search->space->metric != METRIC_MAXSIM;
	Workload work;

	attempt->strategy = STRATEGY_EXACT;
	attempt->rows_held = 0;
	attempt->rounds_cost = 0;
	attempt->request.options = options_for(search, attempt->batch, true);
	attempt->request.options.k = Max(attempt->batch->k, attempt->batch->exact_k);
	attempt->request.keeps_order = attempt->batch->in_table_order;
	if (in_index && attempt->given_up < attempt->batch->count &&
		(selection_beats_rows_plan(attempt) || only_range_needs_tests(attempt)))
		return search_with_index(attempt, false, false);
	if (attempt->given_up == attempt->batch->count || (filtered && !collect(attempt)))
		return palloc0(attempt->batch->count * sizeof(Answer));
	work = describe_work(attempt);
	if (!in_index || cost_of_table_scan(&work) <= cost_of_flat_scan(&work))
		return scan_table(attempt);
	return search_with_index(attempt, filtered, false);
}

/*
 * A selection leaves the index few rows to score, so a search starts on those.  Not so if they
 * are most of the table and other conditions remain, if the answers alone cost too much, or if
 * another index finds the few matches.
 */
static bool
starts_on_selection(const Attempt *attempt)
{
	const Selection *selection = attempt->request.selection;
	Workload work = describe_work(attempt);

	if (selection == NULL || attempt->rows->cache->collected)
		return false;
	if (selection->fixes_keys && index_quals_suffice(attempt->search->index_quals))
		return true;
	if (!attempt->search->facts->shared.reads_whole_table && work.matches < FEW_MATCHES &&
		!attempt->search->facts->volatile_filter && work.collect_cost < RACE_START &&
		strategy_wants_trial(attempt->search, cost_of_plain_search(&work), work.queries) &&
		strategy_try_rows_plan(attempt->search, FEW_MATCHES))
		return false;
	return index_quals_suffice(attempt->search->index_quals) ||
		   ((selection->fixes_keys || !is_dear_to_start(&work)) &&
			cost_of_depth(&work) <= RACE_START + INDEX_SHARE * work.collect_cost * work.queries);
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
	if (starts_on_selection(attempt))
		return STRATEGY_RECHECK;
	return cheapest_strategy(attempt);
}

static void
note_costs(const Attempt *attempt, Answer *answers)
{
	Workload work = describe_work(attempt);
	double cost = cost_of_attempt(attempt, &work) / work.queries;

	for (int query = 0; query < work.queries; query++)
		answers[query].cost = (float) cost;
}

Answer *
strategy_search(TableSearch *search, const MicroBatch *batch, Allowances *allowances)
{
	Attempt attempt = {
		.search = search,
		.rows = search->rows,
		.batch = batch,
		.allowances = allowances,
		.request = {.space = search->space,
					.options = options_for(search, batch, is_exact(search)),
					.queries = batch->queries,
					.query_count = batch->count,
					.first_query_index = batch->first_query_index,
					.selection = index_quals_select(search->index_quals),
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
	if (allowances != NULL)
	{
		attempt.request.given_up = allowances->given_up;
		attempt.work = palloc0(batch->count * sizeof(QueryWork));
	}

	attempt.strategy = first_strategy(&attempt);
	if (attempt.strategy != STRATEGY_EXACT)
		answers = search_with_index(
			&attempt, attempt.strategy == STRATEGY_MASK,
			search->strategy == STRATEGY_AUTO &&
				!(selection_beats_rows_plan(&attempt) && index_quals_suffice(search->index_quals)));
	if (answers != NULL)
		note_costs(&attempt, answers);
	else if (!has_overflowed(&attempt))
		answers = search_exactly(&attempt);
	if (answers == NULL)
		return NULL;

	for (int query = 0; query < batch->count && search->rows->cache->matches != NULL; query++)
		answers[query].has_every_row = answers[query].count == search->rows->cache->match_count;
	search->counters.strategies_used |= 1U << attempt.strategy;
	return answers;
}
