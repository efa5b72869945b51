/*
 * neon.c
 *	  The kernels for 64-bit Arm processors.
 */
#include "kernels/kernels.h"

#ifdef __AARCH64EL__

#include <arm_neon.h>

#include "kernels/portable.h"

/* Sixteen rows at a time; the load splits their even and odd dimensions. */
KERNEL_INLINE void
panel_sums_of(const int16_t *panel, int pairs, const void *const *queries, const int lanes,
			  int32_t *sums)
{
	for (size_t half = 0; half < KERNEL_ROWS; half += 16)
	{
		int32x4_t totals[KERNEL_LANES][4] = {{{0}}};

		for (size_t p = 0; p < (size_t) pairs; p++)
		{
			int16x8x2_t low = vld2q_s16(panel + (p * KERNEL_ROWS + half) * 2);
			int16x8x2_t high = vld2q_s16(panel + (p * KERNEL_ROWS + half + 8) * 2);

			for (int l = 0; l < lanes; l++)
			{
				for (int d = 0; d < 2; d++)
				{
					int16x8_t element = vld1q_dup_s16((const int16_t *) queries[l] + p * 2 + d);
					int16x4_t four = vget_low_s16(element);

					totals[l][0] = vmlal_s16(totals[l][0], vget_low_s16(low.val[d]), four);
					totals[l][1] = vmlal_high_s16(totals[l][1], low.val[d], element);
					totals[l][2] = vmlal_s16(totals[l][2], vget_low_s16(high.val[d]), four);
					totals[l][3] = vmlal_high_s16(totals[l][3], high.val[d], element);
				}
			}
		}
		for (size_t l = 0; l < (size_t) lanes; l++)
			for (size_t i = 0; i < 4; i++)
				vst1q_s32(sums + l * KERNEL_ROWS + half + i * 4, totals[l][i]);
	}
}

KERNEL_INLINE void
widen_into(int32_t *sums, uint16x8_t narrow)
{
	uint32_t *wide = (uint32_t *) sums;

	vst1q_u32(wide, vaddw_u16(vld1q_u32(wide), vget_low_u16(narrow)));
	vst1q_u32(wide + 4, vaddw_high_u16(vld1q_u32(wide + 4), narrow));
}

/*
 * Bytes are summed as 16-bit words, and the odd bytes again alone; taking the
 * second sum out of the first leaves that of the even bytes.
 */
KERNEL_INLINE void
lookup_sums_of(const uint8_t *codes, int pairs, const void *const *tables, const int lanes,
			   int32_t *sums)
{
	memset(sums, 0, sizeof(int32_t) * KERNEL_ROWS * lanes);
	for (size_t start = 0; start < (size_t) pairs; start += LOOKUP_SPILL)
	{
		size_t end = start + LOOKUP_SPILL < (size_t) pairs ? start + LOOKUP_SPILL : (size_t) pairs;
		uint16x8_t words[KERNEL_LANES][2] = {{{0}}};
		uint16x8_t odd[KERNEL_LANES][2] = {{{0}}};

		for (size_t at = start * 32; at < end * 32; at += 32)
		{
			for (size_t half = 0; half < 2; half++)
			{
				uint8x16_t both = vld1q_u8(codes + at + half * 16);
				uint8x16_t first = vandq_u8(both, vdupq_n_u8(15));
				uint8x16_t second = vshrq_n_u8(both, 4);

				for (int l = 0; l < lanes; l++)
				{
					const uint8_t *table = (const uint8_t *) tables[l] + at;
					uint16x8_t bytes =
						vreinterpretq_u16_u8(vaddq_u8(vqtbl1q_u8(vld1q_u8(table), first),
													  vqtbl1q_u8(vld1q_u8(table + 16), second)));

					words[l][half] = vaddq_u16(words[l][half], bytes);
					odd[l][half] = vsraq_n_u16(odd[l][half], bytes, 8);
				}
			}
		}
		for (size_t l = 0; l < (size_t) lanes; l++)
		{
			for (size_t half = 0; half < 2; half++)
			{
				int32_t *out = sums + l * KERNEL_ROWS + half * 8;

				widen_into(out, vsubq_u16(words[l][half], vshlq_n_u16(odd[l][half], 8)));
				widen_into(out + 16, odd[l][half]);
			}
		}
	}
}

/* Bit i is set if value i is within the limit. */
KERNEL_INLINE uint32_t
bits_at_most(float32x4_t values, float limit)
{
	const uint32x4_t weights = {1, 2, 4, 8};

	return vaddvq_u32(vandq_u32(vcleq_f32(values, vdupq_n_f32(limit)), weights));
}

KERNEL uint32_t
score_sums(const int32_t *sums, const RowTerms *terms, const Lane *lane, int lanes,
		   float *restrict scores, uint32_t *restrict hits)
{
	uint32_t any = 0;

	for (int l = 0; l < lanes; l++, sums += KERNEL_ROWS, scores += KERNEL_ROWS)
	{
		uint32_t within = 0;

		for (int row = 0; row < KERNEL_ROWS; row += 4)
		{
			float32x4_t product = vfmaq_n_f32(vdupq_n_f32(lane[l].offset),
											  vcvtq_f32_s32(vld1q_s32(sums + row)), lane[l].step);
			float32x4_t score =
				vfmaq_f32(vld1q_f32(terms->bias + row), vld1q_f32(terms->scale + row), product);

			score = vaddq_f32(score, vdupq_n_f32(lane[l].base));
			vst1q_f32(scores + row, score);
			within |= bits_at_most(score, lane[l].limit) << row;
		}
		hits[l] = within;
		any |= within;
	}
	return any;
}

KERNEL void
extremes(const float *values, int count, float *lowest, float *highest)
{
	float32x4_t low;
	float32x4_t high;

	if (count < 4)
	{
		kernels_scalar.extremes(values, count, lowest, highest);
		return;
	}
	low = high = vld1q_f32(values + count - 4);
	for (int i = 0; i + 4 < count; i += 4)
	{
		low = vminq_f32(low, vld1q_f32(values + i));
		high = vmaxq_f32(high, vld1q_f32(values + i));
	}
	*lowest = vminvq_f32(low);
	*highest = vmaxvq_f32(high);
}

KERNEL int
positions_at_most(const float *values, int count, float limit, int32_t *positions)
{
	int found = 0;
	int i = 0;

	for (; i + 4 <= count; i += 4)
		for (uint32_t bits = bits_at_most(vld1q_f32(values + i), limit); bits; bits &= bits - 1)
			positions[found++] = i + __builtin_ctz(bits);
	for (; i < count; i++)
		if (values[i] <= limit)
			positions[found++] = i;
	return found;
}

/* Four rows at a time.  Each 16-bit sum grows by at most 16 for a word. */
KERNEL_INLINE void
popcount_sums_of(const uint64_t *panel, int words, const void *const *queries, const int lanes,
				 int32_t *sums)
{
	KERNEL_ASSERT(words < UINT16_MAX / 16);
	for (size_t row = 0; row < KERNEL_ROWS; row += 4)
	{
		uint16x8_t totals[KERNEL_LANES][2] = {0};

		for (size_t w = 0; w < (size_t) words; w++)
		{
#pragma GCC unroll 4
			for (int l = 0; l < lanes; l++)
			{
				uint64x2_t word = vld1q_dup_u64((const uint64_t *) queries[l] + w);

				for (size_t i = 0; i < 2; i++)
				{
					uint64x2_t rows = vld1q_u64(panel + w * KERNEL_ROWS + row + i * 2);

					totals[l][i] = vpadalq_u8(
						totals[l][i], vcntq_u8(vreinterpretq_u8_u64(veorq_u64(rows, word))));
				}
			}
		}
		for (size_t l = 0; l < (size_t) lanes; l++)
			vst1q_s32(sums + l * KERNEL_ROWS + row,
					  vreinterpretq_s32_u32(
						  vpaddq_u32(vpaddlq_u16(totals[l][0]), vpaddlq_u16(totals[l][1]))));
	}
}

WITH_CONSTANT_LANES(popcount_sums, uint64_t)
WITH_CONSTANT_LANES(panel_sums, int16_t)
WITH_CONSTANT_LANES(lookup_sums, uint8_t)

const Kernels kernels_neon = KERNEL_TABLE("neon");

#endif
