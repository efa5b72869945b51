/*
 * scalar.c
 *	  The reference kernels, which run on any processor.
 */
#include "kernels/portable.h"

static void
panel_sums(const int16_t *panel, int pairs, const void *const *queries, int lanes, int32_t *sums)
{
	for (int lane = 0; lane < lanes; lane++, sums += KERNEL_ROWS)
	{
		const int16_t *query = queries[lane];
		const int16_t *cell = panel;

		memset(sums, 0, KERNEL_ROWS * sizeof(int32_t));
		for (int p = 0; p < pairs; p++, query += 2)
			for (int row = 0; row < KERNEL_ROWS; row++, cell += 2)
				sums[row] += cell[0] * query[0] + cell[1] * query[1];
	}
}

static void
lookup_sums(const uint8_t *codes, int pairs, const void *const *tables, int lanes, int32_t *sums)
{
	for (int lane = 0; lane < lanes; lane++)
	{
		for (int row = 0; row < KERNEL_ROWS; row++)
		{
			const uint8_t(*table)[2][LOOKUP_ENTRIES] = tables[lane];
			int32_t sum = 0;

			for (int p = 0; p < pairs; p++)
			{
				uint8_t code = codes[p * KERNEL_ROWS + lookup_position(row)];

				sum += table[p][0][code & 15] + table[p][1][code >> 4];
			}
			*sums++ = sum;
		}
	}
}

static void
popcount_sums(const uint64_t *panel, int words, const void *const *queries, int lanes,
			  int32_t *sums)
{
	for (int lane = 0; lane < lanes; lane++, sums += KERNEL_ROWS)
	{
		const uint64_t *query = queries[lane];

		memset(sums, 0, KERNEL_ROWS * sizeof(int32_t));
		for (int w = 0; w < words; w++)
			for (int row = 0; row < KERNEL_ROWS; row++)
				sums[row] += __builtin_popcountll(panel[w * KERNEL_ROWS + row] ^ query[w]);
	}
}

static uint32_t
score_sums(const int32_t *sums, const RowTerms *terms, const Lane *lane, int lanes, float *scores,
		   uint32_t *hits)
{
	uint32_t any = 0;

	for (int l = 0; l < lanes; l++)
	{
		hits[l] = 0;
		for (int row = 0; row < KERNEL_ROWS; row++)
		{
			float product = fmaf((float) *sums++, lane[l].step, lane[l].offset);
			float score = fmaf(terms->scale[row], product, terms->bias[row]) + lane[l].base;

			*scores++ = score;
			hits[l] |= (uint32_t) (score <= lane[l].limit) << row;
		}
		any |= hits[l];
	}
	return any;
}

static void
extremes(const float *values, int count, float *lowest, float *highest)
{
	*lowest = INFINITY;
	*highest = -INFINITY;
	for (int i = 0; i < count; i++)
	{
		*lowest = values[i] < *lowest ? values[i] : *lowest;
		*highest = values[i] > *highest ? values[i] : *highest;
	}
}

static int
positions_at_most(const float *values, int count, float limit, int32_t *positions)
{
	int found = 0;

	for (int i = 0; i < count; i++)
		if (values[i] <= limit)
			positions[found++] = i;
	return found;
}

const Kernels kernels_scalar = KERNEL_TABLE("scalar");
