/*
 * fit.h
 *	  From sample queries and their true neighbours to operating points.
 */
#ifndef BATCHIVF_FIT_H
#define BATCHIVF_FIT_H

#include "calibration/calibration.h"
#include "model/termination.h"

/* The share of the allowed misses that may be lost to estimates. */
#define ESTIMATES_SHARE 0.25

/* Standard errors by which a sample must beat the target, for its own luck and a batch's. */
#define CONFIDENCE 3.0

/* A true neighbour of a sample query, as a search would meet it. */
typedef struct TrueNeighbor
{
	float key;
	float estimate;
	float error; /* the estimate's standard error; 0 if there are no codes */
	uint32 list;
	uint32 list_rank; /* from 0 */
	BoundSlope slope; /* of its list */
	float priority;	  /* likewise */
	float apart;	  /* from the held-out row, as a squared distance */
	uint32 lot;		  /* a hash of its row, which breaks ties */
} TrueNeighbor;

/* The margin that keeps a neighbour's score below a key. */
static inline float
neighbor_margin(const TrueNeighbor *neighbor, float key)
{
	return neighbor->error > 0 ? (neighbor->estimate - key) / neighbor->error : 0;
}

/* Which rows count as a sample's neighbours. */
typedef enum SampleFilter
{
	FILTER_NONE,
	FILTER_RANDOM, /* a few, anywhere */
	FILTER_CLUMPS, /* those of a few lists, anywhere, and very few others */
	FILTER_REGION  /* all in one place, and ever fewer away from it, as the rows of a class lie */
} SampleFilter;

typedef struct SampleQuery
{
	SampleFilter filter;
	const ListProfile *profile;
	TrueNeighbor *neighbors; /* nearest first */
	int count;
	bool deep;		   /* whether it kept enough neighbours to serve every k */
	bool has_all_rows; /* no others pass its filter */
} SampleQuery;

typedef struct SampleSet
{
	const SampleQuery *samples;
	int count;
} SampleSet;

/* Held-out rows, the leaders of groups, and the user's queries. */
#define SAMPLE_SETS 3

/* Fill in operating points at which each set misses at most this share of what a recall allows. */
extern void fit_operating_points(const Model *model, const SampleSet *sets, double allowance,
								 Calibration *calibration);

/* fit_termination.c: add the risk model, and the fields of those points that go with it. */
extern void fit_termination(const Model *model, const SampleSet *sets, double allowance,
							Calibration *calibration);

#endif
