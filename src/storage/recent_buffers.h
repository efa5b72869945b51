/*
 * recent_buffers.h
 *	  Pinning pages without the buffer mapping table, and prefetching them into
 *	  the processor's cache.  Works for the main fork of any relation.
 *
 * Each backend remembers which buffer a block was last seen in, for
 * PostgreSQL's ReadRecentBuffer, which checks it.  So an outdated slot costs
 * only time.
 */
#ifndef BATCHIVF_RECENT_BUFFERS_H
#define BATCHIVF_RECENT_BUFFERS_H

#include "lib/stringinfo.h"
#include "storage/block.h"
#include "storage/buf.h"
#include "utils/relcache.h"

typedef struct RecentBuffers
{
	Relation relation;
	uint32 start; /* of the relation's range of slots */
	uint32 length;
	int cold; /* above 0 for a while after a page was not where it was expected */
} RecentBuffers;

extern void recent_init(RecentBuffers *recent, Relation relation);

/*
 * Like ReadBuffer, statistics included.  If it returns InvalidBuffer, call
 * ReadBuffer and then recent_remember.
 */
extern Buffer recent_pin(RecentBuffers *recent, BlockNumber block);

/* Was the page remembered in this buffer, with its checksum verified? */
extern bool recent_is_verified(const RecentBuffers *recent, BlockNumber block, Buffer buffer);

/* Note where a pinned page is, and whether the caller has verified its checksum. */
extern void recent_remember(RecentBuffers *recent, BlockNumber block, Buffer buffer, bool verified);

/* Pass what is known of the first blocks to another process.  Importing returns what follows. */
extern void recent_export(Relation relation, int most, StringInfo out);
extern const int32 *recent_import(Relation relation, const int32 *exported);

/* Well before a page is used: if it is missing, tell the kernel and return true.  It must exist. */
extern bool recent_read_ahead(RecentBuffers *recent, BlockNumber block);

/* Would recent_read_ahead have anything to do? */
extern bool recent_may_be_missing(const RecentBuffers *recent, BlockNumber block);

/* Some time before any of these: prefetch what is remembered of a block. */
extern void recent_prefetch_slot(const RecentBuffers *recent, BlockNumber block);

/* Where the page probably is, for prefetching alone, or NULL.  Prefetches its descriptor. */
extern const char *recent_address(const RecentBuffers *recent, BlockNumber block);

/* The same; also prefetches its header, and has the addresses up to "end" translated. */
extern const char *recent_approach(const RecentBuffers *recent, BlockNumber block, Size end);

/* Shortly before a page is used: prefetch its descriptor, its header and a range of it. */
extern void recent_prefetch(const RecentBuffers *recent, BlockNumber block, Size offset,
							Size length);

/* After recent_prefetch: prefetch the start of the item whose line pointer is at an offset. */
extern void recent_prefetch_item(const RecentBuffers *recent, BlockNumber block, Size offset);

#endif
