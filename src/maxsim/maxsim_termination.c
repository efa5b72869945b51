/*
 * maxsim_termination.c
 *	  Early termination: how many near rows a maxsim search has yet to meet.
 *
 * Each query fits its reranked rows' true distances by a straight line in their
 * gains, with normal errors.  The sums are updated as by Welford (1962).
 */
#include "postgres.h"

#include "maxsim/maxsim.h"

#define FEWEST_TO_FIT 8

/* Beyond this many standard errors, a chance counts as none. */
#define NO_CHANCE 7

void
distance_fit_add(DistanceFit *fit, double gain, double distance)
{
	double gain_gap = gain - fit->mean_gain;
	double distance_gap = distance - fit->mean_distance;

	fit->count++;
	fit->mean_gain += gain_gap / fit->count;
	fit->mean_distance += distance_gap / fit->count;
	fit->gain_squares += gain_gap * (gain - fit->mean_gain);
	fit->distance_squares += distance_gap * (distance - fit->mean_distance);
	fit->products += gain_gap * (distance - fit->mean_distance);
}

typedef struct Line
{
	double gap_at_zero; /* how far beyond the distance a row without gain is expected */
	double slope;
	double error;
} Line;

static double
chance_of(const Line *line, double gain)
{
	double gap = line->gap_at_zero + line->slope * gain;

	if (gap > NO_CHANCE * line->error)
		return 0;
	return line->error > 0 ? erfc(gap / line->error * M_SQRT1_2) / 2 : 1;
}

int
distance_fit_depth(const DistanceFit *fit, const CandidateRows *candidates, double unmet_rows,
				   double distance, double allowed)
{
	int depth = candidates->count;
	Line line = {0};

	if (fit->count < FEWEST_TO_FIT)
		return depth + 1;
	if (fit->gain_squares > 0)
		line.slope = Min(0, fit->products / fit->gain_squares);
	line.gap_at_zero = fit->mean_distance - line.slope * fit->mean_gain - distance;
	line.error =
		sqrt(Max(0, fit->distance_squares - line.slope * fit->products) / (fit->count - 2));

	allowed -= unmet_rows * chance_of(&line, 0);
	for (; depth > 0 && allowed >= 0; depth--)
		allowed -= chance_of(&line, candidates->gains[depth - 1]);
	return allowed < 0 ? depth + 1 : 0;
}
