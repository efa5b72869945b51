/*
 * keep_heap_test.c
 *	  Checks that glibc's malloc still responds to keep_heap.
 */
#include <stdio.h>

#include "kernels/keep_heap.h"

#if defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__)

#include <malloc.h>

#define BLOCKS 256
#define BLOCK_BYTES ((size_t) 64 * 1024)
#define BATCH_BYTES (BLOCKS * BLOCK_BYTES)

/* Allocate and free a batch's worth of memory; returns how much free memory malloc then holds. */
static size_t
kept_after_a_batch(void)
{
	void *volatile blocks[BLOCKS];

	for (int i = 0; i < BLOCKS; i++)
		blocks[i] = malloc(BLOCK_BYTES);
	for (int i = 0; i < BLOCKS; i++)
		free(blocks[i]);
	return mallinfo2().fordblks;
}

int
main(void)
{
	size_t without = kept_after_a_batch();
	size_t with;

	keep_heap(4 * BATCH_BYTES);
	with = kept_after_a_batch();
	printf("malloc keeps %zu bytes by default, and %zu after keep_heap\n", without, with);
	return !(without < BATCH_BYTES / 4 && with >= BATCH_BYTES);
}

#else

int
main(void)
{
	puts("skipped: this malloc is not glibc's");
	return 0;
}

#endif
