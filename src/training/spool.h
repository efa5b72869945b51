/*
 * spool.h
 *	  The entries that a build has read from its table, in the crew's files.
 *
 * A spool comes in numbered parts, each from one stretch of the table, so any process can write or
 * read one.  Records are of one size, so that a sample can be picked out by number.  Beside those
 * that have vectors lies a file of their hashes, from which the sample is chosen.
 */
#ifndef BATCHIVF_SPOOL_H
#define BATCHIVF_SPOOL_H

#include "storage/format.h"
#include "work/crew.h"

/* An entry on its way into a generation. */
typedef struct SourceEntry
{
	ItemPointerData row;
	const char *attributes;

	/*
	 * NULL stands for a row that is dead here, so that its value cannot be read, but that a
	 * standby may still see.
	 */
	const float *vector;
	const VectorAddress *address; /* if the index holds the vector */
	int list;					  /* that it comes from, or -1 */
} SourceEntry;

typedef void (*EntrySink)(void *arg, const SourceEntry *entry);

/* Zero it, then set the first six fields. */
typedef struct SpoolPart
{
	Crew *crew;
	const char *kind;
	int number;
	int dims; /* 0 for rows without a distance */
	Size attribute_bytes;
	bool shared_rows; /* rows have several entries */
	BufFile *file;
	BufFile *hashes;
	uint64 count;
	ItemPointerData last; /* the row of the last entry */
} SpoolPart;

#define SPOOL_RANKED "ranked"

/* Its files are made in the current memory context. */
extern void spool_add(SpoolPart *part, const SourceEntry *entry);

/* After writing, and after spool_read. */
extern void spool_close(SpoolPart *part);
extern void spool_delete(SpoolPart *part);

extern void spool_scan(SpoolPart *part, EntrySink sink, void *arg);

/* Copy out the row and the vector of an entry, counted from 0. */
extern void spool_read(SpoolPart *part, uint64 number, ItemPointer row, float *vector);

/* A file with spool_hash of each entry; NULL if there are none. */
extern BufFile *spool_open_hashes(const SpoolPart *part);

/* An entry's place in the random order of samples. */
extern uint64 spool_hash(const SourceEntry *entry, int dims, bool shared_rows);

#endif
