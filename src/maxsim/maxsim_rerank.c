/*
 * maxsim_rerank.c
 *	  Reranking a stage's candidates, and judging when a query has seen enough.
 *
 * Gains bound no distance, so rerank.c's stopping rule cannot serve.  Instead
 * candidates are examined in order until some beyond the last winner have brought
 * nothing, and the distances so far predict few more.  The queries take their
 * steps together, so that the table's pages are visited in order.  The constants
 * here are judgements; tests check the recall that results.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "kernels/select.h"
#include "maxsim/maxsim_state.h"

/* At least so many rows are sampled, and one for so many that are examined and pass. */
#define FEWEST_SAMPLED 8
#define PASSED_FOR_A_SAMPLE 5

/* Under a filter, the prediction aims at down to this share of the misses allowed. */
#define FILTERED_MISSES 0.3

#define GOLDEN_RATIO 0.6180339887

/* A step examines at most this many times the candidates so far. */
#define STEP_GROWTH 1.5

/* Before it widens, a query spends this share of the next stage's cost on its prediction. */
#define SHARE_BEFORE_WIDENING 0.25

/* A row that a query has asked for.  Its distance is kept from stage to stage. */
typedef struct Reranked
{
	uint64 row;
	double distance;
	float gain; /* this and the next two are of the last stage that asked */
	int rank;	/* from 1; 0 if it was only sampled */
	bool fitted;
	int8 stage;
	bool known;
	bool offered; /* to the answer */
	char status;
} Reranked;

#define SH_PREFIX reranked
#define SH_ELEMENT_TYPE Reranked
#define SH_KEY_TYPE uint64
#define SH_KEY row
#define SH_HASH_KEY(table, key) ((uint32) (((key) *UINT64CONST(0x9e3779b97f4a7c15)) >> 32))
#define SH_EQUAL(table, a, b) ((a) == (b))
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

typedef struct Reranking
{
	Maxsim *maxsim;
	MaxsimQuery *const *queries;
	TaskList fetches;
} Reranking;

/* Use a row's distance for what it was last asked for. */
static void
use_distance(const Maxsim *maxsim, MaxsimQuery *query, Reranked *entry)
{
	Stage *stage = &query->stage;

	if (!entry->fitted && isfinite(entry->distance))
		maxsim_observe(stage, entry->gain, entry->distance, entry->rank == 0);
	entry->fitted = true;
	if (entry->rank == 0)
		return;
	stage->ranked += entry->distance >= maxsim->options->min_distance;
	if (!entry->offered && distance_in_range(maxsim->options, entry->distance))
		nearest_add(&query->nearest, maxsim->options->k,
					(Neighbor){entry->distance, row_from_number(entry->row)});
	entry->offered = true;
}

static void
take_value(void *arg, const Task *task, const Vectors *value)
{
	const Reranking *reranking = arg;
	const SearchRequest *request = reranking->maxsim->batch->request;
	MaxsimQuery *query = reranking->queries[task->query];
	Reranked *entry = reranked_lookup(query->reranked, task->key);

	request->stats->rows_reranked++;
	entry->distance = space_distance(request->space, value, query->value);
	entry->known = true;
	use_distance(reranking->maxsim, query, entry);
}

/* Ask for a row that passes the filter, at a rank; or with 0, for any row as a sample. */
static void
ask_for(Reranking *reranking, int q, uint64 row, float gain, int rank)
{
	MaxsimQuery *query = reranking->queries[q];
	int stage = reranking->maxsim->stage;
	bool found;
	Reranked *entry = reranked_insert(query->reranked, row, &found);

	if (found && entry->stage == stage && rank == 0)
		return;
	if (!found)
		entry->known = entry->offered = false;
	entry->fitted = found && entry->stage == stage && entry->fitted;
	entry->stage = (int8) stage;
	entry->gain = gain;
	entry->rank = rank;
	if (entry->known)
		use_distance(reranking->maxsim, query, entry);
	else
		tasks_add(&reranking->fetches, row, q, 0);
}

static void
examine_up_to(Reranking *reranking, int q, int end)
{
	const Batch *batch = reranking->maxsim->batch;
	MaxsimQuery *query = reranking->queries[q];
	Stage *stage = &query->stage;

	for (; stage->examined < end; stage->examined++)
	{
		uint64 number = candidate_row(&stage->candidates, stage->examined);
		ItemPointerData row = row_from_number(number);

		if ((batch->filter->mask != NULL && !rowset_contains(batch->filter->mask, &row)) ||
			!row_filter_accept(batch, query->number, &row, NULL))
			continue;
		stage->passed++;
		ask_for(reranking, q, number, stage->candidates.gains[stage->examined],
				stage->examined + 1);
	}
	query->passing = (stage->passed + 1.0) / (stage->examined + 1);
}

/* Multiples of the golden ratio spread evenly, however many are taken.  Squares lean to the top. */
static void
sample_more(Reranking *reranking, int q)
{
	Stage *stage = &reranking->queries[q]->stage;

	for (; stage->sampled < Max(FEWEST_SAMPLED, stage->passed / PASSED_FOR_A_SAMPLE);
		 stage->sampled++)
	{
		double place = 1 - fmod(stage->sampled * GOLDEN_RATIO, 1);
		int rank = (int) (place * place * (stage->candidates.count - 1));

		ask_for(reranking, q, candidate_drawn(&stage->candidates, rank, stage->sampled),
				stage->candidates.gains[rank], 0);
	}
}

static bool
is_short(const Maxsim *maxsim, const MaxsimQuery *query)
{
	return query->nearest.answer.count < maxsim->options->k &&
		   maxsim->options->max_distance == INFINITY;
}

static double
misses_allowed(const Maxsim *maxsim, const MaxsimQuery *query)
{
	return (1 - Min(maxsim->options->recall, HIGHEST_RECALL)) *
		   (double) Max(query->nearest.answer.count, 1);
}

/* The same, counting rows that fail the filter.  Those teach the fit nothing, so it aims lower. */
static double
near_rows_allowed(const Maxsim *maxsim, const MaxsimQuery *query)
{
	return misses_allowed(maxsim, query) / query->passing * Max(query->passing, FILTERED_MISSES);
}

/* The rank of the last winner in this stage's order, leaving out half as many as may be missed. */
static double
deepest_winner(const Maxsim *maxsim, const MaxsimQuery *query)
{
	const Answer *answer = &query->nearest.answer;
	float *ranks = palloc_huge(sizeof(float) * (answer->count + 1));
	int count = 0;
	double deepest;

	for (int64 i = 0; i < answer->count; i++)
	{
		const Reranked *entry =
			reranked_lookup(query->reranked, row_number(&answer->neighbors[i].row));

		if (entry->stage == maxsim->stage)
			ranks[count++] = (float) entry->rank;
	}
	deepest = count > 0 ? select_nth(ranks, count,
									 Max(1, count - (int) (misses_allowed(maxsim, query) / 2)))
						: 0;
	pfree(ranks);
	return deepest;
}

/* How many candidates a query must examine, whatever the prediction. */
static double
depth_required(const Maxsim *maxsim, const MaxsimQuery *query)
{
	const Stage *stage = &query->stage;
	double k = maxsim_rows_expected(maxsim->options);
	double lacking = ceil(k + (0.3 * k + 11) * maxsim->strictness) - (double) stage->ranked;

	if (maxsim->options->refine > 0)
		return stage->examined +
			   Max(0, ceil((double) maxsim->options->k * Max(1, maxsim->options->refine)) -
						  (double) stage->ranked);
	if (lacking > 0)
		return stage->examined + Min(ceil(lacking / query->passing), stage->examined + lacking);
	if (is_short(maxsim, query))
		return 2 * stage->examined;
	return ceil(deepest_winner(maxsim, query) * (1 + maxsim->strictness / 2));
}

/* How many candidates a query should have examined after its next step; or 0, with a verdict. */
static int
plan_step(const Maxsim *maxsim, MaxsimQuery *query)
{
	const SearchOptions *options = maxsim->options;
	const Stage *stage = &query->stage;
	double required = depth_required(maxsim, query);
	double wanted = required;
	double each = maxsim_cost_of_examining(maxsim, query);
	double wider = maxsim_cost_of_stage(maxsim, maxsim->stage + 1, query);
	bool may_widen = !maxsim->is_widest && (options->probes == 0 || is_short(maxsim, query));

	if (options->refine == 0 && stage->examined > 0 && !is_short(maxsim, query))
		wanted = Max(wanted, maxsim_depth_needed(maxsim, stage,
												 Min(query->nearest.limit, options->max_distance),
												 near_rows_allowed(maxsim, query)));

	/* Where only this stage is to be had, a prediction that it cannot meet counts for nothing. */
	if (wanted > stage->candidates.count && !may_widen && !maxsim->may_give_way)
		wanted = Min(required, stage->candidates.count);
	if (wanted <= stage->examined)
		query->verdict = VERDICT_DONE;
	else if (stage->examined == stage->candidates.count ||
			 (wanted > stage->candidates.count && wanted > required) ||
			 (may_widen && options->refine == 0 && (wanted - stage->examined) * each > wider &&
			  stage->examined * each > SHARE_BEFORE_WIDENING * wider))
		query->verdict = may_widen ? VERDICT_WIDEN : VERDICT_EXACT;
	else
		return (int) Min(Min(wanted, Max(required, ceil(STEP_GROWTH * stage->examined))),
						 stage->candidates.count);
	return 0;
}

/* Returns false if the query has a verdict instead. */
static bool
start_step(Reranking *reranking, int q)
{
	Maxsim *maxsim = reranking->maxsim;
	MaxsimQuery *query = reranking->queries[q];
	int end;

	nearest_trim(&query->nearest, maxsim->options->k);
	if (request_gave_up(maxsim->batch->request, query->number))
		query->verdict = VERDICT_DONE;
	if (query->verdict != VERDICT_OPEN || (end = plan_step(maxsim, query)) == 0 ||
		!maxsim_spend(maxsim, query,
					  (end - query->stage.examined) * maxsim_cost_of_examining(maxsim, query) *
						  (1 + 1.0 / PASSED_FOR_A_SAMPLE)))
		return false;
	examine_up_to(reranking, q, end);
	if (maxsim->options->refine == 0)
		sample_more(reranking, q);
	return true;
}

void
maxsim_rerank(Maxsim *maxsim, MaxsimQuery *const *queries, int count)
{
	Reranking reranking = {maxsim, queries};
	bool moved = true;

	for (int q = 0; q < count; q++)
		if (queries[q]->reranked == NULL)
			queries[q]->reranked = reranked_create(CurrentMemoryContext, 128, NULL);
	while (moved)
	{
		CHECK_FOR_INTERRUPTS();
		moved = false;
		reranking.fetches.count = 0;
		for (int q = 0; q < count; q++)
			moved |= start_step(&reranking, q);
		row_filter_fetch_each(maxsim->batch, &reranking.fetches, take_value, &reranking);
	}
	if (reranking.fetches.tasks != NULL)
		pfree(reranking.fetches.tasks);
}
