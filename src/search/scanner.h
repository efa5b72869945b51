/*
 * scanner.h
 *	  What the two ways of scoring a list share: from its codes (scan_codes.c), or
 *	  from its vectors (scan_flat.c).
 */
#ifndef BATCHIVF_SCANNER_H
#define BATCHIVF_SCANNER_H

#include "search/batch.h"

/* The scan of one list at a time; its members are the queries that probe that list. */
typedef struct Scanner
{
	Batch *batch;
	const RowSet *mask;	   /* may be NULL */
	const RowSet *refused; /* NULL if it is empty */

	int member_count;
	int32 *members; /* ascending */
	float *list_scores;

	PrefetchQueue next_list;
	TaskList probes;
	struct CodedScan *coded;
	struct FlatScan *flat;
} Scanner;

/* A bit for each slot of a block that is in use and, if there is a mask, is in it. */
static inline uint32
scanner_wanted_rows(const Scanner *scanner, const Chunk *chunk, int block)
{
	int count = Min(BLOCK_ROWS, chunk->count - block * BLOCK_ROWS);

	if (scanner->mask != NULL)
		return rowset_contains_each(scanner->mask, chunk_row_ids(chunk, block), count);
	return PG_UINT32_MAX >> (BLOCK_ROWS - count);
}

static inline bool
scanner_may_pass(const Scanner *scanner, ItemPointer row)
{
	return row->ip_posid != InvalidOffsetNumber &&
		   (scanner->refused == NULL || !rowset_contains(scanner->refused, row));
}

/* Each reads the list that the reader has started, to its end. */
extern void scan_list_codes(Scanner *scanner);
extern void scan_list_flat(Scanner *scanner);

/* Score the rows that scan_list_flat has held back, before the members change. */
extern void scan_flush_flat(Scanner *scanner);

#endif
