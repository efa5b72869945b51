/*
 * node.c
 *	  The routine parts of planning, starting and restarting a custom node.
 */
#include "postgres.h"

#include "executor/node.h"

Path *
node_make_path(const Path *model, const CustomPathMethods *methods, List *children, List *private)
{
	CustomPath *path = makeNode(CustomPath);

	path->path = *model;
	path->path.type = T_CustomPath;
	path->path.pathtype = T_CustomScan;
	path->path.parallel_aware = false;
	path->path.parallel_safe = false;
	path->methods = methods;
	path->custom_paths = children;
	path->custom_private = private;
	return &path->path;
}

Node *
node_create_state(Size size, const CustomExecMethods *methods)
{
	CustomScanState *node = (CustomScanState *) newNode(size, T_CustomScanState);

	node->methods = methods;
	return (Node *) node;
}

TupleTableSlot *
node_project_row(CustomScanState *node, TupleTableSlot *row)
{
	TupleTableSlot *slot = ExecClearTuple(node->ss.ss_ScanTupleSlot);
	int count = slot->tts_tupleDescriptor->natts;

	slot_getsomeattrs(row, count);
	memcpy(slot->tts_values, row->tts_values, count * sizeof(Datum));
	memcpy(slot->tts_isnull, row->tts_isnull, count * sizeof(bool));
	ExecStoreVirtualTuple(slot);
	return node_project(node);
}

Plan *
pass_through_plan(const CustomScanMethods *methods, List *tlist, List *children, List *private)
{
	CustomScan *node = makeNode(CustomScan);

	node->scan.plan.targetlist = tlist;
	node->methods = methods;
	node->custom_plans = children;
	node->custom_scan_tlist = copyObject(((Plan *) linitial(children))->targetlist);
	node->custom_private = private;
	return &node->scan.plan;
}

void
pass_through_begin(CustomScanState *node, EState *estate, int eflags)
{
	Plan *child = linitial(((CustomScan *) node->ss.ps.plan)->custom_plans);

	node->custom_ps = list_make1(ExecInitNode(child, estate, eflags));
}

void
pass_through_rescan(CustomScanState *node)
{
	PlanState *child = linitial(node->custom_ps);

	if (node->ss.ps.chgParam != NULL)
		UpdateChangedParamSet(child, node->ss.ps.chgParam);
	if (child->chgParam == NULL)
		ExecReScan(child);
}

void
pass_through_end(CustomScanState *node)
{
	ExecEndNode(linitial(node->custom_ps));
}
