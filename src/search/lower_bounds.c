/*
 * lower_bounds.c
 *	  Lower bounds on distances, from OpenBLAS.
 *
 * Each bound is the computed value less the worst error that any order of
 * summation can make, in the product and in the true distance together.  L2
 * is taken around the queries' mean, so that data far from the origin keeps
 * its digits.
 */
#include "postgres.h"

#include "kernels/kernels.h"
#include "model/alloc.h"
#include "model/products.h"
#include "search/lower_bounds.h"

#define TILE_FLOATS (512 * 1024)
#define TILE_QUERIES 512

/* With fewer queries than this (a judgement), a product costs more than their true distances. */
#define FEWEST_QUERIES 4

/* Squared lengths outside this range may overflow or underflow in a product. */
#define SMALLEST_SQUARE 1e-30f
#define LARGEST_SQUARE 1e30f

/* Vectors ready for the product; a size is a squared length, or a length for inner products. */
typedef struct Side
{
	float *vectors;
	float *sizes;
	Scratch room;
} Side;

struct LowerBounds
{
	MemoryContext context;
	Metric metric;
	int dims;
	float error;
	const float *const *given;
	int count;
	float *center; /* NULL until the queries are prepared */
	Side queries;
	Side rows;
	Scratch gathered;
	Scratch products;
};

int
lower_bounds_tile_rows(int dims)
{
	return Min(512, TILE_FLOATS / dims);
}

LowerBounds *
lower_bounds_create(Metric metric, int dims, const float *const *queries, int count)
{
	LowerBounds *lower = palloc(sizeof(LowerBounds));

	*lower = (LowerBounds){.context = CurrentMemoryContext,
						   .metric = metric,
						   .dims = dims,
						   .error = (float) (dims + 16) * 2 * FLT_EPSILON,
						   .given = queries,
						   .count = count};
	return lower;
}

static void
reserve(const LowerBounds *lower, Side *side, Size count)
{
	side->vectors =
		scratch_reserve(&side->room, lower->context, sizeof(float) * count * (lower->dims + 1));
	side->sizes = side->vectors + count * lower->dims;
}

/* A vector that is too long gets an infinite size, which makes its bounds minus infinity. */
static void
prepare_vector(const LowerBounds *lower, const float *vector, Side *side, int at)
{
	float *out = side->vectors + (Size) at * lower->dims;
	float square;

	if (lower->metric == METRIC_COSINE)
	{
		double length = normalize_vector(vector, lower->dims, out);

		/* pgvector's cosine is not the angle's where its sums overflow or underflow. */
		square = (float) Min(length * length, FLT_MAX);
		side->sizes[at] = square >= SMALLEST_SQUARE && square <= LARGEST_SQUARE ? 1 : INFINITY;
		return;
	}
	square = kernels()->shift_and_scale(vector, lower->center, 1, lower->dims, out);
	if (square > LARGEST_SQUARE)
	{
		memset(out, 0, sizeof(float) * lower->dims);
		square = INFINITY;
	}
	side->sizes[at] = lower->metric == METRIC_L2 ? square : sqrtf(square + SMALLEST_SQUARE);
}

static void
prepare_queries(LowerBounds *lower)
{
	int used = lower->metric == METRIC_L2 ? Min(lower->count, 64) : 0;

	lower->center = MemoryContextAllocZero(lower->context, sizeof(float) * lower->dims);
	for (int q = 0; q < used; q++)
		for (int d = 0; d < lower->dims; d++)
			lower->center[d] += lower->given[q][d] / (float) used * 0.999999f;
	reserve(lower, &lower->queries, lower->count);
	for (int q = 0; q < lower->count; q++)
		prepare_vector(lower, lower->given[q], &lower->queries, q);
}

/* Turn one query's negated products into bounds, in place. */
static void
make_bounds(const LowerBounds *lower, float size, float *restrict values, int count)
{
	const float *sizes = lower->rows.sizes;
	float error = lower->error;

	if (lower->metric == METRIC_L2)
	{
		for (int i = 0; i < count; i++)
		{
			float bound = 2 * values[i] + (size + sizes[i]) * (1 - error) - SMALLEST_SQUARE;

			values[i] = bound < INFINITY ? bound : -INFINITY;
		}
	}
	else
	{
		float shift = lower->metric == METRIC_COSINE ? 1 : 0;

		for (int i = 0; i < count; i++)
			values[i] += shift - error * size * sizes[i];
	}
}

static const float *
gather_queries(LowerBounds *lower, const int32 *members, int first, int count)
{
	Size dims = lower->dims;
	float *gathered;

	if (members == NULL)
		return lower->queries.vectors + first * dims;
	if (members[first + count - 1] - members[first] == count - 1)
		return lower->queries.vectors + members[first] * dims;
	gathered = scratch_reserve(&lower->gathered, lower->context, sizeof(float) * count * dims);
	for (int i = 0; i < count; i++)
		memcpy(gathered + i * dims, lower->queries.vectors + members[first + i] * dims,
			   sizeof(float) * dims);
	return gathered;
}

void
lower_bounds_compute(LowerBounds *lower, const float *rows, int row_count, const int32 *members,
					 int member_count, BoundsVisitor visit, void *arg)
{
	float *products = scratch_reserve(&lower->products, lower->context,
									  sizeof(float) * row_count * Min(member_count, TILE_QUERIES));

	if (member_count < FEWEST_QUERIES)
	{
		for (int i = 0; i < row_count; i++)
			products[i] = -INFINITY;
		for (int m = 0; m < member_count; m++)
			visit(arg, members ? members[m] : m, products);
		return;
	}

	if (lower->center == NULL)
		prepare_queries(lower);
	reserve(lower, &lower->rows, row_count);
	for (int i = 0; i < row_count; i++)
		prepare_vector(lower, rows + (Size) i * lower->dims, &lower->rows, i);
	for (int first = 0; first < member_count; first += TILE_QUERIES)
	{
		int part = Min(TILE_QUERIES, member_count - first);

		products_of(gather_queries(lower, members, first, part), part, lower->rows.vectors,
					row_count, lower->dims, -1, products);
		for (int i = 0; i < part; i++)
		{
			int query = members ? members[first + i] : first + i;
			float *bounds = products + (Size) i * row_count;

			make_bounds(lower, lower->queries.sizes[query], bounds, row_count);
			visit(arg, query, bounds);
		}
	}
}
