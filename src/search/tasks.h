/*
 * tasks.h
 *	  A list of small jobs for a batch's queries, done in the order of what
 *	  they touch, so that each list or page is visited once.
 */
#ifndef BATCHIVF_TASKS_H
#define BATCHIVF_TASKS_H

#include "model/alloc.h"
#include "storage/row_number.h"

typedef struct Task
{
	uint64 key;
	int32 query;
	union
	{
		int32 item;
		float score;
	};
} Task;

/* Starts out zeroed. */
typedef struct TaskList
{
	Task *tasks;
	int count;
	int capacity;
	int announced; /* to the filter, by row_filter_prefetch */
} TaskList;

extern void tasks_grow(TaskList *list);

static inline Task *
tasks_add(TaskList *list, uint64 key, int query, int item)
{
	if (unlikely(list->count == list->capacity))
		tasks_grow(list);
	list->tasks[list->count] = (Task){key, query, {item}};
	return &list->tasks[list->count++];
}

/* By key; tasks with equal keys keep their order. */
extern void tasks_sort(TaskList *list);

#endif
