/*
 * join_shapes.c
 *	  Recognises the joins that need only each outer row's nearest rows, or those
 *	  within a threshold.
 *
 * A LIMIT, a bound on row_number() or rank(), and DISTINCT ON all keep the first
 * k rows of some set, in an order.  If the keys before the distance, and whatever
 * divides the rows into sets, read only the outer row, then those k lie among the
 * k nearest of each outer row.  The nodes above the join stay, and choose them.
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "parser/parse_coerce.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "compat.h"
#include "executor/formula.h"
#include "planner/demand.h"
#include "planner/join_shapes.h"
#include "planner/knn_order.h"
#include "types/space.h"

/* Is it a distance between a row and a value that names no column? */
static bool
match_distance(Expr *expression, ScanPlan *plan)
{
	Space *space = knn_distance_space((Node *) expression);

	return space != NULL && knn_take_distance(expression, space, plan);
}

/* Is the formula known to go this way as the distance grows? */
static bool
has_slope(Formula *formula, Metric metric, Slope slope)
{
	Span domain = formula_domain(metric);

	return formula_bind_constants(formula) && formula_apply(formula, &domain) == slope;
}

/* A formula that reads parameters may go either way, and then the scan finds out when it runs. */
bool
join_match_key(Expr *key, ScanPlan *plan)
{
	Formula *formula = formula_parse(key);
	const ScanFacts *facts = &plan->facts;

	plan->order = formula->steps != NIL ? key : NULL;
	return match_distance(formula->input, plan) && facts->order_operator < FirstGenbkiObjectId &&
		   (plan->groups == NIL || (plan->order == NULL && !facts->nulls_first)) &&
		   (!formula_bind_constants(formula) ||
			has_slope(formula, facts->metric, facts->descending ? SLOPE_FALLS : SLOPE_RISES));
}

static bool
find_distance(Node *node, void *found)
{
	if (node == NULL)
		return false;
	if (IsA(node, RestrictInfo))
		return find_distance((Node *) ((RestrictInfo *) node)->clause, found);
	if (knn_distance_space(node) == NULL)
		return expression_tree_walker(node, find_distance, found);
	*(Node **) found = node;
	return true;
}

bool
join_mentions_distance(List *conditions)
{
	Node *distance;

	return find_distance((Node *) conditions, &distance);
}

bool
join_match_threshold(const PlannerInfo *root, const RestrictInfo *condition, bool any_row,
					 ScanPlan *plan)
{
	Node *distance;
	OpExpr *range;

	if (condition->security_level < root->qual_security_level ||
		!find_distance((Node *) condition->clause, &distance) ||
		!match_distance((Expr *) distance, plan) || !contain_var_clause((Node *) plan->vector))
		return false;
	range = (OpExpr *) knn_match_bound(plan, condition->clause);
	plan->facts.mode = SCAN_THRESHOLD;
	plan->limit = any_row ? demand_make_count(1) : (Expr *) makeNullConst(INT8OID, -1, InvalidOid);
	return range != NULL &&
		   !has_slope(formula_parse(linitial(range->args)), plan->facts.metric,
					  get_opname(range->opno)[0] == '<' ? SLOPE_FALLS : SLOPE_RISES);
}

static bool
is_joined_optionally(const PlannerInfo *root, int relid, Relids joined)
{
	ListCell *cell;

	foreach (cell, root->join_info_list)
	{
		SpecialJoinInfo *join = lfirst(cell);

		if (join->jointype == JOIN_LEFT && bms_is_member(relid, join->syn_righthand) &&
			!bms_overlap(joined, join->syn_righthand))
			return true;
	}
	return false;
}

bool
join_keeps_rows_later(const PlannerInfo *root, const RelOptInfo *joinrel)
{
	Relids later = bms_difference(root->all_baserels, joinrel->relids);
	ListCell *cell;

	for (int relid = -1; (relid = bms_next_member(later, relid)) >= 0;)
	{
		RelOptInfo *rel = root->simple_rel_array[relid];

		if (rel->has_eclass_joins || !is_joined_optionally(root, relid, joinrel->relids))
			return false;
		foreach (cell, rel->joininfo)
			if (lfirst_node(RestrictInfo, cell)->is_pushed_down)
				return false;
	}
	return true;
}

static Expr *
key_expression(const PlannerInfo *root, SortGroupClause *key)
{
	return (Expr *) get_sortgroupclause_expr(key, root->parse->targetList);
}

/* The keys, from the first that reads more than the outer row. */
static List *
skip_outer_keys(PlannerInfo *root, List *keys, Relids outer)
{
	ListCell *cell;

	foreach (cell, keys)
	{
		Node *key = (Node *) key_expression(root, lfirst(cell));

		if (!bms_is_subset(pull_varnos(root, key), outer) || contain_volatile_functions(key))
			return list_copy_tail(keys, foreach_current_index(cell));
	}
	return NIL;
}

/* Note the key's direction in the plan, and return it if it has a distance; else NULL. */
static Expr *
take_key(SortKey key, ScanPlan *plan)
{
	Node *distance;

	if (!find_distance((Node *) key.expression, &distance))
		return NULL;
	plan->facts.order_operator = key.sort_operator;
	plan->facts.descending = sort_key_descends(key);
	plan->facts.nulls_first = key.nulls_first;
	return key.expression;
}

static Expr *
take_first_key(const PlannerInfo *root, const List *keys, ScanPlan *plan)
{
	SortGroupClause *first = keys != NIL ? linitial(keys) : NULL;

	if (first == NULL)
		return NULL;
	return take_key((SortKey){key_expression(root, first), first->sortop, first->nulls_first},
					plan);
}

/*
 * The query level's window functions, if they share one window and number its rows,
 * so that a row's value depends only on those before it.
 */
static List *
numbering_functions(const Query *query, WindowClause **window)
{
	WindowFuncLists *found =
		find_window_functions((Node *) query->targetList, list_length(query->windowClause));
	List *functions = NIL;
	ListCell *cell;

	foreach (cell, query->windowClause)
	{
		List *own = found->windowFuncs[lfirst_node(WindowClause, cell)->winref];

		if (own == NIL)
			continue;
		if (functions != NIL)
			return NIL;
		functions = own;
		*window = lfirst(cell);
	}
	foreach (cell, functions)
	{
		Oid function = lfirst_node(WindowFunc, cell)->winfnoid;

		if (function != F_ROW_NUMBER && function != F_RANK_ && function != F_DENSE_RANK_)
			return NIL;
	}
	return functions;
}

/*
 * What the level above compares a window function with.  PostgreSQL hands that down
 * as a "run condition", and since these functions only grow, it is an upper bound.
 */
static Node *
run_bound(const WindowClause *window, const WindowFunc *function)
{
#if PG_VERSION_NUM >= 170000
	return function->runCondition != NIL
			   ? (Node *) linitial_node(WindowFuncRunCondition, function->runCondition)->arg
			   : NULL;
#else
	ListCell *cell;

	foreach (cell, window->runCondition)
	{
		List *sides = lfirst_node(OpExpr, cell)->args;

		if (equal(linitial(sides), function))
			return lsecond(sides);
		if (equal(lsecond(sides), function))
			return linitial(sides);
	}
	return NULL;
#endif
}

/* The bound as a LIMIT, where NULL would mean no limit and not no rows; or NULL. */
static Expr *
bound_as_limit(Node *bound)
{
	CoalesceExpr *limit = makeNode(CoalesceExpr);

	if (bound == NULL || formula_varies(bound) || contain_subplans(bound))
		return NULL;
	bound = coerce_to_target_type(NULL, bound, exprType(bound), INT8OID, -1, COERCION_IMPLICIT,
								  COERCE_IMPLICIT_CAST, -1);
	if (bound == NULL)
		return NULL;
	limit->coalescetype = INT8OID;
	limit->args = list_make2(bound, demand_make_count(0));
	limit->location = -1;
	return (Expr *) eval_const_expressions(NULL, (Node *) limit);
}

static Expr *
match_limit(PlannerInfo *root, Relids outer, ScanPlan *plan)
{
	Query *query = root->parse;
	List *keys = skip_outer_keys(root, query->sortClause, outer);

	if (query->limitCount == NULL || query->distinctClause != NIL ||
		(IsA(query->limitCount, Const) && ((Const *) query->limitCount)->constisnull) ||
		contain_volatile_functions((Node *) list_make2(query->limitCount, query->limitOffset)))
		return NULL;
	plan->limit = demand_limit_and_offset(query);
	plan->page = query->limitOffset != NULL ? (Expr *) query->limitCount : NULL;
	plan->facts.limit_level = root->query_level;
	plan->facts.mode = list_length(keys) > 1 || query->limitOption == LIMIT_OPTION_WITH_TIES
						   ? SCAN_WITH_TIES
						   : SCAN_LIMIT;
	return take_first_key(root, keys, plan);
}

static Expr *
match_distinct_on(PlannerInfo *root, Relids outer, ScanPlan *plan)
{
	List *keys = skip_outer_keys(root, root->parse->sortClause, outer);

	if (skip_outer_keys(root, root->parse->distinctClause, outer) != NIL)
		return NULL;
	plan->limit = demand_make_count(1);
	plan->facts.mode = list_length(keys) > 1 ? SCAN_WITH_TIES : SCAN_LIMIT;
	return take_first_key(root, keys, plan);
}

static Expr *
match_window(PlannerInfo *root, Relids outer, ScanPlan *plan)
{
	WindowClause *window = NULL;
	List *functions = numbering_functions(root->parse, &window);
	List *keys;
	Expr *key;
	ListCell *cell;

	if (functions == NIL || skip_outer_keys(root, window->partitionClause, outer) != NIL)
		return NULL;
	keys = skip_outer_keys(root, window->orderClause, outer);
	key = take_first_key(root, keys, plan);
	foreach (cell, functions)
	{
		WindowFunc *function = lfirst(cell);
		bool has_ties = function->winfnoid != F_ROW_NUMBER || list_length(keys) > 1;

		plan->limit = bound_as_limit(run_bound(window, function));
		plan->facts.mode = has_ties ? SCAN_WITH_TIES : SCAN_LIMIT;
		if (plan->limit == NULL)
			continue;
		if (function->winfnoid != F_DENSE_RANK_ || equal(plan->limit, demand_make_count(1)))
			return key;

		/* A dense rank counts distances, as groups.  Further keys only make it stop sooner. */
		if (key != NULL)
		{
			plan->groups = list_make1(key);
			plan->group_operators = list_make1_oid(plan->facts.order_operator);
			return key;
		}
	}
	return NULL;
}

/* What the level would ask of a single table, it asks of each outer row's share of the join. */
static Expr *
match_demand(PlannerInfo *root, ScanPlan *plan)
{
	Demand demand;

	if (!demand_of_level(root, &demand))
		return NULL;
	plan->limit = demand.count;
	plan->page = demand.page;
	plan->facts.limit_level = demand.level;
	plan->facts.mode = demand.ties ? SCAN_WITH_TIES : SCAN_LIMIT;
	plan->groups = demand.groups;
	plan->group_operators = demand.group_operators;
	return take_key(demand.key, plan);
}

Expr *
join_match_limit(PlannerInfo *root, Relids outer, ScanPlan *plan)
{
	const Query *query = root->parse;
	Expr *key = NULL;

	/* A row that is locked may turn out to fail, and then the next nearest is needed. */
	if (query->rowMarks != NIL)
		return NULL;
	if (!query->groupClause && !query->groupingSets && !query->hasAggs && !query->hasTargetSRFs &&
		!root->hasHavingQual)
		key = query->hasWindowFuncs	 ? match_window(root, outer, plan)
			  : query->hasDistinctOn ? match_distinct_on(root, outer, plan)
									 : match_limit(root, outer, plan);
	if (key == NULL)
		key = match_demand(root, plan);
	return key;
}
