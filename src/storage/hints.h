/*
 * hints.h
 *	  Pinning pages without the buffer mapping table, and prefetching them into
 *	  the processor's cache.  Works for the main fork of any relation.
 *
 * Each backend remembers, in a table of fixed size, which buffer a block was
 * last seen in.  A wrong hint costs time and nothing else.
 */
#ifndef BATCHIVF_HINTS_H
#define BATCHIVF_HINTS_H

#include "lib/stringinfo.h"
#include "storage/block.h"
#include "storage/buf.h"
#include "utils/relcache.h"

typedef struct Hints
{
	Relation relation;
	uint32 start; /* of its stretch of the table */
	uint32 length;
	int cold; /* above 0 for a while after a page was not where it was expected */
} Hints;

extern void hints_init(Hints *hints, Relation relation);

/*
 * Like ReadBuffer, statistics included.  If it returns InvalidBuffer, call
 * ReadBuffer and then hints_remember.
 */
extern Buffer hints_pin(Hints *hints, BlockNumber block);

/* Was the page remembered in this buffer, as examined? */
extern bool hints_is_vetted(const Hints *hints, BlockNumber block, Buffer buffer);

/* Note where a pinned page is, and whether the caller has examined its contents. */
extern void hints_remember(Hints *hints, BlockNumber block, Buffer buffer, bool vetted);

/* Pass what is known of the first blocks to another process.  Importing returns what follows. */
extern void hints_export(Relation relation, int most, StringInfo out);
extern const int32 *hints_import(Relation relation, const int32 *exported);

/* Well before a page is used: start reading it from disk, if it may be missing.  It must exist. */
extern void hints_read_ahead(Hints *hints, BlockNumber block);

/* Would hints_read_ahead have anything to do? */
extern bool hints_doubtful(const Hints *hints, BlockNumber block);

/* Where the page probably is, for prefetching alone, or NULL.  Prefetches its descriptor. */
extern const char *hints_address(const Hints *hints, BlockNumber block);

/* Shortly before: fetch the buffer's descriptor, the page's header and a range of the page. */
extern void hints_prefetch(const Hints *hints, BlockNumber block, Size offset, Size length);

/* After that: fetch the start of the item whose line pointer is at an offset. */
extern void hints_prefetch_item(const Hints *hints, BlockNumber block, Size offset);

#endif
