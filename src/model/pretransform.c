/*
 * pretransform.c
 *	  Fitting and applying the pre-transform.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "kernels/kernels.h"
#include "kernels/select.h"
#include "model/pretransform.h"

/* The longest that a transformed vector may be: products of such are still far from overflow. */
#define LONGEST 1e12

/* A row this many times longer than the 90th percentile is left out of the fit. */
#define OUTLIER_RATIO 1000

#define L1_PAIRS 64
#define L1_CANDIDATES 4096

double
normalize_vector(const float *vector, int dims, float *out)
{
	double length = sqrt(distance_norm2(vector, dims));
	double factor = length > 0 ? 1 / length : 0;

	if (factor > 1e-30 && factor < 1e30)
	{
		for (int d = 0; d < dims; d++)
			out[d] = vector[d] * (float) factor;
	}
	else
	{
		for (int d = 0; d < dims; d++)
			out[d] = (float) (vector[d] * factor);
	}
	return length;
}

/* The median of the ratio, between each of a few rows and its nearest other among some more. */
static float
fit_l1_ratio(const float *rows, int count, int dims)
{
	float ratios[L1_PAIRS];
	int pairs = 0;

	for (Size i = 0; i < (Size) Min(count, L1_PAIRS); i++)
	{
		double nearest = INFINITY;

		CHECK_FOR_INTERRUPTS();
		for (Size j = 0; j < (Size) Min(count, L1_CANDIDATES); j++)
		{
			const float *other = rows + j * dims;
			double l1 = distance_between(METRIC_L1, rows + i * dims, other, dims);

			if (l1 == 0 || l1 >= nearest)
				continue;
			nearest = l1;
			ratios[pairs] =
				(float) pow(distance_between(METRIC_L2, rows + i * dims, other, dims) / l1, 2);
		}
		pairs += nearest < INFINITY;
	}
	return pairs > 0 ? select_nth(ratios, pairs, (pairs + 1) / 2) : 1;
}

PreTransform *
pretransform_fit(Metric metric, int dims, const float *rows, int count)
{
	PreTransform *transform = palloc(sizeof(PreTransform));
	float *lengths = palloc(count * sizeof(float));
	double *sums = palloc0(dims * sizeof(double));
	float *unit = palloc(dims * sizeof(float));
	double spread = 0;
	int used = 0;
	float longest;

	*transform =
		(PreTransform){.metric = metric, .dims = dims, .center = palloc(dims * sizeof(float))};
	if (metric == METRIC_L1)
		transform->l1_ratio = fit_l1_ratio(rows, count, dims);
	metric = metric_of_lists(metric);
	for (Size i = 0; i < (Size) count; i++)
		lengths[i] =
			metric == METRIC_COSINE ? 1 : (float) sqrt(distance_norm2(rows + i * dims, dims));
	longest = select_nth(lengths, count, count - count / 10) * OUTLIER_RATIO;

	/* The first pass finds the centre, and the second the spread around it. */
	for (int pass = 0; pass < 2; pass++)
	{
		for (Size i = 0; i < (Size) count; i++)
		{
			const float *row = rows + i * dims;

			CHECK_FOR_INTERRUPTS();
			if (lengths[i] > longest && longest > 0)
				continue;
			if (metric == METRIC_COSINE)
			{
				normalize_vector(row, dims, unit);
				row = unit;
			}
			if (pass == 1)
			{
				spread += pow(distance_between(METRIC_L2, row, transform->center, dims), 2);
				continue;
			}
			for (int d = 0; d < dims; d++)
				sums[d] += row[d];
			used++;
		}
		for (int d = 0; d < dims; d++)
			transform->center[d] = (float) (sums[d] / used);
	}
	transform->scale = spread > 0 ? (float) fmax(1e-36, fmin(1e36, sqrt(used / spread))) : 1;
	pfree(lengths);
	pfree(sums);
	pfree(unit);
	return transform;
}

bool
pretransform_row(const PreTransform *transform, const float *row, float *out)
{
	int dims = transform->dims;

	if (metric_of_lists(transform->metric) == METRIC_COSINE)
	{
		normalize_vector(row, dims, out);
		row = out;
	}
	if (kernels()->shift_and_scale(row, transform->center, transform->scale, dims, out) <=
		LONGEST * LONGEST)
		return true;
	for (int d = 0; d < dims; d++)
		out[d] = (float) fmax(-LONGEST, fmin(LONGEST, out[d]));
	return false;
}

/* Under inner product a query is only normalised: that, and centring the rows, keep the order. */
bool
pretransform_query(const PreTransform *transform, const float *query, float *out, KeyMap *map)
{
	double scale = transform->scale;

	if (pretransform_is_ip(transform))
	{
		double length = normalize_vector(query, transform->dims, out);

		*map = (KeyMap){.shift =
							-distance_between(METRIC_IP, query, transform->center, transform->dims),
						.factor = length > 0 ? scale / length : 1};
		return length > 0;
	}
	if (transform->metric == METRIC_L2)
		*map = (KeyMap){.square = true, .factor = scale * scale};
	else if (transform->metric == METRIC_L1)
		*map = (KeyMap){.square = true, .factor = scale * scale * transform->l1_ratio};
	else if (transform->metric == METRIC_HAMMING)
		*map = (KeyMap){.factor = scale * scale};
	else
		*map =
			(KeyMap){.jaccard = transform->metric == METRIC_JACCARD, .factor = 2 * scale * scale};
	return pretransform_row(transform, query, out);
}
