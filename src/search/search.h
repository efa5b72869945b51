/*
 * search.h
 *	  The engine: a batch of queries and a row filter in, the nearest rows of
 *	  each query out.  A single query is a batch of one.
 *
 * A query's answer depends only on the query, the options, the index and the
 * filter: not on the rest of the batch, and not on whether or when a mask is
 * given.
 */
#ifndef BATCHIVF_SEARCH_H
#define BATCHIVF_SEARCH_H

#include "storage/itemptr.h"
#include "utils/relcache.h"

#include "search/rowset.h"
#include "types/selection.h"
#include "types/space.h"

#define SEARCH_ALL_ROWS PG_INT64_MAX

/* Plain data.  Zero means "not given", except for k and the distances. */
typedef struct SearchOptions
{
	int64 k;	   /* at least 1; SEARCH_ALL_ROWS for everything in range */
	double recall; /* always given; 1 probes every list and reranks every row */
	int probes;
	int min_probes;
	int max_probes;
	int own_rows; /* the query stands for a new one, and must not use so many nearest rows' links */
	double refine;
	double min_distance; /* inclusive; -infinity for none */
	double max_distance; /* inclusive; +infinity for none */
} SearchOptions;

/* The engine only ever adds to these. */
typedef struct SearchStats
{
	int64 lists_probed;
	int64 lists_read;
	int64 rows_scored;
	int64 rows_reranked;
	int64 graph_steps;
} SearchStats;

/* How the engine learns which rows count.  No page is locked during a callback. */
typedef struct RowFilter
{
	void *arg;

	/*
	 * Is the row visible, and does it pass?  Calls come in runs sorted by row
	 * id, and may repeat.  With a NULL payload the row is only being counted:
	 * the answer may come from the visibility map or an exact mask.  Otherwise
	 * it is about to be returned: fetch it, and leave in *payload whatever its
	 * Neighbor should carry, allocated in the current memory context.
	 */
	bool (*accept)(void *arg, int query, ItemPointer row, void **payload);

	/* Whether anything but visibility decides. */
	bool has_conditions;

	/* Whether a row can pass for one query and fail for another. */
	bool per_query;

	/* Optional: rows outside this set are known to fail for every query. */
	const RowSet *mask;

	/*
	 * Optional: rows known to fail for every query.  Unless per_query is set,
	 * the engine adds those that "accept" refuses, so keep it between batches.
	 */
	RowSet *refused;

	/*
	 * The row's indexed value, in the current memory context; false if the row
	 * is not visible.  Used under maxsim, and when the index stores no vectors.
	 */
	bool (*fetch)(void *arg, ItemPointer row, Vectors *value);

	/*
	 * Optional: called before each round after the first.  It may set "mask",
	 * or return false to abandon the search.
	 */
	bool (*next_round)(void *arg, struct RowFilter *filter, int unfinished_queries);

	/*
	 * Optional: "accept" or "fetch" will be called for this row.  Said twice: early, then late.
	 * Returns true while it is reading from disk, and would like to hear of rows further ahead.
	 */
	bool (*prefetch)(void *arg, ItemPointer row, bool late);
} RowFilter;

typedef struct Neighbor
{
	double distance;
	ItemPointerData row;
	uint16 table; /* 0, except where several tables' rows are merged */
	void *payload;
} Neighbor;

/* One query's answer, sorted by distance, then table, then row id. */
typedef struct Answer
{
	Neighbor *neighbors;
	int64 count;
	bool has_every_row; /* that passes the filter, as far as is known; the engine never sets it */
	float cost;			/* nor this: the query's share of the work, as table/cost.h counts it */
	int64 tied;			/* in a search for k groups: the rows that are there only as ties */
} Answer;

typedef struct SearchRequest
{
	const Space *space;
	SearchOptions options;
	const Vectors *queries; /* one that has no distance gets an empty answer */
	int query_count;
	int64 first_query_index;	/* the query_index of queries[0], for errors; 0 to name none */
	const Selection *selection; /* NULL for every entry; only search_index heeds it */
	SearchStats *stats;
	bool keeps_order; /* an exact scan for all rows in range leaves them in the order given */
	const bool
		*given_up; /* optional: a callback may flag a query, whose answer then means nothing */
	Size memory;   /* what widening may use, beyond search_bytes_per_query; 0 for 32MB */
} SearchRequest;

/* A later layer's way to search with the engine's parts (batch.h).  NULL is the engine's own. */
typedef struct SearchMethod SearchMethod;

/*
 * Search an index.  Returns an Answer per query in the current memory context,
 * or NULL if next_round or the method left it to the exact scan.  Row ids are those in the index:
 * the roots of HOT chains.
 */
extern Answer *search_index(Relation index, const SearchMethod *method,
							const SearchRequest *request, RowFilter *filter);

/*
 * About how much memory a query like this one takes while it is searched, its
 * own elements and payloads aside.  With a NULL index: in an exact search.
 */
extern Size search_bytes_per_query(Relation index, const SearchMethod *method,
								   const SearchOptions *options, const Vectors *query);

/*
 * Call "visit" for the index's rows without a distance or, if "all" is set, for every row, each
 * once, until it returns false.  The selection may be NULL.
 */
extern void search_visit_rows(Relation index, const Selection *selection, bool all,
							  bool (*visit)(void *arg, ItemPointer row), void *arg);

/*
 * The exact shared scan, over rows that the caller supplies, which are visible
 * and pass whatever the queries share.  Of the options only k and the
 * distances count.  The request must outlive it.  "accept" is optional, and is
 * asked, with a NULL payload and perhaps long after exact_add, before a row
 * enters a query's answer.  Payloads stay NULL.
 */
typedef struct ExactSearch ExactSearch;
typedef bool (*ExactAccept)(void *arg, int query, ItemPointer row);

extern ExactSearch *exact_begin(const SearchRequest *request, ExactAccept accept, void *arg);

/*
 * Copies the value, whose bits must be packed.  Skips one without a distance; another length than
 * a query's is an error.
 */
extern void exact_add(ExactSearch *exact, ItemPointer row, const Vectors *value);

/* An Answer per query, in the memory context of exact_begin.  Frees the rest. */
extern Answer *exact_finish(ExactSearch *exact);

#endif
