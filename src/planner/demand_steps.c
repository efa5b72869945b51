/*
 * demand_steps.c
 *	  What ORDER BY, DISTINCT, window functions and GROUP BY need of their input.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/transam.h"
#include "catalog/pg_aggregate.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "optimizer/paths.h"
#include "optimizer/tlist.h"
#include "rewrite/rewriteManip.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "executor/formula.h"
#include "planner/demand_steps.h"

/* Leave out the clauses that the conditions make constant, as in WHERE a = 1 ORDER BY a, b. */
static List *
significant(PlannerInfo *root, List *clauses)
{
	List *kept = NIL;
	ListCell *cell;

	foreach (cell, clauses)
		if (!OidIsValid(lfirst_node(SortGroupClause, cell)->sortop) ||
			make_pathkeys_for_sortclauses(root, list_make1(lfirst(cell)), root->processed_tlist))
			kept = lappend(kept, lfirst(cell));
	return kept;
}

static SortKey
first_key(PlannerInfo *root, List *clauses)
{
	SortGroupClause *clause = clauses != NIL ? linitial(clauses) : NULL;

	if (clause == NULL)
		return (SortKey){0};
	return (SortKey){(Expr *) get_sortgroupclause_expr(clause, root->processed_tlist),
					 clause->sortop, clause->nulls_first};
}

static bool
same_key(SortKey a, SortKey b)
{
	return a.expression != NULL && equal(a.expression, b.expression) &&
		   a.sort_operator == b.sort_operator && a.nulls_first == b.nulls_first;
}

bool
sort_key_descends(SortKey key)
{
	bool reverse = false;

	get_equality_op_for_ordering_op(key.sort_operator, &reverse);
	return reverse;
}

static Expr *
input_of(SortKey key)
{
	return formula_parse(key.expression)->input;
}

/* Each group's key must be comparable, and safe to evaluate on any row and more than once. */
static bool
set_groups(PlannerInfo *root, List *clauses, Demand *demand)
{
	ListCell *cell;

	if (demand->groups != NIL || clauses == NIL || demand->key.expression == NULL)
		return false;
	foreach (cell, clauses)
	{
		Node *key = get_sortgroupclause_expr(lfirst(cell), root->processed_tlist);
		Oid sort_operator = lfirst_node(SortGroupClause, cell)->sortop;

		if (!OidIsValid(sort_operator) || contain_volatile_functions(key) ||
			contain_subplans(key) || contain_agg_clause(key) || contain_window_function(key))
			return false;
		demand->groups = lappend(demand->groups, key);
		demand->group_operators = lappend_oid(demand->group_operators, sort_operator);
	}
	demand->streams = false;
	return true;
}

/* Rows that are taken as they come, come in this order. */
static void
adopt_order(PlannerInfo *root, List *clauses, Demand *demand)
{
	SortKey key = first_key(root, clauses);

	if (demand->key.expression == NULL)
		demand->key = key;
	if (same_key(demand->key, key))
		demand->ties |= list_length(clauses) > 1;
	else
		demand->streams = false;
}

void
demand_through_sort(PlannerInfo *root, Demand *demand)
{
	List *clauses = significant(root, root->parse->sortClause);

	if (clauses != NIL || !root->parse->hasWindowFuncs)
		adopt_order(root, clauses, demand);
}

/* The rows that come first in their group, in this order, are wanted by the demand's key. */
static bool
first_of_each_group(PlannerInfo *root, List *groups, List *order, Demand *demand)
{
	SortKey inner = first_key(root, order);

	if (inner.expression == NULL || !set_groups(root, groups, demand))
		return false;
	demand->ties |= list_length(order) > 1;
	if (same_key(inner, demand->key))
		return true;
	demand->leaders_may_lose = true;
	return equal(inner.expression, input_of(demand->key)) && !sort_key_descends(inner) &&
		   !inner.nulls_first;
}

static bool
has_key(PlannerInfo *root, List *clauses, SortKey key)
{
	List *expressions = get_sortgrouplist_exprs(clauses, root->processed_tlist);

	return key.expression != NULL &&
		   (list_member(expressions, key.expression) || list_member(expressions, input_of(key)));
}

/* GROUP BY makes rows distinct already, if DISTINCT includes its keys. */
static bool
is_distinct_anyway(const Query *query)
{
	ListCell *cell;

	foreach (cell, query->groupClause)
		if (get_sortgroupref_clause_noerr(lfirst_node(SortGroupClause, cell)->tleSortGroupRef,
										  query->distinctClause) == NULL)
			return false;
	return query->groupClause != NIL;
}

bool
demand_through_distinct(PlannerInfo *root, Demand *demand)
{
	List *distinct = root->parse->distinctClause;
	List *within = NIL;
	ListCell *cell;

	if (distinct == NIL || is_distinct_anyway(root->parse))
		return true;
	foreach (cell, root->parse->sortClause)
		if (get_sortgroupref_clause_noerr(lfirst_node(SortGroupClause, cell)->tleSortGroupRef,
										  distinct) == NULL)
			within = lappend(within, lfirst(cell));
	if (!has_key(root, distinct, demand->key))
		return first_of_each_group(root, distinct, significant(root, within), demand);
	demand->ties |= within != NIL;
	return set_groups(root, distinct, demand);
}

static List *
nodes_in(PlannerInfo *root, Node *more, NodeTag tag)
{
	int flags = tag == T_WindowFunc ? PVC_INCLUDE_WINDOWFUNCS : PVC_RECURSE_WINDOWFUNCS;
	List *all = pull_var_clause((Node *) list_make2(root->processed_tlist, more),
								flags | PVC_INCLUDE_AGGREGATES | PVC_RECURSE_PLACEHOLDERS);
	List *found = NIL;
	ListCell *cell;

	foreach (cell, all)
		if (nodeTag(lfirst(cell)) == tag)
			found = lappend(found, lfirst(cell));
	return found;
}

static WindowClause *
window_of(const PlannerInfo *root, const WindowFunc *function)
{
	ListCell *cell;

	foreach (cell, root->parse->windowClause)
		if (lfirst_node(WindowClause, cell)->winref == function->winref)
			return lfirst(cell);
	elog(ERROR, "a window function has no window");
}

bool
demand_is_rank(const Expr *expression)
{
	Oid function = IsA(expression, WindowFunc) ? ((const WindowFunc *) expression)->winfnoid : 0;

	return function == F_ROW_NUMBER || function == F_RANK_ || function == F_DENSE_RANK_;
}

static bool
lags_behind(const WindowFunc *function)
{
	const Const *offset = list_length(function->args) > 1 ? lsecond(function->args) : NULL;

	if (function->winfnoid != F_LAG_ANYELEMENT && function->winfnoid != F_LAG_ANYELEMENT_INT4 &&
		function->winfnoid != F_LAG_ANYCOMPATIBLE_INT4_ANYCOMPATIBLE)
		return false;
	return offset == NULL ||
		   (IsA(offset, Const) && (offset->constisnull || DatumGetInt32(offset->constvalue) >= 0));
}

/* Does the function read no row after the current one, but perhaps its peers, which are ties? */
static bool
looks_only_back(const WindowFunc *function, const WindowClause *window, Demand *demand)
{
	if (demand_is_rank((const Expr *) function) || lags_behind(function))
		return true;
	if (!function->winagg && function->winfnoid != F_FIRST_VALUE &&
		function->winfnoid != F_LAST_VALUE && function->winfnoid != F_NTH_VALUE)
		return false;
	demand->ties |= !(window->frameOptions & FRAMEOPTION_ROWS);
	return (window->frameOptions &
			(FRAMEOPTION_END_CURRENT_ROW | FRAMEOPTION_END_OFFSET_PRECEDING)) != 0;
}

/* ORDER BY a rank among all the rows is ORDER BY the key of its window. */
static void
see_through_rank(PlannerInfo *root, Demand *demand)
{
	Expr *key = demand->key.expression;
	WindowClause *window;

	if (key == NULL || !demand_is_rank(key) || sort_key_descends(demand->key))
		return;
	window = window_of(root, (WindowFunc *) key);
	if (significant(root, window->partitionClause) == NIL)
		demand->key = first_key(root, significant(root, window->orderClause));
}

/*
 * A window within partitions needs no more than one over all rows, but gives its
 * output no order.
 */
static bool
through_each_window(PlannerInfo *root, Demand *demand)
{
	List *functions = nodes_in(root, NULL, T_WindowFunc);
	bool has_order = demand->key.expression != NULL;
	ListCell *cell;

	foreach (cell, functions)
	{
		WindowClause *window = window_of(root, lfirst(cell));
		List *order = significant(root, window->orderClause);

		if (significant(root, window->partitionClause) != NIL)
		{
			if (!has_order)
				return false;
			demand->streams = false;
		}
		adopt_order(root, order, demand);
		if (!same_key(demand->key, first_key(root, order)) ||
			!looks_only_back(lfirst(cell), window, demand))
			return false;
	}
	demand->streams &= !demand->ties;
	return true;
}

bool
demand_through_windows(PlannerInfo *root, Demand *demand)
{
	if (!root->parse->hasWindowFuncs)
		return true;
	see_through_rank(root, demand);
	return demand->groups == NIL && through_each_window(root, demand);
}

bool
demand_from_rank(PlannerInfo *root, WindowFunc *rank, Expr *count, Demand *demand)
{
	WindowClause *window = window_of(root, rank);
	List *order = significant(root, window->orderClause);

	*demand = (Demand){.count = count,
					   .key = first_key(root, order),
					   .ties = rank->winfnoid != F_ROW_NUMBER,
					   .streams = true};
	return significant(root, window->partitionClause) == NIL && through_each_window(root, demand) &&
		   (rank->winfnoid != F_DENSE_RANK_ || set_groups(root, order, demand));
}

bool
demand_through_first_rank(PlannerInfo *root, WindowFunc *rank, Demand *demand)
{
	WindowClause *window = window_of(root, rank);
	List *functions = nodes_in(root, NULL, T_WindowFunc);
	ListCell *cell;

	foreach (cell, functions)
		if (!demand_is_rank(lfirst(cell)) || lfirst_node(WindowFunc, cell)->winref != rank->winref)
			return false;
	demand->ties |= rank->winfnoid != F_ROW_NUMBER;
	return first_of_each_group(root, window->partitionClause,
							   significant(root, window->orderClause), demand);
}

/*
 * For min() or max(): the order in which it takes the first value.  Else a key
 * with no expression.
 */
static SortKey
order_of_aggregate(const Aggref *aggregate)
{
	HeapTuple row;
	Oid sort_operator;

	if (!IsA(aggregate, Aggref) || list_length(aggregate->args) != 1 ||
		aggregate->aggfilter != NULL)
		return (SortKey){0};
	row = SearchSysCache1(AGGFNOID, ObjectIdGetDatum(aggregate->aggfnoid));
	if (!HeapTupleIsValid(row))
		elog(ERROR, "cache lookup failed for aggregate %u", aggregate->aggfnoid);
	sort_operator = ((Form_pg_aggregate) GETSTRUCT(row))->aggsortop;
	ReleaseSysCache(row);
	if (!OidIsValid(sort_operator))
		return (SortKey){0};
	return (SortKey){linitial_node(TargetEntry, aggregate->args)->expr, sort_operator};
}

static Node *
replace_aggregate(Node *node, void *argument)
{
	if (node != NULL && IsA(node, Aggref))
		return argument;
	return expression_tree_mutator(node, replace_aggregate, argument);
}

/* Does the condition, as in HAVING min(d) < 0.3, drop only groups that sort after all it keeps? */
static bool
cuts_tail(Expr *condition, SortKey key)
{
	OpExpr *comparison = (OpExpr *) condition;
	const char *name = is_opclause(condition) ? get_opname(comparison->opno) : "";
	char sign = sort_key_descends(key) ? '>' : '<';

	return name[0] == sign && (name[1] == '\0' || strcmp(name + 1, "=") == 0) &&
		   comparison->opno < FirstGenbkiObjectId && !key.nulls_first &&
		   equal(linitial(comparison->args), key.expression) &&
		   !formula_varies(lsecond(comparison->args));
}

/* Every aggregate must have its value in the group's nearest row. */
bool
demand_through_aggregates(PlannerInfo *root, Demand *demand)
{
	Query *query = root->parse;
	List *aggregates = nodes_in(root, query->havingQual, T_Aggref);
	Aggref *sorted = demand->key.expression != NULL ? (Aggref *) input_of(demand->key) : NULL;
	SortKey taken = sorted != NULL ? order_of_aggregate(sorted) : (SortKey){0};
	bool is_key;
	ListCell *cell;

	if (!query->hasAggs && query->groupClause == NIL && !root->hasHavingQual)
		return true;
	if (query->groupingSets != NIL || !set_groups(root, query->groupClause, demand))
		return false;
	foreach (cell, (List *) query->havingQual)
		if (!cuts_tail(lfirst(cell), demand->key))
			return false;
	if (taken.expression == NULL)
		return aggregates == NIL && has_key(root, query->groupClause, demand->key);

	is_key = (Expr *) sorted == demand->key.expression &&
			 taken.sort_operator == demand->key.sort_operator;
	foreach (cell, aggregates)
	{
		SortKey other = order_of_aggregate(lfirst(cell));

		if (!(is_key && equal(lfirst(cell), sorted)) &&
			!(equal(other.expression, input_of(taken)) && !sort_key_descends(other)))
			return false;
	}
	demand->leaders_may_lose = !is_key || demand->key.nulls_first;
	demand->key.expression =
		(Expr *) replace_aggregate((Node *) demand->key.expression, taken.expression);
	return true;
}
