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
#define FIRST_MATCHES 32 /* a power of 2 */

typedef struct KeptGroup
{
	uint32 hash;
	char *key;
	int key_length;
	QualCache *cache;
} KeptGroup;

static QualCache *
make_qual_cache(TableRows *rows)
{
	return MemoryContextAllocZero(rows->groups_context, sizeof(QualCache));
}

/* A group whose matches are collected at once never needs these sets. */
RowSet *
rows_refused(TableRows *rows)
{
	QualCache *cache = rows->cache;

	if (cache->refused == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(rows->groups_context);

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
	rows->groups_context = AllocSetContextCreate(CurrentMemoryContext, "batchivf qual caches",
												 ALLOCSET_START_SMALL_SIZES);
	compile_expressions(rows, plan, columns);
	rows->cache = make_qual_cache(rows);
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

void
rows_forget(TableRows *rows)
{
	MemoryContextReset(rows->groups_context);
	rows->groups = NULL;
	rows->params_changed = true;
	rows->cache = make_qual_cache(rows);
}

/* Groups are found by a hash of their key; of two that collide, the later one stays. */
void
rows_switch_group(TableRows *rows, const char *key, int key_length)
{
	uint32 hash = hash_bytes((const unsigned char *) key, key_length);
	KeptGroup *group;
	bool found;

	if (MemoryContextMemAllocated(rows->groups_context, false) > 2 * rows->set_bytes)
		rows_forget(rows);
	if (rows->groups == NULL)
	{
		HASHCTL control = {.keysize = sizeof(uint32),
						   .entrysize = sizeof(KeptGroup),
						   .hcxt = rows->groups_context};

		rows->groups =
			hash_create("batchivf groups", 16, &control, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	}

	group = hash_search(rows->groups, &hash, HASH_ENTER, &found);
	if (!found || group->key_length != key_length || memcmp(group->key, key, key_length) != 0)
	{
		group->cache = make_qual_cache(rows);
		group->key = memcpy(MemoryContextAlloc(rows->groups_context, key_length), key, key_length);
		group->key_length = key_length;
	}
	rows->cache = group->cache;
	rows->params_changed = true;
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

/* As an index scan fetches a row, but the page is pinned without the buffer mapping table. */
static bool
fetch_into(TableRows *rows, ItemPointer row, HeapTuple tuple, TupleTableSlot *slot)
{
	ItemPointerData version = *row;
	bool visible;

	if (rows->scanned != NULL && row_number(row) == row_number(&rows->scanned_id))
	{
		*tuple = *rows->scanned->base.tuple;
		ExecStoreBufferHeapTuple(tuple, slot, rows->scanned->buffer);
		slot->tts_tableOid = RelationGetRelid(rows->table);
		return true;
	}
	if (!BufferIsValid(rows->buffer) ||
		BufferGetBlockNumber(rows->buffer) != ItemPointerGetBlockNumber(row))
		pin_page(rows, ItemPointerGetBlockNumber(row));
	LockBuffer(rows->buffer, BUFFER_LOCK_SHARE);
	visible = heap_hot_search_buffer(&version, rows->table, rows->buffer, rows->snapshot, tuple,
									 NULL, true);
	LockBuffer(rows->buffer, BUFFER_LOCK_UNLOCK);
	if (!visible)
		return false;
	tuple->t_self = version;
	slot->tts_tableOid = RelationGetRelid(rows->table);
	ExecStoreBufferHeapTuple(tuple, slot, rows->buffer);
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
	}
	else
	{
		UpdateChangedParamSet(rows->plan_state, rows->shared_params);
		ExecReScan(rows->plan_state);
	}
	rows->roots_block = InvalidBlockNumber;
	subplans_note_change(&rows->stale_in_plan, rows->plan_state->subPlan, rows->shared_params);
}

static TupleTableSlot *
run_rows_plan(TableRows *rows)
{
	TupleTableSlot *result;

	if (rows->stale_in_plan == NIL)
		return ExecProcNode(rows->plan_state);
	subplans_enter(rows->stale_in_plan);
	result = ExecProcNode(rows->plan_state);
	subplans_leave(&rows->stale_in_plan);
	return result;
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

void
rows_scan(TableRows *rows, RowVisitor visit, void *arg)
{
	MemoryContext caller = MemoryContextSwitchTo(rows->node->state->es_query_cxt);

	start_rows_plan(rows);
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
	MemoryContext caller = MemoryContextSwitchTo(rows->groups_context);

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
	return (double) cache->match_count <= collection->most &&
		   (cache->matches != NULL || cache->mask != NULL);
}

bool
rows_try_to_collect(TableRows *rows, double most)
{
	QualCache *cache = rows->cache;

	if (cache->collected)
		return true;
	cache->match_count = 0;
	cache->matches =
		MemoryContextAlloc(rows->groups_context, FIRST_MATCHES * sizeof(ItemPointerData));
	rows_scan(rows, collect_match, &(Collection){rows, most});
	cache->collected = (double) cache->match_count <= most;
	if (cache->collected && cache->matches != NULL)
		sort_row_ids(cache->matches, cache->match_count);
	if (cache->collected)
		return true;

	if (cache->matches != NULL)
		pfree(cache->matches);
	if (cache->mask != NULL)
		rowset_free(cache->mask);
	cache->matches = NULL;
	cache->mask = NULL;
	return false;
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
