/*
 * cpu_cache.h
 *	  Prefetching into the processor's cache.
 */
#ifndef BATCHIVF_CPU_CACHE_H
#define BATCHIVF_CPU_CACHE_H

#define CACHE_LINE 64
#define MEMORY_PAGE 4096

/*
 * How many pages are prefetched together.  Locking a buffer waits until earlier prefetches
 * have translated their addresses, so it pays to overlap those translations.
 */
#define PREFETCH_BURST 16

#define PREFETCH_QUEUE_PARTS 8

static inline void
prefetch_range(const void *start, Size bytes)
{
	for (Size at = 0; at < bytes; at += CACHE_LINE)
		__builtin_prefetch((const char *) start + at, 0, 2);
}

/* Into the first-level cache: every line that has some of these bytes. */
static inline void
prefetch_for_now(const char *start, Size bytes)
{
	for (const char *at = start - (uintptr_t) start % CACHE_LINE; at < start + bytes;
		 at += CACHE_LINE)
		__builtin_prefetch(at);
}

/* Memory that will be read next, and is prefetched a little at a time during other work. */
typedef struct PrefetchQueue
{
	const char *parts[PREFETCH_QUEUE_PARTS];
	Size part_bytes;
	Size left; /* in all; the last part may be short */
	int part;
	Size offset;
} PrefetchQueue;

/* The bytes to prefetch in each of so many steps. */
static inline Size
prefetch_step_bytes(const PrefetchQueue *queue, int steps)
{
	return TYPEALIGN(CACHE_LINE, queue->left / Max(steps, 1));
}

static inline void
prefetch_step(PrefetchQueue *queue, Size bytes)
{
	bytes = Min(bytes, queue->left);
	while (bytes > 0)
	{
		const char *from = queue->parts[queue->part] + queue->offset;
		Size piece = Min(bytes, queue->part_bytes - queue->offset);

		prefetch_range(from, piece);
		bytes -= piece;
		queue->left -= piece;
		queue->offset += piece;
		if (queue->offset == queue->part_bytes)
		{
			queue->part++;
			queue->offset = 0;
		}
	}
}

#endif
