/*
 * table_search.c
 *	  Sets up one table's search, sizes its batches, and searches them.
 *
 * Queries with conditions of their own are searched together, testing each pair
 * of query and row, for as long as that pays.  A query's other way is its "own"
 * search, which takes those conditions as shared ones under that query's values,
 * and so has the rows plan that PostgreSQL would run for it.  Queries with equal
 * values take that way together.
 */
#include "postgres.h"

#include <math.h>

#include "access/genam.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "utils/lsyscache.h"

#include "kernels/bits.h"
#include "maxsim/maxsim.h"
#include "search/answer.h"
#include "table/strategy.h"
#include "table/table_search.h"

/* Tests of single rows that cost no more than starting a scan and a sort; a judgement. */
#define FEW_TESTS 24

/* What a range search is taken to find for each query, until it is known. */
#define RANGE_ROWS_GUESS 1000

const Vectors *
micro_batch_largest(const MicroBatch *batch)
{
	const Vectors *largest = batch->queries;

	for (const Vectors *query = largest; query < batch->queries + batch->count; query++)
		if ((int64) query->count * query->dims > (int64) largest->count * largest->dims)
			largest = query;
	return largest;
}

static TableSearch *
begin_search(CustomScanState *node, const ScanPlan *plan, Plan *rows_plan, List *columns)
{
	TableSearch *search = palloc0(sizeof(TableSearch));
	ListCell *cell;

	search->plan = plan;
	search->facts = &plan->facts;
	search->columns = columns;
	search->space = space_for_type(plan->facts.type, plan->facts.metric);
	search->rows = rows_begin(node, plan, rows_plan, search->space, columns);
	search->summary.recall = 1;
	if (OidIsValid(plan->facts.index))
	{
		search->index = index_open(plan->facts.index, AccessShareLock);
		describe_index(search->index, &search->summary);
		search->index_quals =
			index_quals_begin(plan, search->rows, search->index, &search->summary.columns);
	}
	foreach (cell, columns)
	{
		Node *column = (Node *) lfirst_node(TargetEntry, cell)->expr;

		search->row_width += 16 + get_typavgwidth(exprType(column), exprTypmod(column));
	}
	table_search_tune(search, &(Tuning){0});
	return search;
}

/* A statement of one search on one table can afford a wrong start, so that gets no trial. */
TableSearch *
table_search_begin(CustomScanState *node, const ScanPlan *plan, List *columns)
{
	List *rows_plans = ((CustomScan *) node->ss.ps.plan)->custom_plans;
	TableSearch *search = begin_search(node, plan, linitial(rows_plans), columns);

	search->query_params = grouping_params(node->ss.ps.state, search->rows->query_params);
	qual_caches_trials(search->rows->caches)->to_skip = plan->facts.tables == 1;
	return search;
}

void
table_search_end(TableSearch *search)
{
	if (search->own != NULL)
		table_search_end(search->own);
	rows_end(search->rows);
	if (search->index != NULL)
		index_close(search->index, NoLock);
}

void
table_counters_add(TableCounters *total, const TableCounters *more)
{
	total->queries += more->queries;
	total->batches += more->batches;
	total->own_queries += more->own_queries;
	total->strategies_used |= more->strategies_used;
	total->stats.lists_probed += more->stats.lists_probed;
	total->stats.lists_read += more->stats.lists_read;
	total->stats.rows_scored += more->stats.rows_scored;
	total->stats.rows_reranked += more->stats.rows_reranked;
	total->stats.graph_steps += more->stats.graph_steps;
	total->workers_planned = Max(total->workers_planned, more->workers_planned);
	total->workers_launched = Max(total->workers_launched, more->workers_launched);
}

/* A plan that was cached before enable_indexscan was turned off must answer exactly too. */
void
table_search_tune(TableSearch *search, const Tuning *arguments)
{
	static const Tuning exact = {.names_target = true, .recall = 1};

	if (search->facts->mode == SCAN_THRESHOLD ||
		(search->facts->mode != SCAN_BATCH && !enable_indexscan))
		arguments = &exact;
	search->strategy = tuning_resolve(arguments, search->summary.recall, &search->options);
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
	SearchOptions options = strategy_options(search, batch);

	if (options.k != SEARCH_ALL_ROWS)
		options.k = expected_rows(search, options.k);
	return search_bytes_per_query(search->index, maxsim_method_for(search->space), &options, query);
}

Size
table_search_answer_bytes(TableSearch *search, int64 k)
{
	return expected_rows(search, k) * (sizeof(Neighbor) + PAYLOAD_OVERHEAD + search->row_width);
}

double
table_search_cost(TableSearch *search, const Vectors *query, int64 k, int count)
{
	SearchOptions options = strategy_options(search, &(MicroBatch){.k = k});
	Workload work = strategy_workload(search, &options, count);

	work.dims = scanned_floats(search->space->metric, query->dims) * query->count;
	if (search->index == NULL || options.recall >= 1 || search->strategy == STRATEGY_EXACT)
		return cost_of_table_scan(&work);
	if (search->index_quals != NULL)
		return Min(cost_of_search(&work), cost_of_plain_search(&work));
	return cost_of_search(&work);
}

static TableSearch *
own_search(TableSearch *search)
{
	CustomScanState *node = (CustomScanState *) search->rows->node;
	const FilterFacts *own = &search->facts->own;
	MemoryContext caller;
	ScanPlan *plan;

	if (search->own != NULL)
		return search->own;
	caller = MemoryContextSwitchTo(node->ss.ps.state->es_query_cxt);
	plan = memcpy(palloc(sizeof(ScanPlan)), search->plan, sizeof(ScanPlan));
	plan->shared_quals = list_concat_copy(plan->shared_quals, plan->query_quals);
	plan->query_quals = NIL;
	plan->facts.shared = plan->facts.own;
	search->own = begin_search(node, plan, lsecond(((CustomScan *) node->ss.ps.plan)->custom_plans),
							   search->columns);
	search->own->options = search->options;
	search->own->strategy = search->strategy;
	search->own_params = grouping_params(node->ss.ps.state, search->own->rows->shared_params);
	initStringInfo(&search->own_image);

	search->own->rows->wider = search->rows;
	search->own->rows->most_wider_matches =
		FEW_TESTS + own->reads_whole_table * own->collect_cost / cost_of_test_in_order(own);
	rows_switch_step(search->own->rows, qual_caches_step(search->rows->caches));
	MemoryContextSwitchTo(caller);
	return search->own;
}

void
table_search_switch_step(TableSearch *search, int step)
{
	rows_switch_step(search->rows, step);
	if (search->own != NULL)
		rows_switch_step(search->own->rows, step);
}

/* Returns false while a value is unknown, as that of a subquery is until it has run. */
static bool
take_own_image(TableSearch *search)
{
	if (search->own_params == NULL || !grouping_is_certain(search->own_params))
		return false;
	resetStringInfo(&search->own_image);
	grouping_image(search->own_params, &search->own_image);
	return true;
}

/* A query's own matches are kept, for its deeper searches and its rows without a distance. */
TableRows *
table_search_query_rows(TableSearch *search)
{
	TableRows *rows;

	if (search->plan->query_quals == NIL)
		return search->rows;
	rows = own_search(search)->rows;
	search->own_has_image = take_own_image(search);
	if (search->own_has_image)
		rows_switch_group(rows, search->own_image.data, search->own_image.len);
	else
		rows_forget(rows);
	return rows;
}

/* The own search may have run the subqueries that its group's image was waiting for. */
static void
keep_own_matches(TableSearch *search)
{
	if (search->own_has_image || !take_own_image(search))
		return;
	search->own_has_image = true;
	rows_name_group(search->own->rows, search->own_image.data, search->own_image.len);
}

/* What a rows plan through an index costs is not known, so it is taken to be cheap. */
double
table_search_tests_allowed(TableSearch *search)
{
	bool has_own = search->plan->query_quals != NIL;
	const FilterFacts *facts = has_own ? &search->facts->own : &search->facts->shared;
	const QualCache *cache = search->rows->cache;

	if (search->facts->volatile_filter)
		return INFINITY;
	if (!has_own && cache->collected)
		return (double) cache->match_count + FEW_TESTS;
	return FEW_TESTS +
		   facts->reads_whole_table * INDEX_SHARE * facts->collect_cost / facts->test_cost;
}

/* A strategy or a number of probes that the caller has named is kept, whatever it costs. */
static bool
keeps_to_index(TableSearch *search, const SearchOptions *options)
{
	if (search->index != NULL && options->recall < 1 && search->strategy != STRATEGY_EXACT &&
		(search->strategy != STRATEGY_AUTO || options->probes > 0 || options->max_probes > 0))
		return true;
	return index_quals_suffice(search->index_quals) &&
		   index_quals_select(search->index_quals)->fixes_keys && search->plan->query_quals == NIL;
}

/* One query under all its conditions. */
static Workload
lone_workload(const TableSearch *search, const Vectors *query, const SearchOptions *options)
{
	Workload work = strategy_workload(search, options, 1);

	work.dims = scanned_floats(search->space->metric, query->dims) * query->count;
	if (search->plan->query_quals != NIL)
	{
		work.matches = Min(work.matches, work.table_rows * search->facts->own.selectivity);
		work.collect_cost = Min(work.collect_cost, search->facts->own.collect_cost);
	}
	return work;
}

bool
table_search_has_overspent(TableSearch *search, const Vectors *query, double spent)
{
	SearchOptions options = strategy_options(search, &(MicroBatch){.k = 1});
	Workload work = lone_workload(search, query, &options);
	const ScanFacts *facts = search->facts;
	const FilterFacts *filter = search->plan->query_quals != NIL ? &facts->own : &facts->shared;

	work.table_rows = work.matches;
	return spent > RACE_START && !keeps_to_index(search, &options) &&
		   spent > INDEX_SHARE * (filter->collect_cost + cost_without_index(&work));
}

bool
table_search_depth_pays(TableSearch *search, const Vectors *query, int64 k, int count, double spent)
{
	SearchOptions options = strategy_options(search, &(MicroBatch){.k = k});
	Workload work = lone_workload(search, query, &options);
	double exact = cost_of_table_scan(&work);

	if (keeps_to_index(search, &options))
		return true;
	if (search->rows->shared_quals != NULL)
		exact += work.collect_cost;
	return !table_search_has_overspent(search, query, spent) &&
		   table_search_cost(search, query, k, count) / count + cost_of_answers(&work) <=
			   INDEX_SHARE * exact;
}

/* A micro-batch whose queries have conditions of their own, while it is searched. */
typedef struct Pairs
{
	TableSearch *search;
	const MicroBatch *batch;
	SearchOptions options;
	int *next_in_group;
	bool *is_first; /* of its group */
	Vectors *open;	/* the queries; those that have their answer are made NULL */
	int open_count;
	Answer *answers;
	int64 rows_held;

	/* One group. */
	int started; /* the first query of the one that the own search is set to; or -1 */
	int *members;
	Vectors *queries;
} Pairs;

/* Gather the group's open queries, of those that are flagged if any are; returns their number. */
static int
gather_group(Pairs *pairs, int first, const bool *flagged)
{
	int count = 0;

	for (int query = first; query < pairs->batch->count; query = pairs->next_in_group[query])
		if (pairs->open[query].count > 0 && (flagged == NULL || flagged[query]))
		{
			pairs->queries[count] = pairs->open[query];
			pairs->members[count++] = query;
		}
	return count;
}

static TableSearch *
start_group(Pairs *pairs, int first)
{
	CHECK_FOR_INTERRUPTS();
	micro_batch_select(pairs->batch, pairs->members[0]);
	if (pairs->started != first)
		table_search_query_rows(pairs->search);
	pairs->started = first;
	return pairs->search->own;
}

/* Answer the gathered queries by their own search.  Returns false past max_rows. */
static bool
finish_group(Pairs *pairs, int count)
{
	const MicroBatch *whole = pairs->batch;
	TableSearch *own = pairs->search->own;
	MicroBatch batch = *whole;
	Answer *answers;

	batch.queries = pairs->queries;
	batch.count = count;
	batch.first_query_index = 0;
	batch.select_query = NULL;
	batch.payload_share =
		(whole->payload_share > 0 ? whole->payload_share : 1) * count / whole->count;
	own->counters = (TableCounters){.own_queries = count};
	answers = strategy_search(own, &batch, NULL);
	table_counters_add(&pairs->search->counters, &own->counters);
	keep_own_matches(pairs->search);
	for (int i = 0; answers != NULL && i < count; i++)
	{
		pairs->answers[pairs->members[i]] = answers[i];
		pairs->open[pairs->members[i]].count = 0;
		pairs->open_count--;
		pairs->rows_held += answers[i].count;
	}
	return answers != NULL && (whole->max_rows == 0 || pairs->rows_held <= whole->max_rows);
}

/*
 * Give each group's rows plan its trial, and set what each query that is left may
 * spend on testing pairs: its part of what its own search is known to cost at
 * least, and never less than a search with no conditions.  Returns false past max_rows.
 */
static bool
try_groups(Pairs *pairs, double *allowances)
{
	const FilterFacts *own = &pairs->search->facts->own;
	Workload work = strategy_workload(pairs->search, &pairs->options, pairs->batch->count);
	Workload group = work;
	double least = Min(cost_of_plain_search(&work), cost_of_table_scan(&work)) / work.queries;
	double other_way = own->collect_cost;
	double stake = least * work.queries;

	group.queries = 0;
	for (int first = 0; first < pairs->batch->count; first++)
	{
		int count = pairs->is_first[first] ? gather_group(pairs, first, NULL) : 0;

		if (count > 0 && !own->reads_whole_table)
		{
			if (group.queries != count)
			{
				group.queries = count;
				group.matches = cost_break_even_matches(&work, count);
				other_way =
					own->startup_cost + group.matches * own->test_cost + cost_of_table_scan(&group);
			}
			if (strategy_wants_trial(own_search(pairs->search), stake, work.queries) &&
				strategy_try_rows_plan(start_group(pairs, first), group.matches) &&
				!finish_group(pairs, count))
				return false;
			stake = 0;
		}
		else if (count > 0 && least > RACE_START + INDEX_SHARE * other_way / count &&
				 cost_of_plain_search(&work) <= cost_of_table_scan(&work) && work.queries == count)
		{
			/* The index is so poor that a search with no conditions is beyond the allowance. */
			rows_collect(start_group(pairs, first)->rows);
			if (!finish_group(pairs, count))
				return false;
		}

		/* Until a trial has failed, a plan through an index may cost next to nothing. */
		if (count > 0 && pairs->open[pairs->members[0]].count > 0 &&
			(own->reads_whole_table ||
			 qual_caches_trials(pairs->search->own->rows->caches)->interval > 0))
			pairs->search->rows->cache->own_cost += Max(other_way, own->collect_cost);
		for (int i = 0; i < count; i++)
			allowances[pairs->members[i]] = Max(INDEX_SHARE * other_way / count, least);
	}
	return true;
}

/* Answer the flagged queries by their own searches.  Returns false past max_rows. */
static bool
finish_groups(Pairs *pairs, const bool *flagged, FilterStrategy strategy)
{
	for (int first = 0; first < pairs->batch->count; first++)
	{
		int count = pairs->is_first[first] ? gather_group(pairs, first, flagged) : 0;
		TableSearch *own;
		bool fits;

		if (count == 0)
			continue;
		own = start_group(pairs, first);
		rows_collect(own->rows);
		own->strategy = strategy;
		fits = finish_group(pairs, count);
		own->strategy = pairs->search->strategy;
		if (!fits)
			return false;
	}
	return true;
}

static Answer *
search_pairs(TableSearch *search, const MicroBatch *batch)
{
	Pairs pairs = {search, batch, strategy_options(search, batch), .started = -1};
	Allowances allowances = {palloc0(batch->count * sizeof(double)),
							 palloc0(batch->count * sizeof(bool)),
							 palloc0(batch->count * sizeof(bool))};
	MicroBatch together = *batch;
	Answer *answers;

	pairs.next_in_group = query_groups_link(search->query_params, batch->count, batch->select_query,
											batch->select_arg);
	pairs.is_first = memset(palloc(batch->count + 1), true, batch->count + 1);
	pairs.open = palloc(batch->count * sizeof(Vectors));
	pairs.answers = palloc0(batch->count * sizeof(Answer));
	pairs.members = palloc(batch->count * sizeof(int));
	pairs.queries = palloc(batch->count * sizeof(Vectors));
	for (int query = 0; query < batch->count; query++)
	{
		pairs.is_first[pairs.next_in_group[query]] = false;
		pairs.open[query] = batch->queries[query];
		pairs.open_count += batch->queries[query].count > 0;
	}

	if (!try_groups(&pairs, allowances.costs))
		return NULL;
	if (pairs.open_count == 0)
		return pairs.answers;
	together.queries = pairs.open;
	answers = strategy_search(search, &together, &allowances);
	if (answers == NULL)
		return NULL;
	for (int query = 0; query < batch->count; query++)
		if (pairs.open[query].count > 0 && !allowances.given_up[query])
		{
			pairs.answers[query] = answers[query];
			pairs.rows_held += answers[query].count;
		}

	if (!finish_groups(&pairs, allowances.left_exact_scan, STRATEGY_EXACT) ||
		!finish_groups(&pairs, allowances.given_up, STRATEGY_AUTO))
		return NULL;
	return pairs.answers;
}

/* A strategy that the caller has named is kept, whatever it costs. */
Answer *
table_search(TableSearch *search, const MicroBatch *batch)
{
	SearchRequest request = {.queries = batch->queries,
							 .query_count = batch->count,
							 .first_query_index = batch->first_query_index};
	Answer *answers;

	/* The function's errors must not depend on the strategy, so on whether the index is read. */
	if (batch->first_query_index > 0 && search->summary.dims > 0)
		request_check_dims(&request, search->summary.dims, search->index);
	if (search->plan->query_quals != NIL && search->strategy == STRATEGY_AUTO)
		answers = search_pairs(search, batch);
	else
		answers = strategy_search(search, batch, NULL);
	if (answers != NULL)
		table_counters_add(&search->counters, &(TableCounters){batch->count, 1});
	return answers;
}
