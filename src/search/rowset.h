/*
 * rowset.h
 *	  A set of row ids with a fast membership test and a bound on its memory.
 */
#ifndef BATCHIVF_ROWSET_H
#define BATCHIVF_ROWSET_H

#include "storage/itemptr.h"

typedef struct RowSet RowSet;

/* Lives in the current memory context. */
extern RowSet *rowset_create(Size max_bytes);
extern void rowset_free(RowSet *set);

/* Returns false, and adds nothing, if the set would outgrow its memory. */
extern bool rowset_add(RowSet *set, ItemPointer row);

extern bool rowset_contains(const RowSet *set, const ItemPointerData *row);

/* Add a row to a set that has no limit on its memory; false if it is invalid or already there. */
static inline bool
rowset_add_new(RowSet *set, ItemPointer row)
{
	return ItemPointerIsValid(row) && !rowset_contains(set, row) && rowset_add(set, row);
}

/* Bit i is set if rows[i] is valid and in the set; count is at most 32. */
extern uint32 rowset_contains_each(const RowSet *set, const ItemPointerData *rows, int count);

extern int64 rowset_count(const RowSet *set);

#endif
