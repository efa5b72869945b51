/*
 * strategy_facts.c
 *	  What a strategy is chosen by: the estimates as corrected so far, and trials of
 *	  the rows plan.
 */
#include "postgres.h"

#include "kernels/bits.h"
#include "table/strategy.h"

/* Microseconds that a statement may lose to a wrong estimate, since it is allowed 1,000. */
#define AFFORDABLE_MISTAKE 600.0

/* So many rows count as live beforehand, so that a few dead ones prove nothing. */
#define DEAD_ROWS_DOUBT 32

Workload
strategy_workload(const TableSearch *search, const SearchOptions *options, int queries)
{
	const ScanFacts *facts = search->facts;
	const QualCache *cache = search->rows->cache;
	Workload work = {
		.index = &search->summary,
		.options = options,
		.queries = queries,
		.dims = scanned_floats(search->space->metric, search->summary.dims),
		.table_rows = facts->table_rows,
		.matches = facts->table_rows * facts->shared.selectivity,
		.test_cost = facts->shared.test_cost,
		.collect_cost = facts->shared.collect_cost,
		.tested = cache->tested,
	};

	if (cache->sampled_selectivity > 0)
		work.matches = facts->table_rows * cache->sampled_selectivity;
	if (cache->matches != NULL || cache->mask != NULL)
		work.matches = (double) cache->match_count;
	work.matches = Max(work.matches, (double) cache->match_count);
	work.table_rows = Max(work.table_rows, work.matches);
	if (cache->collected)
		work.collect_cost = 0;
	else if (facts->shared.reads_whole_table)
	{
		/* Dead rows cost a scan next to nothing, and the planner may not know of them. */
		double dead_share = cache->dead / (Max(cache->tested, cache->dead) + DEAD_ROWS_DOUBT);

		work.collect_cost -= dead_share * (work.collect_cost - cost_of_pages(facts->table_pages));
	}
	return work;
}

bool
strategy_wants_trial(TableSearch *search, double stake, int queries)
{
	Trials *trials = qual_caches_trials(search->rows->caches);

	trials->staked += stake;
	return search->facts->shared.startup_cost <= RACE_START + trials->staked &&
		   (trials->to_skip-- <= 0 || stake > AFFORDABLE_MISTAKE * queries);
}

bool
strategy_try_rows_plan(TableSearch *search, double most)
{
	Trials *trials = qual_caches_trials(search->rows->caches);
	bool collected = rows_try_to_collect(search->rows, most);

	trials->interval = collected ? 0 : 2 * trials->interval + 1;
	trials->to_skip = trials->interval / 2;
	return collected;
}
