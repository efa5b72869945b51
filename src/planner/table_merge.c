/*
 * table_merge.c
 *	  Plans and executes BatchIvfMerge: a sort by distance and order of arrival.
 */
#include "postgres.h"

#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/tuplesort.h"

#include "planner/node.h"
#include "planner/path_walk.h"
#include "planner/scan_plan.h"
#include "planner/table_merge.h"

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
copy_columns(TupleTableSlot *to, TupleTableSlot *from, int count)
{
	slot_getallattrs(from);
	ExecClearTuple(to);
	memcpy(to->tts_values, from->tts_values, count * sizeof(Datum));
	memcpy(to->tts_isnull, from->tts_isnull, count * sizeof(bool));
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
		copy_columns(merge->numbered, row, merge->width);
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
	copy_columns(node->ss.ss_ScanTupleSlot, merge->sorted, merge->width);
	ExecStoreVirtualTuple(node->ss.ss_ScanTupleSlot);
	return node_project(node);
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

const CustomScanMethods table_merge_plan_methods = {"BatchIvfMerge", create_state};

static Plan *
create_plan_node(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist, List *clauses,
				 List *children)
{
	return pass_through_plan(&table_merge_plan_methods, tlist, children, path->custom_private);
}

static const CustomPathMethods path_methods = {"BatchIvfMerge", create_plan_node};

static bool
has_limited_scan(Path *path)
{
	PathFinds finds = {0};

	path_walk(path, &finds);
	return finds.scans != NIL && ((ScanPlan *) linitial(finds.scans))->facts.mode == SCAN_LIMIT;
}

static Path *
replace_sort(SortPath *sort)
{
	EquivalenceClass *key = linitial_node(PathKey, sort->path.pathkeys)->pk_eclass;
	Expr *distance = linitial_node(EquivalenceMember, key->ec_members)->em_expr;
	ListCell *cell;

	foreach (cell, sort->subpath->pathtarget->exprs)
		if (equal(lfirst(cell), distance))
			return node_make_path(&sort->path, &path_methods, list_make1(sort->subpath),
								  list_make1_int(foreach_current_index(cell) + 1));
	return &sort->path;
}

void
table_merge_replace_sorts(PlannerInfo *root, RelOptInfo *ordered)
{
	ListCell *cell;

	if (root->parse->limitCount == NULL)
		return;
	foreach (cell, ordered->pathlist)
	{
		Path **place = (Path **) &lfirst(cell);

		if (IsA(*place, ProjectionPath))
			place = &((ProjectionPath *) *place)->subpath;
		if (IsA(*place, SortPath) && has_limited_scan(*place))
			*place = replace_sort((SortPath *) *place);
	}
}
