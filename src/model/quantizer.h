/*
 * quantizer.h
 *	  The interface that every quantizer offers.
 *
 * A quantizer codes a direction: that of a row's residual from its centroid.
 * It decodes to a vector that points about the same way, of any length, and it
 * computes a query's inner products with a block of decoded vectors.
 *
 * A new one needs a QuantizerKind, a QuantizerOps, a row of "kinds" in
 * quantizer.c, and its name among the index options in index/options.c.
 */
#ifndef BATCHIVF_QUANTIZER_H
#define BATCHIVF_QUANTIZER_H

#include "model/blob.h"

/* Stored in the index: never renumber. */
typedef enum QuantizerKind
{
	QUANTIZER_AUTO = 0,
	QUANTIZER_FLAT = 1,
	QUANTIZER_SQ8 = 2,
	QUANTIZER_PQ4 = 3,
	QUANTIZER_PQ8 = 4,
	QUANTIZER_RABITQ = 5
} QuantizerKind;

typedef struct Quantizer Quantizer;

/* A query, ready for the kernels: its product with a row is sum * step + offset. */
typedef struct QueryTable
{
	void *data; /* table_bytes long */
	float step;
	float offset;
	float noise; /* the standard error that rounding the table adds */
} QueryTable;

/* "scratch" is quantizer_scratch_bytes long; a quantizer may leave out what it does not need. */
typedef struct QuantizerOps
{
	/* Codewords for each subvector; 0 if there is no codebook to train. */
	int words;

	/* Work out the rest of the Quantizer from its stored part. */
	void (*prepare)(Quantizer *codec);

	void (*encode)(const Quantizer *codec, const float *direction, uint8 *code, float *decoded,
				   void *scratch);
	void (*make_table)(const Quantizer *codec, const float *query, QueryTable *table,
					   void *scratch);

	/* Decode a block for the panel_sums kernel; NULL if lookup_sums reads the codes as they are. */
	void (*expand)(const Quantizer *codec, const uint8 *codes, int16 *panel);
} QuantizerOps;

struct Quantizer
{
	QuantizerKind kind;
	const QuantizerOps *ops;

	/* Stored. */
	int dims;
	int subvectors;
	float error;	 /* the standard error of a product with a unit vector */
	int32 *starts;	 /* each subvector's first dimension, then dims twice */
	float *codebook; /* [dimension][word] */

	/* Derived by ops->prepare. */
	int code_bytes;
	int pairs; /* of subvectors for lookup_sums, of dimensions for panel_sums */
	Size table_bytes;
	void *prepared;
};

extern const QuantizerOps pq4_ops;
extern const QuantizerOps pq8_ops;
extern const QuantizerOps sq8_ops;
extern const QuantizerOps rabitq_ops;

static inline Size
quantizer_scratch_bytes(int dims)
{
	return sizeof(float) * 18 * (dims + 8);
}

extern const char *quantizer_name(QuantizerKind kind);

/* Train on unit directions.  With 0 subvectors, each gets "width" dimensions that vary. */
extern Quantizer *quantizer_train(QuantizerKind kind, const float *directions, int count, int dims,
								  int subvectors, double width);

extern void quantizer_save(const Quantizer *codec, StringInfo blob);
extern Quantizer *quantizer_load(BlobReader *reader, QuantizerKind kind, int dims);

/* Fills in subvectors, starts and codebook. */
extern void codebook_train(Quantizer *codec, const float *directions, int count, int subvectors,
						   double width);

#endif
