/*
 * lower_bounds.c
 *	  Lower bounds on distances, from OpenBLAS.
 *
 * Each bound is the computed value less the worst error that any order of
 * summation can make, in the product and in the true distance together.  L2
 * is taken around the queries' mean, so that data far from the origin keeps
 * its digits.
 *
 * Before the product, a ball is put round the rows, and the queries that lie too
 * far outside it are left out.  Its radius is measured on these very rows, so the
 * triangle inequality makes that lossless.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "model/alloc.h"
#include "model/products.h"
#include "search/lower_bounds.h"

#define TILE_FLOATS (512 * 1024)
#define TILE_QUERIES 512

/* With fewer queries than this (a judgement), a product costs more than their true distances. */
#define FEWEST_QUERIES 4

/* The ball costs about as much as the product does for this many queries.  A judgement. */
#define FEWEST_PRUNED_QUERIES 16

/* While balls rule out too few queries, they are tried on ever fewer tiles, down to one in this. */
#define LONGEST_PAUSE 16

/* Under L1, so many floats of rows stay in the first-level cache while the queries pass. */
#define L1_STRIP_FLOATS 4096
#define L1_QUERIES 16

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

	float *ball_center;
	int32 *near; /* the members that the ball does not rule out */
	int pause;	 /* tiles between balls */
	int tiles_to_skip;

	const void *tile;	 /* the rows, as they were given */
	uint64 *bit_queries; /* under a metric of bits: packed, in whole words */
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
	lower->ball_center = MemoryContextAlloc(lower->context, sizeof(float) * lower->dims);
	lower->near = MemoryContextAlloc(lower->context, sizeof(int32) * lower->count);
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

/* An upper bound on a prepared vector's length; infinite for one that is out of range. */
static double
length_of(const LowerBounds *lower, float size)
{
	return (lower->metric == METRIC_L2 ? sqrt((double) size) : size) * (1 + lower->error);
}

static void
add_vector(float *restrict sum, const float *restrict vector, int dims)
{
	for (int d = 0; d < dims; d++)
		sum[d] += vector[d];
}

/* Set ball_center, and return a radius that no prepared row lies beyond.  Any centre is right. */
static double
enclose_rows(LowerBounds *lower, int count)
{
	Size dims = lower->dims;
	float *center = memset(lower->ball_center, 0, sizeof(float) * dims);
	float square = 0;

	for (int i = 0; i < count; i++)
		add_vector(center, lower->rows.vectors + i * dims, lower->dims);
	for (Size d = 0; d < dims; d++)
		center[d] /= (float) count;
	for (int i = 0; i < count; i++)
		square =
			fmaxf(square, kernels()->l2_sum(lower->rows.vectors + i * dims, center, lower->dims));
	return sqrt((double) square + SMALLEST_SQUARE) * (1 + lower->error);
}

/*
 * A bound on the key of any row in the ball, given the longest row's length.  It allows for
 * rounding in preparing both vectors, in the distance to the centre, and in the true distance.
 */
static double
ball_bound(const LowerBounds *lower, int query, double radius, double longest)
{
	const float *vector = lower->queries.vectors + (Size) query * lower->dims;
	double length = length_of(lower, lower->queries.sizes[query]);
	double error = lower->error;
	double gap;

	if (isinf(length))
		return -INFINITY;
	if (lower->metric == METRIC_IP || lower->metric == METRIC_MAXSIM)
		return -kernels()->dot_sum(vector, lower->ball_center, lower->dims) -
			   length * (radius + 2 * error * longest);

	gap = sqrt((double) kernels()->l2_sum(vector, lower->ball_center, lower->dims)) * (1 - error) -
		  radius - error * (length + longest);
	if (gap <= 0)
		return -INFINITY;
	return lower->metric == METRIC_L2 ? gap * gap * (1 - error) - SMALLEST_SQUARE
									  : gap * gap / 2 - 2 * error;
}

/* Put in "near" the members for which some prepared row could matter; returns their number. */
static int
prune_members(LowerBounds *lower, int row_count, const int32 *members, int member_count,
			  KeyLimit limit, void *arg)
{
	float smallest;
	float largest;
	double longest;
	double radius;
	int count = 0;

	kernels()->extremes(lower->rows.sizes, row_count, &smallest, &largest);
	longest = length_of(lower, largest);
	radius = isinf(longest) ? INFINITY : enclose_rows(lower, row_count);
	for (int m = 0; m < member_count; m++)
	{
		int query = members ? members[m] : m;

		if (isinf(radius) || !(ball_bound(lower, query, radius, longest) > limit(arg, query)))
			lower->near[count++] = query;
	}
	lower->pause =
		member_count - count > member_count / 8 ? 0 : Min(lower->pause + 1, 4 * LONGEST_PAUSE);
	lower->tiles_to_skip = lower->pause / 4;
	return count;
}

static void
bound_by_l1(LowerBounds *lower, int row_count, const int32 *members, int member_count,
			BoundsVisitor visit, void *arg)
{
	float *bounds =
		scratch_reserve(&lower->products, lower->context, sizeof(float) * row_count * L1_QUERIES);
	int strip = Max(L1_STRIP_FLOATS / lower->dims, 1);
	const float *rows = lower->tile;

	for (int first = 0; first < member_count; first += L1_QUERIES)
	{
		int part = Min(L1_QUERIES, member_count - first);

		CHECK_FOR_INTERRUPTS();
		for (int start = 0; start < row_count; start += strip)
			for (int i = 0; i < part; i++)
			{
				const float *query = lower->given[members ? members[first + i] : first + i];

				for (int row = start; row < Min(start + strip, row_count); row++)
				{
					float sum =
						kernels()->l1_sum(rows + (Size) row * lower->dims, query, lower->dims);

					bounds[i * row_count + row] =
						Min(sum, FLT_MAX) * (1 - lower->error) - SMALLEST_SQUARE;
				}
			}
		for (int i = 0; i < part; i++)
			visit(arg, members ? members[first + i] : first + i, bounds + (Size) i * row_count);
	}
}

static uint8 *
bit_query(const LowerBounds *lower, int query)
{
	return (uint8 *) (lower->bit_queries + (Size) query * bits_words(lower->dims));
}

static void
pack_queries(LowerBounds *lower)
{
	lower->bit_queries = MemoryContextAllocExtended(
		lower->context, sizeof(uint64) * bits_words(lower->dims) * lower->count,
		MCXT_ALLOC_HUGE | MCXT_ALLOC_ZERO);
	for (int q = 0; q < lower->count; q++)
		bits_pack(lower->given[q], lower->dims, bit_query(lower, q));
}

static void
bound_by_bits(LowerBounds *lower, int row_count, const int32 *members, int member_count,
			  BoundsVisitor visit, void *arg)
{
	Size stride = TYPEALIGN(KERNEL_ROWS, row_count);
	Size words = stride * bits_words(lower->dims);
	BitTile tile = {lower->metric, lower->dims};
	float *bounds;

	if (lower->bit_queries == NULL)
		pack_queries(lower);
	tile.panels =
		scratch_reserve(&lower->products, lower->context,
						sizeof(uint64) * words + sizeof(float) * stride * (1 + KERNEL_LANES));
	tile.weights = (int32 *) (tile.panels + words);
	bounds = (float *) (tile.weights + stride);
	bits_fill_tile(&tile, lower->tile, row_count);
	for (int first = 0; first < member_count; first += KERNEL_LANES)
	{
		int lanes = Min(KERNEL_LANES, member_count - first);
		const void *queries[KERNEL_LANES];

		for (int l = 0; l < lanes; l++)
			queries[l] = bit_query(lower, members ? members[first + l] : first + l);
		bits_bound_tile(&tile, queries, lanes, stride, bounds);
		for (int l = 0; l < lanes; l++)
			visit(arg, members ? members[first + l] : first + l, bounds + l * stride);
	}
}

static int
bound_by_product(LowerBounds *lower, int row_count, const int32 *members, int member_count,
				 KeyLimit limit, BoundsVisitor visit, void *arg)
{
	float *products = scratch_reserve(&lower->products, lower->context,
									  sizeof(float) * row_count * Min(member_count, TILE_QUERIES));
	const float *rows = lower->tile;

	if (member_count < FEWEST_QUERIES)
	{
		for (int i = 0; i < row_count; i++)
			products[i] = -INFINITY;
		for (int m = 0; m < member_count; m++)
			visit(arg, members ? members[m] : m, products);
		return member_count;
	}

	if (lower->center == NULL)
		prepare_queries(lower);
	reserve(lower, &lower->rows, row_count);
	for (int i = 0; i < row_count; i++)
		prepare_vector(lower, rows + (Size) i * lower->dims, &lower->rows, i);
	if (limit != NULL && member_count >= FEWEST_PRUNED_QUERIES && row_count >= FEWEST_PRUNED_ROWS &&
		lower->tiles_to_skip-- <= 0)
	{
		member_count = prune_members(lower, row_count, members, member_count, limit, arg);
		members = lower->near;
	}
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
	return member_count;
}

int
lower_bounds_compute(LowerBounds *lower, const void *rows, int row_count, const int32 *members,
					 int member_count, KeyLimit limit, BoundsVisitor visit, void *arg)
{
	lower->tile = rows;
	if (!metric_is_direct(lower->metric))
		return bound_by_product(lower, row_count, members, member_count, limit, visit, arg);
	if (lower->metric == METRIC_L1)
		bound_by_l1(lower, row_count, members, member_count, visit, arg);
	else
		bound_by_bits(lower, row_count, members, member_count, visit, arg);
	return member_count;
}

double
lower_bounds_distance(const LowerBounds *lower, const Space *space, int at, int count, int query,
					  const Vectors *value)
{
	const void *row = (const char *) lower->tile + at * scanned_bytes(lower->metric, lower->dims);

	if (lower->bit_queries != NULL)
		return bits_distance(lower->metric, row, bit_query(lower, query), lower->dims);
	return space_distance(space, &(Vectors){row, lower->dims, count}, value);
}
