/*
 * read_ahead.c
 *	  Executes BatchIvfReadAhead.  It returns its input's rows unchanged and in
 *	  order; the searching is done by the scans, when the join first needs them.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "executor/executor.h"
#include "utils/memutils.h"

#include "compat.h"
#include "executor/node.h"
#include "executor/read_ahead.h"
#include "table/budget.h"

/* If the query may stop early, batches start small, so that little is read in vain. */
#define FIRST_BATCH 8
#define BATCH_GROWTH 2
#define MAX_BATCH 16384

#define MAX_BLOCK_BYTES ((Size) 16 * 1024 * 1024)

static void *
plan_item(const ReadAhead *ahead, int item)
{
	return list_nth(((CustomScan *) ahead->node.ss.ps.plan)->custom_private, item);
}

static void
start_over(ReadAhead *ahead)
{
	ahead->count = 0;
	ahead->current = 0;
	ahead->exhausted = false;
	ahead->next_size = boolVal(plan_item(ahead, READ_AHEAD_EAGER)) ? MAX_BATCH : FIRST_BATCH;
}

static void
begin(CustomScanState *node, EState *estate, int eflags)
{
	ReadAhead *ahead = (ReadAhead *) node;
	List *params = plan_item(ahead, READ_AHEAD_PARAMS);
	Size block = Min(budget_bytes(BUDGET_READ_AHEAD), MAX_BLOCK_BYTES);
	ListCell *cell;

	pass_through_begin(node, estate, eflags);
	ahead->slot = ExecInitExtraTupleSlot(estate, node->ss.ss_ScanTupleSlot->tts_tupleDescriptor,
										 &TTSOpsMinimalTuple);
	foreach (cell, params)
		ahead->params = bms_add_member(ahead->params, lfirst_int(cell));
	ahead->used_params = palloc(list_length(params) * sizeof(int));
	ahead->used_columns = palloc(list_length(params) * sizeof(int));
	/* One large first block: it survives resets, and its untouched pages cost nothing. */
	ahead->context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf read-ahead", 0, block, block);
	start_over(ahead);

	/* A join starts its outer side first, so this comes before the scans look. */
	estate->es_param_exec_vals[intVal(plan_item(ahead, READ_AHEAD_SELF))].value =
		PointerGetDatum(ahead);
}

ReadAhead *
read_ahead_attach(EState *estate, int self_param, const Bitmapset *params)
{
	ReadAhead *ahead = (ReadAhead *) DatumGetPointer(estate->es_param_exec_vals[self_param].value);
	ListCell *param;
	ListCell *column;

	if (ahead == NULL || ahead->node.ss.ps.state != estate)
		return NULL;
	forboth (param, (List *) plan_item(ahead, READ_AHEAD_PARAMS), column,
			 (List *) plan_item(ahead, READ_AHEAD_COLUMNS))
	{
		bool is_new = bms_is_member(lfirst_int(param), params);

		for (int i = 0; i < ahead->used_count; i++)
			is_new = is_new && ahead->used_params[i] != lfirst_int(param);
		if (is_new)
		{
			ahead->used_params[ahead->used_count] = lfirst_int(param);
			ahead->used_columns[ahead->used_count++] = lfirst_int(column);
		}
	}
	return ahead;
}

static Form_pg_attribute
column_type(const ReadAhead *ahead, int column)
{
	return TupleDescAttr(ahead->node.ss.ss_ScanTupleSlot->tts_tupleDescriptor, column);
}

/* What the scans read is detoasted once for all of them.  Adds the memory taken to *bytes. */
static BufferedRow *
buffer_row(const ReadAhead *ahead, TupleTableSlot *input, Size *bytes)
{
	Size size = offsetof(BufferedRow, params) + ahead->used_count * sizeof(NullableDatum);
	BufferedRow *row = palloc(size);

	row->tuple = ExecCopySlotMinimalTuple(input);
	*bytes += size + row->tuple->t_len;
	ExecStoreMinimalTuple(row->tuple, ahead->slot, false);
	for (int i = 0; i < ahead->used_count; i++)
	{
		NullableDatum *param = &row->params[i];
		int column = ahead->used_columns[i];

		param->value = slot_getattr(ahead->slot, column + 1, &param->isnull);
		if (!param->isnull && column_type(ahead, column)->attlen == -1 &&
			VARATT_IS_EXTENDED(DatumGetPointer(param->value)))
		{
			param->value = PointerGetDatum(PG_DETOAST_DATUM(param->value));
			*bytes += VARSIZE(DatumGetPointer(param->value));
		}
	}
	return row;
}

static void
fill(ReadAhead *ahead)
{
	PlanState *input = linitial(ahead->node.custom_ps);
	Size budget = budget_bytes(BUDGET_READ_AHEAD);
	Size bytes = 0;

	MemoryContextReset(ahead->context);
	ahead->rows = MemoryContextAlloc(ahead->context, ahead->next_size * sizeof(BufferedRow *));
	ahead->count = 0;
	ahead->current = 0;
	while (ahead->count < ahead->next_size && bytes < budget)
	{
		TupleTableSlot *slot = ExecProcNode(input);
		MemoryContext caller;

		if (TupIsNull(slot))
		{
			ahead->exhausted = true;
			break;
		}
		caller = MemoryContextSwitchTo(ahead->context);
		ahead->rows[ahead->count++] = buffer_row(ahead, slot, &bytes);
		MemoryContextSwitchTo(caller);
	}
	ahead->next_size = Min(ahead->next_size * BATCH_GROWTH, MAX_BATCH);
	ahead->rows_read += ahead->count;
	ahead->batch += ahead->count > 0;
}

static TupleTableSlot *
execute(CustomScanState *node)
{
	ReadAhead *ahead = (ReadAhead *) node;
	const BufferedRow *row;

	if (ahead->current + 1 < ahead->count)
		ahead->current++;
	else if (ahead->exhausted)
		return NULL;
	else
		fill(ahead);
	if (ahead->count == 0)
		return NULL;

	/* Return the detoasted values, so that the nodes above need not detoast them again. */
	row = ahead->rows[ahead->current];
	slot_getallattrs(ExecStoreMinimalTuple(row->tuple, ahead->slot, false));
	for (int i = 0; i < ahead->used_count; i++)
		ahead->slot->tts_values[ahead->used_columns[i]] = row->params[i].value;
	return node_project_row(node, ahead->slot);
}

void
read_ahead_select(ReadAhead *ahead, int row)
{
	ParamExecData *params = ahead->node.ss.ps.state->es_param_exec_vals;

	for (int i = 0; i < ahead->used_count; i++)
	{
		params[ahead->used_params[i]].value = ahead->rows[row]->params[i].value;
		params[ahead->used_params[i]].isnull = ahead->rows[row]->params[i].isnull;
	}
}

static void
rescan(CustomScanState *node)
{
	start_over((ReadAhead *) node);
	pass_through_rescan(node);
}

static void
end(CustomScanState *node)
{
	ExecEndNode(linitial(node->custom_ps));
}

static void
explain(CustomScanState *node, List *ancestors, ExplainState *es)
{
	ReadAhead *ahead = (ReadAhead *) node;

	if (!es->analyze)
		return;
	ExplainPropertyInteger("Queries", NULL, ahead->rows_read, es);
	ExplainPropertyInteger("Batches", NULL, ahead->batch, es);
}

static const CustomExecMethods exec_methods = {
	.CustomName = "BatchIvfReadAhead",
	.BeginCustomScan = begin,
	.ExecCustomScan = execute,
	.EndCustomScan = end,
	.ReScanCustomScan = rescan,
	.ExplainCustomScan = explain,
};

static Node *
create_state(CustomScan *plan)
{
	return node_create_state(sizeof(ReadAhead), &exec_methods);
}

const CustomScanMethods read_ahead_plan_methods = {"BatchIvfReadAhead", create_state};
