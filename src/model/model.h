/*
 * model.h
 *	  What training produces: centroids that split the rows into lists, and a
 *	  quantizer that turns a row into a short code.  A model never changes.
 *
 * Under maxsim a "row" here is one of a table row's vectors.
 */
#ifndef BATCHIVF_MODEL_H
#define BATCHIVF_MODEL_H

#include "kernels/distance.h"
#include "model/coarse_quantizer.h"
#include "model/pretransform.h"
#include "model/quantizer.h"
#include "model/reduction.h"

/* Codes are scanned in blocks of this many rows. */
#define BLOCK_ROWS 32

/* The bias and scale at the start of each code: see codes.h. */
#define TERMS_BYTES ((int) (2 * sizeof(float)))

#define MAX_LISTS 1048576

/* With fewer rows than this an index stays untrained. */
#define MIN_TRAINING_ROWS 500

typedef struct ModelSpec
{
	Metric metric;
	int dims;
	QuantizerKind quantizer;
	int lists;		   /* an upper bound; 0 to choose */
	int subvectors;	   /* 0 to choose; more than dims counts as dims */
	int element_bytes; /* of the column */
	bool reranks_from_table;
	bool keyed;		 /* so each code is stored twice */
	bool may_reduce; /* its format has room for a reduced space */
	double rows;	 /* how many rows the index will hold */
	Crew *crew;		 /* helps with a sample that is in its memory; may be NULL */
} ModelSpec;

typedef struct Model
{
	Metric metric;
	int dims;
	bool trained;			 /* if not: one list, flat */
	QuantizerKind quantizer; /* never auto */
	int lists;
	int code_bytes; /* a row's code, a multiple of 4; 0 for flat */
	int coded_dims; /* of the centroids, and of what codes decode to */

	/* All are NULL if untrained, and the codec also if flat. */
	PreTransform *transform;
	CoarseQuantizer *coarse;
	Quantizer *codec;

	Reduction *reduction; /* NULL unless those two are in a reduced space */
} Model;

/* Everything here allocates in the current memory context, and can be cancelled. */

extern Model *model_untrained(Metric metric, int dims);
extern void model_set_codec(Model *model, Quantizer *codec);

/* Take transformed vectors into the model's own space, as reduction_apply does, if it has one. */
extern void model_reduce(const Model *model, float *vectors, int count, float *tails);

/* Such a vector, rounded.  Its squared length includes its tail. */
extern Int16Vector model_point(const Model *model, const float *reduced, float tail,
							   int16 *elements);

/*
 * The stored form, and back.  model_load returns NULL on damage.  It copies what it keeps, except
 * for the centroids if the bytes are "lasting" and model_centroids_offset starts a cache line.
 */
extern char *model_save(const Model *model, Size *size);
extern Model *model_load(const char *bytes, Size size, bool lasting);
extern Size model_centroids_offset(int dims);

/*
 * Give each row its list and its code (code_bytes each, 4-byte aligned).  The
 * result does not depend on how rows are grouped; a few hundred a call is
 * fastest.  Returns the sum of the rows' squared distances to their centroids,
 * in a unit fixed for the model, so that a rising mean shows drift.  Each
 * row's own goes to "errors", unless that is NULL.
 */
extern double model_encode(const Model *model, const float *rows, int count, int32 *lists,
						   uint8 *codes, float *errors);

/*
 * Move one row's code into or out of its slot in a block, which is
 * BLOCK_ROWS * code_bytes long, 4-byte aligned and starts out zeroed.
 */
extern void model_pack(const Model *model, const uint8 *code, uint8 *block, int slot);
extern void model_unpack(const Model *model, const uint8 *block, int slot, uint8 *code);

#endif
