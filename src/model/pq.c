/*
 * pq.c
 *	  Product quantizers: a word of a trained codebook for each subvector.
 *
 * With 16 words (pq4), a query's products with a subvector's words fit in a
 * register, and a byte shuffle looks up 32 rows at once.  With 256 (pq8) they
 * do not, so a block is decoded once and multiplied with all its queries, and
 * no query needs a table of its own.
 */
#include "postgres.h"

#include <math.h>

#include "kernels/kernels.h"
#include "model/quantizer.h"
#include "model/router.h"

/* pq8's words as integers.  A decoded vector's product with a Point fits in 32 bits. */
#define WORD_UNIT (1.0f / 8192)

static void
encode_words(const Quantizer *coder, const float *direction, uint8 *words, float *decoded)
{
	kernels()->nearest_words(direction, coder->codebook, coder->ops->words, coder->starts,
							 coder->subvectors, words);
	for (int s = 0; s < coder->subvectors; s++)
		for (int d = coder->starts[s]; d < coder->starts[s + 1]; d++)
			decoded[d] = coder->codebook[d * coder->ops->words + words[s]];
}

static void
pq4_prepare(Quantizer *coder)
{
	coder->code_bytes = coder->pairs = (coder->subvectors + 1) / 2;
	coder->table_bytes = (Size) coder->pairs * 2 * LOOKUP_ENTRIES;
}

static void
pq4_encode(const Quantizer *coder, const float *direction, uint8 *code, float *decoded,
		   void *scratch)
{
	uint8 *words = scratch;

	encode_words(coder, direction, words, decoded);
	words[coder->subvectors] = 0;
	for (Size p = 0; p < (Size) coder->pairs; p++)
		code[p] = words[2 * p] | words[2 * p + 1] << 4;
}

/* An odd number of subvectors is made even with an empty one. */
static void
pq4_make_table(const Quantizer *coder, const float *query, Table *table, void *scratch)
{
	int parts = 2 * coder->pairs;

	table->step =
		kernels()->lookup_table(query, coder->codebook, coder->starts, parts, scratch, table->data);
	table->offset = -table->step * (float) (parts * LOOKUP_ZERO);
	table->noise = table->step * sqrtf((float) coder->subvectors / 12);
}

const QuantizerOps pq4_ops = {
	.words = LOOKUP_ENTRIES,
	.prepare = pq4_prepare,
	.encode = pq4_encode,
	.make_table = pq4_make_table,
};

/* Two dimensions of a subvector, or its last one and a zero, in each of its words. */
typedef struct WordPair
{
	int subvector;
	int first;
	bool whole;
	int16 words[256][2];
} WordPair;

static void
pq8_prepare(Quantizer *coder)
{
	WordPair *pair;

	coder->code_bytes = coder->subvectors;
	coder->pairs = 0;
	for (int s = 0; s < coder->subvectors; s++)
		coder->pairs += (coder->starts[s + 1] - coder->starts[s] + 1) / 2;
	coder->table_bytes = sizeof(int16) * 2 * coder->pairs;
	coder->prepared = pair = palloc0(sizeof(WordPair) * coder->pairs);
	for (int s = 0; s < coder->subvectors; s++)
	{
		for (int d = coder->starts[s]; d < coder->starts[s + 1]; d += 2, pair++)
		{
			pair->subvector = s;
			pair->first = d;
			pair->whole = d + 1 < coder->starts[s + 1];
			for (int i = 0; i <= pair->whole; i++)
				for (int w = 0; w < 256; w++)
					pair->words[w][i] =
						(int16) rintf(coder->codebook[(d + i) * 256 + w] / WORD_UNIT);
		}
	}
}

static void
pq8_encode(const Quantizer *coder, const float *direction, uint8 *code, float *decoded,
		   void *scratch)
{
	encode_words(coder, direction, code, decoded);
}

static void
pq8_make_table(const Quantizer *coder, const float *query, Table *table, void *scratch)
{
	Point point = point_from(query, coder->dims, scratch);
	const WordPair *pair = coder->prepared;
	int16 *spread = table->data;

	for (int p = 0; p < coder->pairs; p++, pair++)
	{
		*spread++ = point.whole[pair->first];
		*spread++ = (int16) (pair->whole ? point.whole[pair->first + 1] : 0);
	}
	table->step = point.unit * WORD_UNIT;
	table->offset = 0;
	table->noise = (point.unit + sqrtf(point.square) * WORD_UNIT) * sqrtf(1.0f / 12);
}

static void
pq8_expand(const Quantizer *coder, const uint8 *codes, int16 *restrict panel)
{
	const WordPair *pair = coder->prepared;

	for (int p = 0; p < coder->pairs; p++, pair++)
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
