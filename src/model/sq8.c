/*
 * sq8.c
 *	  The scalar quantizer: a signed byte for each dimension, with the row's
 *	  largest element at full scale.  It needs no training.
 */
#include "postgres.h"

#include <math.h>

#include "kernels/kernels.h"
#include "model/quantizer.h"
#include "model/router.h"

/* What a step is worth; it gives a typical decoded vector a length near 1. */
static float
step_for(int dims)
{
	return 3 / (PG_INT8_MAX * sqrtf((float) dims));
}

static void
sq8_prepare(Quantizer *coder)
{
	coder->pairs = (coder->dims + 1) / 2;
	coder->code_bytes = 2 * coder->pairs;
	coder->table_bytes = point_bytes(coder->dims);
}

static void
sq8_encode(const Quantizer *coder, const float *direction, uint8 *code, float *decoded,
		   void *scratch)
{
	float step = step_for(coder->dims);
	int16 *whole = scratch;
	float low;
	float high;

	kernels()->extremes(direction, coder->dims, &low, &high);
	high = Max(high, -low);
	kernels()->round_to_int16(direction, high > 0 ? PG_INT8_MAX / high : 0, coder->dims, whole);
	code[coder->code_bytes - 1] = 0;
	for (int d = 0; d < coder->dims; d++)
	{
		code[d] = (uint8) whole[d];
		decoded[d] = (float) whole[d] * step;
	}
}

static void
sq8_make_table(const Quantizer *coder, const float *query, Table *table, void *scratch)
{
	Point point = point_from(query, coder->dims, table->data);

	table->step = point.unit * step_for(coder->dims);
	table->offset = 0;
	table->noise = point.unit * sqrtf(1.0f / 12);
}

static void
sq8_expand(const Quantizer *coder, const uint8 *codes, int16 *restrict panel)
{
	const int8 *even = (const int8 *) codes;

	for (int p = 0; p < coder->pairs; p++, even += (Size) 2 * KERNEL_ROWS)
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
