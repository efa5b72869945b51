/*
 * store.c
 *	  Page headers, checksums and WAL, and telling reuse from damage.
 */
#include "postgres.h"

#include "access/xloginsert.h"
#include "commands/vacuum.h"
#include "miscadmin.h"
#include "utils/rel.h"

#include "compat.h"
#include "model/model.h"
#include "storage/store.h"

static const PageId meta_id = {.block = META_BLOCK, .kind = PAGE_META};

void
store_damaged(Relation index, const char *detail, ...)
{
	char text[256];
	va_list args;

	va_start(args, detail);
	vsnprintf(text, sizeof(text), detail, args);
	va_end(args);
	ereport(ERROR, (errcode(ERRCODE_INDEX_CORRUPTED),
					errmsg("index \"%s\" is damaged", RelationGetRelationName(index)),
					errdetail_internal("%s", text), errhint("Please REINDEX it.")));
}

static uint32
page_checksum(Page page)
{
	const Size start = offsetof(PageHead, kind);
	return checksum_of((char *) page + start, ((PageHeader) page)->pd_lower - start);
}

/* What is wrong with a locked page, or NULL. */
static inline const char *
page_problem(Page page, const PageId *id, Size needed, bool verify)
{
	const PageHead *head = (const PageHead *) page;
	Size end = ((PageHeader) page)->pd_lower;

	if (head->stamp != id->stamp || head->sequence != id->sequence || head->kind != id->kind)
		return "is not the page that belongs there";
	if (end < sizeof(PageHead) + needed || end > BLCKSZ)
		return "has the wrong length";
	if (verify && head->checksum != page_checksum(page))
		return "has a wrong checksum";
	return NULL;
}

/* Fill an exclusively locked buffer, log it whole, and release it. */
static void
page_overwrite(Buffer buffer, const PageId *id, const char *payload, Size size, bool logged)
{
	Page page = BufferGetPage(buffer);
	PageHead *head = (PageHead *) page;

	Assert(size <= PAYLOAD_BYTES);
	START_CRIT_SECTION();
	PageInit(page, BLCKSZ, 0);
	head->kind = id->kind;
	head->stamp = id->stamp;
	head->sequence = id->sequence;
	head->next = InvalidBlockNumber;
	memcpy(page_payload(page), payload, size);
	((PageHeader) page)->pd_lower = sizeof(PageHead) + size;
	head->checksum = page_checksum(page);
	MarkBufferDirty(buffer);
	if (logged)
		log_newpage_buffer(buffer, true);
	END_CRIT_SECTION();
	UnlockReleaseBuffer(buffer);
}

static void
create_page(Relation index, ForkNumber fork, const PageId *id, const void *payload, Size size)
{
	Buffer buffer = ReadBufferExtended(index, fork, P_NEW, RBM_NORMAL, NULL);

	if (BufferGetBlockNumber(buffer) != id->block)
		elog(ERROR, "index \"%s\" already contains data", RelationGetRelationName(index));
	LockBuffer(buffer, BUFFER_LOCK_EXCLUSIVE);
	page_overwrite(buffer, id, payload, size, fork == INIT_FORKNUM || RelationNeedsWAL(index));
}

void
store_create(Relation index, ForkNumber fork, const Meta *meta)
{
	const PageId id = {.block = UNRANKED_BLOCK, .kind = PAGE_DIRECTORY, .stamp = UNRANKED_STAMP};
	struct
	{
		BlockNumber pages[PAYLOAD_ALIGN / sizeof(BlockNumber)];
		ListEntry lists[UNRANKED_LISTS];
	} unranked = {.pages = {UNRANKED_BLOCK}};

	create_page(index, fork, &meta_id, meta, sizeof(Meta));
	create_page(index, fork, &id, &unranked, sizeof(unranked));
}

/* A metapage keeps its version.  What version 1 has no room for reads as zeros. */
static void
decode_meta(const char *payload, Meta *meta)
{
	const Size head = offsetof(Meta, generations);

	if (((const Meta *) payload)->version > 1)
	{
		memcpy(meta, payload, sizeof(Meta));
		return;
	}
	memset(meta, 0, sizeof(Meta));
	memcpy(meta, payload, head);
	for (Size i = 0; i < MAX_GENERATIONS; i++)
		memcpy(&meta->generations[i], payload + head + i * GENERATION_BYTES_V1,
			   GENERATION_BYTES_V1);
}

static void
encode_meta(const Meta *meta, char *payload)
{
	const Size head = offsetof(Meta, generations);

	memcpy(payload, meta, meta->version > 1 ? sizeof(Meta) : head);
	for (Size i = 0; meta->version == 1 && i < MAX_GENERATIONS; i++)
		memcpy(payload + head + i * GENERATION_BYTES_V1, &meta->generations[i],
			   GENERATION_BYTES_V1);
}

#define LATER_RELEASE_HINT                                                                         \
	errhint("Install the later release of batchivf that wrote it, or REINDEX to stay with this "   \
			"one.")

/*
 * Return the metapage locked, and a copy of it.  Its magic number and version are judged before
 * anything else.
 */
static Buffer
lock_meta(Store *store, int mode, Meta *copy)
{
	Relation index = store->index;
	Buffer buffer = recent_pin(&store->recent, META_BLOCK);
	const Meta *meta;
	const char *problem;

	if (buffer == InvalidBuffer)
	{
		if (RelationGetNumberOfBlocks(index) == 0)
			store_damaged(index, "Its file is empty.");
		buffer = ReadBuffer(index, META_BLOCK);
		recent_remember(&store->recent, META_BLOCK, buffer, false);
	}
	LockBuffer(buffer, mode);
	meta = (const Meta *) page_payload(BufferGetPage(buffer));
	if (meta->magic != FORMAT_MAGIC || meta->version == 0)
		store_damaged(index, "Its first block is not a batchivf metapage.");
	if (meta->version > FORMAT_VERSION)
		ereport(ERROR, (errcode(ERRCODE_INDEX_CORRUPTED),
						errmsg("index \"%s\" has format version %u, but this library reads only "
							   "up to version %d",
							   RelationGetRelationName(index), meta->version, FORMAT_VERSION),
						LATER_RELEASE_HINT));

	problem = page_problem(BufferGetPage(buffer), &meta_id,
						   meta->version == 1 ? META_BYTES_V1 : sizeof(Meta), true);
	if (problem != NULL)
		store_damaged(index, "Its metapage %s.", problem);
	decode_meta((const char *) meta, copy);
	if (copy->features & ~KNOWN_FEATURES)
		ereport(ERROR, (errcode(ERRCODE_INDEX_CORRUPTED),
						errmsg("index \"%s\" has features that this library does not know",
							   RelationGetRelationName(index)),
						LATER_RELEASE_HINT));
	if (copy->generation_count > MAX_GENERATIONS || copy->dims > MAX_DIMENSIONS ||
		!columns_lay_out(&copy->columns, &store->fields))
		store_damaged(index, "Its metapage has a value out of range.");
	return buffer;
}

static void
read_meta(Store *store, Meta *meta)
{
	UnlockReleaseBuffer(lock_meta(store, BUFFER_LOCK_SHARE, meta));
}

void
store_refresh(Store *store)
{
	read_meta(store, &store->meta);
	store->stale = false;
}

void
store_open(Store *store, Relation index)
{
	*store = (Store){.index = index, .context = CurrentMemoryContext};
	recent_init(&store->recent, index);
	store_refresh(store);
}

void
store_mismatch(Store *store, BlockNumber block, const char *problem)
{
	Meta now;

	if (store->optimistic)
	{
		read_meta(store, &now);
		store->stale = now.epoch != store->meta.epoch;
	}
	if (!store->stale)
		store_damaged(store->index, "Block %u %s.", block, problem);
}

/* The file never shrinks, so a reference beyond its end is damage even to a stale reader. */
static void
require_block(Store *store, BlockNumber block)
{
	if (block < store->known_blocks)
		return;
	store->known_blocks = RelationGetNumberOfBlocks(store->index);
	if (block >= store->known_blocks)
		store_damaged(store->index, "Block %u lies beyond the end of its file.", block);
}

/*
 * A backend verifies a page's checksum when it first meets the page in a
 * buffer, so damage is caught as it comes from disk and a warm read costs
 * nothing.
 */
static inline Buffer
lock_page(Store *store, const PageId *id, Size needed, int mode)
{
	bool verified;
	Buffer buffer;
	const char *problem;

	if (store->stale)
		return InvalidBuffer;

	buffer = recent_pin(&store->recent, id->block);
	if (buffer == InvalidBuffer)
	{
		require_block(store, id->block);
		read_queue_need(&store->reads, store->index, store->strategy, id->block);
		buffer =
			ReadBufferExtended(store->index, MAIN_FORKNUM, id->block, RBM_NORMAL, store->strategy);
	}
	verified = recent_is_verified(&store->recent, id->block, buffer);
	LockBuffer(buffer, mode);
	problem = page_problem(BufferGetPage(buffer), id, needed, !verified || store->thorough);
	if (unlikely(problem != NULL))
	{
		UnlockReleaseBuffer(buffer);
		store_mismatch(store, id->block, problem);
		return InvalidBuffer;
	}
	if (!verified)
		recent_remember(&store->recent, id->block, buffer, true);
	return buffer;
}

Buffer
store_read(Store *store, const PageId *id, Size needed)
{
	return lock_page(store, id, needed, BUFFER_LOCK_SHARE);
}

bool
store_page_has(Buffer buffer, const PageId *id, Size needed)
{
	return page_problem(BufferGetPage(buffer), id, needed, false) == NULL;
}

Buffer
store_read_another(Store *store, const PageId *id, Size needed)
{
	Buffer buffer = store->thorough ? InvalidBuffer : recent_pin(&store->recent, id->block);

	if (buffer == InvalidBuffer)
		return InvalidBuffer;
	if (!recent_is_verified(&store->recent, id->block, buffer))
	{
		ReleaseBuffer(buffer);
		return InvalidBuffer;
	}
	LockBuffer(buffer, BUFFER_LOCK_SHARE);
	if (store_page_has(buffer, id, needed))
		return buffer;
	UnlockReleaseBuffer(buffer);
	return InvalidBuffer;
}

void
store_read_ahead(Store *store, BlockNumber block)
{
	if (!recent_may_be_missing(&store->recent, block))
		return;
	require_block(store, block);
	if (recent_read_ahead(&store->recent, block))
		read_queue_add(&store->reads, store->context, block);
}

BlockNumber
store_prewarm(Store *store)
{
	BlockNumber blocks = RelationGetNumberOfBlocks(store->index);

	for (BlockNumber block = 0; block < blocks; block++)
	{
		Buffer buffer = ReadBuffer(store->index, block);
		Page page = BufferGetPage(buffer);
		const PageHead *head = (const PageHead *) page;
		PageId id;

		LockBuffer(buffer, BUFFER_LOCK_SHARE);
		id = (PageId){block, (PageKind) head->kind, head->stamp, head->sequence};
		recent_remember(&store->recent, block, buffer, page_problem(page, &id, 0, true) == NULL);
		UnlockReleaseBuffer(buffer);
		CHECK_FOR_INTERRUPTS();
	}
	return blocks;
}

void
store_write(Store *store, const PageId *id, const char *payload, Size size)
{
	Buffer buffer =
		ReadBufferExtended(store->index, MAIN_FORKNUM, id->block, RBM_ZERO_AND_LOCK, NULL);

	Assert(!store->optimistic && id->block > UNRANKED_BLOCK);
	recent_remember(&store->recent, id->block, buffer, true);
	page_overwrite(buffer, id, payload, size, RelationNeedsWAL(store->index));
}

static char *
start_edit(const Store *store, Buffer buffer, PageEdit *edit)
{
	edit->buffer = buffer;
	edit->log = GenericXLogStart(store->index);
	edit->page = GenericXLogRegisterBuffer(edit->log, buffer, 0);
	return page_payload(edit->page);
}

char *
store_edit(Store *store, const PageId *id, Size needed, PageEdit *edit)
{
	Assert(!store->optimistic);
	return start_edit(store, lock_page(store, id, needed, BUFFER_LOCK_EXCLUSIVE), edit);
}

Meta *
store_edit_meta(Store *store, PageEdit *edit)
{
	start_edit(store, lock_meta(store, BUFFER_LOCK_EXCLUSIVE, &edit->meta), edit);
	return &edit->meta;
}

void
store_finish_edit(Store *store, PageEdit *edit)
{
	PageHead *head = (PageHead *) edit->page;

	if (head->kind == PAGE_META)
	{
		encode_meta(&edit->meta, page_payload(edit->page));
		decode_meta(page_payload(edit->page), &store->meta);
	}
	head->checksum = page_checksum(edit->page);
	GenericXLogFinish(edit->log);
	UnlockReleaseBuffer(edit->buffer);
}

void
store_pause(const Store *store)
{
	if (store->paced)
		VACUUM_DELAY_POINT();
	else
		CHECK_FOR_INTERRUPTS();
}

uint64
store_new_stamp(void)
{
	uint64 stamp = 0;

	while (stamp <= UNRANKED_STAMP)
	{
		if (!pg_strong_random(&stamp, sizeof(stamp)))
			ereport(ERROR, (errcode(ERRCODE_INTERNAL_ERROR),
							errmsg("could not generate a random page stamp")));
	}
	return stamp;
}
