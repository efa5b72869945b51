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
 * Regrouping starts from the old lists in place of regions, as in SPFresh (Xu et
 * al., 2023): it drops the emptiest, splits the fullest, and leaves the other
 * centroids where they are.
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

/* Judgements, as shares of a list's fair size: it is merged, may be merged, or wants splitting. */
#define EMPTIED 0.125
#define SMALL 0.5
#define CROWDED 2.0

/* The change in a list's rows that frees its centroid. */
#define DISTURBED 0.1

#define HALVING_PASSES 3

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
	int32 *origins; /* in a regrouping: not negative for a centroid that must not move */
	int dims;
	int count;
	int k;
	int nearby_count;
} Subset;

#define SUBSET_POINTERS 10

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

static int
cluster_tasks(const Subset *subset)
{
	return (subset->k + TASK_CLUSTERS - 1) / TASK_CLUSTERS;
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

/* Move each centroid to the mean of its rows; one without rows stays where it is. */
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

		if (size == 0 || (subset->origins != NULL && subset->origins[c] >= 0))
			continue;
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
		group_by_cluster(subset, true);
		run_step(crew, &batchivf_average_job, subset, subset, cluster_tasks(subset), 0);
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

	if (part.k == 0 || (part.k == 1 && all->origins != NULL))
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
assign_among_nearby(const Subset *all, int task)
{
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

/* Let a centroid move if its list has gained or lost a notable share of the rows that it had. */
static void
release_disturbed(Subset *all)
{
	group_by_cluster(all, false);
	for (int c = 0; c < all->k; c++)
	{
		if (abs(all->starts[c + 1] - all->starts[c] - all->shares[c]) > DISTURBED * all->shares[c])
			all->origins[c] = -1;
	}
}

/* A pass has three stages: tasks that move rows, one that groups them, and tasks that average. */
static int
tasks_in_a_pass(const Subset *all)
{
	return row_tasks(all) + 1 + cluster_tasks(all);
}

static int
start_of_stage(const void *all, int task)
{
	int place = task % tasks_in_a_pass(all);

	return task - place + (place < row_tasks(all) ? 0 : Min(place, row_tasks(all) + 1));
}

static void
refine_in_part(void *state, int task)
{
	Subset *all = state;
	int place = task % tasks_in_a_pass(all);

	if (place < row_tasks(all))
		assign_among_nearby(all, place);
	else if (place > row_tasks(all))
		average_clusters(all, place - row_tasks(all) - 1);
	else
	{
		if (task == place && all->origins != NULL)
			release_disturbed(all);

		/* With two levels, a centroid must stay in its region. */
		group_by_cluster(all, all->regions == NULL && all->origins == NULL);
	}
}

CREW_JOB(batchivf_refine_job, Subset, SUBSET_POINTERS, .task = refine_in_part,
		 .stage_start = start_of_stage);

/* In a regrouping, "shares" has the rows that each list had before. */
static void
refine_globally(Crew *crew, Subset *all)
{
	all->nearby_count = Min(NEARBY_CENTROIDS, all->k);
	all->nearby = crew_alloc(crew, sizeof(int32) * all->nearby_count * all->count);
	assign_to_nearest(crew, all);
	for (Size i = 0; i < (Size) all->count; i++)
		all->clusters[i] = all->nearby[i * all->nearby_count];
	run_step(crew, &batchivf_refine_job, all, all, GLOBAL_PASSES * tasks_in_a_pass(all),
			 16 * NEARBY_CENTROIDS);
	crew_free(crew, all->nearby);
	all->nearby = NULL;
}

/* Room for clustering all rows into up to so many lists.  Free it by its "centroids". */
static Subset
allocate_subset(Crew *crew, const float *rows, int count, int dims, int lists)
{
	Size floats = (Size) (lists + lists / KERNEL_ROWS) * dims;
	Subset all = {.rows = rows, .dims = dims, .count = count, .k = lists};

	all.centroids = crew_alloc(
		crew, sizeof(float) * floats + sizeof(int32) * (2 * (Size) count + 3 * ((Size) lists + 1)));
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

typedef struct Ranked
{
	float key;
	int32 list;
} Ranked;

static int
compare_ranked(const void *left, const void *right)
{
	const Ranked *a = left;
	const Ranked *b = right;

	return a->key != b->key ? (a->key > b->key ? 1 : -1) : a->list - b->list;
}

int
coarse_choose_merges(const ListState *states, int old_lists, int lists, bool *merged)
{
	Ranked *smallest = palloc(sizeof(Ranked) * old_lists);
	double fair = 0;
	double wanted = 0; /* the further lists that crowded ones need */
	int left = old_lists;

	for (int l = 0; l < old_lists; l++)
	{
		fair += states[l].rows / lists;
		merged[l] = false;
	}

	/* A list that has not changed is as small as k-means wanted it, so it comes late. */
	for (int l = 0; l < old_lists; l++)
	{
		smallest[l] = (Ranked){(float) (states[l].rows + (states[l].changed ? 0 : fair)), l};
		wanted += states[l].rows > CROWDED * fair ? states[l].rows / fair - CROWDED : 0;
	}
	qsort(smallest, old_lists, sizeof(Ranked), compare_ranked);
	for (const Ranked *next = smallest; left > 1; next++, left--)
	{
		if (next->key >= (left + wanted > lists ? SMALL : EMPTIED) * fair && left <= lists &&
			(left <= ONE_LEVEL_LISTS || left % KERNEL_ROWS == 0))
			break;
		merged[next->list] = true;
	}
	pfree(smallest);
	return old_lists - left;
}

static void
mean_of(const Subset *all, const Ranked *lists, int count, float *restrict mean)
{
	memset(mean, 0, sizeof(float) * all->dims);
	for (int i = 0; i < count; i++)
	{
		const float *centroid = all->centroids + (Size) lists[i].list * all->dims;

		for (int d = 0; d < all->dims; d++)
			mean[d] += centroid[d] / (float) count;
	}
}

/* Order whole blocks of centroids so that each block is compact.  "poles" is room for two. */
static void
halve(const Subset *all, Ranked *lists, int count, float *poles)
{
	int half = count / KERNEL_ROWS / 2 * KERNEL_ROWS;
	Size dims = all->dims;

	for (int pass = 0; half > 0 && pass < HALVING_PASSES; pass++)
	{
		CHECK_FOR_INTERRUPTS();
		mean_of(all, lists, half, poles);
		mean_of(all, lists + half, count - half, poles + dims);
		kernels()->shift_and_scale(poles + dims, poles, 1, all->dims, poles);
		for (int i = 0; i < count; i++)
			lists[i].key =
				kernels()->dot_sum(all->centroids + lists[i].list * dims, poles, all->dims);
		qsort(lists, count, sizeof(Ranked), compare_ranked);
	}
	if (half == 0)
		return;
	halve(all, lists, half, poles);
	halve(all, lists + half, count - half, poles);
}

static void
permute(void *elements, Size size, const Ranked *order, int count)
{
	char *before = memcpy(palloc(size * count), elements, size * count);

	for (int i = 0; i < count; i++)
		memcpy((char *) elements + i * size, before + order[i].list * size, size);
	pfree(before);
}

/* For two levels: renumber the lists into compact blocks, each the whole of a region. */
static void
form_regions(Subset *all)
{
	Ranked *order;
	float *poles;

	if (all->regions == NULL)
		return;
	order = palloc(sizeof(Ranked) * all->k);
	poles = palloc(sizeof(float) * 2 * all->dims);
	for (int l = 0; l < all->k; l++)
		order[l].list = l;
	halve(all, order, all->k, poles);
	for (Size block = 0; block < (Size) all->k / KERNEL_ROWS; block++)
		mean_of(all, order + block * KERNEL_ROWS, KERNEL_ROWS, all->regions + block * all->dims);
	permute(all->centroids, sizeof(float) * all->dims, order, all->k);
	permute(all->origins, sizeof(int32), order, all->k);
	permute(all->shares, sizeof(int32), order, all->k);
	pfree(order);
	pfree(poles);
}

/* The old lists that are not merged, with the rows grouped by the nearest of those. */
static Subset
keep_lists(const CoarseQuantizer *old, const bool *merged, int lists, const Subset *all, Crew *crew)
{
	Subset kept = allocate_subset(crew, all->rows, all->count, all->dims, lists);

	kept.origins = kept.shares + lists + 1;
	for (int l = 0, c = 0; c < lists; l++)
	{
		if (merged[l])
			continue;
		coarse_centroid(old, l, kept.centroids + (Size) c * kept.dims);
		kept.origins[c++] = l;
	}
	form_regions(&kept);
	kept.nearby = kept.clusters;
	kept.nearby_count = 1;
	assign_to_nearest(crew, &kept);
	group_by_cluster(&kept, false);
	return kept;
}

CoarseQuantizer *
coarse_regroup(const CoarseQuantizer *old, const ListState *states, const bool *merged,
			   const float *rows, int count, Regrouping *regrouping, Crew *crew)
{
	Size dims = coarse_dims(old);
	Subset all = allocate_subset(crew, rows, count, (int) dims, regrouping->lists);
	Subset kept = keep_lists(old, merged, coarse_lists(old) - regrouping->merged, &all, crew);
	Subset splitting = kept;
	CoarseQuantizer *coarse;

	all.origins = all.shares + all.k + 1;
	share_out(&kept, all.k, 1);
	for (int c = 0; c < kept.k; c++)
	{
		int parts = kept.shares[c + 1] - kept.shares[c];

		regrouping->split += parts > 1;
		regrouping->merged += parts == 0;
		for (int l = kept.shares[c]; l < kept.shares[c + 1]; l++)
		{
			memcpy(all.centroids + l * dims, kept.centroids + c * dims, sizeof(float) * dims);
			all.origins[l] = parts > 1 || states[kept.origins[c]].drifted ? -1 : kept.origins[c];
			all.shares[l] = kept.starts[c + 1] - kept.starts[c];
		}
	}
	splitting.centroids = all.centroids;
	run_step(crew, &batchivf_split_job, &splitting, &splitting, kept.k, 2 * LOCAL_PASSES);
	crew_free(crew, kept.centroids);

	form_regions(&all);
	refine_globally(crew, &all);
	coarse = coarse_create(all.centroids, all.k, all.dims, all.regions);
	for (int l = 0; l < all.k; l++)
	{
		regrouping->origins[l] = all.origins[l];
		if (all.origins[l] >= 0)
			coarse_copy_centroid(coarse, l, old, all.origins[l]);
	}
	crew_free(crew, all.centroids);
	return coarse;
}
