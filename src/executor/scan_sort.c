/*
 * scan_sort.c
 *	  Sorts (distance, row id, sort key) for the rows that pass a scan's conditions.
 */
#include "postgres.h"

#include <math.h>

#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/tuplesort.h"

#include "executor/scan_sort.h"
#include "search/answer.h"
#include "storage/row_number.h"

enum
{
	COLUMN_PLACE, /* see ranking_place */
	COLUMN_ROW,	  /* a row_number */
	COLUMN_DISTANCE,
	COLUMN_KEY /* only if that is not the distance */
};

struct RowSort
{
	TableSearch *search;
	Ranking *ranking;
	ExprState *distance;
	TupleTableSlot *input;
	TupleTableSlot *output;
	Tuplesortstate *state;
	SortRequest request;
	int64 count;

	/* While it is filled. */
	TableRows *rows;
	bool met_unranked;
	double tests_left; /* of the index's rows without a distance */
	bool prunes;
	Nearest nearest;
};

RowSort *
row_sort_begin(TableSearch *search, Ranking *ranking)
{
	RowSort *sort = palloc0(sizeof(RowSort));

	sort->search = search;
	sort->ranking = ranking;
	return sort;
}

void
row_sort_clear(RowSort *sort)
{
	if (sort->state != NULL)
	{
		ExecClearTuple(sort->output);
		tuplesort_end(sort->state);
	}
	sort->state = NULL;
}

static void
prepare(RowSort *sort)
{
	const ScanPlan *plan = sort->search->plan;
	EState *estate = sort->search->rows->node->state;
	MemoryContext caller = MemoryContextSwitchTo(estate->es_query_cxt);
	TupleDesc desc = CreateTemplateTupleDesc(COLUMN_KEY + (plan->order != NULL));

	TupleDescInitEntry(desc, COLUMN_PLACE + 1, NULL, INT8OID, -1, 0);
	TupleDescInitEntry(desc, COLUMN_ROW + 1, NULL, INT8OID, -1, 0);
	TupleDescInitEntry(desc, COLUMN_DISTANCE + 1, NULL, FLOAT8OID, -1, 0);
	if (plan->order != NULL)
		TupleDescInitEntry(desc, COLUMN_KEY + 1, NULL, exprType((Node *) plan->order), -1, 0);
	sort->input = ExecInitExtraTupleSlot(estate, desc, &TTSOpsVirtual);
	sort->output = ExecInitExtraTupleSlot(estate, desc, &TTSOpsMinimalTuple);
	sort->distance = rows_compile(sort->search->rows, plan->distance);
	MemoryContextSwitchTo(caller);
}

static void
open_sort(RowSort *sort)
{
	const ScanFacts *facts = sort->search->facts;
	AttrNumber columns[] = {COLUMN_KEY + 1, COLUMN_PLACE + 1, COLUMN_ROW + 1};
	Oid operators[] = {facts->order_operator, Int8LessOperator, Int8LessOperator};
	Oid collations[] = {InvalidOid, InvalidOid, InvalidOid};
	bool nulls_first[] = {facts->nulls_first, facts->nulls_first, false};
	int first = sort->search->plan->order == NULL;

	sort->state = tuplesort_begin_heap(
		sort->input->tts_tupleDescriptor, (int) lengthof(columns) - first, columns + first,
		operators + first, collations, nulls_first + first, budget_sort_kb(facts->tables), NULL,
		TUPLESORT_ALLOWBOUNDED | (sort->request.rereadable ? TUPLESORT_RANDOMACCESS : 0));
	sort->count = 0;
	if (!sort->request.with_ties && sort->request.wanted != SEARCH_ALL_ROWS)
		tuplesort_set_bound(sort->state, sort->request.wanted);
}

/* A bounded sort would drop ties, so rows that can be no tie are dropped before it. */
static bool
is_too_far(RowSort *sort, double distance)
{
	if (distance > sort->nearest.limit)
		return !ranking_ties(sort->ranking, distance, sort->nearest.limit);
	nearest_add(&sort->nearest, sort->request.wanted, (Neighbor){.distance = distance});
	return false;
}

static bool
add_row(void *arg, ItemPointer row)
{
	RowSort *sort = arg;
	const SortRequest *request = &sort->request;
	TupleTableSlot *slot = ExecClearTuple(sort->input);
	bool isnull;
	double distance;
	int kind;

	CHECK_FOR_INTERRUPTS();
	if ((request->excluded != NULL && rowset_contains(request->excluded, row)) ||
		!rows_pass_query(sort->rows, row))
		return true;
	distance =
		DatumGetFloat8(ExecEvalExprSwitchContext(sort->distance, sort->rows->context, &isnull));
	kind = isnull ? ROWS_NULL : isnan(distance) ? ROWS_NAN : ROWS_RANKED;
	if (!(request->kinds & kind) || !ranking_admits(sort->ranking, distance, isnull) ||
		(sort->prunes && kind == ROWS_RANKED && is_too_far(sort, distance)))
		return true;

	memset(slot->tts_isnull, isnull, slot->tts_tupleDescriptor->natts);
	slot->tts_values[COLUMN_DISTANCE] = Float8GetDatum(distance);
	slot->tts_values[COLUMN_PLACE] = Int64GetDatum(ranking_place(distance));
	slot->tts_values[COLUMN_ROW] = Int64GetDatum((int64) row_number(row));
	slot->tts_isnull[COLUMN_ROW] = false;
	if (sort->search->plan->order != NULL && !isnull)
		slot->tts_values[COLUMN_KEY] =
			ranking_key(sort->ranking, distance, &slot->tts_isnull[COLUMN_KEY]);
	tuplesort_puttupleslot(sort->state, ExecStoreVirtualTuple(slot));
	return ++sort->count < request->wanted || !request->all_tie || request->with_ties;
}

static bool
add_index_row(void *arg, ItemPointer row)
{
	RowSort *sort = arg;

	if (--sort->tests_left < 0)
		return false;
	if (!rows_peek_shared(sort->rows, row))
		return true;
	sort->met_unranked = true;
	return add_row(sort, row);
}

/*
 * Returns false, with the sort empty again, if the index has so many that the
 * rows plan is cheaper.
 */
static bool
fill_from_index(RowSort *sort, bool all)
{
	TableSearch *search = sort->search;
	const Selection *selection = index_quals_select(search->index_quals);

	sort->rows = search->rows;
	sort->met_unranked = false;
	sort->tests_left = table_search_tests_allowed(search);
	if (index_quals_suffice(search->index_quals) && search->plan->query_quals == NIL &&
		(selection->fixes_keys || !all))
		sort->tests_left = INFINITY;
	search_visit_rows(search->index, selection, all, add_index_row, sort);
	if (sort->tests_left >= 0)
	{
		search->rows->cache->all_have_distance = !sort->met_unranked;
		return true;
	}
	row_sort_clear(sort);
	sort->nearest = (Nearest){.limit = INFINITY};
	open_sort(sort);
	return false;
}

/* Can the index name the few rows that may pass?  If all tie, the table's first will do instead. */
static bool
index_narrows_rows(const RowSort *sort)
{
	const Selection *selection = index_quals_select(sort->search->index_quals);

	return selection != NULL && !sort->request.all_tie && !sort->search->rows->cache->collected &&
		   (selection->fixes_keys || !(sort->request.kinds & ROWS_RANKED));
}

void
row_sort_fill(RowSort *sort, const SortRequest *request)
{
	TableSearch *search = sort->search;
	int64 most_pruned = (int64) (budget_bytes(BUDGET_QUERIES) / (2 * sizeof(Neighbor)));

	if (sort->state != NULL && sort->request.rereadable && sort->request.kinds == request->kinds)
	{
		tuplesort_rescan(sort->state);
		return;
	}
	row_sort_clear(sort);
	if (sort->distance == NULL)
		prepare(sort);
	sort->request = *request;
	sort->prunes = request->with_ties && sort->ranking->usable && request->wanted <= most_pruned;
	sort->nearest = (Nearest){.limit = INFINITY};
	open_sort(sort);

	if (!(request->from_index || index_narrows_rows(sort)) ||
		!fill_from_index(sort, !request->from_index))
	{
		sort->rows = table_search_query_rows(search);

		/* A search may follow, which need not run the rows plan again. */
		if (request->from_index && sort->rows == search->rows &&
			!search->facts->shared.reads_whole_table)
			rows_collect(sort->rows);
		if (sort->rows->cache->collected || search->facts->volatile_filter)
			rows_visit_matches(sort->rows, add_row, sort);
		else
			rows_scan(sort->rows, add_row, sort);
	}
	tuplesort_performsort(sort->state);
}

bool
row_sort_is_empty(const RowSort *sort)
{
	return sort->count == 0;
}

bool
row_sort_next(RowSort *sort, Neighbor *next, bool *distance_is_null)
{
	TupleTableSlot *slot = sort->output;

	if (!tuplesort_gettupleslot(sort->state, true, false, slot, NULL))
		return false;
	slot_getsomeattrs(slot, COLUMN_DISTANCE + 1);
	*distance_is_null = slot->tts_isnull[COLUMN_DISTANCE];
	*next = (Neighbor){
		.distance = *distance_is_null ? 0 : DatumGetFloat8(slot->tts_values[COLUMN_DISTANCE]),
		.row = row_from_number(DatumGetInt64(slot->tts_values[COLUMN_ROW]))};
	return true;
}
