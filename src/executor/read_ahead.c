/*
 * read_ahead.c
 *	  Executes BatchIvfReadAhead.  It returns its input's rows in order; the
 *	  searching is done by the scans, when the join or subquery first needs them.
 *
 * A join runs its inner side only for the row that the node returned last.  A
 * subquery may also be evaluated elsewhere in the plan, or later.  So its
 * parameters are compared with the current row, and if they differ its scans see
 * a buffer of one row with the true values.  A misplaced node costs only speed.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/relscan.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "compat.h"
#include "executor/node.h"
#include "executor/read_ahead.h"
#include "table/budget.h"

/* If the query may stop early, batches start small, so that little is read in vain. */
#define FIRST_BATCH 8
#define BATCH_GROWTH 2
#define MAX_BATCH 16384

/* Under a LIMIT, rows that may not be needed are at most one in this many of those read. */
#define RISKED_SHARE 3

#define MAX_BLOCK_BYTES ((Size) 16 * 1024 * 1024)

typedef struct BufferedRow
{
	ItemPointerData id; /* for WHERE CURRENT OF */
	NullableDatum columns[FLEXIBLE_ARRAY_MEMBER];
} BufferedRow;

typedef struct UsedParam
{
	int id;
	int16 length;
	bool by_value;
} UsedParam;

typedef struct WaitingScan
{
	void (*attach)(void *arg);
	void *arg;
} WaitingScan;

typedef struct Feed
{
	FeedPlan plan;
	ReadAhead *ahead;
	int *columns; /* of each used parameter; NULL if one has none */
	ExprState *guard;
	ExprContext *guard_context;
} Feed;

typedef struct ReadAheadNode
{
	CustomScanState node;
	List *feeds;
	bool every_row;
	ExprState *limit_count;
	ExprState *limit_offset;
	ScanState *table_scan; /* the input, if a cursor can stand on its rows */
	bool *detoasts;		   /* for each column: a scan reads it.  NULL before the first filling */
	TupleTableSlot *slot;
	MemoryContext context;

	BufferedRow **rows;
	int count;
	int current;
	int next_size;
	bool exhausted;
	int64 taken;  /* from the input, since the last rescan */
	int64 wanted; /* rows that the LIMIT has yet to get; PG_INT64_MAX without one */

	/* For EXPLAIN. */
	int64 rows_read;
	int64 fillings;
} ReadAheadNode;

/* EvalPlanQual runs a copy of the plan, whose parameters start with the original's values. */
static ReadAhead *
find_read_ahead(EState *estate, int self_param)
{
	ParamExecData *self = &estate->es_param_exec_vals[self_param];
	ReadAhead *ahead = (ReadAhead *) DatumGetPointer(self->value);

	if (ahead == NULL || ahead->estate != estate)
	{
		ahead = palloc0(sizeof(ReadAhead));
		ahead->estate = estate;
		self->value = PointerGetDatum(ahead);
	}
	return ahead;
}

void
read_ahead_await(EState *estate, int self_param, void (*attach)(void *arg), void *arg)
{
	ReadAhead *ahead = find_read_ahead(estate, self_param);
	WaitingScan *scan;

	if (ahead->lone_context != NULL)
	{
		attach(arg);
		return;
	}
	scan = palloc(sizeof(WaitingScan));
	*scan = (WaitingScan){attach, arg};
	ahead->waiting = lappend(ahead->waiting, scan);
}

ReadAhead *
read_ahead_attach(EState *estate, int self_param, const Bitmapset *params)
{
	ReadAhead *ahead = find_read_ahead(estate, self_param);
	Bitmapset *fresh = bms_intersect(params, ahead->params);
	ListCell *cell;

	foreach (cell, ahead->used_params)
		fresh = bms_del_member(fresh, ((UsedParam *) lfirst(cell))->id);
	for (int id = -1; (id = bms_next_member(fresh, id)) >= 0;)
	{
		UsedParam *param = palloc(sizeof(UsedParam));

		param->id = id;
		get_typlenbyval(list_nth_oid(estate->es_plannedstmt->paramExecTypes, id), &param->length,
						&param->by_value);
		ahead->used_params = lappend(ahead->used_params, param);
	}
	return ahead;
}

static const NullableDatum *
value_of(const ReadAhead *ahead, int row, int used_param)
{
	return &ahead->rows[row]->columns[ahead->columns[used_param]];
}

static bool
is_at_current_row(const ReadAhead *ahead)
{
	ListCell *cell;

	if (ahead->feed == NULL)
		return false;
	foreach (cell, ahead->used_params)
	{
		const UsedParam *param = lfirst(cell);
		const ParamExecData *actual = &ahead->estate->es_param_exec_vals[param->id];
		const NullableDatum *buffered =
			value_of(ahead, ahead->current, foreach_current_index(cell));

		if (actual->isnull != buffered->isnull ||
			(!actual->isnull && actual->value != buffered->value &&
			 !datum_image_eq(actual->value, buffered->value, param->by_value, param->length)))
			return false;
	}
	return true;
}

static BufferedRow *
make_row(int width)
{
	return palloc(offsetof(BufferedRow, columns) + width * sizeof(NullableDatum));
}

/* Give the scans a buffer of one row, which has the parameters' present values. */
static void
show_lone_row(ReadAhead *ahead)
{
	int width = list_length(ahead->used_params);
	MemoryContext caller;
	ListCell *cell;

	MemoryContextReset(ahead->lone_context);
	caller = MemoryContextSwitchTo(ahead->lone_context);
	ahead->rows = palloc(sizeof(BufferedRow *));
	ahead->rows[0] = make_row(width);
	ahead->columns = palloc(width * sizeof(int));
	foreach (cell, ahead->used_params)
	{
		const UsedParam *param = lfirst(cell);
		const ParamExecData *actual = &ahead->estate->es_param_exec_vals[param->id];
		int column = foreach_current_index(cell);

		ahead->columns[column] = column;
		ahead->rows[0]->columns[column] = (NullableDatum){actual->value, actual->isnull};
	}
	MemoryContextSwitchTo(caller);
	ahead->feed = NULL;
	ahead->batch = ++ahead->batches;
	ahead->count = 1;
	ahead->current = 0;
}

void
read_ahead_start_query(ReadAhead *ahead)
{
	if (ahead->is_subquery ? !is_at_current_row(ahead) : ahead->feed == NULL)
		show_lone_row(ahead);
}

static void
load_row(TupleTableSlot *slot, const BufferedRow *row)
{
	ExecClearTuple(slot);
	for (int i = 0; i < slot->tts_tupleDescriptor->natts; i++)
	{
		slot->tts_values[i] = row->columns[i].value;
		slot->tts_isnull[i] = row->columns[i].isnull;
	}
	ExecStoreVirtualTuple(slot);
}

bool
read_ahead_may_need(ReadAhead *ahead, int row)
{
	Feed *feed = ahead->feed;

	if (feed->guard == NULL)
		return true;
	load_row(feed->guard_context->ecxt_scantuple, ahead->rows[row]);
	return ExecQualAndReset(feed->guard, feed->guard_context);
}

void
read_ahead_select(ReadAhead *ahead, int row)
{
	ListCell *cell;

	foreach (cell, ahead->used_params)
	{
		ParamExecData *param = &ahead->estate->es_param_exec_vals[((UsedParam *) lfirst(cell))->id];
		const NullableDatum *value = value_of(ahead, row, foreach_current_index(cell));

		param->value = value->value;
		param->isnull = value->isnull;
	}
}

Plan *
read_ahead_make_plan(List *tlist, List *children, List *feeds, const RowDemand *demand)
{
	List *stored = NIL;
	List *guards = NIL;
	Plan *plan;
	ListCell *cell;

	foreach (cell, feeds)
	{
		const FeedPlan *feed = lfirst(cell);

		stored = lappend(stored, list_make4(makeBoolean(feed->is_subquery), makeInteger(feed->self),
											feed->params, feed->columns));
		guards = lappend(guards, feed->guard);
	}
	plan = pass_through_plan(&read_ahead_plan_methods, tlist, children,
							 list_make2(stored, makeBoolean(demand->every_row)));
	((CustomScan *) plan)->custom_exprs = list_make3(guards, demand->count, demand->offset);
	return plan;
}

static Feed *
begin_feed(PlanState *node, List *stored, List *guard, TupleDesc row_type)
{
	Feed *feed = palloc0(sizeof(Feed));
	ReadAhead *ahead;
	ListCell *cell;

	feed->plan = (FeedPlan){boolVal(linitial(stored)), intVal(lsecond(stored)), lthird(stored),
							lfourth(stored), guard};
	feed->guard = ExecInitQual(guard, node);
	feed->guard_context = CreateExprContext(node->state);
	feed->guard_context->ecxt_scantuple =
		ExecInitExtraTupleSlot(node->state, row_type, &TTSOpsVirtual);
	feed->ahead = ahead = find_read_ahead(node->state, feed->plan.self);
	if (ahead->lone_context != NULL)
		return feed;

	ahead->is_subquery = feed->plan.is_subquery;
	ahead->lone_context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf outer row", ALLOCSET_SMALL_SIZES);
	foreach (cell, feed->plan.params)
		ahead->params = bms_add_member(ahead->params, lfirst_int(cell));
	foreach (cell, ahead->waiting)
		((WaitingScan *) lfirst(cell))->attach(((WaitingScan *) lfirst(cell))->arg);
	return feed;
}

static ScanState *
find_table_scan(PlanState *input)
{
	while (IsA(input, ResultState) && outerPlanState(input) != NULL)
		input = outerPlanState(input);
	switch (nodeTag(input))
	{
		case T_SeqScanState:
		case T_SampleScanState:
		case T_IndexScanState:
		case T_IndexOnlyScanState:
		case T_BitmapHeapScanState:
		case T_TidScanState:
		case T_TidRangeScanState:
		case T_CustomScanState:
			return ((ScanState *) input)->ss_currentRelation != NULL ? (ScanState *) input : NULL;
		default:
			return NULL;
	}
}

static void
drop_rows(ReadAheadNode *state)
{
	ListCell *cell;

	foreach (cell, state->feeds)
	{
		Feed *feed = lfirst(cell);

		if (feed->ahead->feed == feed)
			feed->ahead->feed = NULL;
	}
	ExecClearTuple(state->node.ss.ss_ScanTupleSlot);
	state->count = 0;
	state->current = 0;
}

static void
start_over(ReadAheadNode *state)
{
	drop_rows(state);
	state->exhausted = false;
	state->taken = 0;
	state->next_size = state->every_row ? MAX_BATCH : FIRST_BATCH;
}

static void
begin(CustomScanState *node, EState *estate, int eflags)
{
	ReadAheadNode *state = (ReadAheadNode *) node;
	CustomScan *plan = (CustomScan *) node->ss.ps.plan;
	TupleDesc row_type = node->ss.ss_ScanTupleSlot->tts_tupleDescriptor;
	Size block = Min(budget_bytes(BUDGET_READ_AHEAD), MAX_BLOCK_BYTES);
	ListCell *stored;
	ListCell *guard;

	pass_through_begin(node, estate, eflags);
	forboth (stored, (List *) linitial(plan->custom_private), guard,
			 (List *) linitial(plan->custom_exprs))
		state->feeds = lappend(state->feeds,
							   begin_feed(&node->ss.ps, lfirst(stored), lfirst(guard), row_type));
	state->every_row = boolVal(lsecond(plan->custom_private));
	state->limit_count = ExecInitExpr(lsecond(plan->custom_exprs), &node->ss.ps);
	state->limit_offset = ExecInitExpr(lthird(plan->custom_exprs), &node->ss.ps);
	state->slot = ExecInitExtraTupleSlot(estate, row_type, &TTSOpsMinimalTuple);
	/* One large first block: it survives resets, and its untouched pages cost nothing. */
	state->context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf read-ahead", 0, block, block);

	/* WHERE CURRENT OF takes this node for the table's scan, which is ahead of the cursor. */
	state->table_scan = find_table_scan(linitial(node->custom_ps));
	if (state->table_scan != NULL)
		node->ss.ss_currentRelation = state->table_scan->ss_currentRelation;
	start_over(state);
}

static int
column_of(const FeedPlan *plan, int param_id)
{
	ListCell *param;
	ListCell *column;

	forboth (param, plan->params, column, plan->columns)
		if (lfirst_int(param) == param_id)
			return lfirst_int(column);
	return -1;
}

/* By the first filling, every scan has said which parameters it reads. */
static void
find_used_columns(ReadAheadNode *state)
{
	MemoryContext caller = MemoryContextSwitchTo(state->node.ss.ps.state->es_query_cxt);
	ListCell *cell;
	ListCell *used;

	state->detoasts = palloc0(state->slot->tts_tupleDescriptor->natts * sizeof(bool));
	foreach (cell, state->feeds)
	{
		Feed *feed = lfirst(cell);

		feed->columns = palloc(list_length(feed->ahead->used_params) * sizeof(int));
		foreach (used, feed->ahead->used_params)
		{
			const UsedParam *param = lfirst(used);
			int column = column_of(&feed->plan, param->id);

			if (column < 0)
			{
				feed->columns = NULL;
				break;
			}
			feed->columns[foreach_current_index(used)] = column;
			state->detoasts[column] = param->length == -1;
		}
	}
	MemoryContextSwitchTo(caller);
}

/* What the scans read is detoasted once, for them and the nodes above.  Adds to *bytes. */
static BufferedRow *
buffer_row(const ReadAheadNode *state, TupleTableSlot *input, Size *bytes)
{
	TupleTableSlot *slot = state->slot;
	ScanState *scan = state->table_scan;
	BufferedRow *row = make_row(slot->tts_tupleDescriptor->natts);
	MinimalTuple tuple = ExecCopySlotMinimalTuple(input);

	*bytes += GetMemoryChunkSpace(row) + tuple->t_len;
	slot_getallattrs(ExecStoreMinimalTuple(tuple, slot, false));
	for (int i = 0; i < slot->tts_tupleDescriptor->natts; i++)
	{
		NullableDatum *column = &row->columns[i];

		*column = (NullableDatum){slot->tts_values[i], slot->tts_isnull[i]};
		if (state->detoasts[i] && !column->isnull &&
			VARATT_IS_EXTENDED(DatumGetPointer(column->value)))
		{
			column->value = PointerGetDatum(PG_DETOAST_DATUM(column->value));
			*bytes += VARSIZE(DatumGetPointer(column->value));
		}
	}
	if (scan != NULL)
		row->id = IsA(scan, IndexOnlyScanState)
					  ? ((IndexOnlyScanState *) scan)->ioss_ScanDesc->xs_heaptid
					  : scan->ss_ScanTupleSlot->tts_tid;
	return row;
}

static int64
evaluate_limit(ReadAheadNode *state, ExprState *expression, int64 if_null)
{
	bool isnull = true;
	Datum value = 0;

	if (expression != NULL)
		value = ExecEvalExprSwitchContext(expression, state->node.ss.ps.ps_ExprContext, &isnull);
	return isnull ? if_null : DatumGetInt64(value);
}

/* The Limit node has refused negative values.  It cannot tell a Sort below us of its bound. */
static void
start_limit(ReadAheadNode *state)
{
	int64 count = evaluate_limit(state, state->limit_count, PG_INT64_MAX);
	int64 offset = evaluate_limit(state, state->limit_offset, 0);

	state->wanted = count + Min(offset, PG_INT64_MAX - count);
	if (state->limit_count != NULL && state->node.ss.ps.qual == NULL)
		ExecSetTupleBound(state->wanted < PG_INT64_MAX ? state->wanted : -1,
						  linitial(state->node.custom_ps));
}

/* As many rows as the LIMIT still wants are sure to be needed.  If few pass, risk a few more. */
static int
rows_to_read(const ReadAheadNode *state)
{
	int64 risked = state->node.ss.ps.qual != NULL ? state->taken / RISKED_SHARE : 0;

	return (int) Min(state->next_size, Max(state->wanted, Max(risked, 1)));
}

static void
fill(ReadAheadNode *state)
{
	PlanState *input = linitial(state->node.custom_ps);
	Size budget = budget_bytes(BUDGET_READ_AHEAD);
	Size bytes = 0;
	int size;

	if (state->detoasts == NULL)
		find_used_columns(state);
	if (state->taken == 0)
		start_limit(state);
	size = rows_to_read(state);
	MemoryContextReset(state->context);
	state->rows = MemoryContextAlloc(state->context, size * sizeof(BufferedRow *));
	while (state->count < size && bytes < budget)
	{
		TupleTableSlot *slot = ExecProcNode(input);
		MemoryContext caller;

		if (TupIsNull(slot))
		{
			state->exhausted = true;
			break;
		}
		caller = MemoryContextSwitchTo(state->context);
		state->rows[state->count++] = buffer_row(state, slot, &bytes);
		MemoryContextSwitchTo(caller);
	}
	state->next_size = Min(state->next_size * BATCH_GROWTH, MAX_BATCH);
	state->taken += state->count;
	state->rows_read += state->count;
	state->fillings += state->count > 0;
}

/* Scans that turn to other rows do not come back to this buffer, since their answers are gone. */
static void
feed_row(const ReadAheadNode *state, Feed *feed)
{
	ReadAhead *ahead = feed->ahead;

	if (state->current == 0)
	{
		ahead->feed = feed->columns != NULL ? feed : NULL;
		ahead->rows = state->rows;
		ahead->columns = feed->columns;
		ahead->count = state->count;
		ahead->batch = ++ahead->batches;
	}
	if (ahead->feed == feed)
		ahead->current = state->current;
}

static bool
next_row(ReadAheadNode *state)
{
	TupleTableSlot *slot = state->node.ss.ss_ScanTupleSlot;
	ListCell *cell;

	if (state->current + 1 < state->count)
		state->current++;
	else
	{
		drop_rows(state);
		if (!state->exhausted)
			fill(state);
		if (state->count == 0)
			return false;
	}
	foreach (cell, state->feeds)
		feed_row(state, lfirst(cell));
	load_row(slot, state->rows[state->current]);
	if (state->table_scan != NULL)
	{
		slot->tts_tid = state->rows[state->current]->id;
		slot->tts_tableOid = RelationGetRelid(state->node.ss.ss_currentRelation);
	}
	return true;
}

static TupleTableSlot *
execute(CustomScanState *node)
{
	ReadAheadNode *state = (ReadAheadNode *) node;
	ExprContext *context = node->ss.ps.ps_ExprContext;

	while (next_row(state))
	{
		CHECK_FOR_INTERRUPTS();
		context->ecxt_scantuple = node->ss.ss_ScanTupleSlot;
		if (ExecQualAndReset(node->ss.ps.qual, context))
		{
			state->wanted--;
			return node_project(node);
		}
		InstrCountFiltered1(node, 1);
	}
	return NULL;
}

/* A Sort keeps its rows over a rescan unless its bound has changed, and the LIMIT may have. */
static void
rescan(CustomScanState *node)
{
	ReadAheadNode *state = (ReadAheadNode *) node;

	start_over(state);
	if (state->limit_count != NULL)
		ExecSetTupleBound(-1, linitial(node->custom_ps));
	pass_through_rescan(node);
}

static void
explain(CustomScanState *node, List *ancestors, ExplainState *es)
{
	ReadAheadNode *state = (ReadAheadNode *) node;

	if (!es->analyze)
		return;
	ExplainPropertyInteger("Queries", NULL, state->rows_read, es);
	ExplainPropertyInteger("Batches", NULL, state->fillings, es);
}

static const CustomExecMethods exec_methods = {
	.CustomName = "BatchIvfReadAhead",
	.BeginCustomScan = begin,
	.ExecCustomScan = execute,
	.EndCustomScan = pass_through_end,
	.ReScanCustomScan = rescan,
	.ExplainCustomScan = explain,
};

static Node *
create_state(CustomScan *plan)
{
	return node_create_state(sizeof(ReadAheadNode), &exec_methods);
}

const CustomScanMethods read_ahead_plan_methods = {"BatchIvfReadAhead", create_state};
