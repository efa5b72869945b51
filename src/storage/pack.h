/*
 * pack.h
 *	  Writing a list's packed run.  All of it needs the maintenance lock.
 */
#ifndef BATCHIVF_PACK_H
#define BATCHIVF_PACK_H

#include "storage/listview.h"

typedef struct Packer Packer;

/* The model may be NULL if there are no codes.  Exactly "count" entries must follow. */
extern Packer *pack_begin(Generation *generation, const Model *model, uint64 count);
extern void pack_add(Packer *packer, const Entry *entry);

/* Make the run that of a list which readers do not see yet. */
extern void pack_attach(Packer *packer, int list);

/*
 * Replace a list's run and chain by one run of their live entries, while
 * inserts and searches go on.  Returns about how many pages that orphans.
 */
extern uint64 pack_rewrite_list(Generation *generation, const Model *model, int list);

#endif
