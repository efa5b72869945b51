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
#include "common/hashfn.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/resowner.h"

#include "executor/read_ahead.h"
#include "executor/scan_batcher.h"
#include "parallel/parallel_search.h"

/* A deeper search is batched once at least one query in this many has needed it. */
#define DEEP_BATCH_RATIO 4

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
} Window;

typedef struct GroupKey
{
	uint32 hash;
	int shared_length; /* the prefix that stands for the shared conditions */
	int length;
	char *image;
} GroupKey;

struct Batcher
{
	ScanPlan *plan;
	TableSearch *search;
	ExprContext *context;
	ExprState *query;
	ExprState *gates;
	MemoryContext scratch;
	Window windows[MAX_DEPTHS];

	ReadAhead *ahead;			/* or NULL: each query is searched alone */
	Bitmapset *vector_params;	/* in the query vector */
	Bitmapset *option_params;	/* equal within a group, beside those of the shared conditions */
	Bitmapset *indirect_params; /* read by the scan, but not from the outer row */
	int64 batch_seen;			/* the buffer's filling when a query was last started */
	bool grouped;
	GroupKey *keys;
	MemoryContext keys_context;

	/* The batch being formed or searched. */
	int count;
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
attach(Batcher *batcher, EState *estate)
{
	ScanPlan *plan = batcher->plan;
	Bitmapset *pair_params = scan_plan_add_params(NULL, (Node *) plan->query_quals);
	Bitmapset *group_params;
	Bitmapset *all;
	ListCell *cell;

	foreach (cell, batcher->search->rows->query_subplans)
		pair_params = bms_add_members(pair_params,
									  lfirst_node(SubPlanState, cell)->planstate->plan->extParam);
	batcher->vector_params = scan_plan_add_params(NULL, (Node *) plan->query);
	batcher->option_params = scan_plan_add_params(NULL, (Node *) plan->limit);
	foreach (cell, plan->range_quals)
		batcher->option_params =
			scan_plan_add_params(batcher->option_params, lsecond(lfirst_node(OpExpr, cell)->args));
	if (plan->facts.query_quals_can_fail && !plan->facts.runs_for_every_row)
		batcher->option_params = bms_add_members(batcher->option_params, pair_params);
	group_params = bms_union(batcher->option_params, batcher->search->rows->shared_params);
	all = bms_union(bms_union(group_params, pair_params), batcher->vector_params);
	all = scan_plan_add_params(all, (Node *) plan->gating_quals);

	batcher->ahead = read_ahead_attach(estate, plan->facts.read_ahead_param, all);
	if (batcher->ahead == NULL || !bms_overlap(all, batcher->ahead->params) ||
		reads_outer_row_indirectly(batcher, estate, all))
	{
		batcher->ahead = NULL;
		plan->facts.batching = bms_is_empty(all) ? BATCHING_NEEDLESS : BATCHING_INDIRECT;
		return;
	}
	batcher->indirect_params = bms_difference(all, batcher->ahead->params);
	batcher->grouped = bms_overlap(group_params, batcher->ahead->params);
	batcher->gates = ExecInitQual(plan->gating_quals, batcher->search->rows->node);
	batcher->keys_context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf keys", ALLOCSET_DEFAULT_SIZES);
}

Batcher *
batcher_begin(ScanPlan *plan, TableSearch *search)
{
	Batcher *batcher = palloc0(sizeof(Batcher));
	PlanState *node = search->rows->node;

	batcher->plan = plan;
	batcher->search = search;
	batcher->context = CreateExprContext(node->state);
	batcher->query = ExecInitExpr(plan->query, node);
	batcher->scratch =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf queries", ALLOCSET_DEFAULT_SIZES);
	if (plan->facts.batching == BATCHING_ON)
		attach(batcher, node->state);
	return batcher;
}

void
batcher_rescan(Batcher *batcher, const Bitmapset *changed)
{
	TableRows *rows = batcher->search->rows;
	ReadAhead *ahead = batcher->ahead;

	if (ahead != NULL && !bms_overlap(changed, batcher->indirect_params))
		return;

	/* Between the rows of one buffer, such a change would undo every batch. */
	if (ahead != NULL && ahead->batch == batcher->batch_seen)
	{
		batcher->ahead = NULL;
		batcher->plan->facts.batching = BATCHING_INDIRECT;
	}
	if (batcher->plan->facts.volatile_filter || bms_overlap(changed, rows->shared_params))
		rows_forget(rows);
}

static void
make_keys(Batcher *batcher)
{
	ReadAhead *ahead = batcher->ahead;
	MemoryContext caller;
	StringInfoData image;

	MemoryContextReset(batcher->keys_context);
	caller = MemoryContextSwitchTo(batcher->keys_context);
	batcher->keys = palloc(ahead->count * sizeof(GroupKey));
	initStringInfo(&image);
	for (int row = 0; row < ahead->count; row++)
	{
		GroupKey *key = &batcher->keys[row];

		resetStringInfo(&image);
		read_ahead_image(ahead, row, batcher->search->rows->shared_params, &image);
		key->shared_length = image.len;
		read_ahead_image(ahead, row, batcher->option_params, &image);
		key->length = image.len;
		key->image = memcpy(palloc(image.len), image.data, image.len);
		key->hash = hash_bytes((unsigned char *) image.data, image.len);
	}
	MemoryContextSwitchTo(caller);
}

void
batcher_start_query(Batcher *batcher)
{
	ReadAhead *ahead = batcher->ahead;

	if (ahead == NULL)
		return;
	if (batcher->grouped)
	{
		GroupKey *key;

		if (batcher->batch_seen != ahead->batch)
			make_keys(batcher);
		key = &batcher->keys[ahead->current];
		if (key->shared_length > 0)
			rows_switch_group(batcher->search->rows, key->image, key->shared_length);
	}
	batcher->batch_seen = ahead->batch;
}

void
batcher_read_query(Batcher *batcher, Vectors *query)
{
	const Space *space = batcher->search->space;
	bool isnull;
	Datum value = ExecEvalExpr(batcher->query, batcher->context, &isnull);

	*query = (Vectors){0};
	if (!isnull)
		space_read_query(space, value, space->type, query);
}

static bool
in_same_group(const Batcher *batcher, int a, int b)
{
	const GroupKey *keys = batcher->keys;

	return !batcher->grouped || (keys[a].hash == keys[b].hash && keys[a].length == keys[b].length &&
								 memcmp(keys[a].image, keys[b].image, keys[a].length) == 0);
}

/* Empty the window, and let it start at "row" and span as many rows as memory allows. */
static void
move_window(Batcher *batcher, int depth, int row, const Vectors *query, const MicroBatch *wanted)
{
	Window *window = &batcher->windows[depth];
	TableSearch *search = batcher->search;
	int size = 1;

	if (batcher->ahead != NULL)
	{
		MicroBatch like = *wanted;
		Size kept = table_search_answer_bytes(search, like.k) * search->facts->tables;

		like.queries = query;
		like.count = 1;
		size = parallel_batch_size(search, &like, batcher->ahead->count - row, kept,
								   budget_bytes(BUDGET_QUERIES) >> depth);
	}
	if (window->context == NULL)
		window->context = AllocSetContextCreate(search->rows->node->state->es_query_cxt,
												"batchivf answers", ALLOCSET_DEFAULT_SIZES);
	MemoryContextReset(window->context);
	window->batch = batcher->batch_seen;
	window->first = row;
	window->end = row + size;
	window->answers = MemoryContextAlloc(window->context, size * sizeof(Answer));
	window->searched = MemoryContextAllocZero(window->context, size * sizeof(bool));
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

	for (; batcher->next_row < window->end; batcher->next_row++)
	{
		int row = batcher->next_row;
		Vectors *query = &batcher->queries[batcher->count];

		if (window->searched[row - window->first] || !in_same_group(batcher, ahead->current, row))
			continue;
		CHECK_FOR_INTERRUPTS();
		read_ahead_select(ahead, row);
		if (!ExecQualAndReset(batcher->gates, batcher->context))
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
		batcher->next_row++;
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	CurrentResourceOwner = owner;
}

/* An InitPlan runs when it is first read, and its plan could not survive a failed subtransaction.
 */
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

	batcher->next_row = ahead->current + 1;
	if (!IsInParallelMode() && !may_start_init_plan(batcher))
		while (batcher->next_row < window->end)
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
	rows_switch_query(batcher->search->rows, batcher->ahead->params);
}

/* Search the current query, in the window's row "row", and whichever others can go with it. */
static void
search_group(Batcher *batcher, int depth, int row, const Vectors *query, MicroBatch batch)
{
	Window *window = &batcher->windows[depth];
	Answer *answers;

	batcher->queries = palloc((window->end - row) * sizeof(Vectors));
	batcher->members = palloc((window->end - row) * sizeof(int));
	batcher->members[0] = row;
	batcher->queries[0] = *query;
	batcher->count = 1;
	if (batcher->ahead != NULL &&
		window->requests * DEEP_BATCH_RATIO >= batcher->windows[0].requests)
	{
		add_later_queries(batcher, window);
		batch.select_query = batcher->plan->query_quals != NIL ? select_member : NULL;
		batch.select_arg = batcher;
	}
	batch.queries = batcher->queries;
	batch.count = batcher->count;

	MemoryContextSwitchTo(window->context);
	answers = parallel_search(batcher->search, &batch);
	if (batch.select_query != NULL)
		select_member(batcher, 0);
	for (int i = 0; i < batch.count; i++)
	{
		window->answers[batcher->members[i] - window->first] = answers[i];
		window->searched[batcher->members[i] - window->first] = true;
	}
}

Answer
batcher_answer(Batcher *batcher, int depth, const MicroBatch *wanted)
{
	Window *window = &batcher->windows[depth];
	int row = batcher->ahead != NULL ? batcher->ahead->current : 0;
	bool in_window = batcher->ahead != NULL && window->batch == batcher->batch_seen &&
					 row >= window->first && row < window->end;
	MemoryContext caller;
	Vectors query;

	window->requests++;
	if (in_window && row + 1 < window->end && window->searched[row + 1 - window->first])
		table_search_prefetch(&window->answers[row + 1 - window->first]);
	if (in_window && window->searched[row - window->first])
		return window->answers[row - window->first];

	caller = MemoryContextSwitchTo(batcher->scratch);
	batcher_read_query(batcher, &query);
	if (query.count > 0)
	{
		if (!in_window)
			move_window(batcher, depth, row, &query, wanted);
		search_group(batcher, depth, row, &query, *wanted);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextReset(batcher->scratch);
	return query.count > 0 ? window->answers[row - window->first] : (Answer){0};
}
