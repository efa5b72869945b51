/*
 * rabitq.c
 *	  RaBitQ (Gao and Long, 2024): the signs of a randomly rotated direction, a
 *	  bit for each dimension.  It needs no training.
 *
 * Four signs are one of 16 fixed codewords, so after the rotation this is pq4.
 * The rotation is part of the stored format.  It is a few rounds of: flip signs
 * from a fixed sequence, mix the largest power-of-two run of dimensions at one
 * end with a Hadamard transform, and mix the two halves of the vector.
 */
#include "postgres.h"

#include <math.h>

#include "kernels/kernels.h"
#include "model/quantizer.h"

#define ROUNDS 4
#define SIGNS_IN_A_WORD 4

typedef struct Rabitq
{
	Quantizer words; /* a pq4 in the rotated space */
	float *flips;	 /* [ROUNDS][dims], each 1 or -1 */
	int run;
} Rabitq;

/* Replace each a[i], b[i] by their sum and difference, times a factor. */
static inline void
butterfly(float *restrict a, float *restrict b, int count, float factor)
{
	for (int i = 0; i < count; i++)
	{
		float sum = a[i] + b[i];

		b[i] = (a[i] - b[i]) * factor;
		a[i] = sum * factor;
	}
}

static void
hadamard(float *values, int count)
{
	float factor = 1 / sqrtf((float) count);

	for (int half = 1; half < count; half *= 2)
		for (int start = 0; start < count; start += 2 * half)
			butterfly(values + start, values + start + half, half, 2 * half == count ? factor : 1);
}

/* Each step is its own inverse, so the inverse takes them in reverse order. */
static void
rotate(const Rabitq *rabitq, float *values, bool inverse)
{
	int dims = rabitq->words.dims;

	for (int i = 0; i < 3 * ROUNDS; i++)
	{
		int step = inverse ? 3 * ROUNDS - 1 - i : i;
		int round = step / 3;

		if (step % 3 == 0)
		{
			for (int d = 0; d < dims; d++)
				values[d] *= rabitq->flips[round * dims + d];
		}
		else if (step % 3 == 1)
			hadamard(values + (round % 2 ? dims - rabitq->run : 0), rabitq->run);
		else if (rabitq->run < dims)
			butterfly(values, values + (dims + 1) / 2, dims / 2, sqrtf(0.5f));
	}
}

static void
rabitq_prepare(Quantizer *codec)
{
	Rabitq *rabitq = palloc0(sizeof(Rabitq));
	Quantizer *words = &rabitq->words;
	int dims = codec->dims;
	float size = 1 / sqrtf((float) dims);
	uint64 state = 1;

	words->ops = &pq4_ops;
	words->dims = dims;
	words->subvectors = (dims + SIGNS_IN_A_WORD - 1) / SIGNS_IN_A_WORD;
	words->starts = palloc(sizeof(int32) * (words->subvectors + 2));
	words->codebook = palloc_cache_aligned(sizeof(float) * dims * LOOKUP_ENTRIES);
	for (int s = 0; s < words->subvectors + 2; s++)
		words->starts[s] = Min(s * SIGNS_IN_A_WORD, dims);
	for (int d = 0; d < dims; d++)
		for (int w = 0; w < LOOKUP_ENTRIES; w++)
			words->codebook[d * LOOKUP_ENTRIES + w] = (w >> d % SIGNS_IN_A_WORD) & 1 ? size : -size;
	pq4_ops.prepare(words);

	rabitq->flips = palloc(sizeof(float) * ROUNDS * dims);
	for (int i = 0; i < ROUNDS * dims; i++)
	{
		state = state * UINT64CONST(6364136223846793005) + UINT64CONST(1442695040888963407);
		rabitq->flips[i] = state >> 63 ? -1 : 1;
	}
	for (rabitq->run = 1; rabitq->run * 2 <= dims;)
		rabitq->run *= 2;

	codec->prepared = rabitq;
	codec->code_bytes = words->code_bytes;
	codec->pairs = words->pairs;
	codec->table_bytes = words->table_bytes;
}

static void
rabitq_encode(const Quantizer *codec, const float *direction, uint8 *code, float *decoded,
			  void *scratch)
{
	const Rabitq *rabitq = codec->prepared;
	float *rotated = memcpy(scratch, direction, sizeof(float) * codec->dims);

	rotate(rabitq, rotated, false);
	pq4_ops.encode(&rabitq->words, rotated, code, decoded, rotated + codec->dims);
	rotate(rabitq, decoded, true);
}

static void
rabitq_make_table(const Quantizer *codec, const float *query, QueryTable *table, void *scratch)
{
	const Rabitq *rabitq = codec->prepared;
	float *rotated = memcpy(scratch, query, sizeof(float) * codec->dims);

	rotate(rabitq, rotated, false);
	pq4_ops.make_table(&rabitq->words, rotated, table, rotated + codec->dims);
}

const QuantizerOps rabitq_ops = {
	.prepare = rabitq_prepare,
	.encode = rabitq_encode,
	.make_table = rabitq_make_table,
};
