/*
 * space.h
 *	  A column type and a metric: how values become floats, and how far apart
 *	  two of them are.
 */
#ifndef BATCHIVF_SPACE_H
#define BATCHIVF_SPACE_H

#include "fmgr.h"
#include "nodes/primnodes.h"
#include "utils/relcache.h"

#include "kernels/distance.h"
#include "types/vectors.h"

typedef struct Space
{
	Metric metric;
	VectorKind kind;
	Oid type;		  /* the column's base type */
	Oid distance_op;  /* type against type */
	FmgrInfo *native; /* how to call pgvector's function; NULL for real[] and bit */
	int dims;		  /* the length that the column declares, where that is known; or 0 */
} Space;

static inline bool
vector_is_zero(const float *values, int dims)
{
	for (int i = 0; i < dims; i++)
		if (values[i] != 0)
			return false;
	return true;
}

/* Can a column of this base type be searched, and as what? */
extern bool space_kind_of_type(Oid type, VectorKind *kind);

/*
 * The planner sees only operators that have one type on both sides: those that
 * mix types are rewritten when expressions are simplified.
 *
 * These allocate in the current memory context.
 */
extern Space *space_for_index(Relation index);
extern Space *space_for_type(Oid type, Metric metric); /* an error if there is none */
extern Oid space_operator_of(Oid function); /* the distance that it is behind; or InvalidOid */
extern Space *space_for_operator(Oid opno); /* NULL if it is no distance of ours */

/* The same for an expression; NULL too if its operands are declared too long to search. */
extern Space *space_for_distance(const OpExpr *distance);

/* Which of an index's columns, from 0, is the vector: the last before INCLUDE. */
extern int space_column(Relation index);

/* Has the column an operator class with a distance, and not the one for keys? */
extern bool space_names_metric(Relation index, int column);

/* The length that a column's type and its modifier declare, or 0. */
extern int space_declared_dims(Oid type, int32 typmod);

/*
 * Read a non-NULL column value, or raise an error that says what is wrong with
 * it.  The result may point into the datum or into a copy, made in the current
 * memory context.
 */
extern void space_read_row(const Space *space, Datum value, Vectors *out);

/* The same, but bits are left packed.  Such a row is only for space_distance and the exact scan. */
extern void space_read_packed(const Space *space, Datum value, Vectors *out);

/* As space_read_row, for an operator's right side, of the given type, rounded as the operator
 * rounds it. */
extern void space_read_query(const Space *space, Datum value, Oid type, Vectors *out);

/* False for NULL, and for a zero vector under cosine. */
extern bool space_has_distance(const Space *space, const Vectors *value);

/* Can two values that each have a distance still be NaN apart, as when pgvector's sums overflow? */
static inline bool
space_pair_may_be_nan(const Space *space)
{
	return space->metric != METRIC_L2 && space->metric != METRIC_L1 &&
		   (space->kind == KIND_VECTOR || space->kind == KIND_VECTOR_ARRAY);
}

/*
 * Bit for bit what the operator returns.  The lengths must match.  Allocates
 * nothing.  pgvector sums in single precision, so on its types extreme elements
 * can give infinity or NaN.
 */
extern double space_distance(const Space *space, const Vectors *row, const Vectors *query);

extern const char *metric_name(Metric metric);
extern Metric metric_from_name(const char *name); /* any letter case; an error if unknown */
extern Metric metric_from_operator_name(const char *name); /* 0 for none */

#endif
