/*
 * keep_heap.h
 *	  The one place that depends on how glibc's malloc behaves.
 *
 * glibc returns freed memory to the system, and the next large batch then
 * spends a tenth of its time on page faults.  But once it has freed a mapped
 * block, it keeps twice that block's size: see "dynamic mmap threshold" in
 * mallopt(3).  test/kernels/keep_heap_test.c fails if that changes.
 */
#ifndef BATCHIVF_KEEP_HEAP_H
#define BATCHIVF_KEEP_HEAP_H

#include <stdlib.h>

/* glibc's thresholds follow only blocks of under 32MB. */
#define LARGEST_KEPT_BLOCK ((size_t) 24 * 1024 * 1024)

/* Have malloc keep up to twice this much freed memory.  The block is never touched. */
static inline void
keep_heap(size_t size)
{
	static size_t kept = 0;
	void *volatile block;

	size = size < LARGEST_KEPT_BLOCK ? size : LARGEST_KEPT_BLOCK;
	if (size <= kept)
		return;
	block = malloc(size);
	free(block);
	kept = size;
}

#endif
