/*
 * recall.c
 *	  batchivf_recall: measures an index's searches against exact ones.
 */
#include "postgres.h"

#include <math.h>

#include "access/genam.h"
#include "access/htup_details.h"
#include "catalog/index.h"
#include "executor/spi.h"
#include "funcapi.h"
#include "nodes/makefuncs.h"
#include "portability/instr_time.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/ruleutils.h"
#include "utils/snapmgr.h"

#include "compat.h"
#include "function/call_run.h"
#include "planner/index_choice.h"

#define SAMPLED_QUERIES 200

/* Which of batchivf_search's arguments each of ours, after the index, stands for. */
static const CallArgument arguments[] = {ARG_QUERIES,	   ARG_K,
										 ARG_FILTER,	   ARG_PARAMS,
										 ARG_RECALL,	   ARG_PROBES,
										 ARG_MIN_PROBES,   ARG_MAX_PROBES,
										 ARG_REFINE,	   ARG_MIN_DISTANCE,
										 ARG_MAX_DISTANCE, ARG_FILTER_STRATEGY,
										 ARG_OPTIONS};

typedef struct Trial
{
	QueryBatch queries;
	int64 k;
	bool sampled; /* the queries are rows, which must not count as their own neighbours */
} Trial;

/* For each query. */
typedef struct Tally
{
	int64 count;
	double farthest;
} Tally;

PG_FUNCTION_INFO_V1(batchivf_recall);

/* Make the call search the values that the index holds.  The table is locked first. */
static void
aim_at_index(Call *call, Oid index_id)
{
	Oid table = IndexGetRelation(index_id, true);
	Relation index = NULL;
	List *predicate;

	if (OidIsValid(table))
	{
		LockRelationOid(table, AccessShareLock);
		index = index_open(index_id, AccessShareLock);
	}
	if (index == NULL || index->rd_rel->relam != index_choice_method())
		ereport(
			ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
			errmsg("\"%s\" is not a batchivf index",
				   DatumGetCString(DirectFunctionCall1(regclassout, ObjectIdGetDatum(index_id)))));
	if (!index->rd_index->indisvalid)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("index \"%s\" is not valid", RelationGetRelationName(index)));

	call->relation = call->item_relation = table;
	call->metric = space_for_index(index)->metric;
	call->index = index->rd_rel->relkind == RELKIND_INDEX ? index_id : InvalidOid;
	call->index_key = TextDatumGetCString(
		DirectFunctionCall3(pg_get_indexdef_ext, ObjectIdGetDatum(index_id),
							Int32GetDatum(space_column(index) + 1), BoolGetDatum(false)));
	predicate = RelationGetIndexPredicate(index);
	if (predicate != NIL)
		call->index_predicate =
			deparse_expression((Node *) make_ands_explicit(predicate),
							   deparse_context_for(get_rel_name(table), table), false, false);
	index_close(index, NoLock);
}

/* A random sample of the indexed values that the caller may see. */
static void
sample_queries(const Call *call, const Space *space, QueryBatch *out)
{
	MemoryContext caller = CurrentMemoryContext;
	char *table = quote_qualified_identifier(get_namespace_name(get_rel_namespace(call->relation)),
											 get_rel_name(call->relation));
	char *sql =
		psprintf("SELECT %s FROM %s WHERE (%s) IS NOT NULL AND (%s) "
				 "ORDER BY pg_catalog.random() LIMIT %d",
				 call->index_key, table, call->index_key,
				 call->index_predicate != NULL ? call->index_predicate : "true", SAMPLED_QUERIES);

	out->queries = palloc(SAMPLED_QUERIES * sizeof(Vectors));
	if (SPI_connect() != SPI_OK_CONNECT || SPI_execute(sql, true, 0) != SPI_OK_SELECT)
		elog(ERROR, "could not sample the rows of %s", table);

	out->count = (int) SPI_processed;
	for (int i = 0; i < out->count; i++)
	{
		bool isnull;
		Datum value = SPI_getbinval(SPI_tuptable->vals[i], SPI_tuptable->tupdesc, 1, &isnull);
		MemoryContext spi = MemoryContextSwitchTo(caller);

		space_read_row(space, PointerGetDatum(PG_DETOAST_DATUM_COPY(value)), &out->queries[i]);
		MemoryContextSwitchTo(spi);
	}
	SPI_finish();
}

/*
 * Run the search, and count each query's first k rows; if "truth" is given, only
 * those that are as near as its own, so that any of several tied rows will do.
 * Returns the milliseconds that it took.
 */
static double
tally_search(CallRun *run, const Trial *trial, const Tally *truth, Tally *tallies)
{
	instr_time start;
	instr_time elapsed;
	const Hit *hit;
	bool self_pending = false;
	double self_distance = 0;

	INSTR_TIME_SET_CURRENT(start);
	call_run_start(run, &trial->queries);
	while ((hit = call_run_next(run)) != NULL)
	{
		int query = hit->query_index - 1;
		const Vectors *vector = &trial->queries.queries[query];

		if (hit->rank == 1 && trial->sampled)
		{
			self_pending = true;
			self_distance = space_distance(run->query->space, vector, vector);
		}
		if (self_pending && hit->distance == self_distance)
			self_pending = false;
		else if (tallies[query].count < trial->k &&
				 (truth == NULL || hit->distance <= truth[query].farthest))
			tallies[query] = (Tally){tallies[query].count + 1, hit->distance};
	}
	call_run_end(run);
	INSTR_TIME_SET_CURRENT(elapsed);
	INSTR_TIME_SUBTRACT(elapsed, start);
	return INSTR_TIME_GET_MILLISEC(elapsed);
}

static int
compare_doubles(const void *a, const void *b)
{
	return (*(const double *) a > *(const double *) b) -
		   (*(const double *) a < *(const double *) b);
}

/* Set the mean and the fifth percentile, over the queries that have any true neighbour. */
static bool
summarise(const Tally *truth, const Tally *found, int query_count, Datum *values)
{
	double *recalls = palloc((query_count + 1) * sizeof(double));
	double sum = 0;
	int count = 0;

	for (int i = 0; i < query_count; i++)
		if (truth[i].count > 0)
		{
			recalls[count] = Min((double) found[i].count / (double) truth[i].count, 1);
			sum += recalls[count++];
		}
	if (count == 0)
		return false;
	qsort(recalls, count, sizeof(double), compare_doubles);
	values[0] = Float8GetDatum(sum / count);
	values[1] = Float8GetDatum(recalls[(int) ceil(0.05 * count) - 1]);
	return true;
}

static Call *
read_call(FunctionCallInfo fcinfo)
{
	NullableDatum args[ARG_COUNT];
	Call *call;

	if (PG_ARGISNULL(0))
		ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED), errmsg("index must not be NULL"));
	for (int i = 0; i < ARG_COUNT; i++)
		args[i] = (NullableDatum){.isnull = true};
	for (int i = 0; i < (int) lengthof(arguments); i++)
		args[arguments[i]] = fcinfo->args[i + 1];
	call = call_from_options(args);
	aim_at_index(call, PG_GETARG_OID(0));
	return call;
}

Datum
batchivf_recall(PG_FUNCTION_ARGS)
{
	Call *call = read_call(fcinfo);
	Trial trial = {.k = call->k, .sampled = PG_ARGISNULL(1)};
	Call exact;
	CallRun *run;
	Tally *truth;
	Tally *found;
	TupleDesc result_type;
	Datum values[4] = {0};
	bool isnull[4] = {0};

	if (trial.sampled && call->k < SEARCH_ALL_ROWS)
		call->k++;
	exact = *call;
	exact.tuning = (Tuning){.names_target = true, .recall = 1, .strategy = STRATEGY_EXACT};

	run = call_run_begin(&exact, NIL, GetActiveSnapshot(), 0, 0);
	if (trial.sampled)
		sample_queries(call, run->query->space, &trial.queries);
	else
		queries_read(run->query->space, PG_GETARG_DATUM(1), get_fn_expr_argtype(fcinfo->flinfo, 1),
					 &trial.queries);
	truth = palloc0((trial.queries.count + 1) * sizeof(Tally));
	found = palloc0((trial.queries.count + 1) * sizeof(Tally));
	values[3] = Float8GetDatum(tally_search(run, &trial, NULL, truth));
	run = call_run_begin(call, NIL, GetActiveSnapshot(), 0, 0);
	values[2] = Float8GetDatum(tally_search(run, &trial, truth, found));

	isnull[0] = isnull[1] = !summarise(truth, found, trial.queries.count, values);
	get_call_result_type(fcinfo, NULL, &result_type);
	PG_RETURN_DATUM(HeapTupleGetDatum(heap_form_tuple(result_type, values, isnull)));
}
