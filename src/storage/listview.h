/*
 * listview.h
 *	  Reading one list as it was at one moment: its packed run, then its chain.
 *
 * The functions that return bool return false if the store is stale.
 */
#ifndef BATCHIVF_LISTVIEW_H
#define BATCHIVF_LISTVIEW_H

#include "storage/generation.h"
#include "storage/reader.h"

/* An entry's place in its list: its number in the run, or in the chain plus this flag. */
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

/* A walk over lists in chunks, whose first_vector is a place. */
typedef struct ListCursor
{
	ListView *view;
	const Model *model; /* NULL if the codes of the chain are not wanted */
	uint64 place;
	char *blocks;
	Size blocks_size;
	char *records;
	Size records_size;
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
