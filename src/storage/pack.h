/*
 * pack.h
 *	  Writing a list's packed run.  All of it needs the maintenance lock.
 */
#ifndef BATCHIVF_PACK_H
#define BATCHIVF_PACK_H

#include "storage/listview.h"

typedef struct Packer Packer;

/*
 * The model may be NULL if there are no codes.  Exactly "count" entries must follow, with their
 * vectors or, if "addressed", with their addresses.
 */
extern Packer *pack_begin(Generation *generation, const Model *model, uint64 count, bool addressed);
extern void pack_add(Packer *packer, const Entry *entry);

/* Finish the run.  Nothing refers to it yet. */
extern RunRef pack_finish(Packer *packer);

/* Finish the run, and give it to a list of a generation that readers do not see yet. */
extern void pack_attach(Packer *packer, int list);

/* The same for a run that exists, and has no dead entries. */
extern void pack_give_run(Generation *generation, int list, RunRef run, uint32 count);

/*
 * Replace a list's run and pending entries by one run of the live ones, while inserts and
 * searches go on.  If "addressed", the vectors stay where they are.  Under a graph the run's dead
 * entries stay too.  Returns about how many pages that orphans.
 */
extern uint64 pack_rewrite_list(Generation *generation, const Model *model, int list,
								bool addressed);

#endif
