/*
 * progress.h
 *	  What the views batchivf_progress and pg_stat_progress_create_index show.
 */
#ifndef BATCHIVF_PROGRESS_H
#define BATCHIVF_PROGRESS_H

#include "utils/relcache.h"

/* The subphases of pg_stat_progress_create_index, then those that only upkeep has. */
typedef enum Phase
{
	PHASE_SCAN = 2,
	PHASE_SAMPLE,
	PHASE_TRAIN,
	PHASE_ENCODE,
	PHASE_WRITE,
	PHASE_NEIGHBORS,
	PHASE_LINKS,
	PHASE_REGROUP,
	PHASE_REPACK,
	PHASE_COMPACT,
	PHASE_RECLAIM
} Phase;

extern char *progress_phase_name(int64 phase);

/* Scanning counts the table's blocks, repacking and compacting count lists, and the rest vectors.
 */
extern void progress_phase(Relation index, Phase phase, int64 total);
extern void progress_done(int64 done);

/* Outside any command that reports progress, appear as a VACUUM.  Pass the result to the end. */
extern bool progress_begin(Relation table);
extern void progress_end(bool began);

#endif
