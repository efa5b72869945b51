/*
 * locks.h
 *	  The heavyweight locks inside an index, in the order they are taken.
 *
 * Each is released explicitly, long before the transaction ends.  Searches
 * take none but the last.
 */
#ifndef BATCHIVF_LOCKS_H
#define BATCHIVF_LOCKS_H

#include "storage/lockdefs.h"
#include "utils/relcache.h"

typedef struct IndexLock
{
	uint16 number; /* shown as "tuple" in pg_locks */
	LOCKMODE mode;
	int list; /* shown as "page" */
} IndexLock;

/* Held by whoever kills, moves or drops entries, or frees pages. */
#define MAINTENANCE_LOCK ((IndexLock){1, ExclusiveLock})

/* Held by each insert, from reading the metapage until its last write. */
#define INSERT_LOCK_SHARED ((IndexLock){2, ShareLock})

/* Waits for the inserts in flight, and keeps new ones out. */
#define INSERT_LOCK_EXCLUSIVE ((IndexLock){2, ExclusiveLock})

/* Held while a list's pending entries change.  All generations share it. */
#define LIST_LOCK(list) ((IndexLock){3, ExclusiveLock, list})

/* The same for a bucket.  Nobody holds it together with a list's. */
#define BUCKET_LOCK(bucket) ((IndexLock){4, ExclusiveLock, bucket})

/* Held while a large model is loaded, even by a search, so that only one copy is made. */
#define MODEL_LOCK ((IndexLock){5, ExclusiveLock})

extern void locks_acquire(Relation index, IndexLock lock);
extern void locks_release(Relation index, IndexLock lock);

/* Does this backend hold the lock?  For assertions. */
extern bool locks_held(Relation index, IndexLock lock);

#endif
