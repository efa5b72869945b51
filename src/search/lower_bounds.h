/*
 * lower_bounds.h
 *	  Lower bounds on the distances between many queries and many rows, from
 *	  one matrix product, so that few true distances need be computed.  Under a
 *	  direct metric they come from its own kernel, and are all but exact.
 *
 * A bound is on a plain key: the distance, or its square under L2.
 */
#ifndef BATCHIVF_LOWER_BOUNDS_H
#define BATCHIVF_LOWER_BOUNDS_H

#include <float.h>

#include "kernels/bits.h"
#include "model/pretransform.h"
#include "types/space.h"

typedef struct LowerBounds LowerBounds;

static inline KeyMap
plain_keys(Metric metric)
{
	return (KeyMap){.square = metric == METRIC_L2, .factor = 1};
}

/* Floats that are sure to be no less, and no more, than a key. */
static inline float
float_above(double key)
{
	double above = key + fabs(key) * FLT_EPSILON + FLT_MIN;

	return key < -FLT_MAX ? -FLT_MAX : above <= FLT_MAX ? (float) above : INFINITY;
}

static inline float
float_below(double key)
{
	return -float_above(-key);
}

/* A tile of fewer rows than this (a judgement) is not worth ruling out as a whole. */
#define FEWEST_PRUNED_ROWS 16

/* How many row vectors to give at a time. */
extern int lower_bounds_tile_rows(int dims);

/* The vectors must outlive it. */
extern LowerBounds *lower_bounds_create(Metric metric, int dims, const float *const *queries,
										int count);

/*
 * Call "visit" for each of the chosen queries, in order, with a bound for each
 * row.  Members ascend; with NULL, the first member_count are chosen.  If "limit"
 * is given, a query may be skipped when no row's key can be at or below what that
 * returns for it.  Returns how many queries were visited.  A row takes scanned_bytes.
 */
typedef void (*BoundsVisitor)(void *arg, int query, const float *bounds);
typedef float (*KeyLimit)(void *arg, int query);
extern int lower_bounds_compute(LowerBounds *lower, const void *rows, int row_count,
								const int32 *members, int member_count, KeyLimit limit,
								BoundsVisitor visit, void *arg);

/* For a visitor: the true distance from its query, "value", to "count" of the rows from "at" on. */
extern double lower_bounds_distance(const LowerBounds *lower, const Space *space, int at, int count,
									int query, const Vectors *value);

#endif
