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

#include "parallel/parallel_search.h"
#include "parallel/team.h"
#include "parallel/worker_plan.h"

/*
 * The microseconds of work that each process must get, per unit of
 * parallel_setup_cost.  A new worker meets every page for the first time, and in the
 * benchmark's "batches" section one pays from a few thousand queries on.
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

/* With workers, only the answers are held at once: each process searches a slice at a time. */
int
parallel_batch_size(TableSearch *search, const MicroBatch *batch, int available, Size kept,
					Size budget)
{
	const Vectors *query = micro_batch_largest(batch);
	Size alone = Max(budget / (table_search_working_bytes(search, query, batch) + kept), 1);
	Size copied = sizeof(Vectors) + (Size) query->count * query->dims * sizeof(float);
	int workers = alone < available ? plan_workers(search, query, batch->k, available) : 0;
	Size shared = Min(budget * (workers + 1) / kept, budget_bytes(BUDGET_SHARED_QUERIES) / copied);

	shared = Min(shared, available);
	if (workers > 0 && workers_wanted(search, query, batch->k, (int) shared) > 0)
		alone = Max(alone, shared);
	return (int) Min(alone, available);
}

Answer *
parallel_search(TableSearch *search, const MicroBatch *batch)
{
	const Vectors *query = micro_batch_largest(batch);
	int workers;
	Size fitting;

	if (batch->count == 1 || query->count == 0)
		return table_search(search, batch);

	fitting = budget_bytes(BUDGET_QUERIES) / table_search_working_bytes(search, query, batch);
	workers = plan_workers(search, query, batch->k, batch->count);
	if (workers == 0 && fitting >= batch->count)
		return table_search(search, batch);
	return parallel_team_search(search, batch, workers, (int) Min(Max(fitting, 1), batch->count));
}
