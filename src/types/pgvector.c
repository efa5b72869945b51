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

#include "kernels/kernels.h"
#include "types/pgvector.h"
#include "types/symbol.h"

StaticAssertDecl(offsetof(PgVector, elements) == 8, "pgvector's elements follow 8 bytes");

/* The arguments of the call in progress.  pgvector's distances call nothing that could reenter. */
static PgVector left;
static PgVector right;

/* A type is known by its C input function, which unlike a name only a superuser can imitate. */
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
	Assert(dims <= MAX_DIMENSIONS);
	vector->dims = (int16) dims;
	vector->unused = 0;
	if (kind == KIND_HALFVEC)
	{
		SET_VARSIZE(vector, PGVECTOR_SIZE(dims, sizeof(uint16)));
		float_to_half(values, vector->elements.halves, dims);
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

static double
call(FmgrInfo *function)
{
	return DatumGetFloat8(FunctionCall2(function, PointerGetDatum(&left), PointerGetDatum(&right)));
}

static double
maxsim(FmgrInfo *function, const Vectors *row, const Vectors *query)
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
			least = float8_min(least, call(function));
		}
		sum += least;
	}
	return sum;
}

double
pgvector_distance(FmgrInfo *function, VectorKind kind, const Vectors *row, const Vectors *query)
{
	if (kind == KIND_VECTOR_ARRAY)
		return maxsim(function, row, query);

	fill(&left, kind, row->values, row->dims);
	fill(&right, kind, query->values, query->dims);
	return call(function);
}
