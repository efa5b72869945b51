/*
 * scan_stream.c
 *	  Turns searches for a fixed number of rows into a scan that returns as many
 *	  rows as one without the index.
 *
 * A scan first searches for the rows that its LIMIT wants.  If the nodes above
 * ask for more, it searches deeper and skips what it has returned.  A search
 * that comes back short has found every row with a distance; the rest, NaN and
 * then NULL, follow from a sort.  That sort also takes over, for all remaining
 * rows, when a search would not fit in memory.
 */
#include "postgres.h"

#include <math.h>

#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/float.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/tuplesort.h"

#include "executor/scan_batcher.h"
#include "executor/scan_stream.h"

#define DEPTH_GROWTH 4

/* A join may drop rows, so under one the first search is for this many times the LIMIT. */
#define JOIN_MARGIN 2

/* A search for up to this many rows is never replaced by the sort. */
#define ALWAYS_SEARCHED 2048

typedef enum Phase
{
	PHASE_NEW,
	PHASE_ANSWER,
	PHASE_SORT,
	PHASE_DONE
} Phase;

struct Stream
{
	const ScanPlan *plan;
	TableSearch *search;
	Batcher *batcher;
	MemoryContext context; /* of one scan */
	ExprState *limit;
	List *bounds; /* an ExprState for each of the range_quals */
	double *bound_values;

	Phase phase;
	int64 rows_wanted; /* SEARCH_ALL_ROWS without a LIMIT */
	int64 returned;
	double last_distance;
	bool last_is_null;

	MicroBatch wanted;
	int depth;
	Answer answer;
	int64 position;
	RowSet *earlier; /* the rows of the shallower answers */

	/* The sort, of (distance, row id).  It is rarely needed, so all this is set up on first use. */
	ExprState *distance;
	TupleTableSlot *sort_input;
	TupleTableSlot *sort_output;
	Tuplesortstate *sort;
	bool only_unranked;
	bool met_unranked;
	int64 sort_room; /* if all rows tie: how many more are needed */
};

Stream *
stream_begin(ScanPlan *plan, TableSearch *search)
{
	Stream *stream = palloc0(sizeof(Stream));
	ListCell *cell;

	stream->plan = plan;
	stream->search = search;
	stream->batcher = batcher_begin(plan, search);
	stream->context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf scan", ALLOCSET_SMALL_SIZES);
	stream->bound_values = palloc(list_length(plan->range_quals) * sizeof(double));
	stream->limit = rows_compile(search->rows, plan->limit);
	foreach (cell, plan->range_quals)
		stream->bounds = lappend(
			stream->bounds, rows_compile(search->rows, lsecond(lfirst_node(OpExpr, cell)->args)));
	return stream;
}

void
stream_end(Stream *stream)
{
	if (stream->sort != NULL)
	{
		ExecClearTuple(stream->sort_output);
		tuplesort_end(stream->sort);
	}
	stream->sort = NULL;
}

void
stream_rescan(Stream *stream, const Bitmapset *changed)
{
	stream_end(stream);
	MemoryContextReset(stream->context);
	stream->earlier = NULL;
	stream->returned = 0;
	stream->phase = PHASE_NEW;
	batcher_rescan(stream->batcher, changed);
}

void
stream_narrow_range(MicroBatch *wanted, Oid comparison, double bound)
{
	if (isnan(bound))
		bound = INFINITY;
	if (comparison == F_FLOAT8LT && !isinf(bound))
		bound = nextafter(bound, -INFINITY);
	else if (comparison == F_FLOAT8GT)
		bound = nextafter(bound, INFINITY);

	if (comparison == F_FLOAT8LT || comparison == F_FLOAT8LE)
		wanted->max_distance = Min(wanted->max_distance, bound);
	else
		wanted->min_distance = Max(wanted->min_distance, bound);
}

/* Returns false if no row can be wanted. */
static bool
evaluate_bounds(Stream *stream)
{
	ExprContext *context = stream->search->rows->context;
	ListCell *qual;
	ListCell *bound;
	bool isnull;
	Datum value;

	ResetExprContext(context);
	value = ExecEvalExprSwitchContext(stream->limit, context, &isnull);
	stream->rows_wanted = isnull ? SEARCH_ALL_ROWS : DatumGetInt64(value);
	stream->wanted = (MicroBatch){.min_distance = -INFINITY, .max_distance = INFINITY};
	forboth (qual, stream->plan->range_quals, bound, stream->bounds)
	{
		value = ExecEvalExprSwitchContext(lfirst(bound), context, &isnull);
		if (isnull)
			return false;
		stream->bound_values[foreach_current_index(qual)] = DatumGetFloat8(value);
		stream_narrow_range(&stream->wanted, lfirst_node(OpExpr, qual)->opfuncid,
							DatumGetFloat8(value));
	}
	return stream->rows_wanted > 0;
}

static void
prepare_sort(Stream *stream)
{
	TableRows *rows = stream->search->rows;
	EState *estate = rows->node->state;
	MemoryContext caller = MemoryContextSwitchTo(estate->es_query_cxt);
	TupleDesc desc = CreateTemplateTupleDesc(2);

	TupleDescInitEntry(desc, 1, NULL, FLOAT8OID, -1, 0);
	TupleDescInitEntry(desc, 2, NULL, TIDOID, -1, 0);
	stream->sort_input = ExecInitExtraTupleSlot(estate, desc, &TTSOpsVirtual);
	stream->sort_output = ExecInitExtraTupleSlot(estate, desc, &TTSOpsMinimalTuple);
	stream->distance = rows_compile(rows, stream->plan->distance);
	MemoryContextSwitchTo(caller);
}

/* As SQL compares: NaN is above infinity, and equal to itself. */
static bool
is_in_range(const Stream *stream, double distance, bool isnull)
{
	ListCell *cell;

	foreach (cell, stream->plan->range_quals)
	{
		Oid comparison = lfirst_node(OpExpr, cell)->opfuncid;
		int order =
			float8_cmp_internal(distance, stream->bound_values[foreach_current_index(cell)]);

		if (isnull || !(comparison == F_FLOAT8LT   ? order < 0
						: comparison == F_FLOAT8LE ? order <= 0
						: comparison == F_FLOAT8GT ? order > 0
												   : order >= 0))
			return false;
	}
	return true;
}

static bool
sort_row(void *arg, ItemPointer row)
{
	Stream *stream = arg;
	TableRows *rows = stream->search->rows;
	TupleTableSlot *slot = ExecClearTuple(stream->sort_input);

	CHECK_FOR_INTERRUPTS();
	if (stream->earlier != NULL && rowset_contains(stream->earlier, row))
		return true;
	if (!rows_pass_query(rows, row))
		return true;

	slot->tts_values[0] =
		ExecEvalExprSwitchContext(stream->distance, rows->context, &slot->tts_isnull[0]);
	if (!is_in_range(stream, DatumGetFloat8(slot->tts_values[0]), slot->tts_isnull[0]))
		return true;
	if (stream->only_unranked && !slot->tts_isnull[0] &&
		!isnan(DatumGetFloat8(slot->tts_values[0])))
		return true;
	slot->tts_values[1] = PointerGetDatum(row);
	slot->tts_isnull[1] = false;
	tuplesort_puttupleslot(stream->sort, ExecStoreVirtualTuple(slot));
	return --stream->sort_room > 0;
}

static bool
sort_index_row(void *arg, ItemPointer row)
{
	Stream *stream = arg;

	if (!rows_pass_shared(stream->search->rows, row))
		return true;
	stream->met_unranked = true;
	return sort_row(stream, row);
}

/* Sort the rows that have not been returned: all, or only those that have no distance. */
static void
start_sort(Stream *stream, bool only_unranked, bool all_tie)
{
	TableSearch *search = stream->search;
	AttrNumber columns[] = {1, 2};
	Oid operators[] = {Float8LessOperator, TIDLessOperator};
	Oid collations[] = {InvalidOid, InvalidOid};
	bool nulls_first[] = {false, false};
	bool bounded = stream->plan->facts.mode == SCAN_LIMIT;

	if (stream->distance == NULL)
		prepare_sort(stream);
	stream->sort = tuplesort_begin_heap(
		stream->sort_input->tts_tupleDescriptor, 2, columns, operators, collations, nulls_first,
		budget_sort_kb(search->facts->tables), NULL, TUPLESORT_ALLOWBOUNDED);
	if (bounded)
		tuplesort_set_bound(stream->sort, stream->rows_wanted);
	stream->only_unranked = only_unranked;
	stream->met_unranked = false;
	stream->sort_room = bounded && all_tie ? stream->rows_wanted : SEARCH_ALL_ROWS;

	if (only_unranked && space_pair_may_be_nan(search->space))
		rows_visit_matches(search->rows, sort_row, stream);
	else if (only_unranked && search->index != NULL)
	{
		search_unranked_rows(search->index, sort_index_row, stream);
		search->rows->cache->all_have_distance = !stream->met_unranked;
	}
	else
		rows_scan(search->rows, sort_row, stream);
	tuplesort_performsort(stream->sort);
	stream->phase = PHASE_SORT;
}

/* After a search that came back short: go on to the rows whose distance is NaN or NULL. */
static void
start_unranked(Stream *stream)
{
	TableSearch *search = stream->search;
	Vectors query;

	stream->phase = PHASE_DONE;
	if (stream->wanted.max_distance < INFINITY || stream->answer.has_every_row)
		return;
	batcher_read_query(stream->batcher, &query);
	if (!space_has_distance(search->space, &query))
		start_sort(stream, false, query.count == 0);
	else if (search->options.max_probes > 0)
		return;
	else if (space_pair_may_be_nan(search->space))
		start_sort(stream, true, false);
	else if (!search->rows->cache->all_have_distance)
		start_sort(stream, true, search->space->metric != METRIC_COSINE);
}

/* "k" is a double so that it cannot overflow. */
static void
start_search(Stream *stream, int depth, double k)
{
	double most = (double) budget_bytes(BUDGET_QUERIES) / (sizeof(Neighbor) * DEPTH_GROWTH);

	if (depth == MAX_DEPTHS || k > Max(most, ALWAYS_SEARCHED))
	{
		start_sort(stream, false, false);
		return;
	}
	stream->phase = PHASE_ANSWER;
	stream->depth = depth;
	stream->position = 0;
	stream->wanted.k = (int64) k;
	stream->answer = (Answer){0};
	if (stream->wanted.min_distance <= stream->wanted.max_distance)
		stream->answer = batcher_answer(stream->batcher, depth, &stream->wanted);
}

static void
start_query(Stream *stream)
{
	ScanMode mode = stream->plan->facts.mode;
	double k;

	stream->phase = PHASE_DONE;
	if (!evaluate_bounds(stream))
		return;
	batcher_start_query(stream->batcher);
	k = (double) stream->rows_wanted;
	start_search(stream, 0,
				 mode == SCAN_OPEN_ENDED ? k * JOIN_MARGIN : k + (mode == SCAN_WITH_TIES));
}

static void
move_past_answer(Stream *stream)
{
	bool complete = stream->answer.count < stream->wanted.k;

	if (stream->earlier == NULL && !complete)
		stream->earlier = rowset_create(MaxAllocSize);
	for (int64 i = 0; stream->earlier != NULL && i < stream->answer.count; i++)
		if (!rowset_add(stream->earlier, &stream->answer.neighbors[i].row))
			ereport(ERROR, errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
					errmsg("a batchivf scan has returned more rows than it can keep track of"));
	if (complete)
		start_unranked(stream);
	else
		start_search(stream, stream->depth + 1, (double) stream->wanted.k * DEPTH_GROWTH);
}

static bool
next_sorted(Stream *stream, Neighbor *next, bool *isnull)
{
	TupleTableSlot *slot = stream->sort_output;

	if (!tuplesort_gettupleslot(stream->sort, true, false, slot, NULL))
		return false;
	slot_getallattrs(slot);
	*isnull = slot->tts_isnull[0];
	next->distance = *isnull ? 0 : DatumGetFloat8(slot->tts_values[0]);
	next->row = *(ItemPointer) DatumGetPointer(slot->tts_values[1]);
	next->payload = NULL;
	return true;
}

/* The next row that has not come before.  After a deeper search it may be nearer than the last. */
static bool
next_unseen(Stream *stream, Neighbor *next, bool *isnull)
{
	while (stream->phase == PHASE_ANSWER)
	{
		MemoryContext caller;

		while (stream->position < stream->answer.count)
		{
			*next = stream->answer.neighbors[stream->position++];
			*isnull = false;
			if (is_in_range(stream, next->distance, false) &&
				(stream->earlier == NULL || !rowset_contains(stream->earlier, &next->row)))
				return true;
		}
		caller = MemoryContextSwitchTo(stream->context);
		move_past_answer(stream);
		MemoryContextSwitchTo(caller);
	}
	return stream->phase == PHASE_SORT && next_sorted(stream, next, isnull);
}

/* Past the LIMIT only ties count.  A nearer row, which the first search missed, comes too late. */
static bool
next_tie(Stream *stream, Neighbor *next, bool *isnull)
{
	while (next_unseen(stream, next, isnull))
	{
		int order = *isnull || stream->last_is_null
						? *isnull - stream->last_is_null
						: float8_cmp_internal(next->distance, stream->last_distance);

		if (order >= 0)
			return order == 0;
	}
	return false;
}

bool
stream_next(Stream *stream, Neighbor *next, bool *distance_is_null)
{
	ScanMode mode = stream->plan->facts.mode;
	bool found;

	if (stream->phase == PHASE_NEW)
	{
		MemoryContext caller = MemoryContextSwitchTo(stream->context);

		start_query(stream);
		MemoryContextSwitchTo(caller);
	}

	if (stream->returned < stream->rows_wanted || mode == SCAN_OPEN_ENDED)
		found = next_unseen(stream, next, distance_is_null);
	else
		found = mode == SCAN_WITH_TIES && next_tie(stream, next, distance_is_null);
	if (!found)
	{
		stream->phase = PHASE_DONE;
		return false;
	}
	stream->returned++;
	stream->last_distance = next->distance;
	stream->last_is_null = *distance_is_null;
	return true;
}
