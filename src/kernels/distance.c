/*
 * distance.c
 *	  The true distances.
 *
 * Sums are taken in single precision, and again in double precision in the
 * rare case that they overflow or lose digits to underflow.
 */
#include "kernels/distance.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "kernels/kernels.h"

static bool
sum_is_sound(float sum)
{
	return fabsf(sum) >= 1e-25f && fabsf(sum) <= FLT_MAX;
}

static double
wide_dot(const float *a, const float *b, int dims)
{
	double sum = 0;

	for (int i = 0; i < dims; i++)
		sum += (double) a[i] * b[i];
	return sum;
}

static double
dot(const float *a, const float *b, int dims)
{
	float sum = kernels()->dot_sum(a, b, dims);

	return sum_is_sound(sum) ? sum : wide_dot(a, b, dims);
}

static double
l2_distance(const float *a, const float *b, int dims)
{
	float sum = kernels()->l2_sum(a, b, dims);
	double wide = 0;

	if (sum_is_sound(sum))
		return sqrt((double) sum);
	if (memcmp(a, b, sizeof(float) * dims) == 0)
		return 0;
	for (int i = 0; i < dims; i++)
		wide += ((double) a[i] - b[i]) * ((double) a[i] - b[i]);
	return sqrt(wide);
}

static double
cosine_distance(const float *a, const float *b, int dims)
{
	float sums[3];
	double cosine;

	kernels()->cosine_sums(a, b, dims, sums);
	if (sum_is_sound(sums[1]) && sum_is_sound(sums[2]) && isfinite(sums[0]))
		cosine = sums[0] / sqrt((double) sums[1] * sums[2]);
	else
	{
		double lengths = sqrt(wide_dot(a, a, dims) * wide_dot(b, b, dims));

		if (lengths == 0)
			return NAN;
		cosine = wide_dot(a, b, dims) / lengths;
	}
	return 1 - (cosine > 1 ? 1 : cosine < -1 ? -1 : cosine);
}

static double
direct_distance(Metric metric, const float *a, const float *b, int dims)
{
	float sums[3];
	double wide = 0;

	if (metric == METRIC_JACCARD)
	{
		kernels()->cosine_sums(a, b, dims, sums);
		return distance_jaccard(sums[0], sums[1] + sums[2] - sums[0]);
	}
	sums[0] = kernels()->l1_sum(a, b, dims);
	if (isfinite(sums[0]))
		return sums[0];
	for (int i = 0; i < dims; i++)
		wide += fabs((double) a[i] - b[i]);
	return wide;
}

double
distance_between(Metric metric, const float *a, const float *b, int dims)
{
	if (metric == METRIC_L2)
		return l2_distance(a, b, dims);
	if (metric == METRIC_COSINE)
		return cosine_distance(a, b, dims);
	if (metric_is_direct(metric))
		return direct_distance(metric, a, b, dims);
	return 0 - dot(a, b, dims); /* never minus zero */
}

double
distance_maxsim(const float *row, int row_count, const float *query, int query_count, int dims)
{
	double sum = 0;

	for (size_t q = 0; q < (size_t) query_count; q++)
	{
		double best = -INFINITY;

		for (size_t r = 0; r < (size_t) row_count; r++)
		{
			double product = dot(row + r * dims, query + q * dims, dims);

			best = product > best ? product : best;
		}
		sum -= best;
	}
	return sum;
}

double
distance_norm2(const float *a, int dims)
{
	return dot(a, a, dims);
}
