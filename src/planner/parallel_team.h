/*
 * parallel_team.h
 *	  Searches one batch in one table with a team of the leader and its workers.
 */
#ifndef BATCHIVF_PARALLEL_TEAM_H
#define BATCHIVF_PARALLEL_TEAM_H

#include "planner/table_search.h"

/*
 * Like table_search, but no process searches more than "slice_limit" queries at
 * once.  The leader does it all if "workers" is 0, or if none can be had.
 */
extern Answer *parallel_team_search(TableSearch *search, const MicroBatch *batch, int workers,
									int slice_limit);

#endif
