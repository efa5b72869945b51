/*
 * encoder.h
 *	  Gives entries their lists and codes in batches, with parallel workers.
 *
 * Batches come back in the order they went in, so the result does not depend
 * on the number of workers.
 */
#ifndef BATCHIVF_ENCODER_H
#define BATCHIVF_ENCODER_H

#include "storage/itemptr.h"

#include "model/model.h"

typedef struct EncodedBatch
{
	int count;
	ItemPointerData *rows;
	char *attributes;
	float *vectors;
	int32 *lists;
	uint8 *codes;
	float *errors;
} EncodedBatch;

typedef void (*BatchSink)(void *arg, const EncodedBatch *batch);

typedef struct Encoder Encoder;

/* With workers, the backend is in parallel mode until encoder_finish. */
extern Encoder *encoder_begin(const Model *model, Size attribute_bytes, int workers, BatchSink sink,
							  void *arg);
extern void encoder_add(Encoder *encoder, ItemPointer row, const char *attributes,
						const float *vector);
extern void encoder_finish(Encoder *encoder);

#endif
