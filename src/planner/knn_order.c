/*
 * knn_order.c
 *	  Decides which plain-SQL queries a BatchIvfScan may serve: those whose Demand
 *	  is by a key that puts the nearest rows first.
 */
#include "postgres.h"

#include "access/stratnum.h"
#include "access/transam.h"
#include "catalog/pg_type.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "utils/lsyscache.h"

#include "compat.h"
#include "executor/formula.h"
#include "planner/demand.h"
#include "planner/knn_order.h"
#include "planner/path_walk.h"
#include "types/space.h"

static Relids
table_of(const RelOptInfo *rel)
{
	return IS_OTHER_REL(rel) ? rel->top_parent_relids : rel->relids;
}

Space *
knn_distance_space(const Node *node)
{
	const FuncExpr *call = (const FuncExpr *) node;

	if (is_funcclause(node))
		return space_for_distance(
			&(OpExpr){.opno = space_operator_of(call->funcid), .args = call->args});
	return is_opclause(node) ? space_for_distance((const OpExpr *) node) : NULL;
}

bool
knn_take_distance(Expr *distance, const Space *space, ScanPlan *plan)
{
	List *sides =
		is_opclause(distance) ? ((OpExpr *) distance)->args : ((FuncExpr *) distance)->args;
	bool commuted = formula_varies(lsecond(sides));

	if (commuted && (formula_varies(linitial(sides)) || space->metric == METRIC_MAXSIM))
		return false;
	plan->facts.type = space->type;
	plan->facts.metric = space->metric;
	plan->distance = distance;
	plan->vector = list_nth(sides, commuted);
	plan->query = list_nth(sides, !commuted);
	return true;
}

/* The level's key, if it is a formula of something on this table's rows; else NULL. */
static Formula *
sorting_formula(PlannerInfo *root, const RelOptInfo *rel, Demand *demand)
{
	Formula *formula;

	if (!demand_of_level(root, demand) || demand->key.expression == NULL ||
		demand->key.sort_operator >= FirstGenbkiObjectId ||
		contain_volatile_functions((Node *) demand->key.expression))
		return NULL;
	formula = formula_parse(demand->key.expression);
	if (!bms_equal(pull_varnos(root, (Node *) list_make2(formula->input, demand->groups)),
				   table_of(rel)))
		return NULL;
	return formula;
}

ScanMode
knn_limited_mode(PlannerInfo *root)
{
	Demand demand;

	if (root->parse->rowMarks != NIL || !demand_of_level(root, &demand))
		return SCAN_OPEN_ENDED;
	return demand.ties ? SCAN_WITH_TIES : SCAN_LIMIT;
}

/*
 * The first key of the order that the planner wants, if it is the demand's and equals nothing
 * else: a merge join on it would rely on an order that is only kept within the LIMIT.
 */
static PathKey *
wanted_order(const PlannerInfo *root, const Demand *demand)
{
	PathKey *key = root->query_pathkeys != NIL ? linitial(root->query_pathkeys) : NULL;
	ListCell *cell;

	if (key == NULL || PATHKEY_ASCENDS(key) == sort_key_descends(demand->key) ||
		key->pk_nulls_first != demand->key.nulls_first)
		return NULL;
	foreach (cell, key->pk_eclass->ec_members)
	{
		EquivalenceMember *member = lfirst(cell);

		if (!member->em_is_child && !equal(member->em_expr, demand->key.expression))
			return NULL;
	}
	return key;
}

bool
knn_allows_open_ended(PlannerInfo *root)
{
	Demand demand;

	return demand_of_level(root, &demand) && demand.streams && wanted_order(root, &demand) != NULL;
}

/*
 * Rounding can disturb a formula's order in its last digit, so that is left to a Sort
 * where there is a choice.  Several tables get a Sort too, which becomes a BatchIvfMerge.
 * So do further sort keys: a Sort starts sooner than an incremental one, and takes many ties
 * faster.
 */
List *
knn_pathkeys(PlannerInfo *root, const RelOptInfo *rel, const ScanPlan *plan)
{
	Demand demand;
	PathKey *key = demand_of_level(root, &demand) ? wanted_order(root, &demand) : NULL;

	if (key == NULL || plan->groups != NIL ||
		(plan->facts.mode != SCAN_OPEN_ENDED && plan->order != NULL) ||
		(plan->facts.mode == SCAN_LIMIT && IS_OTHER_REL(rel)) ||
		(plan->facts.mode == SCAN_WITH_TIES && list_length(root->query_pathkeys) > 1))
		return NIL;
	return list_make1(key);
}

/*
 * Where an operand is no constant, the scan finds out when it runs.  "distance + 0" is
 * how SQL's users keep an index out of a query, and ask for its exact answer.
 */
static bool
may_put_nearest_first(Formula *formula, SortKey key, Metric metric)
{
	Span span = formula_domain(metric);

	if (!formula_bind_constants(formula))
		return true;
	return !formula_adds_zero(formula) &&
		   formula_apply(formula, &span) == (sort_key_descends(key) ? SLOPE_FALLS : SLOPE_RISES);
}

/*
 * A search for groups knows ties only by the distance.  And a table cannot tell that
 * another has a leading row of a group whose best row it does not return.
 */
static bool
can_search_groups(const RelOptInfo *rel, const Demand *demand, const Formula *formula)
{
	bool may_lead = sort_key_descends(demand->key) || demand->key.nulls_first;

	return !(demand->ties && formula->coarse) &&
		   !(demand->leaders_may_lose && may_lead && IS_OTHER_REL(rel));
}

bool
knn_match_demand(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan)
{
	Demand demand;
	Formula *formula = sorting_formula(root, rel, &demand);
	Space *space = formula != NULL ? knn_distance_space((Node *) formula->input) : NULL;
	bool joined = bms_membership(root->all_baserels) != BMS_SINGLETON;

	if (space == NULL || !may_put_nearest_first(formula, demand.key, space->metric) ||
		(demand.groups != NIL && !can_search_groups(rel, &demand, formula)))
		return false;

	if (!knn_take_distance((Expr *) path_translate(root, (Node *) formula->input, rel), space,
						   plan))
		return false;

	plan->facts.mode = joined ? SCAN_OPEN_ENDED : knn_limited_mode(root);
	plan->facts.order_operator = demand.key.sort_operator;
	plan->facts.descending = sort_key_descends(demand.key);
	plan->facts.nulls_first = demand.key.nulls_first;
	plan->facts.leaders_may_lose = demand.leaders_may_lose;
	plan->facts.limit_level = demand.level;
	plan->limit = demand.count;
	plan->page = demand.page;
	if (formula->steps != NIL)
		plan->order = (Expr *) path_translate(root, (Node *) demand.key.expression, rel);
	plan->groups = (List *) path_translate(root, (Node *) demand.groups, rel);
	plan->group_operators = demand.group_operators;
	return true;
}

bool
knn_match_order(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan)
{
	Demand demand;

	return knn_match_demand(root, rel, plan) && plan->order == NULL && plan->groups == NIL &&
		   !plan->facts.nulls_first && demand_of_level(root, &demand) &&
		   wanted_order(root, &demand) != NULL;
}

/* A formula that neither rises nor falls may still have a bound, as abs(d) has. */
static bool
is_formula_of(Node *expression, const Expr *distance)
{
	return equal(formula_parse((Expr *) expression)->input, distance);
}

Expr *
knn_match_bound(const ScanPlan *plan, Expr *condition)
{
	OpExpr *comparison = (OpExpr *) condition;
	const char *name;

	if (!is_opclause(condition) || list_length(comparison->args) != 2 ||
		comparison->opno >= FirstGenbkiObjectId ||
		!formula_knows_type(exprType(linitial(comparison->args))) ||
		!formula_knows_type(exprType(lsecond(comparison->args))))
		return NULL;
	name = get_opname(comparison->opno);
	if (strcmp(name, "<") != 0 && strcmp(name, "<=") != 0 && strcmp(name, ">") != 0 &&
		strcmp(name, ">=") != 0)
		return NULL;

	comparison = copyObject(comparison);
	if (is_formula_of(lsecond(comparison->args), plan->distance))
		CommuteOpExpr(comparison);
	if (!is_formula_of(linitial(comparison->args), plan->distance) ||
		formula_varies(lsecond(comparison->args)))
		return NULL;
	set_opfuncid(comparison);
	return (Expr *) comparison;
}

Expr *
knn_match_range(const ScanPlan *plan, Expr *condition)
{
	OpExpr *bound = (OpExpr *) knn_match_bound(plan, condition);

	if (bound == NULL || !equal(linitial(bound->args), plan->distance) ||
		exprType(lsecond(bound->args)) != FLOAT8OID)
		return NULL;
	return (Expr *) bound;
}
