/*
 * call_node.h
 *	  BatchIvfSearch, which takes the place of a Function Scan of batchivf_search
 *	  so that rows stream out and only the fields that the query names are read.
 */
#ifndef BATCHIVF_CALL_NODE_H
#define BATCHIVF_CALL_NODE_H

#include "nodes/extensible.h"

/*
 * The plan node's custom_exprs has the call.  Its scan tuple has the function's
 * columns and then single fields of "item".  These are the items of custom_private.
 */
enum
{
	CALL_NODE_FIELDS,	 /* integer list: the attribute numbers of the single fields */
	CALL_NODE_WHOLE_ITEM /* Boolean: every field is needed; there are no single ones then */
};

extern const CustomScanMethods call_plan_methods;

extern void call_node_consider(PlannerInfo *root, RelOptInfo *rel, RangeTblEntry *rte);

#endif
