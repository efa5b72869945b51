/*
 * crew.c
 *	  A parallel context for each run, and segments of shared memory that outlast it.
 */
#include "postgres.h"

#include <fcntl.h>

#include "access/parallel.h"
#include "access/xact.h"
#include "executor/instrument.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/condition_variable.h"
#include "storage/sharedfileset.h"
#include "utils/builtins.h"
#include "utils/memutils.h"

#include "work/attempt.h"
#include "work/crew.h"
#include "work/progress.h"

#define LIBRARY "$libdir/batchivf"
#define MOST_POINTERS 12

#define KEY_RUN 1
#define KEY_ARGUMENT 2

/* What the members share for the crew's whole life. */
typedef struct Common
{
	SharedFileSet files;
	int size;
	pg_atomic_uint32 next_task;
	pg_atomic_uint32 finished; /* tasks, of a job in stages */
	ConditionVariable one_finished;
	pg_atomic_uint64 done;
} Common;

struct Crew
{
	MemoryContext context;
	dsm_segment *segment;
	Common *common;
	int member;
	List *segments; /* from crew_alloc */
};

/* A pointer, as another process can follow it. */
typedef struct Place
{
	dsm_handle segment; /* DSM_HANDLE_INVALID for NULL */
	Size offset;
} Place;

typedef struct Usage
{
	BufferUsage buffers;
	WalUsage wal;
} Usage;

typedef struct Run
{
	NameData job;
	Size argument_bytes;
	dsm_handle common;
	int tasks;
	Place places[MOST_POINTERS];
	Usage usage[FLEXIBLE_ARRAY_MEMBER]; /* of each worker */
} Run;

extern PGDLLEXPORT void batchivf_crew_main(dsm_segment *segment, shm_toc *toc);

Crew *
crew_begin(int workers)
{
	Crew *crew = palloc0(sizeof(Crew));

	crew->context = CurrentMemoryContext;
	crew->segment = dsm_create(sizeof(Common), 0);
	crew->common = dsm_segment_address(crew->segment);
	crew->common->size = workers + 1;
	pg_atomic_init_u32(&crew->common->next_task, 0);
	pg_atomic_init_u32(&crew->common->finished, 0);
	ConditionVariableInit(&crew->common->one_finished);
	pg_atomic_init_u64(&crew->common->done, 0);
	SharedFileSetInit(&crew->common->files, crew->segment);
	return crew;
}

void
crew_end(Crew *crew)
{
	ListCell *cell;

	foreach (cell, crew->segments)
		dsm_detach(lfirst(cell));
	list_free(crew->segments);
	dsm_detach(crew->segment);
	pfree(crew);
}

int
crew_size(const Crew *crew)
{
	return crew != NULL ? crew->common->size : 1;
}

int
crew_member(const Crew *crew)
{
	return crew != NULL ? crew->member : 0;
}

typedef struct SegmentRequest
{
	Size size;
	dsm_segment *segment;
} SegmentRequest;

static void
create_segment(void *arg)
{
	SegmentRequest *request = arg;

	request->segment = dsm_create(request->size, 0);
	dsm_pin_mapping(request->segment);
}

/* A container often has less shared memory than maintenance_work_mem, and nothing must fail for
 * that. */
dsm_segment *
crew_try_segment(Size size, int message_level)
{
	SegmentRequest request = {.size = Max(size, 1)};
	ErrorData *error = attempt(create_segment, &request);

	if (error != NULL && error->sqlerrcode == ERRCODE_QUERY_CANCELED)
		ReThrowError(error);
	if (error != NULL)
		ereport(message_level,
				(errmsg("batchivf goes on with private memory, which other processes cannot use"),
				 errdetail_internal("%s", error->message)));
	if (request.segment != NULL)
		dsm_unpin_mapping(request.segment);
	return request.segment;
}

void *
crew_alloc(Crew *crew, Size size)
{
	dsm_segment *segment = crew_size(crew) > 1 ? crew_try_segment(size, NOTICE) : NULL;
	MemoryContext caller;

	if (segment == NULL)
		return MemoryContextAllocExtended(CurrentMemoryContext, size,
										  MCXT_ALLOC_HUGE | MCXT_ALLOC_ZERO);
	caller = MemoryContextSwitchTo(crew->context);
	crew->segments = lappend(crew->segments, segment);
	MemoryContextSwitchTo(caller);

	/* A segment from the pool of min_dynamic_shared_memory has been used before. */
	if (min_dynamic_shared_memory > 0)
		memset(dsm_segment_address(segment), 0, size);
	return dsm_segment_address(segment);
}

static dsm_segment *
segment_of(const Crew *crew, const char *pointer)
{
	ListCell *cell;

	foreach (cell, crew != NULL ? crew->segments : NIL)
	{
		const char *start = dsm_segment_address(lfirst(cell));

		if (pointer >= start && pointer < start + dsm_segment_map_length(lfirst(cell)))
			return lfirst(cell);
	}
	return NULL;
}

void
crew_free(Crew *crew, void *memory)
{
	dsm_segment *segment = segment_of(crew, memory);

	if (segment == NULL)
	{
		pfree(memory);
		return;
	}
	crew->segments = list_delete_ptr(crew->segments, segment);
	dsm_detach(segment);
}

/* Returns false if a pointer is to private memory. */
static bool
find_places(const Crew *crew, const CrewJob *job, const void *argument, Place *places)
{
	Assert(job->pointers <= MOST_POINTERS);
	for (Size i = 0; i < (Size) job->pointers; i++)
	{
		const char *pointer;
		dsm_segment *segment;

		memcpy(&pointer, (const char *) argument + i * sizeof(pointer), sizeof(pointer));
		segment = segment_of(crew, pointer);
		if (segment == NULL && pointer != NULL)
			return false;
		if (segment != NULL)
			places[i] = (Place){dsm_segment_handle(segment),
								pointer - (const char *) dsm_segment_address(segment)};
	}
	return true;
}

static dsm_segment *
attach(dsm_handle handle)
{
	dsm_segment *segment = dsm_find_mapping(handle);

	if (segment == NULL)
		segment = dsm_attach(handle);
	if (segment == NULL)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("could not map dynamic shared memory segment")));
	return segment;
}

/* The worker's copy of the argument.  Its segments stay mapped until the worker exits. */
static void *
receive_argument(const Run *run, const CrewJob *job, const void *shared)
{
	char *argument = memcpy(palloc(job->argument_bytes), shared, job->argument_bytes);

	for (Size i = 0; i < (Size) job->pointers; i++)
	{
		dsm_segment *segment;
		const char *pointer;

		if (run->places[i].segment == DSM_HANDLE_INVALID)
			continue;
		segment = attach(run->places[i].segment);
		dsm_pin_mapping(segment);
		pointer = (const char *) dsm_segment_address(segment) + run->places[i].offset;
		memcpy(argument + i * sizeof(pointer), &pointer, sizeof(pointer));
	}
	return argument;
}

static int
next_task(Crew *crew, int last)
{
	return crew != NULL ? (int) pg_atomic_fetch_add_u32(&crew->common->next_task, 1) : last + 1;
}

/* No task of a stage can finish before those of the last, so a count of them is enough. */
static void
run_in_its_stage(Common *common, const CrewJob *job, void *state, int number)
{
	uint32 earlier = job->stage_start(state, number);

	while (pg_atomic_fetch_add_u32(&common->finished, 0) < earlier)
		ConditionVariableSleep(&common->one_finished, PG_WAIT_EXTENSION);
	ConditionVariableCancelSleep();
	job->task(state, number);
	pg_atomic_fetch_add_u32(&common->finished, 1);
	ConditionVariableBroadcast(&common->one_finished);
}

static void
run_tasks(Crew *crew, const CrewJob *job, void *state, int first, int tasks)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf task", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);

	for (int number = first; number < tasks; number = next_task(crew, number))
	{
		CHECK_FOR_INTERRUPTS();
		if (crew != NULL && job->stage_start != NULL)
			run_in_its_stage(crew->common, job, state, number);
		else
			job->task(state, number);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
}

void
batchivf_crew_main(dsm_segment *segment, shm_toc *toc)
{
	Run *run = shm_toc_lookup(toc, KEY_RUN, false);
	const CrewJob *job =
		(const CrewJob *) load_external_function(LIBRARY, NameStr(run->job), true, NULL);
	Crew crew = {.context = CurrentMemoryContext,
				 .segment = attach(run->common),
				 .member = ParallelWorkerNumber + 1};
	int first;

	if (job->argument_bytes != run->argument_bytes)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("batchivf's library was replaced after this session loaded it"),
						errhint("Reconnect.")));
	crew.common = dsm_segment_address(crew.segment);
	SharedFileSetAttach(&crew.common->files, crew.segment);
	InstrStartParallelQuery();
	first = next_task(&crew, 0);
	if (first < run->tasks)
	{
		void *state = receive_argument(run, job, shm_toc_lookup(toc, KEY_ARGUMENT, false));

		if (job->begin != NULL)
			state = job->begin(&crew, state);
		run_tasks(&crew, job, state, first, run->tasks);
		if (job->end != NULL)
			job->end(state);
	}
	InstrEndParallelQuery(&run->usage[ParallelWorkerNumber].buffers,
						  &run->usage[ParallelWorkerNumber].wal);
	dsm_detach(crew.segment);
}

static void
run_with_workers(Crew *crew, const CrewJob *job, const Run *plan, const void *argument, void *state)
{
	int workers = Min(crew_size(crew), plan->tasks) - 1;
	Size run_bytes = sizeof(Run) + workers * sizeof(Usage);
	ParallelContext *parallel;
	Run *run;

	EnterParallelMode();
	parallel = CreateParallelContext(LIBRARY, "batchivf_crew_main", workers);
	shm_toc_estimate_chunk(&parallel->estimator, run_bytes);
	shm_toc_estimate_chunk(&parallel->estimator, job->argument_bytes);
	shm_toc_estimate_keys(&parallel->estimator, 2);
	InitializeParallelDSM(parallel);
	run = memcpy(shm_toc_allocate(parallel->toc, run_bytes), plan, sizeof(Run));
	shm_toc_insert(parallel->toc, KEY_RUN, run);
	shm_toc_insert(parallel->toc, KEY_ARGUMENT,
				   memcpy(shm_toc_allocate(parallel->toc, job->argument_bytes), argument,
						  job->argument_bytes));
	LaunchParallelWorkers(parallel);
	ereport(DEBUG1, (errmsg_internal("%s: %d tasks with %d parallel workers", job->name,
									 plan->tasks, parallel->nworkers_launched)));

	if (job->lead != NULL)
		job->lead(state);
	run_tasks(crew, job, state, next_task(crew, 0), plan->tasks);
	WaitForParallelWorkersToFinish(parallel);
	for (int i = 0; i < parallel->nworkers_launched; i++)
		InstrAccumParallelQuery(&run->usage[i].buffers, &run->usage[i].wal);
	DestroyParallelContext(parallel);
	ExitParallelMode();
}

void
crew_run(Crew *crew, const CrewJob *job, const void *argument, void *state, int tasks)
{
	Run plan = {.argument_bytes = job->argument_bytes, .tasks = tasks};

	if (crew != NULL)
	{
		pg_atomic_write_u32(&crew->common->next_task, 0);
		pg_atomic_write_u32(&crew->common->finished, 0);
		pg_atomic_write_u64(&crew->common->done, 0);
	}
	if (Min(crew_size(crew), tasks) <= 1 || argument == NULL ||
		!find_places(crew, job, argument, plan.places))
	{
		if (job->lead != NULL)
			job->lead(state);
		run_tasks(NULL, job, state, 0, tasks);
		return;
	}
	namestrcpy(&plan.job, job->name);
	plan.common = dsm_segment_handle(crew->segment);
	run_with_workers(crew, job, &plan, argument, state);
}

void
crew_count(Crew *crew, int64 done)
{
	uint64 total = pg_atomic_add_fetch_u64(&crew->common->done, done);

	if (crew->member == 0)
		progress_done((int64) total);
}

static const char *
file_name(CrewFile name, char *room)
{
	snprintf(room, NAMEDATALEN, "%s.%d.%d", name.kind, name.number, name.member);
	return room;
}

BufFile *
crew_create_file(Crew *crew, CrewFile name)
{
	char room[NAMEDATALEN];

	return BufFileCreateFileSet(&crew->common->files.fs, file_name(name, room));
}

BufFile *
crew_open_file(Crew *crew, CrewFile name)
{
	char room[NAMEDATALEN];

	return BufFileOpenFileSet(&crew->common->files.fs, file_name(name, room), O_RDONLY, true);
}

void
crew_delete_file(Crew *crew, CrewFile name)
{
	char room[NAMEDATALEN];

	BufFileDeleteFileSet(&crew->common->files.fs, file_name(name, room), true);
}

bool
crew_read(BufFile *file, void *out, Size size, bool may_end)
{
	Size got = file != NULL ? BufFileRead(file, out, size) : 0;

	CHECK_FOR_INTERRUPTS();
	if (got != size && (got > 0 || !may_end))
		ereport(ERROR, (errcode(ERRCODE_IO_ERROR), errmsg("temporary file ends too early")));
	return got == size;
}
