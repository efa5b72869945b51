/*
 * team.c
 *	  Starts the workers, deals out slices of the batch, and gathers the answers.
 *
 * A query's answer does not depend on its batch, so any division gives the same
 * rows.  Each process takes its next slice from a shared counter: first a large
 * one, whose queries share most of their lists, then ever smaller ones, so that
 * all finish together.
 *
 * The workers have gone, and parallel mode has ended, before a row is returned.
 * So the statement around the search may do anything, writing included.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "optimizer/optimizer.h"
#include "pgstat.h"
#include "storage/condition_variable.h"
#include "storage/proc.h"
#include "tcop/tcopprot.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "parallel/answers.h"
#include "parallel/team.h"
#include "parallel/worker_plan.h"

/* The sizes of slices are judgements, from the benchmark's "batches" section on two cores. */

/* A worker's first slice, as a part of an even share. */
#define FIRST_SLICE 0.8

/* Slices shrink no further than this, since they would share too little. */
#define SMALLEST_SLICE 512

/*
 * A worker takes a page fault for all the memory that it uses, which a larger
 * slice does not repay.
 */
#define LARGEST_WORKER_SLICE 2048

/* A worker is slow to exit, since it unmaps all that it read.  So the leader searches meanwhile. */
#define QUERIES_FOR_A_LAST_ONE 16
#define MOST_LAST_QUERIES 1024

/* If its answers fit in its queue, a worker can exit while the leader is still searching. */
#define SMALLEST_QUEUE ((Size) 64 * 1024)
#define ALL_QUEUES ((Size) 4 * 1024 * 1024)

/*
 * A query reads few pages, so more recent buffers than this would cost more to
 * copy than they save.
 */
#define RECENT_FOR_A_QUERY 256

/* The parts of the shared memory. */
enum
{
	PART_JOB = 1,
	PART_STATEMENT_TEXT,
	PART_PLAN,
	PART_RECENT,
	PART_QUERIES,
	PART_QUEUES
};

typedef struct Job
{
	MicroBatch batch; /* without its pointers */
	SearchOptions options;
	FilterStrategy strategy;

	int processes; /* how many are expected to take slices */
	int slice_limit;
	int reserved; /* the leader starts first, so an even share is its own, and is not copied */
	Size queue_bytes;

	pg_atomic_uint32 next_query;
	pg_atomic_uint32 queries_copied; /* a flag */
	pg_atomic_uint32 overflowed;	 /* a flag: some slice went past its part of max_rows */
	ConditionVariable copy_done;
} Job;

/* One process's view of the batch. */
typedef struct Slice
{
	const MicroBatch *whole;
	int first;
	int count; /* 0 before the first slice */
} Slice;

PGDLLEXPORT void batchivf_worker_main(dsm_segment *segment, shm_toc *parts);

static int
slice_size(const Job *job, int remaining, bool is_first)
{
	int even_share = (job->batch.count - 1) / job->processes + 1;
	int size = remaining / job->processes;
	int smallest = Min(SMALLEST_SLICE, even_share);

	if (is_first && job->processes > 1)
		size = (int) (even_share * FIRST_SLICE);
	size = Max(size, smallest);
	if (remaining - size < smallest / 2)
		size = remaining;
	if (IsParallelWorker())
		size = Min(size, LARGEST_WORKER_SLICE);
	return Min(size, job->slice_limit);
}

/* Returns false if no query is left. */
static bool
take_slice(Job *job, Slice *slice)
{
	uint32 first = pg_atomic_read_u32(&job->next_query);
	int end = job->batch.count;
	int count;

	if (IsParallelWorker() && job->reserved > 0)
		end -= Min(end / QUERIES_FOR_A_LAST_ONE, MOST_LAST_QUERIES);
	do
	{
		if ((int) first >= end || pg_atomic_read_u32(&job->overflowed))
			return false;
		count = slice_size(job, end - (int) first, slice->count == 0);
	} while (!pg_atomic_compare_exchange_u32(&job->next_query, &first, first + count));
	slice->first = (int) first;
	slice->count = count;
	return true;
}

static void
select_in_slice(void *arg, int query)
{
	const Slice *slice = arg;

	slice->whole->select_query(slice->whole->select_arg, slice->first + query);
}

static Answer *
search_slice(TableSearch *search, Job *job, Slice *slice)
{
	MicroBatch batch = *slice->whole;
	Answer *answers;

	batch.queries += slice->first;
	batch.count = slice->count;
	if (batch.first_query_index > 0)
		batch.first_query_index += slice->first;
	batch.select_query = batch.select_query != NULL ? select_in_slice : NULL;
	batch.select_arg = slice;
	batch.payload_share = (double) job->processes * slice->count / job->batch.count;
	if (batch.max_rows > 0)
		batch.max_rows = batch.max_rows * slice->count / job->batch.count + 1;
	answers = table_search(search, &batch);
	if (answers == NULL)
		pg_atomic_write_u32(&job->overflowed, 1);
	return answers;
}

static Size
element_bytes(const Vectors *query)
{
	return (Size) query->count * query->dims * sizeof(float);
}

/* In shared memory the queries' headers come first, and then their elements, in order. */
static Size
queries_bytes(const Vectors *queries, int count)
{
	Size bytes = count * sizeof(Vectors);

	for (int i = 0; i < count; i++)
		bytes += element_bytes(&queries[i]);
	return bytes;
}

/* Copy the workers' queries to shared memory, while the workers are starting up. */
static void
publish_queries(Job *job, const MicroBatch *batch, Vectors *shared)
{
	const Vectors *queries = batch->queries + job->reserved;
	int count = batch->count - job->reserved;
	char *elements = (char *) (shared + count);

	for (int i = 0; i < count; i++)
	{
		shared[i] = queries[i];
		if (queries[i].count > 0)
			memcpy(elements, queries[i].values, element_bytes(&queries[i]));
		elements += element_bytes(&queries[i]);
	}
	pg_atomic_fetch_add_u32(&job->queries_copied, 1);
	ConditionVariableBroadcast(&job->copy_done);
}

static Vectors *
await_queries(Job *job, const Vectors *shared)
{
	Vectors *queries = palloc_extended(job->batch.count * sizeof(Vectors), MCXT_ALLOC_HUGE);
	const char *elements = (const char *) (shared + job->batch.count - job->reserved);

	while (pg_atomic_fetch_add_u32(&job->queries_copied, 0) == 0)
		ConditionVariableSleep(&job->copy_done, PG_WAIT_EXTENSION);
	ConditionVariableCancelSleep();

	for (int i = job->reserved; i < job->batch.count; i++)
	{
		queries[i] = shared[i - job->reserved];
		queries[i].values = (const float *) elements;
		elements += element_bytes(&queries[i]);
	}
	return queries;
}

static shm_mq *
queue_of(shm_toc *parts, const Job *job, int worker)
{
	char *queues = shm_toc_lookup(parts, PART_QUEUES, false);

	return (shm_mq *) (queues + worker * job->queue_bytes);
}

/* Without the leader's recent buffers, a new worker would look up and checksum every page that it
 * reads. */
static void
export_recent_buffers(const TableSearch *search, int queries, StringInfo out)
{
	int most = Min(queries, 16384) * RECENT_FOR_A_QUERY;

	recent_export(search->rows->table, most, out);
	if (search->index != NULL)
		recent_export(search->index, most, out);
}

static void
import_recent_buffers(const TableSearch *search, const int32 *exported)
{
	exported = recent_import(search->rows->table, exported);
	if (search->index != NULL)
		recent_import(search->index, exported);
}

/* Returns the messages that hold the answers. */
static List *
search_as_worker(Job *job, WorkerPlan *plan, const Vectors *queries)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf answers", ALLOCSET_DEFAULT_SIZES);
	MicroBatch batch = job->batch;
	Slice slice = {.whole = &batch};
	List *messages = NIL;

	batch.queries = queries;
	batch.select_query = plan->query_params != NIL ? parallel_plan_select_query : NULL;
	batch.select_arg = plan;
	plan->search->options = job->options;
	plan->search->strategy = job->strategy;
	while (take_slice(job, &slice))
	{
		MemoryContext caller = MemoryContextSwitchTo(context);
		Answer *answers = search_slice(plan->search, job, &slice);

		MemoryContextSwitchTo(caller);
		if (answers != NULL)
			messages = parallel_answers_pack(messages, answers, slice.first, slice.count);
		MemoryContextReset(context);
	}
	return messages;
}

void
batchivf_worker_main(dsm_segment *segment, shm_toc *parts)
{
	Job *job = shm_toc_lookup(parts, PART_JOB, false);
	shm_mq *queue = queue_of(parts, job, ParallelWorkerNumber);
	shm_mq_handle *handle;
	WorkerPlan *plan;
	WorkerTotals totals;
	List *messages;

	debug_query_string = shm_toc_lookup(parts, PART_STATEMENT_TEXT, false);
	pgstat_report_activity(STATE_RUNNING, debug_query_string);
	shm_mq_set_sender(queue, MyProc);
	handle = shm_mq_attach(queue, segment, NULL);

	InstrStartParallelQuery();
	plan = parallel_plan_start(shm_toc_lookup(parts, PART_PLAN, false), job->batch.count);
	import_recent_buffers(plan->search, shm_toc_lookup(parts, PART_RECENT, false));
	messages =
		search_as_worker(job, plan, await_queries(job, shm_toc_lookup(parts, PART_QUERIES, false)));
	totals = (WorkerTotals){.counters = plan->search->counters};
	InstrEndParallelQuery(&totals.buffers, &totals.wal);
	parallel_answers_send(handle, messages, &totals);
	parallel_plan_end(plan);
}

static void
search_as_leader(TableSearch *search, Job *job, const MicroBatch *batch, Answer *answers)
{
	Slice slice = {.whole = batch};

	for (int done = 0; done < job->reserved || take_slice(job, &slice); done += slice.count)
	{
		Answer *found;

		if (done < job->reserved)
			slice = (Slice){batch, done, Min(job->reserved - done, job->slice_limit)};
		found = search_slice(search, job, &slice);
		if (found == NULL)
			break;
		memcpy(answers + slice.first, found, slice.count * sizeof(Answer));
	}
}

static void
add_part(ParallelContext *context, uint64 key, const void *contents, Size bytes)
{
	void *part = shm_toc_allocate(context->toc, bytes);

	shm_toc_insert(context->toc, key, part);
	if (contents != NULL)
		memcpy(part, contents, bytes);
}

/* Returns the shared copy of the job.  The workers will run under the active snapshot. */
static Job *
share_job(ParallelContext *context, const Job *job, const MicroBatch *batch, StringInfo plan,
		  StringInfo recent)
{
	const char *text = debug_query_string != NULL ? debug_query_string : "";
	Size bytes[] = {
		[PART_JOB] = sizeof(Job),
		[PART_STATEMENT_TEXT] = strlen(text) + 1,
		[PART_PLAN] = plan->len,
		[PART_RECENT] = recent->len,
		[PART_QUERIES] =
			queries_bytes(batch->queries + job->reserved, batch->count - job->reserved),
		[PART_QUEUES] = context->nworkers * job->queue_bytes,
	};
	const void *contents[lengthof(bytes)] = {[PART_JOB] = job,
											 [PART_STATEMENT_TEXT] = text,
											 [PART_PLAN] = plan->data,
											 [PART_RECENT] = recent->data};
	Job *shared;

	for (int part = PART_JOB; part <= PART_QUEUES; part++)
		shm_toc_estimate_chunk(&context->estimator, bytes[part]);
	shm_toc_estimate_keys(&context->estimator, PART_QUEUES);
	InitializeParallelDSM(context);
	for (int part = PART_JOB; part <= PART_QUEUES; part++)
		add_part(context, part, contents[part], bytes[part]);

	shared = shm_toc_lookup(context->toc, PART_JOB, false);
	pg_atomic_init_u32(&shared->next_query, job->reserved);
	pg_atomic_init_u32(&shared->queries_copied, 0);
	pg_atomic_init_u32(&shared->overflowed, 0);
	ConditionVariableInit(&shared->copy_done);
	for (int worker = 0; worker < context->nworkers; worker++)
		shm_mq_set_receiver(
			shm_mq_create(queue_of(context->toc, shared, worker), shared->queue_bytes), MyProc);
	return shared;
}

static void
gather(ParallelContext *context, const Job *job, TableSearch *search, Answer *answers)
{
	bool complete = true;

	for (int worker = 0; worker < context->nworkers_launched; worker++)
	{
		shm_mq_handle *queue = shm_mq_attach(queue_of(context->toc, job, worker), context->seg,
											 context->worker[worker].bgwhandle);
		WorkerTotals totals;

		if (parallel_answers_receive(queue, answers, &totals))
		{
			table_counters_add(&search->counters, &totals.counters);
			InstrAccumParallelQuery(&totals.buffers, &totals.wal);
		}
		else
			complete = false;
		shm_mq_detach(queue);
	}

	/* This raises the error that made a worker go. */
	WaitForParallelWorkersToFinish(context);
	if (!complete)
		ereport(ERROR, errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				errmsg("a parallel worker ended before it had sent its answers"));
}

/* Returns false, having searched nothing, if no worker could be started. */
static bool
search_with_workers(TableSearch *search, Job *own, const MicroBatch *batch, int workers,
					Answer *answers)
{
	Job job = *own;
	double answer_bytes = (double) table_search_answer_bytes(search, batch->k) * batch->count;
	ParallelContext *context;
	StringInfoData plan;
	StringInfoData recent;
	Job *shared;
	int launched;

	job.processes = workers + parallel_leader_participation;
	job.reserved = parallel_leader_participation ? batch->count / job.processes : 0;
	job.queue_bytes = MAXALIGN(Max((Size) Min(answer_bytes, ALL_QUEUES) / workers, SMALLEST_QUEUE));
	initStringInfo(&plan);
	parallel_plan_write(search, batch, &plan);
	initStringInfo(&recent);
	export_recent_buffers(search, batch->count, &recent);

	PushActiveSnapshot(search->rows->snapshot);
	EnterParallelMode();
	context = CreateParallelContext("$libdir/batchivf", "batchivf_worker_main", workers);
	shared = share_job(context, &job, batch, &plan, &recent);
	pfree(plan.data);
	pfree(recent.data);
	LaunchParallelWorkers(context);
	launched = context->nworkers_launched;
	if (launched > 0)
	{
		shared->processes = launched + parallel_leader_participation;
		publish_queries(shared, batch, shm_toc_lookup(context->toc, PART_QUERIES, false));
		if (parallel_leader_participation)
			search_as_leader(search, shared, batch, answers);
		gather(context, shared, search, answers);
		pg_atomic_write_u32(&own->overflowed, pg_atomic_read_u32(&shared->overflowed));
	}
	DestroyParallelContext(context);
	ExitParallelMode();
	PopActiveSnapshot();

	table_counters_add(&search->counters,
					   &(TableCounters){.workers_planned = workers, .workers_launched = launched});
	return launched > 0;
}

Answer *
parallel_team_search(TableSearch *search, const MicroBatch *batch, int workers, int slice_limit)
{
	Answer *answers =
		palloc_extended(batch->count * sizeof(Answer), MCXT_ALLOC_HUGE | MCXT_ALLOC_ZERO);
	Job job = {.batch = *batch,
			   .options = search->options,
			   .strategy = search->strategy,
			   .processes = 1,
			   .slice_limit = slice_limit};

	pg_atomic_init_u32(&job.next_query, 0);
	pg_atomic_init_u32(&job.overflowed, 0);
	if (workers == 0 || !search_with_workers(search, &job, batch, workers, answers))
		search_as_leader(search, &job, batch, answers);
	return pg_atomic_read_u32(&job.overflowed) ? NULL : answers;
}
