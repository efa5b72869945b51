/*
 * call_query.h
 *	  Plans the query of a call of batchivf_search.
 *
 * It is an ordinary query, so views, row security, privileges and pruning work
 * as they do anywhere.  But each local table that it reads directly is scanned by
 * a BatchIvfScan, which returns only the neighbours of a micro-batch.  Any other
 * source, such as a join in a view, returns all its rows: they are "unsearched".
 */
#ifndef BATCHIVF_CALL_QUERY_H
#define BATCHIVF_CALL_QUERY_H

#include "nodes/pathnodes.h"
#include "nodes/plannodes.h"

#include "function/call.h"
#include "function/call_each.h"
#include "table/nearest_groups.h"

typedef struct CallQuery
{
	const Call *call;
	const Space *space;
	PlannedStmt *plan; /* returns the fields, then the vector if the row is unsearched */
	ParamListInfo params;
	CallEach *each; /* NULL unless the filter uses query_index */

	/* Those that were asked for, and then any others of "distinct_on". */
	int field_count;

	/* Under "distinct_on": its columns' places among the fields, from 0, and how they compare. */
	List *group_fields;
	List *group_operators;
	GroupKeys *group_keys; /* else NULL */

	List *shards; /* foreign tables that search themselves; see shard_plan.h */

	/* Why some rows are unsearched; NULL if none are. */
	const char *unsearched;

	bool has_only_tables; /* the planner has seen every source of rows */
	bool has_noticed;
} CallQuery;

extern CallQuery *call_query_plan(const Call *call, List *fields);

/* For the planner hook. */
extern bool call_query_is_planning(const PlannerInfo *root);
extern void call_query_plan_relation(PlannerInfo *root, RelOptInfo *rel, RangeTblEntry *rte);

#endif
