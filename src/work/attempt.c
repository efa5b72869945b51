/*
 * attempt.c
 *	  Catches an error in a subtransaction, as PL/pgSQL's exception blocks do.
 *
 * A subtransaction that writes no row gets no transaction id, so it leaves the
 * backend's entry in the process array alone.  That makes it safe in VACUUM,
 * whose xmin others ignore.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/backend_status.h"
#include "utils/resowner.h"

#include "work/attempt.h"

/* A command's row in its pg_stat_progress view, which rolling back a subtransaction removes. */
typedef struct Progress
{
	ProgressCommandType command;
	Oid target;
	int64 values[PGSTAT_NUM_PROGRESS_PARAM];
} Progress;

static Progress
save_progress(void)
{
	Progress progress = {MyBEEntry->st_progress_command, MyBEEntry->st_progress_command_target};

	memcpy(progress.values, MyBEEntry->st_progress_param, sizeof(progress.values));
	return progress;
}

static void
restore_progress(const Progress *progress)
{
	pgstat_progress_start_command(progress->command, progress->target);
	for (int i = 0; i < PGSTAT_NUM_PROGRESS_PARAM; i++)
		pgstat_progress_update_param(i, progress->values[i]);
}

ErrorData *
attempt(void (*work)(void *), void *arg)
{
	MemoryContext caller = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	const Progress progress = save_progress();
	ErrorData *volatile error = NULL;

	Assert(!IsInParallelMode());
	BeginInternalSubTransaction(NULL);
	MemoryContextSwitchTo(caller);
	PG_TRY();
	{
		work(arg);
		ReleaseCurrentSubTransaction();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(caller);
		error = CopyErrorData();
		FlushErrorState();
		RollbackAndReleaseCurrentSubTransaction();
		restore_progress(&progress);
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	CurrentResourceOwner = owner;
	return error;
}
