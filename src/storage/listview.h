/*
 * listview.h
 *	  Reading one list as it was at one moment: its packed run, then its pending
 *	  entries.
 *
 * The functions that return bool return false if the store is stale.
 */
#ifndef BATCHIVF_LISTVIEW_H
#define BATCHIVF_LISTVIEW_H

#include "storage/gather.h"
#include "storage/generation.h"

/* An entry's place in its list: its number in the run, or among the pending plus this flag. */
#define PLACE_PENDING (UINT64CONST(1) << 32)
#define PLACE_BITS 33

typedef struct ListView
{
	/* These share a cache line, since finding a packed vector takes no more. */
	Stream packed;
	uint64 vectors_start; /* in the packed run */
	Generation *generation;

	ListEntry entry;
	Stream records;
	Stream vectors;		 /* a page is known once its records have been read */
	uint32 records_read; /* from the first on */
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
	bool has_dead; /* as far as its list has counted them */
	uint8 *blocks; /* 64-byte aligned */
	Size block_stride;
	uint64 first_vector; /* the first entry's place; from a Reader, see chunk_vector */

	/* A bit for each entry of each block; NULL for all.  The other entries are garbage. */
	const uint32 *wanted;

	/* From a Reader, for a bucket: where each entry lies among the lists. */
	const uint32 *lists;
	const uint32 *serials;
} Chunk;

static inline int
chunk_blocks(const Chunk *chunk)
{
	return (chunk->count + BLOCK_ROWS - 1) / BLOCK_ROWS;
}

static inline uint32
chunk_wanted(const Chunk *chunk, int block)
{
	if (chunk->wanted != NULL)
		return chunk->wanted[block];
	return PG_UINT32_MAX >> (BLOCK_ROWS - Min(BLOCK_ROWS, chunk->count - block * BLOCK_ROWS));
}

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
	uint64 place;		/* of the next chunk */
	uint32 packed_end;
	uint64 chunk_place; /* of the last one */
	int chunk_count;
	bool loaded[MAX_FIELDS];
	Scratch blocks;
	Scratch fields;
	Scratch records;
	PendingList held; /* a bucket's, if "records" has all of it */
} ListCursor;

typedef struct Entry
{
	uint64 place;
	ItemPointerData row;
	const uint8 *code;
	const void *vector; /* in the stored form */
	const char *attributes;
	const VectorAddress *address;
} Entry;

/* What a visit reads of each entry, besides its row id and attributes. */
#define WITH_VECTORS 1
#define WITH_ADDRESSES 2

/* Visit the run's dead entries too. */
#define WITH_PACKED_DEAD 4

typedef void (*EntryVisitor)(void *arg, const Entry *entry);

extern bool listview_open(Generation *generation, int list, ListView *view);

/* The same, for a view whose entry has been read, and nothing else set. */
extern bool listview_open_entry(Generation *generation, ListView *view);
extern void listview_close(ListView *view);

/* The cursor must be zeroed before its first use; it keeps its buffers until listview_end. */
extern void listview_start(ListCursor *cursor, ListView *view, const Model *model);
extern bool listview_next_chunk(ListCursor *cursor, Chunk *chunk);
extern void listview_end(ListCursor *cursor);

/* After listview_start: of the packed run, walk only the blocks with entries from .. to - 1. */
extern void listview_narrow(ListCursor *cursor, uint32 from, uint32 to);

/*
 * listview_next_chunk in steps, for a caller who chooses entries by their attributes: move to the
 * next chunk, read arrays of some fields, then read the entries that chunk->wanted names.
 */
extern bool listview_advance(ListCursor *cursor, Chunk *chunk);
extern const void *listview_field(ListCursor *cursor, int field); /* NULL if the store is stale */
extern bool listview_read_blocks(ListCursor *cursor, Chunk *chunk);

/* stream_search in the packed run's array of a field, which ascends between from and to. */
extern uint32 listview_search(const ListView *view, int field, uint32 from, uint32 to, uint64 value,
							  bool beyond);

/*
 * Find the place of the entry with a serial, and where its vector lies.  Returns false if the
 * list does not have it: then it was dead, or came after the view was opened.
 */
extern bool listview_find_serial(ListView *view, uint32 serial, ListCursor *spare, uint64 *place);

/* Visit the live entries, with no page locked.  Codes need the model; "with" asks for more. */
extern bool listview_visit(ListView *view, const Model *model, int with, EntryVisitor visit,
						   void *arg);

/* The same, for the pending entries after the first "seen". */
extern bool listview_visit_pending(ListView *view, const Model *model, uint32 seen,
								   EntryVisitor visit, void *arg);

/* The same, without codes, for all lists of a generation. */
extern bool listview_visit_all(Generation *generation, int with, EntryVisitor visit, void *arg);

/* Mark entries dead, given their places in ascending order.  Needs the maintenance lock. */
extern void listview_kill(ListView *view, const uint64 *places, int count);

/* Copy out the vectors of consecutive entries, whose chunk has been read. */
extern bool listview_read_vectors(const ListView *view, uint64 place, int count, char *out);

/* Call "visit" with each page that the run's addresses name, perhaps several times. */
extern bool listview_visit_addressed_pages(const ListView *view,
										   void (*visit)(void *arg, BlockNumber block), void *arg);

/* Where the packed run has an entry's row id. */
static inline uint64
listview_row_position(const ListView *view, uint64 place)
{
	return generation_blocks_bytes(view->generation, place + 1) -
		   (BLOCK_ROWS - place % BLOCK_ROWS) * sizeof(ItemPointerData);
}

static inline bool
listview_is_addressed(const ListView *view, uint64 place)
{
	return list_is_addressed(&view->entry) && !(place & PLACE_PENDING);
}

/* The stream that holds an entry's vector, or its address if it has one, and the position there. */
static inline const Stream *
listview_find_vector(const ListView *view, uint64 place, uint64 *position)
{
	const Generation *generation = view->generation;

	*position = (uint64) (uint32) place * (listview_is_addressed(view, place)
											   ? generation->address_bytes
											   : generation->data.vector_bytes);
	if (place & PLACE_PENDING)
		return &view->vectors;
	*position += view->vectors_start;
	return &view->packed;
}

static inline ItemSpot
spot_of_address(const Store *store, const VectorAddress *address)
{
	if (unlikely(address->offset >= PAYLOAD_BYTES))
		store_damaged(store->index, "The address of a vector in block %u is out of range.",
					  address->blocks[0]);
	return (ItemSpot){
		{{address->blocks[0], (PageKind) address->kind, address->stamp, address->sequence},
		 address->offset},
		address->blocks};
}

#endif
