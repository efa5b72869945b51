/*
 * shard_scan.c
 *	  Executes and explains BatchIvfShardScan and BatchIvfShards.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "catalog/pg_type.h"
#include "foreign/fdwapi.h"
#include "foreign/foreign.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/rel.h"
#include "utils/ruleutils.h"

#include "compat.h"
#include "executor/node.h"
#include "executor/scan_node.h"
#include "shard/shard_scan.h"
#include "shard/shard_set.h"

typedef struct ShardScanNode
{
	SteppedScan steps;
	ShardMember member;
	ShardSet *set; /* or NULL: it always runs its ordinary plan */

	bool started;
	const Answer *answer; /* or NULL for the ordinary plan */
	int64 position;
} ShardScanNode;

typedef struct ShardsNode
{
	CustomScanState node;
	List *scans;   /* ShardScanNodes */
	ShardSet *set; /* or NULL */
} ShardsNode;

/* The filter's sources go where the planner will see which parameters they read. */
void
shard_scan_store(const ScanPlan *plan, const Shard *shard, CustomScan *node)
{
	const ShardFilter *filter = &shard->filter;

	scan_plan_store(plan, node);
	node->custom_exprs = lappend(node->custom_exprs, filter->sources);
	node->custom_private = lappend(
		node->custom_private,
		list_make5(list_make1_oid(shard->user), shard->arguments, filter->params, filter->targets,
				   filter->text != NULL ? makeString(filter->text) : NULL));
}

static void
load_shard(const CustomScanState *node, ShardMember *member)
{
	const CustomScan *plan = (const CustomScan *) node->ss.ps.plan;
	List *stored = llast(plan->custom_private);

	scan_plan_load(plan, &member->plan);
	member->shard = (Shard){
		.table = plan->scan.scanrelid,
		.relation = RelationGetRelid(node->ss.ss_currentRelation),
		.user = linitial_oid(linitial(stored)),
		.arguments = lsecond(stored),
		.filter = {.text = llast(stored) != NULL ? strVal(llast(stored)) : NULL,
				   .params = lthird(stored),
				   .targets = lfourth(stored),
				   .sources = llast(plan->custom_exprs)},
		.vector = shard_plan_column((Node *) member->plan.vector),
	};
}

/*
 * A field for each column of the scan tuple.  Those that nothing reads are NULL,
 * and not fetched.
 */
static void
choose_fields(const CustomScan *plan, ShardMember *member)
{
	Shard *shard = &member->shard;
	Bitmapset *read = NULL;

	pull_varattnos((Node *) list_make2(plan->scan.plan.targetlist, plan->scan.plan.qual), INDEX_VAR,
				   &read);
	for (int i = 0; i < list_length(plan->custom_scan_tlist) - 1; i++)
	{
		Var *column = castNode(Var, list_nth_node(TargetEntry, plan->custom_scan_tlist, i)->expr);
		void *field = column;

		if (column->varattno == shard->vector->varattno)
			member->vector_field = i;
		if (column->varattno == TableOidAttributeNumber)
			field = makeConst(OIDOID, -1, InvalidOid, sizeof(Oid),
							  ObjectIdGetDatum(shard->relation), false, true);
		else if (!bms_is_member(i + 1 - FirstLowInvalidHeapAttributeNumber, read))
			field = makeNullConst(column->vartype, column->vartypmod, column->varcollid);
		shard->fields = lappend(shard->fields, field);
	}
}

static void
scan_begin(CustomScanState *node, EState *estate, int eflags)
{
	ShardMember *member = &((ShardScanNode *) node)->member;

	pass_through_begin(node, estate, eflags);
	member->node = &node->ss;
	member->steps = (SteppedScan *) node;
	((SteppedScan *) node)->plan = &member->plan;
	load_shard(node, member);
	choose_fields((CustomScan *) node->ss.ps.plan, member);
}

static TupleTableSlot *
scan_execute(CustomScanState *node)
{
	ShardScanNode *scan = (ShardScanNode *) node;

	if (!scan->started && scan->set != NULL)
		scan->answer = shard_set_answer(scan->set, &scan->member);
	scan->started = true;
	if (scan->answer == NULL)
	{
		TupleTableSlot *row = ExecProcNode(linitial(node->custom_ps));

		return TupIsNull(row) ? NULL : node_project_row(node, row);
	}
	while (scan->position < scan->answer->count)
	{
		const Neighbor *row = &scan->answer->neighbors[scan->position++];

		if (row->table != scan->member.number)
			continue;
		if (shard_set_load(&scan->member, scan->answer, row))
			return node_project(node);
		InstrCountFiltered1(node, 1);
	}
	return NULL;
}

static void
scan_rescan(CustomScanState *node)
{
	ShardScanNode *scan = (ShardScanNode *) node;

	scan->started = false;
	scan->position = 0;
	pass_through_rescan(node);
}

static void
explain_shard(CustomScanState *node, List *ancestors, ExplainState *es)
{
	const ShardMember *member = &((ShardScanNode *) node)->member;
	List *context = set_deparse_context_plan(es->deparse_cxt, node->ss.ps.plan, ancestors);
	ShardRequest request = shard_set_request(&member->plan);
	Oid server = GetForeignServerIdByRelId(member->shard.relation);

	ExplainPropertyText(
		"Order By", deparse_expression((Node *) member->plan.distance, context, es->verbose, false),
		es);
	ExplainPropertyText("Shard Server", GetForeignServer(server)->servername, es);
	ExplainPropertyText("Shard Arguments", shard_plan_tuning(&request), es);
	if (member->shard.filter.text != NULL)
		ExplainPropertyText("Shard Filter", member->shard.filter.text, es);
	if (member->ability == SHARD_CANNOT_SEARCH)
		ExplainPropertyText(
			"Index Not Used",
			"the shard has no batchivf_search that this user can call on this column", es);
	if (!es->analyze)
		return;
	ExplainPropertyInteger("Queries", NULL, member->queries, es);
	ExplainPropertyInteger("Batches", NULL, member->calls[SHARD_SEARCH], es);
	ExplainPropertyInteger("Row Fetches", NULL, member->calls[SHARD_ROWS], es);
}

static const CustomExecMethods scan_exec_methods = {
	.CustomName = "BatchIvfShardScan",
	.BeginCustomScan = scan_begin,
	.ExecCustomScan = scan_execute,
	.EndCustomScan = pass_through_end,
	.ReScanCustomScan = scan_rescan,
	.ExplainCustomScan = explain_shard,
};

static Node *
create_scan_state(CustomScan *plan)
{
	return node_create_state(sizeof(ShardScanNode), &scan_exec_methods);
}

const CustomScanMethods shard_scan_methods = {"BatchIvfShardScan", create_scan_state};

static void find_scans(ShardsNode *shards, PlanState *node, PartitionPruneState *pruning,
					   int subplan);

static void
find_in_subplans(ShardsNode *shards, PlanState **subplans, int count, PartitionPruneState *pruning)
{
	for (int i = 0; i < count; i++)
		find_scans(shards, subplans[i], pruning != NULL && pruning->do_exec_prune ? pruning : NULL,
				   i);
}

/* Those of this query level.  The last two arguments are of the nearest Append above the node. */
static void
find_scans(ShardsNode *shards, PlanState *node, PartitionPruneState *pruning, int subplan)
{
	AppendState *append = (AppendState *) node;
	MergeAppendState *merge = (MergeAppendState *) node;
	CustomScanState *custom = (CustomScanState *) node;

	check_stack_depth();
	if (node == NULL)
		return;
	if (IsA(node, AppendState))
		find_in_subplans(shards, append->appendplans, append->as_nplans, append->as_prune_state);
	else if (IsA(node, MergeAppendState))
		find_in_subplans(shards, merge->mergeplans, merge->ms_nplans, merge->ms_prune_state);
	else if (!IsA(node, CustomScanState))
		find_scans(shards, outerPlanState(node), pruning, subplan);
	else if (custom->methods == &scan_exec_methods)
	{
		((ShardScanNode *) node)->member.pruning = pruning;
		((ShardScanNode *) node)->member.subplan = subplan;
		shards->scans = lappend(shards->scans, node);
	}
	else if (custom->custom_ps != NIL && custom->methods != shards->node.methods)
		find_scans(shards, linitial(custom->custom_ps), pruning, subplan);
}

/* While a row is rechecked for a concurrent update, PostgreSQL runs no scan asynchronously. */
static void
shards_begin(CustomScanState *node, EState *estate, int eflags)
{
	ShardsNode *shards = (ShardsNode *) node;
	List *members = NIL;
	ListCell *cell;

	pass_through_begin(node, estate, eflags);
	find_scans(shards, linitial(node->custom_ps), NULL, 0);
	if (shards->scans == NIL || estate->es_epq_active != NULL)
		return;
	foreach (cell, shards->scans)
		members = lappend(members, &((ShardScanNode *) lfirst(cell))->member);
	shards->set = shard_set_begin(members);
	foreach (cell, shards->scans)
		((ShardScanNode *) lfirst(cell))->set = shards->set;
}

static TupleTableSlot *
shards_execute(CustomScanState *node)
{
	TupleTableSlot *row = ExecProcNode(linitial(node->custom_ps));

	return TupIsNull(row) ? NULL : node_project_row(node, row);
}

static void
shards_rescan(CustomScanState *node)
{
	ShardsNode *shards = (ShardsNode *) node;

	if (shards->set != NULL)
		shard_set_rescan(shards->set, node->ss.ps.chgParam);
	pass_through_rescan(node);
}

static void
shards_end(CustomScanState *node)
{
	ShardsNode *shards = (ShardsNode *) node;

	if (shards->set != NULL)
		shard_set_end(shards->set);
	ExecEndNode(linitial(node->custom_ps));
}

static void
shards_explain(CustomScanState *node, List *ancestors, ExplainState *es)
{
	ShardsNode *shards = (ShardsNode *) node;

	if (shards->set != NULL)
		scan_explain_batching(&((ShardScanNode *) linitial(shards->scans))->member.plan, es);
}

static const CustomExecMethods shards_exec_methods = {
	.CustomName = "BatchIvfShards",
	.BeginCustomScan = shards_begin,
	.ExecCustomScan = shards_execute,
	.EndCustomScan = shards_end,
	.ReScanCustomScan = shards_rescan,
	.ExplainCustomScan = shards_explain,
};

static Node *
create_shards_state(CustomScan *plan)
{
	return node_create_state(sizeof(ShardsNode), &shards_exec_methods);
}

const CustomScanMethods shards_methods = {"BatchIvfShards", create_shards_state};
