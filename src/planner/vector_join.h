/*
 * vector_join.h
 *	  Searches whose query vector comes from another relation of the same FROM.
 */
#ifndef BATCHIVF_VECTOR_JOIN_H
#define BATCHIVF_VECTOR_JOIN_H

#include "nodes/pathnodes.h"

/* Offer the join as a nested loop with a BatchIvfScan inside, if it is such a search. */
extern void vector_join_consider(PlannerInfo *root, RelOptInfo *joinrel, RelOptInfo *outer,
								 RelOptInfo *inner, JoinType jointype, JoinPathExtraData *extra);

#endif
