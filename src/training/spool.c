/*
 * spool.c
 *	  A record is a row id, padded to 8 bytes, a vector, then the attributes.
 */
#include "postgres.h"

#include "common/hashfn.h"

#include "storage/row_number.h"
#include "training/spool.h"

typedef struct Record
{
	ItemPointerData row;
	uint16 padding;
	float vector[FLEXIBLE_ARRAY_MEMBER];
} Record;

static Size
record_bytes(const SpoolPart *part)
{
	return sizeof(Record) + part->dims * sizeof(float) + part->attribute_bytes;
}

static CrewFile
records_of(const SpoolPart *part)
{
	return (CrewFile){part->kind, part->number, 0};
}

static CrewFile
hashes_of(const SpoolPart *part)
{
	return (CrewFile){part->kind, part->number, 1};
}

uint64
spool_hash(const SourceEntry *entry, int dims, bool shared_rows)
{
	uint64 hash = row_lot(&entry->row);

	if (!shared_rows)
		return hash;
	return hash_bytes_extended((const unsigned char *) entry->vector, dims * (int) sizeof(float),
							   hash);
}

void
spool_add(SpoolPart *part, const SourceEntry *entry)
{
	Record head = {.row = entry->row};

	if (part->file == NULL)
		part->file = crew_create_file(part->crew, records_of(part));
	BufFileWrite(part->file, &head, sizeof(head));
	if (part->dims > 0)
	{
		uint64 hash = spool_hash(entry, part->dims, part->shared_rows);

		if (part->hashes == NULL)
			part->hashes = crew_create_file(part->crew, hashes_of(part));
		BufFileWrite(part->hashes, &hash, sizeof(hash));
		BufFileWrite(part->file, unconstify(float *, entry->vector), part->dims * sizeof(float));
	}
	BufFileWrite(part->file, unconstify(char *, entry->attributes), part->attribute_bytes);
	part->count++;
	part->last = entry->row;
}

void
spool_close(SpoolPart *part)
{
	if (part->file != NULL)
		BufFileClose(part->file);
	if (part->hashes != NULL)
		BufFileClose(part->hashes);
	part->file = part->hashes = NULL;
}

void
spool_delete(SpoolPart *part)
{
	spool_close(part);
	crew_delete_file(part->crew, records_of(part));
	crew_delete_file(part->crew, hashes_of(part));
	part->count = 0;
}

void
spool_scan(SpoolPart *part, EntrySink sink, void *arg)
{
	Record *record = palloc(record_bytes(part));

	spool_close(part);
	part->file = crew_open_file(part->crew, records_of(part));
	while (crew_read(part->file, record, record_bytes(part), true))
		sink(arg, &(SourceEntry){.row = record->row,
								 .attributes = (const char *) (record->vector + part->dims),
								 .vector = record->vector,
								 .list = -1});
	spool_close(part);
	pfree(record);
}

void
spool_read(SpoolPart *part, uint64 number, ItemPointer row, float *vector)
{
	Record head;

	if (part->file == NULL)
		part->file = crew_open_file(part->crew, records_of(part));
	if (part->file == NULL ||
		BufFileSeek(part->file, 0, (off_t) (number * record_bytes(part)), SEEK_SET) != 0)
		ereport(ERROR, (errcode(ERRCODE_IO_ERROR), errmsg("temporary file ends too early")));
	crew_read(part->file, &head, sizeof(head), false);
	crew_read(part->file, vector, part->dims * sizeof(float), false);
	*row = head.row;
}

BufFile *
spool_open_hashes(const SpoolPart *part)
{
	return crew_open_file(part->crew, hashes_of(part));
}
