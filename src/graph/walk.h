/*
 * walk.h
 *	  Following links from some rows near a query, to the rows nearer still.
 *
 * A walk keeps the rows that it has met, with estimates of their distances.  It goes on to the
 * home of each row whose estimate is within the k-th lowest, plus a share of that: the reach.  So
 * a query whose neighbours hardly stand out takes more steps (Al-Jazzazi et al., 2025).
 *
 * Each block codes a row anew, so a row that is met several times gets a better estimate.
 */
#ifndef BATCHIVF_WALK_H
#define BATCHIVF_WALK_H

#include "graph/graph.h"

/* The best estimate or two say too little of how far apart the rows are. */
#define WALK_LEAST_K 4

typedef struct WalkParams
{
	int k;
	WalkPoint point;
	int most_steps;
	int barred; /* the homes of so many of the best seeds are not visited */
} WalkParams;

/* One query's walk.  The arrays have an element for each row met, the seeds first. */
typedef struct Walk
{
	/* Set by whoever starts it. */
	int query;
	const QueryTable *table;
	const Int16Vector *point;
	float margin;

	int steps;
	bool gave_up; /* it would have taken too many */
	float kth;	  /* about the k-th lowest estimate */
	float limit;

	int barred_count;
	uint32 *barred;

	int count;
	int capacity;
	Link *links;
	float *estimates;
	float *open;	  /* the estimate, or infinity if the row's home needs no visit */
	float *variances; /* of the estimate, if the errors of its parts were independent */
	int32 *sightings; /* 0 for a row that plays no part */
	uint32 *slots;	  /* a hash table of positions, from 1 */
} Walk;

/* Add a seed.  Its link may have NO_HOME, or be NO_LINK. */
extern void walk_add_seed(Walk *walk, Link link, float estimate, float error);

/* Add a seed that plays no part, wherever it is met. */
extern void walk_add_hidden(Walk *walk, Link link);

/* The position of a node among the rows met, or -1. */
extern int walk_find(const Walk *walk, Link link);

/* The standard error of a row's estimate. */
extern float walk_error(const Walk *walk, int position);

/* Where walks come from.  "start" fills in an empty one, or returns false if none is left. */
typedef struct WalkSource
{
	void *arg;
	bool (*start)(void *arg, Walk *walk);
	void (*finish)(void *arg, const Walk *walk);
} WalkSource;

/* Take all the source's walks, unless the reader goes stale. */
extern void walk_all(const Graph *graph, const WalkParams *params, const WalkSource *source);

/* A step's cost, in the units of model/costs.h. */
extern double walk_step_cost(const Model *model);

#endif
