/*
 * store.h
 *	  An open index: its metapage, and reading, writing and logging single pages.
 *
 * Every WAL record covers one page.  Nothing holds two buffer locks at once,
 * except for the metapage and then a page of the free list.
 */
#ifndef BATCHIVF_STORE_H
#define BATCHIVF_STORE_H

#include "access/generic_xlog.h"
#include "storage/bufmgr.h"

#include "model/alloc.h"
#include "storage/format.h"
#include "storage/recent_buffers.h"
#include "work/read_queue.h"

typedef struct Store
{
	Relation index;
	MemoryContext context; /* for whatever is loaded lazily */
	Meta meta;			   /* as last read or written */
	FieldLayout fields;	   /* of an entry's attributes */
	RecentBuffers recent;
	ReadQueue reads;
	BlockNumber known_blocks;
	Scratch joined; /* an item that spans pages */

	/* Set by a caller whose locks do not keep pages from being reused. */
	bool optimistic;
	bool stale; /* such a caller met a reused page; all reads fail from then on */

	bool thorough; /* verify the checksum at every read, not only the first */
	bool paced;	   /* obey the vacuum cost delay */
	BufferAccessStrategy strategy;
} Store;

/* What a page must say of itself. */
typedef struct PageId
{
	BlockNumber block;
	PageKind kind;
	uint64 stamp;
	uint32 sequence;
} PageId;

/* A logged change to one page, which stays exclusively locked until store_finish_edit. */
typedef struct PageEdit
{
	GenericXLogState *log;
	Buffer buffer;
	Page page;
	Meta meta; /* if it is the metapage: its contents, in the newest version's form */
} PageEdit;

static inline char *
page_payload(Page page)
{
	return (char *) page + sizeof(PageHead);
}

static inline bool
store_has_keys(const Store *store)
{
	return store->meta.columns.key_count > 0;
}

/* Write the metapage and the unranked lists into an empty fork. */
extern void store_create(Relation index, ForkNumber fork, const Meta *meta);

extern void store_open(Store *store, Relation index);
extern void store_refresh(Store *store);

/*
 * Pin and share-lock a page that has at least "needed" bytes of payload.
 * Returns InvalidBuffer if the store is stale.
 */
extern Buffer store_read(Store *store, const PageId *id, Size needed);

/*
 * The same for a caller who has other pages share-locked.  This never reads the disk or the
 * metapage: where store_read might, it returns InvalidBuffer.
 */
extern Buffer store_read_another(Store *store, const PageId *id, Size needed);

/* Is a locked page, whose checksum was verified, this one and so long? */
extern bool store_page_has(Buffer buffer, const PageId *id, Size needed);

/* Announce a page that will be read soon, so that it can come from disk together with others. */
extern void store_read_ahead(Store *store, BlockNumber block);

/* Are pages being missed, so that it pays to announce more of them to store_read_ahead? */
static inline bool
store_wants_notice(const Store *store)
{
	return store->recent.cold > 0 && read_queue_has_room(&store->reads);
}

/* Read every page into shared buffers, and return their number. */
extern BlockNumber store_prewarm(Store *store);

/* Overwrite a page that nothing refers to. */
extern void store_write(Store *store, const PageId *id, const char *payload, Size size);

/* These return the payload to change.  Finishing an edit of the metapage updates store->meta. */
extern char *store_edit(Store *store, const PageId *id, Size needed, PageEdit *edit);
extern Meta *store_edit_meta(Store *store, PageEdit *edit);
extern void store_finish_edit(Store *store, PageEdit *edit);

/* Check for interrupts, and let a vacuum sleep.  No page may be locked. */
extern void store_pause(const Store *store);

extern uint64 store_new_stamp(void);

/* A block is not what it should be: mark the store stale if reuse explains that, or else fail. */
extern void store_mismatch(Store *store, BlockNumber block, const char *problem);

/* Raise the error for damage. */
extern void store_damaged(Relation index, const char *detail, ...) pg_attribute_printf(2, 3)
	__attribute__((noreturn));

#endif
