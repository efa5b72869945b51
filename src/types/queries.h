/*
 * queries.h
 *	  A batch of queries, in any of the spellings that callers use.
 */
#ifndef BATCHIVF_QUERIES_H
#define BATCHIVF_QUERIES_H

#include "types/space.h"

typedef struct QueryBatch
{
	int count;
	Vectors *queries; /* a NULL query has count 0; lengths may differ */
} QueryBatch;

/*
 * Read a non-NULL batch into the current memory context, copying no elements
 * that are already floats.  Errors give the query_index.  Under maxsim, the
 * zero vectors that pad a query are dropped.  Under cosine, zero queries raise
 * one NOTICE.
 */
extern void queries_read(const Space *space, Datum value, Oid type, QueryBatch *out);

#endif
