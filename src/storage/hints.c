/*
 * hints.c
 *	  The backend's direct-mapped table from block to buffer.
 *
 * Relations get consecutive stretches of it, so none displaces another's hints
 * until the table is full.
 */
#include "postgres.h"

#include "pgstat.h"
#include "port/pg_bitutils.h"
#include "storage/buf_internals.h"
#include "storage/bufmgr.h"
#include "utils/hsearch.h"
#include "utils/rel.h"

#include "compat.h"
#include "model/memory.h"
#include "storage/hints.h"

/* A slot for each shared buffer, within these bounds.  Only those in use are backed by memory. */
#define MIN_SLOTS (1U << 18)
#define MAX_SLOTS (1U << 23)

/* Dropped relations keep their stretches, so all are forgotten when there are this many. */
#define MAX_STRETCHES 16384
#define SPARE_SLOTS 64

/* How many pages are read ahead, whatever their hints say, after one was missing. */
#define COLD_PAGES 64

/* Below this usage count a page is pinned the ordinary way, which raises the count. */
#define WARM_USAGE_COUNT 3

typedef struct Hint
{
	uint32 tag;
	uint32 buffer : 31; /* 0 for none */
	uint32 vetted : 1;
} Hint;

typedef struct Stretch
{
	Oid relation;
	uint32 start;
	uint32 length;
} Stretch;

static Hint *hint_table = NULL;
static uint32 slot_mask;
static HTAB *stretches = NULL;
static uint32 next_start = 1;

static void
create_table(void)
{
	uint32 slots = pg_nextpower2_32(Min(Max((uint32) NBuffers, MIN_SLOTS), MAX_SLOTS));

	/* palloc0 would touch every page of it. */
	hint_table = calloc(slots, sizeof(Hint));
	if (hint_table == NULL)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of memory")));
	slot_mask = slots - 1;
}

static Stretch *
find_stretch(Relation relation)
{
	Stretch *stretch;
	bool found;

	if (stretches == NULL || hash_get_num_entries(stretches) > MAX_STRETCHES)
	{
		HASHCTL control = {.keysize = sizeof(Oid), .entrysize = sizeof(Stretch)};
		HTAB *old = stretches;

		stretches = hash_create("batchivf hints", 16, &control, HASH_ELEM | HASH_BLOBS);
		hash_destroy(old);
	}
	stretch = hash_search(stretches, &RelationGetRelid(relation), HASH_ENTER, &found);
	if (!found)
		stretch->start = stretch->length = 0;
	return stretch;
}

void
hints_init(Hints *hints, Relation relation)
{
	const Stretch *stretch = find_stretch(relation);

	if (hint_table == NULL)
		create_table();
	*hints = (Hints){.relation = relation, .start = stretch->start, .length = stretch->length};
}

/* A relation that has outgrown its stretch starts again in a new one. */
static void
make_room_for(Hints *hints, BlockNumber block)
{
	Stretch *stretch = find_stretch(hints->relation);

	if (block >= stretch->length)
	{
		uint64 blocks = RelationGetNumberOfBlocks(hints->relation);

		blocks = Max(blocks, block);
		stretch->start = next_start;
		stretch->length = (uint32) Min(blocks + blocks / 2 + SPARE_SLOTS, PG_UINT32_MAX);
		next_start += stretch->length;
	}
	hints->start = stretch->start;
	hints->length = stretch->length;
}

static inline Hint *
hint_slot(const Hints *hints, BlockNumber block)
{
	return &hint_table[(hints->start + block) & slot_mask];
}

static inline Buffer
hinted_buffer(const Hints *hints, BlockNumber block)
{
	const Hint *hint = hint_slot(hints, block);

	if (block >= hints->length || hint->tag != hints->start + block)
		return InvalidBuffer;
	return (Buffer) hint->buffer;
}

/* ReadRecentBuffer neither protects a page from eviction nor counts for the relation. */
Buffer
hints_pin(Hints *hints, BlockNumber block)
{
	Relation relation = hints->relation;
	Buffer buffer = hinted_buffer(hints, block);
	uint32 state;

	if (buffer == InvalidBuffer)
		return InvalidBuffer;
	state = pg_atomic_read_u32(&GetBufferDescriptor(buffer - 1)->state);
	if (BUF_STATE_GET_USAGECOUNT(state) < WARM_USAGE_COUNT ||
		!ReadRecentBuffer(RELATION_FILE(relation), MAIN_FORKNUM, block, buffer))
		return InvalidBuffer;

	pgstat_count_buffer_read(relation);
	pgstat_count_buffer_hit(relation);
	return buffer;
}

bool
hints_is_vetted(const Hints *hints, BlockNumber block, Buffer buffer)
{
	return hinted_buffer(hints, block) == buffer && hint_slot(hints, block)->vetted;
}

void
hints_remember(Hints *hints, BlockNumber block, Buffer buffer, bool vetted)
{
	Buffer before = hinted_buffer(hints, block);
	Hint *hint;

	if (BufferIsLocal(buffer))
		return;
	if (block >= hints->length)
		make_room_for(hints, block);
	hint = hint_slot(hints, block);
	if (before != InvalidBuffer && before != buffer)
		hints->cold = COLD_PAGES;
	hint->tag = hints->start + block;
	hint->buffer = buffer;
	hint->vetted = vetted;
}

/* A block's buffer is written as it is if the page is vetted, and negated if not. */
void
hints_export(Relation relation, int most, StringInfo out)
{
	Hints hints;
	int count;

	hints_init(&hints, relation);
	count = (int) Min(hints.length, (uint32) Min(most, NBuffers));
	appendBinaryStringInfo(out, (char *) &count, sizeof(count));
	for (int block = 0; block < count; block++)
	{
		Buffer buffer = hinted_buffer(&hints, block);

		buffer = hint_slot(&hints, block)->vetted ? buffer : -buffer;
		appendBinaryStringInfoNT(out, (char *) &buffer, sizeof(buffer));
	}
}

const int32 *
hints_import(Relation relation, const int32 *exported)
{
	int count = *exported++;
	Hints hints;

	hints_init(&hints, relation);
	for (int block = 0; block < count; block++)
		if (exported[block] != InvalidBuffer)
			hints_remember(&hints, block, abs(exported[block]), exported[block] > 0);
	return exported + count;
}

bool
hints_doubtful(const Hints *hints, BlockNumber block)
{
	return hints->cold > 0 || hinted_buffer(hints, block) == InvalidBuffer;
}

void
hints_read_ahead(Hints *hints, BlockNumber block)
{
	Buffer found;

	if (!hints_doubtful(hints, block))
		return;

	found = PrefetchBuffer(hints->relation, MAIN_FORKNUM, block).recent_buffer;
	if (found == InvalidBuffer)
	{
		hints->cold = COLD_PAGES;
		return;
	}
	if (hints->cold > 0)
		hints->cold--;
	if (found != hinted_buffer(hints, block))
		hints_remember(hints, block, found, false);
}

const char *
hints_address(const Hints *hints, BlockNumber block)
{
	Buffer buffer = hinted_buffer(hints, block);

	if (buffer == InvalidBuffer)
		return NULL;
	__builtin_prefetch(GetBufferDescriptor(buffer - 1), 1);
	return BufferBlocks + (Size) (buffer - 1) * BLCKSZ;
}

void
hints_prefetch(const Hints *hints, BlockNumber block, Size offset, Size length)
{
	const char *page = hints_address(hints, block);

	if (page == NULL)
		return;
	__builtin_prefetch(page);
	for (Size at = offset - offset % CACHE_LINE; at < offset + length; at += CACHE_LINE)
		__builtin_prefetch(page + at);
}

/* The page is not pinned, so the line pointer may be anything; a prefetch cannot fault. */
void
hints_prefetch_item(const Hints *hints, BlockNumber block, Size offset)
{
	const char *page = hints_address(hints, block);

	if (page != NULL && offset <= BLCKSZ - sizeof(ItemIdData))
		__builtin_prefetch(page + ((const volatile ItemIdData *) (page + offset))->lp_off % BLCKSZ);
}
