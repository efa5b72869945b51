/*
 * listview.h
 *	  Reading one list as it was at one moment: its packed run, then its pending
 *	  entries.
 *
 * The functions that return bool return false if the store is stale.
 */
#ifndef BATCHIVF_LISTVIEW_H
#define BATCHIVF_LISTVIEW_H

#include "storage/generation.h"

/* An entry's place in its list: its number in the run, or among the pending plus this flag. */
#define PLACE_PENDING (UINT64CONST(1) << 32)
#define PLACE_BITS 33

typedef struct ListView
{
	Generation *generation;
	ListEntry entry;
	uint64 vectors_start; /* in the packed run */
	Stream packed;
	Stream records;
	Stream vectors; /* a page is known once its records have been read */
} ListView;

/*
 * A private copy of consecutive entries of one list, valid until the next
 * chunk is read.  Block b starts at blocks + b * block_stride with the
 * codes of its rows, as model_pack lays them out; BLOCK_ROWS row ids follow.
 * A dead or unused slot has an invalid row id.
 */
typedef struct Chunk
{
	int count;	   /* entries, dead ones included */
	uint8 *blocks; /* 64-byte aligned */
	Size block_stride;
	uint64 first_vector; /* the first entry's place; from a Reader, its VectorRef */
} Chunk;

static inline ItemPointerData *
chunk_row_ids(const Chunk *chunk, int block)
{
	return (ItemPointerData *) (chunk->blocks + (block + 1) * chunk->block_stride) - BLOCK_ROWS;
}

/* The row id of an entry, counted from the start of the chunk. */
#define chunk_row_id(chunk, entry)                                                                 \
	(&chunk_row_ids(chunk, (entry) / BLOCK_ROWS)[(entry) % BLOCK_ROWS])

/* A walk over lists, a chunk at a time. */
typedef struct ListCursor
{
	ListView *view;
	const Model *model; /* NULL if pending entries' codes are not wanted */
	uint64 place;
	Scratch blocks;
	Scratch records;
} ListCursor;

typedef struct Entry
{
	uint64 place;
	ItemPointerData row;
	const uint8 *code;
	const void *vector; /* in the stored form */
} Entry;

typedef void (*EntryVisitor)(void *arg, const Entry *entry);

extern bool listview_open(Generation *generation, int list, ListView *view);
extern void listview_close(ListView *view);

/* The cursor must be zeroed before its first use; it keeps its buffers until listview_end. */
extern void listview_start(ListCursor *cursor, ListView *view, const Model *model);
extern bool listview_next_chunk(ListCursor *cursor, Chunk *chunk);
extern void listview_end(ListCursor *cursor);

/* Visit the live entries, with no page locked.  Codes need the model; vectors must be asked for. */
extern bool listview_visit(ListView *view, const Model *model, bool with_vectors,
						   EntryVisitor visit, void *arg);

/* The same, without codes, for all lists of a generation. */
extern bool listview_visit_all(Generation *generation, bool with_vectors, EntryVisitor visit,
							   void *arg);

/* Mark entries dead, given their places in ascending order.  Needs the maintenance lock. */
extern void listview_kill(ListView *view, const uint64 *places, int count);

/* The stream that holds an entry's vector, and its position there. */
static inline const Stream *
listview_find_vector(const ListView *view, uint64 place, uint64 *position)
{
	*position = (uint64) (uint32) place * view->generation->data.vector_bytes;
	if (place & PLACE_PENDING)
		return &view->vectors;
	*position += view->vectors_start;
	return &view->packed;
}

#endif
