/*
 * append.h
 *	  Adding single entries to a list's chain.
 */
#ifndef BATCHIVF_APPEND_H
#define BATCHIVF_APPEND_H

#include "storage/listview.h"

/*
 * Add an entry to a list, atomically.  "drift" is its squared distance to its
 * centroid, over the mean at training.  The caller is inside the gate.
 */
extern void append_to_list(Generation *generation, int list, const Entry *entry, double drift);

/* Write an entry after a chain's last, and count it only in *chain. */
extern void append_to_pending(Generation *generation, PendingList *pending, const Entry *entry);

#endif
