/*
 * call_each.c
 *	  Turns query_index into an outer row, and fills that row for each query.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "executor/scan_node.h"
#include "function/call_each.h"

/* From parsing until the outer row exists, query_index is an executor parameter with this id. */
#define PLACEHOLDER_ID (-1)

/* The name of the inner side's last column, by which the planner hook knows that query level. */
#define INNER_MARK "batchivf vector"

/* A column of the outer row. */
typedef struct EachColumn
{
	Node *source; /* query_index, an array subscripted by it, or a listed parameter */
	int first_index;
	int count; /* of the array's elements; -1 for query_index itself */
	Datum *values;
	bool *isnull;
	int exec_param; /* that the join sets from it; -1 if nothing reads it */
} EachColumn;

struct CallEach
{
	List *columns;
	Bitmapset *listed; /* the parameters that have a value for each query, bound as text[] */
	int depth;		   /* while the query is walked: the levels up to the outer row */
	ParamListInfo params;
	int first_param; /* the outer row reads the last of those, from this one on */
	ParamExecData *exec_params;
};

Node *
call_each_resolve_name(ParseState *state, ColumnRef *name, Node *column)
{
	Param *param = makeNode(Param);

	if (column != NULL || list_length(name->fields) != 1 || !IsA(linitial(name->fields), String) ||
		strcmp(strVal(linitial(name->fields)), "query_index") != 0)
		return NULL;
	param->paramkind = PARAM_EXEC;
	param->paramid = PLACEHOLDER_ID;
	param->paramtype = INT4OID;
	param->paramtypmod = -1;
	param->location = name->location;
	return (Node *) param;
}

static bool
is_query_index(const Node *node)
{
	return node != NULL && IsA(node, Param) && ((const Param *) node)->paramkind == PARAM_EXEC;
}

static bool
is_listed(const Node *node, const Bitmapset *listed)
{
	return node != NULL && IsA(node, Param) && ((const Param *) node)->paramkind == PARAM_EXTERN &&
		   bms_is_member(((const Param *) node)->paramid, listed);
}

static bool
varies_by_query(Node *node, void *listed)
{
	if (node != NULL && IsA(node, Query))
		return query_tree_walker((Query *) node, varies_by_query, listed, 0);
	return is_query_index(node) || is_listed(node, listed) ||
		   expression_tree_walker(node, varies_by_query, listed);
}

/* If the expression is "array[query_index]", and the array is known, that array; else NULL. */
static Const *
subscripted_array(const CallEach *each, Node *node)
{
	SubscriptingRef *element = (SubscriptingRef *) node;
	PlannerGlobal global = {.boundParams = each->params};
	PlannerInfo root = {.glob = &global};
	Node *array;

	if (!IsA(node, SubscriptingRef) || list_length(element->refupperindexpr) != 1 ||
		element->reflowerindexpr != NIL || !is_query_index(linitial(element->refupperindexpr)) ||
		!OidIsValid(get_element_type(element->refcontainertype)))
		return NULL;
	array = strip_implicit_coercions((Node *) element->refexpr);
	if ((!IsA(array, Const) && !IsA(array, Param)) || is_listed(array, each->listed))
		return NULL;
	array = eval_const_expressions(&root, (Node *) element->refexpr);
	return IsA(array, Const) ? (Const *) array : NULL;
}

/* As in SQL, one subscript of an array that is NULL or has two dimensions gives NULL. */
static void
read_elements(EachColumn *column, const Const *constant)
{
	ArrayType *array = constant->constisnull ? NULL : DatumGetArrayTypeP(constant->constvalue);
	int16 length;
	bool by_value;
	char alignment;

	column->count = 0;
	if (array == NULL || ARR_NDIM(array) != 1)
		return;
	column->first_index = ARR_LBOUND(array)[0];
	get_typlenbyvalalign(ARR_ELEMTYPE(array), &length, &by_value, &alignment);
	deconstruct_array(array, ARR_ELEMTYPE(array), length, by_value, alignment, &column->values,
					  &column->isnull, &column->count);
}

/* Where a value is, for an error in reading it. */
typedef struct ValuePlace
{
	int parameter;
	int query_index;
} ValuePlace;

static void
name_value(void *arg)
{
	const ValuePlace *place = arg;

	errcontext("parameter $%d of the filter of batchivf_search, where query_index is %d",
			   place->parameter, place->query_index);
}

/* Read each query's text as the type that the parser gave the parameter. */
static void
read_listed(EachColumn *column, const Param *param, const ParamExternData *texts)
{
	ValuePlace place = {.parameter = param->paramid};
	ErrorContextCallback context = {error_context_stack, name_value, &place};
	FmgrInfo input;
	Oid function;
	Oid io_param;

	if (texts->isnull || ARR_NDIM(DatumGetArrayTypeP(texts->value)) > 1)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("parameter $%d must be a one-dimensional array, since \"each\" lists it",
					   param->paramid),
				errhint("Put a value that is itself an array in double quotes."));
	column->first_index = 1;
	deconstruct_array(DatumGetArrayTypeP(texts->value), TEXTOID, -1, false, TYPALIGN_INT,
					  &column->values, &column->isnull, &column->count);
	getTypeInputInfo(param->paramtype, &function, &io_param);
	fmgr_info(function, &input);

	error_context_stack = &context;
	for (int i = 0; i < column->count; i++)
	{
		CHECK_FOR_INTERRUPTS();
		place.query_index = i + 1;
		column->values[i] = InputFunctionCall(
			&input, column->isnull[i] ? NULL : TextDatumGetCString(column->values[i]), io_param,
			-1);
	}
	error_context_stack = context.previous;
}

/* The column's number, from 1. */
static AttrNumber
find_or_add_column(CallEach *each, Node *source, const Const *array)
{
	EachColumn *column;
	ListCell *cell;

	foreach (cell, each->columns)
		if (equal(((EachColumn *) lfirst(cell))->source, source))
			return (AttrNumber) (foreach_current_index(cell) + 1);
	column = palloc(sizeof(EachColumn));
	*column = (EachColumn){.source = source, .count = -1, .exec_param = -1};
	if (array != NULL)
		read_elements(column, array);
	else if (is_listed(source, each->listed))
		read_listed(column, (Param *) source,
					&each->params->params[((Param *) source)->paramid - 1]);
	each->columns = lappend(each->columns, column);
	return (AttrNumber) list_length(each->columns);
}

static Node *
refer_to_outer_row(Node *node, void *arg)
{
	CallEach *each = arg;
	Const *array;

	if (node == NULL)
		return NULL;
	if (IsA(node, Query))
	{
		each->depth++;
		node = (Node *) query_tree_mutator((Query *) node, refer_to_outer_row, each, 0);
		each->depth--;
		return node;
	}
	array = subscripted_array(each, node);
	if (array == NULL && !is_query_index(node) && !is_listed(node, each->listed))
		return expression_tree_mutator(node, refer_to_outer_row, each);
	return (Node *) makeVar(1, find_or_add_column(each, node, array), exprType(node),
							exprTypmod(node), exprCollation(node), each->depth);
}

static Query *
make_query(List *from)
{
	Query *query = makeNode(Query);

	query->commandType = CMD_SELECT;
	query->canSetTag = true;
	query->jointree = makeFromExpr(from, NULL);
	return query;
}

/* The OFFSET keeps the planner from merging the subquery with the query around it. */
static void
add_subquery(Query *query, Query *subquery, const char *name, bool lateral)
{
	RangeTblEntry *rte = makeNode(RangeTblEntry);
	RangeTblRef *reference = makeNode(RangeTblRef);
	ListCell *cell;

	subquery->limitOffset = (Node *) makeNullConst(INT8OID, -1, InvalidOid);
	rte->rtekind = RTE_SUBQUERY;
	rte->subquery = subquery;
	rte->lateral = lateral;
	rte->inFromCl = true;
	rte->eref = makeAlias(name, NIL);
	foreach (cell, subquery->targetList)
		rte->eref->colnames =
			lappend(rte->eref->colnames, makeString(lfirst_node(TargetEntry, cell)->resname));
	query->rtable = lappend(query->rtable, rte);
	reference->rtindex = list_length(query->rtable);
	query->jointree->fromlist = lappend(query->jointree->fromlist, reference);
}

/* SELECT $n, $m, ... over new parameters, which the planner must not take for constants. */
static Query *
make_outer_row(CallEach *each)
{
	ParamListInfo given = each->params;
	Query *row = make_query(NIL);
	ListCell *cell;

	each->first_param = given->numParams;
	each->params = makeParamList(given->numParams + list_length(each->columns));
	memcpy(each->params->params, given->params, given->numParams * sizeof(ParamExternData));
	foreach (cell, each->columns)
	{
		Node *source = ((EachColumn *) lfirst(cell))->source;
		int position = foreach_current_index(cell);
		Param *param = makeNode(Param);

		param->paramkind = PARAM_EXTERN;
		param->paramid = each->first_param + position + 1;
		param->paramtype = exprType(source);
		param->paramtypmod = exprTypmod(source);
		param->paramcollid = exprCollation(source);
		param->location = -1;
		each->params->params[param->paramid - 1] =
			(ParamExternData){.isnull = true, .ptype = param->paramtype};
		row->targetList =
			lappend(row->targetList,
					makeTargetEntry((Expr *) param, (AttrNumber) (position + 1),
									is_query_index(source) ? "query_index" : "element", false));
	}
	return row;
}

CallEach *
call_each_wrap(Query **query, ParamListInfo *params, Bitmapset *listed)
{
	CallEach *each;
	Query *inner;
	Query *join;
	ListCell *cell;

	if (!varies_by_query((Node *) *query, listed))
		return NULL;
	each = palloc0(sizeof(CallEach));
	each->params = *params;
	each->listed = listed;
	inner = (Query *) refer_to_outer_row((Node *) *query, each);
	llast_node(TargetEntry, inner->targetList)->resname = INNER_MARK;

	join = make_query(NIL);
	add_subquery(join, make_outer_row(each), "query", false);
	add_subquery(join, inner, "neighbors", true);
	foreach (cell, inner->targetList)
	{
		TargetEntry *entry = lfirst(cell);

		join->targetList =
			lappend(join->targetList, makeTargetEntry((Expr *) makeVarFromTargetEntry(2, entry),
													  entry->resno, entry->resname, false));
	}
	*query = join;
	*params = each->params;
	return each;
}

void
call_each_check_count(const CallEach *each, int queries)
{
	ListCell *cell;

	foreach (cell, each->columns)
	{
		const EachColumn *column = lfirst(cell);

		if (is_listed(column->source, each->listed) && column->count != queries)
			ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
					errmsg("parameter $%d needs one value for each query: it has %d, for %d",
						   ((Param *) column->source)->paramid, column->count, queries));
	}
}

bool
call_each_is_planning(CallEach *each, const PlannerInfo *root)
{
	ListCell *cell;

	if (root->query_level != 2 ||
		strcmp(llast_node(TargetEntry, root->parse->targetList)->resname, INNER_MARK) != 0)
		return false;
	foreach (cell, root->parent_root->plan_params)
	{
		const PlannerParamItem *item = lfirst(cell);
		EachColumn *column = list_nth(each->columns, castNode(Var, item->item)->varattno - 1);

		column->exec_param = item->paramId;
	}
	return true;
}

/* Only a scan's query_quals may differ within a run: nothing else is evaluated for each query. */
GroupingParams *
call_each_begin(CallEach *each, EState *estate, List *scans)
{
	Bitmapset *all = NULL;
	Bitmapset *common = NULL;
	bool only_scans = scans != NIL;
	ListCell *cell;

	each->exec_params = estate->es_param_exec_vals;
	foreach (cell, each->columns)
		if (((EachColumn *) lfirst(cell))->exec_param >= 0)
			all = bms_add_member(all, ((EachColumn *) lfirst(cell))->exec_param);
	foreach (cell, estate->es_plannedstmt->subplans)
		if (lfirst(cell) != NULL)
			common = bms_add_members(common, ((Plan *) lfirst(cell))->extParam);
	foreach (cell, scans)
	{
		const ScanNode *scan = lfirst(cell);

		common = bms_add_members(common, scan->search->rows->shared_params);
		common = scan_plan_add_params(common, (Node *) scan->plan.gating_quals);
		only_scans &= !scan->plan.facts.has_other_gates;
	}
	return grouping_params(estate, only_scans ? bms_intersect(all, common) : all);
}

void
call_each_select(CallEach *each, int query_index)
{
	ListCell *cell;

	foreach (cell, each->columns)
	{
		const EachColumn *column = lfirst(cell);
		ParamExternData *param =
			&each->params->params[each->first_param + foreach_current_index(cell)];
		int64 at = (int64) query_index - column->first_index;

		param->isnull = column->count >= 0 && (at < 0 || at >= column->count || column->isnull[at]);
		if (!param->isnull)
			param->value = column->count >= 0 ? column->values[at] : Int32GetDatum(query_index);
		if (column->exec_param >= 0)
			each->exec_params[column->exec_param] =
				(ParamExecData){.value = param->value, .isnull = param->isnull};
	}
}
