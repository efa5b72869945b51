/*
 * budget.h
 *	  How batchivf.batch_memory is shared out.  Everything that a search keeps in
 *	  proportion to its batch or its table takes one of these parts.
 *
 * The parts add up to more than the whole, since no search fills them all: a
 * sort replaces the queries' working memory, and a shard's rows a local search.
 * The shares are judgements, checked by the benchmark's self-join.
 */
#ifndef BATCHIVF_BUDGET_H
#define BATCHIVF_BUDGET_H

#include "settings.h"

typedef enum BudgetPart
{
	BUDGET_QUERIES,		   /* a micro-batch's working memory and answers */
	BUDGET_CANDIDATES,	   /* what queries that must search further take beyond that */
	BUDGET_PAYLOADS,	   /* copies of the answers' rows */
	BUDGET_ROW_SET,		   /* each set of row ids */
	BUDGET_SORT,		   /* rows that are sorted or spooled, before they go to disk */
	BUDGET_READ_AHEAD,	   /* a kNN join's outer rows */
	BUDGET_SHARED_QUERIES, /* the queries that workers are given, in shared memory */
	BUDGET_SHARD_REQUEST,  /* the queries that shards are sent, which are copied for each */
	BUDGET_SHARD_ROWS	   /* the rows that are fetched from all shards at once */
} BudgetPart;

static inline Size
budget_bytes(BudgetPart part)
{
	static const int eighths[] = {
		[BUDGET_QUERIES] = 4,		 [BUDGET_CANDIDATES] = 4,	 [BUDGET_PAYLOADS] = 2,
		[BUDGET_ROW_SET] = 1,		 [BUDGET_SORT] = 4,			 [BUDGET_READ_AHEAD] = 2,
		[BUDGET_SHARED_QUERIES] = 4, [BUDGET_SHARD_REQUEST] = 1, [BUDGET_SHARD_ROWS] = 2,
	};

	return (Size) settings_batch_memory_kb * 128 * eighths[part];
}

/* For a tuplesort or tuplestore, of which there are this many; they need 64 kB. */
static inline int
budget_sort_kb(int count)
{
	return (int) Max(budget_bytes(BUDGET_SORT) / 1024 / count, 64);
}

#endif
