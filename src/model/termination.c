/*
 * termination.c
 *	  Shells of lists, and the risk of stopping.  The constants here are judgements.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"

#include "kernels/kernels.h"
#include "kernels/select.h"
#include "model/termination.h"

/* Only so many shells beyond the last one probed are weighed: about four times its lists. */
#define SHELLS_AHEAD 6

/* Beyond this many standard deviations a weight stops falling, and so stays above zero. */
#define FURTHEST_COSINE 200

/* The powers of the cube root of 2, rounded. */
static const int32 shell_ends[SHELLS] = {
	1,		2,		3,		4,		5,		6,		8,		10,		13,		16,		20,	   25,
	32,		40,		51,		64,		81,		102,	128,	161,	203,	256,	323,   406,
	512,	645,	813,	1024,	1290,	1625,	2048,	2580,	3251,	4096,	5161,  6502,
	8192,	10321,	13004,	16384,	20643,	26008,	32768,	41285,	52016,	65536,	82570, 104032,
	131072, 165140, 208064, 262144, 330281, 416128, 524288, 660561, 832255, 1048576};

StaticAssertDecl(MAX_LISTS == 1048576, "the shells must hold every list");

int
shell_of(int rank)
{
	int shell = rank < 8 ? Min(rank, 6) : 3 * pg_leftmost_one_pos32(rank) - 2;

	Assert(rank >= 0 && rank < MAX_LISTS);
	return shell + (shell_ends[shell] <= rank) + (shell_ends[shell + 1] <= rank);
}

int
shell_end(int shell)
{
	return shell < 0 ? 0 : shell_ends[Min(shell, SHELLS - 1)];
}

int
profile_horizon(int probed, int lists)
{
	return Min(shell_end(shell_of(probed - 1) + SHELLS_AHEAD), lists);
}

static inline int
compare_positions(int32 a, int32 b, const float *scores)
{
	if (scores[a] != scores[b])
		return scores[a] < scores[b] ? -1 : 1;
	return (a > b) - (a < b);
}

#define ST_SORT sort_positions
#define ST_ELEMENT_TYPE int32
#define ST_COMPARE(a, b, scores) compare_positions(*(a), *(b), scores)
#define ST_COMPARE_ARG_TYPE const float
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

/* Only inner products have optimism, and they score every list. */
const float *
list_priorities(const Calibration *calibration, ListScores scored, float *room)
{
	if (calibration->optimism == 0)
		return scored.scores;
	Assert(scored.lists == NULL);
	for (int i = 0; i < scored.count; i++)
		room[i] = list_priority(calibration, i, scored.scores[i]);
	return room;
}

void
profile_lists(const Model *model, const Calibration *calibration, ListScores scored, int wanted,
			  float *scratch, int32 *order, ListProfile *profile)
{
	const float *priorities = list_priorities(calibration, scored, scratch + scored.count);

	select_smallest(priorities, scored.count, wanted, scratch, order);
	if (!select_sort(order, wanted, priorities))
		sort_positions(order, wanted, priorities);

	profile->lists = model->lists;
	profile->ranked = wanted;
	for (int shell = 0, rank = 0; rank < wanted; shell++)
	{
		double size = 0;
		float first = priorities[order[rank]];
		double radii = 0;
		BoundSlope slope;

		for (; rank < Min(shell_end(shell), wanted); rank++)
		{
			int list = scored.lists ? scored.lists[order[rank]] : order[rank];

			size += calibration->sizes[list];
			radii += (double) calibration->sizes[list] * calibration->radii[list];
		}
		slope = list_bound_slope(model, first + calibration->optimism * (float) (radii / size),
								 (float) (radii / size));
		profile->rows[shell] = (float) size;
		profile->priorities[shell] = first;
		profile->tops[shell] = slope.top;
		profile->rates[shell] = slope.rate;
	}
}

/* About exp(-z * z / 2), as the power of a fraction, which has a slightly heavier tail. */
static inline double
weight_of_a_row(float z)
{
	float clamped = Min(Max(z, 0), FURTHEST_COSINE);
	double weight = 1 / (1 + clamped * clamped / 128);

	for (int i = 0; i < 6; i++)
		weight *= weight;
	return weight;
}

/*
 * Of the weight of a shell that gave results, the part beyond them: half, at
 * their own lists' rate.
 */
static double
weight_after_results(const ListProfile *profile, float spread, const Progress *progress, int shell)
{
	float further =
		progress->priorities[shell] / (float) progress->found[shell] - profile->priorities[shell];
	float cosine = profile_cosine(profile, shell, progress->key - Max(further, 0));

	return profile->rows[shell] / 2 * weight_of_a_row(cosine / spread);
}

Outlook
outlook_for(const ListProfile *profile, float spread, const Progress *progress)
{
	int horizon = profile_horizon(progress->probed, profile->lists);
	int last = shell_of(progress->probed - 1);
	int shells = shell_of(horizon - 1) + 1;
	double left[LONGEST_STEP] = {0};
	double total = 0;
	double at_results = 0;
	int64 results = 0;
	Outlook outlook = {0};

	Assert(horizon <= profile->ranked);
	if (progress->key == INFINITY && progress->probed < profile->lists)
		return (Outlook){0, {INFINITY, INFINITY, INFINITY}};
	for (int shell = shells - 1; shell >= 0; shell--)
	{
		int end = Min(shell_end(shell), horizon);
		double weight = profile->rows[shell] *
						weight_of_a_row(profile_cosine(profile, shell, progress->key) / spread);

		if (shell >= last && shell < last + LONGEST_STEP)
			left[shell - last] = total + weight * (shell == last ? end - progress->probed : 0) /
											 (end - shell_end(shell - 1));
		if (progress->found[shell] > 0)
			at_results += progress->found[shell] *
						  log(total + weight_after_results(profile, spread, progress, shell));
		results += progress->found[shell];
		total += weight;
	}

	/* The geometric mean of the weight beyond each result. */
	outlook.weight = (float) log(total);
	at_results = results > 0 ? at_results / (double) results : outlook.weight - 1;
	for (int step = 0; step < LONGEST_STEP; step++)
		outlook.shares[step] = left[step] > 0 ? (float) (log(left[step]) - at_results) : -INFINITY;
	return outlook;
}
