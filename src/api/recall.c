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

#include "calibration/calibration.h"
#include "compat.h"
#include "function/call_run.h"
#include "planner/index_choice.h"

/* Recall varies most at a small k, so more rows are sampled then, unless the table is large. */
#define FEWEST_SAMPLED 200
#define MOST_SAMPLED 4000
#define MOST_PAIRS 1e9

/* Which of batchivf_search's arguments each of ours, after the index, stands for. */
static const CallArgument arguments[] = {ARG_QUERIES,	   ARG_K,
										 ARG_FILTER,	   ARG_PARAMS,
										 ARG_RECALL,	   ARG_PROBES,
										 ARG_MIN_PROBES,   ARG_MAX_PROBES,
										 ARG_REFINE,	   ARG_MIN_DISTANCE,
										 ARG_MAX_DISTANCE, ARG_FILTER_STRATEGY,
										 ARG_OPTIONS};

/* A sampled row, with its copies and siblings: rows that a new query would not have. */
typedef struct Family
{
	Vectors query;
	int size;
	double own_distance;
	float reach; /* none of them is further apart than this */
	double weight;
} Family;

typedef struct Trial
{
	QueryBatch queries;
	int64 k;
	const Family *families; /* of each query, if they are rows; these do not count as neighbours */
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
sample_queries(const Call *call, const Space *space, int wanted, QueryBatch *out)
{
	MemoryContext caller = CurrentMemoryContext;
	char *table = quote_qualified_identifier(get_namespace_name(get_rel_namespace(call->relation)),
											 get_rel_name(call->relation));
	char *sql = psprintf("SELECT %s, pg_catalog.random() FROM %s WHERE (%s) IS NOT NULL AND (%s) "
						 "ORDER BY 2 LIMIT %d",
						 call->index_key, table, call->index_key,
						 call->index_predicate != NULL ? call->index_predicate : "true", wanted);
	bool isnull;

	out->queries = palloc(wanted * sizeof(Vectors));
	if (SPI_connect() != SPI_OK_CONNECT || SPI_execute(sql, true, 0) != SPI_OK_SELECT)
		elog(ERROR, "could not sample the rows of %s", table);

	out->count = (int) SPI_processed;
	if (out->count > FEWEST_SAMPLED)
	{
		/* The last random number is the share of the rows that were drawn. */
		double share = DatumGetFloat8(
			SPI_getbinval(SPI_tuptable->vals[out->count - 1], SPI_tuptable->tupdesc, 2, &isnull));

		out->count = (int) Min(out->count, Max(MOST_PAIRS * share / out->count, FEWEST_SAMPLED));
	}
	for (int i = 0; i < out->count; i++)
	{
		Datum value = SPI_getbinval(SPI_tuptable->vals[i], SPI_tuptable->tupdesc, 1, &isnull);
		MemoryContext spi = MemoryContextSwitchTo(caller);

		space_read_row(space, PointerGetDatum(PG_DETOAST_DATUM_COPY(value)), &out->queries[i]);
		MemoryContextSwitchTo(spi);
	}
	SPI_finish();
}

/* How far a row at this distance is from the sampled row, on the scale of a squared distance. */
static float
apart_from(const Call *call, const Family *family, double distance)
{
	return (float) (call->metric == METRIC_L2 || call->metric == METRIC_L1
						? distance * distance
						: fabs(distance - family->own_distance));
}

static int
compare_families(const void *a, const void *b)
{
	return ((const Family *) a)->size - ((const Family *) b)->size;
}

/* A new query stands for a new group, so the sampled rows of one group together count once. */
static void
weigh_by_groups(Metric metric, Family *families, int count)
{
	Size dims = count > 0 ? families[0].query.dims : 0;
	float *vectors = palloc_huge(sizeof(float) * dims * count);
	RowSample sample = {metric, vectors, count, (int) dims};
	int32 *groups = palloc(sizeof(int32) * count * 2);
	int *sizes = palloc0(sizeof(int) * count);

	for (int q = 0; q < count; q++)
	{
		const Vectors *query = &families[q].query;

		if (query->count != 1 || query->dims != sample.dims || query->values == NULL)
			return;
		memcpy(vectors + q * dims, query->values, sizeof(float) * dims);
	}
	siblings_find_leaders(&sample, siblings_group_reach(&sample), count, groups + count, groups);
	for (int q = 0; q < count; q++)
		sizes[groups[q]]++;
	for (int q = 0; q < count; q++)
		families[q].weight = 1.0 / sizes[groups[q]];
}

/* Find the sampled rows' families by an exact search, and sort both by the families' sizes. */
static Family *
find_families(Call exact, QueryBatch *queries)
{
	int wanted = (int) Max(MOST_SAMPLED / sqrt((double) exact.k), FEWEST_SAMPLED);
	Family *families = palloc(sizeof(Family) * wanted);
	float(*squares)[MOST_SIBLINGS + 2] = palloc(sizeof(*squares) * wanted);
	int *counts = palloc0(sizeof(int) * wanted);
	int *equals = palloc0(sizeof(int) * wanted); /* the row and its copies, if among the first k */
	int64 k = exact.k;
	int kept = 0;
	CallRun *run;
	const Hit *hit;

	exact.k = exact.metric == METRIC_MAXSIM ? 1 : MOST_SIBLINGS + 2;
	run = call_run_begin(&exact, NIL, GetActiveSnapshot(), 0, 0);
	if (run->query->each != NULL || exact.metric == METRIC_MAXSIM)
		wanted = FEWEST_SAMPLED;
	sample_queries(&exact, run->query->space, wanted, queries);
	for (int q = 0; q < queries->count; q++)
	{
		const Vectors *query = &queries->queries[q];

		families[q] =
			(Family){*query, 1, space_distance(run->query->space, query, query), .weight = 1};
	}
	weigh_by_groups(exact.metric, families, queries->count);

	/* A filter for each query goes by the query's place in the batch. */
	if (run->query->each != NULL)
	{
		call_run_end(run);
		return families;
	}
	call_run_start(run, queries);
	while ((hit = call_run_next(run)) != NULL)
	{
		int q = hit->query_index - 1;
		float apart = apart_from(&exact, &families[q], hit->distance);

		squares[q][counts[q]] = counts[q] > 0 ? Max(apart, squares[q][counts[q] - 1]) : apart;
		if (apart == 0 && (equals[q] > 0 || counts[q] < k))
			equals[q]++;
		counts[q]++;
	}
	call_run_end(run);
	for (int q = 0; q < queries->count; q++)
	{
		int size = count_siblings(squares[q], counts[q], MOST_SIBLINGS + 1);

		/* By inner product, a row need not be among its own neighbours. */
		families[q].size = Max(size, exact.metric == METRIC_IP && k <= exact.k ? equals[q] : 1);
		families[q].reach = size > 0 ? squares[q][size - 1] : 0;

		/* A row with too many copies to look past says nothing, unless all are such. */
		if (counts[q] < MOST_SIBLINGS + 2 || squares[q][counts[q] - 1] > 0)
			families[kept++] = families[q];
	}
	queries->count = kept > 0 ? kept : queries->count;
	qsort(families, queries->count, sizeof(Family), compare_families);
	for (int q = 0; q < queries->count; q++)
		queries->queries[q] = families[q].query;
	return families;
}

/*
 * Run the search, and count each query's first k rows; if "truth" is given, only
 * those that are as near as its own, so that any of several tied rows will do.
 * Returns the milliseconds that it took.
 */
static double
tally_search(Call call, const Trial *trial, const Tally *truth, Tally *tallies)
{
	instr_time start;
	instr_time elapsed;
	const Hit *hit;
	CallRun *run;
	int to_skip = 0;

	if (trial->families != NULL && trial->queries.count > 0)
	{
		call.tuning.own_rows = trial->families[trial->queries.count - 1].size;
		call.k += Min(call.tuning.own_rows, SEARCH_ALL_ROWS - call.k);
	}
	run = call_run_begin(&call, NIL, GetActiveSnapshot(), 0, 0);
	INSTR_TIME_SET_CURRENT(start);
	call_run_start(run, &trial->queries);
	while ((hit = call_run_next(run)) != NULL)
	{
		int query = hit->query_index - 1;
		const Family *family = trial->families != NULL ? &trial->families[query] : NULL;

		if (hit->rank == 1 && family != NULL)
			to_skip = family->size;
		if (family != NULL && to_skip > 0 &&
			apart_from(&call, family, hit->distance) <= family->reach)
			to_skip--;
		else if (tallies[query].count < trial->k &&
				 (truth == NULL || hit->distance <= truth[query].farthest))
			tallies[query] = (Tally){tallies[query].count + 1, hit->distance};
	}
	call_run_end(run);
	INSTR_TIME_SET_CURRENT(elapsed);
	INSTR_TIME_SUBTRACT(elapsed, start);
	return INSTR_TIME_GET_MILLISEC(elapsed);
}

/* Each query must ask for just k rows beyond its family, so search a size of family at a time. */
static double
tally_by_family_size(const Call *call, const Trial *trial, const Tally *truth, Tally *found)
{
	double milliseconds = 0;

	for (int first = 0, end = 0; first < trial->queries.count; first = end)
	{
		Trial part = *trial;

		while (end < trial->queries.count &&
			   trial->families[end].size == trial->families[first].size)
			end++;
		part.queries.queries += first;
		part.queries.count = end - first;
		part.families += first;
		milliseconds += tally_search(*call, &part, truth + first, found + first);
	}
	return milliseconds;
}

static int
compare_doubles(const void *a, const void *b)
{
	return (*(const double *) a > *(const double *) b) -
		   (*(const double *) a < *(const double *) b);
}

/* Set the mean and the fifth percentile, over the queries that have any true neighbour. */
static bool
summarise(const Trial *trial, const Tally *truth, const Tally *found, Datum *values)
{
	int query_count = trial->queries.count;
	double *recalls = palloc((query_count + 1) * sizeof(double));
	double sum = 0;
	double weights = 0;
	int count = 0;

	for (int i = 0; i < query_count; i++)
		if (truth[i].count > 0)
		{
			double weight = trial->families != NULL ? trial->families[i].weight : 1;

			recalls[count] = Min((double) found[i].count / (double) truth[i].count, 1);
			sum += weight * recalls[count++];
			weights += weight;
		}
	if (count == 0)
		return false;
	qsort(recalls, count, sizeof(double), compare_doubles);
	values[0] = Float8GetDatum(sum / weights);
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
	Trial trial = {.k = call->k};
	Call exact;
	Tally *truth;
	Tally *found;
	TupleDesc result_type;
	Datum values[4] = {0};
	bool isnull[4] = {0};

	exact = *call;
	exact.tuning = (Tuning){.names_target = true, .recall = 1, .strategy = STRATEGY_EXACT};

	if (PG_ARGISNULL(1))
		trial.families = find_families(exact, &trial.queries);
	else
	{
		CallRun *run = call_run_begin(&exact, NIL, GetActiveSnapshot(), 0, 0);

		queries_read(run->query->space, PG_GETARG_DATUM(1), get_fn_expr_argtype(fcinfo->flinfo, 1),
					 &trial.queries);
		call_run_end(run);
	}
	truth = palloc0((trial.queries.count + 1) * sizeof(Tally));
	found = palloc0((trial.queries.count + 1) * sizeof(Tally));
	values[3] = Float8GetDatum(tally_search(exact, &trial, NULL, truth));
	values[2] =
		Float8GetDatum(trial.families != NULL ? tally_by_family_size(call, &trial, truth, found)
											  : tally_search(*call, &trial, truth, found));

	isnull[0] = isnull[1] = !summarise(&trial, truth, found, values);
	get_call_result_type(fcinfo, NULL, &result_type);
	PG_RETURN_DATUM(HeapTupleGetDatum(heap_form_tuple(result_type, values, isnull)));
}
