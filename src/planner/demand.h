/*
 * demand.h
 *	  Works out which rows of its FROM clause a query level can do with.
 *
 * A level's result is the same over any subset of those rows that includes the ones
 * that a Demand names.  So a scan that returns only these can stand under the
 * level's own window functions, aggregates, DISTINCT, sort and LIMIT.
 */
#ifndef BATCHIVF_DEMAND_H
#define BATCHIVF_DEMAND_H

#include "planner/demand_steps.h"

/* Returns false, with the obstacle, if the level needs all its rows. */
extern bool demand_of_level(PlannerInfo *root, Demand *demand);

/* LIMIT + OFFSET, as an expression that cannot overflow. */
extern Expr *demand_limit_and_offset(const Query *query);

/* A number of rows, as a constant. */
extern Expr *demand_make_count(int64 value);

#endif
