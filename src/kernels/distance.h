/*
 * distance.h
 *	  The true distances, bit-identical on every instruction set.
 */
#ifndef BATCHIVF_DISTANCE_H
#define BATCHIVF_DISTANCE_H

#define MAX_DIMENSIONS 16000

/* Stored in the index: never renumber. */
typedef enum Metric
{
	METRIC_L2 = 1,
	METRIC_COSINE = 2,
	METRIC_IP = 3,
	METRIC_MAXSIM = 4
} Metric;

/*
 * The operator's value for two vectors of finite elements.  It is finite,
 * except that it is NaN for a zero vector under cosine.  METRIC_MAXSIM counts
 * as METRIC_IP.
 */
extern double distance_between(Metric metric, const float *a, const float *b, int dims);

/* ColBERT's MaxSim, negated: the sum of each query vector's least negated product with a row's. */
extern double distance_maxsim(const float *row, int row_count, const float *query, int query_count,
							  int dims);

/* The squared length, without overflow or underflow. */
extern double distance_norm2(const float *a, int dims);

#endif
