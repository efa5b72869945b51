/*
 * kernels_test.c
 *	  Each vector kernel against the scalar one, and the rest against plain arithmetic.
 *
 * Inputs are allocated at their exact size, so that a sanitizer sees a stray read.
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/bits.h"
#include "kernels/kernels.h"
#include "kernels/select.h"

#define CHECK(condition) check(condition, #condition, __LINE__)
#define SAME(a, b, count) (memcmp(a, b, (count) * sizeof(*(a))) == 0)

static const int sizes[] = {1, 2, 3, 7, 8, 9, 31, 32, 33, 100, 256, 257, 769, 4096, 16000};
static const Kernels *const reference = &kernels_scalar;
static const Kernels *tested;
static int size;
static int failures;
static void *blocks[64];
static int block_count;

static void
check(bool holds, const char *text, int line)
{
	if (!holds && failures++ < 20)
		printf("line %d, size %d: %s\n", line, size, text);
}

static uint32_t
draw(void)
{
	static uint64_t state = 1;

	state = state * 6364136223846793005U + 1442695040888963407U;
	return (uint32_t) (state >> 33);
}

static void *
zeros(size_t count, size_t each)
{
	return blocks[block_count++] = calloc(count, each);
}

static float *
random_floats(size_t count)
{
	float *values = zeros(count, sizeof(float));

	for (size_t i = 0; i < count; i++)
		values[i] = (float) draw() / 0x1p30f - 1;
	return values;
}

static void
test_sums(void)
{
	float *a = random_floats(size);
	float *b = random_floats(size);
	float *out[2] = {random_floats(size), random_floats(size)};
	int16_t *whole[2] = {zeros(size, 2), zeros(size, 2)};
	float sums[2][3];

	CHECK(tested->l2_sum(a, b, size) == reference->l2_sum(a, b, size));
	CHECK(tested->l1_sum(a, b, size) == reference->l1_sum(a, b, size));
	CHECK(tested->dot_sum(a, b, size) == reference->dot_sum(a, b, size));
	tested->cosine_sums(a, b, size, sums[0]);
	reference->cosine_sums(a, b, size, sums[1]);
	CHECK(SAME(sums[0], sums[1], 3));
	CHECK(tested->shift_and_scale(a, b, 0.3f, size, out[0]) ==
		  reference->shift_and_scale(a, b, 0.3f, size, out[1]));
	CHECK(SAME(out[0], out[1], size));
	tested->cosine_rule(a, b, 0.6f, size, out[0]);
	reference->cosine_rule(a, b, 0.6f, size, out[1]);
	CHECK(SAME(out[0], out[1], size));
	tested->round_to_int16(a, 32767, size, whole[0]);
	for (int i = 0; i < size; i++)
		whole[1][i] = (int16_t) lrintf(a[i] * 32767);
	CHECK(SAME(whole[0], whole[1], size));
	tested->round_to_int16(a, 32, size, whole[0]);
	CHECK(tested->byte_sum((const int8_t *) b, whole[0], size) ==
		  reference->byte_sum((const int8_t *) b, whole[0], size));
	CHECK(tested->all_finite(a, size));
	a[draw() % size] = draw() % 2 ? NAN : -INFINITY;
	CHECK(!tested->all_finite(a, size));
}

/* The scales reach where single-precision sums overflow and underflow. */
static void
test_distances(void)
{
	static const float scales[] = {1, 1e30f, 1e-30f};

	for (int s = 0; s < 3; s++)
	{
		float *a = random_floats(size);
		float *b = random_floats(size);
		double ab = 0, aa = 0, bb = 0, gap = 0, walk = 0;

		for (int i = 0; i < size; i++)
		{
			double x = a[i] *= scales[s];
			double y = b[i] *= scales[s];

			ab += x * y;
			aa += x * x;
			bb += y * y;
			gap += (x - y) * (x - y);
			walk += fabs(x - y);
		}
		CHECK(fabs(distance_between(METRIC_L1, a, b, size) / walk - 1) < 1e-5);
		CHECK(fabs(distance_between(METRIC_L2, a, b, size) / sqrt(gap) - 1) < 1e-5);
		CHECK(fabs(distance_between(METRIC_IP, a, b, size) + ab) < 1e-5 * sqrt(aa * bb));
		CHECK(fabs(distance_between(METRIC_COSINE, a, b, size) - 1 + ab / sqrt(aa * bb)) < 1e-5);
		CHECK(distance_between(METRIC_L2, a, a, size) == 0);
		CHECK(distance_between(METRIC_COSINE, a, a, size) == 0);
		CHECK(isnan(distance_between(METRIC_COSINE, a, zeros(size, 4), size)));
	}
}

static void
test_scans(void)
{
	size_t cells = (size_t) size * KERNEL_ROWS;
	int16_t *panel = zeros(cells * 2, sizeof(int16_t));
	uint8_t *codes = zeros(cells, 1);
	const void *queries[KERNEL_LANES];
	const void *tables[KERNEL_LANES];
	int32_t sums[2][KERNEL_LANES * KERNEL_ROWS];
	float scores[2][KERNEL_LANES * KERNEL_ROWS];
	uint32_t hits[2][KERNEL_LANES];
	const RowTerms *terms = (RowTerms *) random_floats(sizeof(RowTerms) / sizeof(float));
	const Lane *lane = (Lane *) random_floats(KERNEL_LANES * sizeof(Lane) / sizeof(float));

	for (size_t i = 0; i < cells * 2; i++)
		panel[i] = (int16_t) ((int) (draw() % 511) - 255);
	for (size_t i = 0; i < cells; i++)
		codes[i] = (uint8_t) draw();
	for (int l = 0; l < KERNEL_LANES; l++)
	{
		int16_t *query = zeros((size_t) size * 2, sizeof(int16_t));
		uint8_t *table = zeros(cells, 1);

		for (int i = 0; i < size * 2; i++)
			query[i] = (int16_t) ((int) (draw() % 511) - 255);
		for (size_t i = 0; i < cells; i++)
			table[i] = l == 0 ? 2 * LOOKUP_ZERO : draw() % (2 * LOOKUP_ZERO + 1);
		queries[l] = query;
		tables[l] = table;
	}
	for (size_t lanes = 1; lanes <= KERNEL_LANES; lanes++)
	{
		tested->lookup_sums(codes, size, tables, (int) lanes, sums[0]);
		reference->lookup_sums(codes, size, tables, (int) lanes, sums[1]);
		CHECK(SAME(sums[0], sums[1], lanes * KERNEL_ROWS));
		CHECK(sums[0][0] == size * 4 * LOOKUP_ZERO);
		tested->panel_sums(panel, size, queries, (int) lanes, sums[0]);
		reference->panel_sums(panel, size, queries, (int) lanes, sums[1]);
		CHECK(SAME(sums[0], sums[1], lanes * KERNEL_ROWS));
		CHECK(tested->score_sums(sums[0], terms, lane, (int) lanes, scores[0], hits[0]) ==
			  reference->score_sums(sums[0], terms, lane, (int) lanes, scores[1], hits[1]));
		CHECK(SAME(scores[0], scores[1], lanes * KERNEL_ROWS) && SAME(hits[0], hits[1], lanes));
	}
}

static void
test_codebooks(void)
{
	int parts = (size + 2) / 3;
	size_t entries = (size_t) parts * LOOKUP_ENTRIES;
	float *row = random_floats(size);
	float *codebook = random_floats((size_t) size * 256);
	float *scratch = random_floats(entries);
	int32_t *starts = zeros(parts + 1, sizeof(int32_t));
	uint8_t *out[2] = {zeros(entries, 1), zeros(entries, 1)};

	for (int s = 0; s <= parts; s++)
		starts[s] = s * 3 < size ? s * 3 : size;
	CHECK(tested->lookup_table(row, codebook, starts, parts, scratch, out[0]) ==
		  reference->lookup_table(row, codebook, starts, parts, scratch, out[1]));
	CHECK(SAME(out[0], out[1], entries));
	for (size_t words = 16; words <= 256; words *= 16)
	{
		tested->nearest_codewords(row, codebook, (int) words, starts, parts, out[0]);
		reference->nearest_codewords(row, codebook, (int) words, starts, parts, out[1]);
		CHECK(SAME(out[0], out[1], parts));
		for (int d = 0; d < size; d++)
			row[d] = codebook[d * words + 11];
		tested->nearest_codewords(row, codebook, (int) words, starts, parts, out[0]);
		CHECK(out[0][0] == 11 && out[0][parts - 1] == 11);
	}
}

static int
compare_floats(const void *a, const void *b)
{
	return (*(const float *) a > *(const float *) b) - (*(const float *) a < *(const float *) b);
}

static void
check_selection(const float *values)
{
	float *sorted = memcpy(random_floats(size), values, size * sizeof(float));
	float *scratch = random_floats(size);
	int32_t *positions = zeros(size + SELECT_SLACK, sizeof(int32_t));
	float low, high;

	qsort(sorted, size, sizeof(float), compare_floats);
	tested->extremes(values, size, &low, &high);
	CHECK(low == sorted[0] && high == sorted[size - 1]);
	tested->count_below_each(values, size, positions);
	for (int i = 0; i < size; i++)
		CHECK(sorted[positions[i]] == values[i] &&
			  (positions[i] == 0 || sorted[positions[i] - 1] < values[i]));
	for (int wanted = 1; wanted <= size; wanted += wanted / 2 + 1)
	{
		float nth = sorted[wanted - 1];
		int ties = wanted;
		int found = 0;

		CHECK(select_nth(values, size, wanted) == nth);
		select_smallest(values, size, wanted, scratch, positions);
		for (int i = 0; i < size; i++)
			ties -= values[i] < nth;
		for (int i = 0; i < size; i++)
			if (values[i] < nth || (values[i] == nth && ties-- > 0))
				CHECK(positions[found++] == i);
	}
}

static void
check_sorting(const float *values, bool must_succeed)
{
	int32_t *order = zeros(size, sizeof(int32_t));
	int32_t *seen = zeros(size, sizeof(int32_t));
	bool sorted;

	for (int i = 0; i < size; i++)
		order[i] = i;
	sorted = select_sort(order, size, values);
	CHECK(sorted || !must_succeed);
	for (int i = 0; i < size; i++)
	{
		CHECK(seen[order[i]]++ == 0);
		CHECK(!sorted || i == 0 || values[order[i - 1]] < values[order[i]] ||
			  (values[order[i - 1]] == values[order[i]] && order[i - 1] < order[i]));
	}
}

static void
test_bit_positions(void)
{
	uint32_t *words = zeros(size, sizeof(uint32_t));
	int32_t *positions = zeros((size_t) size * 32 + SELECT_SLACK, sizeof(int32_t));
	int count;
	int found = 0;

	for (int w = 0; w < size; w++)
		words[w] = w % 5 == 0 ? UINT32_MAX : draw() * 3 & draw() * 5;
	count = tested->positions_of_bits(words, size, positions);
	for (int bit = 0; bit < size * 32; bit++)
		if (words[bit / 32] >> bit % 32 & 1)
			CHECK(positions[found++] == bit);
	CHECK(found == count);
}

static void
test_selection(void)
{
	static const float awkward[] = {-INFINITY, -1e38f, -1, 0, 1e-42f, 1, 1e38f, INFINITY};
	float *values = random_floats(size);

	check_selection(values);
	check_sorting(values, size <= MOST_SORTED);
	for (int i = 0; i < size; i++)
		values[i] = (float) (draw() % 9);
	check_selection(values);
	check_sorting(values, size <= MOST_SORTED);
	for (int i = 0; i < size; i++)
		values[i] = awkward[draw() % 8];
	check_selection(values);
	check_sorting(values, false);
}

/* Every half survives the round trip, and a value between two goes to the even one. */
static void
test_halves(void)
{
	static const uint16_t known[] = {0x3c00, 0xc000, 0x7bff, 0x0001, 0x7c00};
	float wide[5];
	uint16_t back;

	kernels()->half_to_float(known, wide, 5);
	CHECK(wide[0] == 1 && wide[1] == -2 && wide[2] == 65504 && wide[3] == 0x1p-24f &&
		  isinf(wide[4]));
	for (uint16_t half = (uint16_t) size % 7; half < 0x7bff; half += 7)
	{
		uint16_t pair[2] = {half, half + 1};

		kernels()->half_to_float(pair, wide, 2);
		float_to_half(wide, &back, 1);
		CHECK(back == half);
		wide[0] = -(wide[0] + wide[1]) / 2;
		float_to_half(wide, &back, 1);
		CHECK(back == (0x8000 | (half + half % 2)));
	}
	wide[0] = 65520;
	float_to_half(wide, &back, 1);
	CHECK(back == 0x7c00);
}

/* Vector 0 has no bit set and vector 1 has all, which fills every counter. */
static float *
random_bits(size_t count)
{
	float *values = zeros(count * size, sizeof(float));

	for (size_t i = size; i < count * size; i++)
		values[i] = i / size == 1 || draw() % (2 + i / size % 3) == 0;
	return values;
}

static double
plain_bit_distance(Metric metric, const float *a, const float *b)
{
	int both = 0;
	int either = 0;

	for (int i = 0; i < size; i++)
	{
		both += a[i] == 1 && b[i] == 1;
		either += a[i] == 1 || b[i] == 1;
	}
	if (metric == METRIC_HAMMING)
		return either - both;
	return either == 0 ? 1 : 1 - (double) both / either;
}

static void
check_bit_tile(Metric metric, const float *values, const uint8_t *rows, int count)
{
	const size_t stride = (size_t) 2 * KERNEL_ROWS;
	size_t bytes = bits_bytes(size);
	BitTile tile = {metric, size, 0, zeros(stride * bits_words(size), 8), zeros(stride, 4)};
	float *bounds = zeros(stride * KERNEL_LANES, sizeof(float));
	const void *queries[KERNEL_LANES];

	bits_fill_tile(&tile, rows, count);
	for (int lanes = 1; lanes <= KERNEL_LANES; lanes++)
	{
		queries[lanes - 1] = memcpy(zeros(bits_words(size), 8), rows + (lanes - 1) * bytes, bytes);
		bits_bound_tile(&tile, queries, lanes, stride, bounds);
		for (size_t pair = 0; pair < (size_t) lanes * count; pair++)
		{
			size_t l = pair / count;
			size_t row = pair % count;
			double plain = plain_bit_distance(metric, values + row * size, values + l * size);
			float bound = bounds[l * stride + row];

			CHECK(bits_distance(metric, rows + row * bytes, queries[l], size) == plain);
			CHECK(distance_between(metric, values + row * size, values + l * size, size) == plain);
			CHECK(bound < plain * (1 - 3e-7));
			CHECK(bound > plain * (1 - 2e-6) - 1e-20 || (metric == METRIC_JACCARD && plain == 1));
		}
	}
}

static void
test_bits(void)
{
	const int count = KERNEL_ROWS + 5;
	size_t bytes = bits_bytes(size);
	float *values = random_bits(count);
	float *back = zeros(size, sizeof(float));
	uint8_t *rows = zeros(count, bytes);

	for (size_t row = 0; row < (size_t) count; row++)
	{
		bits_pack(values + row * size, size, rows + row * bytes);
		bits_unpack(rows + row * bytes, size, back);
		CHECK(SAME(back, values + row * size, size));
		for (size_t i = 0; i < bytes * 8; i++)
			CHECK((rows[row * bytes + i / 8] >> (7 - i % 8) & 1) ==
				  (i < (size_t) size && back[i] == 1));
	}
	check_bit_tile(METRIC_HAMMING, values, rows, count);
	check_bit_tile(METRIC_JACCARD, values, rows, count);
}

static void
run_tests(void)
{
	static void (*const tests[])(void) = {test_sums,	  test_distances, test_scans,
										  test_codebooks, test_selection, test_bit_positions,
										  test_halves,	  test_bits};

	for (size_t t = 0; t < sizeof(tests) / sizeof(tests[0]); t++)
	{
		for (size_t s = 0; s < sizeof(sizes) / sizeof(sizes[0]); s++)
		{
			size = sizes[s];
			tests[t]();
			while (block_count > 0)
				free(blocks[--block_count]);
		}
	}
}

int
main(void)
{
	for (const Kernels *const *table = kernels_available(); *table != NULL; table++)
	{
		tested = kernels_chosen = *table;
		run_tests();
		printf("%s kernels: %d failures so far\n", tested->name, failures);
	}
	return failures > 0;
}
