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

/* What every shard is asked for. */
typedef struct ShardRequest
{
	Metric metric;
	int64 k;
	double min_distance;
	double max_distance;
	Tuning tuning;
	bool skip_unindexed;
	bool lacks_init_plans; /* the shards' scans will run where the filter's InitPlans cannot */
} ShardRequest;

typedef struct Shard
{
	Index table; /* in the range table */
	Oid table_id;
	char *table_name;
	char *server_name;
	ShardFilter filter;
	char *tuning;	   /* the remote call's arguments on how to search, as SQL */
	Param *queries;	   /* set to each micro-batch, as a .npy file */
	ForeignScan *scan; /* returns the fields, then query_index and distance */
	Size row_bytes;	   /* of a fetched row; an estimate */
} Shard;

/* Is it a foreign table of postgres_fdw? */
extern bool shard_plan_applies(const RelOptInfo *rel, const RangeTblEntry *rte);

/* Move the table from the plan to "shards" and return NULL, or say why all its rows are fetched. */
extern const char *shard_plan_table(PlannerInfo *root, RelOptInfo *rel, const ShardRequest *request,
									List **shards);

/*
 * Put an Append on top of the finished plan: of the shards' scans, in order and
 * asynchronous, and then the plan.  Local tables are searched while shards work.
 */
extern void shard_plan_attach(PlannedStmt *statement, List *shards);

#endif
