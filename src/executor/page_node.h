/*
 * page_node.h
 *	  BatchIvfPages, which stands under a Limit and keeps pages of one size from overlapping.
 */
#ifndef BATCHIVF_PAGE_NODE_H
#define BATCHIVF_PAGE_NODE_H

#include "table/scan_plan.h"

/*
 * The items of the plan node's custom_private.  Its custom_exprs are the LIMIT and
 * the OFFSET; with none, it only keeps the Limit's bound from a sort below.
 */
enum
{
	PAGES_LEVEL,   /* Integer: the limit_level of the scans that it drives */
	PAGES_PARAM,   /* Integer: an executor parameter that nothing reads */
	PAGES_COLUMNS, /* integer list: the columns, from 0, that tell one row from another */
};

/* How the state of a BatchIvfShardScan starts.  It has no Stream to be told of the steps. */
typedef struct SteppedScan
{
	CustomScanState node;
	const ScanPlan *plan;
	int step;
	int last_step;
} SteppedScan;

extern const CustomScanMethods page_plan_methods;

#endif
