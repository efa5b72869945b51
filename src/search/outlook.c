/*
 * outlook.c
 *	  Predicting how many near rows a maxsim search has yet to meet.
 *
 * True distances are fitted by a straight line in the credit, with normal
 * errors, for each query from its own reranked rows.
 */
#include "postgres.h"

#include "search/maxsim.h"

#define FEWEST_TO_FIT 8

/* Beyond this many standard errors, a chance counts as none. */
#define NO_CHANCE 7

void
outlook_add(Outlook *outlook, double credit, double distance)
{
	double credit_gap = credit - outlook->mean_credit;
	double distance_gap = distance - outlook->mean_distance;

	outlook->count++;
	outlook->mean_credit += credit_gap / outlook->count;
	outlook->mean_distance += distance_gap / outlook->count;
	outlook->credit_squares += credit_gap * (credit - outlook->mean_credit);
	outlook->distance_squares += distance_gap * (distance - outlook->mean_distance);
	outlook->products += credit_gap * (distance - outlook->mean_distance);
}

typedef struct Line
{
	double gap_at_zero; /* how far beyond the distance a row without credit is expected */
	double slope;
	double error;
} Line;

static double
chance_of(const Line *line, double credit)
{
	double gap = line->gap_at_zero + line->slope * credit;

	if (gap > NO_CHANCE * line->error)
		return 0;
	return line->error > 0 ? erfc(gap / line->error * M_SQRT1_2) / 2 : 1;
}

int
outlook_depth(const Outlook *outlook, const Nominees *nominees, double unmet_rows, double distance,
			  double allowed)
{
	int depth = nominees->count;
	Line line = {0};

	if (outlook->count < FEWEST_TO_FIT)
		return depth + 1;
	if (outlook->credit_squares > 0)
		line.slope = Min(0, outlook->products / outlook->credit_squares);
	line.gap_at_zero = outlook->mean_distance - line.slope * outlook->mean_credit - distance;
	line.error = sqrt(Max(0, outlook->distance_squares - line.slope * outlook->products) /
					  (outlook->count - 2));

	allowed -= unmet_rows * chance_of(&line, 0);
	for (; depth > 0 && allowed >= 0; depth--)
		allowed -= chance_of(&line, nominees->credits[depth - 1]);
	return allowed < 0 ? depth + 1 : 0;
}
