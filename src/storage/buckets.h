/*
 * buckets.h
 *	  A keyed index's second copy of its codes, in the order of the keys.
 *
 * The lists keep rows by where they lie, so that a search with open keys is
 * like any other.  Buckets keep the same entries, without vectors, ordered by
 * their key's hash and then by their list.  A bucket is a stretch of that order
 * from its fence to the next one, both inclusive, and is stored as a list is.
 * So many small keys share a bucket, and a large one spans many.
 *
 * An entry in a bucket finds its vector by its list and its serial, which
 * stays the same when the list is repacked.
 */
#ifndef BATCHIVF_BUCKETS_H
#define BATCHIVF_BUCKETS_H

#include "storage/listview.h"

/* The entries that packing aims to give a bucket. */
#define BUCKET_ENTRIES 1024

/* buckets.c */

/* Buckets first to last, inclusive. */
typedef struct BucketRange
{
	uint32 first;
	uint32 last;
} BucketRange;

/* The buckets that can hold these hashes; and, among those of one hash, that can hold a list. */
extern BucketRange buckets_for_keys(Generation *buckets, KeyRange keys);
extern BucketRange buckets_for_list(Generation *buckets, BucketRange of_hash, uint32 list);

/* All the fences, whose serials are 0; NULL if the store is stale. */
extern EntryKey *buckets_read_fences(Generation *buckets);

/* Add an entry whose attributes name its list and serial.  Needs INSERT_LOCK_SHARED. */
extern void buckets_append(Generation *buckets, const Entry *entry);

static inline int
buckets_compare(EntryKey a, EntryKey b)
{
	if (a.hash != b.hash)
		return a.hash < b.hash ? -1 : 1;
	return (a.list > b.list) - (a.list < b.list);
}

/*
 * bucket_rewrite.c
 *
 * Replacing a generation's buckets by new ones, which splits and merges them, while inserts and
 * searches go on.  It needs the maintenance lock.
 */
typedef struct BucketRewrite BucketRewrite;

extern BucketRewrite *rewrite_begin(const Generation *generation, const Model *model, Size budget);

/* Give an entry to the buckets that are replaced next; for filling a generation. */
extern void rewrite_add(BucketRewrite *rewrite, const Entry *entry);

/*
 * Replace some buckets, beyond those replaced before.  Returns about how many
 * pages that orphans.
 */
extern uint64 rewrite_replace(BucketRewrite *rewrite, BucketRange range);

/*
 * Move the entries that came meanwhile, and write the new directory.  Returns with
 * INSERT_LOCK_EXCLUSIVE held: put the directory in the metapage, then release that.
 */
extern RunRef rewrite_finish(BucketRewrite *rewrite, uint32 *bucket_count);

#endif
