/*
 * portable.h
 *	  Kernels that the compiler vectorises well from one source.
 *
 * Each instruction set's file defines KERNEL, includes this, adds the other
 * kernels and ends with KERNEL_TABLE.  Every order of summation is spelt out,
 * and the build forbids contraction, so the copies agree bit for bit.
 */
#ifndef BATCHIVF_PORTABLE_H
#define BATCHIVF_PORTABLE_H

#include <math.h>
#include <string.h>

#include "kernels/kernels.h"

#ifndef KERNEL
#define KERNEL static
#endif
#define KERNEL_INLINE KERNEL inline __attribute__((always_inline))

/* Eight floats, at any alignment. */
typedef float Octet __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t OctetBits __attribute__((vector_size(32)));

#define WORD_GROUP 16

#define OCTET_AT(pointer) (*(const Octet *) (pointer))

/*
 * Run STEP(sum, x, y) over two vectors.  Element i goes to lane i % 8 of sum
 * i / 8 % 4, except that what follows the last whole 32 all goes to sum 0.
 */
#define FOR_EACH_OCTET(STEP)                                                                       \
	do                                                                                             \
	{                                                                                              \
		int i = 0;                                                                                 \
                                                                                                   \
		for (; i + 32 <= dims; i += 32)                                                            \
		{                                                                                          \
			STEP(0, OCTET_AT(a + i), OCTET_AT(b + i));                                             \
			STEP(1, OCTET_AT(a + i + 8), OCTET_AT(b + i + 8));                                     \
			STEP(2, OCTET_AT(a + i + 16), OCTET_AT(b + i + 16));                                   \
			STEP(3, OCTET_AT(a + i + 24), OCTET_AT(b + i + 24));                                   \
		}                                                                                          \
		for (; i + 8 <= dims; i += 8)                                                              \
			STEP(0, OCTET_AT(a + i), OCTET_AT(b + i));                                             \
		if (i < dims)                                                                              \
		{                                                                                          \
			float a_rest[8] = {0};                                                                 \
			float b_rest[8] = {0};                                                                 \
                                                                                                   \
			for (int j = 0; j < dims - i; j++)                                                     \
			{                                                                                      \
				a_rest[j] = a[i + j];                                                              \
				b_rest[j] = b[i + j];                                                              \
			}                                                                                      \
			STEP(0, OCTET_AT(a_rest), OCTET_AT(b_rest));                                           \
		}                                                                                          \
	} while (0)

KERNEL_INLINE float
add_up(const Octet *sums)
{
	Octet all = (sums[0] + sums[1]) + (sums[2] + sums[3]);

	return ((all[0] + all[4]) + (all[2] + all[6])) + ((all[1] + all[5]) + (all[3] + all[7]));
}

KERNEL float
l2_sum(const float *a, const float *b, int dims)
{
	Octet sums[4] = {{0}};

#define L2_STEP(s, x, y) (sums[s] += ((x) - (y)) * ((x) - (y)))
	FOR_EACH_OCTET(L2_STEP);
	return add_up(sums);
}

KERNEL float
l1_sum(const float *a, const float *b, int dims)
{
	Octet sums[4] = {{0}};

#define L1_STEP(s, x, y) (sums[s] += (Octet) ((OctetBits) ((x) - (y)) & 0x7fffffff))
	FOR_EACH_OCTET(L1_STEP);
	return add_up(sums);
}

KERNEL int
differing_bits(const uint8_t *a, const uint8_t *b, int bytes)
{
	int sum = 0;
	int i = 0;

	for (; i + 8 <= bytes; i += 8)
	{
		uint64_t words[2];

		memcpy(&words[0], a + i, 8);
		memcpy(&words[1], b + i, 8);
		sum += __builtin_popcountll(words[0] ^ words[1]);
	}
	for (; i < bytes; i++)
		sum += __builtin_popcount(a[i] ^ b[i]);
	return sum;
}

KERNEL float
dot_sum(const float *a, const float *b, int dims)
{
	Octet sums[4] = {{0}};

#define DOT_STEP(s, x, y) (sums[s] += (x) * (y))
	FOR_EACH_OCTET(DOT_STEP);
	return add_up(sums);
}

KERNEL void
cosine_sums(const float *a, const float *b, int dims, float *sums)
{
	Octet ab[4] = {{0}};
	Octet aa[4] = {{0}};
	Octet bb[4] = {{0}};

#define COSINE_STEP(s, x, y) (ab[s] += (x) * (y), aa[s] += (x) * (x), bb[s] += (y) * (y))
	FOR_EACH_OCTET(COSINE_STEP);
	sums[0] = add_up(ab);
	sums[1] = add_up(aa);
	sums[2] = add_up(bb);
}

KERNEL int32_t
byte_sum(const int8_t *a, const int16_t *b, int dims)
{
	int32_t sum = 0;

	for (int i = 0; i < dims; i++)
		sum += (int16_t) a[i] * b[i];
	return sum;
}

KERNEL bool
all_finite(const float *values, size_t count)
{
	int32_t highest = 0;

	for (size_t i = 0; i < count; i++)
	{
		int32_t bits;

		memcpy(&bits, &values[i], sizeof(bits));
		bits &= 0x7fffffff;
		highest = bits > highest ? bits : highest;
	}
	return highest < 0x7f800000;
}

/* Multiplying by 2^112 moves the exponent's bias, for subnormal numbers too. */
KERNEL void
half_to_float(const uint16_t *in, float *out, size_t count)
{
	for (size_t i = 0; i < count; i++)
	{
		uint32_t bits = (uint32_t) (in[i] & 0x7fff) << 13;
		float value;

		memcpy(&value, &bits, sizeof(value));
		value *= 0x1p112f;
		memcpy(&bits, &value, sizeof(bits));
		bits |= (in[i] & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
		bits |= (uint32_t) (in[i] & 0x8000) << 16;
		memcpy(&out[i], &bits, sizeof(bits));
	}
}

KERNEL float
shift_and_scale(const float *in, const float *shift, float factor, int count, float *out)
{
	for (int i = 0; i < count; i++)
		out[i] = (in[i] - shift[i]) * factor;
	return dot_sum(out, out, count);
}

/* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. */
KERNEL_INLINE int32_t
round_small(float value)
{
	int32_t bits;

	value += 0x1.8p23f;
	memcpy(&bits, &value, sizeof(bits));
	return bits - 0x4b400000;
}

KERNEL void
round_to_int16(const float *in, float factor, int count, int16_t *out)
{
	for (int i = 0; i < count; i++)
		out[i] = (int16_t) round_small(in[i] * factor);
}

KERNEL float
lookup_table(const float *query, const float *codebook, const int32_t *starts, int subvectors,
			 float *restrict scratch, uint8_t *restrict table)
{
	int entries = subvectors * LOOKUP_ENTRIES;
	int32_t highest = 0;
	float largest;
	float factor;

	for (int s = 0; s < subvectors; s++)
	{
		Octet low = {0};
		Octet high = {0};

		for (size_t d = starts[s]; d < (size_t) starts[s + 1]; d++)
		{
			low += query[d] * OCTET_AT(codebook + d * LOOKUP_ENTRIES);
			high += query[d] * OCTET_AT(codebook + d * LOOKUP_ENTRIES + 8);
		}
		*(Octet *) (scratch + (size_t) s * LOOKUP_ENTRIES) = low;
		*(Octet *) (scratch + (size_t) s * LOOKUP_ENTRIES + 8) = high;
	}
	for (int i = 0; i < entries; i++)
	{
		int32_t bits;

		memcpy(&bits, &scratch[i], sizeof(bits));
		bits &= 0x7fffffff;
		highest = bits > highest ? bits : highest;
	}
	memcpy(&largest, &highest, sizeof(largest));
	factor = largest > 1e-30f ? LOOKUP_ZERO / largest : 0;
	for (int i = 0; i < entries; i++)
		table[i] = (uint8_t) (round_small(scratch[i] * factor) + LOOKUP_ZERO);
	return largest / LOOKUP_ZERO;
}

/*
 * best[i] = the least squared distance to codewords i, i + 8, ... of one subvector, with
 * that codeword's number in its low 8 bits: floats that are not negative order as their
 * bits do.
 */
KERNEL_INLINE void
nearest_in_columns(const float *row, const float *codebook, const size_t words, size_t first,
				   size_t end, int32_t *restrict best)
{
	const OctetBits columns = {0, 1, 2, 3, 4, 5, 6, 7};

	for (size_t w = 0; w < words; w += 16)
	{
		Octet sums[2] = {{0}};
		int32_t bits[2][8];

		for (size_t d = first; d < end; d++)
		{
			for (size_t o = 0; o < 2; o++)
			{
				Octet gap = row[d] - OCTET_AT(codebook + d * words + w + o * 8);

				sums[o] += gap * gap;
			}
		}
		for (size_t o = 0; o < 2; o++)
		{
			OctetBits marked = ((OctetBits) sums[o] & ~0xff) | (columns + (int32_t) (w + o * 8));

			memcpy(bits[o], &marked, sizeof(marked));
		}
#pragma GCC unroll 1
		for (int i = 0; i < 8; i++)
		{
			int32_t lower = bits[0][i] < bits[1][i] ? bits[0][i] : bits[1][i];

			best[i] = w == 0 || lower < best[i] ? lower : best[i];
		}
	}
}

/* The columns of many subvectors are reduced together, which takes far fewer shuffles. */
KERNEL void
nearest_codewords(const float *row, const float *codebook, int words, const int32_t *starts,
				  int subvectors, uint8_t *nearest)
{
	int32_t best[WORD_GROUP][8] = {{0}};
	int32_t least[WORD_GROUP];

	for (int first = 0; first < subvectors; first += WORD_GROUP, starts += WORD_GROUP)
	{
		int count = subvectors - first < WORD_GROUP ? subvectors - first : WORD_GROUP;

		for (int s = 0; s < count && words == 16; s++)
			nearest_in_columns(row, codebook, 16, starts[s], starts[s + 1], best[s]);
		for (int s = 0; s < count && words != 16; s++)
			nearest_in_columns(row, codebook, 256, starts[s], starts[s + 1], best[s]);
		for (int s = 0; s < WORD_GROUP; s++)
		{
			least[s] = best[s][0];
			for (int i = 1; i < 8; i++)
				least[s] = best[s][i] < least[s] ? best[s][i] : least[s];
		}
		for (int s = 0; s < count; s++)
			nearest[first + s] = (uint8_t) least[s];
	}
}

KERNEL void
cosine_rule(const float *squares, const float *radii, float cosine, int count, float *restrict out)
{
	for (int i = 0; i < count; i++)
	{
		float distance = sqrtf(fabsf(squares[i]));
		float radius = radii[i] < distance ? radii[i] : distance;

		out[i] = squares[i] + radius * (radius - 2 * cosine * distance);
	}
}

KERNEL int
count_at_most(const float *values, int count, float limit)
{
	int found = 0;

	for (int i = 0; i < count; i++)
		found += values[i] <= limit;
	return found;
}

KERNEL void
fold_minima(const float *restrict values, int count, int width, float *restrict out)
{
	for (int column = 0; column < width; column += FOLD_STRIP)
	{
		Octet least[FOLD_STRIP / 8];

		memcpy(least, values + column, sizeof(least));
		for (size_t at = column + width; at + FOLD_STRIP <= (size_t) count; at += width)
		{
			for (size_t o = 0; o < FOLD_STRIP / 8; o++)
			{
				Octet next = OCTET_AT(values + at + o * 8);
				OctetBits lower = next < least[o];

				least[o] = (Octet) (((OctetBits) next & lower) | ((OctetBits) least[o] & ~lower));
			}
		}
		memcpy(out + column, least, sizeof(least));
	}
}

KERNEL void
count_below_each(const float *restrict values, int count, int32_t *restrict ranks)
{
	for (int start = 0; start < count; start += 32)
	{
		size_t part = count - start < 32 ? count - start : 32;
		float these[32] = {0};
		int32_t below[32] = {0};

		memcpy(these, values + start, part * sizeof(float));
		for (int j = 0; j < count; j++)
		{
#pragma GCC unroll 4
			for (int i = 0; i < 32; i++)
				below[i] += values[j] < these[i];
		}
		memcpy(ranks + start, below, part * sizeof(int32_t));
	}
}

KERNEL int
positions_of_bits(const uint32_t *words, int count, int32_t *positions)
{
	int found = 0;

	for (int w = 0; w < count; w++)
		for (uint32_t bits = words[w]; bits != 0; bits &= bits - 1)
			positions[found++] = w * 32 + __builtin_ctz(bits);
	return found;
}

/* It is the highest of the values that have fewer than so many below them. */
KERNEL float
nth_of_few(const float *values, int count, int wanted)
{
	int32_t ranks[FOLD_STRIP];
	float nth = -INFINITY;

	count_below_each(values, count, ranks);
	for (int i = 0; i < count; i++)
	{
		float value = ranks[i] < wanted ? values[i] : -INFINITY;

		nth = value > nth ? value : nth;
	}
	return nth;
}

#define KERNEL_TABLE(isa)                                                                          \
	{                                                                                              \
		.name = (isa), .byte_sum = byte_sum, .l1_sum = l1_sum, .differing_bits = differing_bits,   \
		.popcount_sums = popcount_sums, .panel_sums = panel_sums, .score_sums = score_sums,        \
		.extremes = extremes, .positions_at_most = positions_at_most, .l2_sum = l2_sum,            \
		.dot_sum = dot_sum, .cosine_sums = cosine_sums, .all_finite = all_finite,                  \
		.half_to_float = half_to_float, .shift_and_scale = shift_and_scale,                        \
		.round_to_int16 = round_to_int16, .lookup_table = lookup_table,                            \
		.nearest_codewords = nearest_codewords, .cosine_rule = cosine_rule,                        \
		.count_at_most = count_at_most, .fold_minima = fold_minima,                                \
		.count_below_each = count_below_each, .lookup_sums = lookup_sums,                          \
		.positions_of_bits = positions_of_bits, .nth_of_few = nth_of_few                           \
	}

/* Define a kernel that calls NAME_of with a constant number of lanes, to keep sums in registers. */
#define WITH_CONSTANT_LANES(name, Element)                                                         \
	KERNEL void name(const Element *rows, int pairs, const void *const *queries, int lanes,        \
					 int32_t *sums)                                                                \
	{                                                                                              \
		KERNEL_ASSERT(lanes >= 1 && lanes <= KERNEL_LANES);                                        \
		lanes == 4	 ? name##_of(rows, pairs, queries, 4, sums)                                    \
		: lanes == 3 ? name##_of(rows, pairs, queries, 3, sums)                                    \
		: lanes == 2 ? name##_of(rows, pairs, queries, 2, sums)                                    \
					 : name##_of(rows, pairs, queries, 1, sums);                                   \
	}

#endif
