/*
 * kmeans.c
 *	  Choosing the centroids, by hierarchical k-means (Nister and Stewenius,
 *	  2006) on two levels.
 *
 * The rows are split into a few dozen regions, and each region into lists in
 * proportion to its rows.  That is cheap and gives lists of like size.  A few
 * passes over all the rows then correct the borders between regions.  Centroids
 * move little by then, so a row is compared only with those that began nearest.
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"

#include "kernels/kernels.h"
#include "model/coarse_quantizer.h"

#define LOCAL_PASSES 5
#define GLOBAL_PASSES 5
#define NEARBY_CENTROIDS 6
#define ROWS_TO_PLACE_A_REGION 128

/* Some of the sample's rows, and the cluster that each is in. */
typedef struct Subset
{
	const float *rows;
	int dims;
	int count;
	const int32 *members;
	int32 *clusters;
} Subset;

static const float *
member_row(const Subset *subset, int i)
{
	return subset->rows + (Size) subset->members[i] * subset->dims;
}

/* Compare each row with every centroid, even if the finished quantizer will have two levels. */
static void
assign_to_nearest(Subset *subset, const float *centroids, int k)
{
	MemoryContext caller = enter_new_context("batchivf k-means step");

	coarse_nearest(coarse_create(centroids, k, subset->dims, NULL), subset->rows, subset->members,
				   subset->count, 1, subset->clusters);
	leave_context(caller);
}

/* Give each empty cluster one row of a cluster that is larger than average. */
static void
refill_empty(Subset *subset, int32 *sizes, int k)
{
	int average = Max(1, subset->count / k);
	int next = 0;

	for (int c = 0; c < k; c++)
	{
		if (sizes[c] > 0)
			continue;
		while (next < subset->count && sizes[subset->clusters[next]] <= average)
			next++;
		if (next == subset->count)
			return;
		sizes[subset->clusters[next]]--;
		subset->clusters[next] = c;
		sizes[c] = 1;
	}
}

/* Move each centroid to the mean of its rows; one without rows stays where it is. */
static void
move_to_means(Subset *subset, float *centroids, int k, bool refill)
{
	int dims = subset->dims;
	int32 *sizes = palloc0(sizeof(int32) * k);

	for (int i = 0; i < subset->count; i++)
		sizes[subset->clusters[i]]++;
	if (refill)
		refill_empty(subset, sizes, k);
	for (Size c = 0; c < (Size) k; c++)
		if (sizes[c] > 0)
			memset(centroids + c * dims, 0, sizeof(float) * dims);
	for (int i = 0; i < subset->count; i++)
	{
		float *restrict centroid = centroids + (Size) subset->clusters[i] * dims;
		const float *row = member_row(subset, i);
		float weight = 1.0f / (float) sizes[subset->clusters[i]];

		for (int d = 0; d < dims; d++)
			centroid[d] += row[d] * weight;
	}
	pfree(sizes);
}

/* Lloyd's algorithm (1982), seeded with the first k rows. */
static void
cluster(Subset *subset, float *centroids, int k)
{
	for (int c = 0; c < k; c++)
		memcpy(centroids + (Size) c * subset->dims, member_row(subset, c % subset->count),
			   sizeof(float) * subset->dims);
	for (int pass = 0; pass < LOCAL_PASSES; pass++)
	{
		assign_to_nearest(subset, centroids, k);
		move_to_means(subset, centroids, k, true);
	}
}

/* Divide lists, or blocks of them, among regions: one each, then each next to the most crowded. */
static int32 *
share_out(const Subset *all, int regions, int shares)
{
	int32 *sizes = palloc0(sizeof(int32) * regions);
	int32 *given = palloc(sizeof(int32) * regions);

	for (int i = 0; i < all->count; i++)
		sizes[all->clusters[i]]++;
	for (int r = 0; r < regions; r++)
	{
		given[r] = sizes[r] > 0;
		shares -= given[r];
	}
	for (; shares > 0; shares--)
	{
		int crowded = 0;

		for (int r = 1; r < regions; r++)
			if (sizes[r] / (given[r] + 0.5) > sizes[crowded] / (given[crowded] + 0.5))
				crowded = r;
		given[crowded]++;
	}
	return given;
}

/* Fill in the centroids and, for two levels, the centre of each block's region. */
static void
cluster_by_region(Subset *all, int lists, float *centroids, float *block_regions)
{
	int dims = all->dims;
	int share = block_regions ? KERNEL_ROWS : 1;
	int regions = block_regions ? lists / (3 * KERNEL_ROWS) : (int) sqrt(lists);
	float *centers = palloc(sizeof(float) * regions * dims);
	int32 *members = palloc(sizeof(int32) * all->count);
	Subset part = *all;
	int32 *shares;

	part.count = Min(all->count, regions * ROWS_TO_PLACE_A_REGION);
	cluster(&part, centers, regions);
	assign_to_nearest(all, centers, regions);
	shares = share_out(all, regions, lists / share);

	part.members = members;
	part.clusters = palloc(sizeof(int32) * all->count);
	for (int r = 0; r < regions; r++)
	{
		part.count = 0;
		for (int i = 0; i < all->count; i++)
			if (all->clusters[i] == r)
				members[part.count++] = i;
		if (part.count == 0)
			continue;
		cluster(&part, centroids, shares[r] * share);
		centroids += (Size) shares[r] * share * dims;
		for (int s = 0; block_regions && s < shares[r]; s++, block_regions += dims)
			memcpy(block_regions, centers + (Size) r * dims, sizeof(float) * dims);
	}
}

/* Move each row to the nearest of its nearby centroids, unless its present one is nearer. */
static void
assign_among_nearby(Subset *all, const int32 *nearby, int nearby_count, const float *centroids)
{
	Size dims = all->dims;

	for (int i = 0; i < all->count; i++, nearby += nearby_count)
	{
		const float *row = member_row(all, i);
		int home = all->clusters[i];
		float lowest = kernels()->l2_sum(row, centroids + home * dims, all->dims);

		CHECK_FOR_INTERRUPTS();
		for (int r = 0; r < nearby_count; r++)
		{
			float square = nearby[r] == home
							   ? INFINITY
							   : kernels()->l2_sum(row, centroids + nearby[r] * dims, all->dims);

			all->clusters[i] = square < lowest ? nearby[r] : all->clusters[i];
			lowest = square < lowest ? square : lowest;
		}
	}
}

static void
refine_globally(Subset *all, int lists, float *centroids, const float *regions)
{
	int nearby_count = Min(NEARBY_CENTROIDS, lists);
	int32 *nearby = palloc(sizeof(int32) * nearby_count * all->count);

	coarse_nearest(coarse_create(centroids, lists, all->dims, regions), all->rows, NULL, all->count,
				   nearby_count, nearby);
	for (Size i = 0; i < (Size) all->count; i++)
		all->clusters[i] = nearby[i * nearby_count];
	for (int pass = 0; pass < GLOBAL_PASSES; pass++)
	{
		assign_among_nearby(all, nearby, nearby_count, centroids);

		/* With two levels, a centroid must stay in its region. */
		move_to_means(all, centroids, lists, regions == NULL);
	}
}

CoarseQuantizer *
coarse_train(const float *rows, int count, int dims, int lists)
{
	MemoryContext caller = CurrentMemoryContext;
	MemoryContext work = AllocSetContextCreate(caller, "batchivf k-means", ALLOCSET_DEFAULT_SIZES);
	MemoryContext pass = AllocSetContextCreate(work, "batchivf pass", ALLOCSET_DEFAULT_SIZES);
	Subset all = {.rows = rows, .dims = dims, .count = count};
	float *regions = NULL;
	float *centroids;
	int32 *everyone;
	CoarseQuantizer *coarse;

	MemoryContextSwitchTo(work);
	centroids = palloc(sizeof(float) * lists * dims);
	if (lists > ONE_LEVEL_LISTS)
		regions = palloc(sizeof(float) * (lists / KERNEL_ROWS) * dims);
	all.members = everyone = palloc(sizeof(int32) * count);
	all.clusters = palloc(sizeof(int32) * count);
	for (int i = 0; i < count; i++)
		everyone[i] = i;

	MemoryContextSwitchTo(pass);
	cluster_by_region(&all, lists, centroids, regions);
	MemoryContextReset(pass);
	refine_globally(&all, lists, centroids, regions);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(pass);
	coarse = coarse_create(centroids, lists, dims, regions);
	MemoryContextDelete(work);
	return coarse;
}
