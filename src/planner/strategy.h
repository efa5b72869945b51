/*
 * strategy.h
 *	  Estimates of what each way of searching one table costs, and the choice
 *	  between them.  Costs are in microseconds of a nominal processor, and depend
 *	  on no clock, so that the same search always makes the same choice.
 */
#ifndef BATCHIVF_STRATEGY_H
#define BATCHIVF_STRATEGY_H

#include "nodes/pathnodes.h"

#include "index/describe.h"
#include "planner/settings.h"

/* One micro-batch on one table. */
typedef struct Workload
{
	const IndexSummary *index;
	const SearchOptions *options;
	int queries;
	int dims;
	double table_rows;
	double matches;		 /* rows that pass the shared conditions */
	double test_cost;	 /* of testing one row */
	double collect_cost; /* of finding all the matches; 0 once that is done */
	double tested;		 /* rows tested one at a time so far */
} Workload;

/* These two take the planner's view of the filter. */
extern double strategy_test_cost(const QualCost *quals);
extern double strategy_collect_cost(const Path *rows, const QualCost *quals);

/* Of comparing every query with every match, with the vectors from the table or from the index. */
extern double strategy_table_scan_cost(const Workload *work);
extern double strategy_index_scan_cost(const Workload *work);

/* Of the part of an index search that has been done. */
extern double strategy_spent_cost(const Workload *work, const SearchStats *done);

/* Is the search long enough to test a sample of rows first, rather than trust an estimate? */
extern bool strategy_sample_pays(const Workload *work, int sample_size);

/* Of the search itself, by the index or exactly, whichever is less. */
extern double strategy_search_cost(const Workload *work);

/* The cheapest of STRATEGY_EXACT, STRATEGY_MASK and STRATEGY_RECHECK. */
extern FilterStrategy strategy_choose(const Workload *work);

#endif
