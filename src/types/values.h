/*
 * values.h
 *	  Reads checked floats out of arrays, .npy files and pgvector's values.
 */
#ifndef BATCHIVF_VALUES_H
#define BATCHIVF_VALUES_H

#include "utils/array.h"

#include "types/faults.h"
#include "types/npy.h"
#include "types/space.h"

typedef enum ElementType
{
	ELEMENT_FLOAT2,
	ELEMENT_FLOAT4,
	ELEMENT_FLOAT8,
	ELEMENT_UINT1,
	ELEMENT_INT1,
	ELEMENT_INT2,
	ELEMENT_INT4,
	ELEMENT_INT8,
	ELEMENT_NUMERIC,
	ELEMENT_VECTOR,
	ELEMENT_HALFVEC
} ElementType;

/*
 * A cursor over a rectangle of elements, in row-major order.  An element is a
 * number, or one of pgvector's vectors.
 */
typedef struct Grid
{
	ElementType type;
	int axes; /* 0 for a lone vector or halfvec */
	const int *shape;
	const char *data;	  /* the next element that is not NULL */
	const bits8 *present; /* a bit for each element; NULL if none is NULL */
	Size position;		  /* of the next element */
} Grid;

/* False if the type is no array of numbers or vectors, nor a vector. */
extern bool grid_open(Grid *grid, Datum value, Oid type);
extern void grid_open_booleans(Grid *grid, Datum value);
extern void grid_open_npy(Grid *grid, const NpyArray *npy);

/* How many levels of lists its text would have: 1 for a vector. */
extern int grid_depth(const Grid *grid);

/*
 * Read the next value, which spans the grid's axes from "axis" on.  With a
 * query_index above 0, errors name it, and a value that is all NULL is allowed.
 */
extern void grid_read(Grid *grid, int axis, int query_index, Vectors *out);

/* Round a query as the space's operator does. */
extern void values_round(const Space *space, int query_index, Vectors *query);

/* A real[] of the same shape as an array of any number type. */
extern ArrayType *values_real_array(Datum value, Oid type);

#endif
