/*
 * avx512.c
 *	  The kernels for x86-64 processors with AVX-512, VBMI, VNNI and VPOPCNTDQ: Ice Lake,
 *	  Zen 4 and later.
 */
#include "kernels/kernels.h"

#ifdef __x86_64__

#include <immintrin.h>

#define KERNEL                                                                                     \
	static __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni,"       \
								 "avx512vpopcntdq,fma,popcnt")))
#include "kernels/portable.h"

#define ROW_NUMBERS _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15)

/* The lanes of a vector that starts "left" values before the end. */
KERNEL_INLINE __mmask16
lanes_within(int left)
{
	return left >= 16 ? 0xffff : (__mmask16) ((1U << left) - 1);
}

/* A block's sums for each query: rows 0 to 15, and rows 16 to 31. */
typedef struct BlockSums
{
	__m512i low[KERNEL_LANES];
	__m512i high[KERNEL_LANES];
} BlockSums;

KERNEL_INLINE void
store_both(const BlockSums *a, const BlockSums *b, const int lanes, int32_t *sums)
{
#pragma GCC unroll 4
	for (size_t l = 0; l < (size_t) lanes; l++)
	{
		_mm512_storeu_si512(sums + l * KERNEL_ROWS, _mm512_add_epi32(a->low[l], b->low[l]));
		_mm512_storeu_si512(sums + l * KERNEL_ROWS + 16, _mm512_add_epi32(a->high[l], b->high[l]));
	}
}

KERNEL_INLINE void
add_pair(const int16_t *panel, size_t p, const void *const *queries, const int lanes, BlockSums *to)
{
	__m512i low_rows = _mm512_loadu_si512(panel + p * KERNEL_ROWS * 2);
	__m512i high_rows = _mm512_loadu_si512(panel + p * KERNEL_ROWS * 2 + 32);

#pragma GCC unroll 4
	for (int l = 0; l < lanes; l++)
	{
		int32_t two;
		__m512i pair;

		memcpy(&two, (const int16_t *) queries[l] + p * 2, sizeof(two));
		pair = _mm512_set1_epi32(two);
		to->low[l] = _mm512_dpwssd_epi32(to->low[l], low_rows, pair);
		to->high[l] = _mm512_dpwssd_epi32(to->high[l], high_rows, pair);

		/* Without this the compiler copies every sum in each pass. */
		__asm__("" : "+v"(to->low[l]), "+v"(to->high[l]));
	}
}

/* Even and odd pairs have sums of their own, so that no addition waits for the last. */
KERNEL_INLINE void
panel_sums_of(const int16_t *panel, int pairs, const void *const *queries, const int lanes,
			  int32_t *sums)
{
	BlockSums even = {0};
	BlockSums odd = {0};
	size_t p = 0;

	for (; p + 2 <= (size_t) pairs; p += 2)
	{
		add_pair(panel, p, queries, lanes, &even);
		add_pair(panel, p + 1, queries, lanes, &odd);
	}
	if (p < (size_t) pairs)
		add_pair(panel, p, queries, lanes, &even);
	store_both(&even, &odd, lanes, sums);
}

/* Indexes into four subvectors' tables, 32 bits a row, for rows 0 to 15 and 16 to 31. */
typedef struct Choices
{
	__m512i low;
	__m512i high;
} Choices;

KERNEL_INLINE Choices
spread_codes(const uint8_t *codes, __mmask64 present)
{
	/* Eight bytes get both bytes of rows r, r + 1, r + 16 and r + 17; see lookup_position. */
	const __m512i by_row =
		(__m512i){0, 1, 2, 3, 4, 5, 6, 7} * 0x0404040404040404 + 0x2303210122022000;
	const __m512i low_nibbles = _mm512_set1_epi64(0x1c1814100c080400);
	const __m512i high_nibbles = _mm512_set1_epi64(0x3c3834302c282420);
	const __m512i nibble = _mm512_set1_epi8(15);
	const __m512i table_starts = _mm512_set1_epi32(0x30201000);
	__m512i both = _mm512_permutexvar_epi8(by_row, _mm512_maskz_loadu_epi8(present, codes));

	return (Choices){(_mm512_multishift_epi64_epi8(low_nibbles, both) & nibble) | table_starts,
					 (_mm512_multishift_epi64_epi8(high_nibbles, both) & nibble) | table_starts};
}

KERNEL_INLINE __m512i
add_chosen(__m512i sums, __m512i first, __m512i first_table, __m512i second, __m512i second_table)
{
	__m512i bytes = _mm512_add_epi8(_mm512_permutexvar_epi8(first, first_table),
									_mm512_permutexvar_epi8(second, second_table));

	return _mm512_dpbusd_epi32(sums, bytes, _mm512_set1_epi8(1));
}

/* Look up eight subvectors, or as many as the masks leave, from byte "at" of codes and tables. */
KERNEL_INLINE void
add_lookups(const uint8_t *codes, const void *const *tables, const int lanes, size_t at,
			__mmask64 first_mask, __mmask64 second_mask, BlockSums *to)
{
	Choices first = spread_codes(codes + at, first_mask);
	Choices second = spread_codes(codes + at + 64, second_mask);

#pragma GCC unroll 4
	for (int l = 0; l < lanes; l++)
	{
		__m512i a = _mm512_maskz_loadu_epi8(first_mask, (const uint8_t *) tables[l] + at);
		__m512i b = _mm512_maskz_loadu_epi8(second_mask, (const uint8_t *) tables[l] + at + 64);

		__asm__("" : "+v"(a), "+v"(b));
		to->low[l] = add_chosen(to->low[l], first.low, a, second.low, b);
		to->high[l] = add_chosen(to->high[l], first.high, a, second.high, b);
		__asm__("" : "+v"(to->low[l]), "+v"(to->high[l]));
	}
}

KERNEL_INLINE void
lookup_sums_of(const uint8_t *codes, int pairs, const void *const *tables, const int lanes,
			   int32_t *sums)
{
	const size_t bytes = (size_t) pairs * KERNEL_ROWS;
	const BlockSums none = {0};
	BlockSums all = {0};
	size_t at = 0;

	for (; at + 128 <= bytes; at += 128)
		add_lookups(codes, tables, lanes, at, UINT64_MAX, UINT64_MAX, &all);
	if (at < bytes)
		add_lookups(codes, tables, lanes, at, pairs % 4 > 1 ? UINT64_MAX : UINT32_MAX,
					pairs % 4 > 2 ? UINT32_MAX : 0, &all);
	store_both(&all, &none, lanes, sums);
}

KERNEL uint32_t
score_sums(const int32_t *sums, const RowTerms *terms, const Lane *lane, int lanes,
		   float *restrict scores, uint32_t *restrict hits)
{
	uint32_t any = 0;

	for (int l = 0; l < lanes; l++, sums += KERNEL_ROWS, scores += KERNEL_ROWS)
	{
		uint32_t within = 0;

		for (size_t i = 0; i < KERNEL_ROWS; i += 16)
		{
			__m512 product =
				_mm512_fmadd_ps(_mm512_cvtepi32_ps(_mm512_loadu_si512(sums + i)),
								_mm512_set1_ps(lane[l].step), _mm512_set1_ps(lane[l].offset));
			__m512 score = _mm512_fmadd_ps(_mm512_loadu_ps(terms->scale + i), product,
										   _mm512_loadu_ps(terms->bias + i)) +
						   lane[l].base;

			_mm512_storeu_ps(scores + i, score);
			within |=
				(uint32_t) _mm512_cmp_ps_mask(score, _mm512_set1_ps(lane[l].limit), _CMP_LE_OQ)
				<< i;
		}
		any |= hits[l] = within;
	}
	return any;
}

KERNEL void
extremes(const float *values, int count, float *lowest, float *highest)
{
	__m512 low = _mm512_set1_ps(INFINITY);
	__m512 high = _mm512_set1_ps(-INFINITY);

	for (int i = 0; i < count; i += 16)
	{
		__mmask16 present = lanes_within(count - i);
		__m512 next = _mm512_maskz_loadu_ps(present, values + i);

		low = _mm512_mask_min_ps(low, present, low, next);
		high = _mm512_mask_max_ps(high, present, high, next);
	}
	*lowest = _mm512_reduce_min_ps(low);
	*highest = _mm512_reduce_max_ps(high);
}

/* A bit for each of the next values, up to 16, that is within the limit. */
KERNEL_INLINE __mmask16
at_most(const float *values, int left, float limit)
{
	__mmask16 present = lanes_within(left);

	return _mm512_mask_cmp_ps_mask(present, _mm512_maskz_loadu_ps(present, values),
								   _mm512_set1_ps(limit), _CMP_LE_OQ);
}

KERNEL int
masked_count_at_most(const float *values, int count, float limit)
{
	int found = 0;
	int i = 0;

	for (; i + 16 < count; i += 16)
		found += __builtin_popcount(at_most(values + i, 16, limit));
	return found + __builtin_popcount(at_most(values + i, count - i, limit));
}

KERNEL int
positions_at_most(const float *values, int count, float limit, int32_t *positions)
{
	int found = 0;

	for (int i = 0; i < count; i += 16)
	{
		__mmask16 within = at_most(values + i, count - i, limit);
		__m512i numbers = _mm512_add_epi32(ROW_NUMBERS, _mm512_set1_epi32(i));

		_mm512_storeu_si512(positions + found, _mm512_maskz_compress_epi32(within, numbers));
		found += __builtin_popcount(within);
	}
	return found;
}

KERNEL int
compressed_positions_of_bits(const uint32_t *words, int count, int32_t *positions)
{
	__m512i numbers = ROW_NUMBERS;
	int found = 0;

	for (int half = 0; half < 2 * count; half++)
	{
		__mmask16 bits = (__mmask16) (words[half / 2] >> half % 2 * 16);

		_mm512_storeu_si512(positions + found, _mm512_maskz_compress_epi32(bits, numbers));
		numbers = _mm512_add_epi32(numbers, _mm512_set1_epi32(16));
		found += __builtin_popcount(bits);
	}
	return found;
}

KERNEL float
masked_nth_of_few(const float *values, int count, int wanted)
{
	__mmask16 present[2] = {lanes_within(count), count > 16 ? lanes_within(count - 16) : 0};
	__m512 these[2] = {_mm512_maskz_loadu_ps(present[0], values),
					   _mm512_maskz_loadu_ps(present[1], values + 16)};
	__m512i below[2] = {0};
	__m512 nth = _mm512_set1_ps(-INFINITY);

	for (int i = 0; i < count; i++)
		for (int h = 0; h < 2; h++)
			below[h] =
				_mm512_sub_epi32(below[h], _mm512_movm_epi32(_mm512_cmp_ps_mask(
											   _mm512_set1_ps(values[i]), these[h], _CMP_LT_OQ)));
	for (int h = 0; h < 2; h++)
		nth = _mm512_mask_max_ps(
			nth, _mm512_mask_cmplt_epi32_mask(present[h], below[h], _mm512_set1_epi32(wanted)), nth,
			these[h]);
	return _mm512_reduce_max_ps(nth);
}

KERNEL_INLINE void
popcount_sums_of(const uint64_t *panel, int words, const void *const *queries, const int lanes,
				 int32_t *sums)
{
	__m512i totals[KERNEL_LANES][KERNEL_ROWS / 8] = {0};

	for (size_t w = 0; w < (size_t) words; w++, panel += KERNEL_ROWS)
	{
#pragma GCC unroll 4
		for (int l = 0; l < lanes; l++)
		{
			__m512i word = _mm512_set1_epi64(((const int64_t *) queries[l])[w]);

#pragma GCC unroll 4
			for (size_t i = 0; i < KERNEL_ROWS / 8; i++)
				totals[l][i] += _mm512_popcnt_epi64(_mm512_loadu_si512(panel + i * 8) ^ word);
		}
	}
#pragma GCC unroll 4
	for (size_t l = 0; l < (size_t) lanes; l++)
	{
#pragma GCC unroll 2
		for (size_t i = 0; i < KERNEL_ROWS / 8; i += 2)
			_mm512_storeu_si512(sums + l * KERNEL_ROWS + i * 8,
								_mm512_permutex2var_epi32(totals[l][i],
														  _mm512_slli_epi32(ROW_NUMBERS, 1),
														  totals[l][i + 1]));
	}
}

WITH_CONSTANT_LANES(popcount_sums, uint64_t)
WITH_CONSTANT_LANES(panel_sums, int16_t)
WITH_CONSTANT_LANES(lookup_sums, uint8_t)

static Kernels table = KERNEL_TABLE("avx512");

const Kernels *
kernels_avx512(void)
{
	bool runs = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
				__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vbmi") &&
				__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vpopcntdq");

	table.count_at_most = masked_count_at_most;
	table.positions_of_bits = compressed_positions_of_bits;
	table.nth_of_few = masked_nth_of_few;
	return runs ? &table : NULL;
}

#endif
