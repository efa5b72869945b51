/*
 * rowkeys.h
 *	  Sorting row ids, each with a 16-bit tag, within a memory budget.
 */
#ifndef BATCHIVF_ROWKEYS_H
#define BATCHIVF_ROWKEYS_H

#include "storage/itemptr.h"

#include "storage/listview.h"
#include "storage/row_number.h"

typedef struct RowKeys RowKeys;

typedef struct RowKey
{
	ItemPointerData row;
	uint16 tag;
} RowKey;

extern RowKeys *rowkeys_begin(Size budget);
extern void rowkeys_add(RowKeys *keys, const ItemPointerData *row, uint16 tag);

/* An EntryVisitor that adds the entry's row, with tag 0. */
extern void rowkeys_add_entry(void *keys, const Entry *entry);

/* By row, then tag.  Nothing can be added after the first call. */
extern bool rowkeys_next(RowKeys *keys, RowKey *key);

extern void rowkeys_end(RowKeys *keys);

/* Counts the distinct rows, and ends. */
extern int64 rowkeys_count_rows(RowKeys *keys);

#endif
