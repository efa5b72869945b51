/*
 * read_queue.c
 *	  Under direct I/O, passes the queue through a read stream.
 *
 * Otherwise the kernel is already reading the pages, on PrefetchBuffer's advice, or has them.
 * Handing those to I/O workers takes a third longer than copying them here.  Before
 * PostgreSQL 17 there are no streams.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/fd.h"
#include "utils/rel.h"

#if PG_VERSION_NUM >= 170000
#include "storage/read_stream.h"
#endif

#include "work/read_queue.h"

/* What is read together must stay in shared buffers until it is used.  These are judgements. */
#define MOST_PAGES 1024
#define SHARE_OF_BUFFERS 32
#define CAPACITY (2 * MOST_PAGES)

/* Reading so many pages that nobody wants takes less time than one more request; measured with
 * direct I/O. */
#define LARGEST_GAP 1

/* A backend that may pin fewer buffers than this can neither merge reads nor overlap them. */
#define FEWEST_PINS 4

bool
read_queue_has_room(const ReadQueue *queue)
{
	return queue->count < Min(NBuffers / SHARE_OF_BUFFERS, MOST_PAGES);
}

void
read_queue_add(ReadQueue *queue, MemoryContext context, BlockNumber block)
{
	if (queue->blocks == NULL)
		queue->blocks = MemoryContextAlloc(context, (Size) CAPACITY * sizeof(BlockNumber));
	if (queue->count > 0 && queue->blocks[queue->count - 1] == block)
		return;

	/* Nothing in a queue this long was needed after all. */
	if (queue->count == CAPACITY)
		queue->count = 0;
	queue->blocks[queue->count++] = block;
}

#if PG_VERSION_NUM >= 170000

#define ST_SORT sort_blocks
#define ST_ELEMENT_TYPE BlockNumber
#define ST_COMPARE(a, b) ((*(a) > *(b)) - (*(a) < *(b)))
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

typedef struct Walk
{
	const ReadQueue *queue;
	int at;
	BlockNumber next; /* the one after the last that was asked for */
} Walk;

static BlockNumber
next_block(ReadStream *stream, void *arg, void *unused)
{
	Walk *walk = arg;
	const ReadQueue *queue = walk->queue;

	while (walk->at < queue->count && queue->blocks[walk->at] < walk->next)
		walk->at++;
	if (walk->at == queue->count)
		return InvalidBlockNumber;
	if (queue->blocks[walk->at] - walk->next > LARGEST_GAP)
		walk->next = queue->blocks[walk->at];
	return walk->next++;
}

static void
read_all(const ReadQueue *queue, Relation relation, BufferAccessStrategy strategy)
{
	Walk walk = {.queue = queue};
	ReadStream *stream;
	Buffer buffer;
	uint32 pins = FEWEST_PINS;

	LimitAdditionalPins(&pins);
	if (pins < FEWEST_PINS || !(io_direct_flags & IO_DIRECT_DATA))
		return;
	sort_blocks(queue->blocks, queue->count);
	walk.next = queue->blocks[0];
	stream = read_stream_begin_relation(READ_STREAM_FULL, strategy, relation, MAIN_FORKNUM,
										next_block, &walk, 0);
	while ((buffer = read_stream_next_buffer(stream, NULL)) != InvalidBuffer)
	{
		ReleaseBuffer(buffer);
		CHECK_FOR_INTERRUPTS();
	}
	read_stream_end(stream);
}

#else
#define read_all(queue, relation, strategy) ((void) 0)
#endif

void
read_queue_need(ReadQueue *queue, Relation relation, BufferAccessStrategy strategy,
				BlockNumber block)
{
	int found = 0;

	for (int i = 0; i < queue->count; i++)
		found += queue->blocks[i] == block;
	if (found == 0)
		return;
	if (queue->count > 1)
		read_all(queue, relation, strategy);
	queue->count = 0;
}
