/*
 * fit_termination.c
 *	  Fitting the risk at which a query may stop.
 *
 * A trial is one sample query under one filter.  Its true neighbours and their
 * shells tell what it would have found after each probe set, so a search can be
 * replayed without scanning.  The limit is the highest at which the trials of
 * every kind of filter meet the recall.  The constants here are judgements;
 * tests check the recall that results.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"

#include "calibration/fit.h"
#include "kernels/kernels.h"
#include "kernels/select.h"

/* A filtered search starts with about this share of an unfiltered one's probes. */
#define FIRST_PROBES_SHARE 0.75

/* The share of queries like the sample that go beyond their first probes, with no filter. */
#define ALARMED_SHARE 0.03

/* Less than CONFIDENCE, since the worst of several kinds of trial decides, unless k is small. */
#define FILTERED_CONFIDENCE 2.0

/* At least this share of the allowed misses is held back for the sampling error of a batch. */
#define SPARE_MISSES 0.2

/* A region only stands for the filters that go with position, so it is allowed fewer misses. */
#define REGION_SHARE 0.8

/* Trials that are allowed fewer misses than this cannot vouch for a recall. */
#define FEWEST_MISSES 4

#define LOWEST_LIMIT (-60.0f)
#define HIGHEST_LIMIT 8.0f
#define BISECTIONS 12

/* The risk model is chosen at this k and recall. */
#define TYPICAL_LEVEL 2
#define TYPICAL_RECALL 3

/* Spreads are tried as shares of usual_cosine. */
static const float spreads[] = {0.2f, 0.28f, 0.4f, 0.56f, 0.8f};
static const float growths[] = {0.05f, 0.125f, 0.2f, 0.3f};

/* A kind of trial.  A sample's neighbours are dealt into parts, each of which is a trial. */
typedef struct Scenario
{
	SampleFilter filter;
	int parts;
	int parts_at_small_k; /* a trial has few neighbours then, so more trials are needed */
} Scenario;

static const Scenario scenarios[] = {{FILTER_NONE, 1, 1},
									 {FILTER_NONE, 6, 6},
									 {FILTER_RANDOM, 3, 4},
									 {FILTER_CLUMPS, 1, 4},
									 {FILTER_REGION, 1, 4}};

#define SCENARIOS ((int) lengthof(scenarios))
#define UNFILTERED 0

typedef struct TrialRow
{
	float key;
	float priority; /* of its list */
	uint32 rank : 24;
	uint32 shell : 8;
} TrialRow;

/* A trial's state after some probes. */
typedef struct Stage
{
	Outlook outlook;
	float missed; /* a share of its true neighbours */
	bool known;
} Stage;

typedef struct Trial
{
	const ListProfile *profile;
	TrialRow *rows; /* nearest first */
	int count;
	bool has_all_rows; /* no others pass the filter */
	bool ends_sample;  /* it is the last trial of its query */
	Stage *stages;	   /* at the end of each shell */
} Trial;

/* The trials of one scenario. */
typedef struct TrialSet
{
	const Scenario *scenario;
	Trial *trials;
	int count;
	int samples;
	float *margins; /* that each true neighbour needs */
	int neighbors;
} TrialSet;

typedef struct Replay
{
	int k;
	int lists;
	int shells;
	RiskModel risk;
	TrialSet sets[SAMPLE_SETS * SCENARIOS]; /* those that have any trials */
	int set_count;
} Replay;

/* What some trials came to.  Each query's share missed counts once. */
typedef struct Outcome
{
	double missed;
	double squares;
	double probes;
} Outcome;

static void
add_trial(const Replay *replay, TrialSet *set, const SampleQuery *sample, int part, int parts)
{
	int k = replay->k;
	int most = Min(sample->count, 4 * k + 12);
	Trial trial = {.profile = sample->profile, .rows = palloc(sizeof(TrialRow) * most)};
	const TrueNeighbor **nearest = palloc(sizeof(TrueNeighbor *) * most);
	uint32 seed = murmurhash32(set->samples + 1);

	for (int i = 0; i < sample->count && trial.count < most; i++)
	{
		if (parts > 1 && (int) (murmurhash32(seed + i) % parts) != part)
			continue;
		nearest[trial.count] = &sample->neighbors[i];
		trial.rows[trial.count++] =
			(TrialRow){sample->neighbors[i].key, sample->neighbors[i].priority,
					   sample->neighbors[i].list_rank, shell_of(sample->neighbors[i].list_rank)};
	}
	trial.has_all_rows = sample->has_all_rows && trial.count < 4 * k + 12;
	if (trial.count > k)
	{
		for (int i = 0; i < k; i++)
			set->margins[set->neighbors++] = neighbor_margin(nearest[i], nearest[k]->key);
		trial.stages = palloc0(sizeof(Stage) * replay->shells);
		set->trials[set->count++] = trial;
	}
	pfree(nearest);
}

static TrialSet
make_trials(const Replay *replay, const SampleSet *samples, const Scenario *scenario)
{
	int k = replay->k;
	int parts = k < 10 ? scenario->parts_at_small_k : scenario->parts;
	int used = Min(parts, k < 10 ? 4 : 2);
	TrialSet set = {.scenario = scenario, .trials = palloc(sizeof(Trial) * samples->count * used)};
	int neighbors = 0;

	for (int t = 0; t < samples->count; t++)
		neighbors += Min(samples->samples[t].count, k * used);
	set.margins = palloc(sizeof(float) * neighbors);
	for (int t = 0; t < samples->count; t++)
	{
		const SampleQuery *sample = &samples->samples[t];
		int fitting = Min(parts, Max(1, sample->count / (k + k / 2)));
		int before = set.count;

		if (sample->filter != scenario->filter ||
			(!sample->deep && sample->count < 2 * k * parts && !sample->has_all_rows))
			continue;
		for (int part = 0; part < Min(used, fitting); part++)
			add_trial(replay, &set, sample, part, fitting);
		if (set.count > before)
		{
			set.trials[set.count - 1].ends_sample = true;
			set.samples++;
		}
	}
	return set;
}

/* Where the k-th row found is beyond those that were kept, the last of them stands in. */
static Stage
stage_after(const Replay *replay, const Trial *trial, int probed)
{
	Progress progress = {.probed = probed};
	int found = 0;
	int missed = 0;

	for (int i = 0; i < trial->count && found < replay->k; i++)
	{
		progress.key = trial->rows[i].key;
		if (trial->rows[i].rank >= probed)
		{
			missed += i < replay->k;
			continue;
		}
		progress_add(&progress, trial->rows[i].shell, trial->rows[i].priority);
		found++;
	}
	if (found == 0 || (found < replay->k && trial->has_all_rows))
		progress.key = INFINITY;
	return (Stage){outlook_for(trial->profile, replay->risk.spread, &progress),
				   (float) missed / (float) replay->k, true};
}

/* The shell at whose end a trial stops, if it comes to the end of this one. */
static int
last_shell(const Replay *replay, const Trial *trial, int shell, float limit)
{
	for (;;)
	{
		Stage *stage;
		int step;

		shell = Min(shell, replay->shells - 1);
		stage = &trial->stages[shell];
		if (!stage->known)
			*stage = stage_after(replay, trial, Min(shell_end(shell), replay->lists));
		step = outlook_step(&stage->outlook, replay->risk.growth, limit);
		if (step == 0)
			return shell;
		shell += step;
	}
}

static void
add_outcome(Outcome *outcome, const TrialSet *set, double missed)
{
	outcome->missed += missed / set->samples;
	outcome->squares += missed * missed / set->samples;
}

/* Search as under a filter. */
static Outcome
replay_filtered(const Replay *replay, const TrialSet *set, const OperatingPoint *point)
{
	int first = shell_of((int) point->filtered_probes - 1);
	Outcome outcome = {0};
	double missed = 0;
	int parts = 0;

	CHECK_FOR_INTERRUPTS();
	for (const Trial *trial = set->trials; trial < set->trials + set->count; trial++)
	{
		int shell = last_shell(replay, trial, first, point->risk_limit);

		outcome.probes += Min(shell_end(shell), replay->lists);
		missed += trial->stages[shell].missed;
		parts++;
		if (!trial->ends_sample)
			continue;
		add_outcome(&outcome, set, missed / parts);
		missed = parts = 0;
	}
	return outcome;
}

/* Search as with no filter, and raise *alarm to a risk that few of the trials exceed. */
static Outcome
replay_unfiltered(const Replay *replay, const TrialSet *set, int probes, float limit, float *alarm)
{
	Stage *stages = palloc(sizeof(Stage) * set->count);
	float *risks = palloc(sizeof(float) * set->count);
	Outcome outcome = {0};

	CHECK_FOR_INTERRUPTS();
	for (int t = 0; t < set->count; t++)
	{
		stages[t] = stage_after(replay, &set->trials[t], probes);
		risks[t] = outlook_risk(&stages[t].outlook, replay->risk.growth, 0);
	}
	*alarm = fmaxf(
		*alarm, fminf(HIGHEST_LIMIT, select_nth(risks, set->count,
												set->count - (int) (ALARMED_SHARE * set->count))));
	for (int t = 0; t < set->count; t++)
	{
		const Trial *trial = &set->trials[t];
		int next =
			shell_of(probes - 1) + outlook_step(&stages[t].outlook, replay->risk.growth, limit);

		add_outcome(&outcome, set,
					risks[t] > *alarm ? trial->stages[last_shell(replay, trial, next, limit)].missed
									  : stages[t].missed);
	}
	pfree(stages);
	pfree(risks);
	return outcome;
}

/* What is left of the allowed misses once a margin has had its share. */
static double
misses_left(const TrialSet *set, float margin, double allowed)
{
	int kept = kernels()->count_at_most(set->margins, set->neighbors, margin);

	return Max(0, allowed - (double) (set->neighbors - kept) / set->neighbors);
}

static bool
is_within(Outcome outcome, const TrialSet *set, double allowed, double confidence)
{
	double error = sqrt(Max(outcome.squares - outcome.missed * outcome.missed, 0) / set->samples);

	return outcome.missed + Max(confidence * error, SPARE_MISSES * allowed) <= allowed;
}

/* Lower the point's limit until the set misses no more than it may. */
static void
satisfy(const Replay *replay, const TrialSet *set, double allowed, OperatingPoint *point)
{
	double confidence = replay->k < 10 ? CONFIDENCE : FILTERED_CONFIDENCE;
	float low = LOWEST_LIMIT;
	float high = point->risk_limit;

	allowed = misses_left(set, point->filtered_margin, allowed);
	if (set->scenario->filter == FILTER_REGION)
		allowed *= replay->k < 10 ? REGION_SHARE * REGION_SHARE : REGION_SHARE;
	if (is_within(replay_filtered(replay, set, point), set, allowed, confidence))
		return;
	for (int i = 0; i < BISECTIONS; i++)
	{
		point->risk_limit = (low + high) / 2;
		if (is_within(replay_filtered(replay, set, point), set, allowed, confidence))
			low = point->risk_limit;
		else
			high = point->risk_limit;
	}
	point->risk_limit = low;
}

/* Set the point's fields for filters.  Returns false if there are too few trials to be sure. */
static bool
fit_filtered(const Replay *replay, double allowed, OperatingPoint *point)
{
	int first = Max(1, (int) rint(point->probes * FIRST_PROBES_SHARE));
	const TrialSet *end = replay->sets + replay->set_count;
	bool sure = true;

	point->filtered_probes = (float) Min(shell_end(Max(shell_of(first) - 1, 0)), replay->lists);
	point->filtered_margin = point->margin;
	for (const TrialSet *set = replay->sets; set < end; set++)
		point->filtered_margin =
			fmaxf(point->filtered_margin,
				  select_nth(set->margins, set->neighbors,
							 set->neighbors - (int) (allowed * ESTIMATES_SHARE * set->neighbors)));
	point->risk_limit = replay->set_count > 0 ? HIGHEST_LIMIT : LOWEST_LIMIT;

	/* The last set is most often the hardest, and then one replay shows each other satisfied. */
	for (int s = replay->set_count - 1; s >= 0; s--)
	{
		satisfy(replay, &replay->sets[s], allowed, point);
		sure &= allowed * replay->sets[s].neighbors >= FEWEST_MISSES;
	}
	return sure;
}

/* Set the alarm, and take off the first probes as many as the alarmed queries make up for. */
static void
fit_unfiltered(const Replay *replay, double allowed, bool sure, OperatingPoint *point)
{
	int most = Min(operating_point_probes(point->probes), replay->lists);

	for (int probes = most; probes >= FIRST_PROBES_SHARE * most; probes -= 1 + most / 16)
	{
		float alarm = point->risk_limit;
		bool enough = sure;

		for (const TrialSet *set = replay->sets; set < replay->sets + replay->set_count; set++)
			if (set->scenario == &scenarios[UNFILTERED])
				enough &=
					is_within(replay_unfiltered(replay, set, probes, point->risk_limit, &alarm),
							  set, misses_left(set, point->margin, allowed), CONFIDENCE);
		if (enough || probes == most)
		{
			point->alarmed_probes = (float) probes;
			point->alarm = alarm;
		}
		if (!enough)
			return;
	}
}

/* Fit one k's operating points.  Where the trials are too few, go on as the limits began. */
static void
fit_level(const Replay *replay, double allowance, OperatingPoint *points)
{
	for (int r = 0; r < CALIBRATED_RECALLS; r++)
	{
		double allowed = allowance * (1 - calibrated_recalls[r]);
		bool sure = fit_filtered(replay, allowed, &points[r]);
		float most = r > 0 ? points[r - 1].risk_limit : HIGHEST_LIMIT;

		if (!sure && r > 1)
		{
			double span = log((1 - calibrated_recalls[r - 2]) / (1 - calibrated_recalls[r - 1]));
			double slope = (points[r - 2].risk_limit - points[r - 1].risk_limit) / span;

			most -= (float) (Min(Max(slope, 1.5), 4) *
							 log((1 - calibrated_recalls[r - 1]) / (1 - calibrated_recalls[r])));
		}
		points[r].risk_limit = Min(points[r].risk_limit, most);
		fit_unfiltered(replay, allowed, sure, &points[r]);
	}
}

/* The cosine that 95% of true neighbours stay under, with the mildest filter. */
static float
usual_cosine(const Replay *replay)
{
	const TrialSet *set = &replay->sets[Min(1, Max(replay->set_count - 1, 0))];
	float *cosines = palloc(sizeof(float) * set->neighbors);
	int count = 0;

	for (const Trial *trial = set->trials; trial < set->trials + set->count; trial++)
		for (int i = 0; i < replay->k; i++)
			cosines[count++] = profile_cosine(trial->profile, trial->rows[i].shell,
											  trial->rows[replay->k - 1].key);
	return count > 0 ? Min(Max(select_nth(cosines, count, count - count / 20), 0.02f), 1e6f) : 1;
}

static void
set_spread(Replay *replay, float spread)
{
	replay->risk.spread = spread;
	for (TrialSet *set = replay->sets; set < replay->sets + replay->set_count; set++)
		for (int t = 0; t < set->count; t++)
			memset(set->trials[t].stages, 0, sizeof(Stage) * replay->shells);
}

/* The model under which the scenarios take the fewest probes, by their geometric mean. */
static RiskModel
choose_risk_model(Replay *replay, OperatingPoint point)
{
	float cosine = usual_cosine(replay);
	double least = INFINITY;
	RiskModel best = {0};

	for (int i = 0; i < (int) (lengthof(spreads) * lengthof(growths)); i++)
	{
		double cost = 0;

		if (i % lengthof(growths) == 0)
			set_spread(replay, cosine * spreads[i / lengthof(growths)]);
		replay->risk.growth = growths[i % lengthof(growths)];
		fit_filtered(replay, 1 - calibrated_recalls[TYPICAL_RECALL], &point);
		for (TrialSet *set = replay->sets; set < replay->sets + replay->set_count; set++)
			cost += log(replay_filtered(replay, set, &point).probes);
		if (cost < least)
		{
			least = cost;
			best = replay->risk;
		}
	}
	return best;
}

static Replay
begin_replay(const Model *model, const SampleSet *sets, int level, RiskModel risk)
{
	Replay replay = {calibrated_ks[level], model->lists, shell_of(model->lists - 1) + 1, risk};

	for (int i = 0; i < (int) lengthof(replay.sets); i++)
	{
		TrialSet set = make_trials(&replay, &sets[i / SCENARIOS], &scenarios[i % SCENARIOS]);

		if (set.count > 0)
			replay.sets[replay.set_count++] = set;
	}
	return replay;
}

void
fit_termination(const Model *model, const SampleSet *sets, double allowance,
				Calibration *calibration)
{
	MemoryContext caller = enter_new_context("batchivf trials");
	Replay replay = begin_replay(model, sets, TYPICAL_LEVEL, (RiskModel){0});

	calibration->risk =
		choose_risk_model(&replay, calibration->operating_points[TYPICAL_LEVEL][TYPICAL_RECALL]);
	for (int level = 0; level < CALIBRATED_KS; level++)
	{
		MemoryContextReset(CurrentMemoryContext);
		replay = begin_replay(model, sets, level, calibration->risk);
		fit_level(&replay, allowance, calibration->operating_points[level]);
	}
	leave_context(caller);
}
