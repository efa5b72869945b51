/*
 * completion.c
 *	  What is known only when all rows have been seen: the lists' sizes and radii, each
 *	  neighbour's place among a query's lists, and which neighbours are siblings.
 */
#include "postgres.h"

#include "calibration/calibrator.h"
#include "kernels/select.h"
#include "model/codes.h"

#define K_FOR_OPTIMISM 10

/* A held-out row's group has drawn a centroid towards it, and that is not so for a new group. */
#define GROUPS_ALLOWANCE 0.7

static void
complete_sample(Calibrator *calibrator, int t, int s, const float *scores)
{
	SampleQuery *sample = &samples_of(calibrator, t)[s];

	calibrator_sort_sample(calibrator, t, s);
	for (int i = 0; i < sample->count; i++)
	{
		TrueNeighbor *neighbor = &sample->neighbors[i];
		float score = scores[neighbor->list];

		neighbor->slope =
			list_bound_slope(calibrator->model, score, calibrator->result.radii[neighbor->list]);
		if (calibrator->model->codec == NULL)
			neighbor->estimate = neighbor->key;
		else
		{
			neighbor->estimate += score;
			neighbor->error *= codes_error(calibrator->model->transform, calibrator->model->codec,
										   &calibrator->scans[t].table, score);
		}
	}
}

static void
complete_query(void *arg, int t, float *scores, const int32 *lists, int count)
{
	for (int s = 0; s < SAMPLES_OF_A_QUERY; s++)
		complete_sample(arg, t, s, scores);
}

/* Returns whether most of the held-out rows are in groups. */
static bool
drop_siblings(Calibrator *calibrator)
{
	int held_out = calibrator->held_out_count;
	NearRows *near = palloc(sizeof(NearRows) * held_out);
	double list_size = 0;
	bool grouped;

	for (int l = 0; l < calibrator->model->lists; l++)
		list_size += calibrator->list_sizes[l] / calibrator->model->lists;
	for (int t = 0; t < held_out; t++)
	{
		const SampleQuery *sample = samples_of(calibrator, t);

		near[t].count = Min(sample->count, SHALLOW_NEIGHBORS);
		near[t].squares = palloc(sizeof(float) * near[t].count);
		for (int i = 0; i < near[t].count; i++)
			near[t].squares[i] = sample->neighbors[i].apart;
	}
	grouped = siblings_find(near, held_out, list_size);
	for (int t = 0; t < held_out * SAMPLES_OF_A_QUERY; t++)
	{
		SampleQuery *sample = &calibrator->samples[t];
		int kept = 0;

		for (int i = 0; i < sample->count; i++)
			if (sample->neighbors[i].apart > near[t / SAMPLES_OF_A_QUERY].reach)
				sample->neighbors[kept++] = sample->neighbors[i];
		sample->count = kept;
	}
	return grouped;
}

/* The median of the pruning cosines that would reach the samples' nearest neighbours. */
static float
fit_optimism(const Calibrator *calibrator)
{
	int samples = calibrator->count * SAMPLES_OF_A_QUERY;
	float *cosines = palloc(sizeof(float) * samples * K_FOR_OPTIMISM);
	int count = 0;

	for (int s = 0; s < samples && pretransform_is_ip(calibrator->model->transform); s++)
	{
		const TrueNeighbor *neighbors = calibrator->samples[s].neighbors;
		int k = Min(K_FOR_OPTIMISM, calibrator->samples[s].count);

		for (int i = 0; i < k; i++)
			cosines[count++] =
				(neighbors[i].slope.top - neighbors[k - 1].key) * neighbors[i].slope.rate;
	}
	return count > 0 ? Min(Max(select_nth(cosines, count, (count + 1) / 2), 0), 1) : 0;
}

static void
rank_lists(void *arg, int t, float *scores, const int32 *lists, int count)
{
	Calibrator *calibrator = arg;
	SampleQuery *samples = samples_of(calibrator, t);

	profile_lists(calibrator->model, &calibrator->result, (ListScores){scores, lists, count}, count,
				  calibrator->scratch, calibrator->positions, &calibrator->scans[t].profile);
	for (int rank = 0; rank < count; rank++)
		calibrator->ranks[calibrator->positions[rank]] = rank;
	for (int s = 0; s < SAMPLES_OF_A_QUERY; s++)
		for (int i = 0; i < samples[s].count; i++)
		{
			TrueNeighbor *neighbor = &samples[s].neighbors[i];

			neighbor->list_rank = calibrator->ranks[neighbor->list];
			neighbor->priority =
				list_priority(&calibrator->result, neighbor->list, scores[neighbor->list]);
		}
}

/* Each list's radius.  The median counts as one more row, for lists with few or none. */
static float *
list_radii(const Calibrator *calibrator)
{
	int lists = calibrator->model->lists;
	float *radii = palloc(sizeof(float) * lists);
	double typical = 1;
	int filled = 0;

	for (int l = 0; l < lists; l++)
		if (calibrator->list_sizes[l] > 1)
			radii[filled++] = (float) (calibrator->list_squares[l] / calibrator->list_sizes[l]);
	if (filled > 0)
		typical = fmax(select_nth(radii, filled, (filled + 1) / 2), 1e-12);
	for (int l = 0; l < lists; l++)
		radii[l] =
			(float) sqrt((calibrator->list_squares[l] + typical) / (calibrator->list_sizes[l] + 1));
	return radii;
}

/*
 * Each list's share of the mean size.  An empty one may yet be filled, so all
 * count a little more.
 */
static float *
relative_sizes(const Calibrator *calibrator)
{
	int lists = calibrator->model->lists;
	float *sizes = palloc(sizeof(float) * lists);
	double mean = 1;

	for (int l = 0; l < lists; l++)
		mean += calibrator->list_sizes[l] / lists;
	for (int l = 0; l < lists; l++)
		sizes[l] = (float) (0.125 + 0.875 * calibrator->list_sizes[l] / mean);
	return sizes;
}

char *
calibrator_finish(Calibrator *calibrator, Size *size)
{
	MemoryContext caller = MemoryContextSwitchTo(calibrator->context);
	const Model *model = calibrator->model;
	int starts[] = {0, calibrator->first_leader, calibrator->held_out_count, calibrator->count};
	SampleSet sets[SAMPLE_SETS];
	double allowance;
	Calibration *calibration = &calibrator->result;
	bool inner_product = pretransform_is_ip(model->transform);
	char *stored;

	calibration->radii = list_radii(calibrator);
	calibration->sizes = relative_sizes(calibrator);
	coarse_score(model->coarse, calibrator->routed, calibrator->count, inner_product, model->lists,
				 complete_query, calibrator);
	allowance = drop_siblings(calibrator) ? GROUPS_ALLOWANCE : 1;
	calibration->optimism = fit_optimism(calibrator);
	coarse_score(model->coarse, calibrator->routed, calibrator->count, inner_product, model->lists,
				 rank_lists, calibrator);
	for (int s = 0; s < SAMPLE_SETS; s++)
		sets[s] = (SampleSet){samples_of(calibrator, starts[s]),
							  (starts[s + 1] - starts[s]) * SAMPLES_OF_A_QUERY};
	fit_operating_points(model, sets, allowance, calibration);

	MemoryContextSwitchTo(caller);
	stored = calibration_save(model, calibration, size);
	MemoryContextDelete(calibrator->context);
	return stored;
}
