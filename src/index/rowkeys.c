/*
 * rowkeys.c
 *	  Packs a row id and its tag into one int8 for tuplesort.
 */
#include "postgres.h"

#include "catalog/pg_operator_d.h"
#include "catalog/pg_type_d.h"
#include "miscadmin.h"
#include "utils/tuplesort.h"

#include "compat.h"
#include "index/rowkeys.h"

/* Flipping this bit makes signed order agree with unsigned. */
#define SIGN_BIT (UINT64CONST(1) << 63)

struct RowKeys
{
	Tuplesortstate *sort;
	bool sorted;
	uint64 last_row; /* 0, which names no row, at first */
};

RowKeys *
rowkeys_begin(Size budget)
{
	RowKeys *keys = palloc0(sizeof(RowKeys));

	keys->sort = tuplesort_begin_datum(INT8OID, Int8LessOperator, InvalidOid, false,
									   (int) (budget / 1024), NULL, TUPLESORT_NONE);
	return keys;
}

void
rowkeys_add(RowKeys *keys, const ItemPointerData *row, uint16 tag)
{
	CHECK_FOR_INTERRUPTS();
	tuplesort_putdatum(keys->sort,
					   Int64GetDatum((int64) ((row_number(row) << 16 | tag) ^ SIGN_BIT)), false);
}

void
rowkeys_add_entry(void *keys, const Entry *entry)
{
	rowkeys_add(keys, &entry->row, 0);
}

bool
rowkeys_next(RowKeys *keys, RowKey *key)
{
	Datum value;
	bool isnull;
	uint64 packed;

	CHECK_FOR_INTERRUPTS();
	if (!keys->sorted)
		tuplesort_performsort(keys->sort);
	keys->sorted = true;
	if (!TUPLESORT_NEXT_DATUM(keys->sort, &value, &isnull))
		return false;

	packed = (uint64) DatumGetInt64(value) ^ SIGN_BIT;
	ItemPointerSet(&key->row, (BlockNumber) (packed >> 32), (OffsetNumber) (packed >> 16));
	key->tag = (uint16) packed;
	return true;
}

/* Like rowkeys_next, skipping keys whose row was just returned. */
static bool
rowkeys_next_row(RowKeys *keys, RowKey *key)
{
	do
	{
		if (!rowkeys_next(keys, key))
			return false;
	} while (row_number(&key->row) == keys->last_row);
	keys->last_row = row_number(&key->row);
	return true;
}

void
rowkeys_end(RowKeys *keys)
{
	tuplesort_end(keys->sort);
	pfree(keys);
}

int64
rowkeys_count_rows(RowKeys *keys)
{
	int64 count = 0;
	RowKey key;

	while (rowkeys_next_row(keys, &key))
		count++;
	rowkeys_end(keys);
	return count;
}
