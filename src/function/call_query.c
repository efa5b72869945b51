/*
 * call_query.c
 *	  Rewrites and plans a call's query, and gives its tables their scans.
 */
#include "postgres.h"

#include "jit/jit.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/paths.h"
#include "rewrite/rewriteHandler.h"
#include "rewrite/rewriteManip.h"
#include "tcop/tcopprot.h"
#include "tcop/utility.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/typcache.h"

#include "function/call_metric.h"
#include "function/call_parse.h"
#include "function/call_query.h"
#include "planner/path_walk.h"
#include "planner/scan_path.h"
#include "shard/shard_plan.h"

/* The query's parameter list leads the hook to the CallQuery; this address marks such a list. */
static char call_marker;

/*
 * Keep the planner from turning EXISTS and IN into joins, in the filter and in
 * views, so that they stay conditions on the table.
 */
static Node *
shield_sublinks(Node *condition)
{
	BooleanTest *test;
	ListCell *cell;

	if (!checkExprHasSubLink(condition))
		return condition;
	if (is_andclause(condition))
	{
		foreach (cell, ((BoolExpr *) condition)->args)
			lfirst(cell) = shield_sublinks(lfirst(cell));
		return condition;
	}
	test = makeNode(BooleanTest);
	test->arg = (Expr *) condition;
	test->booltesttype = IS_TRUE;
	test->location = -1;
	return (Node *) test;
}

static void
shield_query(Query *query)
{
	List *from = query->jointree->fromlist;
	RangeTblEntry *source;

	check_stack_depth();
	if (list_length(from) != 1 || !IsA(linitial(from), RangeTblRef))
		return;
	query->jointree->quals = shield_sublinks(query->jointree->quals);
	source = list_nth(query->rtable, linitial_node(RangeTblRef, from)->rtindex - 1);
	if (source->rtekind == RTE_SUBQUERY && !source->security_barrier)
		shield_query(source->subquery);
}

/* A coordinator knows a shard's NOTICEs by this file's name: see fdw_internals.h. */
static void
notice_skipped(Oid relation)
{
	ereport(NOTICE, errmsg("skipping \"%s\", which has no trained batchivf index for this search",
						   get_rel_name(relation)));
}

/* Returns the fields, with those that tell groups apart. */
static List *
add_group_fields(const Call *call, List *fields, CallQuery *result)
{
	ListCell *name;

	fields = list_copy(fields);
	foreach (name, call->distinct_on)
	{
		AttrNumber field = get_attnum(call->item_relation, strVal(lfirst(name)));
		int place = 0;

		if (field <= 0)
			ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
					errmsg("column \"%s\" of relation \"%s\" does not exist", strVal(lfirst(name)),
						   get_rel_name(call->relation)),
					errdetail("It is named by \"distinct_on\" in options."));
		fields = list_append_unique_int(fields, field);
		while (list_nth_int(fields, place) != field)
			place++;
		result->group_fields = lappend_int(result->group_fields, place);
	}
	result->field_count = list_length(fields);
	return fields;
}

static List *
group_expressions(const CallQuery *query, List *targets)
{
	List *expressions = NIL;
	ListCell *cell;

	foreach (cell, query->group_fields)
		expressions =
			lappend(expressions, list_nth_node(TargetEntry, targets, lfirst_int(cell))->expr);
	return expressions;
}

static void
choose_group_keys(CallQuery *result, List *targets)
{
	List *expressions = group_expressions(result, targets);
	ListCell *cell;

	foreach (cell, expressions)
	{
		Oid type = exprType(lfirst(cell));
		Oid less = lookup_type_cache(type, TYPECACHE_LT_OPR)->lt_opr;

		if (!OidIsValid(less))
			ereport(
				ERROR, errcode(ERRCODE_UNDEFINED_FUNCTION),
				errmsg("\"distinct_on\" cannot group by a column of type %s", format_type_be(type)),
				errdetail("The type has no default ordering."));
		result->group_operators = lappend_oid(result->group_operators, less);
	}
	if (expressions != NIL)
		result->group_keys = group_keys_create(expressions, result->group_operators);
}

CallQuery *
call_query_plan(const Call *call, List *fields)
{
	CallQuery *result = palloc0(sizeof(CallQuery));
	List *all_fields = add_group_fields(call, fields, result);
	Query *query = linitial(QueryRewrite(call_parse(call, all_fields, &result->params)));
	Node *vector = (Node *) llast_node(TargetEntry, query->targetList)->expr;
	bool has_subqueries = query->hasSubLinks;
	VectorKind kind;
	Space *space;

	/* A column of the wrong type is the first thing to hear of. */
	if (!space_kind_of_type(getBaseType(exprType(vector)), &kind))
		space_for_type(exprType(vector), METRIC_L2);
	result->call = call;
	space = space_for_type(exprType(vector),
						   call->metric != 0 ? call->metric : call_find_metric(call, query));
	space->dims = space_declared_dims(exprType(vector), exprTypmod(vector));
	result->space = space;

	choose_group_keys(result, query->targetList);
	shield_query(query);
	result->each = call_each_wrap(&query, &result->params, call->each);
	result->params->paramCompileArg = &call_marker;
	result->params->paramFetchArg = result;
	/* Only with this option does the planner say which subqueries a worker may run. */
	result->plan = pg_plan_query(query, call->filter != NULL ? call->filter : "",
								 has_subqueries ? CURSOR_OPT_PARALLEL_OK : 0, result->params);
	result->plan->jitFlags = PGJIT_NONE;
	if (!CommandIsReadOnly(result->plan))
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("batchivf_search cannot lock rows"),
				errdetail("Its filter or view has FOR UPDATE or FOR SHARE."));

	if (result->shards != NIL)
		shard_plan_attach(result->plan, result->shards);
	if (!result->has_only_tables)
	{
		result->unsearched = "the view is not a plain selection from one table";
		if (call->skip_unindexed)
			notice_skipped(call->relation);
	}
	return result;
}

bool
call_query_is_planning(const PlannerInfo *root)
{
	ParamListInfo params = root->glob->boundParams;
	CallEach *each;

	if (params == NULL || params->paramCompileArg != &call_marker)
		return false;
	each = ((CallQuery *) params->paramFetchArg)->each;
	return (each != NULL ? call_each_is_planning(each, root) : root->parent_root == NULL) &&
		   bms_membership(root->all_baserels) == BMS_SINGLETON;
}

static void
notice_passed_over(CallQuery *query, const IndexChoice *choice)
{
	const char *metric = metric_name(query->space->metric);

	if (!OidIsValid(choice->passed_over) || query->has_noticed || query->call->tuning.recall == 1)
		return;
	query->has_noticed = true;
	ereport(NOTICE,
			errmsg("index \"%s\" is not used, so every row is compared",
				   get_rel_name(choice->passed_over)),
			choice->other_method ? errdetail("batchivf_search uses only batchivf indexes.")
			: choice->reason == NO_INDEX_FOR_METRIC
				? errdetail("It is for metric \"%s\", and the search is for \"%s\".",
							metric_name(index_choice_metric(choice->passed_over)), metric)
				: errdetail("The filter does not imply its WHERE condition."));
}

static TargetEntry *
vector_entry(const PlannerInfo *root)
{
	return llast(root->processed_tlist);
}

static void
plan_table(PlannerInfo *root, RelOptInfo *rel, const RangeTblEntry *rte, CallQuery *query)
{
	ScanPlan *plan = palloc0(sizeof(ScanPlan));
	IndexChoice choice;

	plan->facts.type = query->space->type;
	plan->facts.metric = query->space->metric;
	plan->vector = (Expr *) path_translate(root, (Node *) vector_entry(root)->expr, rel);
	plan->groups = (List *) path_translate(
		root, (Node *) group_expressions(query, root->processed_tlist), rel);
	plan->group_operators = query->group_operators;
	choice = index_choose(rel, plan->vector, plan->facts.metric, query->call->index);
	if (query->call->skip_unindexed && !choice.trained)
	{
		notice_skipped(rte->relid);
		mark_dummy_rel(rel);
		return;
	}
	if (!OidIsValid(choice.index))
		notice_passed_over(query, &choice);
	scan_path_for_batch(root, rel, plan, &choice);
}

static void
plan_shard(PlannerInfo *root, RelOptInfo *rel, CallQuery *query)
{
	const Call *call = query->call;
	bool in_join = query->each != NULL && root->init_plans != NIL;
	ShardRequest request = {query->space->metric, call->tuning, call->skip_unindexed, in_join,
							query->group_fields};
	const char *unsearched = shard_plan_table(root, rel, &request, &query->shards);

	if (unsearched != NULL)
		query->unsearched = unsearched;
}

static void
leave_unsearched(RelOptInfo *rel, const RangeTblEntry *rte, CallQuery *query)
{
	if (query->call->skip_unindexed)
	{
		notice_skipped(rte->rtekind == RTE_RELATION ? rte->relid : query->call->relation);
		mark_dummy_rel(rel);
	}
	else if (rte->rtekind == RTE_RELATION)
		query->unsearched = "a table is foreign, sampled or not stored in a heap";
	else if (rte->rtekind == RTE_SUBQUERY && rte->security_barrier)
		query->unsearched = "the view is a security barrier";
	else
		query->unsearched = "the view is not a plain selection from one table";
}

/* Called for each partition or branch, and then for their parent. */
void
call_query_plan_relation(PlannerInfo *root, RelOptInfo *rel, RangeTblEntry *rte)
{
	CallQuery *query = root->glob->boundParams->paramFetchArg;
	TargetEntry *entry = vector_entry(root);

	/* The scans start their own workers. */
	rel->consider_parallel = false;
	rel->partial_pathlist = NIL;
	if (scan_path_applies(root, rel, rte))
		plan_table(root, rel, rte, query);
	else if (shard_plan_applies(rel, rte))
		plan_shard(root, rel, query);
	else if (!rte->inh && !IS_DUMMY_REL(rel))
		leave_unsearched(rel, rte, query);
	if (IS_OTHER_REL(rel))
		return;

	query->has_only_tables = true;
	if (query->unsearched == NULL)
		entry->expr = (Expr *) makeNullConst(exprType((Node *) entry->expr), -1, InvalidOid);
}
