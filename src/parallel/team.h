/*
 * team.h
 *	  Searches one batch in one table with a team of the leader and its workers.
 */
#ifndef BATCHIVF_TEAM_H
#define BATCHIVF_TEAM_H

#include "table/table_search.h"

/*
 * Like table_search, but no process searches more than "slice_limit" queries at
 * once.  The leader does it all if "workers" is 0, or if none can be had.
 */
extern Answer *parallel_team_search(TableSearch *search, const MicroBatch *batch, int workers,
									int slice_limit);

#endif
