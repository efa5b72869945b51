/*
 * scan_node.c
 *	  Executes BatchIvfScan: takes neighbours from a micro-batch's answers or
 *	  from a plain-SQL stream, and makes rows of them.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "executor/node.h"
#include "executor/scan_node.h"
#include "parallel/group_search.h"

StaticAssertDecl(offsetof(ScanNode, search) == offsetof(TableScanState, search),
				 "a ScanNode starts with a TableScanState");

/*
 * The target list of the table's columns that the node's own target list reads;
 * the others stay NULL in the scan tuple.  So do those that the planner has
 * marked as junk, which the nodes above carry but never read.  In plain SQL the
 * list ends with the ctid, for WHERE CURRENT OF.
 */
static List *
choose_columns(ScanNode *scan, const CustomScan *plan)
{
	int width = list_length(plan->custom_scan_tlist);
	Bitmapset *read = NULL;
	List *columns = NIL;
	Var *ctid;

	pull_varattnos((Node *) plan->scan.plan.targetlist, INDEX_VAR, &read);
	scan->distance_column = scan->plan.facts.mode == SCAN_BATCH ? -1 : width - 1;
	scan->columns = palloc(width * sizeof(int));
	for (int i = 0; i < width; i++)
	{
		TargetEntry *entry = list_nth_node(TargetEntry, plan->custom_scan_tlist, i);

		if (i == scan->distance_column || entry->resjunk ||
			!bms_is_member(i + 1 - FirstLowInvalidHeapAttributeNumber, read))
			continue;
		scan->columns[scan->column_count++] = i;
		columns = lappend(
			columns, makeTargetEntry(entry->expr, (AttrNumber) scan->column_count, NULL, false));
	}
	if (scan->plan.facts.mode == SCAN_BATCH)
		return columns;
	ctid = makeVar((int) plan->scan.scanrelid, SelfItemPointerAttributeNumber, TIDOID, -1,
				   InvalidOid, 0);
	return lappend(columns, makeTargetEntry((Expr *) ctid, (AttrNumber) (scan->column_count + 1),
											NULL, false));
}

static void
begin(CustomScanState *node, EState *estate, int eflags)
{
	ScanNode *scan = (ScanNode *) node;
	CustomScan *plan = (CustomScan *) node->ss.ps.plan;
	TupleTableSlot *slot = node->ss.ss_ScanTupleSlot;

	scan_plan_load(plan, &scan->plan);
	scan->search = table_search_begin(node, &scan->plan, choose_columns(scan, plan));
	scan->payload = ExecInitExtraTupleSlot(
		estate, scan->search->rows->columns->pi_state.resultslot->tts_tupleDescriptor,
		&TTSOpsMinimalTuple);
	memset(slot->tts_isnull, true, slot->tts_tupleDescriptor->natts * sizeof(bool));
	if (scan->plan.facts.mode == SCAN_BATCH)
	{
		scan->answers_context =
			AllocSetContextCreate(CurrentMemoryContext, "batchivf answers", ALLOCSET_DEFAULT_SIZES);
		if (scan->plan.groups != NIL)
			group_search_begin(scan->search, scan->plan.groups, NULL, NULL);
	}
	else if (scan->plan.facts.mode == SCAN_THRESHOLD)
		scan->threshold = threshold_begin(&scan->plan, scan->search);
	else
		scan->stream = stream_begin(&scan->plan, scan->search);
}

static bool
next_in_batch(ScanNode *scan, Neighbor *next)
{
	BatchChannel *channel = scan->channel;

	if (scan->query == 0 && scan->answers == NULL && !channel->overflowed)
	{
		MemoryContext caller = MemoryContextSwitchTo(scan->answers_context);

		scan->answers = group_search(scan->search, &channel->batch);
		channel->overflowed = scan->answers == NULL;
		MemoryContextSwitchTo(caller);
	}
	for (; !channel->overflowed && scan->query < channel->batch.count;
		 scan->query++, scan->position = 0)
		if (scan->position < scan->answers[scan->query].count)
		{
			table_search_prefetch_later(&scan->answers[scan->query], scan->position);
			*next = scan->answers[scan->query].neighbors[scan->position++];
			if (scan->position == 1 && scan->query + 1 < channel->batch.count)
				table_search_prefetch(&scan->answers[scan->query + 1]);
			channel->table = ((Scan *) scan->node.ss.ps.plan)->scanrelid;
			channel->query = scan->query;
			channel->distance = next->distance;
			return true;
		}

	/* Make room for the next table's search. */
	MemoryContextReset(scan->answers_context);
	scan->answers = NULL;
	return false;
}

static void
copy_columns(ScanNode *scan, const TupleTableSlot *row)
{
	TupleTableSlot *slot = scan->node.ss.ss_ScanTupleSlot;

	for (int i = 0; i < scan->column_count; i++)
	{
		slot->tts_values[scan->columns[i]] = row->tts_values[i];
		slot->tts_isnull[scan->columns[i]] = row->tts_isnull[i];
	}
	if (scan->plan.facts.mode != SCAN_BATCH)
	{
		slot->tts_tid = *(ItemPointer) DatumGetPointer(row->tts_values[scan->column_count]);
		slot->tts_tableOid = RelationGetRelid(scan->search->rows->table);
	}
}

static void
load_row(ScanNode *scan, Neighbor *neighbor)
{
	TableRows *rows = scan->search->rows;
	TupleTableSlot *row = scan->payload;

	if (neighbor->payload != NULL)
		slot_getallattrs(ExecStoreMinimalTuple(neighbor->payload, row, false));
	else if (!ItemPointerIsValid(&neighbor->row) || rows_fetch(rows, &neighbor->row))
		row = rows_project(rows);
	else
		elog(ERROR, "a row of \"%s\" is no longer visible", RelationGetRelationName(rows->table));
	copy_columns(scan, row);
}

/* EvalPlanQual runs the plan again, for one given row of each table that is locked or joined. */
static bool
is_rechecking(const ScanNode *scan)
{
	const EPQState *recheck = scan->node.ss.ps.state->es_epq_active;
	Index table = ((Scan *) scan->node.ss.ps.plan)->scanrelid;

	return recheck != NULL && scan->stream != NULL &&
		   (recheck->relsubs_done[table - 1] || recheck->relsubs_slot[table - 1] != NULL ||
			recheck->relsubs_rowmark[table - 1] != NULL);
}

/* Load that row, the first time, if it still passes the conditions. */
static bool
recheck_row(ScanNode *scan)
{
	EPQState *recheck = scan->node.ss.ps.state->es_epq_active;
	Index table = ((Scan *) scan->node.ss.ps.plan)->scanrelid;
	TupleTableSlot *slot = scan->node.ss.ss_ScanTupleSlot;
	TupleTableSlot *row = recheck->relsubs_slot[table - 1];
	TableRows *rows = scan->search->rows;
	bool passes;
	bool isnull;

	if (recheck->relsubs_done[table - 1])
		return false;
	recheck->relsubs_done[table - 1] = true;
	if (row == NULL && EvalPlanQualFetchRowMark(recheck, table, rows->row_slot))
		row = rows->row_slot;
	if (TupIsNull(row))
		return false;
	if (scan->recheck == NULL)
	{
		scan->recheck = rows_compile(rows, make_ands_explicit(scan->plan.recheck_quals));
		scan->distance = rows_compile(rows, scan->plan.distance);
	}

	ResetExprContext(rows->context);
	rows->context->ecxt_scantuple = row;
	passes =
		DatumGetBool(ExecEvalExprSwitchContext(scan->recheck, rows->context, &isnull)) && !isnull;
	if (passes)
	{
		copy_columns(scan, rows_project(rows));
		slot->tts_values[scan->distance_column] = ExecEvalExprSwitchContext(
			scan->distance, rows->context, &slot->tts_isnull[scan->distance_column]);
	}
	rows->context->ecxt_scantuple = rows->row_slot;
	return passes;
}

static TupleTableSlot *
execute(CustomScanState *node)
{
	ScanNode *scan = (ScanNode *) node;
	TupleTableSlot *slot = ExecClearTuple(node->ss.ss_ScanTupleSlot);
	Neighbor next;

	if (is_rechecking(scan))
	{
		if (!recheck_row(scan))
			return NULL;
		ExecStoreVirtualTuple(slot);
		return node_project(node);
	}
	if (scan->threshold != NULL)
	{
		if (!threshold_next(scan->threshold, &next))
			return NULL;
		slot->tts_values[scan->distance_column] = Float8GetDatum(next.distance);
		slot->tts_isnull[scan->distance_column] = false;
	}
	else if (scan->stream == NULL)
	{
		if (!next_in_batch(scan, &next))
			return NULL;
	}
	else
	{
		if (!stream_next(scan->stream, &next, &slot->tts_isnull[scan->distance_column]))
			return NULL;
		slot->tts_values[scan->distance_column] = Float8GetDatum(next.distance);
	}
	load_row(scan, &next);
	ExecStoreVirtualTuple(slot);
	return node_project(node);
}

static void
rescan(CustomScanState *node)
{
	ScanNode *scan = (ScanNode *) node;

	ExecScanReScan(&node->ss);
	if (scan->threshold != NULL)
	{
		threshold_rescan(scan->threshold, node->ss.ps.chgParam);
		return;
	}
	if (scan->stream != NULL)
	{
		stream_rescan(scan->stream, node->ss.ps.chgParam);
		return;
	}
	if (bms_overlap(node->ss.ps.chgParam, scan->search->rows->shared_params))
		rows_forget(scan->search->rows);
	MemoryContextReset(scan->answers_context);
	scan->answers = NULL;
	scan->query = 0;
	scan->position = 0;
}

static void
end(CustomScanState *node)
{
	ScanNode *scan = (ScanNode *) node;

	scan_report_miss(scan);
	if (scan->stream != NULL)
		stream_end(scan->stream);
	table_search_end(scan->search);
}

static const CustomExecMethods exec_methods = {
	.CustomName = "BatchIvfScan",
	.BeginCustomScan = begin,
	.ExecCustomScan = execute,
	.EndCustomScan = end,
	.ReScanCustomScan = rescan,
	.ExplainCustomScan = scan_explain,
};

static Node *
create_state(CustomScan *plan)
{
	return node_create_state(sizeof(ScanNode), &exec_methods);
}

const CustomScanMethods scan_plan_methods = {"BatchIvfScan", create_state};

ScanNode *
scan_node_of(PlanState *plan)
{
	bool is_scan =
		IsA(plan, CustomScanState) && ((CustomScanState *) plan)->methods == &exec_methods;

	return is_scan ? (ScanNode *) plan : NULL;
}

/* A subquery in the filter may have scans of its own, which are not in SCAN_BATCH. */
static bool
find_nodes(PlanState *plan, void *arg)
{
	List **nodes = arg;

	if (scan_node_of(plan) == NULL)
		return planstate_tree_walker(plan, find_nodes, arg);
	if (((ScanNode *) plan)->plan.facts.mode == SCAN_BATCH)
		*nodes = lappend(*nodes, plan);
	return false;
}

List *
scan_find_nodes(PlanState *plan)
{
	List *nodes = NIL;

	find_nodes(plan, &nodes);
	return nodes;
}
