/*
 * shard_plan.h
 *	  Plans the search of a postgres_fdw foreign table as a call of
 *	  batchivf_search on its server.
 *
 * The call runs in an ordinary ForeignScan, with a statement of ours.  So it has
 * postgres_fdw's connection, user mapping, transaction and cancelling.
 */
#ifndef BATCHIVF_SHARD_PLAN_H
#define BATCHIVF_SHARD_PLAN_H

#include "nodes/plannodes.h"

#include "shard/shard_filter.h"
#include "table/budget.h"
#include "table/tuning.h"

/* What every shard is asked for, in every micro-batch. */
typedef struct ShardRequest
{
	Metric metric;
	Tuning tuning;
	bool skip_unindexed;
	bool lacks_init_plans; /* the shards' scans will run where the filter's InitPlans cannot */
	List *group_fields;	   /* the places among the fields of "distinct_on", from 0; or NIL */
} ShardRequest;

/* Each returns the fields, then a query_index and a distance; only the first means those two. */
typedef enum ShardStatement
{
	SHARD_SEARCH, /* the nearest rows of each query */
	SHARD_ROWS,	  /* any k rows that pass the filter */
	SHARD_CHECK,  /* one row if the shard can run SHARD_SEARCH, else none */
	SHARD_STATEMENTS
} ShardStatement;

/* What each micro-batch sets. */
typedef enum ShardArgument
{
	SHARD_K,
	SHARD_QUERIES, /* as a .npy file */
	SHARD_MIN_DISTANCE,
	SHARD_MAX_DISTANCE
} ShardArgument;

typedef struct Shard
{
	Index table; /* in the range table */
	Oid relation;
	Oid user; /* whose mapping connects; InvalidOid for the current user */
	ShardFilter filter;
	List *arguments; /* an executor Param for each ShardArgument */
	List *fields;	 /* expressions over the table's columns */
	Var *vector;
	List *groups; /* the columns of "distinct_on" */

	/* Set by shard_plan_statement. */
	char *table_name;
	char *server_name;
	char *tuning;
	ForeignScan *scan;
} Shard;

/* Is it a foreign table of postgres_fdw? */
extern bool shard_plan_applies(const RelOptInfo *rel, const RangeTblEntry *rte);

/* The column that "vector" is, if it is no more than a column; else NULL. */
extern Var *shard_plan_column(Node *vector);

/* Fill in the shard up to its arguments.  False if one of these RestrictInfos cannot be sent. */
extern bool shard_plan_describe(PlannerInfo *root, RelOptInfo *rel, List *conditions, Shard *shard);

/* The remote call's arguments on how to search, as SQL, under the settings of the moment. */
extern char *shard_plan_tuning(const ShardRequest *request);

extern void shard_plan_statement(Shard *shard, ShardStatement statement,
								 const ShardRequest *request);

/* About how much memory a fetched row takes. */
extern Size shard_plan_row_bytes(const Shard *shard);

/*
 * An Append of the shards' scans, in order and asynchronous, and then of "local"
 * unless that is NULL.  Local tables are searched while shards work.
 */
extern Plan *shard_plan_append(List *shards, Plan *local);

/*
 * For the function: move the table from the plan to "shards" and return NULL, or
 * say why all its rows are fetched.
 */
extern const char *shard_plan_table(PlannerInfo *root, RelOptInfo *rel, const ShardRequest *request,
									List **shards);

/* Put a shard_plan_append on top of the function's finished plan. */
extern void shard_plan_attach(PlannedStmt *statement, List *shards);

#endif
