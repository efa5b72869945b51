/*
 * axes.c
 *	  Orthonormal axes: principal ones by subspace iteration, and random ones.
 *
 * Only the space that the first few axes span matters, so two passes over the rows are enough, and
 * no covariance matrix is held.
 */
#include "postgres.h"

#include <math.h>

#include "common/hashfn.h"

#include "kernels/kernels.h"
#include "model/pretransform.h"
#include "model/products.h"
#include "model/reduction.h"

#define PASSES 2
#define TILE_ROWS 256

/* Axes are taken off later vectors this many at a time. */
#define AXES_AT_ONCE 16

/* Less than this share of a vector is only rounding. */
#define LEAST_LEFT 1e-5

static void
fill_at_random(float *vector, int dims, uint32 seed)
{
	for (int d = 0; d < dims; d++)
		vector[d] = (float) (int32) murmurhash32(murmurhash32(seed) + d) / 0x1p31f;
}

/* Take from each vector its parts along some orthonormal axes. */
static void
take_off(float *vectors, int count, const float *axes, int axis_count, int dims, float *weights)
{
	if (axis_count == 0)
		return;
	products_of(vectors, count, axes, axis_count, dims, -1, weights);
	add_combinations_of(weights, count, axes, axis_count, dims, vectors);
}

/* Gram-Schmidt, with each step taken twice.  A vector that depends on earlier ones is replaced. */
static void
make_orthonormal(float *axes, int count, int dims)
{
	float *weights = palloc(sizeof(float) * AXES_AT_ONCE * count);

	for (int first = 0; first < count; first += AXES_AT_ONCE)
	{
		int part = Min(AXES_AT_ONCE, count - first);
		float *block = axes + (Size) first * dims;

		for (int i = 0; i < part; i++)
			normalize_vector(block + (Size) i * dims, dims, block + (Size) i * dims);
		for (int twice = 0; twice < 2; twice++)
		{
			take_off(block, part, axes, first, dims, weights);
			for (int i = 0; i < part; i++)
			{
				float *axis = block + (Size) i * dims;

				take_off(axis, 1, block, i, dims, weights);
				for (uint32 tries = 1; normalize_vector(axis, dims, axis) < LEAST_LEFT; tries++)
				{
					fill_at_random(axis, dims, tries * count + first + i);
					take_off(axis, 1, axes, first + i, dims, weights);
				}
			}
		}
	}
	pfree(weights);
}

float *
axes_random(int dims)
{
	float *axes = palloc(sizeof(float) * dims * dims);

	for (int i = 0; i < dims; i++)
		fill_at_random(axes + (Size) i * dims, dims, i);
	make_orthonormal(axes, dims, dims);
	return axes;
}

/*
 * Multiply the axes by the covariance of the rows' directions, so that no outlier decides.
 * Returns the share of those that the axes held.
 */
static double
multiply(const float *axes, int wanted, const float *rows, int count, int dims, float *out)
{
	float *weights = palloc(sizeof(float) * (wanted + 1) * TILE_ROWS);
	float *factors = weights + (Size) wanted * TILE_ROWS;
	double held = 0;

	memset(out, 0, sizeof(float) * wanted * dims);
	for (int first = 0; first < count; first += TILE_ROWS)
	{
		int part = Min(TILE_ROWS, count - first);
		const float *tile = rows + (Size) first * dims;

		for (Size i = 0; i < (Size) part; i++)
			factors[i] =
				1 / fmaxf(kernels()->dot_sum(tile + i * dims, tile + i * dims, dims), 1e-6f);
		products_of(axes, wanted, tile, part, dims, 1, weights);
		for (float *row = weights; row < weights + (Size) wanted * part; row += part)
		{
			for (int i = 0; i < part; i++)
			{
				held += row[i] * row[i] * factors[i];
				row[i] *= factors[i];
			}
		}
		add_combinations_of(weights, wanted, tile, part, dims, out);
	}
	pfree(weights);
	return held / count;
}

/* Some of the rows are the first guess. */
float *
axes_principal(const float *rows, int count, int dims, int wanted, double least_share)
{
	Size bytes = sizeof(float) * wanted * dims;
	float *axes = memcpy(palloc(bytes), rows + (Size) (count - wanted) * dims, bytes);
	float *next = palloc(bytes);
	double share = 0;

	for (int pass = 0; pass < PASSES; pass++)
	{
		float *last = axes;

		make_orthonormal(axes, wanted, dims);
		share = multiply(axes, wanted, rows, count - wanted, dims, next);
		axes = next;
		next = last;
	}
	pfree(next);
	if (share < least_share)
	{
		pfree(axes);
		return NULL;
	}
	make_orthonormal(axes, wanted, dims);
	return axes;
}
