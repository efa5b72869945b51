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

/* The page that one part of a run is filling. */
typedef struct PageWriter
{
	uint32 sequence;
	Size used;
	char payload[PAYLOAD_BYTES];
} PageWriter;

/*
 * The start of the back part shares a page with the end of the front part, so it waits in
 * "boundary" until the front is complete.
 */
struct RunWriter
{
	Store *store;
	Stream stream;
	uint64 bytes_left;
	PageWriter front;
	PageWriter back;
	Size boundary_size;
	Size boundary_used;
	char boundary[PAYLOAD_BYTES];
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
	for (uint32 i = sequence + 1; i <= Min(last, sequence + READ_AHEAD_PAGES); i++)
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

static void
flush_page(RunWriter *writer, PageWriter *part)
{
	const Stream *stream = &writer->stream;
	PageId id = {.kind = stream->kind, .stamp = stream->stamp, .sequence = part->sequence};

	if (part->used == 0)
		return;
	id.block = stream_block(stream, part->sequence);
	store_write(writer->store, &id, part->payload, part->used);
	part->sequence++;
	part->used = 0;
	store_pause(writer->store);
}

/* NULL data stands for zeros. */
static void
put_bytes(RunWriter *writer, PageWriter *part, const char *data, Size size)
{
	if (size > writer->bytes_left)
		elog(ERROR, "run is longer than announced");
	writer->bytes_left -= size;

	for (Size done = 0; done < size;)
	{
		Size piece = Min(size - done, PAYLOAD_BYTES - part->used);

		if (data != NULL)
			memcpy(part->payload + part->used, data + done, piece);
		else
			memset(part->payload + part->used, 0, piece);
		part->used += piece;
		done += piece;
		if (part->used == PAYLOAD_BYTES)
			flush_page(writer, part);
	}
}

RunWriter *
run_begin(Store *store, PageKind kind, uint64 front_bytes, uint64 back_bytes)
{
	RunWriter *writer = palloc0(sizeof(RunWriter));
	Stream *stream = &writer->stream;
	uint64 bytes = front_bytes + back_bytes;
	uint64 pages = stream_pages_for(bytes);
	Size table;

	while (stream_pages_for(page_table_bytes(pages) + bytes) > pages)
		pages = stream_pages_for(page_table_bytes(pages) + bytes);
	if (pages >= RUN_SCATTERED)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("a list of a batchivf index cannot exceed %u blocks", RUN_SCATTERED - 1)));

	*stream = (Stream){.kind = kind,
					   .pages = (uint32) pages,
					   .stamp = store_new_stamp(),
					   .start = page_table_bytes(pages),
					   .blocks = allocate_blocks(store, (uint32) pages)};
	freelist_take(store, stream->pages, stream->blocks);

	writer->store = store;
	writer->bytes_left = stream->start + bytes;
	writer->back.sequence = (uint32) stream_pages_for(stream->start + front_bytes);
	writer->boundary_size = writer->back.sequence * PAYLOAD_BYTES - (stream->start + front_bytes);

	table = stream->pages * sizeof(BlockNumber);
	run_put_front(writer, stream->blocks, table);
	run_put_front(writer, NULL, stream->start - table);
	return writer;
}

void
run_put_front(RunWriter *writer, const void *data, Size size)
{
	put_bytes(writer, &writer->front, data, size);
}

void
run_put_back(RunWriter *writer, const void *data, Size size)
{
	Size held = Min(size, writer->boundary_size - writer->boundary_used);

	memcpy(writer->boundary + writer->boundary_used, data, held);
	writer->boundary_used += held;
	put_bytes(writer, &writer->back, (const char *) data + held, size - held);
}

RunRef
run_finish(RunWriter *writer)
{
	Stream *stream = &writer->stream;
	RunRef run = {.stamp = stream->stamp, .first = stream->blocks[0], .extent = stream->pages};

	run_put_front(writer, writer->boundary, writer->boundary_used);
	if (writer->bytes_left != 0)
		elog(ERROR, "run is shorter than announced");
	flush_page(writer, &writer->front);
	flush_page(writer, &writer->back);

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
	RunWriter *writer = run_begin(store, PAGE_BLOB, sizeof(length) + length, 0);

	run_put_front(writer, &length, sizeof(length));
	run_put_front(writer, data, size);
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
