/*
 * listview.c
 *	  Turns a list's streams into chunks and entries.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"

#include "storage/listview.h"
#include "storage/locks.h"

/* A chunk is about this long, unless a single block is longer. */
#define CHUNK_BYTES ((Size) 64 * 1024)

bool
listview_open(Generation *generation, int list, ListView *view)
{
	*view = (ListView){.generation = generation};
	return generation_read_lists(generation, list, 1, &view->entry) &&
		   listview_open_entry(generation, view);
}

bool
listview_open_entry(Generation *generation, ListView *view)
{
	Store *store = generation->store;
	const PendingList *pending = &view->entry.pending;

	view->generation = generation;
	view->vectors_start = generation_vectors_start(generation, view->entry.packed_count);
	if (pending->count > 0)
	{
		stream_open_pending(store, pending->stamp, PAGE_RECORDS,
							(uint64) pending->count * generation->record_bytes, &view->records);
		stream_open_pending(store, pending->stamp, PAGE_VECTORS,
							(uint64) pending->count * generation->data.vector_bytes,
							&view->vectors);
		view->records.blocks[0] = pending->head;
	}
	return stream_open_run(store, &view->entry.packed, PAGE_PACKED, &view->packed);
}

void
listview_close(ListView *view)
{
	stream_close(&view->packed);
	stream_close(&view->records);
	stream_close(&view->vectors);
}

void
listview_start(ListCursor *cursor, ListView *view, const Model *model)
{
	cursor->view = view;
	cursor->model = model;
	cursor->place = 0;
	cursor->packed_end = view->entry.packed_count;
}

void
listview_narrow(ListCursor *cursor, uint32 from, uint32 to)
{
	Assert(from <= to && to <= cursor->view->entry.packed_count);
	cursor->place = from < to ? from / BLOCK_ROWS * BLOCK_ROWS : to;
	cursor->packed_end = to;
}

void
listview_end(ListCursor *cursor)
{
	if (cursor->blocks.data != NULL)
		pfree(cursor->blocks.data);
	if (cursor->fields.data != NULL)
		pfree(cursor->fields.data);
	if (cursor->records.data != NULL)
		pfree(cursor->records.data);
}

static void *
reserve(const Store *store, Scratch *scratch, Size needed)
{
	return scratch_reserve(scratch, store->context, Max(needed, CHUNK_BYTES));
}

static void
note_vector_pages(ListView *view, uint32 number, const PendingRecord *record)
{
	uint64 bytes = view->generation->data.vector_bytes;
	uint64 first = number * bytes / PAYLOAD_BYTES;
	uint64 end = stream_pages_for((number + UINT64CONST(1)) * bytes);

	for (uint64 page = first; page < end; page++)
		view->vectors.blocks[page] = record->blocks[page - first];
}

static const PendingRecord *
record_at(const ListCursor *cursor, int entry)
{
	const char *records = (const char *) TYPEALIGN(CACHE_LINE, cursor->records.data);

	return (const PendingRecord *) (records + entry * cursor->view->generation->record_bytes);
}

/* A bucket is walked once for each key or list that is looked for, so its records are kept. */
static bool
read_records(ListCursor *cursor)
{
	ListView *view = cursor->view;
	const Generation *generation = view->generation;
	const PendingList *pending = &view->entry.pending;
	uint32 first = (uint32) cursor->chunk_place;
	Size bytes = cursor->chunk_count * generation->record_bytes;

	if (cursor->held.stamp == pending->stamp && cursor->held.count == pending->count)
		return true;
	cursor->held = (PendingList){0};
	if (!stream_read(generation->store, &view->records, first * generation->record_bytes, bytes,
					 reserve(generation->store, &cursor->records, bytes)))
		return false;

	for (int i = 0; generation->vector_span > 0 && i < cursor->chunk_count; i++)
		note_vector_pages(view, first + i, record_at(cursor, i));
	view->records_read = Max(view->records_read, first + cursor->chunk_count);
	if (generation->of_buckets && (uint32) cursor->chunk_count == pending->count)
		cursor->held = *pending;
	return true;
}

bool
listview_advance(ListCursor *cursor, Chunk *chunk)
{
	const ListView *view = cursor->view;
	const Generation *generation = view->generation;
	Size block_bytes =
		generation->block_stride + (Size) BLOCK_ROWS * generation->store->fields.bytes;
	uint32 left;

	if (cursor->place == cursor->packed_end)
		cursor->place = PLACE_PENDING;
	left = (cursor->place & PLACE_PENDING) ? view->entry.pending.count : cursor->packed_end;
	left -= (uint32) cursor->place;
	if (left == 0 || generation->store->stale)
		return false;

	*chunk = (Chunk){.count = (int) Min(left, Max(CHUNK_BYTES / block_bytes, 1) * BLOCK_ROWS),
					 .has_dead = view->entry.packed_dead > 0 || view->entry.pending_dead > 0,
					 .block_stride = generation->block_stride,
					 .first_vector = cursor->place};
	cursor->chunk_place = cursor->place;
	cursor->chunk_count = chunk->count;
	cursor->place += chunk->count;
	memset(cursor->loaded, 0, sizeof(cursor->loaded));
	return !(cursor->chunk_place & PLACE_PENDING) || read_records(cursor);
}

/* Inlined for a constant width, the copy is one instruction. */
static pg_attribute_always_inline void
gather_field(const char *from, Size stride, Size width, int count, char *to)
{
	for (Size i = 0; i < (Size) count; i++)
		memcpy(to + i * width, from + i * stride, width);
}

const void *
listview_field(ListCursor *cursor, int field)
{
	const ListView *view = cursor->view;
	const Generation *generation = view->generation;
	Store *store = generation->store;
	Size width = field_bytes(&store->fields, field);
	Size rows = TYPEALIGN(BLOCK_ROWS, cursor->chunk_count);
	char *array = scratch_reserve(&cursor->fields, store->context, rows * store->fields.bytes);
	const char *first;

	array += rows * store->fields.offsets[field];
	if (cursor->loaded[field])
		return store->stale ? NULL : array;
	cursor->loaded[field] = true;
	if (!(cursor->chunk_place & PLACE_PENDING))
	{
		uint64 start = generation_field_start(generation, view->entry.packed_count, field);

		return stream_read(store, &view->packed, start + cursor->chunk_place * width,
						   cursor->chunk_count * width, array)
				   ? array
				   : NULL;
	}

	first = (const char *) record_at(cursor, 0) + generation_attributes_offset(generation) +
			store->fields.offsets[field];
	if (width == sizeof(uint64))
		gather_field(first, generation->record_bytes, sizeof(uint64), cursor->chunk_count, array);
	else if (width == sizeof(uint32))
		gather_field(first, generation->record_bytes, sizeof(uint32), cursor->chunk_count, array);
	else
		gather_field(first, generation->record_bytes, width, cursor->chunk_count, array);
	return array;
}

/* Give the wanted records of a block the layout of a packed run. */
static void
pack_records(const ListCursor *cursor, const Chunk *chunk, int block)
{
	const Generation *generation = cursor->view->generation;
	uint8 *codes = memset(chunk->blocks + block * chunk->block_stride, 0, chunk->block_stride);
	bool with_codes = cursor->model != NULL && generation->data.code_bytes > 0;

	for (uint32 bits = chunk_wanted(chunk, block); bits != 0; bits &= bits - 1)
	{
		int slot = pg_rightmost_one_pos32(bits);
		const PendingRecord *record = record_at(cursor, block * BLOCK_ROWS + slot);

		chunk_row_ids(chunk, block)[slot] = record->row;
		if (with_codes)
			model_pack(cursor->model, (const uint8 *) &record->blocks[generation->vector_span],
					   codes, slot);
	}
}

/* Scattered blocks each start with misses of the cache, which can be waited for together. */
static void
prefetch_wanted_blocks(const ListCursor *cursor, const Chunk *chunk)
{
	const Store *store = cursor->view->generation->store;

	for (int block = 0; block < chunk_blocks(chunk); block++)
	{
		PageOffset spot;

		if (chunk->wanted[block] == 0)
			continue;
		spot = stream_locate(store, &cursor->view->packed,
							 (cursor->chunk_place / BLOCK_ROWS + block) * chunk->block_stride);
		recent_prefetch(&store->recent, spot.page.block, sizeof(PageHead) + spot.offset, 1);
	}
}

bool
listview_read_blocks(ListCursor *cursor, Chunk *chunk)
{
	const ListView *view = cursor->view;
	Store *store = view->generation->store;
	Size stride = chunk->block_stride;
	int blocks = chunk_blocks(chunk);

	chunk->blocks = reserve(store, &cursor->blocks, blocks * stride);
	if (chunk->wanted != NULL && !(cursor->chunk_place & PLACE_PENDING))
		prefetch_wanted_blocks(cursor, chunk);
	for (int first = 0, end = 1; first < blocks; first = end++)
	{
		if (chunk_wanted(chunk, first) == 0)
			continue;
		if (cursor->chunk_place & PLACE_PENDING)
		{
			pack_records(cursor, chunk, first);
			continue;
		}
		while (end < blocks && chunk_wanted(chunk, end) != 0)
			end++;
		stream_read(store, &view->packed, (cursor->chunk_place / BLOCK_ROWS + first) * stride,
					(end - first) * stride, chunk->blocks + first * stride);
	}
	return !store->stale;
}

bool
listview_next_chunk(ListCursor *cursor, Chunk *chunk)
{
	return listview_advance(cursor, chunk) && listview_read_blocks(cursor, chunk);
}

uint32
listview_search(const ListView *view, int field, uint32 from, uint32 to, uint64 value, bool beyond)
{
	Store *store = view->generation->store;
	SortedArray array = {&view->packed,
						 generation_field_start(view->generation, view->entry.packed_count, field),
						 field_bytes(&store->fields, field)};

	return stream_search(store, &array, from, to, value, beyond);
}

/* Serials ascend through a list, and have no gaps in a run that was never repacked. */
bool
listview_find_serial(ListView *view, uint32 serial, ListCursor *spare, uint64 *place)
{
	const ListEntry *entry = &view->entry;
	uint32 first_pending = FIRST_INSERTED_SERIAL + list_inserts_packed(entry);
	uint32 found;
	Chunk chunk;

	if (serial >= first_pending)
	{
		*place = PLACE_PENDING + (serial - first_pending);
		if (serial - first_pending >= entry->pending.count)
			return false;
		listview_start(spare, view, NULL);
		spare->place = PLACE_PENDING + view->records_read;
		while (view->records_read <= serial - first_pending)
		{
			if (!listview_advance(spare, &chunk))
				return false;
		}
		return true;
	}

	*place = entry->repacked == 0
				 ? serial
				 : listview_search(view, FIELD_SERIAL, 0, entry->packed_count, serial, false);
	if (*place >= entry->packed_count || entry->repacked == 0)
		return *place < entry->packed_count;
	return stream_read(view->generation->store, &view->packed,
					   generation_field_start(view->generation, entry->packed_count, FIELD_SERIAL) +
						   *place * sizeof(found),
					   sizeof(found), &found) &&
		   found == serial;
}

/* Put one entry's fields end to end.  Those that its list leaves out are not touched. */
static bool
gather_attributes(ListCursor *cursor, int entry, char *attributes)
{
	const Generation *generation = cursor->view->generation;
	const FieldLayout *layout = &generation->store->fields;

	for (int field = generation->first_field; layout->bytes > 0 && field < layout->count; field++)
	{
		Size width = field_bytes(layout, field);
		const char *array = listview_field(cursor, field);

		if (array == NULL)
			return false;
		memcpy(attributes + layout->offsets[field], array + entry * width, width);
	}
	return true;
}

static bool
read_addresses(const ListView *view, uint64 place, int count, char *out)
{
	const Generation *generation = view->generation;
	Size bytes = generation->data.vector_bytes;
	uint64 position;
	const Stream *stream = listview_find_vector(view, place, &position);

	if (listview_is_addressed(view, place))
		return stream_read(generation->store, stream, position, count * generation->address_bytes,
						   out);

	memset(out, 0, count * generation->address_bytes);
	for (Size i = 0; i < (Size) count; i++, position += bytes)
	{
		ItemSpot spot = spot_in_stream(generation->store, stream, position, bytes);
		VectorAddress *address = (VectorAddress *) (out + i * generation->address_bytes);

		address->stamp = stream->stamp;
		address->sequence = spot.start.page.sequence;
		address->offset = (uint16) spot.start.offset;
		address->kind = (uint16) stream->kind;
		for (Size page = 0; page < stream_pages_for(spot.start.offset + bytes); page++)
			address->blocks[page] = stream_block(stream, address->sequence + (uint32) page);
	}
	return true;
}

/* Call "visit" with each page that some addresses name. */
static void
visit_pages(const ListView *view, const char *addresses, int count,
			void (*visit)(void *arg, BlockNumber block), void *arg)
{
	const Generation *generation = view->generation;

	for (Size i = 0; i < (Size) count; i++)
	{
		ItemSpot spot = spot_of_address(
			generation->store, (const VectorAddress *) (addresses + i * generation->address_bytes));
		Size pages = stream_pages_for(spot.start.offset + generation->data.vector_bytes);

		for (Size page = 0; page < pages; page++)
			visit(arg, spot.blocks[page]);
	}
}

static void
announce_page(void *store, BlockNumber block)
{
	store_read_ahead(store, block);
}

static void
read_by_address(Store *store, const VectorAddress *address, Size bytes, char *out)
{
	ItemSpot spot = spot_of_address(store, address);

	for (Size done = 0; done < bytes;)
	{
		PageOffset at = spot_advance(&spot, done);
		Size piece = Min(bytes - done, PAYLOAD_BYTES - at.offset);
		Buffer buffer = store_read(store, &at.page, at.offset + piece);

		if (buffer == InvalidBuffer)
			return;
		memcpy(out + done, page_payload(BufferGetPage(buffer)) + at.offset, piece);
		UnlockReleaseBuffer(buffer);
		done += piece;
	}
}

bool
listview_read_vectors(const ListView *view, uint64 place, int count, char *out)
{
	const Generation *generation = view->generation;
	Store *store = generation->store;
	Size bytes = generation->data.vector_bytes;
	uint64 position;
	const Stream *stream = listview_find_vector(view, place, &position);
	char *addresses;

	if (!listview_is_addressed(view, place))
		return stream_read(store, stream, position, count * bytes, out);

	addresses = palloc(count * generation->address_bytes);
	if (read_addresses(view, place, count, addresses) && store->recent.cold > 0)
		visit_pages(view, addresses, count, announce_page, store);
	for (Size i = 0; i < (Size) count && !store->stale; i++)
		read_by_address(store, (const VectorAddress *) (addresses + i * generation->address_bytes),
						bytes, out + i * bytes);
	pfree(addresses);
	return !store->stale;
}

bool
listview_visit_addressed_pages(const ListView *view, void (*visit)(void *arg, BlockNumber block),
							   void *arg)
{
	uint32 count = list_is_addressed(&view->entry) ? view->entry.packed_count : 0;
	uint32 step = CHUNK_BYTES / view->generation->address_bytes;
	char *addresses = palloc(Min(count, step) * view->generation->address_bytes);

	for (uint64 first = 0; first < count; first += step)
	{
		int part = (int) Min(step, count - first);

		store_pause(view->generation->store);
		if (!read_addresses(view, first, part, addresses))
			break;
		visit_pages(view, addresses, part, visit, arg);
	}
	pfree(addresses);
	return !view->generation->store->stale;
}

/* Visit the live entries from the cursor's place on, but none before "first". */
static bool
visit_entries(ListCursor *cursor, uint64 first, int with, EntryVisitor visit, void *arg)
{
	const ListView *view = cursor->view;
	const Model *model = cursor->model;
	Store *store = view->generation->store;
	Size code_bytes = model != NULL ? view->generation->data.code_bytes : 0;
	Size vector_bytes = (with & WITH_VECTORS) ? view->generation->data.vector_bytes : 0;
	Size address_bytes = (with & WITH_ADDRESSES) ? view->generation->address_bytes : 0;
	char *addresses = palloc(BLOCK_ROWS * (address_bytes + vector_bytes) + code_bytes);
	char *vectors = addresses + BLOCK_ROWS * address_bytes;
	uint8 *code = code_bytes > 0 ? (uint8 *) vectors + BLOCK_ROWS * vector_bytes : NULL;
	char *attributes = palloc0(store->fields.bytes);
	Chunk chunk;

	while (listview_next_chunk(cursor, &chunk))
	{
		for (int i = 0; i < chunk.count; i++)
		{
			int slot = i % BLOCK_ROWS;
			int left = Min(BLOCK_ROWS, chunk.count - i);
			Entry entry = {chunk.first_vector + i, *chunk_row_id(&chunk, i), code,
						   vector_bytes > 0 ? vectors + slot * vector_bytes : NULL, attributes};

			if (slot == 0)
				store_pause(store);
			if (slot == 0 && vector_bytes > 0)
				listview_read_vectors(view, entry.place, left, vectors);
			if (slot == 0 && address_bytes > 0)
				read_addresses(view, entry.place, left, addresses);
			if (entry.place < first ||
				(!ItemPointerIsValid(&entry.row) &&
				 (!(with & WITH_PACKED_DEAD) || (entry.place & PLACE_PENDING))))
				continue;
			if (store->stale || !gather_attributes(cursor, i, attributes))
				break;
			if (code != NULL)
				model_unpack(model, chunk.blocks + i / BLOCK_ROWS * chunk.block_stride, slot, code);
			if (address_bytes > 0)
				entry.address = (const VectorAddress *) (addresses + slot * address_bytes);
			visit(arg, &entry);
		}
	}
	listview_end(cursor);
	pfree(attributes);
	pfree(addresses);
	return !store->stale;
}

bool
listview_visit(ListView *view, const Model *model, int with, EntryVisitor visit, void *arg)
{
	ListCursor cursor = {0};

	listview_start(&cursor, view, model);
	return visit_entries(&cursor, 0, with, visit, arg);
}

bool
listview_visit_pending(ListView *view, const Model *model, uint32 seen, EntryVisitor visit,
					   void *arg)
{
	ListCursor cursor = {0};

	if (view->entry.pending.count <= seen)
		return true;
	listview_start(&cursor, view, model);
	listview_narrow(&cursor, 0, 0);
	return visit_entries(&cursor, PLACE_PENDING + seen, WITH_VECTORS, visit, arg);
}

bool
listview_visit_all(Generation *generation, int with, EntryVisitor visit, void *arg)
{
	for (int list = 0; list < (int) generation->data.lists && !generation->store->stale; list++)
	{
		ListView view;

		if (listview_open(generation, list, &view))
			listview_visit(&view, NULL, with, visit, arg);
		listview_close(&view);
	}
	return !generation->store->stale;
}

/* A row id can span two pages, but its offset number, which is zero if it is invalid, cannot. */
static PageOffset
find_offset_number(const ListView *view, uint64 place)
{
	const Generation *generation = view->generation;
	uint64 number = (uint32) place;
	uint64 position = offsetof(ItemPointerData, ip_posid);

	if (place & PLACE_PENDING)
		return stream_locate(generation->store, &view->records,
							 position + number * generation->record_bytes);

	return stream_locate(generation->store, &view->packed,
						 position + listview_row_position(view, number));
}

void
listview_kill(ListView *view, const uint64 *places, int count)
{
	Store *store = view->generation->store;

	Assert(locks_held(store->index, MAINTENANCE_LOCK));
	for (int i = 0; i < count;)
	{
		PageOffset spot = find_offset_number(view, places[i]);
		BlockNumber block = spot.page.block;
		PageEdit edit;
		char *payload = store_edit(store, &spot.page, spot.offset, &edit);

		while (spot.page.block == block)
		{
			memset(payload + spot.offset, 0, sizeof(OffsetNumber));
			if (++i == count)
				break;
			spot = find_offset_number(view, places[i]);
		}
		store_finish_edit(store, &edit);
	}
}
