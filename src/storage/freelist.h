/*
 * freelist.h
 *	  Where new pages come from: the logged list of free pages, then the end of
 *	  the file.  No page may be locked when any of these is called.
 */
#ifndef BATCHIVF_FREELIST_H
#define BATCHIVF_FREELIST_H

#include "storage/store.h"

typedef void (*BlockVisitor)(void *arg, BlockNumber block);

/* Take new pages, under INSERT_LOCK_SHARED or MAINTENANCE_LOCK.  A crash orphans them. */
extern void freelist_take(Store *store, uint32 count, BlockNumber *blocks);

/* Add up to FREE_LIST_CAPACITY + 1 unreachable pages, given in descending order. */
extern void freelist_give(Store *store, const BlockNumber *blocks, uint32 count);

/* Visit every free page.  Needs INSERT_LOCK_EXCLUSIVE, and a fresh store->meta. */
extern void freelist_visit(Store *store, BlockVisitor visit, void *arg);

#endif
