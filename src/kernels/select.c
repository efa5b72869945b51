/*
 * select.c
 *	  Selection by bisection on the value.
 *
 * Counting the values under a limit takes a few vector instructions and has no
 * branch to mispredict, so a dozen counts beat one pass of quickselect.
 */
#include "kernels/select.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "kernels/kernels.h"

#define MOST_FOLDED 1024

#define RADIX 128

/* An integer that orders as the float does. */
static int32_t
ordinal_of(float value)
{
	int32_t bits;

	memcpy(&bits, &value, sizeof(bits));
	return bits < 0 ? INT32_MIN - bits : bits;
}

static float
value_of(int32_t ordinal)
{
	int32_t bits = ordinal < 0 ? INT32_MIN - ordinal : ordinal;
	float value;

	memcpy(&value, &bits, sizeof(value));
	return value;
}

static float
largest_at_most(const float *values, int count, float limit)
{
	float largest = -INFINITY;

	for (int i = 0; i < count; i++)
	{
		float value = values[i] <= limit ? values[i] : -INFINITY;

		largest = value > largest ? value : largest;
	}
	return largest;
}

/*
 * The wanted-th lowest value, where few are wanted: only those up to the wanted-th lowest of the
 * columns' minima can matter.  False if those are many.
 */
static inline bool
select_among_few(const Kernels *kernel, const float *values, int count, int wanted, float *nth)
{
	int32_t positions[MOST_FOLDED + SELECT_SLACK];
	float few[FOLD_STRIP];

	if (count > FOLD_STRIP)
	{
		if (wanted > FOLD_STRIP / 2 || count > MOST_FOLDED)
			return false;
		kernel->fold_minima(values, count, FOLD_STRIP, few);
		count = kernel->positions_at_most(values, count,
										  kernel->nth_of_few(few, FOLD_STRIP, wanted), positions);
		if (count > FOLD_STRIP)
			return false;
		for (int i = 0; i < count; i++)
			few[i] = values[positions[i]];
		values = few;
	}
	*nth = kernel->nth_of_few(values, count, wanted);
	return true;
}

float
select_limit(const float *values, int count, int wanted, int spare)
{
	const Kernels *kernel = kernels();
	float low;
	float high;
	int low_count = 0;
	int high_count = count;

	KERNEL_ASSERT(wanted >= 1 && wanted <= count);
	if (wanted > 1 && select_among_few(kernel, values, count, wanted, &low))
		return low;
	kernel->extremes(values, count, &low, &high);
	if (wanted == 1 || low == high)
		return low;
	if (low > -INFINITY)
		low = value_of(ordinal_of(low) - 1);
	else if (kernel->count_at_most(values, count, low) >= wanted)
		return low;

	if (high == INFINITY)
	{
		high_count = kernel->count_at_most(values, count, FLT_MAX);
		if (high_count < wanted)
			return high;
		high = largest_at_most(values, count, FLT_MAX);
	}

	/* Interpolate, which is quick on smooth data; then bisect the floats' bits, which must end. */
	for (int step = 0; high_count > wanted + spare; step++)
	{
		float share = ((float) (wanted - low_count) + 0.5f * (float) spare) /
					  (float) (high_count - low_count);
		float middle = low + (high - low) * (0.15f + 0.7f * share);
		int found;

		if (step >= 12 || !(middle > low && middle < high))
			middle = value_of((int32_t) (((int64_t) ordinal_of(low) + ordinal_of(high)) >> 1));
		if (middle <= low)
			break;
		found = kernel->count_at_most(values, count, middle);
		high = found >= wanted ? middle : high;
		high_count = found >= wanted ? found : high_count;
		low = found >= wanted ? low : middle;
		low_count = found >= wanted ? low_count : found;
	}
	return high;
}

float
select_nth(const float *values, int count, int wanted)
{
	float nth;

	if (select_among_few(kernels(), values, count, wanted, &nth))
		return nth;
	return largest_at_most(values, count, select_limit(values, count, wanted, 0));
}

void
select_smallest(const float *values, int count, int wanted, float *scratch, int32_t *positions)
{
	const Kernels *kernel = kernels();
	int width = (2 * wanted / FOLD_STRIP + 1) * FOLD_STRIP;
	float limit;
	int found;
	int ties;
	int kept = 0;

	/* Fold the values into columns: a limit that holds enough column minima holds enough values. */
	if (count >= 3 * width)
	{
		kernel->fold_minima(values, count, width, scratch);
		limit = select_limit(scratch, width, wanted, wanted / 4 + 1);
	}
	else
		limit = select_limit(values, count, wanted, 0);
	found = kernel->positions_at_most(values, count, limit, positions);
	if (found == wanted)
		return;

	for (int i = 0; i < found; i++)
		scratch[i] = values[positions[i]];
	limit = select_limit(scratch, found, wanted, 0);
	ties = wanted;
	for (int i = 0; i < found; i++)
		ties -= scratch[i] < limit;
	for (int i = 0; i < found; i++)
	{
		positions[kept] = positions[i];
		kept += scratch[i] < limit;
		if (scratch[i] == limit && ties-- > 0)
			kept++;
	}
}

/* Returns false, with the order still a permutation, once it has taken more than so many moves. */
static bool
sort_by_insertion(int32_t *order, int count, const float *values, int moves)
{
	for (int i = 1; i < count && moves >= 0; i++)
	{
		int32_t position = order[i];
		int at = i;

		for (; at > 0 && values[order[at - 1]] > values[position]; at--, moves--)
			order[at] = order[at - 1];
		order[at] = position;
	}
	return moves >= 0;
}

/* Two passes of a radix sort order the values as rounded to 14 bits, and leave little to do. */
bool
select_sort(int32_t *order, int count, const float *values)
{
	float these[MOST_SORTED];
	int32_t positions[MOST_SORTED];
	uint16_t keys[2][MOST_SORTED];
	uint16_t starts[2][RADIX + 1] = {0};
	float lowest;
	float highest;
	float factor;

	if (count > MOST_SORTED || count < 2)
		return count < 2;
	for (int i = 0; i < count; i++)
		these[i] = values[order[i]];
	kernels()->extremes(these, count, &lowest, &highest);
	if (!isfinite(highest - lowest))
		return false;
	factor = (RADIX * RADIX - 2) / fmaxf(highest - lowest, 1e-30f);
	for (int i = 0; i < count; i++)
		keys[0][i] = (uint16_t) ((these[i] - lowest) * factor);
	for (int i = 0; i < count; i++)
	{
		starts[0][keys[0][i] % RADIX + 1]++;
		starts[1][keys[0][i] / RADIX + 1]++;
	}
	for (int digit = 0; digit < RADIX; digit++)
	{
		starts[0][digit + 1] += starts[0][digit];
		starts[1][digit + 1] += starts[1][digit];
	}
	for (int i = 0; i < count; i++)
	{
		int to = starts[0][keys[0][i] % RADIX]++;

		positions[to] = order[i];
		keys[1][to] = keys[0][i];
	}
	for (int i = 0; i < count; i++)
		order[starts[1][keys[1][i] / RADIX]++] = positions[i];
	return sort_by_insertion(order, count, values, 8 * count);
}
