/*
 * candidates.h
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
#ifndef BATCHIVF_CANDIDATES_H
#define BATCHIVF_CANDIDATES_H

#include "search/tasks.h"
#include "storage/reader.h"

typedef struct Candidate
{
	VectorRef vector;
	uint64 row; /* a row_number */
} Candidate;

typedef struct SortKey
{
	float score;
	uint64 row;
} SortKey;

/* Starts out zeroed. */
typedef struct Candidates
{
	float *scores;
	float *upper_bounds;
	Candidate *rows;
	int count;
	int full;	 /* the count at which it must make room */
	float limit; /* the highest score that it takes */
	bool has_start;
	bool has_end;
	int keep;	/* it drops none of the best so many for lack of room */
	int wanted; /* 0 to ignore the ceilings */
	int capacity;
	SortKey window_start;
	SortKey window_end;
	int32 *order; /* positions of the candidates in order, after candidates_sort */
} Candidates;

/* Empty the pool, for new lists or for the window after its horizon. */
extern void candidates_start(Candidates *candidates, int keep, int wanted, float limit);
extern void candidates_continue(Candidates *candidates, int keep, float limit);

/* Up to BLOCK_ROWS may be added between calls of candidates_make_room. */
static inline void
candidates_add(Candidates *candidates, float score, float upper_bound, VectorRef vector, uint64 row)
{
	Assert(candidates->count < candidates->capacity && !isnan(score));
	if (unlikely(candidates->has_start) &&
		(score < candidates->window_start.score ||
		 (score == candidates->window_start.score && row <= candidates->window_start.row)))
		return;
	candidates->scores[candidates->count] = score;
	candidates->upper_bounds[candidates->count] = upper_bound;
	candidates->rows[candidates->count++] = (Candidate){vector, row};
}

extern void candidates_grow_or_shrink(Candidates *candidates);

/* May lower the limit. */
static inline void
candidates_make_room(Candidates *candidates)
{
	if (candidates->count >= candidates->full)
		candidates_grow_or_shrink(candidates);
}

extern void candidates_sort(Candidates *candidates);

#endif
