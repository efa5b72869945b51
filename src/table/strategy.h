/*
 * strategy.h
 *	  Searches a micro-batch under one set of values for the shared conditions.
 */
#ifndef BATCHIVF_STRATEGY_H
#define BATCHIVF_STRATEGY_H

#include "table/cost.h"
#include "table/table_state.h"

/*
 * The index may cost this share of what the other way would.  Then no search
 * costs twice the other way, with some room for the errors of the cost model.
 */
#define INDEX_SHARE 0.4

/* Microseconds of testing rows before a rows plan is raced; building a bitmap can take as long. */
#define RACE_START 150.0

/* What each query may spend because of its own conditions, and whether it has given up. */
typedef struct Allowances
{
	double *costs;
	bool *given_up;
	bool *left_exact_scan; /* it gave up there, so its answer stays exact */
} Allowances;

/* The options in force for the batch; the recall is 1 if they ask for the exact answer. */
extern SearchOptions strategy_options(const TableSearch *search, const MicroBatch *batch);

/* What is known so far of a search for this many queries. */
extern Workload strategy_workload(const TableSearch *search, const SearchOptions *options,
								  int queries);

/*
 * Collect the matches if there are at most so many, whatever the estimate says.
 * Ask strategy_wants_trial first, with what these queries would otherwise cost.  A
 * trial waits until such stakes add up to its start-up cost, and each one in a row
 * that fails doubles the wait for the next.
 */
extern bool strategy_wants_trial(TableSearch *search, double stake, int queries);
extern bool strategy_try_rows_plan(TableSearch *search, double most);

/* As table_search.  "allowances" may be NULL. */
extern Answer *strategy_search(TableSearch *search, const MicroBatch *batch,
							   Allowances *allowances);

#endif
