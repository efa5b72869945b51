/*
 * row_number.h
 *	  A row id as one integer, for sorting and comparing.
 */
#ifndef BATCHIVF_ROW_NUMBER_H
#define BATCHIVF_ROW_NUMBER_H

#include "common/hashfn.h"
#include "storage/itemptr.h"

/* A number that orders as the row id does. */
static inline uint64
row_number(const ItemPointerData *row)
{
	return (uint64) BlockIdGetBlockNumber(&row->ip_blkid) << 16 | row->ip_posid;
}

static inline ItemPointerData
row_from_number(uint64 number)
{
	ItemPointerData row;

	ItemPointerSet(&row, (BlockNumber) (number >> 16), (OffsetNumber) number);
	return row;
}

/* A number that orders rows as if at random.  Training holds out those with the lowest. */
static inline uint64
row_lot(const ItemPointerData *row)
{
	return hash_bytes_extended((const unsigned char *) row, sizeof(ItemPointerData), 0);
}

#endif
