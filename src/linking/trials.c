/*
 * trials.c
 *	  Calibrating walks: real searches with a growing reach, against exact answers.
 *
 * The constants here are judgements.
 */
#include "postgres.h"

#include <float.h>

#include "calibration/fit.h"
#include "graph/walk.h"
#include "kernels/select.h"
#include "linking/linker.h"
#include "model/costs.h"
#include "search/graph_search.h"

/* Held-out nodes, and the user's queries. */
#define QUERY_SETS 2

/* A recall is left to the lists unless it allows so many times the misses that go unseen. */
#define LEAST_MISSED 6

#define FIRST_REACH 0.01f
#define REACH_GROWTH 1.4f
#define LONGEST_REACH 4.0f

/* Recall varies less at a large k, so fewer queries are tried. */
static const int queries_for_k[WALK_KS] = {1000, 512, 512, 192, 96};

typedef struct QuerySet
{
	int count;
	Vectors *queries;
	HiddenNodes *hidden;
	const TrialQuery *truth;
} QuerySet;

typedef struct Trials
{
	const Linker *linker;
	const Space *space;
	const GenerationView *view;
	QuerySet sets[QUERY_SETS];
} Trials;

typedef struct Outcome
{
	double missed; /* the share of neighbours, with an allowance for the sample's luck */
	double cost;   /* as in a WalkPoint */
	bool stalled;  /* most queries were left to the lists */
} Outcome;

static QuerySet
set_of(const Linker *linker, int first, int count, Size dims)
{
	QuerySet set = {count, palloc(sizeof(Vectors) * count), palloc(sizeof(HiddenNodes) * count),
					linker->queries + first};

	for (int q = 0; q < count; q++)
	{
		TrialQuery *query = &linker->queries[first + q];

		set.queries[q] = (Vectors){linker->query_vectors + (first + q) * dims, (int) dims, 1};
		set.hidden[q] = (HiddenNodes){query->hidden, query->hidden_count};
	}
	return set;
}

static bool
accept_all(void *arg, int query, ItemPointer row, void **payload)
{
	return true;
}

/* The share of its k neighbours that a query missed.  A tie with the k-th counts. */
static double
share_missed(const QueryState *query, const TrialQuery *truth, int k)
{
	int found = 0;

	for (int i = 0; i < query->result_count; i++)
		found += query->results[i].distance <= truth->distances[k - 1];
	return 1 - (double) found / k;
}

/* The share of misses that so small a sample cannot rule out, even if it missed nothing. */
static double
unvouched(int level, double queries)
{
	return 1 / sqrt(calibrated_ks[level]) / queries;
}

static Outcome
try_set(const Trials *trials, const QuerySet *set, int level, double recall, WalkPoint point)
{
	MemoryContext caller = enter_new_context("batchivf trial");
	const Model *model = trials->view->model;
	int k = calibrated_ks[level];
	SearchStats stats = {0};
	SearchRequest request = {
		trials->space,
		{.k = k, .recall = recall, .min_distance = -INFINITY, .max_distance = INFINITY},
		set->queries,
		set->count,
		.stats = &stats};
	Reader *reader = linker_begin_task(trials->linker);
	Batch batch = {.request = &request,
				   .filter = &(RowFilter){unconstify(Linker *, trials->linker), accept_all,
										  .fetch = linker_fetch_spilled},
				   .caller = CurrentMemoryContext,
				   .reader = reader,
				   .selector = &(Selector){.reader = reader},
				   .queries = palloc(sizeof(QueryState) * set->count)};
	double lists_cost = graph_cost_of_lists(trials->view, k, recall);
	double sum = 0;
	double squares = 0;
	double count;
	int left;

	for (int q = 0; q < set->count && batch.query_count < queries_for_k[level]; q++)
		if (set->truth[q].count >= k)
			batch.queries[batch.query_count++] =
				(QueryState){.number = q, .value = set->queries[q]};
	left = graph_search(&batch, &(WalkTrial){point, set->hidden});
	for (int i = left; i < batch.query_count; i++)
	{
		double missed = share_missed(&batch.queries[i], &set->truth[batch.queries[i].number], k);

		sum += missed;
		squares += missed * missed;
	}
	count = batch.query_count - left;
	leave_context(caller);
	if (count <= left)
		return (Outcome){.stalled = true};

	return (Outcome){(sum + CONFIDENCE * sqrt(Max(squares - sum * sum / count, 0))) / count +
						 unvouched(level, count),
					 ((double) stats.graph_steps * walk_step_cost(model) + left * lists_cost +
					  (double) (stats.rows_scored - stats.graph_steps * BLOCK_ROWS) *
						  cost_of_scoring(model->codec)) /
						 batch.query_count / lists_cost};
}

/* The more demanding sample decides. */
static Outcome
try_reach(const Trials *trials, int level, double recall, WalkPoint point)
{
	Outcome worst = {.stalled = trials->sets[0].count == 0};

	for (int s = 0; s < QUERY_SETS; s++)
	{
		Outcome outcome = trials->sets[s].count > 0
							  ? try_set(trials, &trials->sets[s], level, recall, point)
							  : (Outcome){0};

		worst = (Outcome){Max(worst.missed, outcome.missed), Max(worst.cost, outcome.cost),
						  worst.stalled || outcome.stalled};
	}
	return worst;
}

/* The least reach from a point's on that gives a recall.  Misses fall about exponentially. */
static WalkPoint
find_point(const Trials *trials, int level, double recall, WalkPoint point)
{
	Outcome last = {0};
	float last_reach = -1;

	if (1 - recall < LEAST_MISSED * unvouched(level, queries_for_k[level]))
		return (WalkPoint){-1};
	while (point.reach <= LONGEST_REACH)
	{
		Outcome outcome = try_reach(trials, level, recall, point);

		if (outcome.stalled || (!trials->linker->forced && last.cost >= DEAREST_WALK))
			break;
		point.cost = (float) outcome.cost;
		if (outcome.missed <= 1 - recall && last_reach >= 0)
		{
			double share = log(last.missed / (1 - recall)) / log(last.missed / outcome.missed);

			point.reach = last_reach + (float) share * (point.reach - last_reach);
			point.cost = (float) (last.cost + share * (outcome.cost - last.cost));
		}
		if (outcome.missed <= 1 - recall)
			return point;
		last = outcome;
		last_reach = point.reach;
		point.reach = Max(point.reach * REACH_GROWTH, point.reach + FIRST_REACH);
	}
	return (WalkPoint){-1};
}

/* A point with no reach, that knows how far the held-out nodes' k-th neighbours lie. */
static WalkPoint
first_point(const Trials *trials, int level)
{
	const QuerySet *set = &trials->sets[0];
	const Model *model = trials->view->model;
	int k = Max(calibrated_ks[level], WALK_LEAST_K);
	float *keys = palloc(sizeof(float) * (2 * set->count + model->dims));
	float *doublings = keys + set->count;
	WalkPoint point = {0};
	int count = 0;

	for (int q = 0; q < set->count; q++)
	{
		const TrialQuery *truth = &set->truth[q];
		KeyMap map;
		double kth;
		double gap;

		if (truth->count < k || !pretransform_query(model->transform, set->queries[q].values,
													doublings + set->count, &map))
			continue;
		kth = Min(key_of(&map, truth->distances[k - 1]), FLT_MAX);
		gap = key_of(&map, truth->distances[Min(2 * k, truth->count) - 1]) - kth;
		gap /= pretransform_is_ip(model->transform) ? 1 : Max(kth, FLT_MIN);
		keys[count] = (float) kth;
		doublings[count++] = (float) Min(gap, LONGEST_REACH);
	}
	if (count == 0)
		return (WalkPoint){-1};
	point.usual = select_nth(keys, count, (count + 1) / 2);
	point.spread = select_nth(keys, count, count - count / 10) - point.usual;
	point.doubling = select_nth(doublings, count, (count + 1) / 2);
	return point;
}

/* The largest k takes longest, so it comes first. */
static void
calibrate_level(void *state, int task)
{
	const Linker *linker = state;
	Reader *reader = linker_begin_task(linker);
	int level = WALK_KS - 1 - task;
	int nodes = linker->node_queries;
	Trials trials = {linker,
					 space_for_index(linker->index),
					 &reader->generations[0],
					 {set_of(linker, 0, nodes, reader->dims),
					  set_of(linker, nodes, linker->query_count - nodes, reader->dims)}};
	WalkPoint point = first_point(&trials, level);

	for (int r = 0; r < CALIBRATED_RECALLS; r++)
	{
		if (point.reach >= 0)
			point = find_point(&trials, level, calibrated_recalls[r], point);
		linker->table->points[level][r] = point;
	}
}

LINKER_JOB(batchivf_trials_job, calibrate_level);

WalkTable
linker_calibrate(Linker *linker, Store *store)
{
	linker_prepare_queries(linker, store);
	linker->forced = store->meta.generations[0].graph.forced;
	linker->table = crew_alloc(linker->crew, sizeof(WalkTable));
	crew_run(linker->crew, &batchivf_trials_job, linker, linker, WALK_KS);
	return *linker->table;
}
