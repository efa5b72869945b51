/*
 * subquery_filter.h
 *	  The forms in which a scan can test a condition that has a subquery.
 */
#ifndef BATCHIVF_SUBQUERY_FILTER_H
#define BATCHIVF_SUBQUERY_FILTER_H

#include "nodes/pathnodes.h"

/* What PostgreSQL has planned for one subquery.  Times are in the microseconds of cost.h. */
typedef struct SubqueryPlans
{
	SubPlan *probe; /* runs for each row; or NULL */
	double probe_time;
	SubPlan *hashed; /* runs once; or NULL */
	double hash_time;
} SubqueryPlans;

typedef struct ConditionForm
{
	RestrictInfo *info; /* or NULL.  Its cost is the original's, which keeps the order of tests */
	Cost per_row;		/* what it really costs, in the planner's units */
	double startup;		/* microseconds before its first row, that "test" has not spent too */
} ConditionForm;

/* One condition, in equivalent forms.  Without a subquery, "test" and "scan" are the original. */
typedef struct Condition
{
	RestrictInfo *original;
	ConditionForm test; /* for the candidates of a search */
	ConditionForm scan; /* for every row that the other conditions keep */
	ConditionForm keys; /* "column = ANY (array)"; only an index scan may evaluate it */
	bool has_many_keys; /* so many that the estimate of its selectivity can be trusted */
} Condition;

/* How often a condition may be tested. */
typedef struct TestLoad
{
	double rows;	  /* that the conditions without subqueries keep */
	double scan_time; /* of finding those, if that reads the whole table; else 0 */
	bool is_guess;	  /* a column that they read has no statistics */
	bool is_batch;	  /* many queries may share the results */
	bool is_per_pair; /* it is tested again for each query */
	int tables;		  /* the partitions that each test it for themselves */
	const Bitmapset *outer_params;
} TestLoad;

/* Both plans are NULL unless the node is a planned subquery. */
extern SubqueryPlans subquery_filter_examine(PlannerInfo *root, Node *node);

extern Condition *subquery_filter_forms(PlannerInfo *root, RelOptInfo *rel, RestrictInfo *info,
										const TestLoad *load);

/* A Condition for each of these RestrictInfos, which have no subquery. */
extern List *subquery_filter_plain_forms(PlannerInfo *root, const List *infos);

/* The subquery, as the planner has left it. */
extern Query *subquery_filter_query(const PlannerInfo *root, const SubPlan *call);

/* Has the clause a subquery that can only be hashed, and that reads any of these parameters? */
extern bool subquery_filter_hashes_by(PlannerInfo *root, Node *clause, const Bitmapset *params);

/* Of an expression on one table; for a partition's column, in the whole table. */
extern double subquery_filter_distinct_values(PlannerInfo *root, Node *key);

#endif
