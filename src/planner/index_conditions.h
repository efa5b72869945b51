/*
 * index_conditions.h
 *	  Finds the conditions that an index can apply itself: those that fix its
 *	  keys, and those on its included columns.
 */
#ifndef BATCHIVF_INDEX_CONDITIONS_H
#define BATCHIVF_INDEX_CONDITIONS_H

#include "nodes/pathnodes.h"

#include "table/index_quals.h"

typedef struct IndexCondition
{
	RestrictInfo *source;
	Expr *qual; /* in one of the forms of table/index_quals.h */
	int column; /* the index's, from 0; or ANY_INCLUDED */
} IndexCondition;

/*
 * The IndexConditions among a relation's, for one of its batchivf indexes.  "outer" has the
 * parameters that come from an outer row.  With a NULL root the result is only for counting.
 */
extern List *index_conditions_match(PlannerInfo *root, RelOptInfo *rel, Oid index,
									const Bitmapset *outer);

extern bool index_conditions_have(const List *conditions, const RestrictInfo *source);

/* Store the plan's conditions, once its shared_quals are known. */
extern void index_conditions_finish(ScanPlan *plan);

#endif
