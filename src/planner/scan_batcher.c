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
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "executor/executor.h"
#include "executor/nodeSubplan.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "planner/parallel_search.h"
#include "planner/read_ahead.h"
#include "planner/scan_batcher.h"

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
	Bitmapset *own_params;		/* read anew for each query of a batch */
	Bitmapset *option_params;	/* in the LIMIT and the distance bounds */
	Bitmapset *indirect_params; /* read by the scan, but not from the outer row */
	int64 batch_seen;			/* the buffer's filling when a query was last started */
	bool grouped;
	GroupKey *keys;
	MemoryContext keys_context;
	int *members; /* the buffer's row for each query of the batch being searched */
};

static void
attach(Batcher *batcher, EState *estate)
{
	ScanPlan *plan = batcher->plan;
	List *own = list_make3(plan->query, plan->query_quals, plan->gating_quals);
	Bitmapset *group_params;
	Bitmapset *all;
	ListCell *cell;

	batcher->own_params = scan_plan_add_params(NULL, (Node *) own);
	foreach (cell, batcher->search->rows->query_subplans)
		batcher->own_params = bms_add_members(
			batcher->own_params, lfirst_node(SubPlanState, cell)->planstate->plan->extParam);
	batcher->option_params = scan_plan_add_params(NULL, (Node *) plan->limit);
	foreach (cell, plan->range_quals)
		batcher->option_params =
			scan_plan_add_params(batcher->option_params, lsecond(lfirst_node(OpExpr, cell)->args));
	group_params = bms_union(batcher->option_params, batcher->search->rows->shared_params);
	all = bms_union(group_params, batcher->own_params);

	batcher->ahead = read_ahead_attach(estate, plan->facts.read_ahead_param, all);
	if (batcher->ahead == NULL || !bms_overlap(all, batcher->ahead->params))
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
move_window(Batcher *batcher, int depth, int row, const Vectors *query, int64 k)
{
	Window *window = &batcher->windows[depth];
	TableSearch *search = batcher->search;
	int size = 1;

	if (batcher->ahead != NULL)
	{
		Size budget = settings_batch_memory() / 2 >> depth;
		Size kept = table_search_answer_bytes(search, k) * search->facts->tables;
		Size each = table_search_working_bytes(search, query, k) + kept;
		int available = batcher->ahead->count - row;
		int in_parallel = parallel_batch_size(search, query, k, available, kept, budget);

		size = (int) Min(Max(budget / each, 1), (Size) available);
		size = Max(size, in_parallel);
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
 * Add the later queries of the current row's group to the batch, which has the
 * current one.  Leave out those that the scan might never be started for, and
 * those of another length: an error must wait until their turn.
 */
static int
add_later_queries(Batcher *batcher, const Window *window, Vectors *queries)
{
	ReadAhead *ahead = batcher->ahead;
	int count = 1;

	/* An InitPlan runs when it is first read, which must not be under another row's parameters. */
	ExecSetParamPlanMulti(batcher->own_params, batcher->context);

	for (int row = ahead->current + 1; row < window->end; row++)
	{
		if (window->searched[row - window->first] || !in_same_group(batcher, ahead->current, row))
			continue;
		CHECK_FOR_INTERRUPTS();
		read_ahead_select(ahead, row);
		if (!ExecQualAndReset(batcher->gates, batcher->context))
			continue;
		batcher_read_query(batcher, &queries[count]);
		if (queries[count].count > 0 && queries[count].dims == queries[0].dims)
			batcher->members[count++] = row;
	}
	read_ahead_select(ahead, ahead->current);
	return count;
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
	Vectors *queries = palloc((window->end - row) * sizeof(Vectors));
	Answer *answers;

	batcher->members = palloc((window->end - row) * sizeof(int));
	batcher->members[0] = row;
	queries[0] = *query;
	batch.queries = queries;
	batch.count = 1;
	if (batcher->ahead != NULL &&
		window->requests * DEEP_BATCH_RATIO >= batcher->windows[0].requests)
	{
		batch.count = add_later_queries(batcher, window, queries);
		batch.select_query = batcher->plan->query_quals != NIL ? select_member : NULL;
		batch.select_arg = batcher;
	}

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
			move_window(batcher, depth, row, &query, wanted->k);
		search_group(batcher, depth, row, &query, *wanted);
	}
	MemoryContextSwitchTo(caller);
	MemoryContextReset(batcher->scratch);
	return query.count > 0 ? window->answers[row - window->first] : (Answer){0};
}
