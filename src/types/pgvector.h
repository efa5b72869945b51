/*
 * pgvector.h
 *	  pgvector's types, known without its headers or its library.
 */
#ifndef BATCHIVF_PGVECTOR_H
#define BATCHIVF_PGVECTOR_H

#include "fmgr.h"

#include "kernels/distance.h"
#include "types/vectors.h"

/* Both vector and halfvec, as pgvector stores them.  It admits only finite elements. */
typedef struct PgVector
{
	int32 header;
	int16 dims;
	int16 unused;
	union
	{
		float floats[MAX_DIMENSIONS];
		uint16 halves[MAX_DIMENSIONS];
	} elements; /* only "dims" of them are there */
} PgVector;

#define PGVECTOR_SIZE(dims, width) (offsetof(PgVector, elements) + (Size) (dims) * (width))

/* Is this base type pgvector's vector or halfvec, and which? */
extern bool pgvector_kind(Oid type, VectorKind *kind);

/* A vector[] of the given values. */
extern Datum pgvector_make_array(Oid vector_type, const Vectors *value);

/* Call one of pgvector's distance functions.  For vector[] it is that of <#>, and gives maxsim. */
extern double pgvector_distance(FmgrInfo *function, VectorKind kind, const Vectors *row,
								const Vectors *query);

#endif
