/*
 * memory.h
 *	  Working with the processor's cache: alignment and prefetching.
 */
#ifndef BATCHIVF_MEMORY_H
#define BATCHIVF_MEMORY_H

#define CACHE_LINE 64

/*
 * Locking a buffer waits for every earlier prefetch to find its address, so
 * those of this many visits are made together, and their page walks overlap.
 */
#define PREFETCH_BURST 16

#define TRICKLE_PARTS 8

/* Memory that will be read next, and is prefetched a little at a time during other work. */
typedef struct Trickle
{
	const char *parts[TRICKLE_PARTS];
	Size part_bytes;
	Size left; /* in all; the last part may be short */
	int part;
	Size offset;
} Trickle;

/* The bytes to prefetch in each of so many steps. */
static inline Size
trickle_pace(const Trickle *trickle, int steps)
{
	return TYPEALIGN(CACHE_LINE, trickle->left / Max(steps, 1));
}

static inline void
trickle_on(Trickle *trickle, Size bytes)
{
	bytes = Min(bytes, trickle->left);
	while (bytes > 0)
	{
		const char *from = trickle->parts[trickle->part] + trickle->offset;
		Size piece = Min(bytes, trickle->part_bytes - trickle->offset);

		for (Size at = 0; at < piece; at += CACHE_LINE)
			__builtin_prefetch(from + at, 0, 2);
		bytes -= piece;
		trickle->left -= piece;
		trickle->offset += piece;
		if (trickle->offset == trickle->part_bytes)
		{
			trickle->part++;
			trickle->offset = 0;
		}
	}
}

/* palloc, aligned to a cache line.  The result cannot be freed on its own. */
static inline void *
palloc_lines(Size size)
{
	return (void *) TYPEALIGN(CACHE_LINE, palloc(size + CACHE_LINE - 1));
}

#endif
