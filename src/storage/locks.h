/*
 * locks.h
 *	  The heavyweight locks inside an index, in the order they are taken.
 *
 * Each is released explicitly, long before the transaction ends.  Searches
 * take none of them.
 */
#ifndef BATCHIVF_LOCKS_H
#define BATCHIVF_LOCKS_H

#include "utils/relcache.h"

/* Held by whoever kills, moves or drops entries, or frees pages. */
extern void locks_begin_maintenance(Relation index);
extern void locks_end_maintenance(Relation index);

/* An insert is inside the gate from reading the metapage until its last write. */
extern void locks_begin_insert(Relation index);
extern void locks_end_insert(Relation index);

/* Wait for the inserts in flight, and keep new ones out. */
extern void locks_block_inserts(Relation index);
extern void locks_allow_inserts(Relation index);

/* Held while a list's chain changes.  Lists with one number share a lock. */
extern void locks_lock_list(Relation index, int list);
extern void locks_unlock_list(Relation index, int list);

#endif
