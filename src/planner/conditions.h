/*
 * conditions.h
 *	  Decides where a BatchIvfScan tests each condition on its table.
 */
#ifndef BATCHIVF_CONDITIONS_H
#define BATCHIVF_CONDITIONS_H

#include "nodes/pathnodes.h"

#include "table/scan_plan.h"

/* The parameters through which this query level and those in it read outer levels' rows. */
extern Bitmapset *conditions_outer_params(const PlannerInfo *root);

/* The relation's columns that an expression reads, numbered as by pull_varattnos. */
extern Bitmapset *conditions_columns(void *expression, Index relid);

/* May the condition prune this partition for some outer rows?  "<>" prunes only lists. */
extern bool conditions_may_prune(PlannerInfo *root, const RelOptInfo *rel, Node *clause);

/* Does it convert or compute from a row's values, so that another condition may be its guard? */
extern bool conditions_may_fail(PlannerInfo *root, Node *expression);

/*
 * Sort the relation's conditions into the plan, beside any query_quals that it
 * has already, and return the paths of its rows plans.
 */
extern List *conditions_plan(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan);

/* When the path becomes a plan.  "clauses" is in the order that security and cost ask for. */
extern void conditions_finish(PlannerInfo *root, List *clauses, ScanPlan *plan);

/* Two steps of those, for a scan that has no rows plan.  The lists are of RestrictInfos. */
extern void conditions_sort(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan, List **shared,
							List **pairs);
extern void conditions_note_init_plans(const PlannerInfo *root, ScanPlan *plan);

#endif
