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

typedef struct Generation
{
	Store *store;
	GenerationData data;
	Stream directory;
	Size block_stride;
	int vector_span; /* the block numbers in a PendingRecord */
	Size record_bytes;
} Generation;

/* Describe the model's generation, and write its empty directory.  Nothing refers to it yet. */
extern GenerationData generation_create(Store *store, const Model *model);

/* Drop every generation, and set the length.  Needs MAINTENANCE_LOCK and INSERT_LOCK_EXCLUSIVE. */
extern void generation_drop_all(Store *store, uint32 dims);

/* Open a generation of store->meta.  Like the next, returns false if the store is stale. */
extern bool generation_open(Store *store, int number, Generation *generation);

/* Copy consecutive entries out of the directory. */
extern bool generation_read_lists(Generation *generation, int first, int count, ListEntry *out);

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

/* Raise an error unless a list can hold this many entries. */
static inline void
generation_check_list_size(uint64 entries)
{
	if (entries >= PG_UINT32_MAX)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("a list of a batchivf index cannot hold more than %u entries",
							   PG_UINT32_MAX)));
}

/* Where a packed run's vectors start. */
static inline uint64
generation_blocks_bytes(const Generation *generation, uint64 entries)
{
	return (entries + BLOCK_ROWS - 1) / BLOCK_ROWS * generation->block_stride;
}

#endif
