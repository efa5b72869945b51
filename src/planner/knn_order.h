/*
 * knn_order.h
 *	  Recognises "ORDER BY distance LIMIT k" in plain SQL.
 */
#ifndef BATCHIVF_KNN_ORDER_H
#define BATCHIVF_KNN_ORDER_H

#include "nodes/pathnodes.h"

#include "table/scan_plan.h"

/*
 * If the query level is sorted first by a distance to this table's rows, and
 * takes a limited number of them, fill in the plan's mode, type, metric, vector,
 * distance, query and limit.
 */
extern bool knn_match_order(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan);

/* If the parser has cast the values in that distance, return them uncast, and set its operator. */
extern Expr *knn_match_cast(PlannerInfo *root, RelOptInfo *rel, Oid *opno);

/* The mode of a scan none of whose rows is dropped before the LIMIT. */
extern ScanMode knn_limited_mode(const PlannerInfo *root);

/* LIMIT + OFFSET, as an expression that cannot overflow. */
extern Expr *knn_rows_wanted(const Query *query);

/* If the condition bounds the distance, return it in the form of a range_qual; else NULL. */
extern Expr *knn_match_range(const ScanPlan *plan, Expr *condition);

#endif
