/*
 * fit.c
 *	  From sample queries and their true neighbours to operating points.
 *
 * No search is run.  A true neighbour's "need" is the least value of a
 * parameter that would have found it, and the parameter becomes a quantile of
 * the needs.  The constants here are judgements; tests check the recall that
 * results.
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"

#include "calibration/fit.h"
#include "kernels/kernels.h"
#include "kernels/select.h"

/*
 * The pruning cosine is fitted as if the first probes missed this many times too many
 * neighbours.  Otherwise they would find nearly all, and leave nothing to fit it on.
 */
#define FIRST_PROBES_SLACK 2.5

/* At least this share of the allowed misses is held back for the sampling error of a batch. */
#define SPARE_MISSES 0.15

#define LEAST_MARGIN 0.5f
#define LEAST_HEADROOM 0.3f
#define MOST_HEADROOM 4.0f

/* The needs of each sample's k nearest neighbours; sample t has values[starts[t] ..]. */
typedef struct Needs
{
	float *values;
	int *starts;
	int samples;
} Needs;

typedef struct Fit
{
	float margin;
	float first_probes;
	Needs needs;
} Fit;

typedef void (*NeedsOfSample)(const Fit *fit, const SampleQuery *sample, int k, float *values);

/* Fill fit->needs for one parameter, and return how many there are. */
static int
gather_needs(Fit *fit, const SampleSet *set, int k, NeedsOfSample needs_of)
{
	Needs *needs = &fit->needs;
	int total = 0;

	CHECK_FOR_INTERRUPTS();
	needs->samples = 0;
	for (int t = 0; t < set->count; t++)
	{
		const SampleQuery *sample = &set->samples[t];

		if (sample->filter != FILTER_NONE || sample->count == 0 ||
			(k >= sample->count && !sample->deep))
			continue;
		needs->starts[needs->samples++] = total;
		needs_of(fit, sample, Min(k, sample->count), needs->values + total);
		total += Min(k, sample->count);
	}
	needs->starts[needs->samples] = total;
	return total;
}

/* The least value, from 0 up, that leaves at most this share of the needs unmet. */
static float
quantile(const Needs *needs, double missed)
{
	int total = needs->starts[needs->samples];

	return fmaxf(0, select_nth(needs->values, total, total - (int) (Max(missed, 0) * total)));
}

/* A quantile that allows for sampling error, estimated from how the samples' misses differ. */
static float
cautious_quantile(const Needs *needs, double missed)
{
	float value = quantile(needs, missed);
	double squares = 0;

	for (int t = 0; t < needs->samples; t++)
	{
		int count = needs->starts[t + 1] - needs->starts[t];
		int met = kernels()->count_at_most(needs->values + needs->starts[t], count, value);

		squares += pow((double) (count - met) / count - missed, 2);
	}
	missed -= Max(CONFIDENCE * sqrt(squares) / needs->samples, SPARE_MISSES * missed);

	/* If the sample is too small to vouch for the target, go beyond all of it. */
	if (missed * needs->starts[needs->samples] < 1)
		return quantile(needs, 0) * 1.05f;
	return quantile(needs, missed);
}

static void
probes_needed(const Fit *fit, const SampleQuery *sample, int k, float *values)
{
	for (int i = 0; i < k; i++)
		values[i] = (float) sample->neighbors[i].list_rank + 1;
}

/* The margin that keeps each neighbour's score below the key of the (k + 1)-th row. */
static void
margins_needed(const Fit *fit, const SampleQuery *sample, int k, float *values)
{
	for (int i = 0; i < k; i++)
		values[i] = k < sample->count
						? neighbor_margin(&sample->neighbors[i], sample->neighbors[k].key)
						: 0;
}

/* The key of the k-th row in the first probes, or failing that a lower one. */
static float
key_after_first_probes(const SampleQuery *sample, int k, float probes)
{
	int i = 0;

	for (; i < sample->count - 1; i++)
		if ((float) sample->neighbors[i].list_rank < probes && --k == 0)
			break;
	return sample->neighbors[i].key;
}

/*
 * The pruning cosine that gets each neighbour's list probed: 0 within the first probes.
 * Up to three times as many, it must beat the k-th key that those found; then the true
 * one.
 */
static void
cosines_needed(const Fit *fit, const SampleQuery *sample, int k, float *values)
{
	float probes = fit->first_probes;
	float keys[2] = {key_after_first_probes(sample, k, probes), sample->neighbors[k - 1].key};
	static const float counts[2] = {0, 1};

	/* Table lookups stand in for branches, which would be mispredicted. */
	for (int i = 0; i < k; i++)
	{
		const TrueNeighbor *neighbor = &sample->neighbors[i];
		float rank = neighbor->list_rank;

		values[i] = (neighbor->slope.top - keys[rank >= 3 * probes]) * counts[rank >= probes] *
					neighbor->slope.rate;
	}
}

/* What is left of the allowed misses once the margin has had its share. */
static double
misses_left(Fit *fit, const SampleSet *set, int k, double missed)
{
	int total = gather_needs(fit, set, k, margins_needed);
	int kept = kernels()->count_at_most(fit->needs.values, total, fit->margin);

	return Max(0, missed - (double) (total - kept) / Max(total, 1));
}

static float
least_sufficient(Fit *fit, const SampleSet *set, int k, double missed, NeedsOfSample needs_of)
{
	missed = misses_left(fit, set, k, missed);
	return gather_needs(fit, set, k, needs_of) > 0 ? cautious_quantile(&fit->needs, missed) : 0;
}

/* How many rows have a score below the k-th key, for all but the worst few samples. */
static float
depth_for(Fit *fit, const SampleSet *set, int k)
{
	float *depths = fit->needs.values;
	int count = 0;

	for (int t = 0; t < set->count; t++)
	{
		const SampleQuery *sample = &set->samples[t];
		int within = 0;

		if (sample->filter != FILTER_NONE || !sample->deep || sample->count == 0)
			continue;
		for (int i = 0; i < sample->count; i++)
			within += sample->neighbors[i].estimate - fit->margin * sample->neighbors[i].error <=
					  sample->neighbors[Min(k, sample->count) - 1].key;

		/* If nearly all the neighbours kept are within, then more that were not kept are too. */
		depths[count++] = (float) (within > sample->count * 0.8 ? within * 3 : within);
	}
	return count > 0 ? select_nth(depths, count, count - count / 64) : 0;
}

/* The least headroom that leaves fewer than k upper bounds below the k-th key in 98% of samples. */
static float
headroom_for(Fit *fit, const SampleSet *set, int k)
{
	float *headrooms = palloc(sizeof(float) * set->count);
	float *gaps = fit->needs.values;
	float headroom = 0;
	int count = 0;

	for (int t = 0; t < set->count; t++)
	{
		const SampleQuery *sample = &set->samples[t];

		if (sample->filter != FILTER_NONE || sample->count <= k)
			continue;
		for (int i = 0; i < sample->count; i++)
			gaps[i] = (sample->neighbors[i].estimate - sample->neighbors[k - 1].key) /
					  fmaxf(sample->neighbors[i].error, 1e-20f);
		headrooms[count++] = -select_nth(gaps, sample->count, k);
	}
	if (count > 0)
		headroom = select_nth(headrooms, count, count - count / 50);
	pfree(headrooms);
	return fminf(fmaxf(headroom, 0) + LEAST_HEADROOM, MOST_HEADROOM);
}

/* The margin for k.  Few neighbours make a noisy quantile, so it is at least that for k = 10. */
static float
margin_needed(Fit *fit, const SampleSet *set, int k, double missed)
{
	float margin = k < 10 ? margin_needed(fit, set, 10, missed) : LEAST_MARGIN;

	if (gather_needs(fit, set, k, margins_needed) == 0)
		return margin;
	return fmaxf(margin, quantile(&fit->needs, missed * ESTIMATES_SHARE));
}

/*
 * A pruning cosine that also holds under filters.  One that keeps rows at random acts as a
 * larger k; one that goes with position can also leave nothing in the first probes.
 */
static float
pruning_cosine_for(Fit *fit, const SampleSet *set, int level, double missed)
{
	float pruning_cosine;

	fit->first_probes = 0;
	pruning_cosine =
		least_sufficient(fit, set, calibrated_ks[CALIBRATED_KS - 1], missed, cosines_needed);
	if (gather_needs(fit, set, calibrated_ks[level], probes_needed) > 0)
		fit->first_probes = quantile(&fit->needs, Min(0.6, missed * FIRST_PROBES_SLACK));
	for (int c = level; c < CALIBRATED_KS; c++)
		pruning_cosine = fmaxf(
			pruning_cosine, least_sufficient(fit, set, calibrated_ks[c], missed, cosines_needed));
	return pruning_cosine;
}

static OperatingPoint
fit_operating_point(Fit *fit, const SampleSet *sets, int level, double missed)
{
	int k = calibrated_ks[level];
	OperatingPoint point = {.probes = 1, .depth = (float) k};

	for (int s = 0; s < SAMPLE_SETS; s++)
		point.margin = fmaxf(point.margin, margin_needed(fit, &sets[s], k, missed));
	fit->margin = point.margin;
	for (int s = 0; s < SAMPLE_SETS; s++)
	{
		point.probes =
			fmaxf(point.probes, least_sufficient(fit, &sets[s], k, missed, probes_needed));
		point.pruning_cosine =
			fmaxf(point.pruning_cosine, pruning_cosine_for(fit, &sets[s], level, missed));
		point.headroom = fmaxf(point.headroom, headroom_for(fit, &sets[s], k));
		point.depth = fmaxf(point.depth, depth_for(fit, &sets[s], k));
	}
	return point;
}

void
fit_operating_points(const Model *model, const SampleSet *sets, double allowance,
					 Calibration *calibration)
{
	Fit fit = {0};
	Size neighbors = 0;
	int samples = 0;

	for (int s = 0; s < SAMPLE_SETS; s++)
	{
		samples += sets[s].count;
		for (int t = 0; t < sets[s].count; t++)
			neighbors += sets[s].samples[t].count;
	}
	fit.needs.values = palloc(sizeof(float) * neighbors);
	fit.needs.starts = palloc(sizeof(int) * (samples + 1));
	for (int c = 0; c < CALIBRATED_KS; c++)
	{
		for (int r = 0; r < CALIBRATED_RECALLS; r++)
			calibration->operating_points[c][r] =
				neighbors > 0
					? fit_operating_point(&fit, sets, c, allowance * (1 - calibrated_recalls[r]))
					: operating_point_default(model, calibrated_ks[c]);
	}
	pfree(fit.needs.values);
	pfree(fit.needs.starts);
	if (neighbors > 0)
		fit_termination(model, sets, allowance, calibration);
}
