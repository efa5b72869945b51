/*
 * spool.h
 *	  The entries that a build has read from the table: in memory while they
 *	  fit, and else in a BufFile.
 *
 * It is no tuplestore, which reads only in sequence and gives each tuple a
 * header and an allocation.  In memory a spool is an array of fixed-size
 * records, so distribute.c keeps an entry's number and looks its vector up,
 * instead of holding or writing a second copy.
 */
#ifndef BATCHIVF_SPOOL_H
#define BATCHIVF_SPOOL_H

#include "nodes/pg_list.h"
#include "storage/buffile.h"
#include "storage/itemptr.h"

/*
 * Gets each entry.  A NULL vector stands for a row that is dead here, so that
 * its value cannot be read, but that a standby may still see.
 */
typedef void (*EntrySink)(void *arg, ItemPointer row, const char *attributes, const float *vector);

/* Zero it, then set the first three fields before the first entry is added. */
typedef struct Spool
{
	int dims;
	Size attribute_bytes;
	Size room; /* the most memory that it may take */
	List *chunks;
	BufFile *file;
	uint64 count;
	ItemPointerData last; /* the row of the last entry */
} Spool;

extern void spool_add(Spool *spool, ItemPointer row, const char *attributes, const float *vector);
extern void spool_scan(Spool *spool, EntrySink sink, void *arg);
extern void spool_close(Spool *spool);

/* The memory that it has taken; 0 if it is in a file. */
extern Size spool_memory(const Spool *spool);

/* The vector of an entry, counted from 0, of a spool that is in memory. */
extern const float *spool_vector(const Spool *spool, uint64 number);

#endif
