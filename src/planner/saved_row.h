/*
 * saved_row.h
 *	  A row's values, copied into one allocation and left deformed, so that
 *	  reading them back costs nothing.  TOAST pointers stay pointers.
 */
#ifndef BATCHIVF_SAVED_ROW_H
#define BATCHIVF_SAVED_ROW_H

#include "executor/tuptable.h"

typedef struct SavedRow
{
	ItemPointerData position; /* for the caller to set */
	Size size;				  /* of the allocation */
	bool *isnull;
	Datum values[FLEXIBLE_ARRAY_MEMBER];
} SavedRow;

/* Copy the slot's first "count" columns into the current memory context; pfree frees it all. */
extern SavedRow *saved_row_make(TupleTableSlot *slot, int count);

/* Make an empty virtual slot refer to the row, which has as many columns. */
extern TupleTableSlot *saved_row_store(const SavedRow *row, TupleTableSlot *slot);

#endif
