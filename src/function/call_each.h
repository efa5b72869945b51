/*
 * call_each.h
 *	  A filter for each query: what "query_index" means in a call's filter.
 *
 * Such a call is planned as a kNN join is, with a single outer row:
 *
 *		SELECT ... FROM (SELECT $n, $m OFFSET 0) q, LATERAL (the call's query)
 *
 * The row holds one query's number and its elements of the arrays that the filter
 * subscripts with that number, and its values of the parameters that the option
 * "each" lists.  So PostgreSQL prunes partitions and reruns subqueries for it, and
 * the scans treat its conditions as they do a join's.
 */
#ifndef BATCHIVF_CALL_EACH_H
#define BATCHIVF_CALL_EACH_H

#include "nodes/pathnodes.h"
#include "parser/parse_node.h"

#include "table/query_groups.h"

typedef struct CallEach CallEach;

/* A p_post_columnref_hook. */
extern Node *call_each_resolve_name(ParseState *state, ColumnRef *name, Node *column);

/*
 * If the rewritten query uses query_index or a parameter that is "listed", make it the
 * inner side of the join and extend its parameters.  Otherwise return NULL, and change nothing.
 */
extern CallEach *call_each_wrap(Query **query, ParamListInfo *params, Bitmapset *listed);

/* Refuse a batch unless each listed parameter has a value for each of its queries. */
extern void call_each_check_count(const CallEach *each, int queries);

/* Is this the inner side being planned?  If so, note how it reads the outer row. */
extern bool call_each_is_planning(CallEach *each, const PlannerInfo *root);

/*
 * Once the executor has started.  Returns the parameters in which queries must
 * agree to share a run of the plan: all, unless "scans" has all its sources of rows.
 */
extern GroupingParams *call_each_begin(CallEach *each, EState *estate, List *scans);

/* Give the outer row, and the parameters that the join sets from it, this query's values. */
extern void call_each_select(CallEach *each, int query_index);

#endif
