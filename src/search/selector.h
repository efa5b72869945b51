/*
 * selector.h
 *	  Walking the entries that a selection lets through, a chunk at a time.
 *
 * Attributes are read before codes, so a block without a selected entry is never
 * read.  With no selection, a walk is the reader's own.
 */
#ifndef BATCHIVF_SELECTOR_H
#define BATCHIVF_SELECTOR_H

#include "storage/reader.h"
#include "types/selection.h"

/* Where one of the selection's keys lies among a generation's buckets. */
typedef struct KeyRun
{
	BucketRange buckets;
	uint32 from; /* in the first bucket's packed run */
	uint32 to;	 /* in the last one's */
} KeyRun;

/* All of them. */
typedef struct KeyRuns
{
	KeyRun *runs;
	double entries; /* about how many have those keys */
	double buckets;
	double pending; /* in those buckets, whatever their keys */
} KeyRuns;

typedef struct Selector
{
	Reader *reader;
	const Selection *selection; /* may be NULL */
	KeyRuns keys[MAX_GENERATIONS];

	/* The walk.  Among buckets, it is at one of one key's, and wants one list or all. */
	bool among_buckets;
	int generation;
	int list;
	int key;
	BucketRange left;
	uint32 from;
	uint32 to;

	/* For the chunk: a bit for each entry. */
	Scratch bits;
	uint32 *wanted;
	uint32 *tested; /* by the selection's slow test, which clears its bit in "wanted" if it fails */
} Selector;

#define ALL_LISTS (-1)

static inline bool
selector_fixes_keys(const Selector *selector)
{
	return selector->selection != NULL && selector->selection->fixes_keys;
}

/* Look the keys up, once for each generation.  The selection must fix some. */
extern const KeyRuns *selector_find_keys(Selector *selector, int generation);

/* About how many of a generation's entries have the keys, or how many it has if none are fixed. */
static inline double
selector_entries(Selector *selector, int generation)
{
	return selector_fixes_keys(selector) ? selector_find_keys(selector, generation)->entries
										 : selector->reader->generations[generation].entries;
}

/* Start a walk of a list, of the keys' entries in a list or ALL_LISTS, or of an unranked list. */
extern void selector_start_list(Selector *selector, int generation, int list);
extern void selector_start_keys(Selector *selector, int generation, int list);
extern void selector_start_unranked(Selector *selector, int list);

/* The next chunk that has a wanted entry. */
extern bool selector_next_chunk(Selector *selector, Chunk *chunk);

/* Announce that selector_start_list will be called for a list. */
extern void selector_prefetch_list(Selector *selector, int generation, int list);

extern bool selector_test_slowly(Selector *selector, int entry);

/* Does a wanted entry of the last chunk pass the slow test too? */
static inline bool
selector_passes(Selector *selector, int entry)
{
	return likely(selector->tested == NULL) || selector_test_slowly(selector, entry);
}

/* The same for any entry of it. */
static inline bool
selector_takes(Selector *selector, const Chunk *chunk, int entry)
{
	return (chunk_wanted(chunk, entry / BLOCK_ROWS) >> entry % BLOCK_ROWS & 1) &&
		   selector_passes(selector, entry);
}

#endif
