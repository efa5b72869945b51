/*
 * distribute.h
 *	  Groups encoded entries by list within a memory budget, and packs the lists.
 */
#ifndef BATCHIVF_DISTRIBUTE_H
#define BATCHIVF_DISTRIBUTE_H

#include "storage/listview.h"

typedef struct Distributor Distributor;

/* Uses an eighth of the budget while entries are added, and half of it to write them. */
extern Distributor *distribute_begin(Generation *generation, const Model *model, double expected,
									 Size budget);
extern void distribute_add(Distributor *distributor, int list, const Entry *entry);

/* The number of entries in each list. */
extern const uint64 *distribute_counts(const Distributor *distributor);

/* Give every list its packed run, in list order.  Entries keep the order they came in. */
extern void distribute_write(Distributor *distributor, bool report_progress);

#endif
