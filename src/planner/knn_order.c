/*
 * knn_order.c
 *	  Decides which plain-SQL queries a BatchIvfScan may serve.
 */
#include "postgres.h"

#include "access/stratnum.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "compat.h"
#include "planner/knn_order.h"
#include "planner/path_walk.h"
#include "types/space.h"

/* The planner tries min(distance) as ORDER BY ... LIMIT 1, but an aggregate must be exact. */
static bool
stands_for_aggregate(const PlannerInfo *root)
{
	const char *name = linitial_node(TargetEntry, root->parse->targetList)->resname;

	return root->parent_root != NULL && root->parent_root->parse->hasAggs && name != NULL &&
		   strcmp(name, "agg_target") == 0;
}

/* Does each row that the scans return count towards the LIMIT, unless a join drops it? */
static bool
limits_scanned_rows(const PlannerInfo *root)
{
	const Query *query = root->parse;

	if (query->commandType != CMD_SELECT || query->sortClause == NIL || query->limitCount == NULL ||
		root->sort_pathkeys == NIL || stands_for_aggregate(root))
		return false;
	if (IsA(query->limitCount, Const) && ((Const *) query->limitCount)->constisnull)
		return false;
	if (query->groupClause || query->groupingSets || query->distinctClause || query->hasAggs ||
		query->hasWindowFuncs || query->hasTargetSRFs || root->hasHavingQual || query->rowMarks)
		return false;
	return !contain_volatile_functions(query->limitCount) &&
		   !contain_volatile_functions(query->limitOffset);
}

/*
 * The first sort key, if it ascends with NULLs last and equals nothing else: a
 * merge join on it would rely on an order that is only kept within the LIMIT.
 */
static EquivalenceMember *
first_sort_key(const PlannerInfo *root)
{
	PathKey *key = linitial(root->query_pathkeys);
	EquivalenceMember *found = NULL;
	ListCell *cell;

	if (!PATHKEY_ASCENDS(key) || key->pk_nulls_first || key->pk_eclass->ec_has_volatile)
		return NULL;
	foreach (cell, key->pk_eclass->ec_members)
	{
		EquivalenceMember *member = lfirst(cell);

		if (member->em_is_child)
			continue;
		if (found != NULL)
			return NULL;
		found = member;
	}
	return found;
}

static bool
varies_by_row(Node *expression)
{
	return contain_var_clause(expression) || contain_volatile_functions(expression);
}

static Expr *
make_int8(int64 value)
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

Expr *
knn_rows_wanted(const Query *query)
{
	Expr *count = (Expr *) copyObject(query->limitCount);
	CoalesceExpr *offset;
	Expr *room;

	if (query->limitOffset == NULL)
		return count;
	offset = makeNode(CoalesceExpr);
	offset->coalescetype = INT8OID;
	offset->args = list_make2(copyObject(query->limitOffset), make_int8(0));
	offset->location = -1;
	room = call_int8(F_INT8MI, make_int8(PG_INT64_MAX), copyObject(count));
	return (Expr *) eval_const_expressions(
		NULL, (Node *) call_int8(F_INT8PL, count, call_int8(F_INT8SMALLER, (Expr *) offset, room)));
}

ScanMode
knn_limited_mode(const PlannerInfo *root)
{
	bool with_ties = root->parse->limitOption == LIMIT_OPTION_WITH_TIES;

	return with_ties || list_length(root->query_pathkeys) > 1 ? SCAN_WITH_TIES : SCAN_LIMIT;
}

static bool
choose_mode(const PlannerInfo *root, ScanMode *mode)
{
	bool joined = bms_membership(root->all_baserels) != BMS_SINGLETON;

	*mode = joined ? SCAN_OPEN_ENDED : knn_limited_mode(root);
	return !joined || root->parse->limitOption != LIMIT_OPTION_WITH_TIES;
}

/* The operator on this table's rows by which a limited query is sorted first, or NULL. */
static OpExpr *
sorting_operator(const PlannerInfo *root, const RelOptInfo *rel)
{
	EquivalenceMember *key = limits_scanned_rows(root) ? first_sort_key(root) : NULL;

	if (key == NULL || !IsA(key->em_expr, OpExpr) ||
		!bms_equal(key->em_relids, IS_OTHER_REL(rel) ? rel->top_parent_relids : rel->relids))
		return NULL;
	return (OpExpr *) key->em_expr;
}

Expr *
knn_match_cast(PlannerInfo *root, RelOptInfo *rel, Oid *opno)
{
	OpExpr *distance = sorting_operator(root, rel);
	FuncExpr *cast;
	bool commuted;

	if (distance == NULL || list_length(distance->args) != 2)
		return NULL;
	commuted = varies_by_row(lsecond(distance->args));
	cast = list_nth(distance->args, commuted);
	if (varies_by_row(list_nth(distance->args, !commuted)) || !IsA(cast, FuncExpr) ||
		cast->funcformat != COERCE_IMPLICIT_CAST)
		return NULL;
	*opno = distance->opno;
	return (Expr *) path_translate(root, linitial(cast->args), rel);
}

bool
knn_match_order(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan)
{
	OpExpr *distance = sorting_operator(root, rel);
	Space *space = distance != NULL ? space_for_operator(distance->opno) : NULL;
	bool commuted;

	if (space == NULL || !choose_mode(root, &plan->facts.mode))
		return false;

	distance = (OpExpr *) path_translate(root, (Node *) distance, rel);
	commuted = varies_by_row(lsecond(distance->args));
	if (commuted && (varies_by_row(linitial(distance->args)) || space->metric == METRIC_MAXSIM))
		return false;

	plan->facts.type = space->type;
	plan->facts.metric = space->metric;
	plan->distance = (Expr *) distance;
	plan->vector = list_nth(distance->args, commuted);
	plan->query = list_nth(distance->args, !commuted);
	plan->limit = knn_rows_wanted(root->parse);
	return true;
}

Expr *
knn_match_range(const ScanPlan *plan, Expr *condition)
{
	OpExpr *comparison = (OpExpr *) condition;
	Oid function;

	if (!is_opclause(condition) || list_length(comparison->args) != 2)
		return NULL;
	function = get_opcode(comparison->opno);
	if (function != F_FLOAT8LT && function != F_FLOAT8LE && function != F_FLOAT8GT &&
		function != F_FLOAT8GE)
		return NULL;

	comparison = copyObject(comparison);
	if (equal(lsecond(comparison->args), plan->distance))
		CommuteOpExpr(comparison);
	if (!equal(linitial(comparison->args), plan->distance) ||
		varies_by_row(lsecond(comparison->args)))
		return NULL;
	set_opfuncid(comparison);
	return (Expr *) comparison;
}
