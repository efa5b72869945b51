/*
 * shard_set.c
 *	  Sends the batcher's micro-batches to the shards, and judges their answers.
 *
 * A remote row has no id, so a scan cannot go on from one answer to a deeper one
 * as scan_stream.c does.  Instead no row is returned until an answer is known to
 * hold all that the LIMIT needs.  Where none does, as for a NULL query, the scans
 * run postgres_fdw's ordinary plan.  The nodes above sort either way.
 *
 * A search leaves out the rows whose distance is NULL or NaN.  They count only
 * if the shards together come back short, and then few rows pass the filter, so
 * all of those are fetched, once for the micro-batch, and measured here.
 */
#include "postgres.h"

#include <math.h>

#include "executor/executor.h"
#include "miscadmin.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"

#include "compat.h"
#include "executor/scan_batcher.h"
#include "executor/scan_ranking.h"
#include "shard/shard_run.h"
#include "shard/shard_set.h"

/* A deeper search is for this many doublings more. */
#define DEPTH_DOUBLINGS 2

/* The most rows without a distance that are kept for a micro-batch, on each shard; a judgement. */
#define MOST_UNRANKED 1000

/* Fetching FEW_ROWS costs about as much as a remote call for FEW_QUERIES; judgements. */
#define FEW_ROWS 64
#define FEW_QUERIES 4

typedef enum Verdict
{
	VERDICT_ENOUGH,
	VERDICT_DEEPER,
	VERDICT_ORDINARY_PLAN
} Verdict;

/* One member's part of an answer. */
typedef struct Tally
{
	int64 found;
	int64 passed;
	double at_limit; /* the distance of the last row within the LIMIT */
	double furthest;
} Tally;

struct ShardSet
{
	List *members;
	ScanPlan *plan; /* the first member's: the query, LIMIT and bounds are the same for all */
	const Space *space;
	ShardRequest request;
	SearchOptions options; /* as far as this server decides them */
	int margin;			   /* rows to ask for beyond the LIMIT */
	Size row_bytes;		   /* of a row from each member */
	Batcher *batcher;
	ExprContext *context;
	ExprState *limit;
	ExprState *page;
	Ranking *ranking;
	Tally *tallies;

	/* For each ShardStatement; NULL until it is first sent. */
	PlanState *plans[SHARD_STATEMENTS];
	ShardRun *runs[SHARD_STATEMENTS];

	/* See has_few_rows. */
	int64 trials_to_skip;
	int64 trial_interval;

	/* The current query. */
	bool started;
	Verdict verdict;
	int64 rows_wanted;
	MicroBatch wanted;
	Answer answer;
};

/* A plan that was cached before enable_indexscan was turned off must answer exactly too. */
ShardRequest
shard_set_request(const ScanPlan *plan)
{
	Tuning exact = {.names_target = true, .recall = 1};

	return (ShardRequest){plan->facts.metric, enable_indexscan ? (Tuning){0} : exact};
}

static void
plan_statement(ShardSet *set, ShardStatement statement)
{
	List *shards = NIL;
	ListCell *cell;

	foreach (cell, set->members)
	{
		ShardMember *member = lfirst(cell);
		Shard *shard = memcpy(palloc(sizeof(Shard)), &member->shard, sizeof(Shard));

		shard->fields = statement == SHARD_CHECK ? NIL : list_copy(shard->fields);
		if (statement == SHARD_CHECK)
			shard->filter = (ShardFilter){0};
		if (statement == SHARD_ROWS)
			lfirst(list_nth_cell(shard->fields, member->vector_field)) = shard->vector;
		shard_plan_statement(shard, statement, &set->request);
		if (statement != SHARD_CHECK && member->payload == NULL)
			member->payload = ExecInitExtraTupleSlot(
				set->context->ecxt_estate, ExecTypeFromTL(shard->scan->scan.plan.targetlist),
				&TTSOpsMinimalTuple);
		shards = lappend(shards, shard);
	}
	set->plans[statement] =
		ExecInitNode(shard_plan_append(shards, NULL), set->context->ecxt_estate, 0);
	set->runs[statement] = shard_run_begin(shards, set->request.metric, set->plans[statement]);
}

/* The array doubles. */
static void
append_row(Answer *answer, Neighbor row)
{
	if (answer->count == 0)
		answer->neighbors = palloc(sizeof(Neighbor));
	else if ((answer->count & (answer->count - 1)) == 0)
		answer->neighbors = repalloc_huge(answer->neighbors, 2 * answer->count * sizeof(Neighbor));
	answer->neighbors[answer->count++] = row;
}

/* Run the statement on these members at once, and add their rows to the batch's answers. */
static void
ask(ShardSet *set, ShardStatement statement, const Bitmapset *members, const MicroBatch *batch,
	Answer *answers)
{
	MemoryContext executor = set->context->ecxt_per_query_memory;
	MemoryContext caller;
	bool is_first = set->runs[statement] == NULL;
	TupleTableSlot *row;

	if (bms_is_empty(members))
		return;
	for (int i = -1; (i = bms_next_member(members, i)) >= 0;)
	{
		ShardMember *member = list_nth(set->members, i);

		member->calls[statement]++;
		member->queries += statement == SHARD_SEARCH ? batch->count : 0;
	}

	caller = MemoryContextSwitchTo(executor);
	if (is_first)
		plan_statement(set, statement);
	shard_run_set_batch(set->runs[statement], batch, members);
	if (!is_first)
		ExecReScan(set->plans[statement]);
	while (row = ExecProcNode(set->plans[statement]), !TupIsNull(row))
	{
		BatchChannel from;
		int number = shard_run_read_row(set->runs[statement], row, &from);

		MemoryContextSwitchTo(caller);
		append_row(&answers[from.query], (Neighbor){.distance = from.distance,
													.table = number,
													.payload = ExecCopySlotMinimalTuple(row)});
		MemoryContextSwitchTo(executor);
	}
	MemoryContextSwitchTo(caller);
}

/* The members that run-time pruning keeps for the current query, and so for its micro-batch. */
static Bitmapset *
unpruned_members(const ShardSet *set)
{
	PartitionPruneState *pruning = NULL;
	Bitmapset *subplans = NULL;
	Bitmapset *members = NULL;
	ListCell *cell;

	foreach (cell, set->members)
	{
		const ShardMember *member = lfirst(cell);

		if (member->pruning != NULL && member->pruning != pruning)
		{
			pruning = member->pruning;
			subplans = FIND_MATCHING_SUBPLANS(pruning);
		}
		if (member->pruning == NULL || bms_is_member(member->subplan, subplans))
			members = bms_add_member(members, member->number);
	}
	return members;
}

static Bitmapset *
with_ability(const ShardSet *set, const Bitmapset *members, ShardAbility ability)
{
	Bitmapset *found = NULL;

	for (int i = -1; (i = bms_next_member(members, i)) >= 0;)
		if (((ShardMember *) list_nth(set->members, i))->ability == ability)
			found = bms_add_member(found, i);
	return found;
}

/* A call that failed would end the transaction, so each statement first asks whether it can be
 * made. */
static Bitmapset *
members_to_search(ShardSet *set)
{
	Bitmapset *members = unpruned_members(set);
	Bitmapset *unchecked = with_ability(set, members, SHARD_UNCHECKED);
	Answer able = {0};

	ask(set, SHARD_CHECK, unchecked, &(MicroBatch){0}, &able);
	for (int i = -1; (i = bms_next_member(unchecked, i)) >= 0;)
		((ShardMember *) list_nth(set->members, i))->ability = SHARD_CANNOT_SEARCH;
	for (int64 i = 0; i < able.count; i++)
		((ShardMember *) list_nth(set->members, able.neighbors[i].table))->ability =
			SHARD_CAN_SEARCH;
	return with_ability(set, members, SHARD_CAN_SEARCH);
}

/* The rows that pass the filter.  If a member has more than "most", has_every_row is false. */
static Answer
fetch_rows(ShardSet *set, const Bitmapset *members, int64 most)
{
	Answer rows = {.has_every_row = true};

	ask(set, SHARD_ROWS, members, &(MicroBatch){.k = most + 1}, &rows);
	memset(set->tallies, 0, list_length(set->members) * sizeof(Tally));
	for (int64 i = 0; i < rows.count; i++)
		if (++set->tallies[rows.neighbors[i].table].found > most)
			rows.has_every_row = false;
	return rows;
}

/*
 * Where each query has a filter of its own that few rows pass, fetching those is
 * cheaper than a search.  So that is tried first, and ever more rarely if it fails.
 */
static bool
has_few_rows(ShardSet *set, const Bitmapset *members, const MicroBatch *batch, Answer *rows)
{
	if (batch->count > FEW_QUERIES || set->trials_to_skip-- > 0)
		return false;
	*rows = fetch_rows(set, members, FEW_ROWS);
	set->trial_interval = rows->has_every_row ? 0 : 4 * (set->trial_interval + 1);
	set->trials_to_skip = set->trial_interval;
	return rows->has_every_row;
}

/*
 * After a short answer, must the rows with no distance be looked for?  max_probes
 * allows fewer rows, and so does an upper bound that NaN meets, as "1 - d > 0.5".
 */
static bool
needs_unranked(const ShardSet *set)
{
	return set->ranking->trailing != 0 && set->options.max_probes == 0 &&
		   (set->ranking->range.high == INFINITY ||
			(set->options.recall >= 1 && set->space->metric != METRIC_L2 &&
			 !metric_is_direct(set->space->metric)));
}

static Answer *
search_shards(void *arg, const MicroBatch *batch)
{
	ShardSet *set = arg;
	Bitmapset *members = members_to_search(set);
	Answer *answers = palloc0(batch->count * sizeof(Answer));
	Answer rows = {0};
	bool are_few = has_few_rows(set, members, batch, &rows);
	bool fetched = are_few;
	MicroBatch part = *batch;

	for (int first = 0; first < batch->count && !are_few; first += part.count)
	{
		part.queries = batch->queries + first;
		part.count = shard_run_batch_size(part.queries, batch->count - first);
		ask(set, SHARD_SEARCH, members, &part, answers + first);
	}
	for (int i = 0; i < batch->count; i++)
	{
		if (!are_few && (answers[i].count >= batch->k || !needs_unranked(set)))
			continue;
		if (!fetched)
			rows = fetch_rows(set, members, batch->k + MOST_UNRANKED);
		fetched = true;
		if (rows.has_every_row)
			answers[i] = rows;
	}
	return answers;
}

static int
batch_size(void *arg, const MicroBatch *like, int most, Size budget)
{
	const ShardSet *set = arg;
	Size query = (Size) like->queries->count * like->queries->dims * sizeof(float);

	return (int) Min(most, Max(budget / (query + like->k * set->row_bytes), 1));
}

/* The plan's distance, of the vector in the scan tuple. */
static ExprState *
compile_distance(const ShardMember *member)
{
	Expr *distance = copyObject(member->plan.distance);
	Var *vector = linitial(pull_var_clause((Node *) distance, 0));

	vector->varno = INDEX_VAR;
	vector->varattno = (AttrNumber) (member->vector_field + 1);
	return ExecInitExpr(distance, &member->node->ps);
}

ShardSet *
shard_set_begin(List *members)
{
	ShardSet *set = palloc0(sizeof(ShardSet));
	ShardMember *first = linitial(members);
	PlanState *node = &first->node->ps;
	Bitmapset *filter_params = NULL;
	ListCell *cell;

	set->members = members;
	set->plan = &first->plan;
	set->space = space_for_type(set->plan->facts.type, set->plan->facts.metric);
	set->request = shard_set_request(set->plan);
	tuning_resolve(&set->request.tuning, 0, &set->options);
	set->margin = list_length(node->plan->qual) - list_length(set->plan->range_quals) +
				  (set->plan->facts.mode == SCAN_WITH_TIES);
	set->context = CreateExprContext(node->state);
	set->limit = ExecInitExpr(set->plan->limit, node);
	set->page = ExecInitExpr(set->plan->page, node);
	set->ranking = ranking_begin(set->plan, node);
	set->tallies = palloc(list_length(members) * sizeof(Tally));
	foreach (cell, members)
	{
		ShardMember *member = lfirst(cell);

		member->number = foreach_current_index(cell);
		member->distance = compile_distance(member);
		set->row_bytes += shard_plan_row_bytes(&member->shard);
		filter_params = scan_plan_add_params(filter_params, (Node *) member->shard.filter.sources);
	}
	set->trials_to_skip = filter_params != NULL ? 1 : PG_INT64_MAX;
	set->batcher = batcher_begin_for(set->plan, (BatchTarget){node, set->space, filter_params, NULL,
															  batch_size, search_shards, set});
	return set;
}

void
shard_set_rescan(ShardSet *set, const Bitmapset *changed)
{
	set->started = false;
	batcher_rescan(set->batcher, changed);
}

void
shard_set_end(ShardSet *set)
{
	for (ShardStatement statement = 0; statement < SHARD_STATEMENTS; statement++)
		ExecEndNode(set->plans[statement]);
}

bool
shard_set_load(ShardMember *member, const Answer *answer, const Neighbor *row)
{
	TupleTableSlot *slot = ExecClearTuple(member->node->ss_ScanTupleSlot);
	ExprContext *context = member->node->ps.ps_ExprContext;
	int fields = list_length(member->shard.fields);

	slot_getallattrs(ExecStoreMinimalTuple(row->payload, member->payload, false));
	memcpy(slot->tts_values, member->payload->tts_values, fields * sizeof(Datum));
	memcpy(slot->tts_isnull, member->payload->tts_isnull, fields * sizeof(bool));
	slot->tts_values[fields] = Float8GetDatum(row->distance);
	slot->tts_isnull[fields] = false;
	ResetExprContext(context);
	context->ecxt_scantuple = ExecStoreVirtualTuple(slot);
	if (answer->has_every_row)
		slot->tts_values[fields] =
			ExecEvalExprSwitchContext(member->distance, context, &slot->tts_isnull[fields]);
	return ExecQual(member->node->ps.qual, context);
}

/* Fill in the tallies, and return how many rows pass in all.  Each member's come nearest first. */
static int64
tally_answer(ShardSet *set)
{
	int64 passed = 0;

	memset(set->tallies, 0, list_length(set->members) * sizeof(Tally));
	for (int64 i = 0; i < set->answer.count; i++)
	{
		const Neighbor *row = &set->answer.neighbors[i];
		ShardMember *member = list_nth(set->members, row->table);
		Tally *tally = &set->tallies[row->table];

		tally->found++;
		tally->furthest = row->distance;
		if (member->node->ps.qual != NULL && !shard_set_load(member, &set->answer, row))
			continue;
		passed++;
		if (++tally->passed == set->rows_wanted)
			tally->at_limit = row->distance;
	}
	return passed;
}

static Verdict
judge_answer(ShardSet *set)
{
	bool with_ties = set->plan->facts.mode == SCAN_WITH_TIES;
	Vectors query;
	int64 passed;

	if (set->answer.has_every_row)
		return VERDICT_ENOUGH;
	passed = tally_answer(set);
	for (const Tally *tally = set->tallies; tally < set->tallies + list_length(set->members);
		 tally++)
		if (tally->found == set->wanted.k &&
			(tally->passed < set->rows_wanted || (with_ties && tally->furthest == tally->at_limit)))
			return VERDICT_DEEPER;
	if (passed >= set->rows_wanted || set->ranking->trailing == 0)
		return VERDICT_ENOUGH;
	batcher_read_query(set->batcher, &query);
	return needs_unranked(set) || !space_has_distance(set->space, &query) ? VERDICT_ORDINARY_PLAN
																		  : VERDICT_ENOUGH;
}

/* Under BatchIvfPages each step wants twice the rows.  A depth stands for one k in all of them. */
static Verdict
answer_query(ShardSet *set)
{
	double most =
		Max((double) budget_bytes(BUDGET_QUERIES) / (double) set->row_bytes, ALWAYS_SEARCHED);
	Verdict verdict = VERDICT_DEEPER;
	bool isnull;
	const SteppedScan *steps = ((ShardMember *) linitial(set->members))->steps;
	Datum count =
		ExecEvalExpr(steps->last_step > 0 ? set->page : set->limit, set->context, &isnull);
	int64 base = isnull ? SEARCH_ALL_ROWS : DatumGetInt64(count);

	set->answer = (Answer){0};
	if (base <= 0 || !ranking_start(set->ranking))
		return VERDICT_ENOUGH;
	set->wanted = (MicroBatch){.min_distance = set->ranking->range.low,
							   .max_distance = set->ranking->range.high};
	if (set->wanted.min_distance > set->wanted.max_distance)
		return set->ranking->trailing != 0 ? VERDICT_ORDINARY_PLAN : VERDICT_ENOUGH;
	batcher_start_query(set->batcher);
	for (int depth = steps->step; verdict == VERDICT_DEEPER && depth < MAX_DEPTHS;
		 depth += DEPTH_DOUBLINGS)
	{
		double k = ldexp((double) base + set->margin, depth);

		if (k > most)
			break;
		set->rows_wanted = base << steps->step;
		set->wanted.k = (int64) k;
		set->answer = batcher_answer(set->batcher, depth, &set->wanted);
		verdict = judge_answer(set);
	}
	return verdict;
}

const Answer *
shard_set_answer(ShardSet *set, const ShardMember *member)
{
	if (!set->started && member->ability != SHARD_CANNOT_SEARCH)
	{
		MemoryContext caller = MemoryContextSwitchTo(set->context->ecxt_per_tuple_memory);

		ResetExprContext(set->context);
		set->verdict = answer_query(set);
		set->started = true;
		MemoryContextSwitchTo(caller);
	}
	if (member->ability == SHARD_CANNOT_SEARCH || set->verdict != VERDICT_ENOUGH)
		return NULL;
	return &set->answer;
}
