/*
 * maintain.h
 *	  Keeping a leaf index fast while reads and writes go on.
 *
 * The caller holds ShareUpdateExclusiveLock on the table, so that no VACUUM
 * frees a row id while its entry is being copied.  None of it is undone by a
 * rollback.
 */
#ifndef BATCHIVF_MAINTAIN_H
#define BATCHIVF_MAINTAIN_H

#include "storage/buf.h"
#include "utils/relcache.h"

#include "types/queries.h"

typedef struct Maintenance
{
	Relation index;
	Relation table;
	bool in_vacuum; /* which does only what is worth it, and has no snapshot that others respect */
	bool retrain;	/* retrain even if nothing calls for it */
	BufferAccessStrategy strategy;
	int message_level;

	/* The state of the index after maintenance. */
	double entries;
	BlockNumber pages;
	BlockNumber free_pages;
} Maintenance;

extern void maintain_index(Maintenance *maintenance);

/* Keep these queries in the index, instead of any from before, and calibrate. */
extern void maintain_calibrate(Relation table, Relation index, const QueryBatch *queries);

#endif
