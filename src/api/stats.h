/*
 * stats.h
 *	  What batchivf_stats says of one leaf index.
 */
#ifndef BATCHIVF_STATS_H
#define BATCHIVF_STATS_H

#include "utils/relcache.h"

/* A jsonb object. */
extern Datum stats_of_index(Relation index);

#endif
