/*
 * rows_plan.c
 *	  Runs a table's rows plan, and collects its matches; see table_rows.h.
 */
#include "postgres.h"

#include <float.h>

#include "access/heapam.h"
#include "access/tableam.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"

#include "storage/row_number.h"
#include "table/hashed_subplans.h"
#include "table/table_rows.h"

#define FIRST_MATCHES 32 /* a power of 2 */

/* The id under which indexes know the row that a scan of the table has just returned. */
static ItemPointerData
root_of(TableRows *rows, TupleTableSlot *slot)
{
	BufferHeapTupleTableSlot *scanned = (BufferHeapTupleTableSlot *) slot;
	ItemPointerData row = slot->tts_tid;
	BlockNumber block = ItemPointerGetBlockNumber(&row);
	bool heap_only;

	Assert(TTS_IS_BUFFERTUPLE(slot));
	heap_only = HeapTupleIsHeapOnly(scanned->base.tuple);
	if (heap_only && block != rows->roots_block)
	{
		LockBuffer(scanned->buffer, BUFFER_LOCK_SHARE);
		heap_get_root_tuples(BufferGetPage(scanned->buffer), rows->roots);
		LockBuffer(scanned->buffer, BUFFER_LOCK_UNLOCK);
		rows->roots_block = block;
	}
	if (heap_only)
		ItemPointerSetOffsetNumber(&row, rows->roots[ItemPointerGetOffsetNumber(&row) - 1]);
	return row;
}

/* Most searches never run the rows plan, so it is set up on first use. */
static void
start_rows_plan(TableRows *rows)
{
	CustomScanState *node = (CustomScanState *) rows->node;
	EState *estate = rows->node->state;

	if (rows->plan_state == NULL)
	{
		rows->roots = palloc(MaxHeapTuplesPerPage * sizeof(OffsetNumber));
		rows->plan_state = ExecInitNode(rows->plan, estate, 0);
		node->custom_ps = lappend(node->custom_ps, rows->plan_state);
		subplans_watch_for_empty(rows->plan_state, &rows->plan_is_spent);
	}
	else
	{
		UpdateChangedParamSet(rows->plan_state, rows->shared_params);
		ExecReScan(rows->plan_state);
	}
	rows->roots_block = InvalidBlockNumber;
	rows->plan_is_spent = false;
	rows->paused = NULL;
	subplans_note_change(&rows->stale_in_plan, rows->plan_state->subPlan, rows->shared_params);
}

static TupleTableSlot *
run_rows_plan(TableRows *rows)
{
	TupleTableSlot *result;

	if (rows->stale_in_plan == NIL)
		result = ExecProcNode(rows->plan_state);
	else
	{
		subplans_enter(rows->stale_in_plan);
		result = ExecProcNode(rows->plan_state);
		subplans_leave(&rows->stale_in_plan);
	}
	return rows->plan_is_spent ? NULL : result;
}

void
rows_start_scan(TableRows *rows)
{
	MemoryContext caller = MemoryContextSwitchTo(rows->node->state->es_query_cxt);

	start_rows_plan(rows);
	MemoryContextSwitchTo(caller);
}

bool
rows_fetch_next(TableRows *rows, TableRows *source)
{
	TupleTableSlot *result = run_rows_plan(source);
	BufferHeapTupleTableSlot *scanned =
		(BufferHeapTupleTableSlot *) ((ScanState *) source->plan_state)->ss_ScanTupleSlot;

	if (TupIsNull(result))
		return false;
	ResetExprContext(rows->context);

	/* A recheck's row is a version that the snapshot does not see, and is in no scan's slot. */
	if (rows->node->state->es_epq_active != NULL)
	{
		slot_getsomeattrs(result, 1);
		return table_tuple_fetch_row_version(rows->table,
											 (ItemPointer) DatumGetPointer(result->tts_values[0]),
											 SnapshotAny, rows->row_slot);
	}
	rows->row_tuple = *scanned->base.tuple;
	rows->row_slot->tts_tableOid = RelationGetRelid(rows->table);
	ExecStoreBufferHeapTuple(&rows->row_tuple, rows->row_slot, scanned->buffer);
	return true;
}

/* Visit the rows plan's rows from where it stands. */
static void
continue_scan(TableRows *rows, RowVisitor visit, void *arg)
{
	MemoryContext caller = MemoryContextSwitchTo(rows->node->state->es_query_cxt);

	for (bool wants_more = true; wants_more;)
	{
		TupleTableSlot *result = run_rows_plan(rows);
		ItemPointerData row;

		if (TupIsNull(result))
			break;
		result = ((ScanState *) rows->plan_state)->ss_ScanTupleSlot;
		rows->scanned = (BufferHeapTupleTableSlot *) result;
		rows->scanned_id = row = root_of(rows, result);
		MemoryContextSwitchTo(caller);
		wants_more = visit(arg, &row);
		rows->scanned = NULL;
		MemoryContextSwitchTo(rows->node->state->es_query_cxt);
	}
	MemoryContextSwitchTo(caller);
}

static bool
can_narrow_wider(const TableRows *rows)
{
	return rows->wider != NULL && rows->wider->cache->matches != NULL &&
		   (double) rows->wider->cache->match_count <= rows->most_wider_matches;
}

void
rows_scan(TableRows *rows, RowVisitor visit, void *arg)
{
	if (!can_narrow_wider(rows))
	{
		rows_start_scan(rows);
		continue_scan(rows, visit, arg);
		return;
	}
	for (int64 i = 0; i < rows->wider->cache->match_count; i++)
	{
		ItemPointer row = &rows->wider->cache->matches[i];

		CHECK_FOR_INTERRUPTS();
		if (rows_pass_query(rows->wider, row) && !visit(arg, row))
			break;
	}
}

#define ST_SORT sort_row_ids
#define ST_ELEMENT_TYPE ItemPointerData
#define ST_COMPARE(a, b) ((row_number(a) > row_number(b)) - (row_number(a) < row_number(b)))
#define ST_CHECK_FOR_INTERRUPTS
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

typedef struct Collection
{
	TableRows *rows;
	double most;
	RowVisitor visit; /* or NULL */
	void *arg;
} Collection;

/* Leaves the mask NULL if it outgrows its memory. */
static void
add_to_mask(QualCache *cache, ItemPointer row)
{
	if (cache->mask != NULL && !rowset_add(cache->mask, row))
	{
		rowset_free(cache->mask);
		cache->mask = NULL;
	}
}

static void
mask_from_matches(TableRows *rows)
{
	QualCache *cache = rows->cache;
	MemoryContext caller = MemoryContextSwitchTo(rows->cache->context);

	cache->mask = rowset_create(rows->set_bytes);
	for (int64 i = 0; i < cache->match_count && cache->mask != NULL; i++)
		add_to_mask(cache, &cache->matches[i]);
	MemoryContextSwitchTo(caller);
}

/* Matches go into an array that doubles and, once that is too large, into the denser mask. */
static bool
collect_match(void *arg, ItemPointer row)
{
	const Collection *collection = arg;
	TableRows *rows = collection->rows;
	QualCache *cache = rows->cache;
	int64 count = cache->match_count;

	if (cache->matches != NULL && count >= FIRST_MATCHES && (count & (count - 1)) == 0)
	{
		Size bytes = 2 * count * sizeof(ItemPointerData);

		if (bytes <= rows->set_bytes)
			cache->matches = repalloc_huge(cache->matches, bytes);
		else
		{
			mask_from_matches(rows);
			pfree(cache->matches);
			cache->matches = NULL;
		}
	}

	if (cache->matches != NULL)
		cache->matches[count] = *row;
	else
		add_to_mask(cache, row);
	cache->match_count++;
	if (collection->visit != NULL)
		return collection->visit(collection->arg, row);
	return (double) cache->match_count <= collection->most &&
		   (cache->matches != NULL || cache->mask != NULL);
}

/* A collection that gives up is paused, so that a later one reads no row again. */
static bool
collect(Collection collection)
{
	TableRows *rows = collection.rows;
	QualCache *cache = rows->cache;
	double most = collection.most;

	if (cache->collected || (double) cache->match_count > most)
		return (double) cache->match_count <= most;
	if (rows->paused == cache)
	{
		cache->matches = rows->paused_matches;
		rows->paused = NULL;
		continue_scan(rows, collect_match, &collection);
	}
	else
	{
		cache->match_count = 0;
		cache->matches =
			MemoryContextAlloc(cache->context, FIRST_MATCHES * sizeof(ItemPointerData));
		rows_scan(rows, collect_match, &collection);
	}

	cache->collected = (double) cache->match_count <= most;
	if (cache->collected && cache->matches != NULL)
		sort_row_ids(cache->matches, cache->match_count);
	if (cache->collected)
		return true;

	if (cache->matches != NULL && !can_narrow_wider(rows))
	{
		rows->paused = cache;
		rows->paused_matches = cache->matches;
	}
	if (cache->mask != NULL)
		rowset_free(cache->mask);
	cache->matches = NULL;
	cache->mask = NULL;
	return false;
}

bool
rows_try_to_collect(TableRows *rows, double most)
{
	return collect((Collection){rows, most});
}

void
rows_collect(TableRows *rows)
{
	rows_try_to_collect(rows, DBL_MAX);
}

const RowSet *
rows_mask(TableRows *rows)
{
	rows_collect(rows);
	if (rows->cache->mask == NULL && rows->cache->matches != NULL)
		mask_from_matches(rows);
	return rows->cache->mask;
}

void
rows_visit_matches(TableRows *rows, RowVisitor visit, void *arg)
{
	QualCache *cache = rows->cache;

	rows_collect(rows);
	if (cache->matches == NULL)
	{
		rows_scan(rows, visit, arg);
		return;
	}
	for (int64 i = 0; i < cache->match_count && visit(arg, &cache->matches[i]); i++)
		CHECK_FOR_INTERRUPTS();
}

void
rows_visit_all_matches(TableRows *rows, RowVisitor visit, void *arg)
{
	if (rows->cache->collected || rows->paused == rows->cache)
		rows_visit_matches(rows, visit, arg);
	else
		collect((Collection){rows, DBL_MAX, visit, arg});
}
