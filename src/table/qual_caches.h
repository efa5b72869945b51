/*
 * qual_caches.h
 *	  What a search has learned of its shared conditions: for each group of
 *	  queries, and for each step of a page.
 *
 * What is known steers the choice between the index and the exact scan, whose rows
 * may differ.  A later page runs more steps for each outer row, and must repeat an
 * earlier page's steps exactly.  So each step has caches of its own, and learns
 * from the step before it but never from a later one.
 */
#ifndef BATCHIVF_QUAL_CACHES_H
#define BATCHIVF_QUAL_CACHES_H

#include "search/rowset.h"

/*
 * What is known for one set of values of the parameters in the conditions.  Any
 * of the sets may be partial or, for lack of memory, absent.
 */
typedef struct QualCache
{
	MemoryContext context; /* has it, and all that it points to */

	RowSet *passed;
	RowSet *refused;
	double tested;	 /* rows tested one at a time */
	double dead;	 /* of those, the ones that were not visible */
	double own_cost; /* of its queries' own searches so far, had they run; an estimate */

	double sampled_selectivity;		   /* or 0 */
	const struct Selection *selection; /* once index_quals_select has made it */

	bool collected;			  /* the rows plan has run to its end, or to that of the memory */
	int64 match_count;		  /* what it found; a lower bound if both of these are NULL */
	ItemPointerData *matches; /* all of them, sorted */
	RowSet *mask;			  /* all of them */

	bool all_have_distance; /* known of every match */

	/* For thresholds: what their plain scans have read, and the matches that may give NaN. */
	double rows_scanned;
	bool knows_odd_rows;
	int odd_count;
	ItemPointerData *odd_rows;
} QualCache;

/* How the trials of a rows plan have gone, in all groups; see strategy_try_rows_plan. */
typedef struct Trials
{
	int64 to_skip;
	int64 interval;
	double staked;
} Trials;

typedef struct QualCaches QualCaches;

/* The first step's caches are dropped when they outgrow "most_bytes"; each later one has half. */
extern QualCaches *qual_caches_create(Size most_bytes);

/*
 * Each of these returns the cache that is then current.  A group is known by an image
 * of its values; the first function forgets them all, and starts one without a key.
 */
extern QualCache *qual_caches_forget(QualCaches *caches);
extern QualCache *qual_caches_switch_group(QualCaches *caches, const char *key, int key_length);
extern QualCache *qual_caches_switch_step(QualCaches *caches, int step);

/* Give the group without a key this one, and keep what is known of it. */
extern QualCache *qual_caches_name_group(QualCaches *caches, const char *key, int key_length);

/* The current step, and its trials. */
extern int qual_caches_step(const QualCaches *caches);
extern Trials *qual_caches_trials(const QualCaches *caches);

#endif
