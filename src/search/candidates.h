/*
 * candidates.h
 *	  The best-scoring rows that a scan has met for one query.
 *
 * Rows are ordered by score, then row id, and only a window of that order is
 * kept: all rows after window_start and up to window_end.  When memory runs out
 * the end moves in.  Nothing is lost, since the same lists can be scanned again
 * for the next window.
 *
 * Each row also has an upper bound, which its key is probably under.  If k rows
 * are wanted, the window ends at the k-th lowest upper bound.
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
	int full;	 /* the count at which room must be made */
	float limit; /* the highest score that is taken */
	bool has_start;
	bool has_end;
	int keep;	/* the best so many are never dropped for lack of room */
	int wanted; /* k, or 0 to ignore the upper bounds */
	int capacity;
	SortKey window_start;
	SortKey window_end;
	int32 *order; /* positions of the candidates in order, after candidates_sort */
} Candidates;

/* Drop all rows, and start the first window or the one after the last. */
extern void candidates_start(Candidates *candidates, int keep, int wanted, float limit);
extern void candidates_continue(Candidates *candidates, int keep, float limit);

/* Make room at once for this many rows, which is at most twice those to keep. */
extern void candidates_expect(Candidates *candidates, int count);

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

/* Grow, or drop the worst rows and lower the limit. */
static inline void
candidates_make_room(Candidates *candidates)
{
	if (candidates->count >= candidates->full)
		candidates_grow_or_shrink(candidates);
}

/* These rows are about to be added.  If they are many, lower the limit now, and return true. */
extern bool candidates_preview(Candidates *candidates, const float *scores,
							   const float *upper_bounds, int count);

/* Drop the rows beyond the k-th upper bound now.  The others keep the order of their coming. */
extern void candidates_cut(Candidates *candidates);

/* Count no rows, but keep the window and the arrays' contents, with room to write so many. */
extern void candidates_reopen(Candidates *candidates, int most);

extern void candidates_sort(Candidates *candidates);

#endif
