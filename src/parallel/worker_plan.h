/*
 * worker_plan.h
 *	  Rebuilds one table's search in a parallel worker: its filter, its columns
 *	  and the values of the parameters that they read.
 */
#ifndef BATCHIVF_WORKER_PLAN_H
#define BATCHIVF_WORKER_PLAN_H

#include "lib/stringinfo.h"

#include "table/table_search.h"

/* A worker's copy of the leader's search. */
typedef struct WorkerPlan
{
	EState *estate;
	PlanState *node;
	TableSearch *search;

	/* The parameters that differ between queries, and their values, query after query. */
	List *query_params;
	NullableDatum *query_values;
} WorkerPlan;

/* May a worker evaluate everything that the search evaluates? */
extern bool parallel_plan_is_safe(const TableSearch *search);

/* In the leader, before it enters parallel mode, since this runs the filter's InitPlans. */
extern void parallel_plan_write(const TableSearch *search, const MicroBatch *batch, StringInfo out);

/* In a worker.  The search uses the active snapshot. */
extern WorkerPlan *parallel_plan_start(char *written, int query_count);
extern void parallel_plan_end(WorkerPlan *plan);

/* A MicroBatch's select_query, for a WorkerPlan. */
extern void parallel_plan_select_query(void *arg, int query);

#endif
