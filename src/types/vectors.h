/*
 * vectors.h
 *	  A value as floats, and what can be wrong with one.  Knows nothing of the
 *	  server.
 */
#ifndef BATCHIVF_VECTORS_H
#define BATCHIVF_VECTORS_H

#include <stdint.h>

/* One value: a vector, or several under maxsim.  count is 0 for NULL.  Bits are 0 and 1. */
typedef struct Vectors
{
	const float *values; /* count * dims finite elements */
	int dims;
	int count;
	const uint8_t
		*bits; /* in place of the values, where a function says that it leaves bits packed */
} Vectors;

typedef enum VectorKind
{
	KIND_REAL_ARRAY,
	KIND_VECTOR,
	KIND_HALFVEC,
	KIND_VECTOR_ARRAY,
	KIND_BIT
} VectorKind;

/* The parsers return these, and values.c turns them into errors. */
typedef enum Fault
{
	FAULT_NONE,
	FAULT_SYNTAX,
	FAULT_EMPTY,
	FAULT_TOO_LONG,
	FAULT_RAGGED,
	FAULT_NULL,
	FAULT_NAN,
	FAULT_INFINITY,
	FAULT_REAL_RANGE,
	FAULT_HALF_RANGE
} Fault;

#endif
