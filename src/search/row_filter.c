/*
 * row_filter.c
 *	  The engine's side of the row filter's callbacks.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "search/batch.h"

bool
row_filter_accept(const Batch *batch, int number, ItemPointer row, void **payload)
{
	RowFilter *filter = batch->filter;
	MemoryContext outer;
	bool passes;

	CHECK_FOR_INTERRUPTS();
	if (filter->refused != NULL && rowset_contains(filter->refused, row))
		return false;
	outer = MemoryContextSwitchTo(batch->caller);
	passes = filter->accept(filter->arg, number, row, payload);
	MemoryContextSwitchTo(outer);
	if (!passes && !filter->per_query && filter->refused != NULL)
		rowset_add(filter->refused, row);
	return passes;
}

bool
row_filter_next_round(const Batch *batch, int unfinished)
{
	RowFilter *filter = batch->filter;
	MemoryContext outer = MemoryContextSwitchTo(batch->caller);
	bool go_on = filter->next_round == NULL || filter->next_round(filter->arg, filter, unfinished);

	MemoryContextSwitchTo(outer);
	return go_on;
}

static bool
announce(const RowFilter *filter, const TaskList *list, int at, bool late)
{
	ItemPointerData row = row_from_number(list->tasks[at].key);

	return filter->prefetch(filter->arg, &row, late);
}

void
row_filter_prefetch(const Batch *batch, TaskList *list, int at)
{
	bool further = false;

	if (batch->filter->prefetch == NULL || at % PREFETCH_BURST != 0)
		return;
	if (at == 0)
		list->announced = 0;
	while (list->announced < list->count && (further || list->announced < at + 2 * PREFETCH_BURST))
		further = announce(batch->filter, list, list->announced++, false);
	for (int i = at; i < Min(at + PREFETCH_BURST, list->count); i++)
		announce(batch->filter, list, i, true);
}

void
row_filter_fetch_each(const Batch *batch, TaskList *list, ValueVisitor visit, void *arg)
{
	MemoryContext outer = CurrentMemoryContext;
	MemoryContext context = AllocSetContextCreate(outer, "batchivf row", ALLOCSET_DEFAULT_SIZES);
	bool visible = false;
	Vectors value = {0};

	tasks_sort(list);
	for (int i = 0; i < list->count; i++)
	{
		CHECK_FOR_INTERRUPTS();
		row_filter_prefetch(batch, list, i);
		if (i == 0 || list->tasks[i].key != list->tasks[i - 1].key)
		{
			ItemPointerData row = row_from_number(list->tasks[i].key);

			MemoryContextReset(context);
			MemoryContextSwitchTo(context);
			visible = batch->filter->fetch(batch->filter->arg, &row, &value) && value.count > 0 &&
					  value.dims == batch->reader->dims;
			MemoryContextSwitchTo(outer);
		}
		if (visible)
			visit(arg, &list->tasks[i], &value);
	}
	MemoryContextDelete(context);
}
