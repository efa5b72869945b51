/*
 * join_read_ahead.h
 *	  The judgements that decide whether outer rows may be read ahead, for a kNN
 *	  join and for a correlated subquery alike.
 */
#ifndef BATCHIVF_JOIN_READ_AHEAD_H
#define BATCHIVF_JOIN_READ_AHEAD_H

#include "nodes/pathnodes.h"

#include "table/scan_plan.h"

/* BATCHING_ON, or why not.  Without "with_target", the path's own target will not be read ahead. */
extern Batching ahead_judge_outer_side(PlannerInfo *root, Path *outer, bool with_target);
extern Batching ahead_judge_scan(const ScanPlan *scan);

/* Does the expression call a volatile function or lock rows, even within a planned subquery? */
extern bool ahead_has_side_effects(PlannerInfo *root, void *node);

/* Whenever this planned query level runs, do all its scans, gating_quals aside? */
extern bool ahead_runs_every_scan(PlannerInfo *level);

/* Is neither this query level nor one around it likely to stop early? */
extern bool ahead_reads_every_row(const PlannerInfo *root);

/* The target list's column, from 0, that has this outer value; or -1. */
extern int ahead_find_column(List *tlist, Node *item);

/* Is this a kNN join's BatchIvfReadAhead?  Nothing may buffer rows between it and the join. */
extern bool ahead_serves_join(const Path *path);

#endif
