/*
 * crew.h
 *	  Running numbered tasks on this backend and its parallel workers.
 *
 * Each process takes the lowest number that nobody has taken, until none is left.  So a job whose
 * tasks write to places of their own gives the same result with any number of workers.
 *
 *		CREW_JOB(batchivf_sum_job, SumArgument, 2, .task = sum_some_rows);
 *		...
 *		SumArgument argument = {.rows = rows, .sums = crew_alloc(crew, bytes), .count = count};
 *
 *		crew_run(crew, &batchivf_sum_job, &argument, &argument, tasks);
 *
 * Workers are started for each run, which takes a few milliseconds.  Between runs the backend is
 * not in parallel mode.  An error frees the crew's memory and files.
 */
#ifndef BATCHIVF_CREW_H
#define BATCHIVF_CREW_H

#include "storage/buffile.h"
#include "storage/dsm.h"

typedef struct Crew Crew;

typedef struct CrewJob
{
	const char *name;
	Size argument_bytes;

	/* The argument starts with so many pointers, each NULL or into memory from crew_alloc. */
	int pointers;

	/* In a worker, before its first task: make its state.  If NULL, the state is the argument. */
	void *(*begin)(Crew *crew, const void *argument);

	/* Runs in a memory context that is reset afterwards. */
	void (*task)(void *state, int number);

	/* In a worker that began, after its last task.  May be NULL. */
	void (*end)(void *state);

	/* In the leader, before its first task: work of its own, beside the workers'.  May be NULL. */
	void (*lead)(void *state);

	/*
	 * For a job in stages, which spares starting workers for each: the first task of a task's
	 * stage.  It waits for all before that one.  May be NULL.
	 */
	int (*stage_start)(const void *state, int number);
} CrewJob;

/* Workers find a job by its exported name. */
#define CREW_JOB(symbol, argument_type, ...)                                                       \
	extern PGDLLEXPORT const CrewJob symbol;                                                       \
	const CrewJob symbol = {#symbol, sizeof(argument_type), __VA_ARGS__}

/* With workers, the caller needs an active snapshot, and must not be in parallel mode. */
extern Crew *crew_begin(int workers);
extern void crew_end(Crew *crew);

/* How many processes there may be, and which of them this is: 0 is the leader. */
extern int crew_size(const Crew *crew);
extern int crew_member(const Crew *crew);

/*
 * Zeroed memory that workers can read and write.  If the system has too little shared memory it
 * is private, and the leader runs the jobs that use it alone.  Here and below the crew may be NULL.
 */
extern void *crew_alloc(Crew *crew, Size size);
extern void crew_free(Crew *crew, void *memory);

/* A segment of shared memory; or NULL, with a message at that level.  Not in parallel mode. */
extern dsm_segment *crew_try_segment(Size size, int message_level);

/*
 * Run tasks 0 .. tasks - 1, and return when all are done.  The leader's get "state"; workers get a
 * copy of the argument.  With no argument, the leader runs them all.
 */
extern void crew_run(Crew *crew, const CrewJob *job, const void *argument, void *state, int tasks);

/* From a task: count work as done, for the progress view.  Each run starts from 0. */
extern void crew_count(Crew *crew, int64 done);

/* A temporary file that any member can open once its writer has closed it. */
typedef struct CrewFile
{
	const char *kind;
	int number;
	int member;
} CrewFile;

extern BufFile *crew_create_file(Crew *crew, CrewFile name);
extern BufFile *crew_open_file(Crew *crew, CrewFile name); /* NULL if there is none */
extern void crew_delete_file(Crew *crew, CrewFile name);   /* if there is one */

/* Read so many bytes.  Returns false at the end of the file, if that is allowed. */
extern bool crew_read(BufFile *file, void *out, Size size, bool may_end);

#endif
