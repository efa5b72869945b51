/*
 * cost.h
 *	  Estimates of what each way of searching one table costs, and the choice
 *	  between them.  Costs are in microseconds of a nominal processor, and depend
 *	  on no clock, so that the same search always makes the same choice.
 */
#ifndef BATCHIVF_COST_H
#define BATCHIVF_COST_H

#include "nodes/pathnodes.h"

#include "index/describe.h"
#include "table/scan_plan.h"
#include "table/tuning.h"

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

/* The cost of a condition that the two functions below take for this many microseconds. */
extern Cost cost_in_planner_units(double time);

/* The costs of testing one row, and of finding all that match, from the planner's estimates. */
extern double cost_of_test(const QualCost *quals);
extern double cost_of_collecting(const Path *rows, const QualCost *quals);

/* The cost of a candidate that is reranked, and then fails a test of this cost. */
extern double cost_of_refusal(double test_cost);

/* The cost of testing one of many rows that are fetched in the table's order. */
extern double cost_of_test_in_order(const FilterFacts *facts);

/* The cost of building the plan's bitmap, if it has one, which comes before its first row. */
extern double cost_of_bitmap(const Path *rows);

/* The cost of scanning these pages of a table, were they empty. */
extern double cost_of_pages(double pages);

/* The cost of comparing every query with every match, with the vectors from the table or from the
 * index. */
extern double cost_of_table_scan(const Workload *work);
extern double cost_of_flat_scan(const Workload *work);

/* The cost of one query in the plan without the index, if every row matches. */
extern double cost_without_index(const Workload *work);

/* The cost of the part of an index search that has been done. */
extern double cost_so_far(const Workload *work, const SearchStats *done);

/* Is the search long enough to test a sample of rows first, rather than trust an estimate? */
extern bool cost_allows_sample(const Workload *work, int sample_size);

/* The cost of the search itself, by the index or exactly, whichever is less. */
extern double cost_of_search(const Workload *work);

/* What a deep search adds to that: each of its rows is reranked, fetched and kept. */
extern double cost_of_answers(const Workload *work);

/* The part of that which is due to a k beyond those that cost_of_search is made for. */
extern double cost_of_depth(const Workload *work);

/* The cost of an unfiltered search of the index. */
extern double cost_of_plain_search(const Workload *work);

/*
 * For so many of a batch's queries, under conditions that narrow those of the batch:
 * up to how many matches collecting them through an index of the table, and
 * comparing with each, beats testing candidates.
 */
extern double cost_break_even_matches(const Workload *rival, int queries);

/* The cheapest of STRATEGY_EXACT, STRATEGY_MASK and STRATEGY_RECHECK. */
extern FilterStrategy cost_choose_strategy(const Workload *work);

#endif
