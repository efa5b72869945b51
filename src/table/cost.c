/*
 * cost.c
 *	  The cost model of the filter strategies.
 *
 * The constants are microseconds.  They are rounded judgements from profiles of
 * the benchmark's Fashion-MNIST on one Zen 4 core, not a fit; its "filters" section
 * checks them by timing "auto" against each forced strategy.  Those for a row, a page
 * and an operator come from sequential scans of 100,000 short rows on an Ice Lake core.
 */
#include "postgres.h"

#include <math.h>

#include "access/heaptoast.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"

#include "table/cost.h"

#define ROW_FETCH 0.3		 /* one row by its id */
#define CANDIDATE 0.15		 /* keeping and sorting a candidate that is then tested */
#define ROW_SCAN 0.03		 /* one row of a sequential scan */
#define ROW_SORT 0.1		 /* its distance operator's call, and its way through a bounded sort */
#define MATCH_KEPT 0.06		 /* a row of it that passes, and goes into a mask */
#define BITMAP_ENTRY 0.03	 /* an entry of a btree, put in a bitmap */
#define PAGE_SCAN 0.4		 /* one page of it */
#define OPERATOR 0.01		 /* what cpu_operator_cost stands for */
#define TOAST_LOOKUP 2.5	 /* finding a value's chunks */
#define BYTE_COPY 0.0005	 /* a byte of a stored vector */
#define PAIR_ELEMENT 3e-5	 /* an element of a query against one of a row, in a large batch */
#define LONE_PAIR 0.06		 /* a true distance, its elements aside */
#define FEWEST_MULTIPLIED 4	 /* with fewer queries, every pair gets its true distance */
#define CODE_PAIR 0.001		 /* scoring a code, its elements aside */
#define ROW_IN_ORDER 0.1	 /* one row by its id, on the page of the one before */
#define USUAL_K 100.0		 /* up to which BATCHED_QUERY covers fetching the rows */
#define ROW_ELEMENT 2e-4	 /* an element of a row, whatever the batch */
#define CODE_ELEMENT 7e-6	 /* an element's share of scoring a code */
#define LIST_READ 1.0		 /* finding and starting a list */
#define CODE_ROW 0.008		 /* a code's row id, read and looked up in a set */
#define PROBE 0.1			 /* one list for one query, its rows aside */
#define BATCHED_QUERY 30.0	 /* an unfiltered index search for ten rows */
#define UNSHARED_WORK 70.0	 /* what a query that is alone pays on top */
#define NOMINAL_ROWS 60000.0 /* the table for which those two hold */
#define SAMPLE_SHARE 20		 /* a search must cost this many samples to be worth one */
#define TESTS_PER_MATCH 2.0	 /* candidates that must pass, for each row returned */

static double
qual_cost(const QualCost *quals)
{
	return OPERATOR * quals->per_tuple / Max(cpu_operator_cost, 1e-6);
}

Cost
cost_in_planner_units(double time)
{
	return time / OPERATOR * Max(cpu_operator_cost, 1e-6);
}

double
cost_of_test(const QualCost *quals)
{
	return CANDIDATE + ROW_FETCH + qual_cost(quals);
}

double
cost_of_refusal(double test_cost)
{
	return ROW_FETCH + test_cost;
}

double
cost_of_test_in_order(const FilterFacts *facts)
{
	return facts->test_cost - CANDIDATE - ROW_FETCH + ROW_IN_ORDER;
}

double
cost_of_pages(double pages)
{
	return pages * PAGE_SCAN;
}

double
cost_of_bitmap(const Path *rows)
{
	double selectivity = 0;
	Cost ignored;

	if (IsA(rows, BitmapHeapPath))
		cost_bitmap_tree_node(((const BitmapHeapPath *) rows)->bitmapqual, &ignored, &selectivity);
	return selectivity * rows->parent->tuples * BITMAP_ENTRY;
}

double
cost_of_collecting(const Path *rows, const QualCost *quals)
{
	const RelOptInfo *table = rows->parent;
	double whole = table->tuples * (ROW_SCAN + qual_cost(quals)) + cost_of_pages(table->pages);
	double visited = rows->rows;
	double selectivity = 0;
	Cost ignored;

	if (rows->pathtype == T_SeqScan)
		return whole;
	if (IsA(rows, IndexPath))
		selectivity = ((const IndexPath *) rows)->indexselectivity;
	else if (IsA(rows, BitmapHeapPath))
		cost_bitmap_tree_node(((const BitmapHeapPath *) rows)->bitmapqual, &ignored, &selectivity);
	visited = Max(visited, selectivity * table->tuples);
	return Min(whole, 10 + visited * (ROW_FETCH + qual_cost(quals)));
}

/* The cost of reading one stored vector of this many bytes from the table. */
static double
vector_cost(double bytes)
{
	return bytes > TOAST_TUPLE_THRESHOLD ? TOAST_LOOKUP + bytes * BYTE_COPY : 0;
}

/* One query against one stored vector. */
static double
pair_cost(const Workload *work)
{
	return work->dims * PAIR_ELEMENT + (work->queries < FEWEST_MULTIPLIED ? LONE_PAIR : 0);
}

static double
compare_cost(const Workload *work)
{
	return work->matches * (work->dims * ROW_ELEMENT + work->queries * pair_cost(work));
}

double
cost_of_table_scan(const Workload *work)
{
	double read = ROW_FETCH + vector_cost(work->dims * sizeof(float));

	return work->matches * read + compare_cost(work);
}

double
cost_of_flat_scan(const Workload *work)
{
	return work->table_rows * (ROW_SCAN + work->dims * ROW_ELEMENT) + compare_cost(work);
}

double
cost_without_index(const Workload *work)
{
	return work->table_rows * (ROW_SCAN + ROW_SORT + vector_cost(work->dims * sizeof(float)) +
							   work->dims * ROW_ELEMENT);
}

static bool
has_codes(const Workload *work)
{
	return work->index->trained && work->index->quantizer != QUANTIZER_FLAT;
}

/* What reading one list costs, however many queries share it. */
static double
list_cost(const Workload *work)
{
	double row = has_codes(work) ? CODE_ROW : ROW_SCAN + work->dims * ROW_ELEMENT;

	return LIST_READ + row * work->table_rows / Max(work->index->lists, 1);
}

/* One query against one entry of a list. */
static double
score_cost(const Workload *work)
{
	return has_codes(work) ? CODE_PAIR + work->dims * CODE_ELEMENT : pair_cost(work);
}

/* A batch reranks its rows in the order of their pages, which a lone query gains little from. */
double
cost_so_far(const Workload *work, const SearchStats *done)
{
	return (double) done->lists_probed * PROBE + (double) done->lists_read * list_cost(work) +
		   (double) done->rows_scored * score_cost(work) +
		   (double) done->rows_reranked *
			   (ROW_FETCH + CANDIDATE / work->queries + work->dims * ROW_ELEMENT);
}

static double
rows_wanted(const Workload *work)
{
	return work->options->k == SEARCH_ALL_ROWS ? 100 : (double) work->options->k;
}

/*
 * A search for k of a fraction s of the rows probes as one for k / s of them all.
 * Reading more lists is what a lone query pays for; in a batch, where that is
 * shared and most codes are masked out, the cost grows more slowly.
 */
static double
index_search_cost(const Workload *work, double selectivity)
{
	double depth = Max(rows_wanted(work) / 10, 0.5);
	double own = BATCHED_QUERY * sqrt(depth * sqrt(1 / selectivity));
	double shared = UNSHARED_WORK * sqrt(depth / selectivity / work->queries);
	double every_list =
		work->index->lists * list_cost(work) +
		work->queries * (BATCHED_QUERY * depth + work->table_rows * score_cost(work));

	if (!work->index->trained)
		return every_list;
	return Max(
		Min(work->queries * (own + shared) * cbrt(work->table_rows / NOMINAL_ROWS), every_list),
		every_list / Max(work->index->lists, 1));
}

bool
cost_allows_sample(const Workload *work, int sample_size)
{
	return index_search_cost(work, 1) > SAMPLE_SHARE * sample_size * work->test_cost;
}

static double
matching_fraction(const Workload *work)
{
	return Min(Max(work->matches, 1) / Max(work->table_rows, 1), 1);
}

double
cost_of_search(const Workload *work)
{
	return Min(index_search_cost(work, matching_fraction(work)), cost_of_table_scan(work));
}

double
cost_of_answers(const Workload *work)
{
	return work->queries * rows_wanted(work) *
		   (TESTS_PER_MATCH * (ROW_FETCH + work->dims * ROW_ELEMENT) + ROW_FETCH);
}

double
cost_of_depth(const Workload *work)
{
	return cost_of_answers(work) * Max(1 - USUAL_K / rows_wanted(work), 0);
}

double
cost_of_plain_search(const Workload *work)
{
	return index_search_cost(work, 1);
}

static double
recheck_cost(const Workload *work)
{
	double selectivity = matching_fraction(work);
	double tests = work->queries * rows_wanted(work) * (TESTS_PER_MATCH / selectivity - 1);

	return index_search_cost(work, selectivity) + cost_of_depth(work) +
		   Min(tests + work->tested, work->table_rows) * work->test_cost;
}

/* The rival tests the rows that "rival" keeps, in order of distance, until it has found k. */
double
cost_break_even_matches(const Workload *rival, int queries)
{
	Workload trial = *rival;
	double shared_scan = cost_of_table_scan(rival) * queries / rival->queries;

	trial.queries = queries;
	for (trial.matches = 16; trial.matches < rival->matches; trial.matches *= 1.5)
	{
		double tests =
			queries * rows_wanted(rival) * TESTS_PER_MATCH * rival->matches / trial.matches;
		double search =
			rival->options->recall >= 1
				? shared_scan
				: Min(shared_scan, index_search_cost(&trial, matching_fraction(&trial)));

		if (trial.matches * ROW_FETCH + cost_of_table_scan(&trial) >
			search + Min(tests, rival->matches) * rival->test_cost)
			return trial.matches;
	}
	return rival->matches / 2;
}

/*
 * Rows already tested count against "recheck": a run of small batches under one
 * filter goes over to a mask once it has spent what a mask costs.
 */
FilterStrategy
cost_choose_strategy(const Workload *work)
{
	double search = index_search_cost(work, matching_fraction(work)) + cost_of_depth(work);
	double exact = cost_of_table_scan(work);

	if (work->collect_cost > 0 &&
		recheck_cost(work) < work->collect_cost + work->matches * MATCH_KEPT + Min(search, exact))
		return STRATEGY_RECHECK;
	return exact < search ? STRATEGY_EXACT : STRATEGY_MASK;
}
