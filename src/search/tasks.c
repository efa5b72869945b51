/*
 * tasks.c
 *	  Growing and sorting a list of tasks.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "port/pg_bitutils.h"

#include "search/tasks.h"

#define FEW_TASKS 48

/* The second half of the allocation is room for sorting. */
void
tasks_grow(TaskList *list)
{
	Task *old = list->tasks;

	if (list->capacity > PG_INT32_MAX / 2)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("a search has more than %d candidates at once", list->capacity)));
	list->capacity = Max(64, list->capacity * 2);
	list->tasks = palloc_huge(sizeof(Task) * list->capacity * 2);
	if (old != NULL)
	{
		memcpy(list->tasks, old, sizeof(Task) * list->count);
		pfree(old);
	}
}

static void
insertion_sort(Task *tasks, int count)
{
	for (int i = 1; i < count; i++)
	{
		Task task = tasks[i];
		int at = i;

		for (; at > 0 && tasks[at - 1].key > task.key; at--)
			tasks[at] = tasks[at - 1];
		tasks[at] = task;
	}
}

/* A radix sort that skips the bits in which all keys agree. */
void
tasks_sort(TaskList *list)
{
	int width = list->count < 2048 ? 7 : 11;
	uint64 digit = (UINT64CONST(1) << width) - 1;
	Task *from = list->tasks;
	uint64 varying = 0;
	Task *to;

	if (list->count <= FEW_TASKS)
	{
		insertion_sort(list->tasks, list->count);
		return;
	}
	to = from + list->capacity;
	for (int i = 1; i < list->count; i++)
		varying |= from[i].key ^ from[0].key;
	while (varying != 0)
	{
		int shift = pg_rightmost_one_pos64(varying);
		int32 starts[(1 << 11) + 1];
		Task *sorted = to;

		CHECK_FOR_INTERRUPTS();
		memset(starts, 0, sizeof(int32) * (digit + 2));
		for (int i = 0; i < list->count; i++)
			starts[((from[i].key >> shift) & digit) + 1]++;
		for (uint64 d = 0; d < digit; d++)
			starts[d + 1] += starts[d];
		for (int i = 0; i < list->count; i++)
			to[starts[(from[i].key >> shift) & digit]++] = from[i];
		varying &= ~(digit << shift);
		to = from;
		from = sorted;
	}
	if (from != list->tasks)
		memcpy(list->tasks, from, sizeof(Task) * list->count);
}
