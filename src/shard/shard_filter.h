/*
 * shard_filter.h
 *	  Turns the conditions on a foreign table, row security included, into a
 *	  filter and params for its shard.
 */
#ifndef BATCHIVF_SHARD_FILTER_H
#define BATCHIVF_SHARD_FILTER_H

#include "nodes/pathnodes.h"

typedef struct ShardFilter
{
	char *text;	  /* NULL if there are no conditions */
	List *params; /* an executor Param for each of the text's $1, $2, ... */

	/* Each of those Params, and the expression that gives its value on this server. */
	List *targets;
	List *sources;
} ShardFilter;

/* For a table of postgres_fdw.  Returns false if one of the RestrictInfos must be tested here. */
extern bool shard_filter_make(PlannerInfo *root, RelOptInfo *rel, List *conditions,
							  ShardFilter *filter);

/* Do the conditions, with this statement's stable values, rule out the whole partition? */
extern bool shard_filter_excludes(PlannerInfo *root, RelOptInfo *rel, Oid table);

#endif
