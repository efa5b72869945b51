/*
 * demand_steps.h
 *	  Carries a Demand down through the steps of one query level.  Each takes what is
 *	  wanted of the step's output, and leaves what is wanted of its input; or returns false.
 */
#ifndef BATCHIVF_DEMAND_STEPS_H
#define BATCHIVF_DEMAND_STEPS_H

#include "nodes/pathnodes.h"

/* Why a level needs all its rows. */
typedef enum Obstacle
{
	OBSTACLE_NONE,
	OBSTACLE_NO_LIMIT,
	OBSTACLE_ROWS_DROPPED, /* between the level and the LIMIT above it */
	OBSTACLE_SET_FUNCTION,
	OBSTACLE_WINDOW,
	OBSTACLE_DISTINCT,
	OBSTACLE_AGGREGATE
} Obstacle;

typedef struct SortKey
{
	Expr *expression; /* or NULL, for none */
	Oid sort_operator;
	bool nulls_first;
} SortKey;

extern bool sort_key_descends(SortKey key);

/* The first so many rows by a key; or the first row of each of the first so many groups. */
typedef struct Demand
{
	Obstacle obstacle;
	Expr *count; /* a bigint; NULL at run time for all */
	Expr *page;	 /* if the count includes an OFFSET: the LIMIT alone */
	Index level; /* the query level that has the LIMIT */
	SortKey key; /* with none, any rows will do */
	bool ties;	 /* also those whose key equals the last one's, or their group's first */

	List *groups; /* expressions, or NIL */
	List *group_operators;
	bool leaders_may_lose; /* a row whose key is NULL or NaN, and sorts first, may not be its
							  group's */

	/* The level could take rows in the key's order, and stop when it has enough. */
	bool streams;
} Demand;

extern void demand_through_sort(PlannerInfo *root, Demand *demand);
extern bool demand_through_distinct(PlannerInfo *root, Demand *demand);
extern bool demand_through_windows(PlannerInfo *root, Demand *demand);
extern bool demand_through_aggregates(PlannerInfo *root, Demand *demand);

/*
 * For a condition "rank <= count" on the level's output.  The first makes a Demand on the
 * windows' input from it alone.  The second serves one on the rows of rank 1 in their partition.
 */
extern bool demand_from_rank(PlannerInfo *root, WindowFunc *rank, Expr *count, Demand *demand);
extern bool demand_through_first_rank(PlannerInfo *root, WindowFunc *rank, Demand *demand);

/* Is this row_number(), rank() or dense_rank()? */
extern bool demand_is_rank(const Expr *expression);

#endif
