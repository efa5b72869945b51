/*
 * values.c
 *	  Turns datums into floats, and raises the errors for invalid ones.
 */
#include "postgres.h"

#include <math.h>

#include "access/tupmacs.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "kernels/kernels.h"
#include "types/bit_values.h"
#include "types/pgvector.h"
#include "types/text.h"
#include "types/values.h"

static const int element_widths[] = {
	[ELEMENT_FLOAT2] = 2, [ELEMENT_FLOAT4] = 4, [ELEMENT_FLOAT8] = 8, [ELEMENT_UINT1] = 1,
	[ELEMENT_INT1] = 1,	  [ELEMENT_INT2] = 2,	[ELEMENT_INT4] = 4,	  [ELEMENT_INT8] = 8,
};

static bool
find_element_type(Oid type, ElementType *out)
{
	static const struct
	{
		Oid oid;
		ElementType type;
	} numbers[] = {
		{FLOAT4OID, ELEMENT_FLOAT4}, {FLOAT8OID, ELEMENT_FLOAT8}, {INT2OID, ELEMENT_INT2},
		{INT4OID, ELEMENT_INT4},	 {INT8OID, ELEMENT_INT8},	  {NUMERICOID, ELEMENT_NUMERIC},
	};
	VectorKind kind;

	for (size_t i = 0; i < lengthof(numbers); i++)
	{
		*out = numbers[i].type;
		if (type == numbers[i].oid)
			return true;
	}
	if (!pgvector_kind(type, &kind))
		return false;
	*out = kind == KIND_VECTOR ? ELEMENT_VECTOR : ELEMENT_HALFVEC;
	return true;
}

static bool
holds_vectors(const Grid *grid)
{
	return grid->type == ELEMENT_VECTOR || grid->type == ELEMENT_HALFVEC;
}

static void
open_array(Grid *grid, Datum value, ElementType type)
{
	static const int no_elements = 0;
	ArrayType *array = DatumGetArrayTypeP(value);

	*grid = (Grid){
		.type = type,
		.axes = Max(ARR_NDIM(array), 1),
		.shape = ARR_NDIM(array) > 0 ? ARR_DIMS(array) : &no_elements,
		.data = ARR_DATA_PTR(array),
		.present = ARR_NULLBITMAP(array),
	};
}

static void
open_vector(Grid *grid, Datum value, ElementType type)
{
	*grid = (Grid){.type = type, .data = (const char *) PG_DETOAST_DATUM(value)};
}

bool
grid_open(Grid *grid, Datum value, Oid type)
{
	Oid element = get_base_element_type(type);

	if (!find_element_type(getBaseType(OidIsValid(element) ? element : type), &grid->type))
		return false;
	if (OidIsValid(element))
		open_array(grid, value, grid->type);
	else if (holds_vectors(grid))
		open_vector(grid, value, grid->type);
	else
		return false;
	return true;
}

void
grid_open_booleans(Grid *grid, Datum value)
{
	open_array(grid, value, ELEMENT_UINT1);
}

void
grid_open_npy(Grid *grid, const NpyArray *npy)
{
	ElementType type = npy->kind == 'f'	  ? ELEMENT_FLOAT2
					   : npy->kind == 'u' ? ELEMENT_UINT1
										  : ELEMENT_INT1;

	while (element_widths[type] != npy->width)
		type++;
	*grid = (Grid){.type = type, .axes = npy->axes, .shape = npy->shape, .data = npy->data};

	/* NumPy pads its header to align the elements, but other writers may not. */
	if (npy->fortran_order || npy->swapped ||
		(uintptr_t) npy->data % Min(npy->width, sizeof(float)) != 0)
	{
		char *copy = palloc(npy->size);

		npy_copy(npy, copy);
		grid->data = copy;
	}
}

int
grid_depth(const Grid *grid)
{
	return grid->axes + holds_vectors(grid);
}

static float *
allocate_floats(Size count)
{
	return palloc_extended(count * sizeof(float), MCXT_ALLOC_HUGE);
}

/* Elements of 8 bytes may be aligned to only 4, hence the memcpy. */
#define CONVERT(type)                                                                              \
	for (Size i = 0; i < count; i++)                                                               \
	{                                                                                              \
		type element;                                                                              \
                                                                                                   \
		memcpy(&element, data + i * sizeof(type), sizeof(type));                                   \
		out[i] = (float) element;                                                                  \
	}

/* NOLINTBEGIN(bugprone-branch-clone): the branches differ in their type */
static void
convert_fixed_width(ElementType type, const char *data, Size count, float *out)
{
	switch (type)
	{
		case ELEMENT_FLOAT2:
			kernels()->half_to_float((const uint16 *) data, out, count);
			break;
		case ELEMENT_FLOAT8:
			CONVERT(double);
			break;
		case ELEMENT_UINT1:
			CONVERT(uint8);
			break;
		case ELEMENT_INT1:
			CONVERT(int8);
			break;
		case ELEMENT_INT2:
			CONVERT(int16);
			break;
		case ELEMENT_INT4:
			CONVERT(int32);
			break;
		case ELEMENT_INT8:
			CONVERT(int64);
			break;
		default:
			elog(ERROR, "unexpected element type %d", (int) type);
	}
}
/* NOLINTEND(bugprone-branch-clone) */

/* Step over an array's next element of variable length, and return it detoasted. */
static struct varlena *
next_varlena(Grid *grid)
{
	const char *element = grid->data;

	grid->data += INTALIGN(VARSIZE_ANY(element));
	return PG_DETOAST_DATUM(PointerGetDatum(element));
}

/* As the cast to real does, through text, except that what is too small becomes zero. */
static void
convert_numerics(Grid *grid, Size count, int query_index, float *out)
{
	for (Size i = 0; i < count; i++)
	{
		Datum number = PointerGetDatum(next_varlena(grid));
		char *digits = DatumGetCString(DirectFunctionCall1(numeric_out, number));
		const char *end;

		CHECK_FOR_INTERRUPTS();
		out[i] = text_to_float(digits, &end);
		if (isinf(out[i]) && strchr(digits, 'I') == NULL)
			fault_report(FAULT_REAL_RANGE, query_index);
		pfree(digits);
	}
}

/* Say why a value is not finite.  "source" holds the elements from before their conversion. */
static void
report_not_finite(const float *values, ElementType type, const char *source, int query_index)
{
	Size i = 0;
	double original;

	while (isfinite(values[i]))
		i++;
	original = values[i];
	if (type == ELEMENT_FLOAT8)
		memcpy(&original, source + i * sizeof(double), sizeof(double));
	if (isnan(original))
		fault_report(FAULT_NAN, query_index);
	fault_report(isinf(original) ? FAULT_INFINITY : FAULT_REAL_RANGE, query_index);
}

static const float *
read_numbers(Grid *grid, Size count, int query_index)
{
	const char *source = grid->data;
	const float *values = (const float *) source;

	if (grid->type != ELEMENT_FLOAT4)
	{
		float *converted = allocate_floats(count);

		if (grid->type == ELEMENT_NUMERIC)
			convert_numerics(grid, count, query_index, converted);
		else
			convert_fixed_width(grid->type, source, count, converted);
		values = converted;
	}
	if (grid->type != ELEMENT_NUMERIC)
		grid->data += count * element_widths[grid->type];

	if (!kernels()->all_finite(values, count))
		report_not_finite(values, grid->type, source, query_index);
	return values;
}

/* Read out->count of pgvector's vectors.  One alone, if it holds floats, is not copied. */
static void
read_vectors(Grid *grid, int query_index, Vectors *out)
{
	const PgVector *vector = (const PgVector *) next_varlena(grid);
	float *values;

	out->dims = vector->dims;
	out->values = vector->elements.floats;
	if (out->count == 1 && grid->type == ELEMENT_VECTOR)
		return;

	out->values = values = allocate_floats((Size) out->count * out->dims);
	for (int i = 0; i < out->count; i++, values += out->dims)
	{
		if (i > 0)
			vector = (const PgVector *) next_varlena(grid);
		if (vector->dims != out->dims)
			fault_report(FAULT_RAGGED, query_index);
		if (grid->type == ELEMENT_HALFVEC)
			kernels()->half_to_float(vector->elements.halves, values, out->dims);
		else
			memcpy(values, vector->elements.floats, out->dims * sizeof(float));
	}
}

/* Skip the next elements' null bits.  False for a query that is all NULL; other NULLs raise. */
static bool
pass_nulls(Grid *grid, Size count, int query_index)
{
	Size end = grid->position + count;
	Size nulls = 0;

	for (Size i = grid->position; grid->present != NULL && i < end; i++)
		nulls += (grid->present[i / 8] & (1 << (i % 8))) == 0;
	grid->position = end;

	if (nulls > 0 && (nulls < count || query_index == 0))
		fault_report(FAULT_NULL, query_index);
	return nulls == 0;
}

static Size
count_elements(const Grid *grid, int axis)
{
	Size count = 1;

	for (; axis < grid->axes; axis++)
		count *= grid->shape[axis];
	return count;
}

void
grid_read(Grid *grid, int axis, int query_index, Vectors *out)
{
	Size elements = count_elements(grid, axis);

	*out = (Vectors){0};
	if (elements == 0)
		fault_report(FAULT_EMPTY, query_index);
	if (!pass_nulls(grid, elements, query_index))
		return;

	if (holds_vectors(grid))
	{
		out->count = (int) elements;
		read_vectors(grid, query_index, out);
		return;
	}
	out->dims = grid->shape[grid->axes - 1];
	if (out->dims > MAX_DIMENSIONS)
		fault_report(FAULT_TOO_LONG, query_index);
	out->count = (int) (elements / out->dims);
	out->values = read_numbers(grid, elements, query_index);
}

void
values_round(const Space *space, int query_index, Vectors *query)
{
	uint16 halves[MAX_DIMENSIONS];
	float *rounded;

	if (space->kind != KIND_HALFVEC || query->count == 0)
		return;
	rounded = allocate_floats(query->dims);
	float_to_half(query->values, halves, query->dims);
	kernels()->half_to_float(halves, rounded, query->dims);
	if (!kernels()->all_finite(rounded, query->dims))
		fault_report(FAULT_HALF_RANGE, query_index);
	query->values = rounded;
}

static void
read_whole(const Space *space, Grid *grid, Vectors *out)
{
	bool multivector = space->metric == METRIC_MAXSIM;

	if (grid_depth(grid) > 1 + multivector)
		ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION),
				multivector ? errmsg("multivector must be a 2-D array, not %d-D", grid_depth(grid))
							: errmsg("vector must be a 1-D array, not %d-D", grid_depth(grid)));
	grid_read(grid, 0, 0, out);
}

void
space_read_packed(const Space *space, Datum value, Vectors *out)
{
	Grid grid;

	if (space->kind == KIND_BIT)
	{
		bit_values_read(value, 0, out);
		return;
	}
	if (space->kind == KIND_REAL_ARRAY)
		open_array(&grid, value, ELEMENT_FLOAT4);
	else if (space->kind == KIND_VECTOR_ARRAY)
		open_array(&grid, value, ELEMENT_VECTOR);
	else
		open_vector(&grid, value, space->kind == KIND_VECTOR ? ELEMENT_VECTOR : ELEMENT_HALFVEC);
	read_whole(space, &grid, out);
}

void
space_read_row(const Space *space, Datum value, Vectors *out)
{
	space_read_packed(space, value, out);
	if (out->bits != NULL)
		bit_values_unpack(out);
}

void
space_read_query(const Space *space, Datum value, Oid type, Vectors *out)
{
	Grid grid;

	if (type == space->type)
	{
		space_read_row(space, value, out);
		return;
	}
	if (!grid_open(&grid, value, type))
		ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
				errmsg("a vector cannot be of type %s", format_type_be(type)));
	read_whole(space, &grid, out);
	values_round(space, 0, out);
}

ArrayType *
values_real_array(Datum value, Oid type)
{
	Grid grid;
	Size count;
	Size overhead;
	ArrayType *array;

	if (!grid_open(&grid, value, type) || holds_vectors(&grid))
		ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
				errmsg("type %s is not an array of numbers", format_type_be(type)));
	count = count_elements(&grid, 0);
	if (count == 0)
		return construct_empty_array(FLOAT4OID);
	pass_nulls(&grid, count, 0);

	overhead = ARR_OVERHEAD_NONULLS(grid.axes);
	array = palloc0(overhead + count * sizeof(float));
	SET_VARSIZE(array, overhead + count * sizeof(float));
	array->ndim = grid.axes;
	array->elemtype = FLOAT4OID;
	for (int i = 0; i < grid.axes; i++)
	{
		ARR_DIMS(array)[i] = grid.shape[i];
		ARR_LBOUND(array)[i] = 1;
	}
	memcpy(ARR_DATA_PTR(array), read_numbers(&grid, count, 0), count * sizeof(float));
	return array;
}
