/*
 * graph_search.h
 *	  Searching a few lists, and then along the graph's links.
 */
#ifndef BATCHIVF_GRAPH_SEARCH_H
#define BATCHIVF_GRAPH_SEARCH_H

#include "graph/graph.h"
#include "search/batch.h"

/* Nodes that a query must do without. */
typedef struct HiddenNodes
{
	Link *links;
	int count;
} HiddenNodes;

/* For calibration: walk as this point says, whatever the graph's own calibration says. */
typedef struct WalkTrial
{
	WalkPoint point;
	const HiddenNodes *hidden; /* for each query of the request */
} WalkTrial;

/*
 * Answer those of a batch's queries that the graph serves, if there is one.  They move to the end
 * of all->queries.  Returns how many others there are; those are untouched, and in their order.
 */
extern int graph_search(Batch *all, const WalkTrial *trial);

/* What it costs to score the lists that give a recall, in the units of model/costs.h. */
extern double graph_cost_of_lists(const GenerationView *view, int64 k, double recall);

/* The part of that which a walk replaces. */
extern double graph_cost_spared(const GenerationView *view, int64 k, double recall);

#endif
