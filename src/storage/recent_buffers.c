/*
 * recent_buffers.c
 *	  The backend's direct-mapped table from block to buffer.
 *
 * Relations get consecutive ranges of its slots, so none displaces another's
 * until the table is full.
 */
#include "postgres.h"

#include "pgstat.h"
#include "port/pg_bitutils.h"
#include "storage/bufmgr.h"
#include "utils/hsearch.h"
#include "utils/rel.h"

#include "compat.h"
#include "model/cpu_cache.h"
#include "storage/buffer_internals.h"
#include "storage/recent_buffers.h"

/* A slot for each shared buffer, within these bounds.  Only those in use are backed by memory. */
#define MIN_SLOTS (1U << 18)
#define MAX_SLOTS (1U << 23)

/* Dropped relations keep their ranges, so all are forgotten when there are this many. */
#define MAX_RANGES 16384
#define SPARE_SLOTS 64

/* After a page was missing, this many are read ahead even if they are remembered. */
#define COLD_PAGES 64

typedef struct Slot
{
	uint32 tag;
	uint32 buffer : 31; /* 0 for none */
	uint32 verified : 1;
} Slot;

typedef struct SlotRange
{
	Oid relation;
	uint32 start;
	uint32 length;
} SlotRange;

static Slot *slot_table = NULL;
static uint32 slot_mask;
static HTAB *ranges = NULL;
static uint32 next_start = 1;

static void
create_table(void)
{
	uint32 slots = pg_nextpower2_32(Min(Max((uint32) NBuffers, MIN_SLOTS), MAX_SLOTS));

	/* palloc0 would touch every page of it. */
	slot_table = calloc(slots, sizeof(Slot));
	if (slot_table == NULL)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory")));
	slot_mask = slots - 1;
}

static SlotRange *
find_range(Relation relation)
{
	SlotRange *range;
	bool found;

	if (ranges == NULL || hash_get_num_entries(ranges) > MAX_RANGES)
	{
		HASHCTL control = {.keysize = sizeof(Oid), .entrysize = sizeof(SlotRange)};
		HTAB *old = ranges;

		ranges = hash_create("batchivf hints", 16, &control, HASH_ELEM | HASH_BLOBS);
		hash_destroy(old);
	}
	range = hash_search(ranges, &RelationGetRelid(relation), HASH_ENTER, &found);
	if (!found)
		range->start = range->length = 0;
	return range;
}

void
recent_init(RecentBuffers *recent, Relation relation)
{
	const SlotRange *range = find_range(relation);

	if (slot_table == NULL)
		create_table();
	*recent = (RecentBuffers){.relation = relation, .start = range->start, .length = range->length};
}

/* A relation that has outgrown its range of slots starts again in a new one. */
static void
make_room_for(RecentBuffers *recent, BlockNumber block)
{
	SlotRange *range = find_range(recent->relation);

	if (block >= range->length)
	{
		uint64 blocks = RelationGetNumberOfBlocks(recent->relation);

		blocks = Max(blocks, block);
		range->start = next_start;
		range->length = (uint32) Min(blocks + blocks / 2 + SPARE_SLOTS, PG_UINT32_MAX);
		next_start += range->length;
	}
	recent->start = range->start;
	recent->length = range->length;
}

static inline Slot *
slot_for(const RecentBuffers *recent, BlockNumber block)
{
	return &slot_table[(recent->start + block) & slot_mask];
}

static inline Buffer
remembered_buffer(const RecentBuffers *recent, BlockNumber block)
{
	const Slot *slot = slot_for(recent, block);

	if (block >= recent->length || slot->tag != recent->start + block)
		return InvalidBuffer;
	return (Buffer) slot->buffer;
}

/*
 * ReadRecentBuffer may not raise the usage count, so a buffer that could be evicted is
 * left to ReadBuffer.
 */
Buffer
recent_pin(RecentBuffers *recent, BlockNumber block)
{
	Relation relation = recent->relation;
	Buffer buffer = remembered_buffer(recent, block);

	if (buffer == InvalidBuffer || !buffer_is_warm(buffer) ||
		!ReadRecentBuffer(RELATION_FILE(relation), MAIN_FORKNUM, block, buffer))
		return InvalidBuffer;

	pgstat_count_buffer_read(relation);
	pgstat_count_buffer_hit(relation);
	return buffer;
}

bool
recent_is_verified(const RecentBuffers *recent, BlockNumber block, Buffer buffer)
{
	return remembered_buffer(recent, block) == buffer && slot_for(recent, block)->verified;
}

void
recent_remember(RecentBuffers *recent, BlockNumber block, Buffer buffer, bool verified)
{
	Buffer before = remembered_buffer(recent, block);
	Slot *slot;

	if (BufferIsLocal(buffer))
		return;
	if (block >= recent->length)
		make_room_for(recent, block);
	slot = slot_for(recent, block);
	if (before != InvalidBuffer && before != buffer)
		recent->cold = COLD_PAGES;
	slot->tag = recent->start + block;
	slot->buffer = buffer;
	slot->verified = verified;
}

/* Export a count, then each block's buffer: negated unless its checksum is verified. */
void
recent_export(Relation relation, int most, StringInfo out)
{
	RecentBuffers recent;
	int count;

	recent_init(&recent, relation);
	count = (int) Min(recent.length, (uint32) Min(most, NBuffers));
	appendBinaryStringInfo(out, (char *) &count, sizeof(count));
	for (int block = 0; block < count; block++)
	{
		Buffer buffer = remembered_buffer(&recent, block);

		buffer = slot_for(&recent, block)->verified ? buffer : -buffer;
		appendBinaryStringInfoNT(out, (char *) &buffer, sizeof(buffer));
	}
}

const int32 *
recent_import(Relation relation, const int32 *exported)
{
	int count = *exported++;
	RecentBuffers recent;

	recent_init(&recent, relation);
	for (int block = 0; block < count; block++)
		if (exported[block] != InvalidBuffer)
			recent_remember(&recent, block, abs(exported[block]), exported[block] > 0);
	return exported + count;
}

bool
recent_may_be_missing(const RecentBuffers *recent, BlockNumber block)
{
	return recent->cold > 0 || remembered_buffer(recent, block) == InvalidBuffer;
}

bool
recent_read_ahead(RecentBuffers *recent, BlockNumber block)
{
	Buffer found;

	if (!recent_may_be_missing(recent, block))
		return false;

	found = PrefetchBuffer(recent->relation, MAIN_FORKNUM, block).recent_buffer;
	if (found == InvalidBuffer)
	{
		recent->cold = COLD_PAGES;
		return true;
	}
	if (recent->cold > 0)
		recent->cold--;
	if (found != remembered_buffer(recent, block))
		recent_remember(recent, block, found, false);
	return false;
}

void
recent_prefetch_slot(const RecentBuffers *recent, BlockNumber block)
{
	__builtin_prefetch(slot_for(recent, block));
}

const char *
recent_address(const RecentBuffers *recent, BlockNumber block)
{
	Buffer buffer = remembered_buffer(recent, block);

	if (buffer == InvalidBuffer)
		return NULL;
	buffer_prefetch_descriptor(buffer);
	return BufferBlocks + (Size) (buffer - 1) * BLCKSZ;
}

const char *
recent_approach(const RecentBuffers *recent, BlockNumber block, Size end)
{
	const char *page = recent_address(recent, block);

	if (page == NULL)
		return NULL;
	__builtin_prefetch(page);
	if (end > MEMORY_PAGE)
		__builtin_prefetch(page + end - 1);
	return page;
}

void
recent_prefetch(const RecentBuffers *recent, BlockNumber block, Size offset, Size length)
{
	const char *page = recent_address(recent, block);

	if (page == NULL)
		return;
	__builtin_prefetch(page);
	for (Size at = offset - offset % CACHE_LINE; at < offset + length; at += CACHE_LINE)
		__builtin_prefetch(page + at, 0, 2);
}

/* The page is not pinned, so the line pointer may be anything; a prefetch cannot fault. */
void
recent_prefetch_item(const RecentBuffers *recent, BlockNumber block, Size offset)
{
	const char *page = recent_address(recent, block);

	if (page != NULL && offset <= BLCKSZ - sizeof(ItemIdData))
		__builtin_prefetch(page + ((const volatile ItemIdData *) (page + offset))->lp_off % BLCKSZ);
}
