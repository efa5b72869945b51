/*
 * pgvector.c
 *	  Recognises pgvector's types, builds their values and calls their distances.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/transam.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/array.h"
#include "utils/float.h"
#include "utils/syscache.h"

#include "kernels/convert.h"
#include "types/pgvector.h"
#include "types/symbol.h"

StaticAssertDecl(offsetof(PgVector, elements) == 8, "pgvector's elements follow 8 bytes");

typedef struct Native
{
	FmgrInfo function;
} Native;

/* The arguments of the call in progress.  pgvector's distances call nothing that could reenter. */
static PgVector left;
static PgVector right;

/* Names can be imitated, but only a superuser can make a type whose input function is in C. */
bool
pgvector_kind(Oid type, VectorKind *kind)
{
	HeapTuple tuple;
	Oid input;

	if (type < FirstNormalObjectId)
		return false;
	tuple = SearchSysCache1(TYPEOID, ObjectIdGetDatum(type));
	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for type %u", type);
	input = ((Form_pg_type) GETSTRUCT(tuple))->typinput;
	ReleaseSysCache(tuple);

	*kind = KIND_VECTOR;
	if (function_has_symbol(input, "vector_in"))
		return true;
	*kind = KIND_HALFVEC;
	return function_has_symbol(input, "halfvec_in");
}

static void
fill(PgVector *vector, VectorKind kind, const float *values, int dims)
{
	vector->dims = (int16) dims;
	vector->unused = 0;
	if (kind == KIND_HALFVEC)
	{
		SET_VARSIZE(vector, PGVECTOR_SIZE(dims, sizeof(uint16)));
		convert_float_to_half(values, vector->elements.halves, dims);
	}
	else
	{
		SET_VARSIZE(vector, PGVECTOR_SIZE(dims, sizeof(float)));
		memcpy(vector->elements.floats, values, dims * sizeof(float));
	}
}

Datum
pgvector_make_array(Oid vector_type, const Vectors *value)
{
	ArrayBuildState *array = initArrayResult(vector_type, CurrentMemoryContext, true);

	for (int i = 0; i < value->count; i++)
	{
		fill(&left, KIND_VECTOR, value->values + (Size) i * value->dims, value->dims);
		accumArrayResult(array, PointerGetDatum(&left), false, vector_type, CurrentMemoryContext);
	}
	return makeArrayResult(array, CurrentMemoryContext);
}

Native *
pgvector_prepare(Oid function)
{
	Native *native = palloc(sizeof(Native));

	fmgr_info(function, &native->function);
	return native;
}

static double
call(Native *native)
{
	return DatumGetFloat8(
		FunctionCall2(&native->function, PointerGetDatum(&left), PointerGetDatum(&right)));
}

static double
maxsim(Native *native, const Vectors *row, const Vectors *query)
{
	int dims = row->dims;
	double sum = 0;

	for (int q = 0; q < query->count; q++)
	{
		double least = get_float8_nan(); /* sorts above everything, as in min() */

		fill(&right, KIND_VECTOR, query->values + (Size) q * dims, dims);
		for (int r = 0; r < row->count; r++)
		{
			CHECK_FOR_INTERRUPTS();
			fill(&left, KIND_VECTOR, row->values + (Size) r * dims, dims);
			least = float8_min(least, call(native));
		}
		sum += least;
	}
	return sum;
}

double
pgvector_distance(const Space *space, const Vectors *row, const Vectors *query)
{
	if (space->metric == METRIC_MAXSIM)
		return maxsim(space->native, row, query);

	fill(&left, space->kind, row->values, row->dims);
	fill(&right, space->kind, query->values, query->dims);
	return call(space->native);
}
