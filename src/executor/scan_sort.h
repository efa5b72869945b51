/*
 * scan_sort.h
 *	  The rows of one plain-SQL query that no search finds, or finds cheaply
 *	  enough, sorted as the statement asks.
 */
#ifndef BATCHIVF_SCAN_SORT_H
#define BATCHIVF_SCAN_SORT_H

#include "executor/scan_ranking.h"
#include "table/table_search.h"

typedef struct SortRequest
{
	int kinds;				/* of rows */
	bool from_index;		/* they are among the index's rows without a distance */
	const RowSet *excluded; /* or NULL */
	int64 wanted;			/* how many will be read; or SEARCH_ALL_ROWS */
	bool with_ties;			/* and so will those that tie with the last */
	bool all_tie;
	bool rereadable;
} SortRequest;

typedef struct RowSort RowSort;

/* Cheap: a sort is rarely needed, so it is set up on first use. */
extern RowSort *row_sort_begin(TableSearch *search, Ranking *ranking);

/* Sort the rows, or go back to the first if the last fill was of the same kinds and rereadable. */
extern void row_sort_fill(RowSort *sort, const SortRequest *request);
extern void row_sort_clear(RowSort *sort);

extern bool row_sort_is_empty(const RowSort *sort);
extern bool row_sort_next(RowSort *sort, Neighbor *next, bool *distance_is_null);

#endif
