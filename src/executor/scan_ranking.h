/*
 * scan_ranking.h
 *	  What a plain-SQL statement asks of a row's distance: its bounds, and its order.
 */
#ifndef BATCHIVF_SCAN_RANKING_H
#define BATCHIVF_SCAN_RANKING_H

#include "utils/sortsupport.h"

#include "executor/formula.h"
#include "table/scan_plan.h"

/* Kinds of rows, by their distance.  Searches find the first kind only. */
#define ROWS_RANKED 1
#define ROWS_NAN 2
#define ROWS_NULL 4
#define ROWS_ANY (ROWS_RANKED | ROWS_NAN | ROWS_NULL)

typedef struct Ranking
{
	/* Set by ranking_start. */
	Span range;	 /* holds every distance that meets the bounds, and perhaps a few more */
	bool usable; /* the order of ranked rows is that of their distances */
	int leading; /* the kinds of rows that may meet the bounds, and sort before ranked ones */
	int trailing;

	const ScanFacts *facts;
	ExprContext *context;
	List *bounds;
	Formula *order; /* or NULL, if the sort key is the distance */
	ExprState *key;
	SortSupportData comparator;
} Ranking;

extern Ranking *ranking_begin(const ScanPlan *plan, PlanState *node);

/* Evaluate what depends on parameters.  Returns false if no row can meet the bounds. */
extern bool ranking_start(Ranking *ranking);

/* Does a row at this distance meet the bounds, exactly as they are written? */
extern bool ranking_admits(Ranking *ranking, double distance, bool isnull);

/* The sort key for a distance that is not NULL; valid until the next call on the Ranking. */
extern Datum ranking_key(Ranking *ranking, double distance, bool *isnull);

/* Do two distances have equal sort keys? */
extern bool ranking_ties(Ranking *ranking, double a, double b);

/* An integer that orders as the distance does in SQL, and is far cheaper to sort by. */
extern int64 ranking_place(double distance);

#endif
