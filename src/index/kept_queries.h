/*
 * kept_queries.h
 *	  The queries from batchivf_calibrate, which an index keeps for its later calibrations.
 */
#ifndef BATCHIVF_KEPT_QUERIES_H
#define BATCHIVF_KEPT_QUERIES_H

#include "nodes/execnodes.h"

#include "storage/store.h"

typedef struct KeptQueries
{
	float *vectors;
	int count;
	int dims;
} KeptQueries;

/* Waits for nobody. */
extern KeptQueries kept_queries_read(Relation index);

/* In a build: if it replaces an index, give the new one that one's queries. */
extern void kept_queries_inherit(Store *store, Relation table, const IndexInfo *info);

#endif
