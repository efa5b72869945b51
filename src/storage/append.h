/*
 * append.h
 *	  Adding single entries to a list's pending list, which is like GIN's.
 */
#ifndef BATCHIVF_APPEND_H
#define BATCHIVF_APPEND_H

#include "storage/listview.h"

/*
 * Add an entry to a list, atomically.  "drift" is its squared distance to its centroid,
 * over the mean at training.  Returns its serial, if the list has such.  The caller holds
 * INSERT_LOCK_SHARED.
 */
extern uint32 append_to_list(Generation *generation, int list, const Entry *entry, double drift);

/* Write an entry after a pending list's last, and count it only in *pending. */
extern void append_to_pending(Generation *generation, PendingList *pending, const Entry *entry);

#endif
