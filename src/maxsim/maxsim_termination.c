/*
 * maxsim_termination.c
 *	  Early termination: how many near rows a maxsim search has yet to meet.
 *
 * Each query fits its reranked rows' true distances by a straight line in their
 * gains.  The sums are updated as by Welford (1962).  The first candidates alone
 * would say little of the many with low gains, so rows are sampled from all over
 * the order too.  The constants here are judgements.
 */
#include "postgres.h"

#include "maxsim/maxsim_state.h"

#define FEWEST_TO_FIT 8

/*
 * An entry in a list that was not probed makes its row much nearer than its gain says.  So errors
 * are taken to have a heavy tail: about that of Student's t, with these degrees of freedom.
 */
#define TAIL_FREEDOM 60

/* The sampled rows' own errors count, if they are larger, against so many of the usual size. */
#define USUAL_ERRORS 48

/* Candidates are judged in stretches, each this much longer than all before it. */
#define STRETCH 0.125

static void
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

void
maxsim_observe(Stage *stage, double gain, double distance, bool sampled)
{
	distance_fit_add(&stage->fit, gain, distance);
	if (sampled)
	{
		SampledRow *row = palloc(sizeof(SampledRow));

		*row = (SampledRow){gain, distance};
		stage->samples = lappend(stage->samples, row);
	}
}

typedef struct Line
{
	const DistanceFit *fit;
	double slope;
	double variance; /* of a row about it */
	double freedom;
} Line;

static double
line_at(const Line *line, double gain)
{
	return line->fit->mean_distance + line->slope * (gain - line->fit->mean_gain);
}

/* The sampled rows' squared errors, if those on the far side mirrored those on the near side. */
static double
near_errors(const Line *line, const List *samples)
{
	double squares = 0;
	ListCell *cell;

	foreach (cell, samples)
	{
		const SampledRow *row = lfirst(cell);
		double error = Min(row->distance - line_at(line, row->gain), 0);

		squares += 2 * error * error;
	}
	return squares;
}

static Line
fit_line(const Stage *stage, double strictness)
{
	const DistanceFit *fit = &stage->fit;
	Line line = {fit, .freedom = Min(fit->count - 2, TAIL_FREEDOM / strictness)};
	double usual;

	if (fit->gain_squares > 0)
		line.slope = Min(0, fit->products / fit->gain_squares);
	usual = Max(0, fit->distance_squares - line.slope * fit->products) / (fit->count - 2);
	line.variance = Max(usual, (near_errors(&line, stage->samples) + USUAL_ERRORS * usual) /
								   (list_length(stage->samples) + USUAL_ERRORS));
	return line;
}

/* The chance that a row with this gain is within the distance.  The line itself is in doubt too. */
static double
chance_of(const Line *line, double gain, double distance)
{
	const DistanceFit *fit = line->fit;
	double gap = line_at(line, gain) - distance;
	double doubt = 1 + 1 / fit->count +
				   (fit->gain_squares > 0 ? pow(gain - fit->mean_gain, 2) / fit->gain_squares : 0);
	double deviations;

	if (!(line->variance > 0))
		return gap > 0 ? 0 : 1;
	deviations = sqrt(line->freedom * log1p(gap * gap / (line->variance * doubt * line->freedom)));
	return erfc(copysign(deviations, gap) * M_SQRT1_2) / 2;
}

int
maxsim_depth_needed(const Maxsim *maxsim, const Stage *stage, double distance, double allowed)
{
	const CandidateRows *candidates = &stage->candidates;
	int depth = candidates->count;
	Line line;

	if (stage->fit.count < FEWEST_TO_FIT)
		return depth + 1;
	line = fit_line(stage, maxsim->strictness);
	allowed -= Max(0, maxsim->rows - depth) * chance_of(&line, 0, distance);
	if (!(allowed >= 0))
		return depth + 1;
	while (depth > stage->examined)
	{
		int start = Max(stage->examined, (int) (depth / (1 + STRETCH)));

		allowed -=
			(depth - start) * chance_of(&line, candidates->gains[(start + depth) / 2], distance);
		if (!(allowed >= 0))
			break;
		depth = start;
	}
	return depth;
}
