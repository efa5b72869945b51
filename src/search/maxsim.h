/*
 * maxsim.h
 *	  Searching an index whose rows have several vectors each.
 */
#ifndef BATCHIVF_MAXSIM_H
#define BATCHIVF_MAXSIM_H

#include "search/batch.h"

/* maxsim.c; returns false if the search was abandoned. */
extern bool maxsim_search(Batch *batch, Answer *answers);
extern double maxsim_bytes_per_query(const GenerationView *view, const SearchOptions *options,
									 const Vectors *query);

/* nominate.c */

/* How widely each query vector searches. */
typedef struct Canvass
{
	int depth;	  /* entries that each query vector keeps */
	int widening; /* multiplies the probes */
} Canvass;

/* The rows that a query's vectors met, as row numbers, the most promising first. */
typedef struct Nominees
{
	uint64 *rows;
	float *credits; /* how promising; a row that was not met has 0 */
	int count;
} Nominees;

/* The filter plays no part, so the result is the same with a mask or without. */
extern void nominate_rows(const Batch *batch, const int32 *numbers, int count, Canvass canvass,
						  Nominees *nominees);

/* outlook.c */

/* How the true distances of the nominees examined so far go with their credits.  Starts zeroed. */
typedef struct Outlook
{
	double count;
	double mean_credit;
	double mean_distance;
	double credit_squares; /* these three are sums of products of deviations */
	double distance_squares;
	double products;
} Outlook;

extern void outlook_add(Outlook *outlook, double credit, double distance);

/*
 * How many nominees must be examined so that, among the rest and the rows not
 * met, at most "allowed" are expected within a distance.  If no number will
 * do, the result exceeds their count.
 */
extern int outlook_depth(const Outlook *outlook, const Nominees *nominees, double unmet_rows,
						 double distance, double allowed);

#endif
