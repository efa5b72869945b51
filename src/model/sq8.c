/*
 * sq8.c
 *	  The scalar quantizer: a signed byte for each dimension, with the row's
 *	  largest element at full scale.  It needs no training.
 */
#include "postgres.h"

#include <math.h>

#include "kernels/kernels.h"
#include "model/coarse_quantizer.h"
#include "model/quantizer.h"

/* The value of one unit of a code; it gives a typical decoded vector a length near 1. */
static float
step_for(int dims)
{
	return 3 / (PG_INT8_MAX * sqrtf((float) dims));
}

static void
sq8_prepare(Quantizer *codec)
{
	codec->pairs = (codec->dims + 1) / 2;
	codec->code_bytes = 2 * codec->pairs;
	codec->table_bytes = int16_vector_bytes(codec->dims);
}

static void
sq8_encode(const Quantizer *codec, const float *direction, uint8 *code, float *decoded,
		   void *scratch)
{
	float step = step_for(codec->dims);
	int16 *elements = scratch;
	float low;
	float high;

	kernels()->extremes(direction, codec->dims, &low, &high);
	high = Max(high, -low);
	kernels()->round_to_int16(direction, high > 0 ? PG_INT8_MAX / high : 0, codec->dims, elements);
	code[codec->code_bytes - 1] = 0;
	for (int d = 0; d < codec->dims; d++)
	{
		code[d] = (uint8) elements[d];
		decoded[d] = (float) elements[d] * step;
	}
}

static void
sq8_make_table(const Quantizer *codec, const float *query, QueryTable *table, void *scratch)
{
	Int16Vector point = int16_vector_from(query, codec->dims, table->data);

	table->step = point.unit * step_for(codec->dims);
	table->offset = 0;
	table->noise = point.unit * sqrtf(1.0f / 12);
}

static void
sq8_expand(const Quantizer *codec, const uint8 *codes, int16 *restrict panel)
{
	const int8 *even = (const int8 *) codes;

	for (int p = 0; p < codec->pairs; p++, even += (Size) 2 * KERNEL_ROWS)
	{
		for (int row = 0; row < KERNEL_ROWS; row++)
		{
			*panel++ = (int16) even[row];
			*panel++ = (int16) even[KERNEL_ROWS + row];
		}
	}
}

const QuantizerOps sq8_ops = {
	.prepare = sq8_prepare,
	.encode = sq8_encode,
	.make_table = sq8_make_table,
	.expand = sq8_expand,
};
