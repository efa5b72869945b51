/*
 * group_search.h
 *	  Searches a micro-batch for each query's k nearest groups of rows.
 */
#ifndef BATCHIVF_GROUP_SEARCH_H
#define BATCHIVF_GROUP_SEARCH_H

#include "table/nearest_groups.h"
#include "table/table_search.h"

typedef bool (*DistanceTest)(void *arg, double distance);

/*
 * Make the search one for the plan's groups.  "keys" are their expressions, which
 * may read the distance as an ExprContext's domainValue.  "admits" is optional, and
 * narrows the range of each batch.
 */
extern void group_search_begin(TableSearch *search, List *keys, DistanceTest admits, void *arg);

/*
 * Like parallel_search, which it is unless the search has groups.  Then k counts
 * groups, and an answer has the nearest row of each; in SCAN_WITH_TIES also those that tie.
 */
extern Answer *group_search(TableSearch *search, const MicroBatch *batch);

#endif
