/*
 * spool.c
 *	  Records of one size, in chunks of memory or in a file.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "index/spool.h"

#define LARGEST_CHUNK ((Size) 32 * 1024 * 1024)

/* The attributes follow the vector. */
typedef struct Record
{
	ItemPointerData row;
	uint16 padding;
	float vector[FLEXIBLE_ARRAY_MEMBER];
} Record;

static Size
record_bytes(const Spool *spool)
{
	return sizeof(Record) + spool->dims * sizeof(float) + spool->attribute_bytes;
}

static Size
chunk_bytes(const Spool *spool)
{
	return Min(spool->room, LARGEST_CHUNK);
}

static Record *
record_at(const Spool *spool, uint64 number)
{
	uint64 in_chunk = chunk_bytes(spool) / record_bytes(spool);
	char *chunk = list_nth(spool->chunks, (int) (number / in_chunk));

	return (Record *) (chunk + number % in_chunk * record_bytes(spool));
}

Size
spool_memory(const Spool *spool)
{
	return list_length(spool->chunks) * chunk_bytes(spool);
}

const float *
spool_vector(const Spool *spool, uint64 number)
{
	Assert(spool->file == NULL && number < spool->count);
	return record_at(spool, number)->vector;
}

static void
move_to_file(Spool *spool)
{
	spool->file = BufFileCreateTemp(false);
	for (uint64 i = 0; i < spool->count; i++)
	{
		CHECK_FOR_INTERRUPTS();
		BufFileWrite(spool->file, record_at(spool, i), record_bytes(spool));
	}
	list_free_deep(spool->chunks);
	spool->chunks = NIL;
}

static void
make_room(Spool *spool)
{
	uint64 in_chunk = chunk_bytes(spool) / record_bytes(spool);

	if (spool->file != NULL || spool->count < list_length(spool->chunks) * in_chunk)
		return;
	if (in_chunk > 0 && spool_memory(spool) + chunk_bytes(spool) <= spool->room)
		spool->chunks = lappend(spool->chunks, palloc(chunk_bytes(spool)));
	else
		move_to_file(spool);
}

void
spool_add(Spool *spool, ItemPointer row, const char *attributes, const float *vector)
{
	Record head = {.row = *row};
	Size bytes = spool->dims * sizeof(float);

	CHECK_FOR_INTERRUPTS();
	make_room(spool);
	if (spool->file != NULL)
	{
		BufFileWrite(spool->file, &head, sizeof(head));
		BufFileWrite(spool->file, unconstify(float *, vector), bytes);
		BufFileWrite(spool->file, unconstify(char *, attributes), spool->attribute_bytes);
	}
	else
	{
		Record *record = memcpy(record_at(spool, spool->count), &head, sizeof(head));

		memcpy(record->vector, vector, bytes);
		memcpy(record->vector + spool->dims, attributes, spool->attribute_bytes);
	}
	spool->count++;
	spool->last = *row;
}

void
spool_scan(Spool *spool, EntrySink sink, void *arg)
{
	Size bytes = record_bytes(spool);
	Record *buffer = palloc(bytes);

	if (spool->file != NULL && BufFileSeek(spool->file, 0, 0, SEEK_SET) != 0)
		ereport(ERROR, (errcode(ERRCODE_IO_ERROR), errmsg("could not rewind temporary file")));
	for (uint64 i = 0; i < spool->count; i++)
	{
		Record *record = spool->file != NULL ? buffer : record_at(spool, i);

		CHECK_FOR_INTERRUPTS();
		if (spool->file != NULL && BufFileRead(spool->file, buffer, bytes) != bytes)
			ereport(ERROR, (errcode(ERRCODE_IO_ERROR), errmsg("temporary file ends too early")));
		sink(arg, &record->row, (const char *) (record->vector + spool->dims), record->vector);
	}
	pfree(buffer);
}

void
spool_close(Spool *spool)
{
	if (spool->file != NULL)
		BufFileClose(spool->file);
	list_free_deep(spool->chunks);
	spool->file = NULL;
	spool->chunks = NIL;
}
