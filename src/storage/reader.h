/*
 * reader.h
 *	  One consistent view of an index, for searching.
 *
 * Open a reader after taking the snapshot.  It holds no pin or lock between
 * calls.  If it meets a page that has been reused since it was opened, it sets
 * "stale" and returns nothing more: drop what it gave and open another.  Real
 * damage raises an error.
 */
#ifndef BATCHIVF_READER_H
#define BATCHIVF_READER_H

#include "model/operating_point.h"
#include "storage/buckets.h"

/*
 * Where an entry's vector lies; valid for one reader.  It is a generation, a
 * list and a place in it, from high bits to low, so sorting by it groups a
 * list's vectors in page order.  One from a bucket has a serial for the place,
 * and must go through reader_resolve.
 */
typedef uint64 VectorRef;

#define VECTOR_BY_SERIAL (UINT64CONST(1) << 63)

#define LIST_BITS 20
StaticAssertDecl(MAX_LISTS <= 1 << LIST_BITS, "a list's number must fit in a VectorRef");

static inline VectorRef
vector_ref(int generation, uint32 list, uint64 place)
{
	return ((((VectorRef) generation << LIST_BITS) + list) << PLACE_BITS) + place;
}

static inline uint32
vector_ref_list(VectorRef ref)
{
	return (uint32) (ref >> PLACE_BITS) % (1U << LIST_BITS);
}

static inline uint64
vector_ref_place(VectorRef ref)
{
	return ref % (UINT64CONST(1) << PLACE_BITS);
}

static inline VectorRef
chunk_vector(const Chunk *chunk, int entry)
{
	if (chunk->serials == NULL)
		return chunk->first_vector + entry;
	return chunk->first_vector + ((VectorRef) chunk->lists[entry] << PLACE_BITS) +
		   chunk->serials[entry];
}

typedef struct GenerationView
{
	const Model *model;				/* the backend's one cached copy */
	const Calibration *calibration; /* NULL only if untrained */
	bool has_vectors;				/* always true for a flat model */
	double entries;					/* an estimate */
	double entries_for_a_row;		/* at training; 0 before */
} GenerationView;

typedef struct Reader
{
	Relation index;
	MemoryContext context;
	bool stale;
	int dims;			  /* 0 while no length is known */
	int generation_count; /* 0 if no row with a distance is indexed, whatever dims is */
	GenerationView *generations;
	const FieldLayout *fields;
	struct ReaderState *state;
} Reader;

/* Lives in the current memory context; its models stay valid until that is reset or deleted. */
extern Reader *reader_open(Relation index);

/* For reading what lies beside the lists.  Call reader_is_stale after using either. */
extern Store *reader_store(const Reader *reader);
extern const ListView *reader_list(Reader *reader, int generation, int list);

/* Open lists together, which is faster than at their first use.  The array is overwritten. */
extern void reader_open_lists(Reader *reader, int generation, uint32 *lists, int count);

/* Walk a list: its packed run, then its pending entries.  One at a time, any number of times. */
extern void reader_start_list(Reader *reader, int generation, int list);
extern bool reader_next_chunk(Reader *reader, Chunk *chunk);

/* After reader_start_list: leave out the packed run's blocks before that of an entry. */
extern void reader_skip_to(Reader *reader, uint32 place);

/* reader_next_chunk in steps, as in listview.h. */
extern bool reader_advance(Reader *reader, Chunk *chunk);
extern const void *reader_field(Reader *reader, int field);
extern bool reader_read_blocks(Reader *reader, Chunk *chunk);

/* A keyed generation's buckets, and one of them.  Call reader_is_stale after using either. */
extern Generation *reader_buckets(Reader *reader, int generation);
extern ListView *reader_open_bucket(Reader *reader, int generation, uint32 bucket);
extern bool reader_is_stale(Reader *reader);

/* Walk the blocks of a bucket that have packed entries from .. to - 1, then its pending entries. */
extern void reader_start_bucket(Reader *reader, int generation, ListView *bucket, uint32 from,
								uint32 to);

/* The same for one of the UNRANKED_LISTS, which hold only the ids of rows without a distance. */
extern void reader_start_unranked(Reader *reader, int list);

/* Announce that a list will be walked soon, so that the system can read ahead. */
extern void reader_prefetch_list(Reader *reader, int generation, int list);

/* Is it reading from disk, and would it like to hear of more lists? */
extern bool reader_wants_notice(const Reader *reader);

/* The same as reader_prefetch_list, if only one field of its attributes may be needed. */
extern void reader_prefetch_field(Reader *reader, int generation, int list, int field);

/* Fill a queue with where the first of a list's codes probably lie in shared buffers. */
extern void reader_queue_prefetch(Reader *reader, int generation, int list, PrefetchQueue *queue);

/* Turn a serial into a place.  False if the entry has left its list, so that its row is dead. */
extern bool reader_resolve(Reader *reader, VectorRef *ref);

/* Copy out the vectors of "count" consecutive entries of one chunk: floats, or packed bits. */
extern void reader_copy_vectors(Reader *reader, VectorRef first, int count, void *vectors);

/*
 * Call "visit" with each of the vectors, in the order given, which is best
 * ascending and may repeat.  It may run under pages' share locks, so it must
 * only compute.  May be called in the middle of a list.
 */
typedef void (*VectorVisitor)(void *arg, int position, const float *vector);
extern void reader_visit_vectors(Reader *reader, const VectorRef *refs, int count,
								 VectorVisitor visit, void *arg);

#endif
