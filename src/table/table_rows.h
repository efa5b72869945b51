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
#include "table/scan_plan.h"
#include "types/space.h"
#include "work/read_queue.h"

/*
 * What is known of the shared conditions, for one set of values of the
 * parameters in them.  Any of the sets may be partial or, for lack of memory, absent.
 */
typedef struct QualCache
{
	RowSet *passed;
	RowSet *refused;
	double tested; /* rows tested one at a time */
	double dead;   /* of those, the ones that were not visible */

	double sampled_selectivity;		   /* or 0 */
	const struct Selection *selection; /* once index_quals_select has made it */

	bool collected;			  /* the rows plan has run to its end, or to that of the memory */
	int64 match_count;		  /* what it found; a lower bound if both of these are NULL */
	ItemPointerData *matches; /* all of them, sorted */
	RowSet *mask;			  /* all of them */

	bool all_have_distance; /* known of every match */

	/* For thresholds: what their plain scans have read, and the matches that may give NaN. */
	double rows_scanned;
	bool knows_odd_rows;
	int odd_count;
	ItemPointerData *odd_rows;
} QualCache;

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
	struct HTAB *groups; /* the QualCaches, by the values of shared_params */
	MemoryContext groups_context;

	Buffer buffer; /* pinned: the page last fetched from */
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
 * The second gives up, and returns false, once it has found more than "most".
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

#endif
