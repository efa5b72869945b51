/*
 * stream.h
 *	  Byte streams that span pages: reading any of them, and writing runs.
 *
 * The functions that return bool return false if the store is stale.
 */
#ifndef BATCHIVF_STREAM_H
#define BATCHIVF_STREAM_H

#include "storage/store.h"

typedef struct Stream
{
	PageKind kind;
	uint32 pages;
	uint64 stamp;
	uint64 start; /* where its data starts, after a run's block numbers */
	BlockNumber first;
	BlockNumber *blocks; /* NULL if the pages are consecutive */
} Stream;

/* A place in a stream. */
typedef struct PageOffset
{
	PageId page;
	Size offset; /* in the payload */
} PageOffset;

static inline uint32
run_pages(const RunRef *run)
{
	return run->extent & MAX_RUN_PAGES;
}

static inline uint64
stream_pages_for(uint64 bytes)
{
	return (bytes + PAYLOAD_BYTES - 1) / PAYLOAD_BYTES;
}

static inline BlockNumber
stream_block(const Stream *stream, uint32 sequence)
{
	return stream->blocks != NULL ? stream->blocks[sequence] : stream->first + sequence;
}

static inline PageOffset
stream_locate(const Store *store, const Stream *stream, uint64 position)
{
	uint64 sequence = (stream->start + position) / PAYLOAD_BYTES;

	if (unlikely(sequence >= stream->pages))
		store_damaged(store->index, "The stream at block %u is too short.", stream->first);
	return (PageOffset){.page = {.block = stream_block(stream, (uint32) sequence),
								 .kind = stream->kind,
								 .stamp = stream->stamp,
								 .sequence = (uint32) sequence},
						.offset = (stream->start + position) % PAYLOAD_BYTES};
}

/* Reads no page unless the run is scattered. */
extern bool stream_open_run(Store *store, const RunRef *run, PageKind kind, Stream *stream);

/* A stream whose block numbers are filled in as they become known. */
extern void stream_open_pending(Store *store, uint64 stamp, PageKind kind, uint64 bytes,
								Stream *stream);
extern void stream_close(Stream *stream);

/* Pending records are linked, so their stream must have been read up to "position" before. */
extern bool stream_read(Store *store, const Stream *stream, uint64 position, Size size, void *out);

/* Ascending unsigned integers of 4 or 8 bytes in a run, at a position aligned to their width. */
typedef struct SortedArray
{
	const Stream *stream;
	uint64 position;
	Size width;
} SortedArray;

/*
 * The first of the elements from .. to - 1 that is at least the value or, if "beyond", above it;
 * "to" if there is none, or the store is stale.
 */
extern uint32 stream_search(Store *store, const SortedArray *array, uint32 from, uint32 to,
							uint64 value, bool beyond);

/* Writes a run in parts of known lengths, which grow side by side.  NULL data stands for zeros. */
typedef struct RunWriter RunWriter;

extern RunWriter *run_begin(Store *store, PageKind kind, const uint64 *part_bytes, int part_count);
extern void run_put(RunWriter *writer, int part, const void *data, Size size);

/* Fill a part with zeros up to a position in the stream, which must not have been passed. */
extern void run_pad(RunWriter *writer, int part, uint64 position);
extern const Stream *run_stream(const RunWriter *writer);
extern RunRef run_finish(RunWriter *writer);

/* A run that is read whole.  blob_read returns NULL if the store is stale. */
extern RunRef blob_write(Store *store, const void *data, Size size);
extern char *blob_read(Store *store, const RunRef *run, Size *size);

#endif
