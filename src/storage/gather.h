/*
 * gather.h
 *	  Reading many items of one size that are scattered over an index's pages:
 *	  vectors, a graph's blocks, row ids, directory entries.
 */
#ifndef BATCHIVF_GATHER_H
#define BATCHIVF_GATHER_H

#include "storage/stream.h"

/* Where an item starts, and the pages that it goes on to. */
typedef struct ItemSpot
{
	PageOffset start;
	const BlockNumber *blocks; /* from its first page on; NULL if they are consecutive */
} ItemSpot;

static inline ItemSpot
spot_in_stream(const Store *store, const Stream *stream, uint64 position, Size bytes)
{
	PageOffset start = stream_locate(store, stream, position);

	if (start.offset + bytes > PAYLOAD_BYTES)
		stream_locate(store, stream, position + bytes - 1);
	return (ItemSpot){start, stream->blocks != NULL ? stream->blocks + start.page.sequence : NULL};
}

/* The place of an item's byte. */
static inline PageOffset
spot_advance(const ItemSpot *spot, Size bytes)
{
	PageOffset at = spot->start;
	uint32 page = (uint32) ((at.offset + bytes) / PAYLOAD_BYTES);

	at.page.block = spot->blocks != NULL ? spot->blocks[page] : at.page.block + page;
	at.page.sequence += page;
	at.offset = (at.offset + bytes) % PAYLOAD_BYTES;
	return at;
}

/* Both callbacks may run while pages are locked, so they must not read any, or wait. */
typedef struct ScatteredItems
{
	int count;
	Size bytes;
	void *arg;
	ItemSpot (*locate)(void *arg, int item);
	void (*visit)(void *arg, int item, const char *bytes); /* which last only for the call */
} ScatteredItems;

/* Visit the items in order.  Returns false if the store went stale before the last. */
extern bool gather_items(Store *store, const ScatteredItems *gather);

#endif
