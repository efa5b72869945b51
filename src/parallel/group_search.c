/*
 * group_search.c
 *	  Searches for more and more rows, until one search's answer holds k groups.
 *
 * The queries that need a depth go to it together.  Once a depth would cost more
 * than its share of a scan of the table, those that are left get that scan, which
 * keeps only each one's best groups.
 */
#include "postgres.h"

#include <math.h>

#include "access/htup_details.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "parallel/group_search.h"
#include "parallel/parallel_search.h"
#include "search/answer.h"

/* The first search is for this many rows a group, and each later one for this many times more. */
#define DEPTH_GROWTH 4

typedef struct Grouping
{
	GroupKeys *keys;
	List *expressions; /* ExprStates */
	Datum *values;
	bool *isnull;
	DistanceTest admits;
	void *admits_arg;
} Grouping;

typedef struct GroupSearch
{
	TableSearch *search;
	const MicroBatch *batch;
	Answer *answers;
	MemoryContext caller;  /* has the answers */
	MemoryContext scratch; /* of one part */

	/* The queries that have no answer yet, and the part of them that is being searched. */
	int *pending;
	int pending_count;
	double spent; /* on each of them so far */
	int first;
	int count;
	Vectors *queries;

	/* In the scan of the table. */
	TableRows *rows;
	NearestGroups *nearest;
	MemoryContext row_context;
} GroupSearch;

void
group_search_begin(TableSearch *search, List *keys, DistanceTest admits, void *arg)
{
	Grouping *grouping = palloc0(sizeof(Grouping));
	ListCell *cell;

	grouping->keys = group_keys_create(keys, search->plan->group_operators);
	foreach (cell, keys)
		grouping->expressions =
			lappend(grouping->expressions, rows_compile(search->rows, lfirst(cell)));
	grouping->values = palloc(list_length(keys) * sizeof(Datum));
	grouping->isnull = palloc(list_length(keys) * sizeof(bool));
	grouping->admits = admits;
	grouping->admits_arg = arg;
	search->grouping = grouping;
}

static NearestGroups
no_groups(const GroupSearch *state, int64 k)
{
	return (NearestGroups){.keys = state->search->grouping->keys,
						   .k = k,
						   .limit = state->batch->max_distance,
						   .with_ties = state->search->facts->mode == SCAN_WITH_TIES};
}

static void
offer_row(const Grouping *grouping, TableRows *rows, NearestGroups *nearest, Neighbor neighbor)
{
	ListCell *cell;

	if (neighbor.distance > nearest->limit ||
		(grouping->admits != NULL && !grouping->admits(grouping->admits_arg, neighbor.distance)) ||
		!rows_fetch(rows, &neighbor.row))
		return;
	rows->context->domainValue_datum = Float8GetDatum(neighbor.distance);
	rows->context->domainValue_isNull = false;
	foreach (cell, grouping->expressions)
		grouping->values[foreach_current_index(cell)] = ExecEvalExprSwitchContext(
			lfirst(cell), rows->context, &grouping->isnull[foreach_current_index(cell)]);
	nearest_groups_add(nearest, neighbor, grouping->values, grouping->isnull);
}

/* Copy a query's answer out of the scratch memory. */
static void
keep_answer(GroupSearch *state, int query, Answer answer)
{
	Size bytes = answer.count * sizeof(Neighbor);

	MemoryContextSwitchTo(state->caller);
	answer.neighbors = memcpy(palloc_extended(bytes, MCXT_ALLOC_HUGE), answer.neighbors, bytes);
	for (Neighbor *row = answer.neighbors; row < answer.neighbors + answer.count; row++)
		if (row->payload != NULL)
		{
			Size length = ((MinimalTuple) row->payload)->t_len;

			row->payload = memcpy(palloc(length), row->payload, length);
		}
	state->answers[query] = answer;
	MemoryContextSwitchTo(state->scratch);
}

/*
 * The groups among a search's rows.  It stops early once they are certain: when
 * the limit has fallen, and no row that is left can tie with it.
 */
static bool
take_groups(GroupSearch *state, int query, const Answer *rows, int64 depth)
{
	NearestGroups nearest = no_groups(state, state->batch->k);
	Answer groups;

	for (int64 i = 0; i < rows->count && rows->neighbors[i].distance <= nearest.limit; i++)
	{
		CHECK_FOR_INTERRUPTS();
		offer_row(state->search->grouping, state->search->rows, &nearest, rows->neighbors[i]);
	}
	groups = nearest_groups_finish(&nearest);
	groups.has_every_row = rows->has_every_row;
	if (rows->count == depth &&
		(groups.count - groups.tied < nearest.k ||
		 (nearest.with_ties && rows->neighbors[depth - 1].distance == nearest.limit)))
		return false;
	keep_answer(state, query, groups);
	return true;
}

static void
start_part(GroupSearch *state, int count)
{
	MemoryContextReset(state->scratch);
	state->count = count;
	for (int i = 0; i < count; i++)
		state->queries[i] = state->batch->queries[state->pending[state->first + i]];
}

static void
select_in_part(void *arg, int query)
{
	const GroupSearch *state = arg;

	micro_batch_select(state->batch, state->pending[state->first + query]);
}

/* Search the pending queries for so many rows each.  Returns false past max_rows. */
static bool
search_at_depth(GroupSearch *state, int64 depth)
{
	MicroBatch part = *state->batch;
	int size = state->pending_count;
	int left = 0;
	double cost = 0;

	part.k = depth;
	part.exact_k = 0;
	if (depth != SEARCH_ALL_ROWS)
		size = parallel_batch_size(state->search, &part, size,
								   table_search_answer_bytes(state->search, depth),
								   budget_bytes(BUDGET_QUERIES));
	part.queries = state->queries;
	part.first_query_index = 0;
	part.select_query = part.select_query != NULL ? select_in_part : NULL;
	part.select_arg = state;
	for (state->first = 0; state->first < state->pending_count; state->first += size)
	{
		Answer *found;

		start_part(state, Min(size, state->pending_count - state->first));
		part.count = state->count;
		found = parallel_search(state->search, &part);
		if (found == NULL)
			return false;
		cost = found[0].cost;
		for (int i = 0; i < part.count; i++)
			if (!take_groups(state, state->pending[state->first + i], &found[i], depth))
				state->pending[left++] = state->pending[state->first + i];
	}
	state->pending_count = left;
	state->spent += cost;
	return true;
}

static bool
compare_row(void *arg, ItemPointer row)
{
	GroupSearch *state = arg;
	const Space *space = state->search->space;
	Vectors value;
	bool ranked;

	MemoryContextReset(state->row_context);
	MemoryContextSwitchTo(state->row_context);
	ranked = rows_read_vector(state->rows, row, &value) && space_has_distance(space, &value);
	MemoryContextSwitchTo(state->scratch);
	if (!ranked)
		return true;
	request_check_dims(&(SearchRequest){.queries = state->queries, .query_count = state->count},
					   value.dims, NULL);
	for (int i = 0; i < state->count; i++)
	{
		double distance = space_distance(space, &value, &state->queries[i]);

		CHECK_FOR_INTERRUPTS();
		if (distance >= state->batch->min_distance)
			offer_row(state->search->grouping, state->rows, &state->nearest[i],
					  (Neighbor){distance, *row});
	}
	state->search->counters.stats.rows_reranked += state->count;
	return true;
}

/* Queries that have conditions of their own have rows of their own, so they go one by one. */
static void
scan_table(GroupSearch *state)
{
	TableSearch *search = state->search;
	int size = search->plan->query_quals != NIL ? 1 : state->pending_count;
	int64 k = Max(state->batch->k, state->batch->exact_k);

	state->row_context =
		AllocSetContextCreate(state->caller, "batchivf vector", ALLOCSET_DEFAULT_SIZES);
	for (state->first = 0; state->first < state->pending_count; state->first += size)
	{
		start_part(state, size);
		select_in_part(state, 0);
		state->rows = table_search_query_rows(search);
		state->nearest = palloc(size * sizeof(NearestGroups));
		for (int i = 0; i < size; i++)
			state->nearest[i] = no_groups(state, k);
		rows_visit_all_matches(state->rows, compare_row, state);
		for (int i = 0; i < size; i++)
			keep_answer(state, state->pending[state->first + i],
						nearest_groups_finish(&state->nearest[i]));
	}
	MemoryContextDelete(state->row_context);
	table_counters_add(&search->counters,
					   &(TableCounters){.queries = state->pending_count,
										.batches = 1,
										.strategies_used = 1U << STRATEGY_EXACT});
}

static bool
is_worth_searching(const GroupSearch *state, double depth)
{
	return depth * DEPTH_GROWTH * sizeof(Neighbor) <= (double) budget_bytes(BUDGET_QUERIES) &&
		   table_search_depth_pays(state->search, &state->batch->queries[state->pending[0]],
								   (int64) depth, state->pending_count, state->spent);
}

/* Returns false past max_rows. */
static bool
answer_queries(GroupSearch *state)
{
	double depth = (double) state->batch->k * DEPTH_GROWTH;

	if (state->batch->k == SEARCH_ALL_ROWS)
		return state->pending_count == 0 || search_at_depth(state, SEARCH_ALL_ROWS);
	for (; state->pending_count > 0 && is_worth_searching(state, depth); depth *= DEPTH_GROWTH)
		search_at_depth(state, (int64) depth);
	if (state->pending_count > 0)
		scan_table(state);
	return true;
}

Answer *
group_search(TableSearch *search, const MicroBatch *batch)
{
	GroupSearch state = {.search = search, .batch = batch, .caller = CurrentMemoryContext};
	bool answered;

	if (search->grouping == NULL)
		return parallel_search(search, batch);

	if (search->summary.dims > 0 && batch->first_query_index > 0)
		request_check_dims(&(SearchRequest){.queries = batch->queries,
											.query_count = batch->count,
											.first_query_index = batch->first_query_index},
						   search->summary.dims, search->index);
	state.answers = palloc0(batch->count * sizeof(Answer));
	state.queries = palloc(batch->count * sizeof(Vectors));
	state.pending = palloc(batch->count * sizeof(int));
	for (int query = 0; query < batch->count; query++)
		if (space_has_distance(search->space, &batch->queries[query]))
			state.pending[state.pending_count++] = query;

	state.scratch = AllocSetContextCreate(state.caller, "batchivf groups", ALLOCSET_DEFAULT_SIZES);
	MemoryContextSwitchTo(state.scratch);
	answered = answer_queries(&state);
	MemoryContextSwitchTo(state.caller);
	MemoryContextDelete(state.scratch);
	return answered ? state.answers : NULL;
}
