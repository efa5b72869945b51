/*
 * call_parse.c
 *	  Builds a call's query as a parse tree.  The filter is parsed alone and
 *	  grafted in, and its parameters stay values, so no text can escape its place.
 */
#include "postgres.h"

#include <ctype.h>

#include "access/relation.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "parser/analyze.h"
#include "parser/parse_param.h"
#include "parser/parse_relation.h"
#include "parser/parser.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "function/call_each.h"
#include "function/call_parse.h"

/* Does an operand, outside quotes, start as a driver's placeholder does: %s, %(name)s, ? or :name?
 */
static bool
has_placeholder(const char *filter)
{
	char quote = '\0';
	char before = ' ';

	for (const char *p = filter; *p != '\0'; p++)
	{
		if (quote != '\0' ? *p == quote : (*p == '\'' || *p == '"'))
			quote = (char) (quote != '\0' ? '\0' : *p);
		else if (quote != '\0')
			continue;
		else if ((p[0] == '%' && p[1] == 's' && !isalnum((uint8) p[2]) && p[2] != '_') ||
				 (strchr("=<>(,", before) != NULL && (*p == '?' || (*p == '%' && p[1] == '(') ||
													  (*p == ':' && isalpha((uint8) p[1])))))
			return true;
		if (!isspace((uint8) *p))
			before = *p;
	}
	return false;
}

/* An error's position is in the filter, not in the statement that the client sent. */
static void
locate_in_filter(void *filter)
{
	int position = geterrposition();

	if (filter == NULL || position <= 0)
		return;
	if (ERRCODE_TO_CATEGORY(geterrcode()) == ERRCODE_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION &&
		has_placeholder(filter))
		errhint(
			"The filter's parameters are written $1, $2 and so on, with their values in params.");
	errposition(0);
	internalerrposition(position);
	internalerrquery(filter);
	errcontext("filter of batchivf_search");
}

static void
name_parameter(void *number)
{
	errcontext("parameter $%d of the filter of batchivf_search", *(int *) number);
}

static bool
is_bare_target(const SelectStmt *select)
{
	ResTarget *target;
	Node *value;

	if (list_length(select->targetList) != 1 || select->distinctClause || select->fromClause ||
		select->whereClause || select->groupClause || select->havingClause ||
		select->windowClause || select->sortClause || select->limitOffset || select->limitCount ||
		select->lockingClause)
		return false;
	target = linitial(select->targetList);
	value = target->val;
	return target->name == NULL &&
		   !(IsA(value, ColumnRef) && IsA(llast(((ColumnRef *) value)->fields), A_Star));
}

static Node *
parse_expression(const char *text)
{
	RawStmt *parsed = linitial(raw_parser(text, RAW_PARSE_PLPGSQL_EXPR));
	SelectStmt *select = castNode(SelectStmt, parsed->stmt);

	if (!is_bare_target(select))
		ereport(ERROR, errcode(ERRCODE_SYNTAX_ERROR),
				errmsg("filter must be exactly one boolean expression"),
				errdetail("The filter is: %s", text));
	return linitial_node(ResTarget, select->targetList)->val;
}

static ResTarget *
make_target(Node *value)
{
	ResTarget *target = makeNode(ResTarget);

	target->val = value;
	target->location = -1;
	return target;
}

static ResTarget *
column_target(const char *name)
{
	ColumnRef *column = makeNode(ColumnRef);

	column->fields = list_make1(makeString(pstrdup(name)));
	column->location = -1;
	return make_target((Node *) column);
}

static ResTarget *
vector_target(const Call *call, Relation relation)
{
	if (call->index_key != NULL)
		return make_target(parse_expression(call->index_key));
	if (attnameAttNum(relation, call->column, false) == InvalidAttrNumber)
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
				errmsg("column \"%s\" of relation \"%s\" does not exist", call->column,
					   RelationGetRelationName(relation)));
	return column_target(call->column);
}

static SelectStmt *
make_select(const Call *call, Relation relation, List *fields)
{
	SelectStmt *select = makeNode(SelectStmt);
	List *conditions = NIL;
	ListCell *cell;

	foreach (cell, fields)
		select->targetList = lappend(
			select->targetList,
			column_target(get_attname(call->item_relation, (AttrNumber) lfirst_int(cell), false)));
	select->targetList = lappend(select->targetList, vector_target(call, relation));
	select->fromClause = list_make1(makeRangeVar(get_namespace_name(RelationGetNamespace(relation)),
												 pstrdup(RelationGetRelationName(relation)), -1));

	if (call->index_predicate != NULL)
		conditions = lappend(conditions, parse_expression(call->index_predicate));
	if (call->filter != NULL)
		conditions = lappend(conditions, parse_expression(call->filter));
	if (conditions != NIL)
		select->whereClause = list_length(conditions) == 1
								  ? linitial(conditions)
								  : (Node *) makeBoolExpr(AND_EXPR, conditions, -1);
	return select;
}

/*
 * The values count as constants, so that indexes, pruning and statistics apply to them.
 * Those in "each" are bound as text[], and call_each.c takes them out of the query.
 */
static ParamListInfo
bind_params(ArrayType *texts, const Bitmapset *each, const Oid *types, int count)
{
	ParamListInfo params = makeParamList(count);
	Datum *values = NULL;
	bool *isnull = NULL;
	int given = 0;
	int number;
	ErrorContextCallback context = {error_context_stack, name_parameter, &number};

	if (texts != NULL)
		deconstruct_array(texts, TEXTOID, -1, false, TYPALIGN_INT, &values, &isnull, &given);
	if (given != count)
		ereport(
			ERROR,
			errcode(given < count ? ERRCODE_UNDEFINED_PARAMETER : ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg_plural("the filter needs %d parameter, but params has %d",
						  "the filter needs %d parameters, but params has %d", count, count,
						  given));

	error_context_stack = &context;
	for (int i = 0; i < given; i++)
	{
		ParamExternData *param = &params->params[i];
		Oid input;
		Oid io_param;

		number = i + 1;
		param->ptype = OidIsValid(types[i]) ? types[i] : TEXTOID;
		if (bms_is_member(number, each))
			param->ptype = TEXTARRAYOID;
		param->pflags = PARAM_FLAG_CONST;
		param->isnull = isnull[i];
		getTypeInputInfo(param->ptype, &input, &io_param);
		param->value = OidInputFunctionCall(
			input, isnull[i] ? NULL : TextDatumGetCString(values[i]), io_param, -1);
	}
	error_context_stack = context.previous;
	return params;
}

static void
check_field_types(const Call *call, List *fields, List *targets)
{
	ListCell *field;
	ListCell *target;

	forboth (field, fields, target, targets)
		if (exprType((Node *) lfirst_node(TargetEntry, target)->expr) !=
			get_atttype(call->item_relation, (AttrNumber) lfirst_int(field)))
			ereport(
				ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				errmsg("relation \"%s\" was replaced by one whose column \"%s\" has another type",
					   get_rel_name(call->relation), lfirst_node(TargetEntry, target)->resname),
				errhint("Run the statement again."));
}

Query *
call_parse(const Call *call, List *fields, ParamListInfo *params)
{
	Relation relation = relation_open(call->relation, AccessShareLock);
	ErrorContextCallback context = {error_context_stack, locate_in_filter, call->filter};
	ParseState *state = make_parsestate(NULL);
	Oid *types = NULL;
	int count = 0;
	Query *query;

	error_context_stack = &context;
	state->p_sourcetext = call->filter;
	setup_parse_variable_parameters(state, &types, &count);
	state->p_post_columnref_hook = call_each_resolve_name;
	query = transformStmt(state, (Node *) make_select(call, relation, fields));
	check_variable_parameters(state, query);
	free_parsestate(state);
	error_context_stack = context.previous;

	/* The lock does not stop the schema from being renamed. */
	if (linitial_node(RangeTblEntry, query->rtable)->relid != call->relation)
		ereport(ERROR, errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
				errmsg("relation \"%s\" was renamed during the search",
					   RelationGetRelationName(relation)));
	relation_close(relation, NoLock);
	if (call->item_relation != call->relation)
		check_field_types(call, fields, query->targetList);

	*params = bind_params(call->params, call->each, types, count);
	return query;
}
