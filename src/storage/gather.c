/*
 * gather.c
 *	  Keeping the memory busy while scattered items are read in place.
 *
 * Pinning or locking a page takes atomic instructions, and those wait for the prefetches before
 * them.  So pages are locked in bursts, and between bursts nothing holds the prefetches up.
 * Further ahead go the three reads that depend on each other: a page's slot among the recent
 * buffers, then its descriptor and header, then the item.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "model/alloc.h"
#include "storage/gather.h"

/* PostgreSQL tracks eight pins cheaply, and the table's rows take some. */
#define BURST_PAGES 6
#define BURST_ITEMS 16

/* How many items ahead each read is started; the last one by bytes, within these bounds. */
#define SLOTS_AHEAD 40
#define HEADS_AHEAD 24
#define BYTES_AHEAD (16 * 1024)
#define FEWEST_AHEAD 3
#define MOST_AHEAD 12

#define LONG_ITEM 1024

#define RING 64
StaticAssertDecl(BURST_ITEMS + SLOTS_AHEAD <= RING, "the ring must hold every item under way");

typedef struct GatheredItem
{
	ItemSpot spot;

	/* Its bytes in its first two pages: where they probably are, and from its burst on, truly. */
	const char *parts[2];
	uint32 sizes[2];
} GatheredItem;

typedef struct Gatherer
{
	Store *store;
	const ScatteredItems *gather;
	int lead;

	/* How many items have come so far. */
	int located;
	int announced;
	int resolved;
	int prefetched;

	int held;
	Buffer buffers[BURST_PAGES];
	BlockNumber blocks[BURST_PAGES];

	GatheredItem ring[RING];
} Gatherer;

static inline GatheredItem *
item_at(Gatherer *gatherer, int number)
{
	return &gatherer->ring[(uint32) number % RING];
}

static void
announce(Store *store, const ItemSpot *spot, Size bytes)
{
	store_read_ahead(store, spot->start.page.block);
	for (Size done = PAYLOAD_BYTES - spot->start.offset; done < bytes; done += PAYLOAD_BYTES)
		store_read_ahead(store, spot_advance(spot, done).page.block);
}

/* Where some bytes probably are, or NULL.  This starts the reads that must come before theirs. */
static inline const char *
guess_address(const Store *store, const PageOffset *at, Size size)
{
	const char *page =
		recent_approach(&store->recent, at->page.block, sizeof(PageHead) + at->offset + size);

	return page != NULL ? page + sizeof(PageHead) + at->offset : NULL;
}

static inline void
resolve(const Store *store, GatheredItem *item, Size bytes)
{
	item->sizes[0] = Min(bytes, PAYLOAD_BYTES - item->spot.start.offset);
	item->sizes[1] = Min(bytes - item->sizes[0], PAYLOAD_BYTES);
	item->parts[0] = guess_address(store, &item->spot.start, item->sizes[0]);
	item->parts[1] = NULL;
	if (item->sizes[1] > 0)
	{
		PageOffset rest = spot_advance(&item->spot, item->sizes[0]);

		item->parts[1] = guess_address(store, &rest, item->sizes[1]);
	}
}

static inline void
prefetch_item(const GatheredItem *item)
{
	for (int i = 0; i < 2 && item->parts[i] != NULL; i++)
		prefetch_for_now(item->parts[i], item->sizes[i]);
}

static inline void
prefetch_next(Gatherer *gatherer)
{
	if (gatherer->prefetched < gatherer->resolved)
		prefetch_item(item_at(gatherer, gatherer->prefetched++));
}

/* Start the reads for the items that follow the first so many. */
static void
look_ahead(Gatherer *gatherer, int first)
{
	const ScatteredItems *gather = gatherer->gather;

	for (; gatherer->located < Min(first + SLOTS_AHEAD, gather->count); gatherer->located++)
	{
		GatheredItem *item = item_at(gatherer, gatherer->located);

		item->spot = gather->locate(gather->arg, gatherer->located);
		recent_prefetch_slot(&gatherer->store->recent, item->spot.start.page.block);
	}
	for (; gatherer->resolved < Min(first + HEADS_AHEAD, gather->count); gatherer->resolved++)
		resolve(gatherer->store, item_at(gatherer, gatherer->resolved), gather->bytes);
}

/* Tell the disk of the pages that were not found; while some are missed, of many more. */
static void
announce_missing(Gatherer *gatherer)
{
	const ScatteredItems *gather = gatherer->gather;
	Store *store = gatherer->store;

	for (; gatherer->announced < gatherer->resolved; gatherer->announced++)
	{
		const GatheredItem *item = item_at(gatherer, gatherer->announced);

		if (store->recent.cold > 0 || item->parts[0] == NULL)
			announce(store, &item->spot, gather->bytes);
	}
	for (; gatherer->announced < gather->count && store_wants_notice(store); gatherer->announced++)
	{
		ItemSpot spot = gather->locate(gather->arg, gatherer->announced);

		announce(store, &spot, gather->bytes);
	}
}

static inline void
release_pages(Gatherer *gatherer)
{
	while (gatherer->held > 0)
		UnlockReleaseBuffer(gatherer->buffers[--gatherer->held]);
}

/* Bytes of a page, which joins the burst; NULL if it must wait for the next, or is stale. */
static inline const char *
hold(Gatherer *gatherer, const PageOffset *at, Size size)
{
	Size needed = at->offset + size;
	Buffer buffer;

	for (int i = gatherer->held - 1; i >= 0; i--)
		if (gatherer->blocks[i] == at->page.block)
			return store_page_has(gatherer->buffers[i], &at->page, needed)
					   ? page_payload(BufferGetPage(gatherer->buffers[i])) + at->offset
					   : NULL;
	if (gatherer->held == BURST_PAGES)
		return NULL;
	buffer =
		(gatherer->held == 0 ? store_read : store_read_another)(gatherer->store, &at->page, needed);
	if (buffer == InvalidBuffer)
		return NULL;
	gatherer->blocks[gatherer->held] = at->page.block;
	gatherer->buffers[gatherer->held++] = buffer;
	return page_payload(BufferGetPage(buffer)) + at->offset;
}

/* Lock the pages of some items from "first" on, and return the end of those. */
static int
hold_burst(Gatherer *gatherer, int first)
{
	int end = first;

	for (; end < Min(first + BURST_ITEMS, gatherer->resolved); end++)
	{
		GatheredItem *item = item_at(gatherer, end);
		const char *start;

		if (item->sizes[0] + item->sizes[1] < gatherer->gather->bytes ||
			(item->sizes[1] > 0 && gatherer->held + 1 >= BURST_PAGES) ||
			(start = hold(gatherer, &item->spot.start, item->sizes[0])) == NULL)
			break;
		if (item->sizes[1] > 0)
		{
			PageOffset rest = spot_advance(&item->spot, item->sizes[0]);

			if ((item->parts[1] = hold(gatherer, &rest, item->sizes[1])) == NULL)
				break;
		}
		item->parts[0] = start;
	}
	return end;
}

/* Copy an item a page at a time.  Returns false if the store is stale. */
static bool
copy_item(Store *store, const ItemSpot *spot, Size bytes, char *out)
{
	for (Size done = 0; done < bytes;)
	{
		PageOffset at = spot_advance(spot, done);
		Size piece = Min(bytes - done, PAYLOAD_BYTES - at.offset);
		Buffer buffer = store_read(store, &at.page, at.offset + piece);

		if (buffer == InvalidBuffer)
			return false;
		memcpy(out + done, page_payload(BufferGetPage(buffer)) + at.offset, piece);
		UnlockReleaseBuffer(buffer);
		done += piece;
	}
	return true;
}

bool
gather_items(Store *store, const ScatteredItems *gather)
{
	char *joined = scratch_reserve(&store->joined, store->context, gather->bytes);
	Gatherer gatherer;

	gatherer.store = store;
	gatherer.gather = gather;
	gatherer.lead = (int) Min(Max(BYTES_AHEAD / gather->bytes, FEWEST_AHEAD), MOST_AHEAD);
	gatherer.located = gatherer.announced = gatherer.resolved = gatherer.prefetched = 0;
	gatherer.held = 0;
	look_ahead(&gatherer, 0);
	for (int i = 0; i < gatherer.lead; i++)
		prefetch_next(&gatherer);

	for (int at = 0, end; at < gather->count && !store->stale; at = end)
	{
		CHECK_FOR_INTERRUPTS();
		announce_missing(&gatherer);
		end = hold_burst(&gatherer, at);
		look_ahead(&gatherer, Max(end, at + 1));
		for (int i = at; i < end; i++)
		{
			const GatheredItem *item = item_at(&gatherer, i);

			prefetch_next(&gatherer);

			/* The processor drops some of a long run of prefetches, so those are made again. */
			if (gather->bytes >= LONG_ITEM && i + 1 < gatherer.resolved)
				prefetch_item(item_at(&gatherer, i + 1));
			if (item->sizes[1] > 0)
			{
				memcpy(joined, item->parts[0], item->sizes[0]);
				memcpy(joined + item->sizes[0], item->parts[1], item->sizes[1]);
			}
			gather->visit(gather->arg, i, item->sizes[1] > 0 ? joined : item->parts[0]);
		}
		release_pages(&gatherer);
		if (end > at)
			continue;
		prefetch_next(&gatherer);
		if (copy_item(store, &item_at(&gatherer, at)->spot, gather->bytes, joined))
			gather->visit(gather->arg, end++, joined);
	}
	return !store->stale;
}
