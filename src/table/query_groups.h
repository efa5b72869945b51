/*
 * query_groups.h
 *	  Finds the queries of a batch that have equal values for some parameters.
 */
#ifndef BATCHIVF_QUERY_GROUPS_H
#define BATCHIVF_QUERY_GROUPS_H

#include "lib/stringinfo.h"
#include "nodes/execnodes.h"

/* Sets the executor's parameters to those of one query. */
typedef void (*QuerySelector)(void *arg, int query);

typedef struct GroupingParams GroupingParams;

/* The parameters' values, as they are when these are called, decide.  NULL for an empty set. */
extern GroupingParams *grouping_params(EState *estate, const Bitmapset *params);

/* Append bytes that are equal for two queries only if their values are. */
extern void grouping_image(const GroupingParams *params, StringInfo image);

/* Do their values say all?  Not if one only signals a change, or its InitPlan has yet to run. */
extern bool grouping_is_certain(const GroupingParams *params);

/*
 * For each of "count" queries, the next one with equal values, or "count" if
 * there is none.  With NULL for either "params" or "select" they form one group.
 * The last query is left selected.
 */
extern int *query_groups_link(const GroupingParams *params, int count, QuerySelector select,
							  void *arg);

#endif
