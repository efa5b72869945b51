/*
 * scan_threshold.c
 *	  Returns every row that meets a query's bounds on the distance, in no order.
 *
 * They come from its batch's answer, or one at a time from the scan that
 * PostgreSQL would run for the query.  A search finds no row whose distance is
 * NaN, yet "1 - d > 0.9" is true of one, so those follow the answer.
 */
#include "postgres.h"

#include <math.h>

#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "executor/scan_ranking.h"
#include "executor/scan_threshold.h"
#include "executor/threshold_batch.h"

/* Starting a plain scan costs as much as reading this many rows.  A judgement. */
#define START_ROWS 50

/* The matches are worth fetching one by one up to this share of the table.  A judgement. */
#define FETCHED_SHARE 0.3

/* Products of single-precision vectors within these squared lengths neither overflow nor vanish. */
#define ORDINARY_SQUARE 1e20

/* How many rows that may give NaN are remembered.  With more, each query reads the table. */
#define MOST_ODD_ROWS 1024

typedef enum Phase
{
	PHASE_NEW,
	PHASE_ANSWER,
	PHASE_SCAN, /* of a rows plan */
	PHASE_LIST, /* of rows that pass the shared conditions */
	PHASE_DONE
} Phase;

struct Threshold
{
	TableSearch *search;
	TableRows *rows;
	Batcher *batcher;
	Ranking *ranking;
	ExprState *distance;
	MemoryContext scratch;
	bool any_row; /* one is enough */

	Phase phase;
	Answer answer;
	TableRows *source; /* whose rows plan is running */
	ItemPointer list;
	int64 list_length;
	int64 position; /* in the answer or the list */
	bool only_nan;

	ItemPointerData witness; /* the last row that a search gave; or an invalid id */
};

Threshold *
threshold_begin(ScanPlan *plan, TableSearch *search)
{
	Threshold *scan = palloc0(sizeof(Threshold));

	scan->search = search;
	scan->rows = search->rows;
	scan->batcher = threshold_batcher(plan, search);
	scan->ranking = ranking_begin(plan, search->rows->node);
	scan->distance = rows_compile(search->rows, plan->distance);
	scan->scratch =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf threshold", ALLOCSET_DEFAULT_SIZES);
	scan->any_row = !castNode(Const, plan->limit)->constisnull;
	return scan;
}

void
threshold_rescan(Threshold *scan, const Bitmapset *changed)
{
	scan->phase = PHASE_NEW;
	batcher_rescan(scan->batcher, changed);
}

static bool
current_row_qualifies(Threshold *scan, Neighbor *row)
{
	bool isnull;
	Datum distance = ExecEvalExprSwitchContext(scan->distance, scan->rows->context, &isnull);

	*row = (Neighbor){isnull ? 0 : DatumGetFloat8(distance)};
	return !isnull && (!scan->only_nan || isnan(row->distance)) &&
		   ranking_admits(scan->ranking, row->distance, false);
}

static void
start_list(Threshold *scan, ItemPointer list, int64 length)
{
	scan->phase = PHASE_LIST;
	scan->list = list;
	scan->list_length = length;
	scan->position = 0;
}

static void
start_rows_plan(Threshold *scan)
{
	scan->phase = PHASE_SCAN;
	scan->source = table_search_query_rows(scan->search);
	rows_start_scan(scan->source);
}

/*
 * A nested loop would keep the rows that pass a filter, and not read the table again
 * for each query.  So does this, once its scans have cost what collecting them will.
 */
static void
start_plain_scan(Threshold *scan)
{
	TableSearch *search = scan->search;
	QualCache *cache = scan->rows->cache;
	double table_rows = search->facts->table_rows;

	search->counters.own_queries++;
	cache->rows_scanned += START_ROWS;
	if (scan->rows->shared_quals != NULL && search->facts->shared.reads_whole_table &&
		!has_own_index(search) && cache->rows_scanned > Max(table_rows, START_ROWS))
	{
		rows_collect(scan->rows);
		if (cache->matches != NULL && (double) cache->match_count <= table_rows * FETCHED_SHARE)
		{
			start_list(scan, cache->matches, cache->match_count);
			return;
		}
	}
	start_rows_plan(scan);
}

/* Two vectors of which neither is odd have a distance that is not NaN. */
static bool
is_odd(const Space *space, const Vectors *value)
{
	double square = 0;

	if (!space_pair_may_be_nan(space))
		return value->count > 0 && !space_has_distance(space, value);
	for (int64 i = 0; i < (int64) value->count * value->dims; i++)
		square += (double) value->values[i] * value->values[i];
	return value->count > 0 && (square > ORDINARY_SQUARE ||
								(space->metric == METRIC_COSINE && square < 1 / ORDINARY_SQUARE));
}

static bool
note_if_odd(void *arg, ItemPointer row)
{
	Threshold *scan = arg;
	QualCache *cache = scan->rows->cache;
	MemoryContext caller = MemoryContextSwitchTo(scan->scratch);
	Vectors value;

	CHECK_FOR_INTERRUPTS();
	if (rows_pass_shared(scan->rows, row) && rows_read_vector(scan->rows, row, &value) &&
		is_odd(scan->search->space, &value))
	{
		if (cache->odd_rows == NULL)
			cache->odd_rows =
				MemoryContextAlloc(cache->context, MOST_ODD_ROWS * sizeof(ItemPointerData));
		cache->odd_rows[cache->odd_count++] = *row;
	}
	MemoryContextSwitchTo(caller);
	MemoryContextReset(scan->scratch);
	return cache->odd_count < MOST_ODD_ROWS;
}

static bool
wants_nan(const Threshold *scan)
{
	const Space *space = scan->search->space;

	return (scan->ranking->trailing & ROWS_NAN) &&
		   (space->metric == METRIC_COSINE || space_pair_may_be_nan(space));
}

/* The index knows the zero vectors, but only the table shows where pgvector's sums may fail. */
static void
start_nan_rows(Threshold *scan)
{
	TableSearch *search = scan->search;
	QualCache *cache = scan->rows->cache;
	MemoryContext caller = MemoryContextSwitchTo(scan->scratch);
	Vectors query;
	bool query_is_odd;

	batcher_read_query(scan->batcher, &query);
	query_is_odd = is_odd(search->space, &query);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(scan->scratch);
	if (query.count == 0)
		return;

	if (!cache->knows_odd_rows && search->index != NULL && !space_pair_may_be_nan(search->space))
		search_visit_rows(search->index, index_quals_select(search->index_quals), false,
						  note_if_odd, scan);
	else if (!cache->knows_odd_rows)
		rows_visit_matches(scan->rows, note_if_odd, scan);
	cache->knows_odd_rows = true;
	scan->only_nan = true;
	if (query_is_odd || cache->odd_count == MOST_ODD_ROWS)
		start_plain_scan(scan);
	else
		start_list(scan, cache->odd_rows, cache->odd_count);
}

/* Would the table have to be read for the rows that give NaN, by this query alone? */
static bool
must_read_table(const Threshold *scan)
{
	const TableSearch *search = scan->search;

	return wants_nan(scan) && space_pair_may_be_nan(search->space) &&
		   !scan->rows->cache->knows_odd_rows && search->facts->batching == BATCHING_NEEDLESS;
}

/* Returns true if that has found the row.  Under a very loose threshold, one serves every query. */
static bool
start_query(Threshold *scan, Neighbor *next)
{
	Span range;

	scan->phase = PHASE_DONE;
	scan->only_nan = false;
	if (!ranking_start(scan->ranking))
		return false;

	/* If a concurrent update has the row tested again, the rows plan gives just that row. */
	if (scan->rows->node->state->es_epq_active != NULL)
	{
		start_rows_plan(scan);
		return false;
	}
	batcher_start_query(scan->batcher);
	if (scan->any_row && ItemPointerIsValid(&scan->witness) &&
		rows_test_all(scan->rows, &scan->witness) == ROW_PASSES &&
		current_row_qualifies(scan, next))
		return true;

	range = scan->ranking->range;
	scan->phase = PHASE_ANSWER;
	scan->position = 0;
	scan->answer = (Answer){0};
	if (range.high == INFINITY || must_read_table(scan))
		scan->answer.count = ANSWER_BY_PLAIN_SCAN;
	else if (range.low <= range.high)
		scan->answer = batcher_answer(scan->batcher, 0,
									  &(MicroBatch){.k = scan->any_row ? 1 : SEARCH_ALL_ROWS,
													.min_distance = range.low,
													.max_distance = range.high});
	scan->witness = scan->answer.count > 0 ? scan->answer.neighbors[0].row : (ItemPointerData){0};
	if (scan->answer.count == ANSWER_BY_PLAIN_SCAN)
		start_plain_scan(scan);
	return false;
}

/* The range searched may be a little wider than the bounds, so a lone row may prove nothing. */
static bool
next_in_answer(Threshold *scan, Neighbor *next)
{
	while (scan->position < scan->answer.count)
	{
		*next = scan->answer.neighbors[scan->position++];
		if (ranking_admits(scan->ranking, next->distance, false))
			return true;
	}
	scan->phase = PHASE_DONE;
	if (scan->any_row && scan->answer.count > 0)
		start_plain_scan(scan);
	else if (wants_nan(scan))
		start_nan_rows(scan);
	return false;
}

static bool
next_in_scan(Threshold *scan, Neighbor *next)
{
	while (rows_fetch_next(scan->rows, scan->source))
		if (current_row_qualifies(scan, next))
			return true;
	scan->rows->cache->rows_scanned += scan->search->facts->table_rows;
	return false;
}

static bool
next_in_list(Threshold *scan, Neighbor *next)
{
	while (scan->position < scan->list_length)
	{
		CHECK_FOR_INTERRUPTS();
		if (rows_pass_query(scan->rows, &scan->list[scan->position++]) &&
			current_row_qualifies(scan, next))
			return true;
	}
	return false;
}

bool
threshold_next(Threshold *scan, Neighbor *next)
{
	bool found = (scan->phase == PHASE_NEW && start_query(scan, next)) ||
				 (scan->phase == PHASE_ANSWER && next_in_answer(scan, next)) ||
				 (scan->phase == PHASE_SCAN && next_in_scan(scan, next)) ||
				 (scan->phase == PHASE_LIST && next_in_list(scan, next));

	if (!found || scan->any_row)
		scan->phase = PHASE_DONE;
	return found;
}
