/*
 * fit.h
 *	  From sample queries and their true neighbours to a table of efforts.
 */
#ifndef BATCHIVF_FIT_H
#define BATCHIVF_FIT_H

#include "model/effort.h"

/* A true neighbour of a sample query, as a search would meet it. */
typedef struct Sighting
{
	float key;
	float estimate;
	float error; /* the estimate's standard error; 0 if there are no codes */
	uint16 list;
	uint16 list_rank; /* from 0 */
	Descent descent;  /* of its list */
} Sighting;

typedef struct Trial
{
	Sighting *sightings; /* nearest first */
	int count;
	bool deep; /* whether it looked for enough neighbours to serve every k */
} Trial;

typedef struct TrialSet
{
	const Trial *trials;
	int count;
} TrialSet;

/* Fill in efforts that meet each recall on each of the sets. */
extern void fit_efforts(const Model *model, const TrialSet *sets, int set_count,
						Calibration *calibration);

#endif
