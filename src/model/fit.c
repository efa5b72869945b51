/*
 * fit.c
 *	  From sample queries and their true neighbours to a table of efforts.
 *
 * No search is run.  For each true neighbour we work out the least value of a
 * parameter that would have found it, and take a quantile of those.
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"

#include "kernels/kernels.h"
#include "kernels/select.h"
#include "model/fit.h"

/* The share of the allowed misses that may be lost to estimates. */
#define ESTIMATES_SHARE 0.25

/*
 * The reach is fitted as if the first probes missed this many times too much.
 * It then has real work to do on the sample, and so holds under filters.
 */
#define FIRST_PROBES_SLACK 2.5

/* Standard errors by which the sample must beat the target: for its own luck, and a batch's. */
#define CONFIDENCE 3.0

/* However sure the sample is, this share of the misses is spared for the luck of a batch. */
#define SPARE_MISSES 0.15

#define LEAST_MARGIN 0.5f
#define LEAST_HEADROOM 0.3f
#define MOST_HEADROOM 4.0f

/* What the k nearest neighbours of each trial need; trial t has values[starts[t] ..]. */
typedef struct Needs
{
	float *values;
	int *starts;
	int trials;
} Needs;

typedef struct Fit
{
	float margin;
	float first_probes;
	Needs needs;
} Fit;

typedef void (*NeedsOfTrial)(const Fit *fit, const Trial *trial, int k, float *values);

/* Returns the number of values. */
static int
gather_needs(Fit *fit, const TrialSet *set, int k, NeedsOfTrial needs_of)
{
	Needs *needs = &fit->needs;
	int total = 0;

	CHECK_FOR_INTERRUPTS();
	needs->trials = 0;
	for (int t = 0; t < set->count; t++)
	{
		const Trial *trial = &set->trials[t];

		if (trial->count == 0 || (k >= trial->count && !trial->deep))
			continue;
		needs->starts[needs->trials++] = total;
		needs_of(fit, trial, Min(k, trial->count), needs->values + total);
		total += Min(k, trial->count);
	}
	needs->starts[needs->trials] = total;
	return total;
}

/* The least value, from 0 up, that leaves at most this share of the needs unmet. */
static float
quantile(const Needs *needs, double missed)
{
	int total = needs->starts[needs->trials];

	return fmaxf(0, select_nth(needs->values, total, total - (int) (Max(missed, 0) * total)));
}

/* The same, allowing for the error of a sample whose trials differ as these do. */
static float
cautious_quantile(const Needs *needs, double missed)
{
	float value = quantile(needs, missed);
	double squares = 0;

	for (int t = 0; t < needs->trials; t++)
	{
		int count = needs->starts[t + 1] - needs->starts[t];
		int met = kernels()->count_at_most(needs->values + needs->starts[t], count, value);

		squares += pow((double) (count - met) / count - missed, 2);
	}
	missed -= Max(CONFIDENCE * sqrt(squares) / needs->trials, SPARE_MISSES * missed);

	/* If the sample is too small to vouch for the target, go beyond all of it. */
	if (missed * needs->starts[needs->trials] < 1)
		return quantile(needs, 0) * 1.05f;
	return quantile(needs, missed);
}

static void
probes_needed(const Fit *fit, const Trial *trial, int k, float *values)
{
	for (int i = 0; i < k; i++)
		values[i] = (float) trial->sightings[i].list_rank + 1;
}

/* A neighbour is lost if its score puts it behind the first row that is not one. */
static void
margins_needed(const Fit *fit, const Trial *trial, int k, float *values)
{
	for (int i = 0; i < k; i++)
	{
		const Sighting *sighting = &trial->sightings[i];

		values[i] = k < trial->count && sighting->error > 0
						? (sighting->estimate - trial->sightings[k].key) / sighting->error
						: 0;
	}
}

/* The key of the k-th row in the first probes, or failing that a lower one. */
static float
key_after_first_probes(const Trial *trial, int k, float probes)
{
	int i = 0;

	for (; i < trial->count - 1; i++)
		if ((float) trial->sightings[i].list_rank < probes && --k == 0)
			break;
	return trial->sightings[i].key;
}

/* A list that comes soon after the first probes is judged by what those found. */
static void
reaches_needed(const Fit *fit, const Trial *trial, int k, float *values)
{
	float probes = fit->first_probes;
	float keys[2] = {key_after_first_probes(trial, k, probes), trial->sightings[k - 1].key};
	static const float counts[2] = {0, 1};

	/* Table lookups stand in for branches, which would be mispredicted. */
	for (int i = 0; i < k; i++)
	{
		const Sighting *sighting = &trial->sightings[i];
		float rank = sighting->list_rank;

		values[i] = (sighting->descent.top - keys[rank >= 3 * probes]) * counts[rank >= probes] *
					sighting->descent.rate;
	}
}

/* What is left of the allowed misses once the margin has had its share. */
static double
misses_left(Fit *fit, const TrialSet *set, int k, double missed)
{
	int total = gather_needs(fit, set, k, margins_needed);
	int kept = kernels()->count_at_most(fit->needs.values, total, fit->margin);

	return Max(0, missed - (double) (total - kept) / Max(total, 1));
}

static float
least_sufficient(Fit *fit, const TrialSet *set, int k, double missed, NeedsOfTrial needs_of)
{
	missed = misses_left(fit, set, k, missed);
	return gather_needs(fit, set, k, needs_of) > 0 ? cautious_quantile(&fit->needs, missed) : 0;
}

/* How many rows score within the k-th key, for all but the worst few trials. */
static float
depth_for(Fit *fit, const TrialSet *set, int k)
{
	float *depths = fit->needs.values;
	int count = 0;

	for (int t = 0; t < set->count; t++)
	{
		const Trial *trial = &set->trials[t];
		int within = 0;

		if (!trial->deep || trial->count == 0)
			continue;
		for (int i = 0; i < trial->count; i++)
			within += trial->sightings[i].estimate - fit->margin * trial->sightings[i].error <=
					  trial->sightings[Min(k, trial->count) - 1].key;

		/* Nearly all that were seen means more that were not. */
		depths[count++] = (float) (within > trial->count * 0.8 ? within * 3 : within);
	}
	return count > 0 ? select_nth(depths, count, count - count / 64) : 0;
}

/* The least headroom that leaves fewer than k ceilings below the k-th key, for nearly every trial.
 */
static float
headroom_for(Fit *fit, const TrialSet *set, int k)
{
	float *headrooms = palloc(sizeof(float) * set->count);
	float *gaps = fit->needs.values;
	float headroom = 0;
	int count = 0;

	for (int t = 0; t < set->count; t++)
	{
		const Trial *trial = &set->trials[t];

		if (trial->count <= k)
			continue;
		for (int i = 0; i < trial->count; i++)
			gaps[i] = (trial->sightings[i].estimate - trial->sightings[k - 1].key) /
					  fmaxf(trial->sightings[i].error, 1e-20f);
		headrooms[count++] = -select_nth(gaps, trial->count, k);
	}
	if (count > 0)
		headroom = select_nth(headrooms, count, count - count / 50);
	pfree(headrooms);
	return fminf(fmaxf(headroom, 0) + LEAST_HEADROOM, MOST_HEADROOM);
}

/* Few neighbours make a noisy quantile, so small values of k borrow from 10. */
static float
margin_needed(Fit *fit, const TrialSet *set, int k, double missed)
{
	float margin = k < 10 ? margin_needed(fit, set, 10, missed) : LEAST_MARGIN;

	if (gather_needs(fit, set, k, margins_needed) == 0)
		return margin;
	return fmaxf(margin, quantile(&fit->needs, missed * ESTIMATES_SHARE));
}

/*
 * A filter that keeps rows at random makes k look larger.  One that is tied to
 * position can also leave nothing in the first probes.
 */
static float
reach_needed(Fit *fit, const TrialSet *set, int level, double missed)
{
	float reach;

	fit->first_probes = 0;
	reach = least_sufficient(fit, set, effort_counts[EFFORT_COUNTS - 1], missed, reaches_needed);
	if (gather_needs(fit, set, effort_counts[level], probes_needed) > 0)
		fit->first_probes = quantile(&fit->needs, Min(0.6, missed * FIRST_PROBES_SLACK));
	for (int c = level; c < EFFORT_COUNTS; c++)
		reach = fmaxf(reach, least_sufficient(fit, set, effort_counts[c], missed, reaches_needed));
	return reach;
}

static Effort
fit_effort(Fit *fit, const TrialSet *sets, int set_count, int level, double missed)
{
	int k = effort_counts[level];
	Effort effort = {.probes = 1, .depth = (float) k};

	for (int s = 0; s < set_count; s++)
		effort.margin = fmaxf(effort.margin, margin_needed(fit, &sets[s], k, missed));
	fit->margin = effort.margin;
	for (int s = 0; s < set_count; s++)
	{
		effort.probes =
			fmaxf(effort.probes, least_sufficient(fit, &sets[s], k, missed, probes_needed));
		effort.reach = fmaxf(effort.reach, reach_needed(fit, &sets[s], level, missed));
		effort.headroom = fmaxf(effort.headroom, headroom_for(fit, &sets[s], k));
		effort.depth = fmaxf(effort.depth, depth_for(fit, &sets[s], k));
	}
	return effort;
}

void
fit_efforts(const Model *model, const TrialSet *sets, int set_count, Calibration *calibration)
{
	Fit fit = {0};
	Size sightings = 0;
	int trials = 0;

	for (int s = 0; s < set_count; s++)
	{
		trials += sets[s].count;
		for (int t = 0; t < sets[s].count; t++)
			sightings += sets[s].trials[t].count;
	}
	fit.needs.values = palloc(sizeof(float) * sightings);
	fit.needs.starts = palloc(sizeof(int) * (trials + 1));
	for (int c = 0; c < EFFORT_COUNTS; c++)
	{
		for (int r = 0; r < EFFORT_RECALLS; r++)
			calibration->efforts[c][r] =
				sightings > 0 ? fit_effort(&fit, sets, set_count, c, 1 - effort_recalls[r])
							  : effort_unmeasured(model, effort_counts[c]);
	}
	pfree(fit.needs.values);
	pfree(fit.needs.starts);
}
