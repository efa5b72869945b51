/*
 * scan_node.h
 *	  BatchIvfScan, the executor node that searches one table.
 */
#ifndef BATCHIVF_SCAN_NODE_H
#define BATCHIVF_SCAN_NODE_H

#include "executor/scan_stream.h"
#include "executor/scan_threshold.h"

/* How batchivf_search talks to its scans, past the Append and Result nodes between them. */
typedef struct BatchChannel
{
	MicroBatch batch; /* each scan searches it when it is first read after a rescan */

	bool overflowed; /* a scan went past the batch's max_rows, and returns nothing */

	/* Set with each row that a scan returns.  Its rows come by query, then nearest first. */
	Index table; /* in the range table */
	int query;
	double distance;
} BatchChannel;

typedef struct ScanNode
{
	CustomScanState node; /* these two are a TableScanState */
	TableSearch *search;
	ScanPlan plan;
	TupleTableSlot *payload;
	int column_count;
	int *columns;		 /* where in the scan tuple each needed column goes */
	int distance_column; /* or -1 */

	/* In plain SQL, one of these. */
	Stream *stream;
	Threshold *threshold;

	/* In a recheck of locked rows; compiled on first use. */
	ExprState *recheck;
	ExprState *distance;

	/* In SCAN_BATCH. */
	BatchChannel *channel;
	MemoryContext answers_context;
	Answer *answers;
	int query;
	int64 position;
} ScanNode;

extern const CustomScanMethods scan_plan_methods;

/* The node, if it is a BatchIvfScan; else NULL. */
extern ScanNode *scan_node_of(PlanState *plan);

/* The ScanNodes of a started plan that are in SCAN_BATCH. */
extern List *scan_find_nodes(PlanState *plan);

extern void scan_explain(CustomScanState *node, List *ancestors, struct ExplainState *es);

/* If the scan has not been batched, say why and what to do; see misses.h. */
extern void scan_report_miss(const ScanNode *scan);
extern void scan_explain_batching(const ScanPlan *plan, struct ExplainState *es);

#endif
