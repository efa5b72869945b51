/*
 * distribute.h
 *	  Groups encoded entries by list within a memory budget, and packs the lists.
 */
#ifndef BATCHIVF_DISTRIBUTE_H
#define BATCHIVF_DISTRIBUTE_H

#include "storage/generation.h"
#include "training/source.h"

typedef struct ListTally
{
	uint64 entries;
	uint64 newcomers; /* that do not come from the list's origin */
} ListTally;

/* Ranges of "width" lists, for each of which every member of the crew writes a file. */
typedef struct Bins
{
	ListTally *tallies; /* [member][list] */

	/* For each list, the one of the first generation that gives the same codes, or -1.  Or NULL. */
	int32 *origins;
	int width;
	bool addressed; /* the vectors stay where they are */
} Bins;

#define BINS_POINTERS 2

/* The origins must be in the crew's memory, and are overwritten. */
extern Bins distribute_plan(const Source *source, const Generation *generation, bool addressed,
							int32 *origins);

/* A member's side of filling the bins.  It must take the source's parts in ascending order. */
typedef struct Distributor Distributor;

extern Distributor *distribute_begin(const Bins *bins, Crew *crew, const Generation *generation);
extern void distribute_add(Distributor *distributor, int part, int list, const uint8 *code,
						   const SourceEntry *entry);
extern void distribute_end(Distributor *distributor);

/*
 * Give every list of the last generation its packed run, in which entries have the source's order.
 * A list that has just the entries of its origin takes over that one's run.  The leader first calls
 * "meanwhile".  Fills in the number of entries in each list, and frees the bins.
 */
extern void distribute_write(const Source *source, Bins *bins, uint64 *counts,
							 void (*meanwhile)(void *arg), void *arg);

#endif
