/*
 * distribute.c
 *	  A distribution sort on tapes.
 *
 * Entries go to bins, each a range of lists.  A bin is then packed from memory
 * if it fits, straight from its tape if it is one list, and else split again.
 * Nothing is compared, and an entry is nearly always written to tape once.
 */
#include "postgres.h"

#include <math.h>

#include "commands/progress.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "utils/logtape.h"
#include "utils/memutils.h"

#include "index/distribute.h"
#include "storage/pack.h"

/* A bin's size limit, by judgement: larger ones fall out of the processor's cache. */
#define MAX_BIN_BYTES ((Size) 8 * 1024 * 1024)

#define TAPE_READ_BYTES ((Size) 8 * BLCKSZ)

/* Then the code, the attributes, and the stored vector or, if the spool has it, its number. */
typedef struct Record
{
	ItemPointerData row;
	uint16 list;
} Record;

StaticAssertDecl(MAX_LISTS - 1 <= PG_UINT16_MAX, "a list's number must fit in a Record");

/* Bins of "width" lists each, which cover first .. end - 1. */
typedef struct Bins
{
	int first;
	int end;
	int width;
	LogicalTape **tapes;
} Bins;

struct Distributor
{
	Generation *generation;
	const Model *model;
	const Spool *spool; /* NULL if the records hold the vectors */
	Size budget;
	Size attribute_bytes;
	Size record_bytes;
	uint64 added;
	void *narrowed;
	uint64 *counts;
	LogicalTapeSet *tape_set;
	Bins bins;
	Record *record;
	char *loaded; /* one bin; kept, since fresh memory is slow to touch */
	Size loaded_size;
	BucketRewrite *buckets;
	bool report_progress;
	int64 written;
};

static int
bin_count(const Bins *bins)
{
	return (bins->end - bins->first + bins->width - 1) / bins->width;
}

/* Divide a range of lists into bins of half the size that fits in memory, since lists differ. */
static Bins
make_bins(const Distributor *distributor, int first, int end, double entries)
{
	double target = (double) Min(distributor->budget / 4, MAX_BIN_BYTES);
	double most = Max((double) distributor->budget / 8 / BLCKSZ, 2);
	double wanted = Min(entries * (double) distributor->record_bytes / target + 1, most);
	Bins bins = {.first = first, .end = end, .width = (int) ceil((end - first) / floor(wanted))};

	bins.tapes = palloc(bin_count(&bins) * sizeof(LogicalTape *));
	for (int i = 0; i < bin_count(&bins); i++)
		bins.tapes[i] = LogicalTapeCreate(distributor->tape_set);
	return bins;
}

static void
put_in_bin(const Distributor *distributor, const Bins *bins, Record *record)
{
	LogicalTapeWrite(bins->tapes[(record->list - bins->first) / bins->width], record,
					 distributor->record_bytes);
}

Distributor *
distribute_begin(Generation *generation, const Model *model, const Source *source)
{
	const GenerationData *data = &generation->data;
	Distributor *distributor = palloc(sizeof(Distributor));
	bool at_hand =
		data->vector_bytes > 0 && source->spool != NULL && spool_memory(source->spool) > 0;
	Size attribute_bytes = generation->store->fields.bytes;
	Size record_bytes = INTALIGN(sizeof(Record) + data->code_bytes + attribute_bytes +
								 (at_hand ? sizeof(uint64) : data->vector_bytes));

	*distributor = (Distributor){.generation = generation,
								 .model = model,
								 .spool = at_hand ? source->spool : NULL,
								 .budget = source->budget,
								 .attribute_bytes = attribute_bytes,
								 .record_bytes = record_bytes,
								 .narrowed = palloc(data->vector_bytes),
								 .counts = palloc0(data->lists * sizeof(uint64)),
								 .tape_set = LogicalTapeSetCreate(true, NULL, -1),
								 .record = palloc0(record_bytes)};
	distributor->bins = make_bins(distributor, 0, (int) data->lists, source->entries);
	return distributor;
}

void
distribute_add(Distributor *distributor, int list, ItemPointer row, const uint8 *code,
			   const char *attributes, const float *vector)
{
	const GenerationData *data = &distributor->generation->data;
	Record *record = distributor->record;
	char *tail = (char *) memcpy(record + 1, code, data->code_bytes) + data->code_bytes;

	tail = (char *) memcpy(tail, attributes, distributor->attribute_bytes) +
		   distributor->attribute_bytes;
	record->row = *row;
	record->list = (uint16) list;
	if (distributor->spool != NULL)
		memcpy(tail, &distributor->added, sizeof(uint64));
	else if (data->vector_bytes > 0)
		memcpy(tail, generation_narrow(distributor->generation, vector, distributor->narrowed),
			   data->vector_bytes);
	put_in_bin(distributor, &distributor->bins, record);
	distributor->counts[list]++;
	distributor->added++;
}

const uint64 *
distribute_counts(const Distributor *distributor)
{
	return distributor->counts;
}

static Record *
read_record(const Distributor *distributor, LogicalTape *tape, void *out)
{
	CHECK_FOR_INTERRUPTS();
	if (LogicalTapeRead(tape, out, distributor->record_bytes) != distributor->record_bytes)
		ereport(ERROR, (errcode(ERRCODE_IO_ERROR), errmsg("temporary file ends too early")));
	return out;
}

static const void *
stored_vector(const Distributor *distributor, const Record *record)
{
	const char *tail = (const char *) (record + 1) + distributor->generation->data.code_bytes +
					   distributor->attribute_bytes;
	uint64 number;

	if (distributor->spool == NULL)
		return tail;
	memcpy(&number, tail, sizeof(number));
	return generation_narrow(distributor->generation, spool_vector(distributor->spool, number),
							 distributor->narrowed);
}

/* Pack one list from records in memory, or from the tape if there are none. */
static void
write_list(Distributor *distributor, int list, LogicalTape *tape, Record *const *records)
{
	Generation *generation = distributor->generation;
	uint64 count = distributor->counts[list];
	Packer *packer = pack_begin(generation, distributor->model, count, false);

	for (uint64 i = 0; i < count; i++)
	{
		Record *record =
			records != NULL ? records[i] : read_record(distributor, tape, distributor->record);
		char *attributes = (char *) (record + 1) + generation->data.code_bytes;
		Entry entry = {.row = record->row,
					   .code = (const uint8 *) (record + 1),
					   .vector = stored_vector(distributor, record),
					   .attributes = attributes};

		if (distributor->buckets != NULL)
		{
			entry_key_set_home(attributes, list, (uint32) i);
			rewrite_add(distributor->buckets, &entry);
		}
		pack_add(packer, &entry);
	}
	pack_attach(packer, list);

	distributor->written += (int64) count;
	if (distributor->report_progress)
		pgstat_progress_update_param(PROGRESS_CREATEIDX_TUPLES_DONE, distributor->written);
}

static char *
reserve_bin(Distributor *distributor, Size size)
{
	if (distributor->loaded == NULL || size > distributor->loaded_size)
	{
		if (distributor->loaded != NULL)
			pfree(distributor->loaded);
		distributor->loaded = MemoryContextAllocHuge(CurrentMemoryContext, size);
		distributor->loaded_size = size;
	}
	return distributor->loaded;
}

static void
write_from_memory(Distributor *distributor, LogicalTape *tape, int first, int end, uint64 count)
{
	char *bytes = reserve_bin(distributor, count * distributor->record_bytes);
	Record **sorted = MemoryContextAllocHuge(CurrentMemoryContext, count * sizeof(Record *));
	uint64 *next = palloc0((end - first) * sizeof(uint64));

	for (int list = first + 1; list < end; list++)
		next[list - first] = next[list - first - 1] + distributor->counts[list - 1];
	for (uint64 i = 0; i < count; i++)
	{
		Record *record = read_record(distributor, tape, bytes + i * distributor->record_bytes);

		sorted[next[record->list - first]++] = record;
	}
	for (int list = first; list < end; list++)
		write_list(distributor, list, NULL,
				   sorted + next[list - first] - distributor->counts[list]);
	pfree(sorted);
	pfree(next);
}

static void
write_bins(Distributor *distributor, const Bins *bins)
{
	for (int i = 0; i < bin_count(bins); i++)
	{
		LogicalTape *tape = bins->tapes[i];
		int first = bins->first + i * bins->width;
		int end = Min(first + bins->width, bins->end);
		uint64 count = 0;

		for (int list = first; list < end; list++)
			count += distributor->counts[list];
		LogicalTapeRewindForRead(tape, TAPE_READ_BYTES);

		if (end - first == 1)
			write_list(distributor, first, tape, NULL);
		else if (count * distributor->record_bytes <= distributor->budget / 2)
			write_from_memory(distributor, tape, first, end, count);
		else
		{
			Bins parts = make_bins(distributor, first, end, (double) count);

			for (uint64 j = 0; j < count; j++)
				put_in_bin(distributor, &parts,
						   read_record(distributor, tape, distributor->record));
			write_bins(distributor, &parts);
		}
		LogicalTapeClose(tape);
	}
	pfree(bins->tapes);
}

void
distribute_write(Distributor *distributor, BucketRewrite *buckets, bool report_progress)
{
	distributor->buckets = buckets;
	distributor->report_progress = report_progress;
	write_bins(distributor, &distributor->bins);
	LogicalTapeSetClose(distributor->tape_set);
	if (distributor->loaded != NULL)
		pfree(distributor->loaded);
}
