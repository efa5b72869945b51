/*
 * table_rows.h
 *	  One table's rows as a search sees them: which are visible and pass the
 *	  filter, and what they hold.  This is the only place where a filter or row
 *	  security is evaluated.
 *
 * A row's id here is the root of its HOT chain, as in the index.
 */
#ifndef BATCHIVF_TABLE_ROWS_H
#define BATCHIVF_TABLE_ROWS_H

#include "nodes/execnodes.h"

#include "search/rowset.h"
#include "storage/recent_buffers.h"
#include "table/budget.h"
#include "table/qual_caches.h"
#include "table/scan_plan.h"
#include "types/space.h"
#include "work/read_queue.h"

typedef struct TableRows
{
	PlanState *node;
	Relation table;
	Snapshot snapshot;
	const Space *space;
	Size set_bytes; /* the most that one set of row ids may take */

	ExprContext *context; /* its scan tuple is the row last fetched */
	ExprState *shared_quals;
	ExprState *query_quals;
	List *query_subplans;	 /* the SubPlanStates in query_quals */
	Bitmapset *query_params; /* the parameters that those read */
	ExprState *vector;
	ProjectionInfo *columns; /* those that the nodes above need */

	QualCache *cache;
	Bitmapset *shared_params;
	bool params_changed;  /* since the conditions were last tested */
	List *stale_in_quals; /* see hashed_subplans.h */
	List *stale_in_plan;
	QualCaches *caches; /* by the values of shared_params; "cache" is the current one */

	Buffer buffer;			  /* pinned: the page last fetched from */
	ItemPointerData found_id; /* the row last fetched from it, or an invalid id */
	HeapTupleData found;	  /* its visible version */
	TupleTableSlot *row_slot;
	TupleTableSlot *vector_slot;
	HeapTupleData row_tuple; /* what those two point to */
	HeapTupleData vector_tuple;
	RecentBuffers recent;
	ReadQueue reads;
	Buffer visibility_map;

	Plan *plan;
	PlanState *plan_state; /* NULL until the rows plan first runs */
	BufferHeapTupleTableSlot
		*scanned; /* while it is visited: the plan's row, which needs no fetch */
	ItemPointerData scanned_id;
	BlockNumber roots_block;
	OffsetNumber *roots;
	bool plan_is_spent; /* no later row of it can pass */

	/* A collection that gave up, while the rows plan can still go on from there; or NULL. */
	QualCache *paused;
	ItemPointerData *paused_matches;

	/* Rows under fewer conditions.  Up to so many of their matches stand in for the rows plan. */
	struct TableRows *wider;
	double most_wider_matches;
} TableRows;

typedef enum RowTest
{
	ROW_FAILS_SHARED,
	ROW_FAILS_QUERY,
	ROW_PASSES
} RowTest;

typedef bool (*RowVisitor)(void *arg, ItemPointer row);

/* "columns" is a target list over the table's row. */
extern TableRows *rows_begin(CustomScanState *node, const ScanPlan *plan, Plan *rows_plan,
							 const Space *space, List *columns);
extern void rows_end(TableRows *rows);

/* Compile an expression over the table's row, to be evaluated in rows->context. */
extern ExprState *rows_compile(TableRows *rows, Expr *expression);

/*
 * The shared conditions' parameters have new values.  Each QualCache is kept under
 * "key", an image of those values, and found again by it.
 */
extern void rows_switch_group(TableRows *rows, const char *key, int key_length);

/* The values that were in force since rows_forget turn out to have this image. */
extern void rows_name_group(TableRows *rows, const char *key, int key_length);

/* Go on to another step of a page; see qual_caches.h. */
extern void rows_switch_step(TableRows *rows, int step);

/* These parameters of the conditions on the outer row have been set to other values. */
extern void rows_switch_query(TableRows *rows, Bitmapset *params);

/* Forget what is known of every group. */
extern void rows_forget(TableRows *rows);

/* Says that the row will soon be fetched; see RowFilter. */
extern bool rows_prefetch(TableRows *rows, ItemPointer row, bool late);

/* Make the row's visible version the current row; false if it has none. */
extern bool rows_fetch(TableRows *rows, ItemPointer row);

/* Is the row visible, and does it pass the shared conditions?  It is fetched only if need be. */
extern bool rows_pass_shared(TableRows *rows, ItemPointer row);

/* The same, but the QualCache learns nothing, so no later choice depends on it. */
extern bool rows_peek_shared(TableRows *rows, ItemPointer row);

/*
 * The same for all conditions, under the current parameters.  If it passes, it
 * is the current row.
 */
extern RowTest rows_test_all(TableRows *rows, ItemPointer row);

/* Test the query's own conditions on a row that is known to pass the shared ones. */
extern bool rows_pass_query(TableRows *rows, ItemPointer row);

/* The needed columns of the current row, until the next fetch. */
extern TupleTableSlot *rows_project(TableRows *rows);

/* The row's vector, as from space_read_packed; valid until the next call or a context's reset. */
extern bool rows_read_vector(TableRows *rows, ItemPointer row, Vectors *value);

/* Visit the visible ones among this many positions from all over the table. */
extern void rows_visit_sample(TableRows *rows, int count, double table_rows, RowVisitor visit,
							  void *arg);

/* Test about this many rows from all over the table, and set sampled_selectivity. */
extern void rows_sample(TableRows *rows, int count, double table_rows);

/*
 * Run the rows plan, unless that was done, and note its rows in the QualCache.
 * The second gives up, and returns false, if there are more than "most".
 */
extern void rows_collect(TableRows *rows);
extern bool rows_try_to_collect(TableRows *rows, double most);

/* The rows that have been found to fail the shared conditions; the caller may add to them. */
extern RowSet *rows_refused(TableRows *rows);

/* The rows that pass the shared conditions; NULL if they take too much memory. */
extern const RowSet *rows_mask(TableRows *rows);

/* Start the rows plan; and make the next row of that of "source" the current row of "rows". */
extern void rows_start_scan(TableRows *rows);
extern bool rows_fetch_next(TableRows *rows, TableRows *source);

/* Visit those rows until "visit" returns false: straight from the rows plan, or as collected. */
extern void rows_scan(TableRows *rows, RowVisitor visit, void *arg);
extern void rows_visit_matches(TableRows *rows, RowVisitor visit, void *arg);

/* Visit them in any order, and collect them in the same pass.  "visit" must return true. */
extern void rows_visit_all_matches(TableRows *rows, RowVisitor visit, void *arg);

#endif
