/*
 * merge_node.c
 *	  Executes BatchIvfMerge: a sort by the level's keys, and then by order of arrival.
 *
 * Above row locks it also puts back each row's marks, since WHERE CURRENT OF takes
 * the row that was locked last to be the cursor's.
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
	StringInfoData marks; /* for each input row, each ExecRowMark's curCtid; or unused */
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
	if (boolVal(lsecond(((CustomScan *) node->ss.ps.plan)->custom_private)))
		initStringInfo(&merge->marks);

	/* Its columns are its input's.  A projection would take two calls of random() to be one. */
	node->ss.ps.ps_ProjInfo = NULL;
}

/* Each key in the plan is a list of its column, operator, collation and NULLS FIRST. */
static Tuplesortstate *
open_sort(const MergeNode *merge)
{
	List *keys =
		lappend(list_copy(linitial(((CustomScan *) merge->node.ss.ps.plan)->custom_private)),
				list_make4_oid(merge->width + 1, Int8LessOperator, InvalidOid, false));
	int count = list_length(keys);
	AttrNumber *columns = palloc(count * sizeof(AttrNumber));
	Oid *operators = palloc(count * sizeof(Oid));
	Oid *collations = palloc(count * sizeof(Oid));
	bool *nulls_first = palloc(count * sizeof(bool));

	for (int i = 0; i < count; i++)
	{
		List *key = list_nth(keys, i);

		columns[i] = (AttrNumber) linitial_oid(key);
		operators[i] = lsecond_oid(key);
		collations[i] = lthird_oid(key);
		nulls_first[i] = lfourth_oid(key);
	}
	return tuplesort_begin_heap(merge->numbered->tts_tupleDescriptor, count, columns, operators,
								collations, nulls_first, work_mem, NULL, TUPLESORT_NONE);
}

/* Returns the row's place in "marks", which also serves as its number. */
static int64
save_marks(MergeNode *merge)
{
	const EState *estate = merge->node.ss.ps.state;
	int64 place = merge->marks.len;

	for (Index i = 0; i < estate->es_range_table_size; i++)
		if (estate->es_rowmarks[i] != NULL)
			appendBinaryStringInfo(&merge->marks, (char *) &estate->es_rowmarks[i]->curCtid,
								   sizeof(ItemPointerData));
	return place;
}

static void
restore_marks(const MergeNode *merge)
{
	const EState *estate = merge->node.ss.ps.state;
	bool isnull;
	int64 place = DatumGetInt64(slot_getattr(merge->sorted, merge->width + 1, &isnull));
	const ItemPointerData *saved = (const ItemPointerData *) (merge->marks.data + place);

	for (Index i = 0; i < estate->es_range_table_size; i++)
		if (estate->es_rowmarks[i] != NULL)
			estate->es_rowmarks[i]->curCtid = *saved++;
}

static void
fill(MergeNode *merge)
{
	merge->marks.len = 0;
	if (merge->sort == NULL)
		merge->sort = open_sort(merge);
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
		merge->numbered->tts_values[merge->width] =
			Int64GetDatum(merge->marks.data != NULL ? save_marks(merge) : number);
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
	if (merge->marks.data != NULL)
		restore_marks(merge);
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
