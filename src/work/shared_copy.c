/*
 * shared_copy.c
 *	  A segment of dynamic shared memory for each copy, and a small table of their handles.
 *
 * The table fits in the room that PostgreSQL leaves spare, so the library need not be preloaded.
 */
#include "postgres.h"

#include "access/xact.h"
#include "storage/lwlock.h"
#include "storage/shmem.h"
#include "storage/spin.h"

#include "work/crew.h"
#include "work/shared_copy.h"

/* The server has a limited number of segments, which parallel queries need too. */
#define MOST_COPIES 32

#define LINE_BYTES 64

typedef struct Slot
{
	uint64 stamp;
	Size offset;
	Size size;
	dsm_handle handle;
	int users; /* 0 if the slot is free */
} Slot;

typedef struct Registry
{
	slock_t lock;
	Slot slots[MOST_COPIES];
} Registry;

static Registry *registry = NULL;

static void
open_registry(void)
{
	bool found;

	if (registry != NULL)
		return;
	LWLockAcquire(AddinShmemInitLock, LW_EXCLUSIVE);
	registry = ShmemInitStruct("batchivf shared copies", sizeof(Registry), &found);
	if (!found)
	{
		memset(registry, 0, sizeof(Registry));
		SpinLockInit(&registry->lock);
	}
	LWLockRelease(AddinShmemInitLock);
}

static void
leave_slot(dsm_segment *segment, Datum number)
{
	SpinLockAcquire(&registry->lock);
	registry->slots[DatumGetInt32(number)].users--;
	SpinLockRelease(&registry->lock);
}

static void
unmap(void *segment)
{
	dsm_detach(segment);
}

/*
 * Join the slot that has the segment, or else take a free one, and keep the segment mapped for the
 * current context.  If there is no slot, unmap it.
 */
static const char *
keep(dsm_segment *segment, Slot copy)
{
	MemoryContextCallback *callback = palloc(sizeof(MemoryContextCallback));
	int chosen = -1;

	SpinLockAcquire(&registry->lock);
	for (int i = 0; i < MOST_COPIES; i++)
	{
		const Slot *slot = &registry->slots[i];

		if (slot->users > 0 ? slot->handle == copy.handle : chosen < 0)
			chosen = i;
	}
	if (chosen >= 0)
	{
		copy.users = registry->slots[chosen].users + 1;
		registry->slots[chosen] = copy;
	}
	SpinLockRelease(&registry->lock);
	if (chosen < 0)
	{
		dsm_detach(segment);
		return NULL;
	}

	on_dsm_detach(segment, leave_slot, Int32GetDatum(chosen));
	dsm_pin_mapping(segment);
	*callback = (MemoryContextCallback){.func = unmap, .arg = segment};
	MemoryContextRegisterResetCallback(CurrentMemoryContext, callback);
	return (const char *) dsm_segment_address(segment) + copy.offset;
}

/* The segment may go, and another get its handle, before it is mapped.  So it starts with its
 * stamp. */
const char *
shared_copy_find(uint64 stamp, Size *size)
{
	Slot copy = {0};
	dsm_segment *segment;

	open_registry();
	SpinLockAcquire(&registry->lock);
	for (int i = 0; i < MOST_COPIES; i++)
	{
		if (registry->slots[i].users > 0 && registry->slots[i].stamp == stamp)
			copy = registry->slots[i];
	}
	SpinLockRelease(&registry->lock);

	if (copy.users == 0 || dsm_find_mapping(copy.handle) != NULL ||
		(segment = dsm_attach(copy.handle)) == NULL)
		return NULL;
	if (*(const uint64 *) dsm_segment_address(segment) != stamp)
	{
		dsm_detach(segment);
		return NULL;
	}
	*size = copy.size;
	return keep(segment, copy);
}

const char *
shared_copy_make(uint64 stamp, const char *bytes, Size size, Size aligned)
{
	Slot copy = {stamp, TYPEALIGN(LINE_BYTES, sizeof(stamp) + aligned) - aligned, size};
	dsm_segment *segment = IsInParallelMode() ? NULL : crew_try_segment(copy.offset + size, LOG);

	if (segment == NULL)
		return NULL;
	open_registry();
	copy.handle = dsm_segment_handle(segment);
	memcpy(dsm_segment_address(segment), &stamp, sizeof(stamp));
	memcpy((char *) dsm_segment_address(segment) + copy.offset, bytes, size);
	return keep(segment, copy);
}
