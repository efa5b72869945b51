/*
 * record_sort.c
 *	  Hands records to tuplesort as values of type bytea.
 */
#include "postgres.h"

#include "catalog/pg_type_d.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/tuplesort.h"
#include "utils/typcache.h"

#include "compat.h"
#include "work/record_sort.h"

struct RecordSort
{
	Tuplesortstate *state;
	bool sorted;
	bytea *record;
	MemoryContext copies; /* for the one that PostgreSQL 15 makes of each value */
};

RecordSort *
record_sort_begin(Size record_bytes, Size budget)
{
	RecordSort *sort = palloc0(sizeof(RecordSort));

	sort->state =
		tuplesort_begin_datum(BYTEAOID, lookup_type_cache(BYTEAOID, TYPECACHE_LT_OPR)->lt_opr,
							  InvalidOid, false, (int) (budget / 1024), NULL, TUPLESORT_NONE);
	sort->record = palloc0(VARHDRSZ + record_bytes);
	SET_VARSIZE(sort->record, VARHDRSZ + record_bytes);
	sort->copies =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf record", ALLOCSET_DEFAULT_SIZES);
	return sort;
}

char *
record_sort_room(RecordSort *sort)
{
	return VARDATA(sort->record);
}

void
record_sort_add(RecordSort *sort)
{
	CHECK_FOR_INTERRUPTS();
	tuplesort_putdatum(sort->state, PointerGetDatum(sort->record), false);
}

const char *
record_sort_next(RecordSort *sort)
{
	MemoryContext caller;
	Datum value;
	bool isnull;
	bool found;

	CHECK_FOR_INTERRUPTS();
	if (!sort->sorted)
		tuplesort_performsort(sort->state);
	sort->sorted = true;

	caller = MemoryContextSwitchTo(sort->copies);
	found = TUPLESORT_NEXT_DATUM(sort->state, &value, &isnull);
	if (found)
		memcpy(sort->record, DatumGetPointer(value), VARSIZE(sort->record));
	MemoryContextReset(MemoryContextSwitchTo(caller));
	return found ? VARDATA(sort->record) : NULL;
}

void
record_sort_end(RecordSort *sort)
{
	tuplesort_end(sort->state);
	MemoryContextDelete(sort->copies);
	pfree(sort->record);
	pfree(sort);
}
