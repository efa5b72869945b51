/*
 * alloc.h
 *	  Allocation beyond palloc: huge, aligned and reused memory, and contexts
 *	  for the length of a call.
 */
#ifndef BATCHIVF_ALLOC_H
#define BATCHIVF_ALLOC_H

#include "utils/memutils.h"

#include "model/cpu_cache.h"

#define palloc_huge(size) MemoryContextAllocHuge(CurrentMemoryContext, size)

/* The result cannot be freed on its own. */
#define palloc_cache_aligned(size)                                                                 \
	((void *) TYPEALIGN(CACHE_LINE, palloc_huge((size) + CACHE_LINE - 1)))

/* Switch to a new child of the current context, and return the current one. */
#define enter_new_context(name)                                                                    \
	MemoryContextSwitchTo(AllocSetContextCreate(CurrentMemoryContext, name, ALLOCSET_DEFAULT_SIZES))

/* Switch back to "outer", and delete the context that was current. */
#define leave_context(outer) MemoryContextDelete(MemoryContextSwitchTo(outer))

/* A working buffer that grows on demand.  It starts out zeroed. */
typedef struct Scratch
{
	char *data;
	Size size;
} Scratch;

/* Return room for "size" bytes, aligned to a cache line.  Earlier contents may be lost. */
static inline void *
scratch_reserve(Scratch *scratch, MemoryContext context, Size size)
{
	if (unlikely(size > scratch->size))
	{
		if (scratch->data != NULL)
			pfree(scratch->data);
		*scratch = (Scratch){MemoryContextAllocHuge(context, size + CACHE_LINE - 1), size};
	}
	return (void *) TYPEALIGN(CACHE_LINE, scratch->data);
}

#endif
