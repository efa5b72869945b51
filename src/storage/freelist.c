/*
 * freelist.c
 *	  A stack of pages full of block numbers.
 *
 * Those pages never change: the metapage says how much of the top one is left,
 * so taking pages is one record on one page.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/lmgr.h"
#include "storage/smgr.h"
#include "utils/rel.h"

#include "compat.h"
#include "storage/freelist.h"
#include "storage/locks.h"

/* The file grows by at most this many pages between checks for interrupts. */
#define EXTEND_STEP 256

/* Returns the page locked. */
static const FreeList *
read_free_list(Store *store, BlockNumber block, uint32 left, Buffer *buffer)
{
	const PageId id = {.block = block, .kind = PAGE_FREE_LIST};

	*buffer = store_read(store, &id, sizeof(FreeList) + left * sizeof(BlockNumber));
	return (const FreeList *) page_payload(BufferGetPage(*buffer));
}

/* Take what the top page of the stack offers, and that page too if it runs out. */
static uint32
take_from_top(Store *store, uint32 count, BlockNumber *blocks)
{
	PageEdit edit;
	Meta *meta = store_edit_meta(store, &edit);
	uint32 taken = 0;

	if (meta->free_head != InvalidBlockNumber)
	{
		Buffer buffer;
		const FreeList *top = read_free_list(store, meta->free_head, meta->free_left, &buffer);

		while (taken < count && meta->free_left > 0)
			blocks[taken++] = top->blocks[--meta->free_left];
		if (taken < count)
		{
			blocks[taken++] = meta->free_head;
			meta->free_head = top->next;
			meta->free_left = top->next_left;
		}
		UnlockReleaseBuffer(buffer);
	}
	store_finish_edit(store, &edit);
	return taken;
}

static uint32
take_from_end(Store *store, uint32 count, BlockNumber *blocks)
{
	Relation index = store->index;
	BlockNumber first;

	count = Min(count, EXTEND_STEP);
	LockRelationForExtension(index, ExclusiveLock);
	first = RelationGetNumberOfBlocks(index);
	if (first > MaxBlockNumber - count)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("index \"%s\" cannot grow beyond %u blocks",
							   RelationGetRelationName(index), MaxBlockNumber)));
	EXTEND_WITH_ZEROS(RelationGetSmgr(index), first, (int) count);
	UnlockRelationForExtension(index, ExclusiveLock);

	for (uint32 i = 0; i < count; i++)
		blocks[i] = first + i;
	return count;
}

void
freelist_take(Store *store, uint32 count, BlockNumber *blocks)
{
	uint32 taken = 0;

	while (taken < count)
	{
		CHECK_FOR_INTERRUPTS();
		if (store->meta.free_head != InvalidBlockNumber)
			taken += take_from_top(store, count - taken, blocks + taken);
		else
			taken += take_from_end(store, count - taken, blocks + taken);
	}
}

/*
 * The highest page holds the numbers of the others.  Extending the file is not
 * logged, but replaying that page extends it over all of them.
 */
void
freelist_give(Store *store, const BlockNumber *blocks, uint32 count)
{
	const PageId id = {.block = blocks[0], .kind = PAGE_FREE_LIST};
	Size size = sizeof(FreeList) + (count - 1) * sizeof(BlockNumber);
	FreeList *page = palloc(size);
	PageEdit edit;
	Meta *meta = store_edit_meta(store, &edit);

	Assert(count >= 1 && count <= FREE_LIST_CAPACITY + 1 && blocks[0] >= blocks[count - 1]);
	page->next = meta->free_head;
	page->next_left = meta->free_left;
	memcpy(page->blocks, blocks + 1, (count - 1) * sizeof(BlockNumber));
	store_write(store, &id, (const char *) page, size);
	meta->free_head = id.block;
	meta->free_left = count - 1;
	store_finish_edit(store, &edit);
	pfree(page);
}

void
freelist_visit(Store *store, BlockVisitor visit, void *arg)
{
	BlockNumber block = store->meta.free_head;
	uint32 left = store->meta.free_left;

	Assert(locks_held(store->index, INSERT_LOCK_EXCLUSIVE));
	while (block != InvalidBlockNumber)
	{
		Buffer buffer;
		const FreeList *page = read_free_list(store, block, left, &buffer);

		visit(arg, block);
		for (uint32 i = 0; i < left; i++)
			visit(arg, page->blocks[i]);
		block = page->next;
		left = page->next_left;
		UnlockReleaseBuffer(buffer);
		CHECK_FOR_INTERRUPTS();
	}
}
