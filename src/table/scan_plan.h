/*
 * scan_plan.h
 *	  What the planner tells the executor about a BatchIvfScan, and how that is
 *	  kept in a CustomScan node.
 */
#ifndef BATCHIVF_SCAN_PLAN_H
#define BATCHIVF_SCAN_PLAN_H

#include "nodes/extensible.h"

#include "kernels/distance.h"

/* Where the queries come from, and how many rows the nodes above may ask for. */
typedef enum ScanMode
{
	SCAN_BATCH,		/* batchivf_search hands over micro-batches */
	SCAN_LIMIT,		/* one query per scan; the first LIMIT + OFFSET rows, sorted */
	SCAN_WITH_TIES, /* the same, and the rows that tie with the last */
	SCAN_THRESHOLD, /* every row in range, in no order; or any one of them if the limit is 1 */
	SCAN_OPEN_ENDED /* under a join: every row once, nearly sorted */
} ScanMode;

typedef enum NoIndexReason
{
	NO_INDEX_ON_COLUMN,
	NO_INDEX_FOR_METRIC,
	NO_INDEX_FOR_FILTER
} NoIndexReason;

typedef enum Batching
{
	BATCHING_NEEDLESS, /* the query does not depend on an outer row */
	BATCHING_ON,
	BATCHING_NO_JOIN,
	BATCHING_DISABLED,
	BATCHING_SIDE_EFFECTS,
	BATCHING_UPDATES_PARTITIONS,
	BATCHING_VOLATILE_FILTER,
	BATCHING_INDIRECT
} Batching;

/* The planner's view of some conditions, and of the rows plan that finds their matches. */
typedef struct FilterFacts
{
	double selectivity;
	double test_cost;		/* of fetching a row and testing it; see cost.h */
	double visit_cost;		/* the same in the plan, whose index may settle some conditions */
	double collect_cost;	/* of running the plan */
	double startup_cost;	/* the part of that which comes before its first row */
	bool reads_whole_table; /* so that cost does not rest on the selectivity */
} FilterFacts;

/* The part that holds no pointers. */
typedef struct ScanFacts
{
	ScanMode mode;
	Oid index; /* or InvalidOid, and then "no_index" says why */
	NoIndexReason no_index;
	Oid type;
	Metric metric;
	Batching batching;
	int read_ahead_param; /* under BATCHING_ON: the executor parameter that points to the node */
	int tables;			  /* how many scans share batch_memory */
	bool volatile_filter;
	bool query_quals_can_fail; /* they may raise an error for some values */
	bool has_other_gates;	   /* a condition that names no column is missing from gating_quals */
	bool runs_for_every_row;   /* of the join's outer side, that passes gating_quals */

	/* The sort key in plain SQL.  All zero is the distance, ascending. */
	Oid order_operator;
	bool descending;
	bool nulls_first;
	bool leaders_may_lose; /* see Demand */
	Index limit_level;	   /* the query level that has the LIMIT, or 0 */

	/* Estimates. */
	double table_rows;
	double table_pages;
	FilterFacts shared; /* of shared_quals */
	FilterFacts own;	/* of those and query_quals together */
} ScanFacts;

/*
 * The node's first child, the "rows plan", is an ordinary scan of the table under
 * the shared conditions.  With query_quals there is a second, under those too: the
 * scan that PostgreSQL would run for one query.  The node's scan tuple has the columns that any of
 * the expressions or the nodes above need and then, outside SCAN_BATCH, the distance.
 */
typedef struct ScanPlan
{
	ScanFacts facts;
	Expr *vector;		/* the table's side of the distance */
	List *shared_quals; /* equal for a group of queries; row security comes first */

	/* Those of them that the index applies too; see index_quals.h.  The last two are integers. */
	List *index_quals;
	List *index_columns;
	List *index_sources; /* each one's position in shared_quals */

	/* If k counts groups, each as its nearest row: their keys, and ordering operators for those. */
	List *groups;
	List *group_operators;

	/* Unused in SCAN_BATCH. */
	Expr *distance;
	Expr *query;
	Expr *limit;		 /* LIMIT + OFFSET, a bigint; NULL at run time for none */
	Expr *page;			 /* the LIMIT alone, if there is an OFFSET; else NULL */
	Expr *order;		 /* the sort key, a formula of the distance; NULL for the distance itself */
	List *query_quals;	 /* tested for each pair of query and row */
	List *range_quals;	 /* each is "formula of the distance < bound", or with <=, > or >= */
	List *recheck_quals; /* with row locks: all the conditions, as they were written */
	List *gating_quals;	 /* name no column and no subquery; a Result node above enforces them */

	/* Integer lists: each parameter that an InitPlan in scope sets, and that InitPlan's id. */
	List *init_params;
	List *init_plans;

	/* While planning: a PlannerParamItem for each value that a join of its own level supplies. */
	List *join_params;
	List *index_conditions; /* while planning: IndexConditions */

	/* While planning too: see join_filter.c, and the Conditions of the two lists of quals. */
	struct JoinFilter *join_filter;
	List *shared_conditions;
	List *query_conditions;
} ScanPlan;

/* Fill in the node's custom_exprs and custom_private. */
extern void scan_plan_store(const ScanPlan *plan, CustomScan *node);

/* Change the facts of a node that has been filled in. */
extern void scan_plan_update(const ScanFacts *facts, CustomScan *node);

/* The expressions of the result refer to the table's own row, not to the scan tuple. */
extern void scan_plan_load(const CustomScan *node, ScanPlan *plan);

/* Add the executor parameters that the expression names. */
extern Bitmapset *scan_plan_add_params(Bitmapset *params, Node *expression);

/* Add those of a list of PlannerParamItems. */
extern Bitmapset *scan_plan_add_join_params(Bitmapset *params, const List *items);

#endif
