/*
 * merge_node.c
 *	  Executes BatchIvfMerge: a sort by distance and order of arrival.
 */
#include "postgres.h"

#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/tuplesort.h"

#include "executor/merge_node.h"
#include "executor/node.h"

typedef struct MergeNode
{
	CustomScanState node;
	int width;				  /* of the input */
	TupleTableSlot *numbered; /* an input row and its number */
	TupleTableSlot *sorted;
	Tuplesortstate *sort;
	bool filled;
} MergeNode;

static void
begin(CustomScanState *node, EState *estate, int eflags)
{
	MergeNode *merge = (MergeNode *) node;
	TupleDesc input = node->ss.ss_ScanTupleSlot->tts_tupleDescriptor;
	TupleDesc numbered = CreateTemplateTupleDesc(input->natts + 1);

	pass_through_begin(node, estate, eflags);
	merge->width = input->natts;
	for (int i = 1; i <= merge->width; i++)
		TupleDescCopyEntry(numbered, (AttrNumber) i, input, (AttrNumber) i);
	TupleDescInitEntry(numbered, (AttrNumber) (merge->width + 1), NULL, INT8OID, -1, 0);
	merge->numbered = ExecInitExtraTupleSlot(estate, numbered, &TTSOpsVirtual);
	merge->sorted = ExecInitExtraTupleSlot(estate, numbered, &TTSOpsMinimalTuple);
}

static void
fill(MergeNode *merge)
{
	CustomScan *plan = (CustomScan *) merge->node.ss.ps.plan;
	AttrNumber keys[] = {(AttrNumber) linitial_int(plan->custom_private),
						 (AttrNumber) (merge->width + 1)};
	Oid operators[] = {Float8LessOperator, Int8LessOperator};
	Oid collations[] = {InvalidOid, InvalidOid};
	bool nulls_first[] = {false, false};

	if (merge->sort == NULL)
		merge->sort = tuplesort_begin_heap(merge->numbered->tts_tupleDescriptor, 2, keys, operators,
										   collations, nulls_first, work_mem, NULL, TUPLESORT_NONE);
	else
		tuplesort_reset(merge->sort);
	for (int64 number = 0;; number++)
	{
		TupleTableSlot *row = ExecProcNode(linitial(merge->node.custom_ps));

		if (TupIsNull(row))
			break;
		slot_getallattrs(row);
		ExecClearTuple(merge->numbered);
		memcpy(merge->numbered->tts_values, row->tts_values, merge->width * sizeof(Datum));
		memcpy(merge->numbered->tts_isnull, row->tts_isnull, merge->width * sizeof(bool));
		merge->numbered->tts_values[merge->width] = Int64GetDatum(number);
		merge->numbered->tts_isnull[merge->width] = false;
		tuplesort_puttupleslot(merge->sort, ExecStoreVirtualTuple(merge->numbered));
	}
	tuplesort_performsort(merge->sort);
	merge->filled = true;
}

static TupleTableSlot *
execute(CustomScanState *node)
{
	MergeNode *merge = (MergeNode *) node;

	if (!merge->filled)
		fill(merge);
	if (!tuplesort_gettupleslot(merge->sort, true, false, merge->sorted, NULL))
		return NULL;
	return node_project_row(node, merge->sorted);
}

static void
rescan(CustomScanState *node)
{
	((MergeNode *) node)->filled = false;
	pass_through_rescan(node);
}

static void
end(CustomScanState *node)
{
	MergeNode *merge = (MergeNode *) node;

	ExecClearTuple(merge->sorted);
	if (merge->sort != NULL)
		tuplesort_end(merge->sort);
	ExecEndNode(linitial(node->custom_ps));
}

static const CustomExecMethods exec_methods = {
	.CustomName = "BatchIvfMerge",
	.BeginCustomScan = begin,
	.ExecCustomScan = execute,
	.EndCustomScan = end,
	.ReScanCustomScan = rescan,
};

static Node *
create_state(CustomScan *plan)
{
	return node_create_state(sizeof(MergeNode), &exec_methods);
}

const CustomScanMethods merge_plan_methods = {"BatchIvfMerge", create_state};
