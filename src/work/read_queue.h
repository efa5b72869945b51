/*
 * read_queue.h
 *	  Pages that will be needed soon and are not in shared buffers.
 *
 * The queue's length limits how far a search looks ahead.  Under direct I/O, all are read when the
 * first is needed: sorted, merged into long reads, and with many in flight where the server has
 * asynchronous I/O.  No page stays pinned, so nothing depends on the queue but speed.  It starts
 * out zeroed.
 */
#ifndef BATCHIVF_READ_QUEUE_H
#define BATCHIVF_READ_QUEUE_H

#include "storage/bufmgr.h"

typedef struct ReadQueue
{
	int count;
	BlockNumber *blocks;
} ReadQueue;

/* The block must exist.  The context must last as long as the queue. */
extern void read_queue_add(ReadQueue *queue, MemoryContext context, BlockNumber block);

/* Is it worth looking further ahead for pages to add? */
extern bool read_queue_has_room(const ReadQueue *queue);

/* Call this before reading a block, with no page locked if it may be in the queue. */
extern void read_queue_need(ReadQueue *queue, Relation relation, BufferAccessStrategy strategy,
							BlockNumber block);

#endif
