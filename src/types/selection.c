/*
 * selection.c
 *	  Testing arrays of a field, a block of entries at a time and without branches.
 *
 * The arrays are padded to whole blocks.  What the padding yields has no bit to clear.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"

#include "kernels/kernels.h"
#include "types/selection.h"

/* Up to this many ranges (a judgement) are each compared with every value, not searched. */
#define FEW_RANGES 6

static inline uint32
within_range(const uint64 *ordinals, KeyRange range)
{
	uint32 bits = 0;

	for (int i = KERNEL_ROWS; i-- > 0;)
		bits = 2 * bits + (ordinals[i] - range.first <= range.last - range.first);
	return bits;
}

static inline uint32
within_any(const uint64 *ordinals, const KeyRange *ranges, int count)
{
	uint32 bits = 0;

	for (int r = 0; count <= FEW_RANGES && r < count; r++)
		bits |= within_range(ordinals, ranges[r]);
	for (int i = 0; count > FEW_RANGES && i < KERNEL_ROWS; i++)
	{
		const KeyRange *range = ranges;

		for (int left = count; left > 1; left -= left / 2)
			range += range[left / 2].first <= ordinals[i] ? left / 2 : 0;
		bits |= (uint32) (ordinals[i] - range->first <= range->last - range->first) << i;
	}
	return bits;
}

void
selection_test_hashes(const uint64 *hashes, const KeyRange *keys, int key_count, int blocks,
					  uint32 *wanted)
{
	for (Size block = 0; block < (Size) blocks; block++)
		wanted[block] &= within_any(hashes + block * KERNEL_ROWS, keys, key_count);
}

#define WIDEN(type, ordinal)                                                                       \
	for (int i = 0; i < KERNEL_ROWS; i++)                                                          \
	ordinals[i] = ordinal(((const type *) slots)[i])

static uint32
test_numbers(const ColumnTest *test, const void *slots, Size width)
{
	uint64 ordinals[KERNEL_ROWS];

	if (test->kind == TEST_FLOAT && width == sizeof(float4))
		WIDEN(float4, float_ordinal);
	else if (test->kind == TEST_FLOAT)
		WIDEN(float8, float_ordinal);
	else if (width == sizeof(int64))
		WIDEN(int64, integer_ordinal);
	else if (width == sizeof(int32))
		WIDEN(int32, integer_ordinal);
	else if (width == sizeof(int16))
		WIDEN(int16, integer_ordinal);
	else
		WIDEN(int8, integer_ordinal);
	return within_any(ordinals, test->ranges, test->count);
}

static inline bool
is_among_slots(const ColumnTest *test, const char *slot, Size width)
{
	int low = 0;
	int high = test->count;

	while (low < high)
	{
		int middle = low + (high - low) / 2;
		int order = memcmp(slot, test->slots + middle * width, width);

		if (order == 0)
			return true;
		low = order > 0 ? middle + 1 : low;
		high = order < 0 ? middle : high;
	}
	return false;
}

static uint32
test_slots(const ColumnTest *test, const char *slots, Size width, uint32 wanted)
{
	uint32 bits = 0;

	for (; wanted != 0; wanted &= wanted - 1)
	{
		int i = pg_rightmost_one_pos32(wanted);

		bits |= (uint32) is_among_slots(test, slots + i * width, width) << i;
	}
	return bits;
}

void
selection_test_values(const ColumnTest *test, const void *slots, Size width, int blocks,
					  uint32 *wanted)
{
	for (Size block = 0; block < (Size) blocks; block++)
	{
		const char *first = (const char *) slots + block * KERNEL_ROWS * width;

		if (wanted[block] != 0)
			wanted[block] &= test->kind == TEST_SLOT ? test_slots(test, first, width, wanted[block])
													 : test_numbers(test, first, width);
	}
}

void
selection_test_nulls(const uint8 *is_null, bool keep_nulls, int blocks, uint32 *wanted)
{
	for (int block = 0; block < blocks; block++, is_null += KERNEL_ROWS)
	{
		uint32 bits = 0;

		if (wanted[block] == 0)
			continue;
		for (int i = KERNEL_ROWS; i-- > 0;)
			bits = 2 * bits + (is_null[i] & 1);
		wanted[block] &= keep_nulls ? bits : ~bits;
	}
}
