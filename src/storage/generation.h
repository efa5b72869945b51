/*
 * generation.h
 *	  A generation's directory of lists, and the sizes of what those hold.
 */
#ifndef BATCHIVF_GENERATION_H
#define BATCHIVF_GENERATION_H

#include "model/model.h"
#include "storage/stream.h"

/* The number by which generation_open knows the rows without a distance. */
#define UNRANKED_GENERATION (-1)

/* A set of lists: a model's, the unranked ones, or a model's buckets (see buckets.h). */
typedef struct Generation
{
	Store *store;
	GenerationData data;
	bool of_buckets;
	int first_field; /* packed runs leave out the fields of the attributes before it */
	Stream directory;
	Size block_stride;
	int vector_span; /* the block numbers in a PendingRecord */
	Size record_bytes;
	Size address_bytes; /* of a VectorAddress */
} Generation;

/*
 * Describe the model's generation, and write its empty directories.  Nothing refers to it yet.
 * "entries" is about how many it will be filled with.
 */
extern GenerationData generation_create(Store *store, const Model *model, double entries);

/* Drop every generation, and set the length.  Needs MAINTENANCE_LOCK and INSERT_LOCK_EXCLUSIVE. */
extern void generation_drop_all(Store *store, uint32 dims);

/* Open a generation of store->meta.  Like the next, returns false if the store is stale. */
extern bool generation_open(Store *store, int number, Generation *generation);

/* Open the buckets of a generation that has them. */
extern bool generation_open_buckets(const Generation *generation, Generation *buckets);

/* Write a directory of buckets: the lists, and the lowest key that each may hold. */
extern RunRef generation_write_buckets(Store *store, const ListEntry *lists, const EntryKey *fences,
									   uint32 count);

/* Copy consecutive entries out of the directory. */
extern bool generation_read_lists(Generation *generation, int first, int count, ListEntry *out);

/* What that does to each entry that it has read: a run is hidden until its generation is built. */
extern bool generation_hide_run(Generation *generation, ListEntry *entry);

/* Returns the entry to change; end with store_finish_edit. */
extern ListEntry *generation_edit_list(Generation *generation, int list, PageEdit *edit);

/* Between floats and the stored form.  Each returns its input if that needs no change. */
extern const void *generation_narrow(const Generation *generation, const float *vector,
									 void *scratch);
extern const float *generation_widen(const Generation *generation, const void *stored,
									 float *scratch);

static inline bool
generation_is_trained(const GenerationData *data)
{
	return run_pages(&data->model) > 0;
}

/*
 * May new runs, for so many entries in all, name their vectors by address and leave them where
 * they are?  Not if the vectors are what a scan reads, or hardly longer than their addresses; nor
 * if lists are so short that the unfilled page of each pending list would count.
 */
static inline bool
generation_may_leave_vectors(const Generation *generation, double entries)
{
	const GenerationData *data = &generation->data;

	return generation->store->meta.version > 1 && data->code_bytes > 0 &&
		   data->vector_bytes >= 6 * generation->address_bytes &&
		   entries * data->vector_bytes >= 7.0 * PAYLOAD_BYTES * data->lists;
}

static inline bool
list_is_addressed(const ListEntry *entry)
{
	return (entry->packed.extent & RUN_ADDRESSED) != 0;
}

static inline bool
generation_has_graph(const GenerationData *data)
{
	return run_pages(&data->graph.links) > 0;
}

/* An inserted entry's serial is this, plus the number inserted into its list before it. */
#define FIRST_INSERTED_SERIAL 0x80000000U

/* Do buckets find these lists' vectors by their serials? */
static inline bool
generation_has_serials(const GenerationData *data)
{
	return data->bucket_count > 0 && data->vector_bytes > 0;
}

/* In such a list, how many inserted entries repacking has taken from the pending list. */
static inline uint32
list_inserts_packed(const ListEntry *entry)
{
	return entry->repacked > 0 ? entry->repacked - 1 : 0;
}

/* Raise an error unless a list can hold this many entries. */
static inline void
generation_check_list_size(const Generation *generation, uint64 entries)
{
	uint32 most =
		generation_has_serials(&generation->data) ? FIRST_INSERTED_SERIAL - 1 : PG_UINT32_MAX;

	if (entries >= most)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("a list of a batchivf index cannot hold more than %u entries", most)));
}

/* The length of the blocks that a packed run starts with. */
static inline uint64
generation_blocks_bytes(const Generation *generation, uint64 entries)
{
	return (entries + BLOCK_ROWS - 1) / BLOCK_ROWS * generation->block_stride;
}

/* Where a field's array starts in a packed run.  Each is padded to a multiple of 8 entries. */
static inline uint64
generation_field_start(const Generation *generation, uint64 entries, int field)
{
	const uint16 *offsets = generation->store->fields.offsets;

	Assert(field >= generation->first_field);
	return generation_blocks_bytes(generation, entries) +
		   TYPEALIGN64(8, entries) * (offsets[field] - offsets[generation->first_field]);
}

static inline uint64
generation_vectors_start(const Generation *generation, uint64 entries)
{
	return TYPEALIGN64(PAYLOAD_ALIGN, generation_field_start(generation, entries,
															 generation->store->fields.count));
}

/* Where a pending record has its attributes. */
static inline Size
generation_attributes_offset(const Generation *generation)
{
	return generation->record_bytes - generation->store->fields.bytes;
}

#endif
