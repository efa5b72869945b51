/*
 * pretransform.h
 *	  The transform applied before any quantizer: rows are centred on their mean
 *	  and scaled to a length of about 1; under cosine, normalised first.
 *
 * Estimates are then accurate wherever the data lies, and cosine is L2.  A direct
 * metric is transformed as its metric_of_lists, and its distances are mapped to
 * about what those would be.
 */
#ifndef BATCHIVF_PRETRANSFORM_H
#define BATCHIVF_PRETRANSFORM_H

#include <math.h>

#include "kernels/distance.h"

typedef struct PreTransform
{
	Metric metric;
	int dims;
	float scale;
	float *center;
	float l1_ratio; /* under L1: the typical square of L2 over L1, between neighbours */
} PreTransform;

/* Turns a query's true distances into keys: distances after the transform, as scores are. */
typedef struct KeyMap
{
	bool square;
	bool jaccard; /* first made the cosine distance that it is between sets of one size */
	double shift;
	double factor;
} KeyMap;

/* A greater distance never has a lower key. */
static inline double
key_of(const KeyMap *map, double distance)
{
	if (map->jaccard && distance > 0 && distance < 1)
		distance /= 2 - distance;
	return (map->square ? distance * fabs(distance) : distance + map->shift) * map->factor;
}

/* Are scores negated inner products, and not squared L2 distances? */
static inline bool
pretransform_is_ip(const PreTransform *transform)
{
	return transform->metric == METRIC_IP || transform->metric == METRIC_MAXSIM;
}

extern PreTransform *pretransform_fit(Metric metric, int dims, const float *rows, int count);

/*
 * Transform a vector; a row may be transformed in place.  These return false for one so
 * far out that it had to be clamped, so that estimates say nothing about it.
 */
extern bool pretransform_row(const PreTransform *transform, const float *row, float *out);
extern bool pretransform_query(const PreTransform *transform, const float *query, float *out,
							   KeyMap *map);

/* Scale a vector to length 1, unless it is zero, and return the length it had. */
extern double normalize_vector(const float *vector, int dims, float *out);

#endif
