/*
 * selection.h
 *	  Which of an index's entries a search looks at, by their keys and included
 *	  columns.  It holds for all the queries of a request.
 *
 * A selection must let through every row that the filter can accept, and may let
 * through others: the filter still has the last word.
 */
#ifndef BATCHIVF_SELECTION_H
#define BATCHIVF_SELECTION_H

#include <math.h>

#include "types/columns.h"

/* Only the first lets a NULL through. */
typedef enum TestKind
{
	TEST_IS_NULL,
	TEST_NOT_NULL,
	TEST_INTEGER, /* a signed integer of 1, 2, 4 or 8 bytes is in one of the ranges */
	TEST_FLOAT,	  /* the same for a float of 4 or 8 */
	TEST_SLOT	  /* the slot is one of those given */
} TestKind;

typedef struct ColumnTest
{
	int column; /* among the included ones, from 0 */
	TestKind kind;
	int count;
	const KeyRange *ranges; /* of ordinals; ascending and apart */
	const char *slots;		/* end to end, in the order of memcmp */
} ColumnTest;

typedef struct Selection
{
	bool fixes_keys;
	const KeyRange *keys; /* ascending and apart */
	int key_count;

	const ColumnTest *tests; /* an entry must pass all */
	int test_count;

	/*
	 * Optional: a slow test of an entry that has passed the others and is near a query.  It gets
	 * a slot, or NULL for a NULL, for each included column that has a bit in "columns".  The
	 * row may be dead or invisible.  No page is locked.
	 */
	bool (*test)(void *arg, const char *const *slots);
	void *arg;
	uint32 columns;
} Selection;

/* Numbers that order as the values do. */
static inline uint64
integer_ordinal(int64 value)
{
	return (uint64) value ^ (UINT64CONST(1) << 63);
}

/* As in SQL, the two zeros are equal, and NaN is above all else. */
static inline uint64
float_ordinal(double value)
{
	int64 bits;

	if (isnan(value))
		return PG_UINT64_MAX;
	memcpy(&bits, &value, sizeof(bits));
	return integer_ordinal(bits < 0 ? PG_INT64_MIN - bits : bits);
}

/*
 * Each of these takes an array of one field of some blocks of KERNEL_ROWS entries, and a word for
 * each block.  It clears the bits of the entries that fail.
 */
extern void selection_test_hashes(const uint64 *hashes, const KeyRange *keys, int key_count,
								  int blocks, uint32 *wanted);
extern void selection_test_values(const ColumnTest *test, const void *slots, Size width, int blocks,
								  uint32 *wanted);
extern void selection_test_nulls(const uint8 *is_null, bool keep_nulls, int blocks, uint32 *wanted);

#endif
