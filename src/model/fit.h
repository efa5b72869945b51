/*
 * fit.h
 *	  From sample queries and their true neighbours to operating points.
 */
#ifndef BATCHIVF_FIT_H
#define BATCHIVF_FIT_H

#include "model/operating_point.h"

/* A true neighbour of a sample query, as a search would meet it. */
typedef struct TrueNeighbor
{
	float key;
	float estimate;
	float error; /* the estimate's standard error; 0 if there are no codes */
	uint16 list;
	uint16 list_rank; /* from 0 */
	BoundSlope slope; /* of its list */
} TrueNeighbor;

typedef struct SampleQuery
{
	TrueNeighbor *neighbors; /* nearest first */
	int count;
	bool deep; /* whether it kept enough neighbours to serve every k */
} SampleQuery;

typedef struct SampleSet
{
	const SampleQuery *samples;
	int count;
} SampleSet;

/* Fill in operating points that meet each recall on each of the sets. */
extern void fit_operating_points(const Model *model, const SampleSet *sets, int set_count,
								 Calibration *calibration);

#endif
