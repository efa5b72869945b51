/*
 * interlock.h
 *	  The heavyweight locks inside an index, in the order they are taken.
 *
 * Each is released explicitly, long before the transaction ends.  Searches
 * take none of them.
 */
#ifndef BATCHIVF_INTERLOCK_H
#define BATCHIVF_INTERLOCK_H

#include "utils/relcache.h"

/* Held by whoever kills, moves or drops entries, or frees pages. */
extern void interlock_begin_maintenance(Relation index);
extern void interlock_end_maintenance(Relation index);

/* An insert is inside the gate from reading the metapage until its last write. */
extern void interlock_enter_gate(Relation index);
extern void interlock_leave_gate(Relation index);

/* Wait for the inserts in flight, and keep new ones out. */
extern void interlock_close_gate(Relation index);
extern void interlock_open_gate(Relation index);

/* Held while a list's chain changes.  Lists with one number share a lock. */
extern void interlock_lock_list(Relation index, int list);
extern void interlock_unlock_list(Relation index, int list);

#endif
