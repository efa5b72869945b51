/*
 * merge_node.h
 *	  BatchIvfMerge, which sorts the nearest rows of several tables in plain SQL.
 *	  Unlike Sort and Merge Append it is stable, so ties break by table and then
 *	  by row position, as they do in batchivf_search.
 */
#ifndef BATCHIVF_MERGE_NODE_H
#define BATCHIVF_MERGE_NODE_H

#include "nodes/extensible.h"

extern const CustomScanMethods merge_plan_methods;

#endif
