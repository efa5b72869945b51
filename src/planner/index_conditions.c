/*
 * index_conditions.c
 *	  Matches conditions to an index's columns, and puts the column on the left.
 *
 * Every such condition stays in the filter too, so matching only has to be sure
 * that the index drops no row which passes.  Keys and simple comparisons are
 * applied without calling any function on a row's values, so they are safe under
 * row security, and for dead rows, whatever their operators are.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "catalog/pg_language.h"
#include "catalog/pg_opclass.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "optimizer/paths.h"
#include "optimizer/restrictinfo.h"
#include "parser/parse_coerce.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "index/describe.h"
#include "planner/index_conditions.h"

typedef struct Match
{
	PlannerInfo *root; /* may be NULL */
	IndexOptInfo *info;
	Relation index;
	ColumnSpec spec;
	int column; /* the one being matched */
} Match;

static bool
is_key(const Match *match)
{
	return match->column < match->spec.key_count;
}

static bool
is_column(const Match *match, Node *node)
{
	return match_index_to_operand(node, match->column, match->info);
}

/* Can it be worked out once, before any row is read? */
static bool
is_value(Node *node)
{
	return !contain_var_clause(node) && !contain_volatile_functions(node);
}

static bool
can_apply(const Match *match, Oid opno, Oid collation)
{
	if (is_key(match))
		return key_is_fixed_by(match->index, match->column, match->spec.key_methods[match->column],
							   opno, collation);
	return index_quals_comparison(match->index, match->column, opno, collation).strategy != 0;
}

static Expr *
match_operator(const Match *match, const OpExpr *clause)
{
	bool commuted;
	Oid opno;
	OpExpr *qual;

	if (list_length(clause->args) != 2)
		return NULL;
	commuted = !is_column(match, linitial(clause->args));
	if (!is_column(match, list_nth(clause->args, commuted)) ||
		!is_value(list_nth(clause->args, !commuted)))
		return NULL;
	opno = commuted ? get_commutator(clause->opno) : clause->opno;
	if (!OidIsValid(opno) || !can_apply(match, opno, clause->inputcollid))
		return NULL;
	qual = (OpExpr *) make_opclause(opno, BOOLOID, false, list_nth(clause->args, commuted),
									list_nth(clause->args, !commuted), InvalidOid,
									clause->inputcollid);
	set_opfuncid(qual);
	return (Expr *) qual;
}

static Expr *
match_array(const Match *match, ScalarArrayOpExpr *clause)
{
	if (!clause->useOr || !is_column(match, linitial(clause->args)) ||
		!is_value(lsecond(clause->args)) || !can_apply(match, clause->opno, clause->inputcollid))
		return NULL;
	return (Expr *) clause;
}

/* "key IN (SELECT ...)" becomes "key = ANY (ARRAY(SELECT ...))", over the same plan. */
static Expr *
match_subquery(const Match *match, const SubPlan *subquery, bool is_alternative)
{
	const OpExpr *test = (const OpExpr *) subquery->testexpr;
	AlternativeSubPlan *choice = makeNode(AlternativeSubPlan);
	ScalarArrayOpExpr *qual = makeNode(ScalarArrayOpExpr);
	SubPlan *values;
	Node *right;

	if (subquery->subLinkType != ANY_SUBLINK || list_length(subquery->paramIds) != 1 ||
		!is_opclause(test) || list_length(test->args) != 2 || !is_value((Node *) subquery->args) ||
		!is_column(match, linitial(test->args)) ||
		!can_apply(match, test->opno, test->inputcollid) ||
		!OidIsValid(get_array_type(subquery->firstColType)))
		return NULL;
	for (right = lsecond(test->args); IsA(right, RelabelType);)
		right = (Node *) ((RelabelType *) right)->arg;
	if (!IsA(right, Param) || ((Param *) right)->paramid != linitial_int(subquery->paramIds))
		return NULL;
	if (match->root != NULL &&
		contain_volatile_functions(
			(Node *) list_nth_node(PlannerInfo, match->root->glob->subroots, subquery->plan_id - 1)
				->parse))
		return NULL;

	values = (SubPlan *) copyObjectImpl(subquery);
	values->subLinkType = ARRAY_SUBLINK;
	values->testexpr = NULL;
	values->paramIds = NIL;
	values->useHashTable = false;

	/* Were the plan an alternative that the filter does not take, it would be dropped. */
	choice->subplans = list_make1(values);
	qual->opno = test->opno;
	qual->opfuncid = get_opcode(test->opno);
	qual->useOr = true;
	qual->inputcollid = test->inputcollid;
	qual->args =
		list_make2(linitial(test->args), is_alternative ? (Node *) choice : (Node *) values);
	qual->location = -1;
	return (Expr *) qual;
}

/* The planner has turned "column = true" into "column". */
static Expr *
match_boolean(const Match *match, Node *column, bool value)
{
	if (!is_column(match, column))
		return NULL;
	return match_operator(match, (OpExpr *) make_opclause(
									 BooleanEqualOperator, BOOLOID, false, (Expr *) column,
									 (Expr *) makeBoolConst(value, false), InvalidOid, InvalidOid));
}

static Expr *match_clause(const Match *match, Node *clause);

/* Each arm must fix the key, or name no column at all, as in "$1 IS NULL OR tenant = $1". */
static Expr *
match_alternatives(const Match *match, const BoolExpr *clause)
{
	List *arms = NIL;
	ListCell *cell;

	foreach (cell, clause->args)
	{
		Expr *arm = is_value(lfirst(cell)) ? lfirst(cell) : match_clause(match, lfirst(cell));

		if (arm == NULL)
			return NULL;
		arms = lappend(arms, arm);
	}
	return contain_var_clause((Node *) arms) ? make_orclause(arms) : NULL;
}

static Expr *
match_clause(const Match *match, Node *clause)
{
	const NullTest *null_test = (const NullTest *) clause;
	Expr *qual = NULL;

	if (IsA(clause, OpExpr))
		qual = match_operator(match, (OpExpr *) clause);
	else if (IsA(clause, ScalarArrayOpExpr))
		qual = match_array(match, (ScalarArrayOpExpr *) clause);
	else if (IsA(clause, NullTest) && !null_test->argisrow &&
			 is_column(match, (Node *) null_test->arg) &&
			 (null_test->nulltesttype == IS_NULL || !is_key(match)))
		qual = (Expr *) clause;
	else if (IsA(clause, SubPlan))
		qual = match_subquery(match, (SubPlan *) clause, false);
	else if (IsA(clause, AlternativeSubPlan))
		qual = match_subquery(match, llast(((AlternativeSubPlan *) clause)->subplans), true);
	else if (is_orclause(clause) && is_key(match))
		qual = match_alternatives(match, (BoolExpr *) clause);
	else if (IsA(clause, BooleanTest) && ((BooleanTest *) clause)->booltesttype == IS_TRUE)
		qual = match_clause(match, (Node *) ((BooleanTest *) clause)->arg);
	else if (is_notclause(clause))
		qual = match_boolean(match, (Node *) get_notclausearg(clause), false);
	return qual != NULL ? qual : match_boolean(match, clause, true);
}

static bool
is_about_time(const FormData_pg_proc *function)
{
	for (int i = -1; i < function->pronargs; i++)
	{
		char category =
			TypeCategory(i < 0 ? function->prorettype : function->proargtypes.values[i]);

		if (category == TYPCATEGORY_DATETIME || category == TYPCATEGORY_TIMESPAN)
			return true;
	}
	return false;
}

/*
 * Might the function do more than compute?  Then its error on a dead row could not be caught
 * without a subtransaction.  An extension's may do anything, unless it is leakproof and so raises
 * none.  Of the stable ones, those that read the clock, the time zone or a setting are known.
 * *on_row says whether it gets a row's values.
 */
static bool
is_impure(Oid function, void *on_row)
{
	HeapTuple tuple = SearchSysCache1(PROCOID, ObjectIdGetDatum(function));
	const FormData_pg_proc *form = (Form_pg_proc) GETSTRUCT(tuple);
	bool is_built_in = function < FirstGenbkiObjectId && form->prolang == INTERNALlanguageId;
	bool pure;

	if (form->provolatile == PROVOLATILE_IMMUTABLE)
		pure = is_built_in ||
			   (form->proleakproof && form->prolang == ClanguageId && !form->prosecdef &&
				heap_attisnull(tuple, Anum_pg_proc_proconfig, NULL));
	else
		pure = is_built_in && form->provolatile == PROVOLATILE_STABLE && !*(bool *) on_row &&
			   (is_about_time(form) || function == F_CURRENT_SETTING_TEXT ||
				function == F_CURRENT_SETTING_TEXT_BOOL);
	ReleaseSysCache(tuple);
	return !pure;
}

/* Built-in functions of arrays, ranges and rows call the functions of the types within. */
static bool
holds_foreign_type(Oid type)
{
	Oid element = get_base_element_type(type);

	type = getBaseType(OidIsValid(element) ? element : type);
	if (type == RECORDOID)
		return true;
	return type >= FirstGenbkiObjectId && !type_is_enum(type) &&
		   (OidIsValid(element) || get_typtype(type) != TYPTYPE_BASE);
}

static bool
is_included_column(const Match *match, const Var *var)
{
	for (int i = match->info->nkeycolumns; i < match->info->ncolumns; i++)
		if (match->info->indexkeys[i] == var->varattno)
			return var->varno == (int) match->info->rel->relid;
	return false;
}

/* Comparisons of dates with times are stable only because they read the time zone. */
static bool
needs_table(Node *node, void *match)
{
	bool on_row;

	if (node == NULL)
		return false;
	if ((IsA(node, Var) || IsA(node, Const) || IsA(node, Param) || IsA(node, ArrayExpr) ||
		 IsA(node, RowExpr) || IsA(node, MinMaxExpr)) &&
		holds_foreign_type(exprType(node)))
		return true;
	if (IsA(node, MinMaxExpr) && getBaseType(exprType(node)) >= FirstGenbkiObjectId)
		return true;
	if (IsA(node, Var))
		return !is_included_column(match, (Var *) node);
	if (IsA(node, SubPlan) || IsA(node, AlternativeSubPlan) || IsA(node, CoerceToDomain) ||
		IsA(node, PlaceHolderVar) || IsA(node, CurrentOfExpr) || IsA(node, NextValueExpr) ||
		IsA(node, XmlExpr))
		return true;
	on_row = contain_var_clause(node) &&
			 !(is_opclause(node) &&
			   op_in_opfamily(((OpExpr *) node)->opno, get_opclass_family(DATE_BTREE_OPS_OID)));
	return check_functions_in_node(node, is_impure, &on_row) ||
		   expression_tree_walker(node, needs_table, match);
}

/*
 * Such an expression sees rows that row security has not yet judged.  One that reads the outer
 * row is left to be tested on pairs, so that its queries still go together.
 */
static bool
can_test_slowly(Match *match, RestrictInfo *source, const Bitmapset *outer)
{
	Node *clause = (Node *) source->clause;

	return match->spec.included_count > 0 && contain_var_clause(clause) &&
		   restriction_is_securely_promotable(source, match->info->rel) &&
		   !bms_overlap(scan_plan_add_params(NULL, clause), outer) && !needs_table(clause, match);
}

static IndexCondition *
make_condition(RestrictInfo *source, Expr *qual, int column)
{
	IndexCondition *condition = palloc(sizeof(IndexCondition));

	*condition = (IndexCondition){source, qual, column};
	return condition;
}

static List *
match_column(Match *match, int column, const List *taken)
{
	List *found = NIL;
	ListCell *cell;

	match->column = column;
	foreach (cell, match->info->rel->baserestrictinfo)
	{
		RestrictInfo *source = lfirst(cell);
		Expr *qual;

		if (source->pseudoconstant || index_conditions_have(taken, source))
			continue;
		qual = match_clause(match, (Node *) source->clause);
		if (qual != NULL)
			found = lappend(found, make_condition(source, qual, column));
	}
	return found;
}

/* A search can use all the keys, or else the first alone. */
static List *
match_keys(Match *match)
{
	List *first = match->spec.key_count > 0 ? match_column(match, 0, NIL) : NIL;
	List *all = list_copy(first);

	for (int column = 1; column < match->spec.key_count && first != NIL; column++)
	{
		List *more = match_column(match, column, NIL);

		if (more == NIL)
			return first;
		all = list_concat(all, more);
	}
	return all;
}

List *
index_conditions_match(PlannerInfo *root, RelOptInfo *rel, Oid index, const Bitmapset *outer)
{
	Match match = {.root = root};
	IndexSummary summary;
	List *conditions;
	ListCell *cell;

	foreach (cell, rel->indexlist)
		if (((IndexOptInfo *) lfirst(cell))->indexoid == index)
			match.info = lfirst(cell);
	if (match.info == NULL || match.info->ncolumns == 1 || rel->baserestrictinfo == NIL)
		return NIL;
	match.index = index_open(index, NoLock);
	describe_index(match.index, &summary);
	match.spec = summary.columns;

	conditions = match_keys(&match);
	for (int column = match.info->nkeycolumns; column < match.info->ncolumns; column++)
		conditions = list_concat(conditions, match_column(&match, column, conditions));
	foreach (cell, rel->baserestrictinfo)
	{
		RestrictInfo *source = lfirst(cell);

		if (!index_conditions_have(conditions, source) && can_test_slowly(&match, source, outer))
			conditions = lappend(conditions, make_condition(source, source->clause, ANY_INCLUDED));
	}
	index_close(match.index, NoLock);
	return conditions;
}

bool
index_conditions_have(const List *conditions, const RestrictInfo *source)
{
	ListCell *cell;

	foreach (cell, conditions)
		if (((IndexCondition *) lfirst(cell))->source == source)
			return true;
	return false;
}

void
index_conditions_finish(ScanPlan *plan)
{
	ListCell *cell;
	ListCell *shared;

	foreach (cell, plan->index_conditions)
	{
		const IndexCondition *condition = lfirst(cell);

		foreach (shared, plan->shared_quals)
		{
			if (lfirst(shared) != condition->source->clause)
				continue;
			plan->index_quals = lappend(plan->index_quals, copyObject(condition->qual));
			plan->index_columns = lappend_int(plan->index_columns, condition->column);
			plan->index_sources = lappend_int(plan->index_sources, foreach_current_index(shared));
		}
	}
}
