/*
 * router.c
 *	  The centroids, and a vector's distances to them.
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"

#include "kernels/kernels.h"
#include "kernels/select.h"
#include "model/router.h"

/* A point's length in integer steps; the product of two such fits in 32 bits. */
#define POINT_LENGTH 32000

/* Five standard errors of a rounded product, as a share of the two lengths. */
#define ROUNDING_ERROR 5e-5f

/* Points are routed this many at a time, so that their scores stay in cache. */
#define ONE_LEVEL_BATCH 32
#define TWO_LEVEL_BATCH 128

#define LISTS_TO_ASSIGN_AMONG 2048

/* Vectors in blocks of KERNEL_ROWS: their squared lengths and units, then their panel. */
typedef struct Panels
{
	int count;
	int pairs;
	char *blocks;
} Panels;

struct Router
{
	int dims;
	Panels lists;
	Panels regions; /* one for each block of lists; none with one level */
};

static int
block_count(const Panels *panels)
{
	return (panels->count + KERNEL_ROWS - 1) / KERNEL_ROWS;
}

static Size
block_bytes(const Panels *panels)
{
	return sizeof(RowTerms) + sizeof(int16) * 2 * KERNEL_ROWS * panels->pairs;
}

static Size
panels_bytes(const Panels *panels)
{
	return block_count(panels) * block_bytes(panels);
}

static RowTerms *
block_terms(const Panels *panels, int block)
{
	return (RowTerms *) (panels->blocks + block * block_bytes(panels));
}

static int16 *
element_at(RowTerms *terms, int row, int d)
{
	return (int16 *) (terms + 1) + ((Size) (d / 2) * KERNEL_ROWS + row) * 2 + d % 2;
}

Point
point_from(const float *vector, int dims, int16 *whole)
{
	Point point = {.whole = whole, .square = kernels()->dot_sum(vector, vector, dims)};

	whole[(dims - 1) | 1] = 0;
	point.unit = point.square > 1e-30f ? sqrtf(point.square) / POINT_LENGTH : 0;
	kernels()->round_to_int16(vector, point.unit > 0 ? 1 / point.unit : 0, dims, whole);
	return point;
}

static Router *
router_shaped(int lists, int dims)
{
	Router *router = palloc0(sizeof(Router));

	router->dims = dims;
	router->lists.pairs = router->regions.pairs = (dims + 1) / 2;
	router->lists.count = lists;
	router->regions.count = lists > ONE_LEVEL_LISTS ? lists / KERNEL_ROWS : 0;
	return router;
}

/* The rounded vector is the centroid from here on, so its length is taken after rounding. */
static void
panels_fill(Panels *panels, const float *vectors, int dims)
{
	int16 *whole = palloc(point_bytes(dims));

	panels->blocks = memset(palloc_lines(panels_bytes(panels)), 0, panels_bytes(panels));
	for (int i = 0; i < panels->count; i++)
	{
		RowTerms *terms = block_terms(panels, i / KERNEL_ROWS);
		Point point = point_from(vectors + (Size) i * dims, dims, whole);
		int32 square = 0;

		for (int d = 0; d < dims; d += 2)
			memcpy(element_at(terms, i % KERNEL_ROWS, d), whole + d, 2 * sizeof(int16));
		for (int d = 0; d < dims; d++)
			square += whole[d] * whole[d];
		terms->bias[i % KERNEL_ROWS] = (float) square * point.unit * point.unit;
		terms->scale[i % KERNEL_ROWS] = point.unit;
	}
	pfree(whole);
}

Router *
router_create(const float *centroids, int lists, int dims, const float *regions)
{
	Router *router = router_shaped(lists, dims);

	if (regions == NULL)
		router->regions.count = 0;
	panels_fill(&router->lists, centroids, dims);
	panels_fill(&router->regions, regions, dims);
	return router;
}

void
router_save(const Router *router, StringInfo blob)
{
	blob_put(blob, router->lists.blocks, panels_bytes(&router->lists));
	blob_put(blob, router->regions.blocks, panels_bytes(&router->regions));
}

Router *
router_load(BlobReader *reader, int lists, int dims)
{
	Router *router = router_shaped(lists, dims);

	reader->damaged |= lists > ONE_LEVEL_LISTS && lists % KERNEL_ROWS != 0;
	router->lists.blocks = blob_get_copy(reader, panels_bytes(&router->lists));
	router->regions.blocks = blob_get_copy(reader, panels_bytes(&router->regions));
	return router;
}

void
router_centroid(const Router *router, int list, float *out)
{
	RowTerms *terms = block_terms(&router->lists, list / KERNEL_ROWS);
	const int16 *pair = element_at(terms, list % KERNEL_ROWS, 0);
	float unit = terms->scale[list % KERNEL_ROWS];
	int d = 0;

	for (; d + 1 < router->dims; d += 2, pair += (Size) 2 * KERNEL_ROWS)
	{
		out[d] = unit * (float) pair[0];
		out[d + 1] = unit * (float) pair[1];
	}
	if (d < router->dims)
		out[d] = unit * (float) pair[0];
}

/* Score one block for some points; each one's KERNEL_ROWS scores go to its target. */
static void
score_block(const Panels *panels, int block, bool by_product, const Point *const *points,
			float *const *targets, int count)
{
	const Kernels *kernel = kernels();
	const RowTerms *terms = block_terms(panels, block);
	const int16 *panel = (const int16 *) (terms + 1);
	float weight = by_product ? -1 : -2;
	RowTerms unbiased;

	if (by_product)
	{
		memset(unbiased.bias, 0, sizeof(unbiased.bias));
		memcpy(unbiased.scale, terms->scale, sizeof(unbiased.scale));
		terms = &unbiased;
	}
	for (int first = 0; first < count; first += KERNEL_LANES)
	{
		int lanes = Min(KERNEL_LANES, count - first);
		const void *wholes[KERNEL_LANES];
		int32 sums[KERNEL_LANES][KERNEL_ROWS];

		for (int l = 0; l < lanes; l++)
			wholes[l] = points[first + l]->whole;
		kernel->panel_sums(panel, panels->pairs, wholes, lanes, sums[0]);
		for (int l = 0; l < lanes; l++)
		{
			const Point *point = points[first + l];
			Lane lane = {.step = weight * point->unit, .base = by_product ? 0 : point->square};
			uint32 hits;

			lane.offset = lane.step * (ROUNDING_ERROR * POINT_LENGTH * POINT_LENGTH);
			kernel->score_sums(sums[l], terms, &lane, 1, targets[first + l], &hits);
		}
	}
}

static void
route_one_level(const Panels *panels, const Point *points, int count, bool by_product,
				RouteVisitor visit, void *arg)
{
	Size width = (Size) block_count(panels) * KERNEL_ROWS;
	float *scores = palloc(Min(count, ONE_LEVEL_BATCH) * width * sizeof(float));

	for (int first = 0; first < count; first += ONE_LEVEL_BATCH)
	{
		int part = Min(ONE_LEVEL_BATCH, count - first);
		const Point *members[ONE_LEVEL_BATCH];
		float *targets[ONE_LEVEL_BATCH];

		for (int block = 0; block < block_count(panels); block++)
		{
			CHECK_FOR_INTERRUPTS();
			for (int i = 0; i < part; i++)
			{
				members[i] = &points[first + i];
				targets[i] = scores + i * width + (Size) block * KERNEL_ROWS;
			}
			score_block(panels, block, by_product, members, targets, part);
		}
		for (int i = 0; i < part; i++)
			visit(arg, first + i, scores + i * width, NULL, panels->count);
	}
	pfree(scores);
}

typedef struct RegionChoice
{
	int wanted;
	int32 *chosen; /* [point][wanted], ascending */
	float *scratch;
	int32 *positions;
} RegionChoice;

static void
choose_regions(void *arg, int point, float *scores, const int32 *lists, int count)
{
	RegionChoice *choice = arg;

	select_smallest(scores, count, choice->wanted, choice->scratch, choice->positions);
	memcpy(choice->chosen + (Size) point * choice->wanted, choice->positions,
		   choice->wanted * sizeof(int32));
}

/* Score each block once, for all the points that chose it; scores is [point][wanted][rows]. */
static void
score_chosen(const Panels *panels, const RegionChoice *choice, const Point *points, int count,
			 float *scores)
{
	int done[TWO_LEVEL_BATCH] = {0};

	for (int block = 0; block < block_count(panels); block++)
	{
		const Point *members[TWO_LEVEL_BATCH];
		float *targets[TWO_LEVEL_BATCH];
		int found = 0;

		for (int i = 0; i < count; i++)
		{
			Size slot = (Size) i * choice->wanted + done[i];

			if (done[i] == choice->wanted || choice->chosen[slot] != block)
				continue;
			members[found] = &points[i];
			targets[found++] = scores + slot * KERNEL_ROWS;
			done[i]++;
		}
		CHECK_FOR_INTERRUPTS();
		score_block(panels, block, false, members, targets, found);
	}
}

static void
route_two_levels(const Router *router, const Point *points, int count, int wanted,
				 RouteVisitor visit, void *arg)
{
	int width = wanted * KERNEL_ROWS;
	Size batch = Min(count, TWO_LEVEL_BATCH);
	float *scores = palloc(batch * width * sizeof(float));
	int32 *lists = palloc(width * sizeof(int32));
	RegionChoice choice = {
		.wanted = wanted,
		.chosen = palloc(batch * wanted * sizeof(int32)),
		.scratch = palloc(router->regions.count * sizeof(float)),
		.positions = palloc((router->regions.count + SELECT_SLACK) * sizeof(int32)),
	};

	for (int first = 0; first < count; first += TWO_LEVEL_BATCH)
	{
		int part = Min(TWO_LEVEL_BATCH, count - first);

		route_one_level(&router->regions, points + first, part, false, choose_regions, &choice);
		score_chosen(&router->lists, &choice, points + first, part, scores);
		for (int i = 0; i < part; i++)
		{
			for (int slot = 0; slot < wanted; slot++)
				for (int row = 0; row < KERNEL_ROWS; row++)
					lists[slot * KERNEL_ROWS + row] =
						choice.chosen[i * wanted + slot] * KERNEL_ROWS + row;
			visit(arg, first + i, scores + (Size) i * width, lists, width);
		}
	}
	pfree(scores);
	pfree(lists);
	pfree(choice.chosen);
	pfree(choice.scratch);
	pfree(choice.positions);
}

/* A region's centre says little of its largest product, so products take one level. */
void
router_route(const Router *router, const Point *points, int count, bool by_product, int enough,
			 RouteVisitor visit, void *arg)
{
	int wanted = (enough + KERNEL_ROWS - 1) / KERNEL_ROWS;

	if (by_product || wanted * 3 > router->regions.count * 2)
		route_one_level(&router->lists, points, count, by_product, visit, arg);
	else
		route_two_levels(router, points, count, wanted, visit, arg);
}

/* Where router_nearest puts its results. */
typedef struct Nearest
{
	int wanted;
	int32 *lists; /* for the first point being routed */
	float *scratch;
	int32 *positions;
} Nearest;

static void
take_nearest(void *arg, int point, float *scores, const int32 *lists, int count)
{
	const Nearest *nearest = arg;
	int32 *at = nearest->positions;

	if (nearest->wanted == 1)
		kernels()->positions_at_most(scores, count, select_limit(scores, count, 1, 0), at);
	else
		select_smallest(scores, count, nearest->wanted, nearest->scratch, at);
	for (int i = 0; i < nearest->wanted; i++)
		nearest->lists[point * nearest->wanted + i] = lists ? lists[at[i]] : at[i];
}

void
router_nearest(const Router *router, const float *rows, const int32 *members, int count, int wanted,
			   int32 *lists)
{
	Size dims = router->dims;
	Size each = point_bytes(router->dims);
	char *wholes = palloc(Min(count, TWO_LEVEL_BATCH) * each);
	Nearest nearest = {.wanted = wanted,
					   .scratch = palloc(sizeof(float) * router->lists.count),
					   .positions = palloc(sizeof(int32) * (router->lists.count + SELECT_SLACK))};

	for (int first = 0; first < count; first += TWO_LEVEL_BATCH)
	{
		int part = Min(TWO_LEVEL_BATCH, count - first);
		Point points[TWO_LEVEL_BATCH];

		for (int i = 0; i < part; i++)
			points[i] = point_from(rows + (members ? members[first + i] : first + i) * dims,
								   router->dims, (int16 *) (wholes + i * each));
		nearest.lists = lists + (Size) first * wanted;
		router_route(router, points, part, false, LISTS_TO_ASSIGN_AMONG, take_nearest, &nearest);
	}
	pfree(wholes);
	pfree(nearest.scratch);
	pfree(nearest.positions);
}
