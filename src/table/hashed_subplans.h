/*
 * hashed_subplans.h
 *	  Keeps a hashed subquery's table in step with the parameters that it reads.
 *
 * PostgreSQL rebuilds such a table when it finds the subquery's plan marked as
 * changed.  But a filter, its rows plan and other partitions each have a table of
 * their own over that one plan, and the first to be rebuilt clears the mark.  So
 * each user lists its stale tables, and marks their plans whenever it runs.
 */
#ifndef BATCHIVF_HASHED_SUBPLANS_H
#define BATCHIVF_HASHED_SUBPLANS_H

#include "nodes/execnodes.h"

/* These parameters have new values: tell these SubPlanStates, and list those that are hashed. */
extern void subplans_note_change(List **stale, List *subplans, Bitmapset *params);

/* Call these around each evaluation that may use a listed table. */
extern void subplans_enter(List *stale);
extern void subplans_leave(List **stale);

/*
 * Once a scan's condition "x IN (subquery)" has found its subquery empty, no row can pass.  Then
 * have the scan set *is_spent and return its current row, which the caller must take as the end.
 */
extern void subplans_watch_for_empty(PlanState *scan, bool *is_spent);

#endif
