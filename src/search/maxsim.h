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
	int count;
} Nominees;

/* The filter plays no part, so the result is the same with a mask or without. */
extern void nominate_rows(const Batch *batch, const int32 *numbers, int count, Canvass canvass,
						  Nominees *nominees);

#endif
