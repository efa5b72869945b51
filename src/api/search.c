/*
 * search.c
 *	  The body of batchivf_search, and what the planner is told about it.
 *
 * A call in FROM usually becomes a BatchIvfSearch node and never gets here.
 */
#include "postgres.h"

#include "access/transam.h"
#include "funcapi.h"
#include "nodes/nodeFuncs.h"
#include "nodes/supportnodes.h"
#include "optimizer/optimizer.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/typcache.h"

#include "compat.h"
#include "function/call_run.h"

/* Stand-ins for what is not known when the statement is planned. */
#define USUAL_QUERIES 100
#define USUAL_K 10

PG_FUNCTION_INFO_V1(batchivf_search);
PG_FUNCTION_INFO_V1(batchivf_search_support);

static void
store_hits(CallRun *run, TupleDesc item_type, ReturnSetInfo *result)
{
	MemoryContext row_context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf row", ALLOCSET_DEFAULT_SIZES);
	const Hit *hit;

	while ((hit = call_run_next(run)) != NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(row_context);
		Datum values[] = {Int32GetDatum(hit->query_index), Int32GetDatum(hit->rank),
						  Float8GetDatum(hit->distance), call_run_make_item(run, item_type)};
		bool isnull[COLUMN_COUNT] = {0};

		tuplestore_putvalues(result->setResult, result->setDesc, values, isnull);
		MemoryContextSwitchTo(caller);
		MemoryContextReset(row_context);
	}
}

Datum
batchivf_search(PG_FUNCTION_ARGS)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf call", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Oid row_type = get_fn_expr_argtype(fcinfo->flinfo, ARG_REL);
	const EState *estate = ((ReturnSetInfo *) fcinfo->resultinfo)->econtext->ecxt_estate;
	Call *call = call_from_arguments(castNode(FuncExpr, fcinfo->flinfo->fn_expr),
									 estate != NULL ? estate->es_sourceText : NULL, fcinfo->args);
	TupleDesc item_type = lookup_rowtype_tupdesc_copy(row_type, -1);
	CallRun *run = call_run_begin(call, call_run_all_fields(item_type), GetActiveSnapshot(), 0, 0);
	QueryBatch queries = {0};

	InitMaterializedSRF(fcinfo, 0);
	if (!PG_ARGISNULL(ARG_QUERIES))
		queries_read(run->query->space, PG_GETARG_DATUM(ARG_QUERIES),
					 get_fn_expr_argtype(fcinfo->flinfo, ARG_QUERIES), &queries);
	call_run_start(run, &queries);
	store_hits(run, item_type, (ReturnSetInfo *) fcinfo->resultinfo);
	call_run_end(run);

	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return (Datum) 0;
}

static Const *
known_argument(const FuncExpr *call, CallArgument which)
{
	Node *argument = list_nth(call->args, which);

	return IsA(argument, Const) && !((Const *) argument)->constisnull ? (Const *) argument : NULL;
}

static double
estimate_queries(const Const *batch)
{
	Oid element = batch != NULL ? get_element_type(batch->consttype) : InvalidOid;
	ArrayType *array;

	if (!OidIsValid(element))
		return USUAL_QUERIES;
	array = DatumGetArrayTypeP(batch->constvalue);
	if (ARR_NDIM(array) == 0 || (ARR_NDIM(array) == 1 && element < FirstNormalObjectId))
		return 1;
	return ARR_DIMS(array)[0];
}

/* Besides estimating rows, being called at all loads the library in time for the planner hooks. */
Datum
batchivf_search_support(PG_FUNCTION_ARGS)
{
	SupportRequestRows *request = (SupportRequestRows *) PG_GETARG_POINTER(0);
	FuncExpr *call;
	Const *k;

	if (!IsA(request, SupportRequestRows) || !is_funcclause(request->node))
		PG_RETURN_POINTER(NULL);
	call = (FuncExpr *) request->node;
	if (list_length(call->args) != ARG_COUNT)
		PG_RETURN_POINTER(NULL);

	k = known_argument(call, ARG_K);
	request->rows = estimate_queries(known_argument(call, ARG_QUERIES)) *
					(k != NULL ? Min((double) DatumGetInt64(k->constvalue), 1000) : USUAL_K);
	PG_RETURN_POINTER(request);
}
