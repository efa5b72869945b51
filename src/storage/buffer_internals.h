/*
 * buffer_internals.h
 *	  The one place that looks inside PostgreSQL's buffer manager.
 *
 * Both uses affect only speed and eviction, never what a page is read as.
 */
#ifndef BATCHIVF_BUFFER_INTERNALS_H
#define BATCHIVF_BUFFER_INTERNALS_H

#include "storage/buf_internals.h"

StaticAssertDecl(sizeof(((BufferDesc *) 0)->state) == sizeof(uint32), "a buffer's state changed");
StaticAssertDecl(BM_MAX_USAGE_COUNT == 5, "the range of usage counts changed");
StaticAssertDecl(sizeof(BufferDesc) <= 64, "one prefetch no longer covers a buffer's descriptor");

/*
 * Is a shared buffer's usage count in the upper half of its range, so that it is
 * far from eviction?
 */
static inline bool
buffer_is_warm(Buffer buffer)
{
	uint32 state = pg_atomic_read_u32(&GetBufferDescriptor(buffer - 1)->state);

	return BUF_STATE_GET_USAGECOUNT(state) >= 3;
}

/* Prefetch the descriptor that pinning a shared buffer will write to. */
#define buffer_prefetch_descriptor(buffer) __builtin_prefetch(GetBufferDescriptor((buffer) -1), 1)

#endif
