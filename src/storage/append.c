/*
 * append.c
 *	  Writes an entry's vector, then its record, then the count in the directory.
 *
 * Nobody reads beyond that count, so a crash or an error before the last step
 * leaves only bytes that the next insert overwrites, and orphaned pages.
 */
#include "postgres.h"

#include "storage/append.h"
#include "storage/freelist.h"
#include "storage/locks.h"

/* The metapage's estimate of the entries moves in steps, so that few inserts write there. */
#define ESTIMATE_STEP 32

/* The end of one of a pending list's two streams. */
typedef struct Tail
{
	PageKind kind;
	uint64 stamp;
	uint64 position;
	BlockNumber block; /* of the byte before that position */
} Tail;

static PageId
last_page(const Tail *tail)
{
	return (PageId){.block = tail->block,
					.kind = tail->kind,
					.stamp = tail->stamp,
					.sequence = (uint32) ((tail->position - 1) / PAYLOAD_BYTES)};
}

static void
fill_last_page(Store *store, const Tail *tail, const char *data, Size size)
{
	PageId id = last_page(tail);
	Size offset = tail->position % PAYLOAD_BYTES;
	PageEdit edit;
	char *payload = store_edit(store, &id, offset, &edit);

	memcpy(payload + offset, data, size);
	((PageHeader) edit.page)->pd_lower = sizeof(PageHead) + offset + size;
	store_finish_edit(store, &edit);
}

static void
add_page(Store *store, Tail *tail, const char *data, Size size)
{
	PageId id = {.kind = tail->kind,
				 .stamp = tail->stamp,
				 .sequence = (uint32) (tail->position / PAYLOAD_BYTES)};

	freelist_take(store, 1, &id.block);
	store_write(store, &id, data, size);
	if (tail->kind == PAGE_RECORDS && id.sequence > 0)
	{
		PageId previous = last_page(tail);
		PageEdit edit;

		store_edit(store, &previous, PAYLOAD_BYTES, &edit);
		((PageHead *) edit.page)->next = id.block;
		store_finish_edit(store, &edit);
	}
	tail->block = id.block;
}

/* Append bytes to a stream.  "blocks" gets the numbers of the first "room" pages written to. */
static void
extend_stream(Store *store, Tail *tail, const char *data, Size size, BlockNumber *blocks, int room)
{
	for (int page = 0; size > 0; page++)
	{
		Size offset = tail->position % PAYLOAD_BYTES;
		Size piece = Min(size, PAYLOAD_BYTES - offset);

		if (offset > 0)
			fill_last_page(store, tail, data, piece);
		else
			add_page(store, tail, data, piece);
		if (page < room)
			blocks[page] = tail->block;
		tail->position += piece;
		data += piece;
		size -= piece;
	}
}

void
append_to_pending(Generation *generation, PendingList *pending, const Entry *entry)
{
	Store *store = generation->store;
	const GenerationData *data = &generation->data;
	uint64 count = pending->count;
	uint64 stamp = count > 0 ? pending->stamp : store_new_stamp();
	Tail vectors = {PAGE_VECTORS, stamp, count * data->vector_bytes, pending->vector_tail};
	Tail records = {PAGE_RECORDS, stamp, count * generation->record_bytes, pending->tail};
	PendingRecord *record = palloc0(generation->record_bytes);

	record->row = entry->row;
	if (data->code_bytes > 0)
		memcpy(&record->blocks[generation->vector_span], entry->code, data->code_bytes);
	if (store->fields.bytes > 0)
		memcpy((char *) record + generation_attributes_offset(generation), entry->attributes,
			   store->fields.bytes);
	extend_stream(store, &vectors, entry->vector, data->vector_bytes, record->blocks,
				  generation->vector_span);
	extend_stream(store, &records, (const char *) record, generation->record_bytes, &pending->head,
				  count == 0 ? 1 : 0);
	pfree(record);

	pending->stamp = stamp;
	pending->count++;
	pending->tail = records.block;
	pending->vector_tail = vectors.block;
}

static void
raise_estimate(const Generation *generation)
{
	PageEdit edit;
	Meta *meta = store_edit_meta(generation->store, &edit);

	for (uint32 i = 0; i < meta->generation_count; i++)
	{
		if (meta->generations[i].directory.stamp == generation->data.directory.stamp)
			meta->generations[i].entries += ESTIMATE_STEP;
	}
	store_finish_edit(generation->store, &edit);
}

uint32
append_to_list(Generation *generation, int list, const Entry *entry, double drift)
{
	Store *store = generation->store;
	IndexLock lock = generation->of_buckets ? BUCKET_LOCK(list) : LIST_LOCK(list);
	Entry numbered = *entry;
	uint32 serial = 0;
	ListEntry before;
	ListEntry *after;
	PendingList pending;
	PageEdit edit;

	Assert(locks_held(store->index, INSERT_LOCK_SHARED));
	locks_acquire(store->index, lock);
	stream_read(store, &generation->directory, list * sizeof(ListEntry), sizeof(ListEntry),
				&before);
	pending = before.pending;
	generation_check_list_size(generation,
							   (uint64) Max(before.packed_count, list_inserts_packed(&before)) +
								   pending.count);
	if (generation_has_serials(&generation->data))
	{
		char *attributes = palloc(store->fields.bytes);

		serial = FIRST_INSERTED_SERIAL + list_inserts_packed(&before) + pending.count;
		numbered.attributes = memcpy(attributes, entry->attributes, store->fields.bytes);
		entry_key_set_home(attributes, list, serial);
	}
	append_to_pending(generation, &pending, &numbered);

	after = generation_edit_list(generation, list, &edit);
	after->pending = pending;
	after->pending_drift += (float4) ((drift - after->pending_drift) / pending.count);
	store_finish_edit(store, &edit);
	locks_release(store->index, lock);

	/* Each list raises the estimate at a different count, so that many short ones add up too. */
	if ((pending.count + list) % ESTIMATE_STEP == 0 && !generation->of_buckets)
		raise_estimate(generation);
	return serial;
}
