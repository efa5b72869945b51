/*
 * call_merge.h
 *	  Keeps each query's nearest rows, as they arrive from any number of tables.
 */
#ifndef BATCHIVF_CALL_MERGE_H
#define BATCHIVF_CALL_MERGE_H

#include "executor/tuptable.h"

#include "search/answer.h"
#include "table/nearest_groups.h"

typedef struct Merge
{
	int64 room;		  /* for more rows; negative once they have overflowed */
	Nearest *nearest; /* for each query; the payloads are MinimalTuples of the fields */
	TupleDesc field_types;
	int64 arrivals;
	MemoryContext context;

	/* If k counts groups: these, one for each query, take the rows until the merge is finished. */
	NearestGroups *groups;
	List *group_fields;
	Datum *group_values;
	bool *group_nulls;

	/* The exact search of rows that no table has searched. */
	SearchRequest request;
	ExactSearch *exact;
	struct Tuplestorestate *unsearched;
	int64 unsearched_count;
	MemoryContext vector_context;
} Merge;

/* Lives in the current memory context.  Rows are slots that have the fields, then the vector. */
extern Merge *merge_begin(const SearchRequest *request, TupleDesc field_types, int64 max_rows);

/* Keep only the nearest row of each group.  "fields" has the keys' places in a row, from 0. */
extern void merge_by_groups(Merge *merge, const GroupKeys *keys, List *fields);

/* A neighbour that a table's search has found.  Ties break by table, then by order of arrival. */
extern void merge_add(Merge *merge, int query, double distance, Index table, TupleTableSlot *row);

/* A row to compare with every query.  In ties these come last, in the order of arrival. */
extern void merge_add_unsearched(Merge *merge, TupleTableSlot *row);

/*
 * Leaves each answer sorted and at most k long.  False if they went past a
 * max_rows other than 0.
 */
extern bool merge_finish(Merge *merge);

#endif
