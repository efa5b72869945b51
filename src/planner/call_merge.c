/*
 * call_merge.c
 *	  Merges the tables' answers, and searches the rows that have no table.
 *
 * Unsearched rows cannot be fetched again, so their fields wait in a tuplestore,
 * which spills to disk, until the exact search has named the winners.
 */
#include "postgres.h"

#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/tuplestore.h"

#include "planner/call_merge.h"
#include "planner/settings.h"

/* The exact search takes row ids, so a row's number is dressed as one. */
#define ROWS_PER_BLOCK 256

#define UNSEARCHED_ORDER (PG_INT64_MAX / 2)

typedef struct Winner
{
	int64 number;
	int query;
	double distance;
} Winner;

Merge *
merge_begin(const SearchRequest *request, int fields, int64 max_rows)
{
	Merge *merge = palloc0(sizeof(Merge));

	merge->k = request->options.k;
	merge->fields = fields;
	merge->room = max_rows > 0 ? max_rows : PG_INT64_MAX;
	merge->query_count = request->query_count;
	merge->lists = palloc0(request->query_count * sizeof(Shortlist));
	merge->context = CurrentMemoryContext;
	merge->request = *request;
	return merge;
}

static int
compare_candidates(const void *left, const void *right)
{
	const Candidate *a = left;
	const Candidate *b = right;

	if (a->distance != b->distance)
		return a->distance < b->distance ? -1 : 1;
	return (a->order > b->order) - (a->order < b->order);
}

static void
trim(Shortlist *list, int64 k)
{
	if (list->count > 1)
		qsort(list->candidates, list->count, sizeof(Candidate), compare_candidates);
	while (list->count > k)
		pfree(list->candidates[--list->count].row);
	list->has_cutoff = list->count == k;
}

static void
keep_row(Merge *merge, int query, double distance, int64 order, TupleTableSlot *row)
{
	Shortlist *list = &merge->lists[query];
	Candidate candidate = {distance, order};
	MemoryContext caller;

	if (list->count / 2 >= merge->k)
		trim(list, merge->k);
	if (list->has_cutoff && compare_candidates(&candidate, &list->candidates[merge->k - 1]) > 0)
		return;

	caller = MemoryContextSwitchTo(merge->context);
	if (list->count == list->capacity)
	{
		list->capacity = Max(2 * list->capacity, 2 * Min(merge->k, 16));
		list->candidates =
			list->candidates == NULL
				? palloc(list->capacity * sizeof(Candidate))
				: repalloc_huge(list->candidates, list->capacity * sizeof(Candidate));
	}
	candidate.row = saved_row_make(row, merge->fields);
	list->candidates[list->count++] = candidate;
	MemoryContextSwitchTo(caller);
}

static bool
take_room(void *merge, int query, ItemPointer row)
{
	return --((Merge *) merge)->room >= 0;
}

void
merge_add(Merge *merge, int query, double distance, int64 order, TupleTableSlot *row)
{
	if (take_room(merge, query, NULL))
		keep_row(merge, query, distance, order, row);
}

static void
begin_unsearched(Merge *merge, TupleDesc row_type)
{
	TupleDesc fields = CreateTemplateTupleDesc(merge->fields);

	for (int i = 1; i <= merge->fields; i++)
		TupleDescCopyEntry(fields, (AttrNumber) i, row_type, (AttrNumber) i);
	merge->stored = MakeSingleTupleTableSlot(fields, &TTSOpsMinimalTuple);
	merge->unsearched =
		tuplestore_begin_heap(false, false, Max(settings_batch_memory() / 4096, 64));
	merge->exact = exact_begin(&merge->request, take_room, merge);
	merge->vector_context =
		AllocSetContextCreate(merge->context, "batchivf vector", ALLOCSET_DEFAULT_SIZES);
}

void
merge_add_unsearched(Merge *merge, TupleTableSlot *row)
{
	MemoryContext caller;
	ItemPointerData id;
	Vectors value;

	slot_getallattrs(row);
	if (row->tts_isnull[merge->fields] || merge->room < 0)
		return;
	caller = MemoryContextSwitchTo(merge->context);
	if (merge->exact == NULL)
		begin_unsearched(merge, row->tts_tupleDescriptor);
	tuplestore_putvalues(merge->unsearched, merge->stored->tts_tupleDescriptor, row->tts_values,
						 row->tts_isnull);
	ItemPointerSet(&id, merge->unsearched_count / ROWS_PER_BLOCK,
				   merge->unsearched_count % ROWS_PER_BLOCK + 1);
	merge->unsearched_count++;

	MemoryContextSwitchTo(merge->vector_context);
	space_read_row(merge->request.space, row->tts_values[merge->fields], &value);
	MemoryContextSwitchTo(merge->context);
	exact_add(merge->exact, &id, &value);
	MemoryContextReset(merge->vector_context);
	MemoryContextSwitchTo(caller);
}

static int
compare_winners(const void *left, const void *right)
{
	const Winner *a = left;
	const Winner *b = right;

	return (a->number > b->number) - (a->number < b->number);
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
		{
			Neighbor *found = &answers[query].neighbors[i];
			int64 number = (int64) ItemPointerGetBlockNumber(&found->row) * ROWS_PER_BLOCK +
						   ItemPointerGetOffsetNumber(&found->row) - 1;

			winners[(*count)++] = (Winner){number, query, found->distance};
		}
	qsort(winners, *count, sizeof(Winner), compare_winners);
	return winners;
}

static void
finish_unsearched(Merge *merge)
{
	int64 count;
	Winner *winners = list_winners(exact_finish(merge->exact), merge->query_count, &count);
	int64 rows_read = 0;

	for (int64 i = 0; i < count && merge->room >= 0; i++)
	{
		CHECK_FOR_INTERRUPTS();
		for (; rows_read <= winners[i].number; rows_read++)
			tuplestore_gettupleslot(merge->unsearched, true, false, merge->stored);
		keep_row(merge, winners[i].query, winners[i].distance, UNSEARCHED_ORDER + winners[i].number,
				 merge->stored);
	}
	ExecDropSingleTupleTableSlot(merge->stored);
	tuplestore_end(merge->unsearched);
}

bool
merge_finish(Merge *merge)
{
	MemoryContext caller = MemoryContextSwitchTo(merge->context);

	if (merge->exact != NULL)
		finish_unsearched(merge);
	for (int query = 0; query < merge->query_count; query++)
		trim(&merge->lists[query], merge->k);
	MemoryContextSwitchTo(caller);
	return merge->room >= 0;
}
