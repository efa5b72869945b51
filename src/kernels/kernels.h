/*
 * kernels.h
 *	  The inner loops, in one table for each instruction set.
 *
 * Every table gives the scalar table's results, bit for bit.
 */
#ifndef BATCHIVF_KERNELS_H
#define BATCHIVF_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* PostgreSQL's Assert, for code that is also linked without the server. */
#ifdef USE_ASSERT_CHECKING
#include <assert.h>
#define KERNEL_ASSERT(condition) assert(condition)
#else
#define KERNEL_ASSERT(condition) ((void) 0)
#endif

/* The scan kernels take this many rows, against up to this many queries. */
#define KERNEL_ROWS 32
#define KERNEL_LANES 4

/* Lookup tables have 7-bit entries, so that two can be added in a byte. */
#define LOOKUP_ENTRIES 16
#define LOOKUP_ZERO 63

/* This many bytes of a row's code can be summed in 16 bits. */
#define LOOKUP_SPILL 256

#define FOLD_STRIP 32

/* One query in a kernel call: how its sums become scores, and the highest score it wants. */
typedef struct Lane
{
	float step;
	float offset;
	float base;
	float limit;
} Lane;

/* Each row's own terms in its score: see model/codes.h. */
typedef struct RowTerms
{
	float bias[KERNEL_ROWS];
	float scale[KERNEL_ROWS];
} RowTerms;

typedef struct Kernels
{
	const char *name;

	/* Sums over two vectors.  cosine_sums gives a.b, a.a and b.b. */
	float (*l2_sum)(const float *a, const float *b, int dims);
	float (*l1_sum)(const float *a, const float *b, int dims);
	float (*dot_sum)(const float *a, const float *b, int dims);
	void (*cosine_sums)(const float *a, const float *b, int dims, float *sums);

	/* The inner product of bytes and 16-bit integers, which must fit in 32 bits. */
	int32_t (*byte_sum)(const int8_t *a, const int16_t *b, int dims);

	bool (*all_finite)(const float *values, size_t count);
	void (*half_to_float)(const uint16_t *in, float *out, size_t count);

	/* out = (in - shift) * factor; returns its squared length. */
	float (*shift_and_scale)(const float *in, const float *shift, float factor, int count,
							 float *out);

	/* out = in * factor, rounded; the products must fit. */
	void (*round_to_int16)(const float *in, float factor, int count, int16_t *out);

	/*
	 * sums[lane][row] = the inner product of a query and a row, which must fit in 32 bits.
	 * A panel is a block of rows as [pairs of dimensions][KERNEL_ROWS][2].
	 */
	void (*panel_sums)(const int16_t *panel, int pairs, const void *const *queries, int lanes,
					   int32_t *sums);

	/*
	 * sums[lane][row] = the sum of the table entries that a row's 4-bit codes
	 * choose.  The codes are [pairs][KERNEL_ROWS], in lookup_position order,
	 * the low half of a byte first; a table is [2 * pairs][LOOKUP_ENTRIES].
	 */
	void (*lookup_sums)(const uint8_t *codes, int pairs, const void *const *tables, int lanes,
						int32_t *sums);

	/*
	 * In how many bits two vectors differ; and sums[lane][row] = the same for a query and each
	 * row of a panel, which is [words][KERNEL_ROWS].  Those queries are aligned as words.
	 */
	int (*differing_bits)(const uint8_t *a, const uint8_t *b, int bytes);
	void (*popcount_sums)(const uint64_t *panel, int words, const void *const *queries, int lanes,
						  int32_t *sums);

	/*
	 * scores[lane][row] = scale * (sum * step + offset) + bias + base, with
	 * fused multiplications.  hits[lane] has a bit for each row within the
	 * limit.  Returns the union of the hits.
	 */
	uint32_t (*score_sums)(const int32_t *sums, const RowTerms *terms, const Lane *lane, int lanes,
						   float *scores, uint32_t *hits);

	/*
	 * Make a query's lookup table, and return the value of one unit in its entries.
	 * Subvector s has dimensions starts[s] .. starts[s + 1] - 1, and the codebook is
	 * [dimension][LOOKUP_ENTRIES].  scratch has a float for each entry.
	 */
	float (*lookup_table)(const float *query, const float *codebook, const int32_t *starts,
						  int subvectors, float *scratch, uint8_t *table);

	/* Each subvector's nearest of 16 or 256 codewords; the codebook is [dimension][words]. */
	void (*nearest_codewords)(const float *row, const float *codebook, int words,
							  const int32_t *starts, int subvectors, uint8_t *nearest);

	/*
	 * The law of cosines.  A query lies at sqrt(squares[i]) from a centroid, and a row at
	 * radii[i] (or as far as the query, if that is less), at an angle with the given
	 * cosine.  out[i] = their squared distance.
	 */
	void (*cosine_rule)(const float *squares, const float *radii, float cosine, int count,
						float *out);

	/* None of these takes a NaN.  positions_at_most may write 16 slots past its result. */
	void (*extremes)(const float *values, int count, float *lowest, float *highest);
	int (*count_at_most)(const float *values, int count, float limit);
	int (*positions_at_most)(const float *values, int count, float limit, int32_t *positions);

	/* The numbers of the bits that are set.  It may write as far past its result. */
	int (*positions_of_bits)(const uint32_t *words, int count, int32_t *positions);

	/* The wanted-th lowest of up to FOLD_STRIP values, from 1. */
	float (*nth_of_few)(const float *values, int count, int wanted);

	/*
	 * out[i] = the least of values[i], values[i + width], ..., leaving out any
	 * after the last whole FOLD_STRIP.  width is a multiple of that, and at most count.
	 */
	void (*fold_minima)(const float *values, int count, int width, float *out);

	/* ranks[i] = how many values are below values[i]. */
	void (*count_below_each)(const float *values, int count, int32_t *ranks);
} Kernels;

/* Where a row's byte lies among a block's; this order saves the vector kernels a shuffle. */
static inline int
lookup_position(int row)
{
	return (row % 16) * 2 + row / 16;
}

extern const Kernels kernels_scalar;
extern const Kernels kernels_neon;

/* Each is NULL if this processor cannot run it. */
extern const Kernels *kernels_avx512(void);
extern const Kernels *kernels_avx2(void);

/* The tables that this processor can run, best first, then NULL. */
extern const Kernels *const *kernels_available(void);

extern const Kernels *kernels_chosen;
extern const Kernels *kernels_choose(void);

/* The best table here, unless BATCHIVF_ISA in the environment names another that can run. */
static inline const Kernels *
kernels(void)
{
	return kernels_chosen ? kernels_chosen : kernels_choose();
}

/* Narrow to IEEE half precision, rounding to nearest even; too large becomes infinity. */
extern void float_to_half(const float *in, uint16_t *out, size_t count);

#endif
