/*
 * knn_order.h
 *	  Recognises a query level that needs only the rows nearest to a vector.
 */
#ifndef BATCHIVF_KNN_ORDER_H
#define BATCHIVF_KNN_ORDER_H

#include "nodes/pathnodes.h"

#include "table/scan_plan.h"
#include "types/space.h"

/* If the node is a distance, as an operator or as its function: its space.  Else NULL. */
extern Space *knn_distance_space(const Node *node);

/* Put such a distance and its two sides in the plan; false unless one side is the same for all
 * rows. */
extern bool knn_take_distance(Expr *distance, const Space *space, ScanPlan *plan);

/*
 * If the level's Demand is by a distance to this table's rows, fill in the plan's
 * mode, type, metric, vector, distance, query, limit, order and groups.
 */
extern bool knn_match_demand(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan);

/* The same, but only for rows in the order of the distance itself, which is the level's order. */
extern bool knn_match_order(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan);

/* The mode of a scan none of whose rows is dropped by a join. */
extern ScanMode knn_limited_mode(PlannerInfo *root);

/* Can the level make do with a scan in SCAN_OPEN_ENDED? */
extern bool knn_allows_open_ended(PlannerInfo *root);

/* The order that the scan's path may claim, if that is of any use; else NIL. */
extern List *knn_pathkeys(PlannerInfo *root, const RelOptInfo *rel, const ScanPlan *plan);

/*
 * If the condition bounds a formula of the distance, return it in the form of a range_qual;
 * else NULL.  The second takes only a comparison of the distance itself with a float8.
 */
extern Expr *knn_match_bound(const ScanPlan *plan, Expr *condition);
extern Expr *knn_match_range(const ScanPlan *plan, Expr *condition);

#endif
