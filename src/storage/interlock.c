/*
 * interlock.c
 *	  The index's own locks, as tuple locks on row ids that mean nothing else.
 *
 * Page locks would do, but no other lock may be taken while one is held.
 */
#include "postgres.h"

#include "storage/lock.h"
#include "utils/rel.h"

#include "storage/interlock.h"

/* These show as "tuple" in pg_locks; a list's number shows as "page". */
typedef enum Interlock
{
	INTERLOCK_MAINTENANCE = 1,
	INTERLOCK_GATE = 2,
	INTERLOCK_LIST = 3
} Interlock;

static LOCKTAG
lock_tag(Relation index, Interlock which, int list)
{
	LOCKTAG tag;

	SET_LOCKTAG_TUPLE(tag, index->rd_lockInfo.lockRelId.dbId, RelationGetRelid(index), list, which);
	return tag;
}

/* Maintenance can run an index's expression, which must not start it again. */
static void
acquire(Relation index, Interlock which, int list, LOCKMODE mode)
{
	LOCKTAG tag = lock_tag(index, which, list);

	if (LockAcquire(&tag, mode, false, false) != LOCKACQUIRE_OK)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_IN_USE),
						errmsg("index \"%s\" is already being worked on in this session",
							   RelationGetRelationName(index))));
}

static void
release(Relation index, Interlock which, int list, LOCKMODE mode)
{
	LOCKTAG tag = lock_tag(index, which, list);

	LockRelease(&tag, mode, false);
}

void
interlock_begin_maintenance(Relation index)
{
	acquire(index, INTERLOCK_MAINTENANCE, 0, ExclusiveLock);
}

void
interlock_end_maintenance(Relation index)
{
	release(index, INTERLOCK_MAINTENANCE, 0, ExclusiveLock);
}

void
interlock_enter_gate(Relation index)
{
	acquire(index, INTERLOCK_GATE, 0, ShareLock);
}

void
interlock_leave_gate(Relation index)
{
	release(index, INTERLOCK_GATE, 0, ShareLock);
}

void
interlock_close_gate(Relation index)
{
	acquire(index, INTERLOCK_GATE, 0, ExclusiveLock);
}

void
interlock_open_gate(Relation index)
{
	release(index, INTERLOCK_GATE, 0, ExclusiveLock);
}

void
interlock_lock_list(Relation index, int list)
{
	acquire(index, INTERLOCK_LIST, list, ExclusiveLock);
}

void
interlock_unlock_list(Relation index, int list)
{
	release(index, INTERLOCK_LIST, list, ExclusiveLock);
}
