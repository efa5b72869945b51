/*
 * int16_vector.h
 *	  Vectors in 16-bit integers, whose products are exact.
 */
#ifndef BATCHIVF_INT16_VECTOR_H
#define BATCHIVF_INT16_VECTOR_H

#include <math.h>

#include "kernels/kernels.h"

/* A point's length in integer steps; the product of two such fits in 32 bits. */
#define INT16_VECTOR_LENGTH 32000

/* A transformed vector, rounded: its element i is about elements[i] * unit. */
typedef struct Int16Vector
{
	int16 *elements; /* int16_vector_bytes long */
	float unit;
	float square; /* its squared length */
} Int16Vector;

static inline Size
int16_vector_bytes(int dims)
{
	return TYPEALIGN(2, dims) * sizeof(int16);
}

static inline Int16Vector
int16_vector_from(const float *vector, int dims, int16 *elements)
{
	Int16Vector point = {.elements = elements, .square = kernels()->dot_sum(vector, vector, dims)};

	elements[(dims - 1) | 1] = 0;
	point.unit = point.square > 1e-30f ? sqrtf(point.square) / INT16_VECTOR_LENGTH : 0;
	kernels()->round_to_int16(vector, point.unit > 0 ? 1 / point.unit : 0, dims, elements);
	return point;
}

#endif
