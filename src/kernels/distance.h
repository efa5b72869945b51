/*
 * distance.h
 *	  The true distances, bit-identical on every instruction set.
 */
#ifndef BATCHIVF_DISTANCE_H
#define BATCHIVF_DISTANCE_H

#include <stdbool.h>

#define MAX_DIMENSIONS 16000

/* Stored in the index: never renumber. */
typedef enum Metric
{
	METRIC_L2 = 1,
	METRIC_COSINE = 2,
	METRIC_IP = 3,
	METRIC_MAXSIM = 4,
	METRIC_L1 = 5,
	METRIC_HAMMING = 6,
	METRIC_JACCARD = 7
} Metric;

#define LAST_METRIC METRIC_JACCARD

static inline bool
metric_is_of_bits(Metric metric)
{
	return metric == METRIC_HAMMING || metric == METRIC_JACCARD;
}

/* Is it scored from the vectors themselves, with neither codes nor a matrix product? */
static inline bool
metric_is_direct(Metric metric)
{
	return metric == METRIC_L1 || metric_is_of_bits(metric);
}

/* The metric by which a direct one's lists are made and chosen.  Bits count as 0 and 1. */
static inline Metric
metric_of_lists(Metric metric)
{
	return metric == METRIC_JACCARD ? METRIC_COSINE : metric_is_direct(metric) ? METRIC_L2 : metric;
}

/* From the bits that are set in both and in either.  As in pgvector, two empty sets are 1 apart. */
static inline double
distance_jaccard(double both, double either)
{
	return both == 0 ? 1 : 1 - both / either;
}

/*
 * The operator's value for two vectors of finite elements.  It is finite,
 * except that it is NaN for a zero vector under cosine.  METRIC_MAXSIM counts
 * as METRIC_IP.  Bits are given as 0 and 1.
 */
extern double distance_between(Metric metric, const float *a, const float *b, int dims);

/* ColBERT's MaxSim, negated: the sum of each query vector's least negated product with a row's. */
extern double distance_maxsim(const float *row, int row_count, const float *query, int query_count,
							  int dims);

/* The squared length, without overflow or underflow. */
extern double distance_norm2(const float *a, int dims);

#endif
