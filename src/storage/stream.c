/*
 * stream.c
 *	  Maps positions in a stream to pages, and lays out new runs.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "storage/freelist.h"
#include "storage/stream.h"

/* How many pages ahead of a sequential read the disk is asked for. */
#define READ_AHEAD_PAGES 16

/* A page of a run that is not yet full.  Several parts can have bytes in it. */
typedef struct OpenPage
{
	uint64 sequence;
	Size filled;
	char payload[PAYLOAD_BYTES];
} OpenPage;

typedef struct RunPart
{
	uint64 position;
	uint64 end;
	OpenPage *page; /* that position's, or NULL if it has not been looked up */
} RunPart;

struct RunWriter
{
	Store *store;
	MemoryContext context;
	Stream stream;
	uint64 bytes;
	List *open_pages;
	int part_count;
	RunPart parts[FLEXIBLE_ARRAY_MEMBER];
};

static uint64
page_table_bytes(uint64 pages)
{
	return TYPEALIGN64(PAYLOAD_ALIGN, pages * sizeof(BlockNumber));
}

static BlockNumber *
allocate_blocks(const Store *store, uint32 pages)
{
	return MemoryContextAllocExtended(store->context, pages * sizeof(BlockNumber),
									  MCXT_ALLOC_HUGE | MCXT_ALLOC_ZERO);
}

bool
stream_open_run(Store *store, const RunRef *run, PageKind kind, Stream *stream)
{
	uint32 pages = run_pages(run);

	*stream = (Stream){.kind = kind, .pages = pages, .stamp = run->stamp, .first = run->first};
	if (run->extent & RUN_SCATTERED)
	{
		/* The table of blocks is read through itself: each of its pages names the next. */
		stream->blocks = allocate_blocks(store, pages);
		stream->blocks[0] = run->first;
		stream_read(store, stream, 0, pages * sizeof(BlockNumber), stream->blocks);
	}
	stream->start = page_table_bytes(pages);
	return !store->stale;
}

void
stream_open_pending(Store *store, uint64 stamp, PageKind kind, uint64 bytes, Stream *stream)
{
	*stream = (Stream){.kind = kind, .pages = (uint32) stream_pages_for(bytes), .stamp = stamp};
	if (stream->pages > 0)
		stream->blocks = allocate_blocks(store, stream->pages);
}

void
stream_close(Stream *stream)
{
	if (stream->blocks != NULL)
		pfree(stream->blocks);
	stream->blocks = NULL;
	stream->pages = 0;
}

/* Prefetch the pages that follow one being read, of which "bytes" more are wanted. */
static void
look_ahead(Store *store, const Stream *stream, uint32 sequence, Size bytes)
{
	uint32 last = Min(sequence + stream_pages_for(bytes), stream->pages - 1);

	if (sequence >= last || stream->kind == PAGE_RECORDS)
		return;
	recent_prefetch(&store->recent, stream_block(stream, sequence + 1), 0,
					4 * (Size) PAYLOAD_ALIGN);
	if (store->recent.cold == 0)
		return;
	for (uint32 i = sequence; i <= Min(last, sequence + READ_AHEAD_PAGES); i++)
		store_read_ahead(store, stream_block(stream, i));
}

bool
stream_read(Store *store, const Stream *stream, uint64 position, Size size, void *out)
{
	char *to = out;

	while (size > 0)
	{
		PageOffset spot = stream_locate(store, stream, position);
		Size piece = Min(size, PAYLOAD_BYTES - spot.offset);
		Buffer buffer;
		Page page;

		look_ahead(store, stream, spot.page.sequence, size - piece);
		buffer = store_read(store, &spot.page, spot.offset + piece);
		if (buffer == InvalidBuffer)
			return false;
		page = BufferGetPage(buffer);
		memcpy(to, page_payload(page) + spot.offset, piece);
		if (stream->kind == PAGE_RECORDS && spot.page.sequence + 1 < stream->pages)
			stream->blocks[spot.page.sequence + 1] = ((const PageHead *) page)->next;
		UnlockReleaseBuffer(buffer);
		CHECK_FOR_INTERRUPTS();

		to += piece;
		position += piece;
		size -= piece;
	}
	return !store->stale;
}

/* Each page that the search comes to is searched as far as it can be, under one lock. */
uint32
stream_search(Store *store, const SortedArray *array, uint32 from, uint32 to, uint64 value,
			  bool beyond)
{
	Size width = array->width;

	while (from < to)
	{
		uint32 middle = from + (to - from) / 2;
		PageOffset spot = stream_locate(store, array->stream, array->position + middle * width);
		uint32 first = middle - Min(middle - from, spot.offset / width);
		uint32 end = middle + Min(to - middle, (PAYLOAD_BYTES - spot.offset) / width);
		Buffer buffer = store_read(store, &spot.page, spot.offset + (end - middle) * width);
		const char *elements;
		uint32 low = first;

		if (buffer == InvalidBuffer)
			break;
		elements = page_payload(BufferGetPage(buffer)) + spot.offset - (middle - first) * width;
		for (uint32 high = end; low < high;)
		{
			uint32 at = low + (high - low) / 2;
			uint64 element = width == sizeof(uint64) ? ((const uint64 *) elements)[at - first]
													 : ((const uint32 *) elements)[at - first];

			if (element < value || (beyond && element == value))
				low = at + 1;
			else
				high = at;
		}
		UnlockReleaseBuffer(buffer);
		from = low > first ? low : from;
		to = low < end ? low : to;
	}
	return to;
}

static OpenPage *
open_page(RunWriter *writer, uint64 sequence)
{
	MemoryContext caller;
	OpenPage *page;
	ListCell *cell;

	foreach (cell, writer->open_pages)
	{
		if (((OpenPage *) lfirst(cell))->sequence == sequence)
			return lfirst(cell);
	}
	caller = MemoryContextSwitchTo(writer->context);
	page = palloc(sizeof(OpenPage));
	page->sequence = sequence;
	page->filled = 0;
	writer->open_pages = lappend(writer->open_pages, page);
	MemoryContextSwitchTo(caller);
	return page;
}

static void
write_if_full(RunWriter *writer, OpenPage *page)
{
	const Stream *stream = &writer->stream;
	uint32 sequence = (uint32) page->sequence;
	PageId id = {stream_block(stream, sequence), stream->kind, stream->stamp, sequence};

	if (page->filled < Min(PAYLOAD_BYTES, writer->bytes - page->sequence * PAYLOAD_BYTES))
		return;
	store_write(writer->store, &id, page->payload, page->filled);
	writer->open_pages = list_delete_ptr(writer->open_pages, page);
	pfree(page);
	store_pause(writer->store);
}

static void
put_bytes(RunWriter *writer, RunPart *part, const char *data, Size size)
{
	if (size > part->end - part->position)
		elog(ERROR, "run is longer than announced");

	for (Size done = 0; done < size;)
	{
		Size offset = part->position % PAYLOAD_BYTES;
		Size piece = Min(size - done, PAYLOAD_BYTES - offset);
		OpenPage *page =
			part->page ? part->page : open_page(writer, part->position / PAYLOAD_BYTES);

		if (data != NULL)
			memcpy(page->payload + offset, data + done, piece);
		else
			memset(page->payload + offset, 0, piece);
		page->filled += piece;
		part->position += piece;
		done += piece;
		part->page = offset + piece < PAYLOAD_BYTES && part->position < part->end ? page : NULL;
		if (part->page == NULL)
			write_if_full(writer, page);
	}
}

RunWriter *
run_begin(Store *store, PageKind kind, const uint64 *part_bytes, int part_count)
{
	RunWriter *writer = palloc0(sizeof(RunWriter) + part_count * sizeof(RunPart));
	Stream *stream = &writer->stream;
	uint64 bytes = 0;
	uint64 pages;
	RunPart table = {0};

	for (int i = 0; i < part_count; i++)
		bytes += part_bytes[i];
	pages = stream_pages_for(bytes);
	while (stream_pages_for(page_table_bytes(pages) + bytes) > pages)
		pages = stream_pages_for(page_table_bytes(pages) + bytes);
	if (pages > MAX_RUN_PAGES)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("a list of a batchivf index cannot exceed %u blocks", MAX_RUN_PAGES)));

	*stream = (Stream){.kind = kind,
					   .pages = (uint32) pages,
					   .stamp = store_new_stamp(),
					   .start = page_table_bytes(pages),
					   .blocks = allocate_blocks(store, (uint32) pages)};
	freelist_take(store, stream->pages, stream->blocks);

	writer->store = store;
	writer->context = CurrentMemoryContext;
	writer->part_count = part_count;
	writer->bytes = table.end = stream->start;
	for (int i = 0; i < part_count; i++)
	{
		writer->parts[i] = (RunPart){writer->bytes, writer->bytes + part_bytes[i]};
		writer->bytes += part_bytes[i];
	}
	put_bytes(writer, &table, (const char *) stream->blocks, stream->pages * sizeof(BlockNumber));
	put_bytes(writer, &table, NULL, table.end - table.position);
	return writer;
}

void
run_put(RunWriter *writer, int part, const void *data, Size size)
{
	put_bytes(writer, &writer->parts[part], data, size);
}

void
run_pad(RunWriter *writer, int part, uint64 position)
{
	run_put(writer, part, NULL, writer->stream.start + position - writer->parts[part].position);
}

const Stream *
run_stream(const RunWriter *writer)
{
	return &writer->stream;
}

RunRef
run_finish(RunWriter *writer)
{
	Stream *stream = &writer->stream;
	RunRef run = {.stamp = stream->stamp, .first = stream->blocks[0], .extent = stream->pages};

	for (int i = 0; i < writer->part_count; i++)
	{
		if (writer->parts[i].position < writer->parts[i].end)
			elog(ERROR, "run is shorter than announced");
	}
	Assert(writer->open_pages == NIL);

	for (uint32 i = 0; i < stream->pages; i++)
	{
		if (stream->blocks[i] != run.first + i)
			run.extent |= RUN_SCATTERED;
	}
	stream_close(stream);
	pfree(writer);
	return run;
}

RunRef
blob_write(Store *store, const void *data, Size size)
{
	uint64 length = size;
	RunWriter *writer = run_begin(store, PAGE_BLOB, (uint64[]){sizeof(length), length}, 2);

	run_put(writer, 0, &length, sizeof(length));
	run_put(writer, 1, data, size);
	return run_finish(writer);
}

char *
blob_read(Store *store, const RunRef *run, Size *size)
{
	Stream stream;
	uint64 length = 0;
	char *data = NULL;

	if (stream_open_run(store, run, PAGE_BLOB, &stream) &&
		stream_read(store, &stream, 0, sizeof(length), &length))
	{
		if (stream_pages_for(length) > stream.pages)
			store_damaged(store->index, "The stream at block %u is too short.", run->first);
		data = MemoryContextAllocHuge(CurrentMemoryContext, length);
		stream_read(store, &stream, sizeof(length), length, data);
	}
	stream_close(&stream);
	*size = length;
	return store->stale ? NULL : data;
}
