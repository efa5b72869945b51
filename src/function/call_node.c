/*
 * call_node.c
 *	  Executes and explains BatchIvfSearch.
 *
 * The call's own query is planned only when the node runs, so it sees the role,
 * the policies and the arguments of that moment, under a prepared statement too.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_proc.h"
#include "commands/explain.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/typcache.h"

#include "compat.h"
#include "executor/node.h"
#include "function/call_node.h"
#include "function/call_relation.h"
#include "function/call_run.h"

typedef struct CallNode
{
	CustomScanState node;
	FuncExpr *function;
	List *arguments; /* ExprStates */
	ExprContext *argument_context;
	List *fields;
	int single_fields;
	TupleDesc item_type; /* NULL if nothing reads "item" itself */

	CallRun *run;
	bool started;	/* the run has its batch */
	List *finished; /* under EXPLAIN ANALYZE: earlier runs, one for each shape of plan */
} CallNode;

/* Every argument but the queries: while these stay the same, so does the plan. */
static Node *
planned_arguments(const CallNode *call)
{
	return (Node *) list_delete_nth_cell(list_copy(call->function->args), ARG_QUERIES);
}

static bool
is_steady(Node *arguments)
{
	return !contain_volatile_functions(arguments) && !contain_subplans(arguments);
}

/* A statement that was under way when its table changed has not been analysed again. */
static void
check_single_fields(const CallNode *call, TupleDesc row_type)
{
	TupleDesc planned = call->node.ss.ss_ScanTupleSlot->tts_tupleDescriptor;
	ListCell *cell;

	foreach (cell, call->fields)
	{
		Form_pg_attribute field = TupleDescAttr(row_type, lfirst_int(cell) - 1);

		if (field->atttypid !=
			TupleDescAttr(planned, COLUMN_COUNT + foreach_current_index(cell))->atttypid)
			ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
					errmsg("column %d of %s has been dropped or has changed type", field->attnum,
						   format_type_be(row_type->tdtypeid)),
					errhint("Run the statement again."));
	}
}

static void
choose_fields(CallNode *call, const CustomScan *plan)
{
	Oid type = exprType(linitial(call->function->args));
	Bitmapset *read = NULL;
	TupleDesc row_type;

	call_relation_lock(call->function, NULL);
	row_type = lookup_rowtype_tupdesc(type, -1);
	call->fields = list_nth(plan->custom_private, CALL_NODE_FIELDS);
	call->single_fields = list_length(call->fields);
	check_single_fields(call, row_type);

	pull_varattnos((Node *) list_make2(plan->scan.plan.targetlist, plan->scan.plan.qual), INDEX_VAR,
				   &read);
	if (bms_is_member(COLUMN_ITEM + 1 - FirstLowInvalidHeapAttributeNumber, read))
		call->item_type = CreateTupleDescCopyConstr(row_type);
	if (call->item_type != NULL && boolVal(list_nth(plan->custom_private, CALL_NODE_WHOLE_ITEM)))
		call->fields = call_run_all_fields(row_type);
	ReleaseTupleDesc(row_type);
}

static void
begin(CustomScanState *node, EState *estate, int eflags)
{
	CallNode *call = (CallNode *) node;
	CustomScan *plan = (CustomScan *) node->ss.ps.plan;
	Oid function;

	call->function = linitial_node(FuncExpr, plan->custom_exprs);
	function = call->function->funcid;
	if (!MAY_EXECUTE(function, GetUserId()))
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_FUNCTION, get_func_name(function));
	InvokeFunctionExecuteHook(function);

	call->arguments = ExecInitExprList(call->function->args, &node->ss.ps);
	call->argument_context = CreateExprContext(estate);
	choose_fields(call, plan);
}

static NullableDatum
evaluate(CallNode *call, CallArgument which)
{
	NullableDatum result;

	result.value = ExecEvalExprSwitchContext(list_nth(call->arguments, which),
											 call->argument_context, &result.isnull);
	return result;
}

static void
begin_run(CallNode *call, int eflags)
{
	EState *estate = call->node.ss.ps.state;
	NullableDatum args[ARG_COUNT] = {0};
	MemoryContext caller;

	for (CallArgument which = ARG_COL; which < ARG_COUNT; which++)
		if (which != ARG_QUERIES)
			args[which] = evaluate(call, which);
	caller = MemoryContextSwitchTo(
		AllocSetContextCreate(estate->es_query_cxt, "batchivf call", ALLOCSET_DEFAULT_SIZES));
	call->run = call_run_begin(call_from_arguments(call->function, estate->es_sourceText, args),
							   call->fields, estate->es_snapshot, estate->es_instrument, eflags);
	MemoryContextSwitchTo(caller);
}

static void
start_batch(CallNode *call)
{
	QueryBatch queries = {0};
	NullableDatum batch;

	ResetExprContext(call->argument_context);
	if (call->run == NULL)
		begin_run(call, 0);
	batch = evaluate(call, ARG_QUERIES);
	if (!batch.isnull)
	{
		MemoryContext caller = MemoryContextSwitchTo(call->argument_context->ecxt_per_tuple_memory);

		queries_read(call->run->query->space, batch.value,
					 exprType(list_nth(call->function->args, ARG_QUERIES)), &queries);
		MemoryContextSwitchTo(caller);
	}
	call_run_start(call->run, &queries);
	call->started = true;
}

static void
fill_slot(CallNode *call, const Hit *hit, TupleTableSlot *slot)
{
	ExecClearTuple(slot);
	slot->tts_values[COLUMN_QUERY_INDEX] = Int32GetDatum(hit->query_index);
	slot->tts_values[COLUMN_RANK] = Int32GetDatum(hit->rank);
	slot->tts_values[COLUMN_DISTANCE] = Float8GetDatum(hit->distance);
	memset(slot->tts_isnull, false, COLUMN_ITEM);
	slot->tts_isnull[COLUMN_ITEM] = call->item_type == NULL;
	if (call->item_type != NULL)
	{
		ExprContext *context = call->node.ss.ps.ps_ExprContext;
		MemoryContext caller = MemoryContextSwitchTo(context->ecxt_per_tuple_memory);

		slot->tts_values[COLUMN_ITEM] = call_run_make_item(call->run, call->item_type);
		MemoryContextSwitchTo(caller);
	}
	for (int i = 0; i < call->single_fields; i++)
	{
		slot->tts_values[COLUMN_COUNT + i] = hit->values[i];
		slot->tts_isnull[COLUMN_COUNT + i] = hit->isnull[i];
	}
	ExecStoreVirtualTuple(slot);
}

static TupleTableSlot *
execute(CustomScanState *node)
{
	CallNode *call = (CallNode *) node;
	ExprContext *context = node->ss.ps.ps_ExprContext;
	const Hit *hit;

	if (!call->started)
		start_batch(call);
	context->ecxt_scantuple = node->ss.ss_ScanTupleSlot;
	while ((hit = call_run_next(call->run)) != NULL)
	{
		ResetExprContext(context);
		fill_slot(call, hit, context->ecxt_scantuple);
		if (ExecQual(node->ss.ps.qual, context))
			return node->ss.ps.ps_ProjInfo != NULL ? ExecProject(node->ss.ps.ps_ProjInfo)
												   : context->ecxt_scantuple;
		InstrCountFiltered1(node, 1);
	}
	return NULL;
}

/* Each run has a memory context of its own. */
static void
end_run(CallRun *run)
{
	call_run_end(run);
	MemoryContextDelete(GetMemoryChunkContext(run));
}

/* Add the run's counters to those of an earlier one with the same plan, or else keep it. */
static void
retire_run(CallNode *call)
{
	CallRun *run = call->run;
	MemoryContext caller;
	ListCell *cell;

	call->run = NULL;
	foreach (cell, call->finished)
		if (call_run_add_counters(lfirst(cell), run))
		{
			end_run(run);
			return;
		}
	caller = MemoryContextSwitchTo(call->node.ss.ps.state->es_query_cxt);
	call->finished = lappend(call->finished, run);
	MemoryContextSwitchTo(caller);
}

static void
end(CustomScanState *node)
{
	CallNode *call = (CallNode *) node;
	ListCell *cell;

	if (call->run != NULL)
		end_run(call->run);
	foreach (cell, call->finished)
		end_run(lfirst(cell));
	call->run = NULL;
}

static void
rescan(CustomScanState *node)
{
	CallNode *call = (CallNode *) node;
	MemoryContext caller = MemoryContextSwitchTo(node->ss.ps.ps_ExprContext->ecxt_per_tuple_memory);
	Node *planned = planned_arguments(call);
	bool same = is_steady(planned) &&
				!bms_overlap(scan_plan_add_params(NULL, planned), node->ss.ps.chgParam);

	MemoryContextSwitchTo(caller);
	call->started = false;
	if (same || call->run == NULL)
		return;
	if (node->ss.ps.instrument != NULL)
		retire_run(call);
	else
		end(node);
}

/*
 * A nested plan has a range table of its own, so it cannot be an ordinary child,
 * and is printed as a whole plan is.  In JSON it is then made a member of
 * "Plans", where readers of plans look for children.
 */
static void
explain_nested_plans(CallNode *call, ExplainState *es)
{
	static const char label[] = "\"Plan\": ";
	PlanState *node = &call->node.ss.ps;
	bool as_child =
		es->format == EXPLAIN_FORMAT_JSON && node->initPlan == NIL && node->subPlan == NIL;
	ListCell *cell;

	if (as_child)
		ExplainOpenGroup("Plans", "Plans", false, es);
	foreach (cell, call->finished)
	{
		int start = es->str->len;
		ExplainState nested = *es;

		nested.settings = false;
		ExplainPrintPlan(&nested, ((CallRun *) lfirst(cell))->executor);
		es->grouping_stack = nested.grouping_stack;
		if (as_child)
		{
			char *found = strstr(es->str->data + start, label);

			memmove(found, found + strlen(label), strlen(found + strlen(label)) + 1);
			es->str->len -= (int) strlen(label);
		}
	}
	if (as_child)
		ExplainCloseGroup("Plans", "Plans", false, es);
}

static void
explain_totals(CallNode *call, ExplainState *es)
{
	CallRun sum = {0};
	ListCell *cell;

	foreach (cell, call->finished)
	{
		const CallRun *run = lfirst(cell);

		sum.query_total += run->query_total;
		sum.batch_total += run->batch_total;
		sum.unsearched_stats.rows_scored += run->unsearched_stats.rows_scored;
	}
	ExplainPropertyInteger("Queries", NULL, sum.query_total, es);
	ExplainPropertyInteger("Batches", NULL, sum.batch_total, es);
	if (((CallRun *) llast(call->finished))->query->unsearched != NULL)
	{
		ExplainPropertyText("Filter Strategy", settings_strategy_name(STRATEGY_EXACT), es);
		ExplainPropertyInteger("Rows Scored", NULL, sum.unsearched_stats.rows_scored, es);
	}
}

static void
explain(CustomScanState *node, List *ancestors, ExplainState *es)
{
	CallNode *call = (CallNode *) node;
	Node *planned = planned_arguments(call);
	CallRun *run;

	if (call->run == NULL && (node->ss.ps.state->es_top_eflags & EXEC_FLAG_EXPLAIN_ONLY) &&
		is_steady(planned) && bms_is_empty(scan_plan_add_params(NULL, planned)) &&
		!EXPLAINS_GENERIC_PLAN(es))
		begin_run(call, EXEC_FLAG_EXPLAIN_ONLY);
	if (call->run != NULL)
		retire_run(call);
	if (call->finished == NIL)
	{
		ExplainPropertyText("Search Plan", "made when the search runs", es);
		return;
	}

	run = llast(call->finished);
	ExplainPropertyText("Metric", metric_name(run->query->space->metric), es);
	if (run->call->k != SEARCH_ALL_ROWS)
		ExplainPropertyInteger("K", NULL, run->call->k, es);
	if (run->query->unsearched != NULL)
		ExplainPropertyText("Index Not Used", run->query->unsearched, es);
	if (es->analyze)
		explain_totals(call, es);
	explain_nested_plans(call, es);
}

static const CustomExecMethods exec_methods = {
	.CustomName = "BatchIvfSearch",
	.BeginCustomScan = begin,
	.ExecCustomScan = execute,
	.EndCustomScan = end,
	.ReScanCustomScan = rescan,
	.ExplainCustomScan = explain,
};

static Node *
create_state(CustomScan *plan)
{
	return node_create_state(sizeof(CallNode), &exec_methods);
}

const CustomScanMethods call_plan_methods = {"BatchIvfSearch", create_state};
