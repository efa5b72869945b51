/*
 * operators.c
 *	  The distance operators' functions, and the rewrite that lets an operator
 *	  between an array and one of pgvector's types use the column's index.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "nodes/supportnodes.h"
#include "optimizer/optimizer.h"
#include "parser/parse_coerce.h"
#include "utils/lsyscache.h"

#include "compat.h"
#include "types/pgvector.h"
#include "types/values.h"

PG_FUNCTION_INFO_V1(batchivf_l2_distance);
PG_FUNCTION_INFO_V1(batchivf_cosine_distance);
PG_FUNCTION_INFO_V1(batchivf_ip_distance);
PG_FUNCTION_INFO_V1(batchivf_maxsim_distance);
PG_FUNCTION_INFO_V1(batchivf_vector_maxsim_distance);
PG_FUNCTION_INFO_V1(batchivf_real_array);
PG_FUNCTION_INFO_V1(batchivf_vector_array);
PG_FUNCTION_INFO_V1(batchivf_l2_support);
PG_FUNCTION_INFO_V1(batchivf_cosine_support);
PG_FUNCTION_INFO_V1(batchivf_ip_support);

static Datum
measure(const Space *space, FunctionCallInfo fcinfo)
{
	Vectors row;
	Vectors query;

	space_read_row(space, PG_GETARG_DATUM(0), &row);
	space_read_row(space, PG_GETARG_DATUM(1), &query);
	if (row.dims != query.dims)
		ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION),
				errmsg("different vector dimensions %d and %d", row.dims, query.dims));
	PG_RETURN_FLOAT8(space_distance(space, &row, &query));
}

static Space
array_space(Metric metric)
{
	return (Space){.metric = metric, .kind = KIND_REAL_ARRAY, .type = FLOAT4ARRAYOID};
}

static Datum
measure_arrays(Metric metric, FunctionCallInfo fcinfo)
{
	Space space = array_space(metric);

	return measure(&space, fcinfo);
}

Datum
batchivf_l2_distance(PG_FUNCTION_ARGS)
{
	return measure_arrays(METRIC_L2, fcinfo);
}

Datum
batchivf_cosine_distance(PG_FUNCTION_ARGS)
{
	return measure_arrays(METRIC_COSINE, fcinfo);
}

Datum
batchivf_ip_distance(PG_FUNCTION_ARGS)
{
	return measure_arrays(METRIC_IP, fcinfo);
}

Datum
batchivf_maxsim_distance(PG_FUNCTION_ARGS)
{
	return measure_arrays(METRIC_MAXSIM, fcinfo);
}

Datum
batchivf_vector_maxsim_distance(PG_FUNCTION_ARGS)
{
	FmgrInfo *flinfo = fcinfo->flinfo;

	if (flinfo->fn_extra == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(flinfo->fn_mcxt);
		Oid *types;
		int count;

		get_func_signature(flinfo->fn_oid, &types, &count);
		flinfo->fn_extra = space_for_type(types[0], METRIC_MAXSIM);
		MemoryContextSwitchTo(caller);
	}
	return measure(flinfo->fn_extra, fcinfo);
}

/* Unlike the cast, this rounds an element that is too small for real to zero. */
Datum
batchivf_real_array(PG_FUNCTION_ARGS)
{
	PG_RETURN_ARRAYTYPE_P(
		values_real_array(PG_GETARG_DATUM(0), get_fn_expr_argtype(fcinfo->flinfo, 0)));
}

/* A 2-D float8[] as a vector[]. */
Datum
batchivf_vector_array(PG_FUNCTION_ARGS)
{
	Space space = array_space(METRIC_MAXSIM);
	Vectors value;

	space_read_query(&space, PG_GETARG_DATUM(0), FLOAT8ARRAYOID, &value);
	return pgvector_make_array(get_element_type(get_func_rettype(fcinfo->flinfo->fn_oid)), &value);
}

/* An operand as it was written, before operator resolution cast it from a type that can be
 * searched. */
static Node *
as_written(Node *operand)
{
	Node *inner = NULL;
	VectorKind kind;

	if (IsA(operand, FuncExpr) && ((FuncExpr *) operand)->funcformat == COERCE_IMPLICIT_CAST)
		inner = linitial(((FuncExpr *) operand)->args);
	else if (IsA(operand, ArrayCoerceExpr) &&
			 ((ArrayCoerceExpr *) operand)->coerceformat == COERCE_IMPLICIT_CAST)
		inner = (Node *) ((ArrayCoerceExpr *) operand)->arg;

	if (inner != NULL && space_kind_of_type(getBaseType(exprType(inner)), &kind))
		return inner;
	return operand;
}

/* NULL if there is no such cast. */
static Node *
cast_to(Node *operand, Oid type)
{
	return coerce_to_target_type(NULL, operand, exprType(operand), type, -1, COERCION_EXPLICIT,
								 COERCE_EXPLICIT_CAST, -1);
}

/*
 * Rewrite a distance between two types as the operator of the column's type,
 * with the other side cast to that.  Otherwise the column might be the side that
 * is cast, which no index can serve: pgvector casts vector to real[] implicitly.
 * The column is the left side, unless only the right reads this query's tables.
 */
static Datum
rewrite_mixed(Metric metric, FunctionCallInfo fcinfo)
{
	SupportRequestSimplify *request = (SupportRequestSimplify *) PG_GETARG_POINTER(0);
	Node *sides[2];
	Node *column;
	Node *query;
	Node *cast;
	VectorKind kind;
	Oid type;
	int at;
	OpExpr *result;

	if (!IsA(request, SupportRequestSimplify))
		PG_RETURN_POINTER(NULL);
	sides[0] = as_written(linitial(request->fcall->args));
	sides[1] = as_written(lsecond(request->fcall->args));
	if (exprType(sides[0]) == FLOAT4ARRAYOID && exprType(sides[1]) == FLOAT4ARRAYOID)
		PG_RETURN_POINTER(NULL);

	at = contain_var_clause(sides[1]) && !contain_var_clause(sides[0]);
	column = sides[at];
	query = sides[!at];
	type = getBaseType(exprType(column));
	if (!space_kind_of_type(type, &kind))
		PG_RETURN_POINTER(NULL);

	/* pgvector has no cast from smallint[] or bigint[]. */
	cast = cast_to(query, type);
	if (cast == NULL)
		cast = cast_to(cast_to(query, FLOAT4ARRAYOID), type);

	result = (OpExpr *) make_opclause(
		space_for_type(type, metric)->distance_op, FLOAT8OID, false, (Expr *) cast_to(column, type),
		(Expr *) eval_const_expressions(request->root, cast), InvalidOid, InvalidOid);
	set_opfuncid(result);
	PG_RETURN_POINTER(result);
}

Datum
batchivf_l2_support(PG_FUNCTION_ARGS)
{
	return rewrite_mixed(METRIC_L2, fcinfo);
}

Datum
batchivf_cosine_support(PG_FUNCTION_ARGS)
{
	return rewrite_mixed(METRIC_COSINE, fcinfo);
}

Datum
batchivf_ip_support(PG_FUNCTION_ARGS)
{
	return rewrite_mixed(METRIC_IP, fcinfo);
}
