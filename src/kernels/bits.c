/*
 * bits.c
 *	  Packing bits, and their Hamming and Jaccard distances.
 *
 * Many rows are compared with a query by counting the bits in which they differ, h.
 * If the two have a and b bits set, then (a + b + h) / 2 are set in either, and
 * the Jaccard distance is h over that.
 */
#include "kernels/bits.h"

#include <string.h>

/* A bound is this share of a distance, less a little, so that it lies below zero too. */
#define BOUND_SHARE 0.999999f
#define BOUND_GAP 1e-30f

typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t QuadBits __attribute__((vector_size(16)));

static const uint64_t no_bits[(MAX_DIMENSIONS + 63) / 64];

static uint8_t
pack_byte(const float *values)
{
	QuadBits set = ((*(const Quad *) values != 0) & (QuadBits){128, 64, 32, 16}) |
				   ((*(const Quad *) (values + 4) != 0) & (QuadBits){8, 4, 2, 1});

	return (uint8_t) (set[0] | set[1] | set[2] | set[3]);
}

void
bits_pack(const float *values, int dims, uint8_t *bits)
{
	float rest[8] = {0};

	for (; dims >= 8; dims -= 8, values += 8)
		*bits++ = pack_byte(values);
	if (dims > 0)
		*bits = pack_byte(memcpy(rest, values, dims * sizeof(float)));
}

void
bits_unpack(const uint8_t *bits, int dims, float *values)
{
	static const Quad nibbles[16] = {{0, 0, 0, 0}, {0, 0, 0, 1}, {0, 0, 1, 0}, {0, 0, 1, 1},
									 {0, 1, 0, 0}, {0, 1, 0, 1}, {0, 1, 1, 0}, {0, 1, 1, 1},
									 {1, 0, 0, 0}, {1, 0, 0, 1}, {1, 0, 1, 0}, {1, 0, 1, 1},
									 {1, 1, 0, 0}, {1, 1, 0, 1}, {1, 1, 1, 0}, {1, 1, 1, 1}};

	for (; dims >= 8; dims -= 8, values += 8)
	{
		uint8_t byte = *bits++;

		*(Quad *) values = nibbles[byte >> 4];
		*(Quad *) (values + 4) = nibbles[byte & 15];
	}
	for (int i = 0; i < dims; i++)
		values[i] = (float) (*bits >> (7 - i) & 1);
}

double
bits_distance(Metric metric, const uint8_t *a, const uint8_t *b, int dims)
{
	int bytes = bits_bytes(dims);
	int differing = kernels()->differing_bits(a, b, bytes);
	int either;

	if (metric == METRIC_HAMMING)
		return differing;
	either = (kernels()->differing_bits(a, (const uint8_t *) no_bits, bytes) +
			  kernels()->differing_bits(b, (const uint8_t *) no_bits, bytes) + differing) /
			 2;
	return distance_jaccard(either - differing, either);
}

void
bits_fill_tile(BitTile *tile, const uint8_t *rows, int count)
{
	size_t bytes = bits_bytes(tile->dims);
	size_t words = bits_words(tile->dims);
	const void *zero = no_bits;

	tile->count = count;
	for (int first = 0; first < count; first += KERNEL_ROWS)
	{
		uint64_t *panel = tile->panels + first * words;
		int used = count - first < KERNEL_ROWS ? count - first : KERNEL_ROWS;

		if (used < KERNEL_ROWS || bytes % 8 != 0)
			memset(panel, 0, words * KERNEL_ROWS * sizeof(uint64_t));
		for (int row = 0; row < used; row++, rows += bytes)
		{
			for (size_t w = 0; w < bytes / 8; w++)
				memcpy(&panel[w * KERNEL_ROWS + row], rows + w * 8, 8);
			for (size_t i = bytes - bytes % 8; i < bytes; i++)
				((uint8_t *) &panel[i / 8 * KERNEL_ROWS + row])[i % 8] = rows[i];
		}
		if (tile->metric == METRIC_JACCARD)
			kernels()->popcount_sums(panel, (int) words, &zero, 1, tile->weights + first);
	}
}

static void
bound_hamming(const int32_t *restrict sums, float *restrict bounds)
{
	for (int row = 0; row < KERNEL_ROWS; row++)
		bounds[row] = (float) sums[row] * BOUND_SHARE - BOUND_GAP;
}

static void
bound_jaccard(const int32_t *restrict sums, const int32_t *restrict weights, int weight,
			  float *restrict bounds)
{
	for (int row = 0; row < KERNEL_ROWS; row++)
		bounds[row] = (float) sums[row] * (2 * BOUND_SHARE) /
						  ((float) (sums[row] + weights[row] + weight) + BOUND_GAP) -
					  BOUND_GAP;
}

void
bits_bound_tile(const BitTile *tile, const void *const *queries, int lanes, size_t stride,
				float *bounds)
{
	const Kernels *kernel = kernels();
	int words = bits_words(tile->dims);
	int32_t sums[KERNEL_LANES][KERNEL_ROWS] __attribute__((aligned(64)));
	int weights[KERNEL_LANES] = {0};

	for (int l = 0; l < lanes && tile->metric == METRIC_JACCARD; l++)
		weights[l] = kernel->differing_bits(queries[l], (const uint8_t *) no_bits, words * 8);
	for (size_t first = 0; first < (size_t) tile->count; first += KERNEL_ROWS)
	{
		kernel->popcount_sums(tile->panels + first * words, words, queries, lanes, sums[0]);
		for (int l = 0; l < lanes; l++)
		{
			if (tile->metric == METRIC_HAMMING)
				bound_hamming(sums[l], bounds + l * stride + first);
			else
				bound_jaccard(sums[l], tile->weights + first, weights[l],
							  bounds + l * stride + first);
		}
	}
}
