/*
 * locks.c
 *	  The index's own locks, as tuple locks on row ids that mean nothing else.
 *
 * Page locks would do, but no other lock may be taken while one is held.
 */
#include "postgres.h"

#include "storage/lock.h"
#include "utils/rel.h"

#include "storage/locks.h"

/* These show as "tuple" in pg_locks; a list's number shows as "page". */
typedef enum IndexLock
{
	INDEX_LOCK_MAINTENANCE = 1,
	INDEX_LOCK_INSERT = 2,
	INDEX_LOCK_LIST = 3
} IndexLock;

static LOCKTAG
lock_tag(Relation index, IndexLock which, int list)
{
	LOCKTAG tag;

	SET_LOCKTAG_TUPLE(tag, index->rd_lockInfo.lockRelId.dbId, RelationGetRelid(index), list, which);
	return tag;
}

/* Maintenance can run an index's expression, which must not start it again. */
static void
acquire(Relation index, IndexLock which, int list, LOCKMODE mode)
{
	LOCKTAG tag = lock_tag(index, which, list);

	if (LockAcquire(&tag, mode, false, false) != LOCKACQUIRE_OK)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_IN_USE),
						errmsg("index \"%s\" is already being worked on in this session",
							   RelationGetRelationName(index))));
}

static void
release(Relation index, IndexLock which, int list, LOCKMODE mode)
{
	LOCKTAG tag = lock_tag(index, which, list);

	LockRelease(&tag, mode, false);
}

void
locks_begin_maintenance(Relation index)
{
	acquire(index, INDEX_LOCK_MAINTENANCE, 0, ExclusiveLock);
}

void
locks_end_maintenance(Relation index)
{
	release(index, INDEX_LOCK_MAINTENANCE, 0, ExclusiveLock);
}

void
locks_begin_insert(Relation index)
{
	acquire(index, INDEX_LOCK_INSERT, 0, ShareLock);
}

void
locks_end_insert(Relation index)
{
	release(index, INDEX_LOCK_INSERT, 0, ShareLock);
}

void
locks_block_inserts(Relation index)
{
	acquire(index, INDEX_LOCK_INSERT, 0, ExclusiveLock);
}

void
locks_allow_inserts(Relation index)
{
	release(index, INDEX_LOCK_INSERT, 0, ExclusiveLock);
}

void
locks_lock_list(Relation index, int list)
{
	acquire(index, INDEX_LOCK_LIST, list, ExclusiveLock);
}

void
locks_unlock_list(Relation index, int list)
{
	release(index, INDEX_LOCK_LIST, list, ExclusiveLock);
}
