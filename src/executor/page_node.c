/*
 * page_node.c
 *	  Executes BatchIvfPages.
 *
 * A search for 20 rows can find some that a search for 10 missed, so its second half is
 * not the second page.  Instead, for LIMIT n OFFSET i * n, this node runs its whole
 * input for n rows, then for 2n, 4n and so on.  Each step passes on rows that no
 * earlier one has, until as many have been passed as the step's size.  So the sequence
 * depends on n alone, and each page is a sorted part of one step.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/datum.h"
#include "utils/hsearch.h"

#include "compat.h"
#include "executor/node.h"
#include "executor/page_node.h"
#include "executor/scan_node.h"

/* Rows that are alike in the columns that tell them apart. */
typedef struct PassedRows
{
	uint64 hash;
	int64 passed;
	int64 met; /* how many, in the step below */
	int step;
} PassedRows;

typedef struct PageNode
{
	CustomScanState node;
	List *limits; /* ExprStates */
	bool started;
	int step;
	int last_step;
	int64 size; /* of this step; -1 for no end */
	int64 passed;
	HTAB *rows;
	int64 announced; /* counts the scans that have been told of a step */
} PageNode;

static void *
plan_item(const PageNode *pages, int item)
{
	return list_nth(((CustomScan *) pages->node.ss.ps.plan)->custom_private, item);
}

/* It returns its input's own slots. */
static void
begin(CustomScanState *node, EState *estate, int eflags)
{
	PlanState *state = &node->ss.ps;

	pass_through_begin(node, estate, eflags);
	((PageNode *) node)->limits =
		ExecInitExprList(((CustomScan *) state->plan)->custom_exprs, state);
	state->resultops = ExecGetResultSlotOps(linitial(node->custom_ps), &state->resultopsfixed);
	state->resultopsset = true;
}

static SteppedScan *
stepped_scan_of(PlanState *node)
{
	bool is_one = IsA(node, CustomScanState) &&
				  strcmp(((CustomScanState *) node)->methods->CustomName, "BatchIvfShardScan") == 0;

	return is_one ? (SteppedScan *) node : NULL;
}

/* Tell the scans of the step, and mark each node above one as changed, so that it runs again. */
static bool
announce_step(PlanState *node, void *arg)
{
	PageNode *pages = arg;
	ScanNode *scan = scan_node_of(node);
	SteppedScan *shard = stepped_scan_of(node);
	const ScanPlan *plan = scan != NULL ? &scan->plan : shard != NULL ? shard->plan : NULL;
	int param = intVal(plan_item(pages, PAGES_PARAM));
	bool driven = plan != NULL && plan->page != NULL &&
				  plan->facts.limit_level == intVal(plan_item(pages, PAGES_LEVEL));
	int64 before = pages->announced;

	pages->announced += driven;
	if (driven && shard != NULL)
	{
		shard->step = pages->step;
		shard->last_step = pages->last_step;
	}
	else if (driven)
		stream_set_step(scan->stream, pages->step, pages->last_step);
	else
		planstate_tree_walker(node, announce_step, arg);
	if (pages->announced > before)
		node->chgParam = bms_add_member(node->chgParam, param);
	return false;
}

static void
start_step(PageNode *pages)
{
	PlanState *input = linitial(pages->node.custom_ps);
	MemoryContext caller = MemoryContextSwitchTo(input->state->es_query_cxt);

	announce_step(input, pages);
	ExecSetTupleBound(pages->size, input);
	MemoryContextSwitchTo(caller);
}

static int64
evaluate(PageNode *pages, int which, int64 if_null)
{
	bool isnull;
	Datum value = ExecEvalExprSwitchContext(list_nth(pages->limits, which),
											pages->node.ss.ps.ps_ExprContext, &isnull);

	return isnull ? if_null : DatumGetInt64(value);
}

/* An OFFSET that starts no page gets one step, in which the scans keep to their own limit. */
static void
start(PageNode *pages)
{
	int64 count = evaluate(pages, 0, -1);
	int64 offset = evaluate(pages, 1, 0);
	bool has_end = count > 0 && count <= PG_INT64_MAX / 4 && offset <= PG_INT64_MAX / 4;
	HASHCTL control = {.keysize = sizeof(uint64),
					   .entrysize = sizeof(PassedRows),
					   .hcxt = pages->node.ss.ps.state->es_query_cxt};

	pages->step = pages->last_step = 0;
	pages->passed = 0;
	while (has_end && offset % count == 0 && count << pages->last_step <= offset)
		pages->last_step++;
	pages->size = pages->last_step > 0 ? count : has_end ? count + offset : -1;
	hash_destroy(pages->rows);
	pages->rows = NULL;
	if (pages->last_step > 0)
		pages->rows =
			hash_create("batchivf pages", 64, &control, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	start_step(pages);
}

/* A value that is stored out of line is known by its pointer. */
static uint64
hash_row(const PageNode *pages, TupleTableSlot *row)
{
	uint64 hash = 0;
	ListCell *cell;

	slot_getallattrs(row);
	foreach (cell, (List *) plan_item(pages, PAGES_COLUMNS))
	{
		Form_pg_attribute type = TupleDescAttr(row->tts_tupleDescriptor, lfirst_int(cell));
		Datum value = row->tts_values[lfirst_int(cell)];
		const char *bytes = type->attbyval ? (const char *) &value : DatumGetPointer(value);
		Size length = sizeof(Datum);

		if (row->tts_isnull[lfirst_int(cell)])
			length = 0;
		else if (type->attlen == -1)
		{
			if (!VARATT_IS_EXTERNAL_ONDISK(bytes))
				bytes = (const char *) PG_DETOAST_DATUM_PACKED(value);
			length = VARSIZE_ANY_EXHDR(bytes);
			bytes = VARDATA_ANY(bytes);
		}
		else if (!type->attbyval)
			length = datumGetSize(value, false, type->attlen);
		hash = hash_bytes_extended((const unsigned char *) bytes, (int) length, hash + 1);
	}
	return hash;
}

/* The last step's rows need not be remembered. */
static bool
is_new(PageNode *pages, TupleTableSlot *row)
{
	ExprContext *context = pages->node.ss.ps.ps_ExprContext;
	MemoryContext caller = MemoryContextSwitchTo(context->ecxt_per_tuple_memory);
	uint64 hash = hash_row(pages, row);
	bool found;
	PassedRows *alike = hash_search(
		pages->rows, &hash, pages->step < pages->last_step ? HASH_ENTER : HASH_FIND, &found);

	MemoryContextSwitchTo(caller);
	ResetExprContext(context);
	if (alike == NULL)
		return true;
	if (!found || alike->step != pages->step)
		*alike = (PassedRows){hash, found ? alike->passed : 0, 0, pages->step};
	if (++alike->met <= alike->passed)
		return false;
	alike->passed++;
	return true;
}

/* A step that ends before it is full has met every row. */
static TupleTableSlot *
execute(CustomScanState *node)
{
	PageNode *pages = (PageNode *) node;
	TupleTableSlot *row;

	if (!pages->started && pages->limits != NIL)
		start(pages);
	pages->started = true;
	if (pages->last_step == 0)
		return ExecProcNode(linitial(node->custom_ps));
	if (pages->passed == pages->size && pages->step < pages->last_step)
	{
		pages->step++;
		pages->size *= 2;
		start_step(pages);
	}
	do
	{
		CHECK_FOR_INTERRUPTS();
		row = ExecProcNode(linitial(node->custom_ps));
	} while (!TupIsNull(row) && !is_new(pages, row));
	pages->passed += !TupIsNull(row);
	return row;
}

static void
rescan(CustomScanState *node)
{
	((PageNode *) node)->started = false;
	pass_through_rescan(node);
}

static const CustomExecMethods exec_methods = {
	.CustomName = "BatchIvfPages",
	.BeginCustomScan = begin,
	.ExecCustomScan = execute,
	.EndCustomScan = pass_through_end,
	.ReScanCustomScan = rescan,
};

static Node *
create_state(CustomScan *plan)
{
	return node_create_state(sizeof(PageNode), &exec_methods);
}

const CustomScanMethods page_plan_methods = {"BatchIvfPages", create_state};
