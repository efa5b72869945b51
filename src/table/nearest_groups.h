/*
 * nearest_groups.h
 *	  Keeps one query's k nearest groups, each as its nearest row, from rows that
 *	  arrive in any order.
 */
#ifndef BATCHIVF_NEAREST_GROUPS_H
#define BATCHIVF_NEAREST_GROUPS_H

#include "nodes/pg_list.h"
#include "utils/sortsupport.h"

#include "search/search.h"

/* About what a group takes while it is kept, with room for its rivals. */
#define GROUP_BYTES 256

/* The values that tell groups apart.  NULLs are equal. */
typedef struct GroupKeys
{
	int count;
	SortSupport order;
	int16 *lengths;
	bool *by_value;
} GroupKeys;

/* From the keys' expressions, and a btree ordering operator for each. */
extern GroupKeys *group_keys_create(const List *expressions, const List *operators);

/* Set the first five fields, and zero the rest. */
typedef struct NearestGroups
{
	const GroupKeys *keys;
	int64 k;
	double limit;		/* no row further than this can enter */
	bool with_ties;		/* keep every row at its group's distance, and every group at the last's */
	bool owns_payloads; /* it frees those of the rows that it drops */

	struct GroupedRow **rows;
	int64 count;
	int64 capacity;
	int64 sorted; /* so many at the start are in the order of their keys, and none is beaten */
} NearestGroups;

/* Copies the keys into the current memory context, which must be the same in each call. */
extern void nearest_groups_add(NearestGroups *nearest, Neighbor neighbor, const Datum *keys,
							   const bool *isnull);

/* The rows, nearest first, in the current memory context.  Nothing can be added afterwards. */
extern Answer nearest_groups_finish(NearestGroups *nearest);

#endif
