/*
 * call_merge.h
 *	  Keeps each query's nearest rows, as they arrive from any number of tables.
 */
#ifndef BATCHIVF_CALL_MERGE_H
#define BATCHIVF_CALL_MERGE_H

#include "planner/saved_row.h"
#include "search/search.h"

typedef struct Candidate
{
	double distance;
	int64 order; /* breaks ties: lower for an earlier table, then for an earlier row */
	SavedRow *row;
} Candidate;

typedef struct Shortlist
{
	Candidate *candidates;
	int64 count;
	int64 capacity;
	bool has_cutoff; /* candidates[k - 1] is then no better than the k-th best */
} Shortlist;

typedef struct Merge
{
	int64 k;
	int fields;
	int64 room; /* for more rows; negative once they have overflowed */
	int query_count;
	Shortlist *lists;
	MemoryContext context;

	/* The exact search of rows that no table has searched. */
	SearchRequest request;
	ExactSearch *exact;
	struct Tuplestorestate *unsearched;
	TupleTableSlot *stored;
	int64 unsearched_count;
	MemoryContext vector_context;
} Merge;

/* Lives in the current memory context.  Rows are slots with "fields" columns, then the vector. */
extern Merge *merge_begin(const SearchRequest *request, int fields, int64 max_rows);

/* A neighbour that a table's search has found. */
extern void merge_add(Merge *merge, int query, double distance, int64 order, TupleTableSlot *row);

/* A row to compare with every query.  In ties these come last, in the order of arrival. */
extern void merge_add_unsearched(Merge *merge, TupleTableSlot *row);

/* Leaves each list sorted and at most k long.  False if they went past a max_rows other than 0. */
extern bool merge_finish(Merge *merge);

#endif
