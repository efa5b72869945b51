/*
 * memory.h
 *	  Cache lines.
 */
#ifndef BATCHIVF_MEMORY_H
#define BATCHIVF_MEMORY_H

#define CACHE_LINE 64

/* palloc, aligned to a cache line.  The result cannot be freed on its own. */
static inline void *
palloc_lines(Size size)
{
	return (void *) TYPEALIGN(CACHE_LINE, palloc(size + CACHE_LINE - 1));
}

#endif
