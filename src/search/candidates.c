/*
 * candidates.c
 *	  The best-scoring candidates that a scan has met for one query.
 *
 * A heap would cost a mispredicted branch at each level.  Instead candidates
 * are appended, and whenever there are twice too many, half are dropped.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "kernels/kernels.h"
#include "kernels/select.h"
#include "search/candidates.h"

#define FIRST_CAPACITY 256
#define LEAST_ROOM 32

/* Up to this many rows (a judgement), sort by counting the lower scores of each. */
#define SORT_BY_COUNTING 128

static inline int
compare_sort_keys(SortKey a, SortKey b)
{
	if (a.score != b.score)
		return a.score < b.score ? -1 : 1;
	return (a.row > b.row) - (a.row < b.row);
}

static inline SortKey
sort_key_at(const Candidates *candidates, int position)
{
	return (SortKey){candidates->scores[position], candidates->rows[position].row};
}

#define ST_SORT sort_positions
#define ST_ELEMENT_TYPE int32
#define ST_COMPARE(a, b, candidates)                                                               \
	compare_sort_keys(sort_key_at(candidates, *(a)), sort_key_at(candidates, *(b)))
#define ST_COMPARE_ARG_TYPE Candidates
#define ST_CHECK_FOR_INTERRUPTS
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

/* Make sure of room for "full" candidates and a block more. */
static void
set_full(Candidates *candidates, int full)
{
	Candidates old = *candidates;
	Size capacity = (Size) full + BLOCK_ROWS;

	candidates->full = full;
	if (capacity <= (Size) candidates->capacity)
		return;
	capacity = Max(capacity, (Size) candidates->capacity * 3 / 2);
	candidates->capacity = (int) capacity;
	candidates->rows = palloc_huge(capacity * (sizeof(Candidate) + 2 * sizeof(float)) +
								   (capacity + SELECT_SLACK) * sizeof(int32));
	candidates->scores = (float *) (candidates->rows + capacity);
	candidates->upper_bounds = candidates->scores + capacity;
	candidates->order = (int32 *) (candidates->upper_bounds + capacity);
	if (old.rows != NULL)
	{
		memcpy(candidates->rows, old.rows, sizeof(Candidate) * candidates->count);
		memcpy(candidates->scores, old.scores, sizeof(float) * candidates->count);
		memcpy(candidates->upper_bounds, old.upper_bounds, sizeof(float) * candidates->count);
		pfree(old.rows);
	}
}

void
candidates_start(Candidates *candidates, int keep, int wanted, float limit)
{
	candidates->count = 0;
	candidates->keep = keep;
	candidates->wanted = wanted;
	candidates->limit = limit;
	candidates->has_start = candidates->has_end = false;
	set_full(candidates,
			 Min(wanted > 0 ? 2 * wanted + LEAST_ROOM : 2 * keep, Min(2 * keep, FIRST_CAPACITY)));
}

void
candidates_expect(Candidates *candidates, int count)
{
	set_full(candidates, Max(candidates->full, count));
}

void
candidates_continue(Candidates *candidates, int keep, float limit)
{
	candidates_start(candidates, keep, 0, limit);
	candidates->window_start = candidates->window_end;
	candidates->has_start = true;
}

void
candidates_reopen(Candidates *candidates, int most)
{
	set_full(candidates, most);
	candidates->count = candidates->wanted = 0;
}

/* Compare only the rows that select_sort leaves tied; or all, if it gives up. */
static void
sort_by_comparing(Candidates *candidates)
{
	int32 *order = candidates->order;
	int count = candidates->count;
	bool by_score;

	for (int i = 0; i < count; i++)
		order[i] = i;
	by_score = select_sort(order, count, candidates->scores);
	for (int first = 0, end = 1; first < count; first = end++)
	{
		while (end < count &&
			   (!by_score || candidates->scores[order[end]] == candidates->scores[order[first]]))
			end++;
		if (end - first > 1)
			sort_positions(order + first, end - first, candidates);
	}
}

/* Drop all but the candidates whose positions are the first "kept" of the order. */
static void
cut_to(Candidates *candidates, SortKey window_end, int kept)
{
	for (int i = 0; i < kept; i++)
	{
		int from = candidates->order[i];

		candidates->scores[i] = candidates->scores[from];
		candidates->upper_bounds[i] = candidates->upper_bounds[from];
		candidates->rows[i] = candidates->rows[from];
	}
	candidates->count = kept;
	if (!candidates->has_end || compare_sort_keys(window_end, candidates->window_end) < 0)
		candidates->window_end = window_end;
	candidates->has_end = true;
	candidates->limit = candidates->window_end.score;
}

static void
cut_to_score(Candidates *candidates, float score)
{
	if (score < candidates->limit)
		cut_to(candidates, (SortKey){score, PG_UINT64_MAX},
			   kernels()->positions_at_most(candidates->scores, candidates->count, score,
											candidates->order));
}

void
candidates_cut(Candidates *candidates)
{
	if (candidates->wanted > 0 && candidates->count > candidates->wanted)
		cut_to_score(candidates, select_limit(candidates->upper_bounds, candidates->count,
											  candidates->wanted, 0));
}

bool
candidates_preview(Candidates *candidates, const float *scores, const float *upper_bounds,
				   int count)
{
	if (candidates->has_start)
		return false;
	if (candidates->wanted > 0 && count >= candidates->wanted + LEAST_ROOM)
		cut_to_score(candidates, select_limit(upper_bounds, count, candidates->wanted, 2));
	else if (candidates->wanted == 0 && count / 2 >= candidates->keep)
		cut_to_score(candidates,
					 select_limit(scores, count, candidates->keep, candidates->keep / 4));
	else
		return false;
	return true;
}

static void
cut_by_count(Candidates *candidates)
{
	SortKey window_end;
	int kept = 0;

	cut_to_score(candidates, select_limit(candidates->scores, candidates->count, candidates->keep,
										  candidates->keep / 4));
	if (candidates->count <= candidates->keep + candidates->keep / 2)
		return;

	/* With this many ties, only the row ids can tell which to keep. */
	sort_by_comparing(candidates);
	window_end = sort_key_at(candidates, candidates->order[candidates->keep - 1]);
	for (int i = 0; i < candidates->count; i++)
		if (compare_sort_keys(sort_key_at(candidates, i), window_end) <= 0)
			candidates->order[kept++] = i;
	cut_to(candidates, window_end, kept);
}

void
candidates_grow_or_shrink(Candidates *candidates)
{
	candidates_cut(candidates);
	if (candidates->count > candidates->keep + candidates->keep / 2)
		cut_by_count(candidates);
	set_full(candidates,
			 (int) Min((int64) 2 * candidates->keep,
					   Max(candidates->full,
						   candidates->count + Max(candidates->count / 2, LEAST_ROOM))));
}

/* Rows with equal scores have one rank, and take the places from there in order of row id. */
static void
sort_by_counting(Candidates *candidates)
{
	int32 ranks[SORT_BY_COUNTING];
	int16 taken[SORT_BY_COUNTING];

	kernels()->count_below_each(candidates->scores, candidates->count, ranks);
	memset(taken, 0, sizeof(int16) * candidates->count);
	for (int i = 0; i < candidates->count; i++)
	{
		int at = ranks[i] + taken[ranks[i]]++;

		for (; at > ranks[i] &&
			   candidates->rows[candidates->order[at - 1]].row > candidates->rows[i].row;
			 at--)
			candidates->order[at] = candidates->order[at - 1];
		candidates->order[at] = i;
	}
}

void
candidates_sort(Candidates *candidates)
{
	candidates_cut(candidates);
	if (candidates->count <= SORT_BY_COUNTING)
		sort_by_counting(candidates);
	else
		sort_by_comparing(candidates);

	/* Drop rows that tie with the window's end on score, but lie beyond it by row id. */
	while (candidates->has_end && candidates->count > 0 &&
		   compare_sort_keys(sort_key_at(candidates, candidates->order[candidates->count - 1]),
							 candidates->window_end) > 0)
		candidates->count--;
}
