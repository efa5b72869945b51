/*
 * join_shapes.h
 *	  What a statement needs of a join on a distance: the nearest rows, or those in range.
 */
#ifndef BATCHIVF_JOIN_SHAPES_H
#define BATCHIVF_JOIN_SHAPES_H

#include "nodes/pathnodes.h"

#include "table/scan_plan.h"

/*
 * Does the query level need, of the rows that this join gives for an outer row,
 * only the first few by some sort key?  If so, return that key, and set the
 * plan's mode, limit, direction and groups.
 */
extern Expr *join_match_limit(PlannerInfo *root, Relids outer, ScanPlan *plan);

/* Are the joins still to come all left joins, with no WHERE clause over them? */
extern bool join_keeps_rows_later(const PlannerInfo *root, const RelOptInfo *joinrel);

/*
 * If that key, with the outer row's values as parameters, puts the nearest rows
 * first, set the plan's type, metric, vector, distance, query and order.
 */
extern bool join_match_key(Expr *key, ScanPlan *plan);

/* Is there a distance operator anywhere in these RestrictInfos? */
extern bool join_mentions_distance(List *conditions);

/*
 * If the condition puts an upper bound on a distance, set those but the order, and make
 * the plan one in SCAN_THRESHOLD, for all the rows in range or for any one.
 */
extern bool join_match_threshold(const PlannerInfo *root, const RestrictInfo *condition,
								 bool any_row, ScanPlan *plan);

#endif
