/*
 * listview.c
 *	  Turns a list's streams into chunks and entries.
 */
#include "postgres.h"

#include "storage/listview.h"
#include "storage/locks.h"

/* A chunk is about this long, unless a single block is longer. */
#define CHUNK_BYTES ((Size) 64 * 1024)

bool
listview_open(Generation *generation, int list, ListView *view)
{
	Store *store = generation->store;
	const PendingList *pending = &view->entry.pending;

	*view = (ListView){.generation = generation};
	if (!generation_read_lists(generation, list, 1, &view->entry))
		return false;

	view->vectors_start = generation_blocks_bytes(generation, view->entry.packed_count);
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
}

void
listview_end(ListCursor *cursor)
{
	if (cursor->blocks.data != NULL)
		pfree(cursor->blocks.data);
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

/* Read pending records into a chunk, in the layout of a packed run. */
static bool
read_pending(ListCursor *cursor, Chunk *chunk)
{
	ListView *view = cursor->view;
	const Generation *generation = view->generation;
	uint32 first = (uint32) cursor->place;
	Size bytes = chunk->count * generation->record_bytes;
	char *records = reserve(generation->store, &cursor->records, bytes);
	bool with_codes = cursor->model != NULL && generation->data.code_bytes > 0;

	if (!stream_read(generation->store, &view->records, first * generation->record_bytes, bytes,
					 records))
		return false;

	memset(chunk->blocks, 0, generation_blocks_bytes(generation, chunk->count));
	for (int i = 0; i < chunk->count; i++)
	{
		const PendingRecord *record =
			(const PendingRecord *) (records + i * generation->record_bytes);
		int block = i / BLOCK_ROWS;

		chunk_row_ids(chunk, block)[i % BLOCK_ROWS] = record->row;
		note_vector_pages(view, first + i, record);
		if (with_codes)
			model_pack(cursor->model, (const uint8 *) &record->blocks[generation->vector_span],
					   chunk->blocks + block * chunk->block_stride, i % BLOCK_ROWS);
	}
	return true;
}

bool
listview_next_chunk(ListCursor *cursor, Chunk *chunk)
{
	ListView *view = cursor->view;
	const Generation *generation = view->generation;
	Size stride = generation->block_stride;
	uint32 first;
	uint32 left;
	Size bytes;
	bool read;

	if (cursor->place == view->entry.packed_count)
		cursor->place = PLACE_PENDING;
	first = (uint32) cursor->place;
	left = (cursor->place & PLACE_PENDING) ? view->entry.pending.count : view->entry.packed_count;
	left -= first;
	if (left == 0)
		return false;

	chunk->count = (int) Min(left, Max(CHUNK_BYTES / stride, 1) * BLOCK_ROWS);
	chunk->block_stride = stride;
	chunk->first_vector = cursor->place;
	bytes = generation_blocks_bytes(generation, chunk->count);
	chunk->blocks = reserve(generation->store, &cursor->blocks, bytes);

	if (cursor->place & PLACE_PENDING)
		read = read_pending(cursor, chunk);
	else
		read = stream_read(generation->store, &view->packed, first / BLOCK_ROWS * stride, bytes,
						   chunk->blocks);
	cursor->place += chunk->count;
	return read;
}

/* Before each block of a visit: let a vacuum sleep, then read the block's vectors, if any. */
static bool
read_vectors(const ListView *view, uint64 place, Size bytes, char *out)
{
	uint64 position;
	const Stream *stream = listview_find_vector(view, place, &position);

	store_pause(view->generation->store);
	return stream_read(view->generation->store, stream, position, bytes, out);
}

bool
listview_visit(ListView *view, const Model *model, bool with_vectors, EntryVisitor visit, void *arg)
{
	Store *store = view->generation->store;
	Size code_bytes = model != NULL ? view->generation->data.code_bytes : 0;
	Size vector_bytes = with_vectors ? view->generation->data.vector_bytes : 0;
	char *vectors = palloc(BLOCK_ROWS * vector_bytes + code_bytes);
	uint8 *code = code_bytes > 0 ? (uint8 *) vectors + BLOCK_ROWS * vector_bytes : NULL;
	ListCursor cursor = {.view = view, .model = model};
	Chunk chunk;

	while (listview_next_chunk(&cursor, &chunk))
	{
		for (int i = 0; i < chunk.count; i++)
		{
			int slot = i % BLOCK_ROWS;
			Entry entry = {chunk.first_vector + i, *chunk_row_id(&chunk, i), code,
						   vector_bytes > 0 ? vectors + slot * vector_bytes : NULL};

			if (slot == 0 &&
				!read_vectors(view, entry.place, Min(BLOCK_ROWS, chunk.count - i) * vector_bytes,
							  vectors))
				break;
			if (!ItemPointerIsValid(&entry.row))
				continue;
			if (code != NULL)
				model_unpack(model, chunk.blocks + i / BLOCK_ROWS * chunk.block_stride, slot, code);
			visit(arg, &entry);
		}
	}
	listview_end(&cursor);
	pfree(vectors);
	return !store->stale;
}

bool
listview_visit_all(Generation *generation, bool with_vectors, EntryVisitor visit, void *arg)
{
	for (int list = 0; list < (int) generation->data.lists && !generation->store->stale; list++)
	{
		ListView view;

		if (listview_open(generation, list, &view))
			listview_visit(&view, NULL, with_vectors, visit, arg);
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

	position += generation_blocks_bytes(generation, number + 1) -
				(BLOCK_ROWS - number % BLOCK_ROWS) * sizeof(ItemPointerData);
	return stream_locate(generation->store, &view->packed, position);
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
