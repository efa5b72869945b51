/*
 * pool.c
 *	  The best-scoring candidates that a scan has met for one query.
 *
 * A heap would cost a mispredicted branch at each level.  Instead candidates
 * are appended, and whenever there are twice too many, half are dropped.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "kernels/kernels.h"
#include "kernels/select.h"
#include "search/pool.h"

#define FIRST_CAPACITY 256
#define LEAST_ROOM 32

/* Up to this many, counting the lower scores of each is the quickest sort. */
#define SORT_BY_COUNTING 384

static inline int
compare_marks(Mark a, Mark b)
{
	if (a.score != b.score)
		return a.score < b.score ? -1 : 1;
	return (a.row > b.row) - (a.row < b.row);
}

static inline Mark
mark_at(const Pool *pool, int position)
{
	return (Mark){pool->scores[position], pool->candidates[position].row};
}

#define ST_SORT sort_positions
#define ST_ELEMENT_TYPE int32
#define ST_COMPARE(a, b, pool) compare_marks(mark_at(pool, *(a)), mark_at(pool, *(b)))
#define ST_COMPARE_ARG_TYPE Pool
#define ST_CHECK_FOR_INTERRUPTS
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

/* Make sure of room for "full" candidates and a block more. */
static void
set_full(Pool *pool, int full)
{
	Pool old = *pool;
	Size capacity = (Size) full + BLOCK_ROWS;

	pool->full = full;
	if (capacity <= (Size) pool->capacity)
		return;
	capacity = Max(capacity, (Size) pool->capacity * 3 / 2);
	pool->capacity = (int) capacity;
	pool->candidates = MemoryContextAllocHuge(CurrentMemoryContext,
											  capacity * (sizeof(Candidate) + 2 * sizeof(float)) +
												  (capacity + SELECT_SLACK) * sizeof(int32));
	pool->scores = (float *) (pool->candidates + capacity);
	pool->ceilings = pool->scores + capacity;
	pool->order = (int32 *) (pool->ceilings + capacity);
	if (old.candidates != NULL)
	{
		memcpy(pool->candidates, old.candidates, sizeof(Candidate) * pool->count);
		memcpy(pool->scores, old.scores, sizeof(float) * pool->count);
		memcpy(pool->ceilings, old.ceilings, sizeof(float) * pool->count);
		pfree(old.candidates);
	}
}

void
pool_start(Pool *pool, int keep, int wanted, float limit)
{
	pool->count = 0;
	pool->keep = keep;
	pool->wanted = wanted;
	pool->limit = limit;
	pool->has_floor = pool->has_horizon = false;
	set_full(pool,
			 Min(wanted > 0 ? 2 * wanted + LEAST_ROOM : 2 * keep, Min(2 * keep, FIRST_CAPACITY)));
}

void
pool_continue(Pool *pool, int keep, float limit)
{
	pool_start(pool, keep, 0, limit);
	pool->floor = pool->horizon;
	pool->has_floor = true;
}

static void
sort_by_comparing(Pool *pool)
{
	for (int i = 0; i < pool->count; i++)
		pool->order[i] = i;
	sort_positions(pool->order, pool->count, pool);
}

/* Drop all but the candidates whose positions are the first "kept" of the order. */
static void
cut_to(Pool *pool, Mark horizon, int kept)
{
	for (int i = 0; i < kept; i++)
	{
		int from = pool->order[i];

		pool->scores[i] = pool->scores[from];
		pool->ceilings[i] = pool->ceilings[from];
		pool->candidates[i] = pool->candidates[from];
	}
	pool->count = kept;
	if (!pool->has_horizon || compare_marks(horizon, pool->horizon) < 0)
		pool->horizon = horizon;
	pool->has_horizon = true;
	pool->limit = pool->horizon.score;
}

static void
cut_to_score(Pool *pool, float score)
{
	if (score < pool->limit)
		cut_to(pool, (Mark){score, PG_UINT64_MAX},
			   kernels()->positions_at_most(pool->scores, pool->count, score, pool->order));
}

static void
cut_by_ceilings(Pool *pool)
{
	if (pool->wanted > 0 && pool->count > pool->wanted)
		cut_to_score(pool, select_limit(pool->ceilings, pool->count, pool->wanted, 0));
}

static void
cut_by_count(Pool *pool)
{
	Mark horizon;
	int kept = 0;

	cut_to_score(pool, select_limit(pool->scores, pool->count, pool->keep, pool->keep / 4));
	if (pool->count <= pool->keep + pool->keep / 2)
		return;

	/* With this many ties, only the row ids can tell which to keep. */
	sort_by_comparing(pool);
	horizon = mark_at(pool, pool->order[pool->keep - 1]);
	for (int i = 0; i < pool->count; i++)
		if (compare_marks(mark_at(pool, i), horizon) <= 0)
			pool->order[kept++] = i;
	cut_to(pool, horizon, kept);
}

void
pool_grow_or_shrink(Pool *pool)
{
	cut_by_ceilings(pool);
	if (pool->count > pool->keep + pool->keep / 2)
		cut_by_count(pool);
	set_full(pool, (int) Min((int64) 2 * pool->keep,
							 Max(pool->full, pool->count + Max(pool->count / 2, LEAST_ROOM))));
}

/* Equal scores have one rank, and fill the places from there in the order of their rows. */
static void
sort_by_counting(Pool *pool)
{
	int32 ranks[SORT_BY_COUNTING];
	int16 taken[SORT_BY_COUNTING];

	kernels()->count_below_each(pool->scores, pool->count, ranks);
	memset(taken, 0, sizeof(int16) * pool->count);
	for (int i = 0; i < pool->count; i++)
	{
		int at = ranks[i] + taken[ranks[i]]++;

		for (; at > ranks[i] && pool->candidates[pool->order[at - 1]].row > pool->candidates[i].row;
			 at--)
			pool->order[at] = pool->order[at - 1];
		pool->order[at] = i;
	}
}

void
pool_sort(Pool *pool)
{
	cut_by_ceilings(pool);
	if (pool->count <= SORT_BY_COUNTING)
		sort_by_counting(pool);
	else
		sort_by_comparing(pool);

	/* The limit lets in ties with the horizon that lie beyond it. */
	while (pool->has_horizon && pool->count > 0 &&
		   compare_marks(mark_at(pool, pool->order[pool->count - 1]), pool->horizon) > 0)
		pool->count--;
}
