/*
 * table_rows.c
 *	  Fetches and tests a table's rows, and remembers which have passed.
 */
#include "postgres.h"

#include <float.h>

#include "access/heapam.h"
#include "access/tableam.h"
#include "access/visibilitymap.h"
#include "common/hashfn.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "pgstat.h"
#include "storage/bufmgr.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "storage/row_number.h"
#include "table/hashed_subplans.h"
#include "table/table_rows.h"

#define MIN_SET_BYTES 4096

/* A group whose matches are collected at once never needs these sets. */
RowSet *
rows_refused(TableRows *rows)
{
	QualCache *cache = rows->cache;

	if (cache->refused == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(rows->cache->context);

		cache->refused = rowset_create(rows->set_bytes);
		if (rows->shared_quals != NULL)
			cache->passed = rowset_create(rows->set_bytes);
		MemoryContextSwitchTo(caller);
	}
	return cache->refused;
}

/*
 * Expressions are compiled for the kind of slot that their node scans, which
 * for a custom scan is a virtual one.  Ours read the table's slot instead.
 */
static void
expect_any_slot(PlanState *node, bool any)
{
	node->scanopsfixed = !any;
}

ExprState *
rows_compile(TableRows *rows, Expr *expression)
{
	ExprState *state;

	expect_any_slot(rows->node, true);
	state = ExecInitExpr(expression, rows->node);
	expect_any_slot(rows->node, false);
	return state;
}

static void
compile_expressions(TableRows *rows, const ScanPlan *plan, List *columns)
{
	PlanState *node = rows->node;
	TupleTableSlot *result =
		ExecInitExtraTupleSlot(node->state, ExecTypeFromTL(columns), &TTSOpsVirtual);
	int earlier_subplans = list_length(node->subPlan);
	ListCell *cell;

	expect_any_slot(node, true);
	rows->query_quals = ExecInitQual(plan->query_quals, node);
	rows->query_subplans = list_copy_tail(node->subPlan, earlier_subplans);
	rows->query_params = scan_plan_add_params(NULL, (Node *) plan->query_quals);
	foreach (cell, rows->query_subplans)
		rows->query_params = bms_add_members(
			rows->query_params, lfirst_node(SubPlanState, cell)->planstate->plan->extParam);

	/* Those that a subquery's call sets for itself hold no value between calls. */
	foreach (cell, rows->query_subplans)
	{
		const SubPlan *call = lfirst_node(SubPlanState, cell)->subplan;
		ListCell *param;

		foreach (param, list_concat_copy(call->parParam, call->paramIds))
			rows->query_params = bms_del_member(rows->query_params, lfirst_int(param));
	}
	rows->shared_quals = ExecInitQual(plan->shared_quals, node);
	rows->vector = ExecInitExpr(plan->vector, node);
	rows->columns = ExecBuildProjectionInfo(columns, rows->context, result, node,
											RelationGetDescr(rows->table));
	expect_any_slot(node, false);
}

TableRows *
rows_begin(CustomScanState *node, const ScanPlan *plan, Plan *rows_plan, const Space *space,
		   List *columns)
{
	EState *estate = node->ss.ps.state;
	TableRows *rows = palloc0(sizeof(TableRows));

	rows->node = &node->ss.ps;
	rows->table = node->ss.ss_currentRelation;
	rows->snapshot = estate->es_snapshot;
	rows->space = space;
	rows->set_bytes = Max(budget_bytes(BUDGET_ROW_SET) / plan->facts.tables, MIN_SET_BYTES);
	rows->plan = rows_plan;
	rows->shared_params = rows->plan->extParam;
	recent_init(&rows->recent, rows->table);
	rows->row_slot = table_slot_create(rows->table, &estate->es_tupleTable);
	rows->vector_slot = table_slot_create(rows->table, &estate->es_tupleTable);
	rows->context = CreateExprContext(estate);
	rows->context->ecxt_scantuple = rows->row_slot;
	rows->caches = qual_caches_create(2 * rows->set_bytes);
	compile_expressions(rows, plan, columns);
	rows->cache = qual_caches_forget(rows->caches);
	return rows;
}

void
rows_end(TableRows *rows)
{
	if (rows->plan_state != NULL)
		ExecEndNode(rows->plan_state);
	if (BufferIsValid(rows->visibility_map))
		ReleaseBuffer(rows->visibility_map);
	ExecClearTuple(rows->row_slot);
	ExecClearTuple(rows->vector_slot);
	if (BufferIsValid(rows->buffer))
		ReleaseBuffer(rows->buffer);
}

/* The rows plan may point to the old values, so a paused collection cannot go on. */
static void
switch_cache(TableRows *rows, QualCache *cache)
{
	rows->cache = cache;
	rows->paused = NULL;
	rows->params_changed = true;
}

void
rows_forget(TableRows *rows)
{
	switch_cache(rows, qual_caches_forget(rows->caches));
}

void
rows_switch_group(TableRows *rows, const char *key, int key_length)
{
	switch_cache(rows, qual_caches_switch_group(rows->caches, key, key_length));
}

void
rows_name_group(TableRows *rows, const char *key, int key_length)
{
	rows->cache = qual_caches_name_group(rows->caches, key, key_length);
	rows->paused = NULL;
}

void
rows_switch_step(TableRows *rows, int step)
{
	rows->cache = qual_caches_switch_step(rows->caches, step);
	rows->paused = NULL;
}

bool
rows_prefetch(TableRows *rows, ItemPointer row, bool late)
{
	BlockNumber block = ItemPointerGetBlockNumber(row);
	Size item = SizeOfPageHeaderData + (ItemPointerGetOffsetNumber(row) - 1) * sizeof(ItemIdData);

	if (late)
		recent_prefetch_item(&rows->recent, block, item);
	else
	{
		if (recent_read_ahead(&rows->recent, block))
			read_queue_add(&rows->reads, GetMemoryChunkContext(rows), block);
		recent_prefetch(&rows->recent, block, item, 1);
	}
	return rows->recent.cold > 0 && read_queue_has_room(&rows->reads);
}

static void
pin_page(TableRows *rows, BlockNumber block)
{
	if (BufferIsValid(rows->buffer))
		ReleaseBuffer(rows->buffer);
	rows->buffer = recent_pin(&rows->recent, block);
	if (BufferIsValid(rows->buffer))
		return;
	read_queue_need(&rows->reads, rows->table, NULL, block);
	rows->buffer = ReadBuffer(rows->table, block);
	recent_remember(&rows->recent, block, rows->buffer, false);
	heap_page_prune_opt(rows->table, rows->buffer);
}

/* As an index scan finds a row, but the page is pinned without the buffer mapping table. */
static bool
find_version(TableRows *rows, ItemPointer row)
{
	ItemPointerData version = *row;
	bool visible;

	/* The pin keeps the last one in its place. */
	if (row_number(row) == row_number(&rows->found_id))
		return true;
	rows->found_id = (ItemPointerData){0};
	if (!BufferIsValid(rows->buffer) ||
		BufferGetBlockNumber(rows->buffer) != ItemPointerGetBlockNumber(row))
		pin_page(rows, ItemPointerGetBlockNumber(row));
	LockBuffer(rows->buffer, BUFFER_LOCK_SHARE);
	visible = heap_hot_search_buffer(&version, rows->table, rows->buffer, rows->snapshot,
									 &rows->found, NULL, true);
	LockBuffer(rows->buffer, BUFFER_LOCK_UNLOCK);
	rows->found.t_self = version;
	if (visible)
		rows->found_id = *row;
	return visible;
}

static bool
fetch_into(TableRows *rows, ItemPointer row, HeapTuple tuple, TupleTableSlot *slot)
{
	bool is_scanned = rows->scanned != NULL && row_number(row) == row_number(&rows->scanned_id);

	if (!is_scanned && !find_version(rows, row))
		return false;
	*tuple = is_scanned ? *rows->scanned->base.tuple : rows->found;
	ExecStoreBufferHeapTuple(tuple, slot, is_scanned ? rows->scanned->buffer : rows->buffer);
	slot->tts_tableOid = RelationGetRelid(rows->table);
	return true;
}

bool
rows_fetch(TableRows *rows, ItemPointer row)
{
	ResetExprContext(rows->context);
	return fetch_into(rows, row, &rows->row_tuple, rows->row_slot);
}

/* Returns true, and sets *passes, if the QualCache knows whether the row passes. */
static bool
look_up_cached(TableRows *rows, ItemPointer row, bool *passes)
{
	QualCache *cache = rows->cache;

	if (cache->mask != NULL)
	{
		*passes = rowset_contains(cache->mask, row);
		return true;
	}
	*passes = cache->passed != NULL && rowset_contains(cache->passed, row);
	return *passes || rowset_contains(rows_refused(rows), row);
}

void
rows_switch_query(TableRows *rows, Bitmapset *params)
{
	subplans_note_change(&rows->stale_in_quals, rows->query_subplans, params);
}

static bool
evaluate(TableRows *rows, ExprState *quals)
{
	bool passes;

	if (rows->node->subPlan == NIL)
		return ExecQual(quals, rows->context);
	if (rows->params_changed)
		subplans_note_change(&rows->stale_in_quals, rows->node->subPlan, rows->shared_params);
	rows->params_changed = false;
	subplans_enter(rows->stale_in_quals);
	passes = ExecQual(quals, rows->context);
	subplans_leave(&rows->stale_in_quals);
	return passes;
}

static bool
test_shared(TableRows *rows, ItemPointer row)
{
	QualCache *cache = rows->cache;
	RowSet *memory;
	bool passes;

	passes = rows_fetch(rows, row);
	cache->dead += !passes;
	passes = passes && evaluate(rows, rows->shared_quals);
	memory = passes ? cache->passed : rows_refused(rows);
	if (memory != NULL)
	{
		rowset_add(memory, row);
		cache->tested++;
	}
	return passes;
}

bool
rows_pass_shared(TableRows *rows, ItemPointer row)
{
	bool passes;

	if (rows->shared_quals == NULL &&
		VM_ALL_VISIBLE(rows->table, ItemPointerGetBlockNumber(row), &rows->visibility_map))
		return true;
	return look_up_cached(rows, row, &passes) ? passes : test_shared(rows, row);
}

bool
rows_peek_shared(TableRows *rows, ItemPointer row)
{
	bool passes;

	if (look_up_cached(rows, row, &passes))
		return passes;
	return rows_fetch(rows, row) && evaluate(rows, rows->shared_quals);
}

RowTest
rows_test_all(TableRows *rows, ItemPointer row)
{
	bool passes;

	if (look_up_cached(rows, row, &passes) ? !passes || !rows_fetch(rows, row)
										   : !test_shared(rows, row))
		return ROW_FAILS_SHARED;
	return evaluate(rows, rows->query_quals) ? ROW_PASSES : ROW_FAILS_QUERY;
}

bool
rows_pass_query(TableRows *rows, ItemPointer row)
{
	return rows_fetch(rows, row) && evaluate(rows, rows->query_quals);
}

TupleTableSlot *
rows_project(TableRows *rows)
{
	return ExecProject(rows->columns);
}

/* The vector has a slot of its own, since other rows may be tested while the value points into the
 * page. */
bool
rows_read_vector(TableRows *rows, ItemPointer row, Vectors *value)
{
	Datum datum;
	bool isnull;

	if (!fetch_into(rows, row, &rows->vector_tuple, rows->vector_slot))
		return false;
	rows->context->ecxt_scantuple = rows->vector_slot;
	datum = ExecEvalExpr(rows->vector, rows->context, &isnull);
	rows->context->ecxt_scantuple = rows->row_slot;

	*value = (Vectors){0};
	if (!isnull)
		space_read_packed(rows->space, datum, value);
	return true;
}

/* A position that holds no visible row, or not the root of one, is left out of the sample. */
void
rows_visit_sample(TableRows *rows, int count, double table_rows, RowVisitor visit, void *arg)
{
	BlockNumber blocks = RelationGetNumberOfBlocks(rows->table);
	uint32 per_block = (uint32) Min(table_rows / Max(blocks, 1) + 1, MaxHeapTuplesPerPage);

	for (uint32 i = 0; blocks > 0 && i < (uint32) count; i++)
	{
		ItemPointerData row;

		ItemPointerSet(&row, (uint64) blocks * i / count, 1 + murmurhash32(i) % per_block);
		if (rows_fetch(rows, &row) && !visit(arg, &row))
			break;
	}
}

typedef struct Sample
{
	TableRows *rows;
	int visible;
	int passed;
} Sample;

static bool
test_sampled(void *arg, ItemPointer row)
{
	Sample *sample = arg;

	sample->visible++;
	sample->passed += rows_pass_shared(sample->rows, row);
	return true;
}

void
rows_sample(TableRows *rows, int count, double table_rows)
{
	Sample sample = {rows};

	rows_visit_sample(rows, count, table_rows, test_sampled, &sample);
	rows->cache->sampled_selectivity = (sample.passed + 0.5) / (sample.visible + 1);
}
