/*
 * source.h
 *	  The entries that training and calibration pass over, wherever they are.
 */
#ifndef BATCHIVF_SOURCE_H
#define BATCHIVF_SOURCE_H

#include "storage/buffile.h"

#include "storage/store.h"

/*
 * Gets each entry.  A NULL vector stands for a row that is dead here, so that
 * its value cannot be read, but that a standby may still see.
 */
typedef void (*EntrySink)(void *arg, ItemPointer row, const float *vector);

/* Entries in a temporary file.  Zero it, then set dims before the first is added. */
typedef struct Spool
{
	int dims;
	BufFile *file;
	uint64 count;
	ItemPointerData last; /* the row of the last entry */
} Spool;

typedef struct Source
{
	Spool *spool; /* if NULL, the entries are those of the store's first generation */
	Store *store;
	Relation table; /* has their vectors if that generation does not; else NULL */
	Size budget;
	double entries; /* an estimate */
} Source;

extern void spool_add(Spool *spool, ItemPointer row, const float *vector);
extern void spool_scan(Spool *spool, EntrySink sink, void *arg);
extern void spool_close(Spool *spool);

/* May be repeated.  Reading the table runs the index's expression, and needs an active snapshot. */
extern void source_scan(const Source *source, EntrySink sink, void *arg);

#endif
