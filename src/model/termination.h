/*
 * termination.h
 *	  Early termination: a query's own estimate of what it would miss by
 *	  probing no more lists.
 *
 * A query's lists, nearest first, fall into shells, each about a quarter larger
 * than the last.  A row of a shell beats the k-th found only if the angle at its
 * centroid, between it and the query, is small enough.  Taking that angle's
 * cosine to be about normal gives each shell a weight: its expected rows within
 * the k-th distance.  The risk of stopping is the weight of the lists not yet
 * probed, as a share of the weight that lies beyond the lists where the results
 * were found.
 *
 * A share does not depend on how many rows pass a filter.  If the rows that pass
 * lie away from the query, the results come from outer shells and the share is
 * of less, so the search goes further.  Searches and calibration both use this.
 */
#ifndef BATCHIVF_TERMINATION_H
#define BATCHIVF_TERMINATION_H

#include "model/operating_point.h"

/* Enough for MAX_LISTS. */
#define SHELLS 58

/* The most shells that one probe set adds, which doubles the lists probed. */
#define LONGEST_STEP 3

/* The shell of the list at a rank, both from 0; and how many lists lie up to a shell's end. */
extern int shell_of(int rank);
extern int shell_end(int shell);

/* How far a query lies from its nearest lists. */
typedef struct ListProfile
{
	int lists;	/* in the model */
	int ranked; /* how many of them this describes */

	/*
	 * Each shell's rows, and the BoundSlope of a list that has their mean radius and ranks
	 * first among them.  A mean score could fall in the gap between two clusters.
	 */
	float rows[SHELLS];
	float priorities[SHELLS];
	float tops[SHELLS];
	float rates[SHELLS];
} ListProfile;

/* A query's scores, as a ListScoreVisitor gets them. */
typedef struct ListScores
{
	const float *scores;
	const int32 *lists;
	int count;
} ListScores;

/* What ranks a list, lowest first. */
static inline float
list_priority(const Calibration *calibration, int list, float score)
{
	return score - calibration->optimism * calibration->radii[list];
}

/* The same for many: their scores, or else values that are put in "room". */
extern const float *list_priorities(const Calibration *calibration, ListScores scored, float *room);

/*
 * Leave the positions of the "wanted" first lists in "order", by rank, and describe them.
 * "order" has room for count + SELECT_SLACK, and "scratch" for twice count.
 */
extern void profile_lists(const Model *model, const Calibration *calibration, ListScores scored,
						  int wanted, float *scratch, int32 *order, ListProfile *profile);

/* How many lists a profile must describe, for a query that has probed so many. */
extern int profile_horizon(int probed, int lists);

/* The cosine at which a row of a shell would have this key. */
static inline float
profile_cosine(const ListProfile *profile, int shell, float key)
{
	return (profile->tops[shell] - key) * profile->rates[shell];
}

/* What a query has found so far. */
typedef struct Progress
{
	int probed;
	float key;				  /* of the k-th result; infinite if there are fewer */
	int32 found[SHELLS];	  /* how many results each shell gave */
	float priorities[SHELLS]; /* and the sum of their lists' priorities */
} Progress;

static inline void
progress_add(Progress *progress, int shell, float priority)
{
	progress->found[shell]++;
	progress->priorities[shell] += priority;
}

/* Logarithms: of the whole weight, and of the share left now and after one or two more shells. */
typedef struct Outlook
{
	float weight;
	float shares[LONGEST_STEP];
} Outlook;

extern Outlook outlook_for(const ListProfile *profile, float spread, const Progress *progress);

/* The logarithm of the risk of stopping after so many more shells. */
static inline float
outlook_risk(const Outlook *outlook, float growth, int step)
{
	return outlook->shares[step] + growth * outlook->weight;
}

/* How many more shells it takes to bring the risk within a limit, up to LONGEST_STEP. */
static inline int
outlook_step(const Outlook *outlook, float growth, float limit)
{
	int step = 0;

	for (int i = 0; i < LONGEST_STEP; i++)
		step += outlook_risk(outlook, growth, i) > limit;
	return step;
}

#endif
