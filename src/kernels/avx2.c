/*
 * avx2.c
 *	  The kernels for x86-64 processors with AVX2 and FMA.
 */
#include "kernels/kernels.h"

#ifdef __x86_64__

#include <immintrin.h>

#define KERNEL static __attribute__((target("avx2,fma,popcnt")))
#include "kernels/portable.h"

#define LOAD(pointer) _mm256_loadu_si256((const __m256i *) (pointer))
#define STORE(pointer, value) _mm256_storeu_si256((__m256i *) (pointer), value)
#define LOAD_TWICE(pointer)                                                                        \
	_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *) (pointer)))

/* For each 8-bit mask, the numbers of its set bits, a byte each. */
static uint64_t bit_numbers[256];

/* Sixteen rows at a time, so that four queries' sums fit in registers. */
KERNEL_INLINE void
panel_sums_of(const int16_t *panel, int pairs, const void *const *queries, const int lanes,
			  int32_t *sums)
{
	for (size_t half = 0; half < KERNEL_ROWS; half += 16)
	{
		__m256i low[KERNEL_LANES] = {{0}};
		__m256i high[KERNEL_LANES] = {{0}};

		for (size_t p = 0; p < (size_t) pairs; p++)
		{
			__m256i low_rows = LOAD(panel + (p * KERNEL_ROWS + half) * 2);
			__m256i high_rows = LOAD(panel + (p * KERNEL_ROWS + half + 8) * 2);

			for (int l = 0; l < lanes; l++)
			{
				int32_t two;
				__m256i pair;

				memcpy(&two, (const int16_t *) queries[l] + p * 2, sizeof(two));
				pair = _mm256_set1_epi32(two);
				low[l] = _mm256_add_epi32(low[l], _mm256_madd_epi16(low_rows, pair));
				high[l] = _mm256_add_epi32(high[l], _mm256_madd_epi16(high_rows, pair));

				/* Without this the compiler copies every sum in each pass. */
				__asm__("" : "+x"(low[l]), "+x"(high[l]));
			}
		}
		for (size_t l = 0; l < (size_t) lanes; l++)
		{
			STORE(sums + l * KERNEL_ROWS + half, low[l]);
			STORE(sums + l * KERNEL_ROWS + half + 8, high[l]);
		}
	}
}

KERNEL_INLINE void
widen_into(int32_t *sums, __m256i narrow, bool add)
{
	__m256i low = _mm256_cvtepu16_epi32(_mm256_castsi256_si128(narrow));
	__m256i high = _mm256_cvtepu16_epi32(_mm256_extracti128_si256(narrow, 1));

	STORE(sums, add ? _mm256_add_epi32(low, LOAD(sums)) : low);
	STORE(sums + 8, add ? _mm256_add_epi32(high, LOAD(sums + 8)) : high);
}

/*
 * Bytes are summed as 16-bit words, and the odd bytes again alone; taking the
 * second sum out of the first leaves that of the even bytes.
 */
KERNEL_INLINE void
lookup_sums_of(const uint8_t *codes, int pairs, const void *const *tables, const int lanes,
			   int32_t *sums)
{
	const __m256i nibble = _mm256_set1_epi8(15);

	for (size_t start = 0; start < (size_t) pairs; start += LOOKUP_SPILL)
	{
		size_t end = start + LOOKUP_SPILL < (size_t) pairs ? start + LOOKUP_SPILL : (size_t) pairs;
		__m256i words[KERNEL_LANES] = {{0}};
		__m256i odd[KERNEL_LANES] = {{0}};

		for (size_t at = start * 32; at < end * 32; at += 32)
		{
			__m256i both = LOAD(codes + at);
			__m256i first = _mm256_and_si256(both, nibble);
			__m256i second = _mm256_and_si256(_mm256_srli_epi16(both, 4), nibble);

			for (int l = 0; l < lanes; l++)
			{
				const uint8_t *table = (const uint8_t *) tables[l] + at;
				__m256i bytes =
					_mm256_add_epi8(_mm256_shuffle_epi8(LOAD_TWICE(table), first),
									_mm256_shuffle_epi8(LOAD_TWICE(table + 16), second));

				words[l] = _mm256_add_epi16(words[l], bytes);
				odd[l] = _mm256_add_epi16(odd[l], _mm256_srli_epi16(bytes, 8));
				__asm__("" : "+x"(words[l]), "+x"(odd[l]));
			}
		}
		for (size_t l = 0; l < (size_t) lanes; l++)
		{
			__m256i even = _mm256_sub_epi16(words[l], _mm256_slli_epi16(odd[l], 8));

			widen_into(sums + l * KERNEL_ROWS, even, start > 0);
			widen_into(sums + l * KERNEL_ROWS + 16, odd[l], start > 0);
		}
	}
}

KERNEL uint32_t
score_sums(const int32_t *sums, const RowTerms *terms, const Lane *lane, int lanes,
		   float *restrict scores, uint32_t *restrict hits)
{
	const __m256i row_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
	uint32_t any = 0;

	for (int l = 0; l < lanes; l++, sums += KERNEL_ROWS, scores += KERNEL_ROWS)
	{
		__m256 step = _mm256_set1_ps(lane[l].step);
		__m256 offset = _mm256_set1_ps(lane[l].offset);
		__m256 base = _mm256_set1_ps(lane[l].base);
		__m256 limit = _mm256_set1_ps(lane[l].limit);
		__m256i within[4];
		__m256i bytes;

		for (size_t i = 0; i < 4; i++)
		{
			__m256 product = _mm256_fmadd_ps(_mm256_cvtepi32_ps(LOAD(sums + i * 8)), step, offset);
			__m256 score = _mm256_fmadd_ps(_mm256_loadu_ps(terms->scale + i * 8), product,
										   _mm256_loadu_ps(terms->bias + i * 8));

			score = _mm256_add_ps(score, base);
			_mm256_storeu_ps(scores + i * 8, score);
			within[i] = _mm256_castps_si256(_mm256_cmp_ps(score, limit, _CMP_LE_OQ));
		}
		bytes = _mm256_packs_epi16(_mm256_packs_epi32(within[0], within[1]),
								   _mm256_packs_epi32(within[2], within[3]));
		hits[l] = (uint32_t) _mm256_movemask_epi8(_mm256_permutevar8x32_epi32(bytes, row_order));
		any |= hits[l];
	}
	return any;
}

KERNEL void
extremes(const float *values, int count, float *lowest, float *highest)
{
	__m256 low;
	__m256 high;

	if (count < 8)
	{
		kernels_scalar.extremes(values, count, lowest, highest);
		return;
	}
	low = high = _mm256_loadu_ps(values + count - 8);
	for (int i = 0; i + 8 < count; i += 8)
	{
		low = _mm256_min_ps(low, _mm256_loadu_ps(values + i));
		high = _mm256_max_ps(high, _mm256_loadu_ps(values + i));
	}
	low = _mm256_min_ps(low, _mm256_permute2f128_ps(low, low, 1));
	high = _mm256_max_ps(high, _mm256_permute2f128_ps(high, high, 1));
	low = _mm256_min_ps(low, _mm256_permute_ps(low, 0x4e));
	high = _mm256_max_ps(high, _mm256_permute_ps(high, 0x4e));
	*lowest = _mm256_cvtss_f32(_mm256_min_ps(low, _mm256_permute_ps(low, 0xb1)));
	*highest = _mm256_cvtss_f32(_mm256_max_ps(high, _mm256_permute_ps(high, 0xb1)));
}

KERNEL int
positions_at_most(const float *values, int count, float limit, int32_t *positions)
{
	__m256 limits = _mm256_set1_ps(limit);
	int found = 0;
	int i = 0;

	for (; i + 8 <= count; i += 8)
	{
		int mask =
			_mm256_movemask_ps(_mm256_cmp_ps(_mm256_loadu_ps(values + i), limits, _CMP_LE_OQ));
		__m256i numbers = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long) bit_numbers[mask]));

		STORE(positions + found, _mm256_add_epi32(numbers, _mm256_set1_epi32(i)));
		found += __builtin_popcount(mask);
	}
	for (; i < count; i++)
	{
		positions[found] = i;
		found += values[i] <= limit;
	}
	return found;
}

/* The bits set in each byte, by looking up its halves. */
KERNEL_INLINE __m256i
count_in_bytes(__m256i bits)
{
	const __m256i counts = _mm256_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4, 0, 1, 1,
											2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4);
	const __m256i low = _mm256_set1_epi8(15);

	return _mm256_add_epi8(_mm256_shuffle_epi8(counts, bits & low),
						   _mm256_shuffle_epi8(counts, _mm256_srli_epi16(bits, 4) & low));
}

/* Four rows at a time.  A byte can hold the counts of 31 words. */
KERNEL_INLINE void
popcount_sums_of(const uint64_t *panel, int words, const void *const *queries, const int lanes,
				 int32_t *sums)
{
	const __m256i even = _mm256_setr_epi32(0, 2, 4, 6, 0, 2, 4, 6);

	for (size_t row = 0; row < KERNEL_ROWS; row += 4)
	{
		__m256i totals[KERNEL_LANES] = {0};

		for (size_t w = 0; w < (size_t) words;)
		{
			size_t end = w + 31 < (size_t) words ? w + 31 : (size_t) words;
			__m256i bytes[KERNEL_LANES] = {0};

			for (; w < end; w++)
			{
				__m256i rows = LOAD(panel + w * KERNEL_ROWS + row);

#pragma GCC unroll 4
				for (int l = 0; l < lanes; l++)
					bytes[l] = _mm256_add_epi8(
						bytes[l], count_in_bytes(rows ^ _mm256_set1_epi64x(
															((const int64_t *) queries[l])[w])));
			}
#pragma GCC unroll 4
			for (int l = 0; l < lanes; l++)
				totals[l] += _mm256_sad_epu8(bytes[l], _mm256_setzero_si256());
		}
#pragma GCC unroll 4
		for (size_t l = 0; l < (size_t) lanes; l++)
			_mm_storeu_si128((__m128i *) (sums + l * KERNEL_ROWS + row),
							 _mm256_castsi256_si128(_mm256_permutevar8x32_epi32(totals[l], even)));
	}
}

WITH_CONSTANT_LANES(popcount_sums, uint64_t)
WITH_CONSTANT_LANES(panel_sums, int16_t)
WITH_CONSTANT_LANES(lookup_sums, uint8_t)

static const Kernels table = KERNEL_TABLE("avx2");

const Kernels *
kernels_avx2(void)
{
	if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
		return NULL;
	for (int mask = 0; mask < 256; mask++)
	{
		bit_numbers[mask] = 0;
		for (int bit = 7; bit >= 0; bit--)
			if (mask & (1 << bit))
				bit_numbers[mask] = bit_numbers[mask] << 8 | bit;
	}
	return &table;
}

#endif
