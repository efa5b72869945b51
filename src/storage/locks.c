/*
 * locks.c
 *	  The index's own locks, as tuple locks on row ids that mean nothing else.
 *
 * Page locks would do, but no other lock may be taken while one is held.
 */
#include "postgres.h"

#include "storage/lock.h"
#include "utils/rel.h"

#include "compat.h"
#include "storage/locks.h"

static LOCKTAG
lock_tag(Relation index, IndexLock lock)
{
	LOCKTAG tag;

	SET_LOCKTAG_TUPLE(tag, index->rd_lockInfo.lockRelId.dbId, RelationGetRelid(index), lock.list,
					  lock.number);
	return tag;
}

/* Taking a lock twice is an error: an index's expression could call maintenance from within it. */
void
locks_acquire(Relation index, IndexLock lock)
{
	LOCKTAG tag = lock_tag(index, lock);

	if (LockAcquire(&tag, lock.mode, false, false) != LOCKACQUIRE_OK)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_IN_USE),
						errmsg("index \"%s\" is already being worked on in this session",
							   RelationGetRelationName(index))));
}

void
locks_release(Relation index, IndexLock lock)
{
	LOCKTAG tag = lock_tag(index, lock);

	LockRelease(&tag, lock.mode, false);
}

bool
locks_held(Relation index, IndexLock lock)
{
	LOCKTAG tag = lock_tag(index, lock);

	return LOCK_HELD_BY_ME(&tag, lock.mode);
}
