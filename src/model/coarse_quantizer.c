/*
 * coarse_quantizer.c
 *	  The centroids, and a vector's distances to them.
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"
#include "port/pg_bitutils.h"

#include "kernels/kernels.h"
#include "kernels/select.h"
#include "model/coarse_quantizer.h"

/* Five standard errors of a rounded product, as a share of the two lengths. */
#define ROUNDING_ERROR 5e-5f

/* Points are scored this many at a time, so that their scores stay in cache. */
#define ONE_LEVEL_BATCH 32
#define TWO_LEVEL_BATCH 128

#define LISTS_TO_ASSIGN_AMONG 2048

/* Centroids that take more than this are not copied into rows. */
#define MOST_COPIED_BYTES ((Size) 16 * 1024 * 1024)

/* Vectors in blocks of KERNEL_ROWS: their squared lengths and units, then their panel. */
typedef struct Panels
{
	int count;
	int pairs;
	char *blocks;

	/*
	 * One vector of a block cannot be read without all its cache lines.  So those that are scored
	 * alone are copied here as they are first needed.  A bit for each says that it was.
	 */
	int16 *rows;
	uint32 *copied;
} Panels;

struct CoarseQuantizer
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

static CoarseQuantizer *
coarse_allocate(int lists, int dims)
{
	CoarseQuantizer *coarse = palloc0(sizeof(CoarseQuantizer));

	coarse->dims = dims;
	coarse->lists.pairs = coarse->regions.pairs = (dims + 1) / 2;
	coarse->lists.count = lists;
	coarse->regions.count = lists > ONE_LEVEL_LISTS ? lists / KERNEL_ROWS : 0;
	return coarse;
}

static void
panels_allocate(Panels *panels)
{
	panels->blocks = memset(palloc_cache_aligned(panels_bytes(panels)), 0, panels_bytes(panels));
}

/* The rounded vector is the centroid from here on, so its length is taken after rounding. */
static void
panels_fill(Panels *panels, int first, int count, const float *vectors, int dims)
{
	int16 *elements = palloc(int16_vector_bytes(dims));

	for (int i = first; i < first + count; i++, vectors += dims)
	{
		RowTerms *terms = block_terms(panels, i / KERNEL_ROWS);
		Int16Vector point = int16_vector_from(vectors, dims, elements);
		int32 square = 0;

		for (int d = 0; d < dims; d += 2)
			memcpy(element_at(terms, i % KERNEL_ROWS, d), elements + d, 2 * sizeof(int16));
		for (int d = 0; d < dims; d++)
			square += elements[d] * elements[d];
		terms->bias[i % KERNEL_ROWS] = (float) square * point.unit * point.unit;
		terms->scale[i % KERNEL_ROWS] = point.unit;
	}
	pfree(elements);
}

CoarseQuantizer *
coarse_create(const float *centroids, int lists, int dims, const float *regions)
{
	CoarseQuantizer *coarse = coarse_allocate(lists, dims);

	if (regions == NULL)
		coarse->regions.count = 0;
	panels_allocate(&coarse->lists);
	panels_allocate(&coarse->regions);
	panels_fill(&coarse->lists, 0, lists, centroids, dims);
	panels_fill(&coarse->regions, 0, coarse->regions.count, regions, dims);
	return coarse;
}

void
coarse_save(const CoarseQuantizer *coarse, StringInfo blob)
{
	Assert((coarse->lists.count > ONE_LEVEL_LISTS) == (coarse->regions.count > 0));
	blob_put(blob, coarse->lists.blocks, panels_bytes(&coarse->lists));
	blob_put(blob, coarse->regions.blocks, panels_bytes(&coarse->regions));
}

CoarseQuantizer *
coarse_load(BlobReader *reader, int lists, int dims)
{
	CoarseQuantizer *coarse = coarse_allocate(lists, dims);

	reader->damaged |= lists > ONE_LEVEL_LISTS && lists % KERNEL_ROWS != 0;
	coarse->lists.blocks = blob_get_view(reader, panels_bytes(&coarse->lists));
	coarse->regions.blocks = blob_get_view(reader, panels_bytes(&coarse->regions));
	return coarse;
}

int
coarse_lists(const CoarseQuantizer *coarse)
{
	return coarse->lists.count;
}

int
coarse_dims(const CoarseQuantizer *coarse)
{
	return coarse->dims;
}

void
coarse_copy_centroid(CoarseQuantizer *to, int list, const CoarseQuantizer *from, int origin)
{
	RowTerms *target = block_terms(&to->lists, list / KERNEL_ROWS);
	RowTerms *source = block_terms(&from->lists, origin / KERNEL_ROWS);

	target->bias[list % KERNEL_ROWS] = source->bias[origin % KERNEL_ROWS];
	target->scale[list % KERNEL_ROWS] = source->scale[origin % KERNEL_ROWS];
	for (int d = 0; d < to->dims; d += 2)
		memcpy(element_at(target, list % KERNEL_ROWS, d),
			   element_at(source, origin % KERNEL_ROWS, d), 2 * sizeof(int16));
}

static void
panels_read(const Panels *panels, int number, int dims, float *out)
{
	RowTerms *terms = block_terms(panels, number / KERNEL_ROWS);
	const int16 *pair = element_at(terms, number % KERNEL_ROWS, 0);
	float unit = terms->scale[number % KERNEL_ROWS];
	int d = 0;

	Assert(number >= 0 && number < panels->count);
	for (; d + 1 < dims; d += 2, pair += (Size) 2 * KERNEL_ROWS)
	{
		out[d] = unit * (float) pair[0];
		out[d + 1] = unit * (float) pair[1];
	}
	if (d < dims)
		out[d] = unit * (float) pair[0];
}

void
coarse_centroid(const CoarseQuantizer *coarse, int list, float *out)
{
	panels_read(&coarse->lists, list, coarse->dims, out);
}

static void
panels_move(const Panels *from, const Reduction *reduction, bool lift, Panels *to)
{
	int from_dims = lift ? reduction->kept : reduction->dims;
	float *vectors = palloc(sizeof(float) * KERNEL_ROWS * 2 * reduction->dims);
	float *lifted = vectors + (Size) KERNEL_ROWS * reduction->dims;
	float tails[KERNEL_ROWS];

	panels_allocate(to);
	for (int first = 0; first < from->count; first += KERNEL_ROWS)
	{
		int count = Min(KERNEL_ROWS, from->count - first);

		for (int i = 0; i < count; i++)
			panels_read(from, first + i, from_dims, vectors + (Size) i * from_dims);
		if (!lift)
		{
			reduction_apply(reduction, vectors, count, tails);
			panels_fill(to, first, count, vectors, reduction->kept);
			continue;
		}
		reduction_lift(reduction, vectors, count, lifted);
		panels_fill(to, first, count, lifted, reduction->dims);
	}
	pfree(vectors);
}

static CoarseQuantizer *
change_space(const CoarseQuantizer *from, const Reduction *reduction, bool lift)
{
	CoarseQuantizer *to =
		coarse_allocate(from->lists.count, lift ? reduction->dims : reduction->kept);

	panels_move(&from->lists, reduction, lift, &to->lists);
	panels_move(&from->regions, reduction, lift, &to->regions);
	return to;
}

CoarseQuantizer *
coarse_reduce(const CoarseQuantizer *whole, const Reduction *reduction)
{
	return change_space(whole, reduction, false);
}

CoarseQuantizer *
coarse_lift(const CoarseQuantizer *reduced, const Reduction *reduction)
{
	return change_space(reduced, reduction, true);
}

static void
copy_rows(Panels *panels, MemoryContext context, int block, uint32 rows)
{
	Size length = (Size) 2 * panels->pairs;

	if (panels->copied == NULL)
		panels->copied = MemoryContextAllocZero(context, block_count(panels) * sizeof(uint32));
	if (panels->rows == NULL)
		panels->rows = MemoryContextAlloc(context, panels->count * length * sizeof(int16));
	for (uint32 bits = rows & ~panels->copied[block]; bits != 0; bits &= bits - 1)
	{
		int row = pg_rightmost_one_pos32(bits);
		int16 *copy = panels->rows + ((Size) block * KERNEL_ROWS + row) * length;

		for (int d = 0; d < (int) length; d += 2)
			memcpy(copy + d, element_at(block_terms(panels, block), row, d), 2 * sizeof(int16));
	}
	panels->copied[block] |= rows;
}

/* What panel_sums gives for one point, from the copies of some rows; 0 for the others. */
static void
row_sums(const Panels *panels, int block, uint32 rows, const int16 *point, int32 *sums)
{
	Size length = (Size) 2 * panels->pairs;

	memset(sums, 0, KERNEL_ROWS * sizeof(int32));
	for (; rows != 0; rows &= rows - 1)
	{
		int row = pg_rightmost_one_pos32(rows);
		const int16 *copy = panels->rows + ((Size) block * KERNEL_ROWS + row) * length;
		int32 sum = 0;

#pragma GCC unroll 4
		for (Size d = 0; d < length; d++)
			sum += copy[d] * point[d];
		sums[row] = sum;
	}
}

/*
 * Score one block for some points; each one's KERNEL_ROWS scores go to its target.  Unless "rows"
 * has every bit, only those rows count, and they have been copied.
 */
static void
score_rows(const Panels *panels, int block, uint32 rows, bool inner_product,
		   const Int16Vector *const *points, float *const *targets, int count)
{
	const Kernels *kernel = kernels();
	const RowTerms *terms = block_terms(panels, block);
	const int16 *panel = (const int16 *) (terms + 1);
	float weight = inner_product ? -1 : -2;
	RowTerms unbiased;

	if (inner_product)
	{
		memset(unbiased.bias, 0, sizeof(unbiased.bias));
		memcpy(unbiased.scale, terms->scale, sizeof(unbiased.scale));
		terms = &unbiased;
	}
	for (int first = 0; first < count; first += KERNEL_LANES)
	{
		int lanes = Min(KERNEL_LANES, count - first);
		const void *rounded[KERNEL_LANES];
		int32 sums[KERNEL_LANES][KERNEL_ROWS];

		for (int l = 0; l < lanes; l++)
			rounded[l] = points[first + l]->elements;
		if (rows == PG_UINT32_MAX)
			kernel->panel_sums(panel, panels->pairs, rounded, lanes, sums[0]);
		for (int l = 0; rows != PG_UINT32_MAX && l < lanes; l++)
			row_sums(panels, block, rows, rounded[l], sums[l]);
		for (int l = 0; l < lanes; l++)
		{
			const Int16Vector *point = points[first + l];
			Lane lane = {.step = weight * point->unit, .base = inner_product ? 0 : point->square};
			uint32 hits;

			lane.offset = lane.step * (ROUNDING_ERROR * INT16_VECTOR_LENGTH * INT16_VECTOR_LENGTH);
			kernel->score_sums(sums[l], terms, &lane, 1, targets[first + l], &hits);
		}
	}
}

static void
score_block(const Panels *panels, int block, bool inner_product, const Int16Vector *const *points,
			float *const *targets, int count)
{
	score_rows(panels, block, PG_UINT32_MAX, inner_product, points, targets, count);
}

/*
 * Both ways give the same integers.  By judgement, reading a row costs two of its products, and a
 * whole block is read for the price of 32 and multiplied for that of 4.
 */
uint32
coarse_score_some(const CoarseQuantizer *coarse, int block, uint32 lists, bool inner_product,
				  const Int16Vector *const *points, float *const *targets, int count)
{
	CoarseQuantizer *cached = unconstify(CoarseQuantizer *, coarse);

	if (pg_popcount32(lists) * (2 + count) >= KERNEL_ROWS + 4 * count ||
		panels_bytes(&coarse->lists) > MOST_COPIED_BYTES)
		lists = PG_UINT32_MAX;
	else
		copy_rows(&cached->lists, GetMemoryChunkContext(cached), block, lists);
	score_rows(&coarse->lists, block, lists, inner_product, points, targets, count);
	return lists;
}

static void
score_one_level(const Panels *panels, const Int16Vector *points, int count, bool inner_product,
				ListScoreVisitor visit, void *arg)
{
	Size width = (Size) block_count(panels) * KERNEL_ROWS;
	float *scores = palloc(Min(count, ONE_LEVEL_BATCH) * width * sizeof(float));

	for (int first = 0; first < count; first += ONE_LEVEL_BATCH)
	{
		int part = Min(ONE_LEVEL_BATCH, count - first);
		const Int16Vector *members[ONE_LEVEL_BATCH];
		float *targets[ONE_LEVEL_BATCH];

		for (int block = 0; block < block_count(panels); block++)
		{
			CHECK_FOR_INTERRUPTS();
			for (int i = 0; i < part; i++)
			{
				members[i] = &points[first + i];
				targets[i] = scores + i * width + (Size) block * KERNEL_ROWS;
			}
			score_block(panels, block, inner_product, members, targets, part);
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
score_chosen(const Panels *panels, const RegionChoice *choice, const Int16Vector *points, int count,
			 float *scores)
{
	int done[TWO_LEVEL_BATCH] = {0};

	for (int block = 0; block < block_count(panels); block++)
	{
		const Int16Vector *members[TWO_LEVEL_BATCH];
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
score_two_levels(const CoarseQuantizer *coarse, const Int16Vector *points, int count, int wanted,
				 ListScoreVisitor visit, void *arg)
{
	int width = wanted * KERNEL_ROWS;
	Size batch = Min(count, TWO_LEVEL_BATCH);
	float *scores = palloc(batch * width * sizeof(float));
	int32 *lists = palloc(width * sizeof(int32));
	RegionChoice choice = {
		.wanted = wanted,
		.chosen = palloc(batch * wanted * sizeof(int32)),
		.scratch = palloc(coarse->regions.count * sizeof(float)),
		.positions = palloc((coarse->regions.count + SELECT_SLACK) * sizeof(int32)),
	};

	for (int first = 0; first < count; first += TWO_LEVEL_BATCH)
	{
		int part = Min(TWO_LEVEL_BATCH, count - first);

		score_one_level(&coarse->regions, points + first, part, false, choose_regions, &choice);
		score_chosen(&coarse->lists, &choice, points + first, part, scores);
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

/* Inner products always score every list: a region's centre says little of its largest product. */
void
coarse_score(const CoarseQuantizer *coarse, const Int16Vector *points, int count,
			 bool inner_product, int enough, ListScoreVisitor visit, void *arg)
{
	int wanted = (enough + KERNEL_ROWS - 1) / KERNEL_ROWS;

	if (inner_product || wanted * 3 > coarse->regions.count * 2)
		score_one_level(&coarse->lists, points, count, inner_product, visit, arg);
	else
		score_two_levels(coarse, points, count, wanted, visit, arg);
}

/* Where coarse_nearest puts its results. */
typedef struct NearestLists
{
	int wanted;
	int32 *lists; /* for the first point being scored */
	float *scratch;
	int32 *positions;
} NearestLists;

static void
take_nearest(void *arg, int point, float *scores, const int32 *lists, int count)
{
	const NearestLists *nearest = arg;
	int32 *at = nearest->positions;

	if (nearest->wanted == 1)
		kernels()->positions_at_most(scores, count, select_limit(scores, count, 1, 0), at);
	else
		select_smallest(scores, count, nearest->wanted, nearest->scratch, at);
	for (int i = 0; i < nearest->wanted; i++)
		nearest->lists[point * nearest->wanted + i] = lists ? lists[at[i]] : at[i];
}

void
coarse_nearest(const CoarseQuantizer *coarse, const float *rows, const int32 *members, int count,
			   int wanted, int32 *lists)
{
	Size dims = coarse->dims;
	Size each = int16_vector_bytes(coarse->dims);
	char *rounded = palloc(Min(count, TWO_LEVEL_BATCH) * each);
	NearestLists nearest = {.wanted = wanted,
							.scratch = palloc(sizeof(float) * coarse->lists.count),
							.positions =
								palloc(sizeof(int32) * (coarse->lists.count + SELECT_SLACK))};

	for (int first = 0; first < count; first += TWO_LEVEL_BATCH)
	{
		int part = Min(TWO_LEVEL_BATCH, count - first);
		Int16Vector points[TWO_LEVEL_BATCH];

		for (int i = 0; i < part; i++)
			points[i] = int16_vector_from(rows + (members ? members[first + i] : first + i) * dims,
										  coarse->dims, (int16 *) (rounded + i * each));
		nearest.lists = lists + (Size) first * wanted;
		coarse_score(coarse, points, part, false, LISTS_TO_ASSIGN_AMONG, take_nearest, &nearest);
	}
	pfree(rounded);
	pfree(nearest.scratch);
	pfree(nearest.positions);
}
