/*
 * maxsim.h
 *	  Searching an index whose rows have several vectors each.
 */
#ifndef BATCHIVF_MAXSIM_H
#define BATCHIVF_MAXSIM_H

#include "search/batch.h"

/* maxsim.c: the method that searches an index in this space; NULL unless that is maxsim. */
extern const SearchMethod *maxsim_method_for(const Space *space);

/* maxsim_candidates.c */

/* How widely each query vector searches. */
typedef struct SearchWidth
{
	int depth;	  /* entries that each query vector keeps */
	int widening; /* multiplies the probes */
} SearchWidth;

/* The rows that a query's vectors met, as row numbers, by descending gain. */
typedef struct CandidateRows
{
	uint64 *rows;
	float *gains; /* see maxsim_candidates.c; a row that was not met has 0 */
	int count;
} CandidateRows;

/* Find some queries' candidates.  The filter plays no part, so a mask cannot change them. */
extern void maxsim_generate_candidates(const Batch *batch, const int32 *numbers, int count,
									   SearchWidth width, CandidateRows *candidates);

/* maxsim_termination.c */

/* A regression of the true distances of the candidates so far on their gains.  Starts zeroed. */
typedef struct DistanceFit
{
	double count;
	double mean_gain;
	double mean_distance;
	double gain_squares; /* these three are sums of products of deviations */
	double distance_squares;
	double products;
} DistanceFit;

extern void distance_fit_add(DistanceFit *fit, double gain, double distance);

/*
 * How many candidates must be examined so that, among the rest and the rows not met, at
 * most "allowed" are expected within a distance.  If no number will do, the result exceeds
 * their count.
 */
extern int distance_fit_depth(const DistanceFit *fit, const CandidateRows *candidates,
							  double unmet_rows, double distance, double allowed);

#endif
