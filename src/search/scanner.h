/*
 * scanner.h
 *	  What the ways of scoring share: a list from its codes (scan_codes.c), a
 *	  key's rows in many lists from theirs (scan_keys.c), or either from their
 *	  vectors (scan_flat.c).
 */
#ifndef BATCHIVF_SCANNER_H
#define BATCHIVF_SCANNER_H

#include "port/pg_bitutils.h"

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
	struct KeyScan *keys;
	struct FlatScan *flat;
} Scanner;

/* A bit for each slot of a block that is in use and selected and, if there is a mask, is in it. */
static inline uint32
scanner_wanted_rows(const Scanner *scanner, const Chunk *chunk, int block)
{
	uint32 wanted = chunk_wanted(chunk, block);

	if (scanner->mask != NULL && wanted != 0)
		wanted &= rowset_contains_each(scanner->mask, chunk_row_ids(chunk, block),
									   pg_leftmost_one_pos32(wanted) + 1);
	return wanted;
}

/* For a wanted entry of the last chunk. */
static inline bool
scanner_may_pass(const Scanner *scanner, ItemPointer row, int entry)
{
	return row->ip_posid != InvalidOffsetNumber &&
		   (scanner->refused == NULL || !rowset_contains(scanner->refused, row)) &&
		   selector_passes(scanner->batch->selector, entry);
}

/* Each reads the walk that the selector has started, to its end. */
extern void scan_list_codes(Scanner *scanner);
extern void scan_list_flat(Scanner *scanner);

/* Score all the entries of the request's keys from their codes. */
extern void scan_whole_keys(Scanner *scanner);

/* Score the rows that scan_list_flat has held back, before the members change. */
extern void scan_flush_flat(Scanner *scanner);

#endif
