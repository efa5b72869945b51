/*
 * sweep.c
 *	  Mark and sweep over the index's pages.
 *
 * While inserts are locked out, each page is in use, free or orphaned.  Inserts
 * that come later take only pages that were free then or lie beyond the end of
 * the file as it was, so marking can go on beside them.
 */
#include "postgres.h"

#include "storage/freelist.h"
#include "storage/listview.h"
#include "storage/locks.h"
#include "storage/sweep.h"

typedef struct Sweep
{
	Store *store;
	PageCensus census;
	uint8 *free;
	uint8 *used;
	uint8 *addressed;	/* of those; any number of lists may have vectors in such a page */
	double spare_bytes; /* in them */
} Sweep;

static inline bool
is_marked(const uint8 *bitmap, BlockNumber block)
{
	return (bitmap[block / BITS_PER_BYTE] >> (block % BITS_PER_BYTE)) & 1;
}

static void
mark(const Sweep *sweep, uint8 *bitmap, BlockNumber block)
{
	if (block >= sweep->census.total)
		store_damaged(sweep->store->index, "Block %u lies beyond the end of its file.", block);
	if (is_marked(sweep->free, block) || is_marked(sweep->used, block))
		store_damaged(sweep->store->index, "Block %u has two uses.", block);
	bitmap[block / BITS_PER_BYTE] |= 1 << (block % BITS_PER_BYTE);
}

static void
mark_free(void *arg, BlockNumber block)
{
	Sweep *sweep = arg;

	mark(sweep, sweep->free, block);
	sweep->census.free++;
}

static void
mark_stream(const Sweep *sweep, const Stream *stream)
{
	bool growing = stream->kind == PAGE_RECORDS || stream->kind == PAGE_VECTORS;

	for (uint32 i = 0; i < stream->pages; i++)
	{
		BlockNumber block = stream_block(stream, i);

		if (!growing || (block < sweep->census.total && !is_marked(sweep->free, block)))
			mark(sweep, sweep->used, block);
	}
}

static void
mark_addressed(void *arg, BlockNumber block)
{
	Sweep *sweep = arg;

	if (block < sweep->census.total && is_marked(sweep->addressed, block))
		return;
	mark(sweep, sweep->used, block);
	sweep->addressed[block / BITS_PER_BYTE] |= 1 << (block % BITS_PER_BYTE);
	sweep->spare_bytes += PAYLOAD_BYTES;
}

static void
mark_run(const Sweep *sweep, const RunRef *run, PageKind kind)
{
	Stream stream;

	stream_open_run(sweep->store, run, kind, &stream);
	mark_stream(sweep, &stream);
	stream_close(&stream);
}

static void
mark_lists(Sweep *sweep, Generation *generation)
{
	ListCursor cursor = {0};

	mark_stream(sweep, &generation->directory);
	for (int list = 0; list < (int) generation->data.lists; list++)
	{
		ListView view;
		Chunk chunk;

		listview_open(generation, list, &view);
		listview_start(&cursor, &view, NULL);
		listview_narrow(&cursor, 0, 0);
		while (listview_advance(&cursor, &chunk))
			store_pause(sweep->store);
		mark_stream(sweep, &view.packed);
		mark_stream(sweep, &view.records);
		mark_stream(sweep, &view.vectors);
		if (list_is_addressed(&view.entry))
		{
			listview_visit_addressed_pages(&view, mark_addressed, sweep);
			sweep->spare_bytes -= (double) (view.entry.packed_count - view.entry.packed_dead) *
								  generation->data.vector_bytes;
		}
		listview_close(&view);
	}
	listview_end(&cursor);
	stream_close(&generation->directory);
}

/*
 * The hidden runs of a generation whose build was interrupted are left
 * unmarked: building it again replaces every one of them unread.
 */
static void
mark_generation(Sweep *sweep, int number)
{
	Generation generation;
	Generation buckets;

	generation_open(sweep->store, number, &generation);
	mark_run(sweep, &generation.data.model, PAGE_BLOB);
	mark_run(sweep, &generation.data.calibration, PAGE_BLOB);
	mark_run(sweep, &generation.data.graph.calibration, PAGE_BLOB);
	mark_run(sweep, &generation.data.graph.links, PAGE_LINKS);
	mark_lists(sweep, &generation);
	if (generation.data.bucket_count > 0 && generation_open_buckets(&generation, &buckets))
		mark_lists(sweep, &buckets);
}

static inline bool
is_orphan(const Sweep *sweep, BlockNumber block)
{
	return !is_marked(sweep->used, block) && !is_marked(sweep->free, block);
}

static void
free_orphans(const Sweep *sweep)
{
	BlockNumber *blocks = palloc((FREE_LIST_CAPACITY + 1) * sizeof(BlockNumber));
	uint32 count = 0;
	PageEdit edit;

	store_edit_meta(sweep->store, &edit)->epoch++;
	store_finish_edit(sweep->store, &edit);

	for (BlockNumber block = sweep->census.total; block-- > 0;)
	{
		if (is_orphan(sweep, block))
			blocks[count++] = block;
		if (count > FREE_LIST_CAPACITY || (block == 0 && count > 0))
		{
			freelist_give(sweep->store, blocks, count);
			count = 0;
		}
	}
	pfree(blocks);
}

PageCensus
sweep_pages(Store *store, bool reclaim)
{
	Sweep sweep = {.store = store};
	int generations;

	Assert(locks_held(store->index, MAINTENANCE_LOCK));
	locks_acquire(store->index, INSERT_LOCK_EXCLUSIVE);
	store_refresh(store);
	sweep.census.total = RelationGetNumberOfBlocks(store->index);
	sweep.free = palloc0(sweep.census.total / BITS_PER_BYTE + 1);
	sweep.used = palloc0(sweep.census.total / BITS_PER_BYTE + 1);
	sweep.addressed = palloc0(sweep.census.total / BITS_PER_BYTE + 1);
	freelist_visit(store, mark_free, &sweep);
	locks_release(store->index, INSERT_LOCK_EXCLUSIVE);

	mark(&sweep, sweep.used, META_BLOCK);
	mark_run(&sweep, &store->meta.sample, PAGE_BLOB);
	generations = (int) store->meta.generation_count;
	for (int number = UNRANKED_GENERATION; number < generations; number++)
		mark_generation(&sweep, number);

	for (BlockNumber block = 0; block < sweep.census.total; block++)
		sweep.census.orphaned += is_orphan(&sweep, block);
	if (reclaim && sweep.census.orphaned > 0)
		free_orphans(&sweep);
	pfree(sweep.free);
	pfree(sweep.used);
	pfree(sweep.addressed);
	sweep.census.unfilled = (BlockNumber) (Max(sweep.spare_bytes, 0) / PAYLOAD_BYTES);
	return sweep.census;
}
