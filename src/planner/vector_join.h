/*
 * vector_join.h
 *	  Searches whose query vector comes from another relation of the same FROM.
 */
#ifndef BATCHIVF_VECTOR_JOIN_H
#define BATCHIVF_VECTOR_JOIN_H

#include "nodes/pathnodes.h"

#include "table/scan_plan.h"

/* vector_join.c */

/* Offer the join as a nested loop with a BatchIvfScan inside, if it is such a search. */
extern void vector_join_consider(PlannerInfo *root, RelOptInfo *joinrel, RelOptInfo *outer,
								 RelOptInfo *inner, JoinType jointype, JoinPathExtraData *extra);

/* join_shapes.c */

/*
 * Does the query level need, of the rows that this join gives for an outer row,
 * only the first few by some sort key?  If so, return that key, and set the
 * plan's mode and limit.
 */
extern Expr *join_match_limit(PlannerInfo *root, const RelOptInfo *joinrel, Relids outer,
							  ScanPlan *plan);

/*
 * If the expression is a distance between a row and a value that names no column,
 * set the plan's type, metric, vector, distance and query.
 */
extern bool join_match_distance(Expr *expression, ScanPlan *plan);

#endif
