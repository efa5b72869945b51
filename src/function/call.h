/*
 * call.h
 *	  The arguments of one call of batchivf_search, checked.
 */
#ifndef BATCHIVF_CALL_H
#define BATCHIVF_CALL_H

#include "nodes/primnodes.h"
#include "utils/array.h"

#include "table/tuning.h"

/* The function's arguments, in order. */
typedef enum CallArgument
{
	ARG_REL,
	ARG_COL,
	ARG_QUERIES,
	ARG_K,
	ARG_FILTER,
	ARG_PARAMS,
	ARG_METRIC,
	ARG_RECALL,
	ARG_PROBES,
	ARG_MIN_PROBES,
	ARG_MAX_PROBES,
	ARG_REFINE,
	ARG_MIN_DISTANCE,
	ARG_MAX_DISTANCE,
	ARG_EXACT,
	ARG_SKIP_UNINDEXED,
	ARG_FILTER_STRATEGY,
	ARG_OPTIONS,
	ARG_COUNT
} CallArgument;

/* The function's result columns, from 0. */
typedef enum CallColumn
{
	COLUMN_QUERY_INDEX,
	COLUMN_RANK,
	COLUMN_DISTANCE,
	COLUMN_ITEM,
	COLUMN_COUNT
} CallColumn;

/* Everything but the queries. */
typedef struct Call
{
	Oid relation;
	Oid item_relation; /* whose row type "item" has; see call_relation.c for when they differ */
	char *column;
	char *filter;	   /* or NULL */
	ArrayType *params; /* or NULL */
	Bitmapset *each;   /* the numbers of the params that are arrays, of a value for each query */
	List *distinct_on; /* names of columns, as Strings; or NIL */
	Metric metric;	   /* or 0 */
	int64 k;		   /* or SEARCH_ALL_ROWS */
	double min_distance;
	double max_distance;
	bool skip_unindexed;
	Tuning tuning;

	/* To search what one index holds, in place of a column: SQL text made from the catalog. */
	Oid index;			   /* a leaf index that must be the one used, or InvalidOid */
	char *index_key;	   /* an expression */
	char *index_predicate; /* or NULL */
} Call;

/* Read the ARG_COUNT values of a call in this statement's text.  Copies what it keeps. */
extern Call *call_from_arguments(const FuncExpr *function, const char *statement,
								 const NullableDatum *args);

/* The same without the relation and the column, which the caller sets. */
extern Call *call_from_options(const NullableDatum *args);

#endif
