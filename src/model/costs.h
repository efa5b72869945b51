/*
 * costs.h
 *	  What the steps of a search cost, for choices that must not depend on timings.
 *
 * These are nanoseconds in a large batch, set by judgement.  The scan and rerank costs are
 * within a factor of two of those measured under "Where the time goes" in docs/benchmarks.md.
 */
#ifndef BATCHIVF_COSTS_H
#define BATCHIVF_COSTS_H

#include "model/quantizer.h"

#define ROW_COST 1.0
#define LOOKUP_COST 0.032 /* for a byte of code */
#define PANEL_COST 0.04	  /* for a pair of dimensions */
#define ROUTE_COST 0.006  /* for an element of a centroid or an axis */
#define TABLE_COST 0.4	  /* for a byte */
#define RERANK_COST 550.0
#define RERANK_DIMENSION_COST 0.6
#define TABLE_RERANK_FACTOR 6
#define PROBE_COST 150.0 /* choosing and opening a list */

static inline double
cost_of_scoring(const Quantizer *codec)
{
	return ROW_COST + codec->pairs * (codec->ops->expand ? PANEL_COST : LOOKUP_COST);
}

static inline double
cost_of_table(const Quantizer *codec)
{
	return TABLE_COST * (double) codec->table_bytes;
}

static inline double
cost_of_reranking(int dims, bool from_table)
{
	return (RERANK_COST + RERANK_DIMENSION_COST * dims) * (from_table ? TABLE_RERANK_FACTOR : 1);
}

#endif
