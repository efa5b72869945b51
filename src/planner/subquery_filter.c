/*
 * subquery_filter.c
 *	  Chooses how a scan runs the subqueries in its conditions.
 *
 * A search tests few rows, and should not read all of another table for them; a
 * rows plan tests many, or better, looks up those that match.  All three forms
 * are made from the plans that PostgreSQL has for the subquery, so one mechanism
 * serves WHERE, row security, the function's filter and joins (join_filter.c).
 */
#include "postgres.h"

#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/planmain.h"
#include "utils/lsyscache.h"
#include "utils/selfuncs.h"

#include "planner/join_read_ahead.h"
#include "planner/path_walk.h"
#include "planner/subquery_filter.h"
#include "table/cost.h"
#include "table/scan_plan.h"

/*
 * Microseconds, and judgements.  The planner takes a page that an index leads to for
 * a read from disk, so its unit stands for a tenth as much there as in other scans.
 */
#define SCAN_START 0.5
#define SCAN_UNIT 2.5
#define INDEX_UNIT 0.25
#define ROW_PASSED 0.05
#define ROW_HASHED 0.1

/* The rows that a query and a batch are taken to test; a search that tests more can collect. */
#define TESTS_FOR_QUERY 50
#define TESTS_FOR_BATCH 400

/* What a hash table may cost even if it turns out to be needless: of a scan, or once in all. */
#define HARMLESS_SHARE 0.5
#define HARMLESS_TIME 700.0

#define MANY_KEYS 1000

/* Rewrites a condition with one plan for each subquery. */
typedef struct Choice
{
	PlannerInfo *root;
	const TestLoad *load;
	bool for_scan;
	double startup;
} Choice;

static double
plan_time(Plan *plan)
{
	double time = 0;
	List *children;
	ListCell *cell;

	check_stack_depth();
	if (plan == NULL)
		return 0;
	if (IsA(plan, IndexScan) || IsA(plan, IndexOnlyScan) || IsA(plan, BitmapHeapScan))
		return SCAN_START + Max(plan->total_cost * INDEX_UNIT, plan->plan_rows * ROW_HASHED);
	if (IsA(plan, NestLoop) && !ExecMaterializesOutput(nodeTag(plan->righttree)))
		return plan_time(plan->lefttree) + plan->lefttree->plan_rows * plan_time(plan->righttree);
	children = plan_children(plan);
	foreach (cell, children)
		time += plan_time(lfirst(cell));
	return time > 0 ? time + plan->plan_rows * ROW_PASSED
					: SCAN_START + plan->total_cost * SCAN_UNIT;
}

SubqueryPlans
subquery_filter_examine(PlannerInfo *root, Node *node)
{
	List *calls = IsA(node, AlternativeSubPlan) ? ((AlternativeSubPlan *) node)->subplans
				  : IsA(node, SubPlan)			? list_make1(node)
												: NIL;
	SubqueryPlans plans = {0};
	ListCell *cell;

	foreach (cell, calls)
	{
		SubPlan *call = lfirst(cell);
		Plan *plan = planner_subplan_get_plan(root, call);

		if (call->useHashTable)
		{
			plans.hashed = call;
			plans.hash_time = plan_time(plan) + plan->plan_rows * ROW_HASHED;
		}
		else
		{
			plans.probe = call;
			plans.probe_time = plan_time(plan);
		}
	}
	return plans;
}

static bool
names_params(Node *node, void *params)
{
	if (node == NULL)
		return false;
	if (IsA(node, Param))
		return ((Param *) node)->paramkind == PARAM_EXEC &&
			   bms_is_member(((Param *) node)->paramid, params);
	if (IsA(node, Query))
		return query_tree_walker((Query *) node, names_params, params, 0);
	return expression_tree_walker(node, names_params, params);
}

Query *
subquery_filter_query(const PlannerInfo *root, const SubPlan *call)
{
	return list_nth_node(PlannerInfo, root->glob->subroots, call->plan_id - 1)->parse;
}

static bool
table_reads(const PlannerInfo *root, const SubPlan *hashed, const Bitmapset *params)
{
	return names_params((Node *) subquery_filter_query(root, hashed), (void *) params);
}

typedef struct HashSearch
{
	PlannerInfo *root;
	const Bitmapset *params;
} HashSearch;

static bool
find_hash_table(Node *node, void *arg)
{
	const HashSearch *search = arg;

	if (node == NULL || IsA(node, AlternativeSubPlan))
		return false;
	return (IsA(node, SubPlan) && ((SubPlan *) node)->useHashTable &&
			table_reads(search->root, (SubPlan *) node, search->params)) ||
		   expression_tree_walker(node, find_hash_table, arg);
}

bool
subquery_filter_hashes_by(PlannerInfo *root, Node *clause, const Bitmapset *params)
{
	return find_hash_table(clause, &(HashSearch){root, params});
}

/* The parameters, and the results of this level's InitPlans that change when they do. */
static Bitmapset *
with_init_results(const PlannerInfo *level, const Bitmapset *params)
{
	Bitmapset *all = bms_copy(params);
	ListCell *cell;
	ListCell *result;

	check_stack_depth();
	foreach (cell, level->init_plans)
	{
		const SubPlan *call = lfirst(cell);
		const PlannerInfo *inner = list_nth(level->glob->subroots, call->plan_id - 1);

		if (inner != NULL && names_params((Node *) inner->parse, with_init_results(inner, all)))
			foreach (result, call->setParam)
				all = bms_add_member(all, lfirst_int(result));
	}
	return all;
}

static bool
is_hashed_once(const PlannerInfo *root, const SubPlan *hashed, const Bitmapset *outer_params)
{
	const PlannerInfo *inner = list_nth(root->glob->subroots, hashed->plan_id - 1);

	return outer_params == NULL ||
		   !table_reads(root, hashed,
						with_init_results(inner, with_init_results(root, outer_params)));
}

/*
 * A hash table is built for each partition and, if it depends on the outer row, for each group of
 * queries.  A scan may meet far more rows than were estimated, so it hashes whenever that can do
 * little harm: to the statement or, if the estimate is a mere guess, to one scan.
 */
static bool
prefers_hashed(PlannerInfo *root, const SubqueryPlans *plans, const TestLoad *load, bool for_scan)
{
	bool is_once;
	double harmless;

	if (plans->hashed == NULL || plans->probe == NULL)
		return plans->hashed != NULL;
	is_once = is_hashed_once(root, plans->hashed, load->outer_params);
	harmless = load->is_guess ? HARMLESS_TIME : is_once * HARMLESS_TIME / load->tables;
	if (for_scan)
		return plans->hash_time <
			   Max(load->rows * plans->probe_time, Max(load->scan_time * HARMLESS_SHARE, harmless));
	return !load->is_per_pair &&
		   plans->hash_time <
			   plans->probe_time *
				   Min(load->rows, load->is_batch && is_once ? TESTS_FOR_BATCH : TESTS_FOR_QUERY);
}

/*
 * The planner's last step picks the cheapest of the alternatives, and drops each
 * plan that it has never picked.  So our choice must be made by that step too.
 */
static Node *
make_only_choice(PlannerInfo *root, SubPlan *chosen, SubPlan *other, double time)
{
	AlternativeSubPlan *choice = makeNode(AlternativeSubPlan);

	chosen = copyObject(chosen);
	chosen->startup_cost = 0;
	chosen->per_call_cost = cost_in_planner_units(time);
	choice->subplans = list_make1(chosen);
	if (other != NULL)
	{
		other = copyObject(other);
		other->startup_cost = disable_cost;
		other->per_call_cost = chosen->per_call_cost;
		choice->subplans = lappend(choice->subplans, other);
	}
	root->hasAlternativeSubPlans = true;
	return (Node *) choice;
}

/*
 * PostgreSQL keeps a subquery with parameters from its workers, which might lack their values.
 * Ours run the whole call, so the probe is safe if the same subquery is safe when hashed.
 */
static Node *
choose_probe(PlannerInfo *root, const SubqueryPlans *plans)
{
	SubPlan probe = *plans->probe;

	if (plans->hashed != NULL && plans->hashed->parallel_safe &&
		is_parallel_safe(root, (Node *) plans->hashed))
		probe.parallel_safe = planner_subplan_get_plan(root, &probe)->parallel_safe = true;
	return make_only_choice(root, &probe, plans->hashed, plans->probe_time);
}

static Node *
choose_plans(Node *node, void *arg)
{
	Choice *choice = arg;
	PlannerInfo *root = choice->root;
	SubqueryPlans plans;

	if (node == NULL)
		return NULL;
	plans = subquery_filter_examine(root, node);
	if (plans.probe == NULL && plans.hashed == NULL)
		return expression_tree_mutator(node, choose_plans, choice);
	if (plans.probe != NULL && !prefers_hashed(root, &plans, choice->load, choice->for_scan))
		return choose_probe(root, &plans);
	if (!prefers_hashed(root, &plans, choice->load, false))
		choice->startup += plans.hash_time;
	return make_only_choice(root, plans.hashed, plans.probe, ROW_PASSED);
}

static RestrictInfo *
with_clause(const RestrictInfo *original, Node *clause)
{
	RestrictInfo *info = memcpy(palloc(sizeof(RestrictInfo)), original, sizeof(RestrictInfo));

	info->clause = (Expr *) clause;
	return info;
}

static ConditionForm
make_form(PlannerInfo *root, const RestrictInfo *original, const TestLoad *load, bool for_scan)
{
	Choice choice = {root, load, for_scan};
	Node *clause = choose_plans((Node *) original->clause, &choice);
	QualCost cost;

	cost_qual_eval_node(&cost, clause, root);
	return (ConditionForm){with_clause(original, clause), cost.per_tuple, choice.startup};
}

double
subquery_filter_distinct_values(PlannerInfo *root, Node *key)
{
	VariableStatData statistics;
	bool is_default;
	double count;

	while (IsA(key, RelabelType))
		key = (Node *) ((RelabelType *) key)->arg;
	while (IsA(key, Var) && ((Var *) key)->varattno > 0 && root->append_rel_array != NULL)
	{
		Var *column = copyObject((Var *) key);
		AppendRelInfo *member = root->append_rel_array[column->varno];

		if (member == NULL || !OidIsValid(member->parent_reloid) ||
			member->parent_colnos[column->varattno - 1] == 0)
			break;
		column->varno = (int) member->parent_relid;
		column->varattno = member->parent_colnos[column->varattno - 1];
		key = (Node *) column;
	}
	examine_variable(root, key, 0, &statistics);
	count = get_variable_numdistinct(&statistics, &is_default);
	ReleaseVariableStats(statistics);
	return count;
}

/* The comparison of a subquery that is "expression IN (SELECT column ...)" and hashed; or NULL. */
static OpExpr *
single_comparison(const SubPlan *hashed)
{
	OpExpr *comparison = (OpExpr *) hashed->testexpr;
	Node *column;

	if (!is_opclause(comparison) || list_length(hashed->paramIds) != 1 ||
		!contain_var_clause(linitial(comparison->args)) ||
		contain_volatile_functions((Node *) comparison))
		return NULL;
	column = lsecond(comparison->args);
	while (IsA(column, RelabelType))
		column = (Node *) ((RelabelType *) column)->arg;
	return IsA(column, Param) ? comparison : NULL;
}

/* Let the subquery keep its rows, for the hash table and each partition's array. */
static void
materialize(PlannerInfo *root, const SubPlan *call)
{
	ListCell *cell = list_nth_cell(root->glob->subplans, call->plan_id - 1);

	if (!IsA(lfirst(cell), Material))
		lfirst(cell) = materialize_finished_plan(lfirst(cell));
	root->glob->rewindPlanIDs = bms_add_member(root->glob->rewindPlanIDs, call->plan_id);
}

/*
 * The array comes from a second call of the hashed subquery's plan.  It is no InitPlan,
 * so that it is made only if the rows plan runs, and for the current group of queries.
 * But it is made at each evaluation, and an index scan alone evaluates it just once.
 */
static RestrictInfo *
make_keys(PlannerInfo *root, const RestrictInfo *original, const SubqueryPlans *plans,
		  const OpExpr *comparison)
{
	ScalarArrayOpExpr *any = makeNode(ScalarArrayOpExpr);
	SubPlan *array = copyObject(plans->hashed);
	RestrictInfo *info = with_clause(original, (Node *) any);

	array->subLinkType = ARRAY_SUBLINK;
	array->testexpr = NULL;
	array->paramIds = NIL;
	array->useHashTable = false;
	any->opno = comparison->opno;
	any->opfuncid = get_opcode(comparison->opno);
	any->useOr = true;
	any->inputcollid = comparison->inputcollid;
	any->args = list_make2(linitial(comparison->args), make_only_choice(root, array, NULL, 0));
	any->location = -1;
	info->leakproof =
		get_func_leakproof(any->opfuncid) && !contain_leaked_vars(linitial(any->args));
	info->eval_cost = (QualCost){0, plans->hashed->startup_cost};
	return info;
}

/* As in "= ANY (ARRAY(SELECT ...))", where the planner can only guess at the number of keys. */
static bool
has_array_of_keys(Node *clause)
{
	ScalarArrayOpExpr *any = (ScalarArrayOpExpr *) clause;

	return IsA(clause, ScalarArrayOpExpr) && any->useOr && IsA(lsecond(any->args), Param) &&
		   !contain_subplans(clause);
}

Condition *
subquery_filter_forms(PlannerInfo *root, RelOptInfo *rel, RestrictInfo *info, const TestLoad *load)
{
	Condition *condition = palloc0(sizeof(Condition));
	Node *clause = (Node *) info->clause;
	SubqueryPlans plans;
	OpExpr *comparison;
	QualCost cost;
	double keys;

	cost_qual_eval_node(&cost, (Node *) info, root);
	condition->original = info;
	condition->test = condition->scan = (ConditionForm){info, cost.per_tuple};
	if (has_array_of_keys(clause))
		condition->keys = condition->scan;
	if (!contain_subplans(clause))
		return condition;
	condition->test = make_form(root, info, load, false);
	condition->scan = make_form(root, info, load, true);

	if (IsA(clause, BooleanTest) && ((BooleanTest *) clause)->booltesttype == IS_TRUE)
		clause = (Node *) ((BooleanTest *) clause)->arg;
	plans = subquery_filter_examine(root, clause);
	comparison = plans.hashed != NULL ? single_comparison(plans.hashed) : NULL;
	if (comparison == NULL)
		return condition;
	keys = planner_subplan_get_plan(root, plans.hashed)->plan_rows;
	condition->has_many_keys = keys > MANY_KEYS;
	condition->test.info->norm_selec = condition->scan.info->norm_selec =
		Min(keys / subquery_filter_distinct_values(root, linitial(comparison->args)), 1);

	if (!OidIsValid(get_array_type(plans.hashed->firstColType)) ||
		ahead_has_side_effects(root, plans.hashed))
		return condition;
	condition->keys.info = make_keys(root, condition->scan.info, &plans, comparison);
	if (!prefers_hashed(root, &plans, load, false))
		condition->keys.startup = plans.hash_time;
	if (IS_OTHER_REL(rel) || condition->keys.startup == 0)
		materialize(root, plans.hashed);
	return condition;
}

List *
subquery_filter_plain_forms(PlannerInfo *root, const List *infos)
{
	List *conditions = NIL;
	ListCell *cell;

	foreach (cell, infos)
		conditions = lappend(
			conditions, subquery_filter_forms(root, NULL, lfirst(cell), &(TestLoad){.tables = 1}));
	return conditions;
}
