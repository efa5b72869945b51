/*
 * demand.c
 *	  Finds what limits a query level's output: its own LIMIT, one in the levels
 *	  above, or their condition on its rank; and carries that down to its FROM.
 */
#include "postgres.h"

#include "access/transam.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "parser/parse_coerce.h"
#include "parser/parsetree.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "executor/formula.h"
#include "planner/demand.h"
#include "planner/demand_steps.h"

/* A query level that is a subquery in the FROM of the level above. */
typedef struct Subquery
{
	PlannerInfo *root;
	RelOptInfo *rel; /* in the level above */
	bool is_opaque;	 /* an expression has read something other than its columns */

	/* That level's conditions on its window functions. */
	WindowFunc *rank; /* one that is bounded */
	Expr *last_rank;
	int rank_conditions;
} Subquery;

static bool
refuse(Demand *demand, Obstacle obstacle)
{
	demand->obstacle = obstacle;
	return false;
}

Expr *
demand_make_count(int64 value)
{
	return (Expr *) makeConst(INT8OID, -1, InvalidOid, sizeof(int64), Int64GetDatum(value), false,
							  FLOAT8PASSBYVAL);
}

static Expr *
call_int8(Oid function, Expr *a, Expr *b)
{
	return (Expr *) makeFuncExpr(function, INT8OID, list_make2(a, b), InvalidOid, InvalidOid,
								 COERCE_EXPLICIT_CALL);
}

static bool
has_offset(const Query *query)
{
	const Const *offset = (const Const *) query->limitOffset;

	return offset != NULL &&
		   !(IsA(offset, Const) && (offset->constisnull || DatumGetInt64(offset->constvalue) == 0));
}

static bool
has_limit(const Query *query)
{
	return query->limitCount != NULL &&
		   !(IsA(query->limitCount, Const) && ((Const *) query->limitCount)->constisnull);
}

static Expr *
add_offset(Expr *count, const Query *query)
{
	CoalesceExpr *offset;
	Expr *room;

	if (!has_offset(query))
		return copyObject(count);
	offset = makeNode(CoalesceExpr);
	offset->coalescetype = INT8OID;
	offset->args = list_make2(query->limitOffset, demand_make_count(0));
	offset->location = -1;
	room = call_int8(F_INT8MI, demand_make_count(PG_INT64_MAX),
					 call_int8(F_INT8LARGER, count, demand_make_count(0)));
	return (Expr *) eval_const_expressions(
		NULL, (Node *) call_int8(F_INT8PL, count, call_int8(F_INT8SMALLER, (Expr *) offset, room)));
}

Expr *
demand_limit_and_offset(const Query *query)
{
	return add_offset((Expr *) query->limitCount, query);
}

/* The planner tries min(distance) as ORDER BY ... LIMIT 1, but an aggregate must be exact. */
static bool
stands_for_aggregate(const PlannerInfo *root)
{
	const List *targets = root->parse->targetList;
	const char *name = targets != NIL ? linitial_node(TargetEntry, targets)->resname : NULL;

	return root->parent_root != NULL && root->parent_root->parse->hasAggs && name != NULL &&
		   strcmp(name, "agg_target") == 0;
}

/*
 * The planner sizes a level's relations in order, and plans a subquery to size it.  So
 * the one that is being planned is the first without a size.  Subqueries in
 * expressions are planned before there are relations, or after all have their sizes.
 */
static RelOptInfo *
relation_above(const PlannerInfo *root)
{
	const PlannerInfo *above = root->parent_root;

	if (above == NULL || above->parse->setOperations != NULL)
		return NULL;
	for (int i = 1; i < above->simple_rel_array_size; i++)
	{
		RelOptInfo *rel = above->simple_rel_array[i];

		if (rel != NULL && rel->reloptkind == RELOPT_BASEREL && rel->rtekind == RTE_SUBQUERY &&
			rel->subroot == NULL && rel->rows == 0 && !IS_DUMMY_REL(rel))
			return above->simple_rte_array[i]->inh ? NULL : rel;
	}
	return NULL;
}

/* Put an expression of the level above in the subquery's terms. */
static Node *
lower(Node *node, void *arg)
{
	Subquery *subquery = arg;
	TargetEntry *column;

	if (node == NULL || !(IsA(node, Var) || IsA(node, PlaceHolderVar)))
		return expression_tree_mutator(node, lower, arg);
	column = IsA(node, Var) && ((Var *) node)->varno == (int) subquery->rel->relid
				 ? get_tle_by_resno(subquery->root->processed_tlist, ((Var *) node)->varattno)
				 : NULL;
	subquery->is_opaque |= column == NULL;
	return column != NULL ? (Node *) column->expr : node;
}

/* Note "rank <= n", or with < or =. */
static void
note_rank_bound(Subquery *subquery, OpExpr *condition)
{
	const char *name;
	Node *bound;

	if (!IsA(condition, OpExpr) || list_length(condition->args) != 2 ||
		condition->opno >= FirstGenbkiObjectId)
		return;
	if (demand_is_rank(lsecond(condition->args)) && OidIsValid(get_commutator(condition->opno)))
		CommuteOpExpr(condition);
	name = get_opname(condition->opno);
	bound = lsecond(condition->args);
	if (!demand_is_rank(linitial(condition->args)) || formula_varies(bound) ||
		contain_subplans(bound) ||
		(strcmp(name, "<") != 0 && strcmp(name, "<=") != 0 && strcmp(name, "=") != 0))
		return;
	bound = coerce_to_target_type(NULL, bound, exprType(bound), INT8OID, -1, COERCION_IMPLICIT,
								  COERCE_IMPLICIT_CAST, -1);
	if (bound == NULL)
		return;
	if (strcmp(name, "<") == 0)
		bound = (Node *) call_int8(F_INT8MI,
								   call_int8(F_INT8LARGER, (Expr *) bound, demand_make_count(1)),
								   demand_make_count(1));
	subquery->rank = linitial(condition->args);
	subquery->last_rank = (Expr *) eval_const_expressions(NULL, bound);
}

static void
note_condition(Subquery *subquery, Node *condition)
{
	subquery->is_opaque = false;
	condition = lower(condition, subquery);
	if (!contain_window_function(condition))
		return;
	subquery->rank_conditions++;
	if (!subquery->is_opaque)
		note_rank_bound(subquery, (OpExpr *) condition);
}

/*
 * Read the conditions that drop the subquery's rows, from the join tree: the planner has by
 * now moved some of them into windows.  Returns whether the subquery is in this item.
 */
static bool
find_rank_bound(Subquery *subquery, Node *item)
{
	JoinExpr *join = (JoinExpr *) item;
	bool found = false;
	List *conditions;
	ListCell *cell;

	check_stack_depth();
	if (IsA(item, RangeTblRef))
		return ((RangeTblRef *) item)->rtindex == (int) subquery->rel->relid;
	if (IsA(item, FromExpr))
	{
		foreach (cell, ((FromExpr *) item)->fromlist)
			found = found || find_rank_bound(subquery, lfirst(cell));
		conditions = (List *) ((FromExpr *) item)->quals;
	}
	else
	{
		bool on_right = find_rank_bound(subquery, join->rarg);

		found = on_right || find_rank_bound(subquery, join->larg);
		conditions = join->jointype == JOIN_INNER || (join->jointype == JOIN_LEFT && on_right)
						 ? (List *) join->quals
						 : NIL;
	}
	foreach (cell, found ? conditions : NIL)
		note_condition(subquery, lfirst(cell));
	return found;
}

static bool
is_one(const Expr *count)
{
	const Const *constant = (const Const *) count;

	return IsA(count, Const) && !constant->constisnull && DatumGetInt64(constant->constvalue) == 1;
}

/* Does the level above drop rows of the subquery, other than by their rank? */
static bool
is_filtered_above(Subquery *subquery)
{
	ListCell *cell;

	foreach (cell, subquery->rel->baserestrictinfo)
	{
		RestrictInfo *info = lfirst(cell);

		if (!info->pseudoconstant &&
			!contain_window_function(lower((Node *) info->clause, subquery)))
			return true;
	}
	return bms_membership(subquery->root->parent_root->all_baserels) != BMS_SINGLETON ||
		   subquery->rank_conditions > (subquery->rank != NULL && is_one(subquery->last_rank));
}

/* Take over what the level above wants of its FROM clause. */
static bool
inherit(Subquery *subquery, Demand *demand)
{
	Query *query = subquery->root->parse;

	if (!demand_of_level(subquery->root->parent_root, demand))
		return false;
	subquery->is_opaque = false;
	demand->key.expression = (Expr *) lower((Node *) demand->key.expression, subquery);
	demand->groups = (List *) lower((Node *) demand->groups, subquery);
	demand->streams = demand->groups == NIL && !demand->ties;
	if (is_filtered_above(subquery) || subquery->is_opaque ||
		contain_volatile_functions((Node *) demand->groups) ||
		contain_subplans((Node *) demand->groups) ||
		(has_offset(query) && (demand->key.expression != NULL || subquery->rank != NULL)))
		return refuse(demand, OBSTACLE_ROWS_DROPPED);
	if (has_offset(query))
		demand->page = NULL;
	demand->count = add_offset(demand->count, query);
	return true;
}

static void
take_own_limit(const PlannerInfo *root, Demand *demand)
{
	const Query *query = root->parse;

	demand->count = demand_limit_and_offset(query);
	demand->page = has_offset(query) ? (Expr *) copyObject(query->limitCount) : NULL;
	demand->level = root->query_level;
	demand->ties = query->limitOption == LIMIT_OPTION_WITH_TIES;
	demand->streams = !demand->ties;
}

/* From the level's output down to the input of its windows. */
static bool
demand_of_windows(PlannerInfo *root, Demand *demand)
{
	Query *query = root->parse;
	Subquery subquery = {root, has_limit(query) ? NULL : relation_above(root)};

	if (subquery.rel != NULL && query->hasWindowFuncs)
		find_rank_bound(&subquery, (Node *) root->parent_root->parse->jointree);
	if (subquery.rank != NULL && !query->hasDistinctOn && !has_offset(query) &&
		demand_from_rank(root, subquery.rank, subquery.last_rank, demand))
		return true;

	*demand = (Demand){0};
	if (has_limit(query))
		take_own_limit(root, demand);
	else if (subquery.rel == NULL)
		return refuse(demand, OBSTACLE_NO_LIMIT);
	else if (!inherit(&subquery, demand))
		return false;

	demand_through_sort(root, demand);
	if (!demand_through_distinct(root, demand))
		return refuse(demand, OBSTACLE_DISTINCT);
	return (subquery.rank != NULL ? demand_through_first_rank(root, subquery.rank, demand)
								  : demand_through_windows(root, demand)) ||
		   refuse(demand, OBSTACLE_WINDOW);
}

bool
demand_of_level(PlannerInfo *root, Demand *demand)
{
	Query *query = root->parse;

	check_stack_depth();
	*demand = (Demand){0};
	if (stands_for_aggregate(root))
		return refuse(demand, OBSTACLE_AGGREGATE);
	if (query->commandType != CMD_SELECT || contain_volatile_functions(query->limitCount) ||
		contain_volatile_functions(query->limitOffset))
		return refuse(demand, OBSTACLE_NO_LIMIT);
	if (query->groupingSets != NIL)
		return refuse(demand, OBSTACLE_AGGREGATE);
	if (!demand_of_windows(root, demand))
		return false;
	if (query->hasTargetSRFs)
		return refuse(demand, OBSTACLE_SET_FUNCTION);
	return demand_through_aggregates(root, demand) || refuse(demand, OBSTACLE_AGGREGATE);
}
