/*
 * sample_search.h
 *	  What a search would cost under a quantizer, judged before any row is coded.
 *
 * A few held-out rows stand in for queries.  Their neighbours among the training rows show how many
 * rows a search will scan, and how many lie within a quantizer's error of the tenth.
 */
#ifndef BATCHIVF_SAMPLE_SEARCH_H
#define BATCHIVF_SAMPLE_SEARCH_H

#include "model/model.h"

#define SAMPLE_QUERIES 64
StaticAssertDecl(SAMPLE_QUERIES <= MIN_TRAINING_ROWS / 4, "scouts are held-out rows");

#define NEIGHBORS 256
#define TYPICAL_K 10

typedef struct SampleSearch
{
	const Model *model;
	const ModelSpec *spec;
	float *queries; /* transformed, and in the model's space */
	float tails[SAMPLE_QUERIES];
	int neighbors;
	float keys[SAMPLE_QUERIES][NEIGHBORS];
	float nearest_keys[SAMPLE_QUERIES][TYPICAL_K]; /* under L2 */
	int32 nearest[SAMPLE_QUERIES][TYPICAL_K];	   /* among the training rows */
	int32 lists[SAMPLE_QUERIES][TYPICAL_K];
	float ranks[SAMPLE_QUERIES * TYPICAL_K];
	double rows_scanned;

	/* The directions of the sample queries' residuals, and their lengths. */
	float *query_directions;
	float lengths[SAMPLE_QUERIES];

	/* The training rows, of which the first so many give way to their residuals' directions. */
	float *rows;
	int direction_count;
	const float *held_out; /* as given */
} SampleSearch;

/* The floats for each training row that measuring takes for a while. */
extern int sample_search_floats_for_a_row(int dims);

/* Find the neighbours among so many rows, under a model in the whole space. */
extern void sample_search_measure(SampleSearch *search, int count);

/* Take the queries into the space of the search's model, after that has been replaced. */
extern void sample_search_move(SampleSearch *search);

/* A query's cost without its routing, in the units of model/costs.h. */
extern double sample_search_cost(const SampleSearch *search, const Quantizer *codec);

/* A quantizer's error between the queries and their neighbours, tails and all. */
extern float sample_search_error(const SampleSearch *search, const Quantizer *codec);

/*
 * Replace transformed rows by the directions of their residuals, in the model's space.  Their
 * lengths there, and their tails, may be left out.
 */
extern void residual_directions(const Model *model, float *rows, int count, float *lengths,
								float *tails);

#endif
