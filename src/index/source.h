/*
 * source.h
 *	  The entries that training and calibration pass over, wherever they are.
 */
#ifndef BATCHIVF_SOURCE_H
#define BATCHIVF_SOURCE_H

#include "index/spool.h"
#include "storage/store.h"

typedef struct Source
{
	Spool *spool; /* if NULL, the entries are those of the store's first generation */
	Store *store;
	Relation table; /* has their vectors if that generation does not; else NULL */
	bool in_vacuum; /* whose snapshot keeps no row from being pruned */
	Size budget;
	double entries; /* an estimate */
} Source;

/* May be repeated.  Reading the table runs the index's expression, and needs an active snapshot. */
extern void source_scan(const Source *source, EntrySink sink, void *arg);

#endif
