/*
 * anti_join.c
 *	  Lets NOT EXISTS filter inside a search.
 *
 * The planner makes a join of it before any hook runs, and that join stays in the
 * plan.  But a scan that makes the same test returns only rows that the join will
 * keep, so it can stop at the LIMIT, and finds what the function finds under the
 * same filter.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "optimizer/subselect.h"
#include "parser/parsetree.h"

#include "compat.h"
#include "planner/anti_join.h"
#include "planner/path_walk.h"

/* The most that one test may cost, in units of cpu_tuple_cost: a few probes of an index. */
#define MAX_TEST_TUPLES 2500

static bool
is_plain_table(PlannerInfo *root, Node *item)
{
	RangeTblEntry *rte;

	if (!IsA(item, RangeTblRef))
		return false;
	rte = planner_rt_fetch(((RangeTblRef *) item)->rtindex, root);
	return rte->rtekind == RTE_RELATION && rte->securityQuals == NIL && rte->tablesample == NULL;
}

/* Is there anything that belongs to this query level, and so cannot move into a subquery? */
static bool
is_bound_to_level(Node *node, void *unused)
{
	return node != NULL &&
		   (IsA(node, PlaceHolderVar) || IsA(node, SubPlan) || IsA(node, AlternativeSubPlan) ||
			expression_tree_walker(node, is_bound_to_level, unused));
}

/* Collect the joins above the table in the join tree; false if one is of another kind. */
static bool
find_joins(PlannerInfo *root, Node *item, Relids table, List **joins)
{
	JoinExpr *join = (JoinExpr *) item;
	FromExpr *from = (FromExpr *) item;

	if (IsA(item, RangeTblRef))
		return bms_is_member(((RangeTblRef *) item)->rtindex, table);
	if (IsA(item, FromExpr))
		return list_length(from->fromlist) == 1 &&
			   bms_is_subset(pull_varnos(root, from->quals), table) &&
			   find_joins(root, linitial(from->fromlist), table, joins);

	if (join->jointype != JOIN_ANTI || !is_plain_table(root, join->rarg) ||
		is_bound_to_level(join->quals, NULL) || contain_volatile_functions(join->quals) ||
		!bms_is_subset(
			bms_del_member(pull_varnos(root, join->quals), ((RangeTblRef *) join->rarg)->rtindex),
			table))
		return false;
	*joins = lappend(*joins, join);
	return find_joins(root, join->larg, table, joins);
}

/* In the subquery, the other table comes first in the range table, and ours is a level up. */
static Node *
move_into_subquery(Node *node, void *other)
{
	Var *var;

	if (node == NULL || !IsA(node, Var))
		return expression_tree_mutator(node, move_into_subquery, other);
	var = (Var *) copyObject(node);
	if (var->varno == ((RangeTblRef *) other)->rtindex)
		var->varno = var->varnosyn = 1;
	else
		var->varlevelsup = 1;
	return (Node *) var;
}

/* EXISTS (SELECT FROM other WHERE conditions OFFSET 0), which the OFFSET keeps from being hashed.
 */
static Node *
plan_exists(PlannerInfo *root, RelOptInfo *rel, const JoinExpr *join)
{
	RangeTblRef *other = (RangeTblRef *) join->rarg;
	Node *conditions = path_translate(root, (Node *) make_ands_explicit((List *) join->quals), rel);
	RangeTblRef *first = makeNode(RangeTblRef);
	Query *query = makeNode(Query);
	SubLink *exists = makeNode(SubLink);

	first->rtindex = 1;
	query->commandType = CMD_SELECT;
	query->rtable = list_make1(copyObject(planner_rt_fetch(other->rtindex, root)));
	COPY_PERMISSIONS(query, root->parse);
	query->jointree = makeFromExpr(list_make1(first), move_into_subquery(conditions, other));
	query->limitOffset = (Node *) makeNullConst(INT8OID, -1, InvalidOid);
	exists->subLinkType = EXISTS_SUBLINK;
	exists->subselect = (Node *) query;
	exists->location = -1;
	return SS_process_sublinks(root, (Node *) exists, true);
}

List *
anti_join_tests(PlannerInfo *root, RelOptInfo *rel)
{
	Relids table = IS_OTHER_REL(rel) ? rel->top_parent_relids : rel->relids;
	List *joins = NIL;
	List *tests = NIL;
	ListCell *cell;

	if (!find_joins(root, (Node *) root->parse->jointree, table, &joins))
		return NIL;
	foreach (cell, joins)
	{
		Node *exists = plan_exists(root, rel, lfirst(cell));

		if (!IsA(exists, SubPlan) ||
			((SubPlan *) exists)->per_call_cost > MAX_TEST_TUPLES * cpu_tuple_cost)
			return NIL;
		tests = lappend(tests, make_notclause((Expr *) exists));
	}
	return tests;
}
