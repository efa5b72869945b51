/*
 * calibrator.h
 *	  A calibrator's state: calibrator.c collects the samples' neighbours, and
 *	  completion.c makes a calibration of them.
 */
#ifndef BATCHIVF_CALIBRATOR_H
#define BATCHIVF_CALIBRATOR_H

#include "calibration/fit.h"

#define SAMPLES_OF_A_QUERY 2
#define SHALLOW_NEIGHBORS 128 /* kept for most samples */
#define REGIONS 8

#define TILE_ROWS 256
#define TILE_BLOCKS (TILE_ROWS / BLOCK_ROWS)

/* A sample query's state while the rows stream past. */
typedef struct SampleScan
{
	uint64 own_row;
	const float *own_vector; /* transformed as a row; NULL if it can have no siblings */
	const float *given;		 /* under a direct metric: the query before its transform */
	KeyMap keys;
	QueryTable table;
	float limits[SAMPLES_OF_A_QUERY];	  /* only a key below this is of interest */
	uint32 last_lots[SAMPLES_OF_A_QUERY]; /* or equal to it, with a lower lot than this */
	const uint8 *grades;				  /* for FILTER_REGION */
	ListProfile profile;
} SampleScan;

struct Calibrator
{
	MemoryContext context;
	const Model *model;
	int first_leader;
	int held_out_count;
	int count;
	SampleQuery *samples; /* SAMPLES_OF_A_QUERY for each query */
	SampleScan *scans;
	float *queries;		 /* transformed */
	Int16Vector *points; /* those, rounded */
	Int16Vector *routed; /* and in the space of the model's centroids */

	double *list_squares;
	double *list_sizes;
	uint8 *grades[REGIONS]; /* of each list */
	Calibration result;

	/* The tile: the rows that are being compared with the samples now. */
	MemoryContext tile_context;
	int tile_rows;
	float *tile; /* transformed */
	const float *given;
	const uint64 *ids;
	const int32 *lists;
	uint32 lots[TILE_ROWS]; /* a random number for each row */
	uint8 *blocks[TILE_BLOCKS];
	int16 *panels[TILE_BLOCKS];
	const void *opened[TILE_BLOCKS];

	float *keys;
	int32 *positions;
	float *scratch;
	uint32 *ranks; /* of each list, for the query being completed */
};

static inline SampleQuery *
samples_of(const Calibrator *calibrator, int t)
{
	return calibrator->samples + (Size) t * SAMPLES_OF_A_QUERY;
}

/* Once all rows have been seen: cut sample s of query t to its neighbours, nearest first. */
extern void calibrator_sort_sample(Calibrator *calibrator, int t, int s);

#endif
