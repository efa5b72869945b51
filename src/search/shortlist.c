/*
 * shortlist.c
 *	  Lower bounds on distances, from OpenBLAS.
 *
 * Each bound is the computed value less the worst error that any order of
 * summation can make, in the product and in the true distance together.  L2
 * is taken around the queries' mean, so that data far from the origin keeps
 * its digits.
 */
#include "postgres.h"

#include "kernels/kernels.h"
#include "model/products.h"
#include "search/shortlist.h"

#define TILE_FLOATS (512 * 1024)
#define TILE_QUERIES 512

/* With fewer queries than this, a product costs more than their true distances. */
#define FEWEST_QUERIES 4

/* Squared lengths outside this range may overflow or underflow in a product. */
#define SMALLEST_SQUARE 1e-30f
#define LARGEST_SQUARE 1e30f

/* Vectors ready for the product; a size is a squared length, or a length for inner products. */
typedef struct Side
{
	float *vectors;
	float *sizes;
	int capacity;
} Side;

struct Shortlist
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
	float *gathered;
	float *products;
	Size product_room;
};

int
shortlist_tile_rows(int dims)
{
	return Min(512, TILE_FLOATS / dims);
}

Shortlist *
shortlist_create(Metric metric, int dims, const float *const *queries, int count)
{
	Shortlist *shortlist = palloc(sizeof(Shortlist));

	*shortlist = (Shortlist){.context = CurrentMemoryContext,
							 .metric = metric,
							 .dims = dims,
							 .error = (float) (dims + 16) * 2 * FLT_EPSILON,
							 .given = queries,
							 .count = count};
	return shortlist;
}

static float *
reallocate(const Shortlist *shortlist, float *old, Size count)
{
	if (old != NULL)
		pfree(old);
	return MemoryContextAllocHuge(shortlist->context, sizeof(float) * count);
}

static void
reserve(const Shortlist *shortlist, Side *side, int count)
{
	if (count <= side->capacity)
		return;
	side->vectors = reallocate(shortlist, side->vectors, (Size) count * shortlist->dims);
	side->sizes = reallocate(shortlist, side->sizes, count);
	side->capacity = count;
}

/* A vector that is too long gets an infinite size, which makes its bounds minus infinity. */
static void
prepare_vector(const Shortlist *shortlist, const float *vector, Side *side, int at)
{
	float *out = side->vectors + (Size) at * shortlist->dims;
	float square;

	if (shortlist->metric == METRIC_COSINE)
	{
		side->sizes[at] = 1;
		frame_normalize(vector, shortlist->dims, out);
		return;
	}
	square = kernels()->shift_and_scale(vector, shortlist->center, 1, shortlist->dims, out);
	if (square > LARGEST_SQUARE)
	{
		memset(out, 0, sizeof(float) * shortlist->dims);
		square = INFINITY;
	}
	side->sizes[at] = shortlist->metric == METRIC_L2 ? square : sqrtf(square + SMALLEST_SQUARE);
}

static void
prepare_queries(Shortlist *shortlist)
{
	int used = shortlist->metric == METRIC_L2 ? Min(shortlist->count, 64) : 0;

	shortlist->center = MemoryContextAllocZero(shortlist->context, sizeof(float) * shortlist->dims);
	for (int q = 0; q < used; q++)
		for (int d = 0; d < shortlist->dims; d++)
			shortlist->center[d] += shortlist->given[q][d] / (float) used * 0.999999f;
	reserve(shortlist, &shortlist->queries, shortlist->count);
	for (int q = 0; q < shortlist->count; q++)
		prepare_vector(shortlist, shortlist->given[q], &shortlist->queries, q);
}

/* Turn one query's negated products into bounds, in place. */
static void
make_bounds(const Shortlist *shortlist, float size, float *restrict values, int count)
{
	const float *sizes = shortlist->rows.sizes;
	float error = shortlist->error;

	if (shortlist->metric == METRIC_L2)
	{
		for (int i = 0; i < count; i++)
		{
			float bound = 2 * values[i] + (size + sizes[i]) * (1 - error) - SMALLEST_SQUARE;

			values[i] = bound < INFINITY ? bound : -INFINITY;
		}
	}
	else
	{
		float shift = shortlist->metric == METRIC_COSINE ? 1 : 0;

		for (int i = 0; i < count; i++)
			values[i] += shift - error * size * sizes[i];
	}
}

static const float *
gather_queries(Shortlist *shortlist, const int32 *members, int first, int count)
{
	Size dims = shortlist->dims;

	if (members == NULL)
		return shortlist->queries.vectors + first * dims;
	if (members[first + count - 1] - members[first] == count - 1)
		return shortlist->queries.vectors + members[first] * dims;
	if (shortlist->gathered == NULL)
		shortlist->gathered =
			reallocate(shortlist, NULL, Min(shortlist->count, TILE_QUERIES) * dims);
	for (int i = 0; i < count; i++)
		memcpy(shortlist->gathered + i * dims,
			   shortlist->queries.vectors + members[first + i] * dims, sizeof(float) * dims);
	return shortlist->gathered;
}

void
shortlist_run(Shortlist *shortlist, const float *rows, int row_count, const int32 *members,
			  int member_count, BoundsVisitor visit, void *arg)
{
	Size room = (Size) row_count * Min(member_count, TILE_QUERIES);

	if (room > shortlist->product_room)
	{
		shortlist->products = reallocate(shortlist, shortlist->products, room);
		shortlist->product_room = room;
	}
	if (member_count < FEWEST_QUERIES)
	{
		for (int i = 0; i < row_count; i++)
			shortlist->products[i] = -INFINITY;
		for (int m = 0; m < member_count; m++)
			visit(arg, members ? members[m] : m, shortlist->products);
		return;
	}

	if (shortlist->center == NULL)
		prepare_queries(shortlist);
	reserve(shortlist, &shortlist->rows, row_count);
	for (int i = 0; i < row_count; i++)
		prepare_vector(shortlist, rows + (Size) i * shortlist->dims, &shortlist->rows, i);
	for (int first = 0; first < member_count; first += TILE_QUERIES)
	{
		int part = Min(TILE_QUERIES, member_count - first);

		products_of(gather_queries(shortlist, members, first, part), part, shortlist->rows.vectors,
					row_count, shortlist->dims, -1, shortlist->products);
		for (int i = 0; i < part; i++)
		{
			int query = members ? members[first + i] : first + i;
			float *bounds = shortlist->products + (Size) i * row_count;

			make_bounds(shortlist, shortlist->queries.sizes[query], bounds, row_count);
			visit(arg, query, bounds);
		}
	}
}
