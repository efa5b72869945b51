/*
 * distribute.h
 *	  Groups encoded entries by list within a memory budget, and packs the lists.
 */
#ifndef BATCHIVF_DISTRIBUTE_H
#define BATCHIVF_DISTRIBUTE_H

#include "index/source.h"
#include "storage/buckets.h"

typedef struct Distributor Distributor;

/* Uses an eighth of the source's budget while entries are added, and half of it to write them. */
extern Distributor *distribute_begin(Generation *generation, const Model *model,
									 const Source *source);

/* Takes each of the source's entries in turn.  The vector is NULL only if none are stored. */
extern void distribute_add(Distributor *distributor, int list, ItemPointer row, const uint8 *code,
						   const char *attributes, const float *vector);

/* The number of entries in each list. */
extern const uint64 *distribute_counts(const Distributor *distributor);

/*
 * Give every list its packed run, in list order.  Entries keep the order they came in.  Under
 * keys, each also goes to the rewrite of the buckets, which is otherwise NULL.
 */
extern void distribute_write(Distributor *distributor, BucketRewrite *buckets,
							 bool report_progress);

#endif
