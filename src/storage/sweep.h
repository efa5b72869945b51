/*
 * sweep.h
 *	  Finding the pages that nothing refers to.  It is the only way that pages
 *	  are freed, whether maintenance, an error or a crash left them behind.
 *
 * The caller holds the maintenance lock, and has no run half written.
 */
#ifndef BATCHIVF_SWEEP_H
#define BATCHIVF_SWEEP_H

#include "storage/store.h"

typedef struct PageCensus
{
	BlockNumber total;
	BlockNumber free;
	BlockNumber orphaned; /* neither free nor in use */
	BlockNumber unfilled; /* room in the pages that addresses name, which no entry uses */
} PageCensus;

/* Count the pages, and free the orphans if "reclaim" is set.  A page with two uses is damage. */
extern PageCensus sweep_pages(Store *store, bool reclaim);

#endif
