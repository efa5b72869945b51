/*
 * node.h
 *	  What the custom plan nodes have in common.
 */
#ifndef BATCHIVF_NODE_H
#define BATCHIVF_NODE_H

#include "executor/executor.h"
#include "nodes/extensible.h"

/* A path with the rows, order and costs of "model", which it is to replace. */
extern Path *node_make_path(const Path *model, const CustomPathMethods *methods, List *children,
							List *private);

/* A zeroed state of this size that starts with a CustomScanState. */
extern Node *node_create_state(Size size, const CustomExecMethods *methods);

/* The node's result for the row in its scan slot. */
static inline TupleTableSlot *
node_project(CustomScanState *node)
{
	if (node->ss.ps.ps_ProjInfo == NULL)
		return node->ss.ss_ScanTupleSlot;
	ResetExprContext(node->ss.ps.ps_ExprContext);
	node->ss.ps.ps_ExprContext->ecxt_scantuple = node->ss.ss_ScanTupleSlot;
	return ExecProject(node->ss.ps.ps_ProjInfo);
}

/* The same for a row in another slot, whose first columns are those of the scan slot. */
extern TupleTableSlot *node_project_row(CustomScanState *node, TupleTableSlot *row);

/* For a node that returns the rows of its one child. */
extern Plan *pass_through_plan(const CustomScanMethods *methods, List *tlist, List *children,
							   List *private);
extern void pass_through_begin(CustomScanState *node, EState *estate, int eflags);
extern void pass_through_rescan(CustomScanState *node);
extern void pass_through_end(CustomScanState *node);

#endif
