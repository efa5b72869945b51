/*
 * pool.h
 *	  The best-scoring candidates that a scan has met for one query.
 *
 * Candidates are ordered by score, then row id.  A pool holds a window of that
 * order: all that lie after its floor and up to its horizon.  When it is full
 * it brings the horizon in.  Nothing is lost, since the same lists can be
 * scanned again for the next window.
 *
 * Each candidate also has a ceiling, which its key will probably be under.  A
 * pool that is told how many rows are wanted brings its horizon in to that
 * many ceilings, and so stays as small as each query allows.
 */
#ifndef BATCHIVF_POOL_H
#define BATCHIVF_POOL_H

#include "search/tasks.h"
#include "storage/reader.h"

typedef struct Candidate
{
	VectorRef vector;
	uint64 row; /* a row_number */
} Candidate;

typedef struct Mark
{
	float score;
	uint64 row;
} Mark;

/* Starts out zeroed. */
typedef struct Pool
{
	float *scores;
	float *ceilings;
	Candidate *candidates;
	int count;
	int full;	 /* the count at which it must make room */
	float limit; /* the highest score that it takes */
	bool has_floor;
	bool has_horizon;
	int keep;	/* it drops none of the best so many for lack of room */
	int wanted; /* 0 to ignore the ceilings */
	int capacity;
	Mark floor;
	Mark horizon;
	int32 *order; /* positions of the candidates in order, after pool_sort */
} Pool;

/* Empty the pool, for new lists or for the window after its horizon. */
extern void pool_start(Pool *pool, int keep, int wanted, float limit);
extern void pool_continue(Pool *pool, int keep, float limit);

/* Up to BLOCK_ROWS may be added between calls of pool_make_room. */
static inline void
pool_add(Pool *pool, float score, float ceiling, VectorRef vector, uint64 row)
{
	if (unlikely(pool->has_floor) &&
		(score < pool->floor.score || (score == pool->floor.score && row <= pool->floor.row)))
		return;
	pool->scores[pool->count] = score;
	pool->ceilings[pool->count] = ceiling;
	pool->candidates[pool->count++] = (Candidate){vector, row};
}

extern void pool_grow_or_shrink(Pool *pool);

/* May lower the limit. */
static inline void
pool_make_room(Pool *pool)
{
	if (pool->count >= pool->full)
		pool_grow_or_shrink(pool);
}

extern void pool_sort(Pool *pool);

#endif
