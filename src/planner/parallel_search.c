/*
 * parallel_search.c
 *	  Weighs a batch's work against the cost of starting workers, within the
 *	  server's settings for parallel query.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "planner/parallel_plan.h"
#include "planner/parallel_search.h"
#include "planner/parallel_team.h"

/*
 * The microseconds of work that each process must get, per unit of
 * parallel_setup_cost.  A new worker meets every page for the first time.
 */
#define WORK_PER_SETUP_COST 125.0

/* As many workers as the settings allow and the work pays for. */
static int
workers_wanted(TableSearch *search, const Vectors *query, int64 k, int count)
{
	int most = Min(max_parallel_workers_per_gather, count - 1);
	int for_table = RelationGetParallelWorkers(search->rows->table, -1);
	double shares;

	if (for_table >= 0)
		most = Min(most, for_table);
	if (most <= 0 || parallel_setup_cost == 0)
		return Max(most, 0);
	shares =
		table_search_cost(search, query, k, count) / (parallel_setup_cost * WORK_PER_SETUP_COST);
	return (int) Min(Max(shares - 1, 0), most);
}

/* Why the search can have no workers; NULL if it can. */
static const char *
find_obstacle(const TableSearch *search)
{
	if (!IsUnderPostmaster || !IsMVCCSnapshot(search->rows->snapshot))
		return "workers cannot be started here";
	if (IsInParallelMode())
		return "the statement is already in parallel mode";
	if (RelationUsesLocalBuffers(search->rows->table))
		return "the table is temporary";
	if (!parallel_plan_is_safe(search))
		return "the filter is not parallel safe";
	return NULL;
}

static int
plan_workers(TableSearch *search, const Vectors *query, int64 k, int count)
{
	int workers = workers_wanted(search, query, k, count);

	if (workers == 0)
		return 0;
	search->not_parallel = find_obstacle(search);
	return search->not_parallel == NULL ? workers : 0;
}

int
parallel_batch_size(TableSearch *search, const Vectors *query, int64 k, int available,
					Size kept_bytes, Size budget)
{
	int workers = plan_workers(search, query, k, available);
	Size shared_bytes = sizeof(Vectors) + (Size) query->count * query->dims * sizeof(float);
	Size count = available;

	if (workers == 0)
		return 0;
	count = Min(count, budget * (workers + 1) / Max(kept_bytes, 1));
	count = Min(count, settings_batch_memory() / 2 / shared_bytes);
	return workers_wanted(search, query, k, (int) count) > 0 ? (int) count : 0;
}

/* A query that takes as much memory as any in the batch. */
static const Vectors *
largest_query(const MicroBatch *batch)
{
	const Vectors *largest = batch->queries;

	for (const Vectors *query = largest; query < batch->queries + batch->count; query++)
		if ((int64) query->count * query->dims > (int64) largest->count * largest->dims)
			largest = query;
	return largest;
}

Answer *
parallel_search(TableSearch *search, const MicroBatch *batch)
{
	const Vectors *query = largest_query(batch);
	int workers;
	Size fitting;

	if (batch->count == 1 || query->count == 0)
		return table_search(search, batch);

	fitting = settings_batch_memory() / 2 / table_search_working_bytes(search, query, batch);
	workers = plan_workers(search, query, batch->k, batch->count);
	if (workers == 0 && fitting >= batch->count)
		return table_search(search, batch);
	return parallel_team_search(search, batch, workers, (int) Min(Max(fitting, 1), batch->count));
}
