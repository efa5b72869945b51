/*
 * worker_plan.c
 *	  Writes a search as a statement of one BatchIvfScan, and starts that
 *	  statement in a worker.
 *
 * The statement keeps the leader's range table and numbering of parameters, so
 * its expressions, row security included, are the leader's own.  The leader has
 * checked the privileges.
 */
#include "postgres.h"

#include "catalog/pg_proc.h"
#include "executor/execPartition.h"
#include "executor/executor.h"
#include "executor/nodeSubplan.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#include "compat.h"
#include "parallel/worker_plan.h"

static Node *
expressions_of(const TableSearch *search)
{
	const ScanPlan *plan = search->plan;

	return (Node *) list_make4(plan->vector, plan->shared_quals, plan->query_quals,
							   search->columns);
}

static Bitmapset *
query_params_of(const TableSearch *search)
{
	return scan_plan_add_params(NULL, (Node *) search->plan->query_quals);
}

static Bitmapset *
all_params_of(const TableSearch *search)
{
	return bms_union(search->rows->shared_params, query_params_of(search));
}

static List *
list_members(const Bitmapset *set)
{
	List *members = NIL;

	for (int member = -1; (member = bms_next_member(set, member)) >= 0;)
		members = lappend_int(members, member);
	return members;
}

/* The planner allows the parameters that InitPlans set, so those that we send pose as such. */
bool
parallel_plan_is_safe(const TableSearch *search)
{
	SubPlan sent = {.xpr.type = T_SubPlan, .setParam = list_members(all_params_of(search))};
	PlannerGlobal global = {.maxParallelHazard = PROPARALLEL_UNSAFE};
	PlannerInfo root = {.glob = &global, .init_plans = list_make1(&sent)};

	return is_parallel_safe(&root, expressions_of(search));
}

static Plan *
make_scan(const TableSearch *search)
{
	CustomScan *leader = (CustomScan *) search->rows->node->plan;
	CustomScan *node = makeNode(CustomScan);
	ScanPlan plan = {.facts = *search->facts,
					 .vector = search->plan->vector,
					 .shared_quals = search->plan->shared_quals,
					 .query_quals = search->plan->query_quals};
	ListCell *cell;

	plan.facts.mode = SCAN_BATCH;
	scan_plan_store(&plan, node);
	node->scan.scanrelid = leader->scan.scanrelid;
	node->methods = leader->methods;
	node->custom_plans = leader->custom_plans;
	node->custom_scan_tlist = search->columns;
	foreach (cell, search->columns)
	{
		TargetEntry *column = lfirst(cell);

		node->scan.plan.targetlist =
			lappend(node->scan.plan.targetlist,
					makeTargetEntry((Expr *) makeVarFromTargetEntry(INDEX_VAR, column),
									column->resno, NULL, false));
	}
	return &node->scan.plan;
}

static PlannedStmt *
make_statement(const TableSearch *search, bool with_subplans)
{
	EState *estate = search->rows->node->state;
	PlannedStmt *statement = makeNode(PlannedStmt);
	ListCell *cell;

	statement->commandType = CMD_SELECT;
	statement->planTree = make_scan(search);
	statement->paramExecTypes = estate->es_plannedstmt->paramExecTypes;
	COPY_RANGE_TABLE(statement, estate, with_subplans);
	foreach (cell, with_subplans ? estate->es_plannedstmt->subplans : NIL)
	{
		Plan *subplan = lfirst(cell);

		statement->subplans = lappend(statement->subplans,
									  subplan != NULL && subplan->parallel_safe ? subplan : NULL);
	}
	return statement;
}

static bool
find_client_params(Node *node, void *arg)
{
	Bitmapset **found = arg;

	if (node != NULL && IsA(node, Param) && ((Param *) node)->paramkind == PARAM_EXTERN)
		*found = bms_add_member(*found, ((Param *) node)->paramid);
	return node != NULL && expression_tree_walker(node, find_client_params, arg);
}

/* Those of the statement's $1, $2, ... that the search reads: another may hold all the queries. */
static ParamListInfo
needed_client_params(const TableSearch *search)
{
	ParamListInfo all = search->rows->node->state->es_param_list_info;
	Bitmapset *needed = NULL;
	ParamListInfo params;

	find_client_params(expressions_of(search), &needed);
	if (needed == NULL)
		return NULL;
	params = makeParamList(all->numParams);
	for (int i = 0; i < all->numParams; i++)
	{
		ParamExternData workspace;

		if (!bms_is_member(i + 1, needed))
			params->params[i] = (ParamExternData){.isnull = true};
		else if (all->paramFetch != NULL)
			params->params[i] = *all->paramFetch(all, i + 1, false, &workspace);
		else
			params->params[i] = all->params[i];
	}
	return params;
}

static char *
append_room(StringInfo out, Size bytes)
{
	enlargeStringInfo(out, (int) Min(bytes, MaxAllocSize));
	out->len += (int) bytes;
	return out->data + out->len - bytes;
}

static void
write_values(const EState *estate, const List *params, StringInfo out)
{
	ListCell *cell;

	foreach (cell, params)
	{
		const ParamExecData *param = &estate->es_param_exec_vals[lfirst_int(cell)];
		Oid type = list_nth_oid(estate->es_plannedstmt->paramExecTypes, lfirst_int(cell));
		int16 length = sizeof(Datum);
		bool by_value = true;
		char *room;

		if (OidIsValid(type))
			get_typlenbyval(type, &length, &by_value);
		room = append_room(out, datumEstimateSpace(param->value, param->isnull, by_value, length));
		datumSerialize(param->value, param->isnull, by_value, length, &room);
	}
}

void
parallel_plan_write(const TableSearch *search, const MicroBatch *batch, StringInfo out)
{
	EState *estate = search->rows->node->state;
	bool has_subplans = contain_subplans(expressions_of(search));
	ParamListInfo client = has_subplans ? estate->es_param_list_info : needed_client_params(search);
	List *params = list_members(all_params_of(search));
	List *query_params = batch->select_query != NULL ? list_members(query_params_of(search)) : NIL;
	char *room;

	appendStringInfoString(
		out, nodeToString(list_make3(make_statement(search, has_subplans), params, query_params)));
	appendStringInfoChar(out, '\0');
	room = append_room(out, EstimateParamListSpace(client));
	SerializeParamList(client, &room);

	ExecSetParamPlanMulti(all_params_of(search), search->rows->context);
	write_values(estate, params, out);
	for (int query = 0; query_params != NIL && query < batch->count; query++)
	{
		CHECK_FOR_INTERRUPTS();
		batch->select_query(batch->select_arg, query);
		write_values(estate, query_params, out);
	}
}

static NullableDatum *
read_values(char **cursor, Size count)
{
	NullableDatum *values = palloc_extended(count * sizeof(NullableDatum), MCXT_ALLOC_HUGE);

	for (Size i = 0; i < count; i++)
		values[i].value = datumRestore(cursor, &values[i].isnull);
	return values;
}

static void
set_params(EState *estate, const List *params, const NullableDatum *values)
{
	ListCell *cell;

	foreach (cell, params)
	{
		const NullableDatum *value = &values[foreach_current_index(cell)];

		estate->es_param_exec_vals[lfirst_int(cell)] =
			(ParamExecData){.value = value->value, .isnull = value->isnull};
	}
}

WorkerPlan *
parallel_plan_start(char *written, int query_count)
{
	WorkerPlan *plan = palloc0(sizeof(WorkerPlan));
	EState *estate = CreateExecutorState();
	MemoryContext caller = MemoryContextSwitchTo(estate->es_query_cxt);
	List *parts = stringToNode(written);
	PlannedStmt *statement = linitial(parts);
	List *params = lsecond(parts);
	char *cursor = written + strlen(written) + 1;
	ListCell *cell;

	estate->es_plannedstmt = statement;
	estate->es_snapshot = GetActiveSnapshot();
	estate->es_param_list_info = RestoreParamList(&cursor);
	estate->es_param_exec_vals =
		palloc0(list_length(statement->paramExecTypes) * sizeof(ParamExecData));
	set_params(estate, params, read_values(&cursor, list_length(params)));
	plan->query_params = lthird(parts);
	plan->query_values = read_values(&cursor, (Size) query_count * list_length(plan->query_params));

	INIT_RANGE_TABLE(estate, statement);
	foreach (cell, statement->subplans)
		estate->es_subplanstates =
			lappend(estate->es_subplanstates, ExecInitNode(lfirst(cell), estate, 0));
	plan->estate = estate;
	plan->node = ExecInitNode(statement->planTree, estate, 0);
	plan->search = ((TableScanState *) plan->node)->search;
	MemoryContextSwitchTo(caller);
	return plan;
}

void
parallel_plan_select_query(void *arg, int query)
{
	WorkerPlan *plan = arg;

	set_params(plan->estate, plan->query_params,
			   plan->query_values + (Size) query * list_length(plan->query_params));
}

void
parallel_plan_end(WorkerPlan *plan)
{
	ListCell *cell;

	ExecEndNode(plan->node);
	foreach (cell, plan->estate->es_subplanstates)
		ExecEndNode(lfirst(cell));
	ExecResetTupleTable(plan->estate->es_tupleTable, false);
	ExecCloseRangeTableRelations(plan->estate);
	FreeExecutorState(plan->estate);
}
