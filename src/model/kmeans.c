/*
 * kmeans.c
 *	  Choosing the centroids, by hierarchical k-means (Nister and Stewenius,
 *	  2006) on two levels.
 *
 * The rows are split into a few dozen regions, and each region into lists in
 * proportion to its rows.  That is cheap and gives lists of like size.  A few
 * passes over all the rows then correct the borders between regions.  Centroids
 * move little by then, so a row is compared only with those that began nearest.
 *
 * Each step is a job for the crew, in tasks of some rows or some clusters.  No sum
 * spans tasks, so the centroids do not depend on the number of workers.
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

#define TASK_ROWS 1024
#define TASK_CLUSTERS 64

/* A step with fewer multiplications than this is over before a worker has started. */
#define WORK_FOR_WORKERS 2e7

/* Some of the sample's rows, k centroids, and the cluster that each row is in. */
typedef struct Subset
{
	const float *rows;
	const int32 *members; /* NULL for the first rows */
	int32 *clusters;
	float *centroids;
	float *regions; /* for two levels, the centre of each block's region */
	int32 *nearby;	/* for each row, the "nearby_count" centroids that began nearest */
	int32 *grouped; /* the rows, by cluster */
	int32 *starts;	/* where each cluster starts among those, then the count */
	int32 *shares;	/* when the clusters are regions: the lists before each, then all */
	int dims;
	int count;
	int k;
	int nearby_count;
} Subset;

#define SUBSET_POINTERS 9

/* A process's state while rows are compared with all centroids. */
typedef struct Assignment
{
	const Subset *subset;
	const CoarseQuantizer *coarse;
} Assignment;

static const float *
member_row(const Subset *subset, int i)
{
	return subset->rows + (Size) (subset->members != NULL ? subset->members[i] : i) * subset->dims;
}

/* Run a job in which each row meets so many centroids. */
static void
run_step(Crew *crew, const CrewJob *job, const Subset *subset, void *state, int tasks, int meets)
{
	double work = (double) subset->count * subset->dims * (4 + meets / 8.0);

	crew_run(work < WORK_FOR_WORKERS ? NULL : crew, job, subset, state, tasks);
}

static int
row_tasks(const Subset *subset)
{
	return (subset->count + TASK_ROWS - 1) / TASK_ROWS;
}

static void *
begin_assignment(Crew *crew, const void *argument)
{
	const Subset *subset = argument;
	Assignment *assignment = palloc(sizeof(Assignment));

	assignment->subset = subset;
	assignment->coarse = coarse_create(subset->centroids, subset->k, subset->dims,
									   subset->nearby != NULL ? subset->regions : NULL);
	return assignment;
}

static void
assign_rows(void *state, int task)
{
	const Assignment *assignment = state;
	const Subset *subset = assignment->subset;
	Size first = (Size) task * TASK_ROWS;
	bool several = subset->nearby != NULL;

	coarse_nearest(assignment->coarse,
				   subset->members != NULL ? subset->rows : member_row(subset, (int) first),
				   subset->members != NULL ? subset->members + first : NULL,
				   Min(TASK_ROWS, subset->count - (int) first), several ? subset->nearby_count : 1,
				   several ? subset->nearby + first * subset->nearby_count
						   : subset->clusters + first);
}

CREW_JOB(batchivf_assign_job, Subset, SUBSET_POINTERS, begin_assignment, assign_rows);

/*
 * Find each row's nearby centroids, if there is room for them.  Else find its cluster, among all
 * centroids even if the finished quantizer will have two levels.
 */
static void
assign_to_nearest(Crew *crew, Subset *subset)
{
	MemoryContext caller = enter_new_context("batchivf k-means step");

	run_step(crew, &batchivf_assign_job, subset, begin_assignment(crew, subset), row_tasks(subset),
			 subset->k);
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

/* Fill in "grouped" and "starts".  Rows keep their order within a cluster. */
static void
group_by_cluster(Subset *subset, bool refill)
{
	int32 *sizes = palloc0(sizeof(int32) * subset->k);

	for (int i = 0; i < subset->count; i++)
		sizes[subset->clusters[i]]++;
	if (refill)
		refill_empty(subset, sizes, subset->k);
	subset->starts[0] = 0;
	for (int c = 0; c < subset->k; c++)
		subset->starts[c + 1] = subset->starts[c] + sizes[c];
	for (int i = 0; i < subset->count; i++)
		subset->grouped[subset->starts[subset->clusters[i] + 1] - sizes[subset->clusters[i]]--] = i;
	pfree(sizes);
}

static void
average_clusters(void *state, int task)
{
	const Subset *subset = state;
	int dims = subset->dims;

	for (int c = task * TASK_CLUSTERS; c < Min((task + 1) * TASK_CLUSTERS, subset->k); c++)
	{
		float *restrict centroid = subset->centroids + (Size) c * dims;
		int size = subset->starts[c + 1] - subset->starts[c];
		float weight = 1.0f / (float) Max(size, 1);

		if (size > 0)
			memset(centroid, 0, sizeof(float) * dims);
		for (int i = subset->starts[c]; i < subset->starts[c + 1]; i++)
		{
			const float *row = member_row(subset, subset->grouped[i]);

			for (int d = 0; d < dims; d++)
				centroid[d] += row[d] * weight;
		}
	}
}

CREW_JOB(batchivf_average_job, Subset, SUBSET_POINTERS, .task = average_clusters);

/* Move each centroid to the mean of its rows; one without rows stays where it is. */
static void
move_to_means(Crew *crew, Subset *subset, bool refill)
{
	group_by_cluster(subset, refill);
	run_step(crew, &batchivf_average_job, subset, subset,
			 (subset->k + TASK_CLUSTERS - 1) / TASK_CLUSTERS, 0);
}

/* Lloyd's algorithm (1982), seeded with the first k rows. */
static void
cluster(Crew *crew, Subset *subset)
{
	for (int c = 0; c < subset->k; c++)
		memcpy(subset->centroids + (Size) c * subset->dims, member_row(subset, c % subset->count),
			   sizeof(float) * subset->dims);
	for (int pass = 0; pass < LOCAL_PASSES; pass++)
	{
		assign_to_nearest(crew, subset);
		move_to_means(crew, subset, true);
	}
}

/*
 * Divide lists among the clusters, in lots of "lot": one each, then each next to the most crowded.
 * Fills in "shares".
 */
static void
share_out(Subset *all, int lists, int lot)
{
	const int32 *starts = all->starts;
	int32 *given = all->shares + 1;
	int left = lists / lot;

	for (int r = 0; r < all->k; r++)
	{
		given[r] = starts[r + 1] > starts[r];
		left -= given[r];
	}
	for (; left > 0; left--)
	{
		int crowded = 0;

		CHECK_FOR_INTERRUPTS();
		for (int r = 1; r < all->k; r++)
			if ((starts[r + 1] - starts[r]) / (given[r] + 0.5) >
				(starts[crowded + 1] - starts[crowded]) / (given[crowded] + 0.5))
				crowded = r;
		given[crowded]++;
	}
	all->shares[0] = 0;
	for (int r = 0; r < all->k; r++)
		given[r] = all->shares[r] + given[r] * lot;
}

/* Split one cluster into its share of the centroids. */
static void
split_cluster(void *state, int r)
{
	const Subset *all = state;
	Subset part = {.rows = all->rows,
				   .members = all->grouped + all->starts[r],
				   .centroids = all->centroids + (Size) all->shares[r] * all->dims,
				   .dims = all->dims,
				   .count = all->starts[r + 1] - all->starts[r],
				   .k = all->shares[r + 1] - all->shares[r]};

	if (part.k == 0)
		return;
	part.clusters = palloc(sizeof(int32) * part.count);
	part.grouped = palloc(sizeof(int32) * part.count);
	part.starts = palloc(sizeof(int32) * (part.k + 1));
	cluster(NULL, &part);
}

CREW_JOB(batchivf_split_job, Subset, SUBSET_POINTERS, .task = split_cluster);

/* Fill in the centroids and, for two levels, the centre of each block's region. */
static void
cluster_by_region(Crew *crew, const Subset *all)
{
	Size dims = all->dims;
	int lot = all->regions != NULL ? KERNEL_ROWS : 1;
	Subset top = *all;
	float *centers;

	top.k = all->regions != NULL ? all->k / (3 * KERNEL_ROWS) : (int) sqrt(all->k);
	top.centroids = centers = crew_alloc(crew, sizeof(float) * top.k * dims);
	top.count = Min(all->count, top.k * ROWS_TO_PLACE_A_REGION);
	cluster(crew, &top);
	top.count = all->count;
	assign_to_nearest(crew, &top);
	group_by_cluster(&top, false);
	share_out(&top, all->k, lot);

	top.centroids = all->centroids;
	run_step(crew, &batchivf_split_job, &top, &top, top.k, 40 * LOCAL_PASSES);
	for (int r = 0; all->regions != NULL && r < top.k; r++)
		for (Size block = top.shares[r] / lot; block < (Size) top.shares[r + 1] / lot; block++)
			memcpy(all->regions + block * dims, centers + r * dims, sizeof(float) * dims);
	crew_free(crew, centers);
}

/* Move each row to the nearest of its nearby centroids, unless its present one is nearer. */
static void
assign_among_nearby(void *state, int task)
{
	const Subset *all = state;
	Size dims = all->dims;

	for (int i = task * TASK_ROWS; i < Min((task + 1) * TASK_ROWS, all->count); i++)
	{
		const int32 *nearby = all->nearby + (Size) i * all->nearby_count;
		const float *row = member_row(all, i);
		int home = all->clusters[i];
		float lowest = kernels()->l2_sum(row, all->centroids + home * dims, all->dims);

		for (int r = 0; r < all->nearby_count; r++)
		{
			float square =
				nearby[r] == home
					? INFINITY
					: kernels()->l2_sum(row, all->centroids + nearby[r] * dims, all->dims);

			all->clusters[i] = square < lowest ? nearby[r] : all->clusters[i];
			lowest = square < lowest ? square : lowest;
		}
	}
}

CREW_JOB(batchivf_reassign_job, Subset, SUBSET_POINTERS, .task = assign_among_nearby);

static void
refine_globally(Crew *crew, Subset *all)
{
	all->nearby_count = Min(NEARBY_CENTROIDS, all->k);
	all->nearby = crew_alloc(crew, sizeof(int32) * all->nearby_count * all->count);
	assign_to_nearest(crew, all);
	for (Size i = 0; i < (Size) all->count; i++)
		all->clusters[i] = all->nearby[i * all->nearby_count];
	for (int pass = 0; pass < GLOBAL_PASSES; pass++)
	{
		run_step(crew, &batchivf_reassign_job, all, all, row_tasks(all), 16 * NEARBY_CENTROIDS);

		/* With two levels, a centroid must stay in its region. */
		move_to_means(crew, all, all->regions == NULL);
	}
	crew_free(crew, all->nearby);
	all->nearby = NULL;
}

/* Room for clustering all rows into up to so many lists.  Free it by its "centroids". */
static Subset
allocate_subset(Crew *crew, const float *rows, int count, int dims, int lists)
{
	Size floats = (Size) (lists + lists / KERNEL_ROWS) * dims;
	Subset all = {.rows = rows, .dims = dims, .count = count, .k = lists};

	all.centroids =
		crew_alloc(crew, sizeof(float) * floats + sizeof(int32) * 2 * ((Size) count + lists + 1));
	all.regions = lists > ONE_LEVEL_LISTS ? all.centroids + (Size) lists * dims : NULL;
	all.clusters = (int32 *) (all.centroids + floats);
	all.grouped = all.clusters + count;
	all.starts = all.grouped + count;
	all.shares = all.starts + lists + 1;
	return all;
}

CoarseQuantizer *
coarse_train(const float *rows, int count, int dims, int lists, Crew *crew)
{
	Subset all = allocate_subset(crew, rows, count, dims, lists);
	CoarseQuantizer *coarse;

	cluster_by_region(crew, &all);
	refine_globally(crew, &all);
	coarse = coarse_create(all.centroids, lists, dims, all.regions);
	crew_free(crew, all.centroids);
	return coarse;
}
