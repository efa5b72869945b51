/*
 * shard_run.c
 *	  Sets the parameters of the shards' scans, and stands between the executor and
 *	  postgres_fdw so that an error says which shard it came from.
 */
#include "postgres.h"

#include "commands/explain.h"
#include "executor/execAsync.h"
#include "executor/executor.h"
#include "foreign/fdwapi.h"
#include "utils/memutils.h"

#include "compat.h"
#include "shard/shard_notice.h"
#include "shard/shard_plan.h"
#include "shard/shard_run.h"

/* A request is copied as text, which must fit in one allocation. */
#define LARGEST_REQUEST (MaxAllocSize / 8)

#define NPY_HEADER_BYTES 128
#define NPY_PREFIX                                                                                 \
	"\x93NUMPY\x01\x00\x76\x00" /* version 1.0, and the rest of the header's length */

#ifdef WORDS_BIGENDIAN
#define NPY_FLOAT ">f4"
#else
#define NPY_FLOAT "<f4"
#endif

typedef struct ShardScan
{
	FdwRoutine routine; /* the node points here, which leads the callbacks to the rest */
	const FdwRoutine *original;
	const Shard *shard;
	const ShardRun *run;
	ForeignScanState *node;
	ShardNotices *notices;
	List *sources; /* an ExprState for each of the filter's */
} ShardScan;

struct ShardRun
{
	PlanState *plan;
	bool multivector;
	int count;
	ShardScan *scans;
	ExprContext *values; /* holds the filters' parameters */
	const Bitmapset *only;
	bool has_run;

	/* NULL queries are not sent: the request's query i is the micro-batch's positions[i]. */
	MemoryContext request_context;
	int64 first_query_index;
	int sent;
	int *positions;
};

/* A shard counts the queries of its request, but the caller those of the whole batch. */
static void
renumber_query(const ShardRun *run, ErrorData *error)
{
	static const char label[] = "query_index is ";
	char *number = error->detail != NULL ? strstr(error->detail, label) : NULL;
	char *rest;
	long index;

	if (number == NULL || run->first_query_index == 0)
		return;
	number += strlen(label);
	index = strtol(number, &rest, 10);
	if (index >= 1 && index <= run->sent)
		error->detail =
			psprintf("%.*s" INT64_FORMAT "%s", (int) (number - error->detail), error->detail,
					 run->first_query_index + run->positions[index - 1], rest);
}

static void
rethrow_with_name(const ShardScan *scan)
{
	ErrorData *error;

	if (geterrcode() == ERRCODE_QUERY_CANCELED)
		PG_RE_THROW();
	MemoryContextSwitchTo(scan->run->request_context);
	error = CopyErrorData();
	FlushErrorState();
	error->message = psprintf("could not search shard \"%s\" on server \"%s\": %s",
							  scan->shard->table_name, scan->shard->server_name, error->message);
	if (error->sqlerrcode == ERRCODE_UNDEFINED_FUNCTION &&
		strstr(error->message, "batchivf_search"))
		error->hint = "Run CREATE EXTENSION batchivf on the shard, in the same schema as here.";
	renumber_query(scan->run, error);
	ReThrowError(error);
}

static ShardScan *
scan_of(const void *node)
{
	return (ShardScan *) ((const ForeignScanState *) node)->fdwroutine;
}

/* Define a callback that calls postgres_fdw's, for one that talks to the server. */
#define NAMING_CALLBACK(name, callback, Argument, node, reads_answer)                              \
	static void name(Argument argument)                                                            \
	{                                                                                              \
		const ShardScan *scan = scan_of(node);                                                     \
                                                                                                   \
		if (reads_answer)                                                                          \
			shard_notices_listen(scan->notices);                                                   \
		PG_TRY();                                                                                  \
		{                                                                                          \
			scan->original->callback(argument);                                                    \
		}                                                                                          \
		PG_CATCH();                                                                                \
		{                                                                                          \
			shard_notices_stop(scan->notices);                                                     \
			rethrow_with_name(scan);                                                               \
		}                                                                                          \
		PG_END_TRY();                                                                              \
		shard_notices_stop(scan->notices);                                                         \
	}

NAMING_CALLBACK(send_request, ForeignAsyncRequest, AsyncRequest *, argument->requestee, true)
NAMING_CALLBACK(on_wait, ForeignAsyncConfigureWait, AsyncRequest *, argument->requestee, true)
NAMING_CALLBACK(on_notify, ForeignAsyncNotify, AsyncRequest *, argument->requestee, true)
NAMING_CALLBACK(on_rescan, ReScanForeignScan, ForeignScanState *, argument, false)
NAMING_CALLBACK(on_end, EndForeignScan, ForeignScanState *, argument, false)

static bool
is_asked(const ShardScan *scan)
{
	return scan->run->only == NULL ||
		   bms_is_member((int) (scan - scan->run->scans), scan->run->only);
}

static void
on_request(AsyncRequest *request)
{
	if (is_asked(scan_of(request->requestee)))
		send_request(request);
	else
		ExecAsyncRequestDone(request, NULL);
}

static void
on_explain(ForeignScanState *node, ExplainState *es)
{
	const ShardScan *scan = scan_of(node);

	scan->original->ExplainForeignScan(node, es);
	ExplainPropertyText("Shard Server", scan->shard->server_name, es);
	ExplainPropertyText("Shard Arguments", scan->shard->tuning, es);
	if (scan->shard->filter.text != NULL)
		ExplainPropertyText("Shard Filter", scan->shard->filter.text, es);
}

ShardRun *
shard_run_begin(List *shards, Metric metric, PlanState *plan)
{
	ShardRun *run = palloc0(sizeof(ShardRun));

	run->plan = plan;
	run->multivector = metric == METRIC_MAXSIM;
	run->count = list_length(shards);
	run->scans = palloc(run->count * sizeof(ShardScan));
	run->values = CreateExprContext(plan->state);
	run->request_context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf request", ALLOCSET_DEFAULT_SIZES);
	for (int i = 0; i < run->count; i++)
	{
		ForeignScanState *node = (ForeignScanState *) castNode(AppendState, plan)->appendplans[i];
		ShardScan *scan = &run->scans[i];

		*scan = (ShardScan){*node->fdwroutine, node->fdwroutine, list_nth(shards, i), run, node};
		scan->notices = shard_notices_begin(node, scan->shard->server_name);
		scan->sources = ExecInitExprList(scan->shard->filter.sources, plan);
		scan->routine.ForeignAsyncRequest = on_request;
		scan->routine.ForeignAsyncConfigureWait = on_wait;
		scan->routine.ForeignAsyncNotify = on_notify;
		scan->routine.ReScanForeignScan = on_rescan;
		scan->routine.EndForeignScan = on_end;
		scan->routine.ExplainForeignScan = on_explain;
		node->fdwroutine = &scan->routine;
	}
	return run;
}

/* A request is a rectangle, so a query of another length starts the next one. */
int
shard_run_batch_size(const Vectors *queries, int count)
{
	Size budget = Min(budget_bytes(BUDGET_SHARD_REQUEST), LARGEST_REQUEST);
	Vectors shape = {0};

	for (int i = 0; i < count; i++)
	{
		if (queries[i].count == 0)
			continue;
		if (shape.dims != 0 && queries[i].dims != shape.dims)
			return i;
		shape.dims = queries[i].dims;
		shape.count = Max(shape.count, queries[i].count);
		if ((Size) (i + 1) * shape.count * shape.dims * sizeof(float) > budget)
			return Max(i, 1);
	}
	return count;
}

static void
write_header(char *header, const char *shape)
{
	const char *text =
		psprintf("{'descr': '" NPY_FLOAT "', 'fortran_order': False, 'shape': (%s), }", shape);

	memset(header, ' ', NPY_HEADER_BYTES);
	memcpy(header, NPY_PREFIX, sizeof(NPY_PREFIX) - 1);
	memcpy(header + sizeof(NPY_PREFIX) - 1, text, strnlen(text, NPY_HEADER_BYTES));
	header[NPY_HEADER_BYTES - 1] = '\n';
}

/* The queries as a .npy file, in which zero vectors pad multivectors; NULL if all are NULL. */
static bytea *
write_request(ShardRun *run, const MicroBatch *batch)
{
	Vectors shape = {0};
	Size each;
	bytea *file;

	run->first_query_index = batch->first_query_index;
	run->positions = palloc0(Max(batch->count, 1) * sizeof(int));
	run->sent = batch->count == 0;
	for (int i = 0; i < batch->count; i++)
		if (batch->queries[i].count > 0)
		{
			run->positions[run->sent++] = i;
			shape.dims = batch->queries[i].dims;
			shape.count = Max(shape.count, batch->queries[i].count);
		}
	if (shape.count == 0)
		return NULL;

	each = (Size) shape.count * shape.dims * sizeof(float);
	file = palloc0(VARHDRSZ + NPY_HEADER_BYTES + run->sent * each);
	SET_VARSIZE(file, VARHDRSZ + NPY_HEADER_BYTES + run->sent * each);
	write_header(VARDATA(file), run->multivector
									? psprintf("%d, %d, %d", run->sent, shape.count, shape.dims)
									: psprintf("%d, %d", run->sent, shape.dims));
	for (int i = 0; i < run->sent; i++)
	{
		const Vectors *query = &batch->queries[run->positions[i]];

		memcpy(VARDATA(file) + NPY_HEADER_BYTES + i * each, query->values,
			   (Size) query->count * query->dims * sizeof(float));
	}
	return file;
}

static ParamExecData *
param_of(const ShardRun *run, const Param *param)
{
	return &run->plan->state->es_param_exec_vals[param->paramid];
}

/* postgres_fdw could do this itself, but it changes settings while it does. */
static void
evaluate_filter(const ShardRun *run, const ShardScan *scan)
{
	ListCell *target;
	ListCell *source;

	forboth (target, scan->shard->filter.targets, source, scan->sources)
	{
		ParamExecData *param = param_of(run, lfirst(target));

		param->value = ExecEvalExprSwitchContext(lfirst(source), run->values, &param->isnull);
	}
}

static void
set_argument(const ShardRun *run, const Shard *shard, ShardArgument which, Datum value, bool isnull)
{
	*param_of(run, list_nth(shard->arguments, which)) =
		(ParamExecData){.value = value, .isnull = isnull};
}

void
shard_run_set_batch(ShardRun *run, const MicroBatch *batch, const Bitmapset *only)
{
	MemoryContext caller = MemoryContextSwitchTo(run->request_context);
	bytea *request;

	MemoryContextReset(run->request_context);
	ResetExprContext(run->values);
	request = write_request(run, batch);
	run->only = only;
	MemoryContextSwitchTo(run->plan->state->es_query_cxt);
	for (const ShardScan *scan = run->scans; scan < run->scans + run->count; scan++)
	{
		const Shard *shard = scan->shard;
		PlanState *node = &scan->node->ss.ps;

		set_argument(run, shard, SHARD_K, Int64GetDatum(batch->k), batch->k == SEARCH_ALL_ROWS);
		set_argument(run, shard, SHARD_QUERIES, PointerGetDatum(request), request == NULL);
		set_argument(run, shard, SHARD_MIN_DISTANCE, Float8GetDatum(batch->min_distance), false);
		set_argument(run, shard, SHARD_MAX_DISTANCE, Float8GetDatum(batch->max_distance), false);
		if (is_asked(scan))
			evaluate_filter(run, scan);
		if (run->has_run)
			node->chgParam =
				bms_add_member(node->chgParam, linitial_node(Param, shard->arguments)->paramid);
	}
	run->has_run = true;
	MemoryContextSwitchTo(caller);
}

int
shard_run_read_row(const ShardRun *run, TupleTableSlot *row, BatchChannel *channel)
{
	int fields = row->tts_tupleDescriptor->natts - 2;

	for (const ShardScan *scan = run->scans; scan < run->scans + run->count; scan++)
	{
		int32 index;

		if (row != scan->node->ss.ss_ScanTupleSlot && row != scan->node->ss.ps.ps_ResultTupleSlot)
			continue;
		slot_getallattrs(row);
		index = row->tts_isnull[fields] ? 0 : DatumGetInt32(row->tts_values[fields]);
		if (index < 1 || index > run->sent || row->tts_isnull[fields + 1])
			ereport(ERROR, errcode(ERRCODE_FDW_ERROR),
					errmsg("shard \"%s\" on server \"%s\" returned a row that answers no query",
						   scan->shard->table_name, scan->shard->server_name));
		channel->table = scan->shard->table;
		channel->query = run->positions[index - 1];
		channel->distance = DatumGetFloat8(row->tts_values[fields + 1]);
		return (int) (scan - run->scans);
	}
	return -1;
}
