/*
 * codebook.c
 *	  Training a product quantizer: its subvectors, and the codewords of each.
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"

#include "kernels/kernels.h"
#include "model/quantizer.h"

/* The early passes only bring the codewords near their places, so they see a share of the rows. */
#define PASSES 8
#define ROUGH_PASSES 6
#define ROUGH_SHARE 4

/* Each dimension's standard deviation. */
static double *
measure_spreads(const float *directions, int count, int dims)
{
	double *spreads = palloc0(sizeof(double) * dims);

	for (int i = 0; i < count; i++, directions += dims)
		for (int d = 0; d < dims; d++)
			spreads[d] += directions[d] * directions[d];
	for (int d = 0; d < dims; d++)
		spreads[d] = sqrt(spreads[d] / count) + 1e-9;
	return spreads;
}

/*
 * Cut the dimensions into runs of about equal total spread.  Neighbours, which
 * often vary together, stay together, and constant dimensions cost no bits.
 */
static void
choose_subvectors(Quantizer *codec, const double *spreads, int subvectors, double width)
{
	int dims = codec->dims;
	double left = 0;
	double squares = 0;
	int d = 0;

	for (int i = 0; i < dims; i++)
	{
		left += spreads[i];
		squares += spreads[i] * spreads[i];
	}
	if (subvectors == 0)
	{
		double varying = left * left / squares;

		subvectors = (int) ceil((varying > 0.9 * dims ? dims : varying) / width);
	}
	codec->subvectors = subvectors = Min(subvectors, dims);
	codec->starts = palloc(sizeof(int32) * (subvectors + 2));
	for (int s = 0; s < subvectors; s++)
	{
		double share = left / (subvectors - s);
		double taken = spreads[d];

		codec->starts[s] = d++;
		while (d <= dims - (subvectors - s) && taken + spreads[d] / 2 < share)
			taken += spreads[d++];
		left -= taken;
	}
	codec->starts[subvectors] = codec->starts[subvectors + 1] = dims;
}

/* One pass of Lloyd's algorithm in every subvector.  An unused codeword moves onto a row. */
static void
improve_words(Quantizer *codec, const float *directions, int count, int pass)
{
	Size words = codec->ops->words;
	int dims = codec->dims;
	float *sums = palloc0(sizeof(float) * dims * words);
	int32 *sizes = palloc0(sizeof(int32) * codec->subvectors * words);
	uint8 *nearest = palloc(codec->subvectors);

	for (Size i = 0; pass > 0 && i < (Size) count; i++)
	{
		const float *row = directions + i * dims;

		CHECK_FOR_INTERRUPTS();
		kernels()->nearest_codewords(row, codec->codebook, (int) words, codec->starts,
									 codec->subvectors, nearest);
		for (int s = 0; s < codec->subvectors; s++)
		{
			sizes[s * words + nearest[s]]++;
			for (int d = codec->starts[s]; d < codec->starts[s + 1]; d++)
				sums[d * words + nearest[s]] += row[d];
		}
	}
	for (int s = 0; s < codec->subvectors; s++)
	{
		for (Size w = 0; w < words; w++)
		{
			float size = (float) sizes[s * words + w];
			const float *row = directions + (pass * words + w) % count * dims;

			for (int d = codec->starts[s]; d < codec->starts[s + 1]; d++)
				codec->codebook[d * words + w] = size > 0 ? sums[d * words + w] / size : row[d];
		}
	}
	pfree(sums);
	pfree(sizes);
	pfree(nearest);
}

void
codebook_train(Quantizer *codec, const float *directions, int count, int subvectors, double width)
{
	double *spreads = measure_spreads(directions, count, codec->dims);

	choose_subvectors(codec, spreads, subvectors, width);
	pfree(spreads);
	codec->codebook = palloc_cache_aligned(sizeof(float) * codec->dims * codec->ops->words);

	/* Pass 0 only seeds the codewords. */
	for (int pass = 0; pass <= PASSES; pass++)
	{
		int part = pass > ROUGH_PASSES ? count : count / ROUGH_SHARE;
		Size first = part < count ? pass % ROUGH_SHARE * part : 0;

		improve_words(codec, directions + first * codec->dims, part, pass);
	}
}
