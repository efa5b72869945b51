/*
 * call_merge.c
 *	  Merges the tables' answers, and searches the rows that have no table.
 *
 * Unsearched rows cannot be fetched again, so their fields wait in a tuplestore,
 * which spills to disk, until the exact search has named the winners.
 */
#include "postgres.h"

#include <math.h>

#include "access/htup_details.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/tuplestore.h"

#include "compat.h"
#include "function/call_merge.h"
#include "table/budget.h"

/* A Neighbor has a row id, so a row's number in the order of arrival is dressed as one. */
#define ROWS_PER_BLOCK 256

#define UNSEARCHED_TABLE PG_UINT16_MAX

typedef struct Winner
{
	Neighbor neighbor;
	int query;
} Winner;

static ItemPointerData
id_of_number(int64 number)
{
	ItemPointerData id;

	ItemPointerSet(&id, number / ROWS_PER_BLOCK, number % ROWS_PER_BLOCK + 1);
	return id;
}

Merge *
merge_begin(const SearchRequest *request, TupleDesc field_types, int64 max_rows)
{
	Merge *merge = palloc0(sizeof(Merge));

	merge->field_types = field_types;
	merge->room = max_rows > 0 ? max_rows : PG_INT64_MAX;
	merge->nearest = palloc(request->query_count * sizeof(Nearest));
	for (int query = 0; query < request->query_count; query++)
		merge->nearest[query] = (Nearest){.limit = INFINITY, .owns_payloads = true};
	merge->context = CurrentMemoryContext;
	merge->request = *request;
	return merge;
}

void
merge_by_groups(Merge *merge, const GroupKeys *keys, List *fields)
{
	merge->groups = palloc(merge->request.query_count * sizeof(NearestGroups));
	for (int query = 0; query < merge->request.query_count; query++)
		merge->groups[query] = (NearestGroups){
			.keys = keys, .k = merge->request.options.k, .limit = INFINITY, .owns_payloads = true};
	merge->group_fields = fields;
	merge->group_values = palloc(keys->count * sizeof(Datum));
	merge->group_nulls = palloc(keys->count * sizeof(bool));
}

static void
add_to_group(Merge *merge, int query, Neighbor neighbor, const TupleTableSlot *row)
{
	ListCell *cell;

	foreach (cell, merge->group_fields)
	{
		merge->group_values[foreach_current_index(cell)] = row->tts_values[lfirst_int(cell)];
		merge->group_nulls[foreach_current_index(cell)] = row->tts_isnull[lfirst_int(cell)];
	}
	nearest_groups_add(&merge->groups[query], neighbor, merge->group_values, merge->group_nulls);
}

static void
keep_row(Merge *merge, int query, Neighbor neighbor, TupleTableSlot *row)
{
	MemoryContext caller;

	if (neighbor.distance >
		(merge->groups != NULL ? merge->groups[query].limit : merge->nearest[query].limit))
		return;
	slot_getallattrs(row);
	caller = MemoryContextSwitchTo(merge->context);
	neighbor.payload = FORM_MINIMAL_TUPLE(merge->field_types, row->tts_values, row->tts_isnull);
	if (merge->groups != NULL)
		add_to_group(merge, query, neighbor, row);
	else
		nearest_add(&merge->nearest[query], merge->request.options.k, neighbor);
	MemoryContextSwitchTo(caller);
}

static bool
take_room(void *merge, int query, ItemPointer row)
{
	return --((Merge *) merge)->room >= 0;
}

void
merge_add(Merge *merge, int query, double distance, Index table, TupleTableSlot *row)
{
	Neighbor neighbor = {distance, id_of_number(merge->arrivals++),
						 Min(table, UNSEARCHED_TABLE - 1)};

	if (take_room(merge, query, NULL))
		keep_row(merge, query, neighbor, row);
}

/* The shared exact scan keeps k rows, which may be fewer groups, so each pair is compared here. */
static void
compare_for_groups(Merge *merge, TupleTableSlot *row, Datum vector)
{
	const SearchRequest *request = &merge->request;
	Neighbor neighbor = {.row = id_of_number(merge->unsearched_count++), .table = UNSEARCHED_TABLE};
	Vectors value;

	space_read_packed(request->space, vector, &value);
	if (!space_has_distance(request->space, &value))
		return;
	request_check_dims(request, value.dims, NULL);
	for (int query = 0; query < request->query_count; query++)
	{
		CHECK_FOR_INTERRUPTS();
		if (!space_has_distance(request->space, &request->queries[query]))
			continue;
		neighbor.distance = space_distance(request->space, &value, &request->queries[query]);
		request->stats->rows_scored++;
		if (distance_in_range(&request->options, neighbor.distance) &&
			take_room(merge, query, NULL))
			keep_row(merge, query, neighbor, row);
	}
}

void
merge_add_unsearched(Merge *merge, TupleTableSlot *row)
{
	int vector = merge->field_types->natts;
	MemoryContext caller;
	ItemPointerData id;
	Vectors value;

	slot_getallattrs(row);
	if (row->tts_isnull[vector] || merge->room < 0)
		return;
	if (merge->vector_context == NULL)
		merge->vector_context =
			AllocSetContextCreate(merge->context, "batchivf vector", ALLOCSET_DEFAULT_SIZES);
	if (merge->groups != NULL)
	{
		caller = MemoryContextSwitchTo(merge->vector_context);
		compare_for_groups(merge, row, row->tts_values[vector]);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(merge->vector_context);
		return;
	}

	caller = MemoryContextSwitchTo(merge->context);
	if (merge->exact == NULL)
	{
		merge->unsearched = tuplestore_begin_heap(false, false, budget_sort_kb(2));
		merge->exact = exact_begin(&merge->request, take_room, merge);
	}
	tuplestore_putvalues(merge->unsearched, merge->field_types, row->tts_values, row->tts_isnull);
	id = id_of_number(merge->unsearched_count++);

	MemoryContextSwitchTo(merge->vector_context);
	space_read_packed(merge->request.space, row->tts_values[vector], &value);
	MemoryContextSwitchTo(merge->context);
	exact_add(merge->exact, &id, &value);
	MemoryContextReset(merge->vector_context);
	MemoryContextSwitchTo(caller);
}

static int
compare_winners(const void *a, const void *b)
{
	return ItemPointerCompare(&((Winner *) a)->neighbor.row, &((Winner *) b)->neighbor.row);
}

/* The neighbours of all the queries, in the order of the tuplestore. */
static Winner *
list_winners(const Answer *answers, int query_count, int64 *count)
{
	Winner *winners;

	*count = 0;
	for (int query = 0; query < query_count; query++)
		*count += answers[query].count;
	winners = palloc_extended(*count * sizeof(Winner), MCXT_ALLOC_HUGE);

	*count = 0;
	for (int query = 0; query < query_count; query++)
		for (int64 i = 0; i < answers[query].count; i++)
			winners[(*count)++] = (Winner){answers[query].neighbors[i], query};
	qsort(winners, *count, sizeof(Winner), compare_winners);
	return winners;
}

static void
finish_unsearched(Merge *merge)
{
	TupleTableSlot *stored = MakeSingleTupleTableSlot(merge->field_types, &TTSOpsMinimalTuple);
	int64 count;
	Winner *winners = list_winners(exact_finish(merge->exact), merge->request.query_count, &count);
	int64 next = 0;

	for (int64 number = 0; next < count && merge->room >= 0; number++)
	{
		ItemPointerData id = id_of_number(number);

		CHECK_FOR_INTERRUPTS();
		tuplestore_gettupleslot(merge->unsearched, true, false, stored);
		for (; next < count && ItemPointerEquals(&winners[next].neighbor.row, &id); next++)
		{
			winners[next].neighbor.table = UNSEARCHED_TABLE;
			keep_row(merge, winners[next].query, winners[next].neighbor, stored);
		}
	}
	ExecDropSingleTupleTableSlot(stored);
	tuplestore_end(merge->unsearched);
}

bool
merge_finish(Merge *merge)
{
	MemoryContext caller = MemoryContextSwitchTo(merge->context);

	if (merge->exact != NULL)
		finish_unsearched(merge);
	for (int query = 0; query < merge->request.query_count; query++)
		if (merge->groups != NULL)
			merge->nearest[query].answer = nearest_groups_finish(&merge->groups[query]);
		else
			nearest_trim(&merge->nearest[query], merge->request.options.k);
	MemoryContextSwitchTo(caller);
	return merge->room >= 0;
}
