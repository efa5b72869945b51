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

float
select_limit(const float *values, int count, int wanted, int spare)
{
	const Kernels *kernel = kernels();
	float low;
	float high;
	int low_count = 0;
	int high_count = count;

	KERNEL_ASSERT(wanted >= 1 && wanted <= count);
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
