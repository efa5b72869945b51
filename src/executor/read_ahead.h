/*
 * read_ahead.h
 *	  BatchIvfReadAhead, which buffers the outer rows of a kNN join or of a
 *	  correlated subquery, so that the scans there can search for many at once.
 */
#ifndef BATCHIVF_READ_AHEAD_H
#define BATCHIVF_READ_AHEAD_H

#include "nodes/extensible.h"

/* One join or subquery that the node's rows go to.  Several nodes may feed the same subquery. */
typedef struct FeedPlan
{
	bool is_subquery;
	int self;	   /* the executor parameter through which the scans find their ReadAhead */
	List *params;  /* integers: the parameters that are set from an outer row */
	List *columns; /* integers: the input's column, from 0, that gives each of them; or -1 */
	List *guard;   /* conditions on the input's row, with no subquery and no parameter */
} FeedPlan;

/* How many of the node's rows will be asked for. */
typedef struct RowDemand
{
	bool every_row; /* but for the LIMIT */
	Node *count;	/* of a LIMIT that counts the node's rows; or NULL */
	Node *offset;
} RowDemand;

/* The outer rows, as the scans of one join or subquery see them. */
typedef struct ReadAhead
{
	Bitmapset *params; /* those that come from the outer row */
	int64 batch;	   /* changes whenever the rows do */
	int count;
	int current; /* the row that the join is working on */

	/* The rest is private. */
	EState *estate;
	List *waiting;	   /* scans that started before any node did */
	List *used_params; /* the UsedParams */
	struct Feed *feed; /* that the rows belong to; or NULL */
	struct BufferedRow **rows;
	int *columns; /* of each used parameter */
	int64 batches;
	bool is_subquery;
	MemoryContext lone_context; /* NULL until a node has started */
} ReadAhead;

extern const CustomScanMethods read_ahead_plan_methods;

/* The node's target list and qual may be any expressions over its one child's columns. */
extern Plan *read_ahead_make_plan(List *tlist, List *children, List *feeds,
								  const RowDemand *demand);

/*
 * For a scan that is starting up: calls "attach" as soon as a node that feeds it
 * has started.  That is later for a subquery, whose plan is started first.
 */
extern void read_ahead_await(EState *estate, int self_param, void (*attach)(void *arg), void *arg);

/* For use in that callback, by a scan that reads "params". */
extern ReadAhead *read_ahead_attach(EState *estate, int self_param, const Bitmapset *params);

/* Call as each query starts.  Afterwards the current row has the parameters' present values. */
extern void read_ahead_start_query(ReadAhead *ahead);

/* False if the scans are known not to run for this later row.  It may raise the row's error. */
extern bool read_ahead_may_need(ReadAhead *ahead, int row);

/* Set the parameters as the join will for this row.  Select the current row again afterwards. */
extern void read_ahead_select(ReadAhead *ahead, int row);

#endif
