/*
 * scan_batcher.c
 *	  Forms micro-batches from the rows that a BatchIvfReadAhead has buffered.
 *
 * Nothing is searched until the join asks for it.  Then the current row's query
 * goes together with those of the later rows in its group: the rows that have
 * the same values for the shared conditions, the LIMIT and the distance bounds.
 * So what is shared is evaluated under the parameters as the join has set them,
 * and a partition that run-time pruning skips for a group never searches it.
 *
 * An answer belongs to a position in the buffer, never to a count of rescans,
 * since Memoize and pruning skip some.  It is dropped when any parameter changes
 * that does not come straight from the outer row.
 *
 * The rule of reading ahead: work for a later outer row is done early only if
 * nobody could tell.
 *
 * 1. It sees that row's value of everything that depends on the outer row.  We
 *    can set only the parameters that the join sets, so a scan that reads an
 *    InitPlan over them is not batched (reads_outer_row_indirectly).
 * 2. It has no effects: the planner batches nothing that is volatile.
 * 3. It raises no error, since the join may never start the scan for that row.
 *    The query vector and the gating conditions are evaluated in a
 *    subtransaction, and a row that fails waits for its turn (add_later_queries).
 *    Conditions on pairs of query and row cannot be, since the search holds pins.
 *    If they can fail, either the join is certain to test them anyway, or only
 *    rows with the current row's values for them go together (attach).
 */
#include "postgres.h"

#include "access/xact.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/resowner.h"

#include "executor/formula.h"
#include "executor/read_ahead.h"
#include "executor/scan_batcher.h"
#include "parallel/group_search.h"
#include "parallel/parallel_search.h"

/* A deeper search is batched once at least one query in this many has needed it. */
#define DEEP_BATCH_RATIO 4

/* See batch_capacity; judgements. */
#define FIRST_GUESS 16
#define GUESS_GROWTH 8

/* The answers at one depth for the buffer's rows first .. end - 1. */
typedef struct Window
{
	MemoryContext context;
	int64 batch;
	int first;
	int end;
	Answer *answers;
	bool *searched;
	int64 requests;
	int64 most_exact_k;
	int most_rows; /* that it may span, once answers of unknown size have filled it; else 0 */
} Window;

struct Batcher
{
	ScanPlan *plan;
	BatchTarget target;
	ExprContext *context;
	ExprState *query;
	ExprState *gates;
	MemoryContext scratch;
	Window first_windows[MAX_DEPTHS]; /* by depth, for step 0 */
	List *later_windows;			  /* such an array for each later step */
	Window *windows;				  /* the current step's */
	int step;

	ReadAhead *ahead;			/* or NULL: each query is searched alone */
	Bitmapset *vector_params;	/* in the query vector */
	Bitmapset *indirect_params; /* read by the scan, but not from the outer row */
	int64 batch_seen;			/* the buffer's filling when a query was last started */
	int64 searched;				/* queries, at depth 0 */

	GroupingParams *group_params;  /* those that a group's rows have in common; or NULL */
	GroupingParams *shared_params; /* those among them that the shared conditions read; or NULL */
	int *next_in_group;			   /* for each of the buffer's rows */
	StringInfoData image;

	/* The batch being formed or searched. */
	int count;
	int capacity;
	Vectors *queries;
	int *members; /* the buffer's row for each query */
	int next_row; /* the next that may join it */
};

/* Is any of these parameters the result of an InitPlan that depends on the outer row? */
static bool
reads_outer_row_indirectly(const Batcher *batcher, const EState *estate, const Bitmapset *params)
{
	ListCell *param;
	ListCell *plan_id;

	check_stack_depth();
	forboth (param, batcher->plan->init_params, plan_id, batcher->plan->init_plans)
	{
		const Plan *init_plan = list_nth(estate->es_plannedstmt->subplans, lfirst_int(plan_id) - 1);

		if (init_plan != NULL && bms_is_member(lfirst_int(param), params) &&
			(bms_overlap(init_plan->extParam, batcher->ahead->params) ||
			 reads_outer_row_indirectly(batcher, estate, init_plan->extParam)))
			return true;
	}
	return false;
}

static void
attach(void *arg)
{
	Batcher *batcher = arg;
	EState *estate = batcher->target.node->state;
	ScanPlan *plan = batcher->plan;
	TableRows *rows = batcher->target.rows;
	const Bitmapset *pair_params = rows != NULL ? rows->query_params : NULL;
	Bitmapset *group_params = scan_plan_add_params(NULL, (Node *) plan->limit);
	Bitmapset *all;

	batcher->vector_params = scan_plan_add_params(NULL, (Node *) plan->query);
	group_params = scan_plan_add_params(
		group_params,
		formula_detach((Node *) list_make2(plan->range_quals, plan->groups), plan->distance));
	if (plan->facts.query_quals_can_fail && !plan->facts.runs_for_every_row)
		group_params = bms_add_members(group_params, pair_params);
	group_params = bms_union(group_params, batcher->target.shared_params);
	all = bms_union(bms_union(group_params, pair_params), batcher->vector_params);
	all = scan_plan_add_params(all, (Node *) plan->gating_quals);

	batcher->ahead = read_ahead_attach(estate, plan->facts.read_ahead_param, all);
	if (!bms_overlap(all, batcher->ahead->params) ||
		reads_outer_row_indirectly(batcher, estate, all))
	{
		batcher->ahead = NULL;
		plan->facts.batching = bms_is_empty(all) ? BATCHING_NEEDLESS : BATCHING_INDIRECT;
		return;
	}
	batcher->indirect_params = bms_difference(all, batcher->ahead->params);
	batcher->group_params =
		grouping_params(estate, bms_intersect(group_params, batcher->ahead->params));
	if (rows != NULL)
		batcher->shared_params =
			grouping_params(estate, bms_intersect(rows->shared_params, batcher->ahead->params));
	batcher->gates = ExecInitQual(plan->gating_quals, batcher->target.node);
	initStringInfo(&batcher->image);
}

Batcher *
batcher_begin_for(ScanPlan *plan, BatchTarget target)
{
	Batcher *batcher = palloc0(sizeof(Batcher));
	PlanState *node = target.node;

	batcher->plan = plan;
	batcher->target = target;
	batcher->windows = batcher->first_windows;
	batcher->context = CreateExprContext(node->state);
	batcher->query = ExecInitExpr(plan->query, node);
	batcher->scratch =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf queries", ALLOCSET_DEFAULT_SIZES);
	if (plan->facts.batching == BATCHING_ON)
		read_ahead_await(node->state, plan->facts.read_ahead_param, attach, batcher);
	return batcher;
}

static int
table_batch_size(void *arg, const MicroBatch *like, int most, Size budget)
{
	TableSearch *search = arg;
	Size kept = table_search_answer_bytes(search, like->k) * search->facts->tables;

	return parallel_batch_size(search, like, most, kept, budget);
}

static Answer *
search_table(void *search, const MicroBatch *batch)
{
	return group_search(search, batch);
}

Batcher *
batcher_begin(ScanPlan *plan, TableSearch *search)
{
	TableRows *rows = search->rows;

	return batcher_begin_for(plan, (BatchTarget){rows->node, search->space, rows->shared_params,
												 rows, table_batch_size, search_table, search});
}

void
batcher_rescan(Batcher *batcher, const Bitmapset *changed)
{
	TableRows *rows = batcher->target.rows;
	ReadAhead *ahead = batcher->ahead;

	/* A join that reads a scan again must get the same rows, so a lone query keeps its answer. */
	if (ahead == NULL && (changed != NULL || batcher->plan->facts.volatile_filter))
		batcher->batch_seen++;
	if (ahead != NULL && !bms_overlap(changed, batcher->indirect_params))
		return;

	/* Between the rows of one buffer, such a change would undo every batch. */
	if (ahead != NULL && ahead->batch == batcher->batch_seen)
	{
		batcher->ahead = NULL;
		batcher->batch_seen++;
		batcher->plan->facts.batching = BATCHING_INDIRECT;
	}
	if (rows != NULL &&
		(batcher->plan->facts.volatile_filter || bms_overlap(changed, rows->shared_params)))
		rows_forget(rows);
}

static void
select_row(void *ahead, int row)
{
	read_ahead_select(ahead, row);
}

void
batcher_start_query(Batcher *batcher)
{
	ReadAhead *ahead = batcher->ahead;

	if (ahead == NULL)
		return;
	read_ahead_start_query(ahead);
	if (batcher->batch_seen != ahead->batch)
	{
		MemoryContext caller = MemoryContextSwitchTo(GetMemoryChunkContext(batcher));

		if (batcher->next_in_group != NULL)
			pfree(batcher->next_in_group);
		batcher->next_in_group =
			query_groups_link(batcher->group_params, ahead->count, select_row, ahead);
		read_ahead_select(ahead, ahead->current);
		batcher->batch_seen = ahead->batch;
		MemoryContextSwitchTo(caller);
	}
	if (batcher->shared_params != NULL)
	{
		resetStringInfo(&batcher->image);
		grouping_image(batcher->shared_params, &batcher->image);
		rows_switch_group(batcher->target.rows, batcher->image.data, batcher->image.len);
	}
}

void
batcher_switch_step(Batcher *batcher, int step)
{
	MemoryContext caller = MemoryContextSwitchTo(GetMemoryChunkContext(batcher));

	while (list_length(batcher->later_windows) < step)
		batcher->later_windows =
			lappend(batcher->later_windows, palloc0(sizeof(batcher->first_windows)));
	batcher->step = step;
	batcher->windows =
		step > 0 ? list_nth(batcher->later_windows, step - 1) : batcher->first_windows;
	MemoryContextSwitchTo(caller);
}

void
batcher_read_query(Batcher *batcher, Vectors *query)
{
	const Space *space = batcher->target.space;
	bool isnull;
	Datum value = ExecEvalExpr(batcher->query, batcher->context, &isnull);

	*query = (Vectors){0};
	if (!isnull)
		space_read_query(space, value, space->type, query);
}

/* Each step, and each depth in use, gets half the memory of the one before.  Shards skip depths. */
static Size
window_budget(const Batcher *batcher, int depth)
{
	Size budget = budget_bytes(BUDGET_QUERIES) >> batcher->step;

	for (int earlier = 0; earlier < depth; earlier++)
		if (batcher->windows[earlier].context != NULL)
			budget /= 2;
	return budget;
}

/* Empty the window, and let it start at "row" and span as many rows as memory allows. */
static void
move_window(Batcher *batcher, int depth, int row, const Vectors *query, const MicroBatch *wanted)
{
	Window *window = &batcher->windows[depth];
	const BatchTarget *target = &batcher->target;
	int size = 1;

	if (batcher->ahead != NULL)
	{
		MicroBatch like = *wanted;
		int most = batcher->ahead->count - row;

		if (window->most_rows > 0)
			most = Min(most, window->most_rows);
		like.queries = query;
		like.count = 1;
		size = target->batch_size(target->arg, &like, most, window_budget(batcher, depth));
	}
	if (window->context == NULL)
		window->context = AllocSetContextCreate(target->node->state->es_query_cxt,
												"batchivf answers", ALLOCSET_DEFAULT_SIZES);
	MemoryContextReset(window->context);
	window->batch = batcher->batch_seen;
	window->first = row;
	window->end = row + size;
	window->most_exact_k = batcher->ahead == NULL ? PG_INT64_MAX
												  : (int64) (window_budget(batcher, depth) /
															 Max(batcher->plan->facts.tables, 1) /
															 size / (2 * sizeof(Neighbor)));
	window->answers = MemoryContextAlloc(window->context, size * sizeof(Answer));
	window->searched = MemoryContextAllocZero(window->context, size * sizeof(bool));
}

static bool
has_room(const Batcher *batcher, const Window *window)
{
	return batcher->next_row < window->end && batcher->count < batcher->capacity;
}

/*
 * Add to the batch the queries of the current row's group, from next_row on.
 * Leave out those that a gating condition stops, and those of another length,
 * whose error must wait for their turn.
 */
static void
add_queries(Batcher *batcher, const Window *window)
{
	ReadAhead *ahead = batcher->ahead;

	for (; has_room(batcher, window); batcher->next_row = batcher->next_in_group[batcher->next_row])
	{
		int row = batcher->next_row;
		Vectors *query = &batcher->queries[batcher->count];

		if (window->searched[row - window->first])
			continue;
		CHECK_FOR_INTERRUPTS();
		read_ahead_select(ahead, row);
		if (!read_ahead_may_need(ahead, row) || !ExecQualAndReset(batcher->gates, batcher->context))
			continue;
		batcher_read_query(batcher, query);
		if (query->count > 0 && query->dims == batcher->queries[0].dims)
			batcher->members[batcher->count++] = row;
	}
}

/* The same, but an error that a row's values cause only stops it, just past that row. */
static void
try_to_add_queries(Batcher *batcher, const Window *window)
{
	MemoryContext caller = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;

	BeginInternalSubTransaction(NULL);
	MemoryContextSwitchTo(caller);
	PG_TRY();
	{
		add_queries(batcher, window);
		ReleaseCurrentSubTransaction();
	}
	PG_CATCH();
	{
		ErrorData *error;
		int category;

		MemoryContextSwitchTo(caller);
		error = CopyErrorData();
		FlushErrorState();
		RollbackAndReleaseCurrentSubTransaction();
		category = ERRCODE_TO_CATEGORY(error->sqlerrcode);
		if (category == ERRCODE_OPERATOR_INTERVENTION || category == ERRCODE_TRANSACTION_ROLLBACK)
			ReThrowError(error);
		FreeErrorData(error);
		batcher->next_row = batcher->next_in_group[batcher->next_row];
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	CurrentResourceOwner = owner;
}

/* An InitPlan runs when first read, and its plan could not survive a failed subtransaction. */
static bool
may_start_init_plan(const Batcher *batcher)
{
	for (int param = -1; (param = bms_next_member(batcher->vector_params, param)) >= 0;)
		if (batcher->context->ecxt_param_exec_vals[param].execPlan != NULL)
			return true;
	return false;
}

/* Parallel mode allows no subtransaction, so there only errors that are due anyway are risked. */
static void
add_later_queries(Batcher *batcher, const Window *window)
{
	ReadAhead *ahead = batcher->ahead;

	batcher->next_row = batcher->next_in_group[ahead->current];
	if (!IsInParallelMode() && !may_start_init_plan(batcher))
		while (has_room(batcher, window))
			try_to_add_queries(batcher, window);
	else if (batcher->plan->facts.runs_for_every_row)
		add_queries(batcher, window);
	read_ahead_select(ahead, ahead->current);
}

static void
select_member(void *arg, int query)
{
	Batcher *batcher = arg;

	read_ahead_select(batcher->ahead, batcher->members[query]);
	rows_switch_query(batcher->target.rows, batcher->ahead->params);
}

/*
 * How many queries to search at once.  If the join may skip this scan for some
 * rows, that grows only while at least half of the answers are asked for.
 */
static int
batch_capacity(const Batcher *batcher, const Window *window)
{
	int64 most = PG_INT32_MAX;
	int count = 1;

	if (batcher->ahead == NULL ||
		window->requests * DEEP_BATCH_RATIO < batcher->first_windows[0].requests)
		return 1;
	if (!batcher->plan->facts.runs_for_every_row)
		most = FIRST_GUESS +
			   GUESS_GROWTH * (2 * batcher->first_windows[0].requests - batcher->searched);
	for (int row = batcher->next_in_group[batcher->ahead->current];
		 row < window->end && count < most; row = batcher->next_in_group[row])
		count++;
	return count;
}

/* Search the current query, in the window's row "row", and whichever others can go with it. */
static void
search_group(Batcher *batcher, int depth, int row, const Vectors *query, MicroBatch batch)
{
	Window *window = &batcher->windows[depth];
	Answer *answers;

	batcher->capacity = batch_capacity(batcher, window);
	batcher->queries = palloc(batcher->capacity * sizeof(Vectors));
	batcher->members = palloc(batcher->capacity * sizeof(int));
	batcher->members[0] = row;
	batcher->queries[0] = *query;
	batcher->count = 1;
	if (batcher->capacity > 1)
	{
		add_later_queries(batcher, window);
		batch.select_query = batcher->plan->query_quals != NIL ? select_member : NULL;
		batch.select_arg = batcher;
	}
	batch.queries = batcher->queries;
	batch.count = batcher->count;

	MemoryContextSwitchTo(window->context);
	answers = batcher->target.search(batcher->target.arg, &batch);
	if (batch.select_query != NULL)
		select_member(batcher, 0);
	for (int i = 0; i < batch.count; i++)
	{
		if (answers[i].count == ANSWER_POSTPONED)
		{
			window->end = batcher->members[i];
			break;
		}
		batcher->searched += window == batcher->first_windows;
		window->answers[batcher->members[i] - window->first] = answers[i];
		window->searched[batcher->members[i] - window->first] = true;
	}
}

/* Answers of unknown size, for one group after another, can outgrow the window's memory. */
static bool
shrink_if_full(const Batcher *batcher, Window *window)
{
	if (MemoryContextMemAllocated(window->context, true) * batcher->plan->facts.tables <=
		budget_bytes(BUDGET_QUERIES))
		return false;
	window->most_rows = (window->end - window->first) / 4 + 1;
	return true;
}

static void
fit_exact_k(const Window *window, MicroBatch *wanted)
{
	if (wanted->exact_k > wanted->k)
		wanted->exact_k = Max(Min(wanted->exact_k, window->most_exact_k), wanted->k + 1);
}

Answer
batcher_answer(Batcher *batcher, int depth, MicroBatch *wanted)
{
	Window *window = &batcher->windows[depth];
	int row = batcher->ahead != NULL ? batcher->ahead->current : 0;
	bool in_window =
		window->batch == batcher->batch_seen && row >= window->first && row < window->end;
	MemoryContext caller;
	Vectors query;

	window->requests++;
	if (in_window && row + 1 < window->end && window->searched[row + 1 - window->first])
		table_search_prefetch(&window->answers[row + 1 - window->first]);
	if (in_window && window->searched[row - window->first])
	{
		fit_exact_k(window, wanted);
		return window->answers[row - window->first];
	}

	caller = MemoryContextSwitchTo(batcher->scratch);
	batcher_read_query(batcher, &query);
	if (query.count > 0)
	{
		if (!in_window && window->most_rows > 0 && window->most_rows < PG_INT32_MAX / 2)
			window->most_rows += window->most_rows / 4 + 1;
		if (!in_window || (wanted->k == SEARCH_ALL_ROWS && shrink_if_full(batcher, window)))
			move_window(batcher, depth, row, &query, wanted);
		fit_exact_k(window, wanted);
		search_group(batcher, depth, row, &query, *wanted);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextReset(batcher->scratch);
	return query.count > 0 ? window->answers[row - window->first] : (Answer){0};
}
