/*
 * progress.c
 *	  Reports in the last three progress parameters of the running command, which PostgreSQL's
 *	  own commands leave unused.  So it needs no shared memory of its own.
 */
#include "postgres.h"

#include "commands/progress.h"
#include "utils/backend_status.h"
#include "utils/rel.h"

#include "work/progress.h"

/* The view's definition has these numbers, plus 1, and this factor. */
#define PARAMETER_STEP 17 /* the index's OID times PHASES, plus the phase */
#define PARAMETER_TOTAL 18
#define PARAMETER_DONE 19
#define PHASES 256

StaticAssertDecl(
	PARAMETER_DONE<PGSTAT_NUM_PROGRESS_PARAM && PARAMETER_STEP> PROGRESS_SCAN_BLOCKS_DONE,
	"the parameters must be free");

char *
progress_phase_name(int64 phase)
{
	static char *const names[] = {[PROGRESS_CREATEIDX_SUBPHASE_INITIALIZE] = "initializing",
								  [PHASE_SCAN] = "scanning table",
								  [PHASE_SAMPLE] = "sampling rows",
								  [PHASE_TRAIN] = "training",
								  [PHASE_ENCODE] = "encoding and calibrating",
								  [PHASE_WRITE] = "writing lists",
								  [PHASE_NEIGHBORS] = "finding neighbors",
								  [PHASE_LINKS] = "writing and calibrating links",
								  [PHASE_REGROUP] = "splitting and merging lists",
								  [PHASE_REPACK] = "repacking lists",
								  [PHASE_COMPACT] = "compacting vectors",
								  [PHASE_RECLAIM] = "reclaiming pages"};

	return (uint64) phase < lengthof(names) ? names[phase] : NULL;
}

static ProgressCommandType
running_command(void)
{
	return MyBEEntry != NULL ? MyBEEntry->st_progress_command : PROGRESS_COMMAND_INVALID;
}

void
progress_phase(Relation index, Phase phase, int64 total)
{
	bool scan = phase == PHASE_SCAN;
	const int parameters[] = {PARAMETER_STEP,
							  PARAMETER_TOTAL,
							  PARAMETER_DONE,
							  PROGRESS_CREATEIDX_SUBPHASE,
							  scan ? PROGRESS_SCAN_BLOCKS_TOTAL : PROGRESS_CREATEIDX_TUPLES_TOTAL,
							  scan ? PROGRESS_SCAN_BLOCKS_DONE : PROGRESS_CREATEIDX_TUPLES_DONE};
	const int64 values[] = {
		(int64) RelationGetRelid(index) * PHASES + phase, total, 0, phase, total, 0};

	pgstat_progress_update_multi_param(running_command() == PROGRESS_COMMAND_CREATE_INDEX ? 6 : 3,
									   parameters, values);
}

void
progress_done(int64 done)
{
	pgstat_progress_update_param(PARAMETER_DONE, done);
	if (running_command() == PROGRESS_COMMAND_CREATE_INDEX)
		pgstat_progress_update_param(MyBEEntry->st_progress_param[PARAMETER_STEP] % PHASES ==
											 PHASE_SCAN
										 ? PROGRESS_SCAN_BLOCKS_DONE
										 : PROGRESS_CREATEIDX_TUPLES_DONE,
									 done);
}

bool
progress_begin(Relation table)
{
	if (running_command() != PROGRESS_COMMAND_INVALID)
		return false;
	pgstat_progress_start_command(PROGRESS_COMMAND_VACUUM, RelationGetRelid(table));
	pgstat_progress_update_param(PROGRESS_VACUUM_PHASE, PROGRESS_VACUUM_PHASE_INDEX_CLEANUP);
	return true;
}

void
progress_end(bool began)
{
	pgstat_progress_update_param(PARAMETER_STEP, 0);
	if (began)
		pgstat_progress_end_command();
}
