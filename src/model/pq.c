/*
 * pq.c
 *	  Product quantization (Jegou, Douze and Schmid, 2011): each subvector is
 *	  coded as the nearest codeword of a trained codebook.
 *
 * With 16 codewords (pq4), a query's products with them fit in a register, and
 * a byte shuffle looks up 32 rows at once: "fast scan" (Andre, Kermarrec and Le
 * Scouarnec, 2015).  With 256 (pq8) they do not, so a block is decoded once and
 * multiplied with all its queries.
 */
#include "postgres.h"

#include <math.h>

#include "kernels/kernels.h"
#include "model/coarse_quantizer.h"
#include "model/quantizer.h"

/* The unit of pq8's integer codewords: a product with an Int16Vector then fits in 32 bits. */
#define WORD_UNIT (1.0f / 8192)

/* Each dimension's subvector.  A loop over subvectors of uneven width would mispredict its ends. */
static void
pq4_prepare(Quantizer *codec)
{
	uint16 *owners = codec->prepared = palloc(sizeof(uint16) * codec->dims);

	codec->code_bytes = codec->pairs = (codec->subvectors + 1) / 2;
	codec->table_bytes = (Size) codec->pairs * 2 * LOOKUP_ENTRIES;
	for (int s = 0; s < codec->subvectors; s++)
		for (int d = codec->starts[s]; d < codec->starts[s + 1]; d++)
			owners[d] = (uint16) s;
}

static void
pq4_encode(const Quantizer *codec, const float *direction, uint8 *restrict code,
		   float *restrict decoded, void *scratch)
{
	const uint16 *owners = codec->prepared;
	uint8 *words = scratch;

	kernels()->nearest_codewords(direction, codec->codebook, LOOKUP_ENTRIES, codec->starts,
								 codec->subvectors, words);
	for (Size d = 0; d < (Size) codec->dims; d++)
		decoded[d] = codec->codebook[d * LOOKUP_ENTRIES + words[owners[d]]];
	words[codec->subvectors] = 0;
	for (Size p = 0; p < (Size) codec->pairs; p++)
		code[p] = words[2 * p] | words[2 * p + 1] << 4;
}

/* An odd number of subvectors is made even with an empty one. */
static void
pq4_make_table(const Quantizer *codec, const float *query, QueryTable *table, void *scratch)
{
	int parts = 2 * codec->pairs;

	table->step =
		kernels()->lookup_table(query, codec->codebook, codec->starts, parts, scratch, table->data);
	table->offset = -table->step * (float) (parts * LOOKUP_ZERO);
	table->noise = table->step * sqrtf((float) codec->subvectors / 12);
}

const QuantizerOps pq4_ops = {
	.words = LOOKUP_ENTRIES,
	.prepare = pq4_prepare,
	.encode = pq4_encode,
	.make_table = pq4_make_table,
};

/* Two dimensions of a subvector, or its last one and a zero, in each of its codewords. */
typedef struct WordPair
{
	int subvector;
	int first;
	bool whole;
	int16 words[256][2];
} WordPair;

static void
pq8_prepare(Quantizer *codec)
{
	WordPair *pair;

	codec->code_bytes = codec->subvectors;
	codec->pairs = 0;
	for (int s = 0; s < codec->subvectors; s++)
		codec->pairs += (codec->starts[s + 1] - codec->starts[s] + 1) / 2;
	codec->table_bytes = sizeof(int16) * 2 * codec->pairs;
	codec->prepared = pair = palloc0(sizeof(WordPair) * codec->pairs);
	for (int s = 0; s < codec->subvectors; s++)
	{
		for (int d = codec->starts[s]; d < codec->starts[s + 1]; d += 2, pair++)
		{
			pair->subvector = s;
			pair->first = d;
			pair->whole = d + 1 < codec->starts[s + 1];
			for (int i = 0; i <= pair->whole; i++)
				for (int w = 0; w < 256; w++)
					pair->words[w][i] =
						(int16) rintf(codec->codebook[(d + i) * 256 + w] / WORD_UNIT);
		}
	}
}

static void
pq8_encode(const Quantizer *codec, const float *direction, uint8 *words, float *decoded,
		   void *scratch)
{
	kernels()->nearest_codewords(direction, codec->codebook, codec->ops->words, codec->starts,
								 codec->subvectors, words);
	for (int s = 0; s < codec->subvectors; s++)
		for (int d = codec->starts[s]; d < codec->starts[s + 1]; d++)
			decoded[d] = codec->codebook[d * codec->ops->words + words[s]];
}

static void
pq8_make_table(const Quantizer *codec, const float *query, QueryTable *table, void *scratch)
{
	Int16Vector point = int16_vector_from(query, codec->dims, scratch);
	const WordPair *pair = codec->prepared;
	int16 *spread = table->data;

	for (int p = 0; p < codec->pairs; p++, pair++)
	{
		*spread++ = point.elements[pair->first];
		*spread++ = (int16) (pair->whole ? point.elements[pair->first + 1] : 0);
	}
	table->step = point.unit * WORD_UNIT;
	table->offset = 0;
	table->noise = (point.unit + sqrtf(point.square) * WORD_UNIT) * sqrtf(1.0f / 12);
}

static void
pq8_expand(const Quantizer *codec, const uint8 *codes, int16 *restrict panel)
{
	const WordPair *pair = codec->prepared;

	for (int p = 0; p < codec->pairs; p++, pair++)
	{
		const uint8 *words = codes + (Size) pair->subvector * KERNEL_ROWS;

		for (int row = 0; row < KERNEL_ROWS; row++, panel += 2)
			memcpy(panel, pair->words[words[row]], 2 * sizeof(int16));
	}
}

const QuantizerOps pq8_ops = {
	.words = 256,
	.prepare = pq8_prepare,
	.encode = pq8_encode,
	.make_table = pq8_make_table,
	.expand = pq8_expand,
};
