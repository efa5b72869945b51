/*
 * trials.c
 *	  Calibrating walks: real searches with a growing reach, against exact answers.
 *
 * As for the lists, a held-out node stands for a new query, so it is hidden from its own search
 * together with its copies and siblings.  The constants here are judgements.
 */
#include "postgres.h"

#include <float.h>

#include "graph/walk.h"
#include "kernels/select.h"
#include "linking/linker.h"
#include "model/costs.h"
#include "model/fit.h"
#include "search/graph_search.h"

/* Enough true neighbours for the largest k, beyond a query's siblings. */
#define TRUTH_DEPTH (100 + MOST_SIBLINGS + 4)
#define NODES_AT_ONCE 256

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
	Answer *truth; /* without the hidden nodes */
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

static ItemPointerData
row_of_node(uint32 node)
{
	return row_from_number((uint64) node << 16 | FirstOffsetNumber);
}

static uint32
node_of(const Neighbor *neighbor)
{
	return ItemPointerGetBlockNumber(&neighbor->row);
}

static QuerySet
set_of(const float *vectors, int count, int dims)
{
	QuerySet set = {count, palloc(sizeof(Vectors) * count), palloc0(sizeof(HiddenNodes) * count)};

	for (Size i = 0; i < (Size) count; i++)
		set.queries[i] = (Vectors){vectors + i * dims, dims, 1};
	return set;
}

/* Those that have died since are left out, as their vectors may be unknown. */
static QuerySet
held_out_set(const Linker *linker, Reader *reader, uint32 *nodes)
{
	float *vectors = palloc(sizeof(float) * reader->dims * HELD_OUT_NODES);
	uint8 *block = palloc(graph_block_bytes(reader->generations[0].model));
	int count = 0;
	Graph graph;

	graph_open(reader, &graph);
	for (uint32 home = 0; home < Min(graph.data->held_out, HELD_OUT_NODES); home++)
	{
		ItemPointerData row;
		VectorRef node;

		graph_read_block(&graph, home, block);
		node = link_vector(graph_block_links(graph.model, block)->links[0]);
		if (graph_read_rows(&graph, &node, 1, &row) && ItemPointerIsValid(&row))
			nodes[count++] =
				linker->starts[vector_ref_list(node)] + (uint32) vector_ref_place(node);
	}
	linker_read_vectors(linker, reader, nodes, count, vectors);
	return set_of(vectors, count, reader->dims);
}

static void
add_nodes(const Trials *trials, uint32 first, ExactSearch *const *searches)
{
	const Linker *linker = trials->linker;
	MemoryContext caller = enter_new_context("batchivf truth");
	Reader *reader = linker_begin_task(linker);
	int count = (int) Min(NODES_AT_ONCE, linker->nodes - first);
	Size dims = reader->dims;
	float *vectors = palloc(sizeof(float) * dims * count);
	uint32 nodes[NODES_AT_ONCE];
	VectorRef refs[NODES_AT_ONCE];
	ItemPointerData rows[NODES_AT_ONCE];
	Graph graph;

	for (int i = 0; i < count; i++)
		refs[i] = link_vector(linker_link(linker, nodes[i] = first + i));
	linker_read_vectors(linker, reader, nodes, count, vectors);
	graph_open(reader, &graph);
	graph_read_rows(&graph, refs, count, rows);
	for (int i = 0; i < count; i++)
	{
		ItemPointerData name = row_of_node(nodes[i]);

		for (int s = 0; s < QUERY_SETS && ItemPointerIsValid(&rows[i]); s++)
			if (searches[s] != NULL)
				exact_add(searches[s], &name, &(Vectors){vectors + i * dims, (int) dims, 1});
	}
	leave_context(caller);
}

static void
find_truth(Trials *trials)
{
	SearchStats stats = {0};
	SearchRequest requests[QUERY_SETS];
	ExactSearch *searches[QUERY_SETS] = {0};

	for (int s = 0; s < QUERY_SETS; s++)
	{
		requests[s] = (SearchRequest){
			trials->space,
			{.k = TRUTH_DEPTH, .recall = 1, .min_distance = -INFINITY, .max_distance = INFINITY},
			trials->sets[s].queries,
			trials->sets[s].count,
			.stats = &stats};
		if (trials->sets[s].count > 0)
			searches[s] = exact_begin(&requests[s], NULL, NULL);
	}
	for (uint32 first = 0; first < trials->linker->nodes; first += NODES_AT_ONCE)
		add_nodes(trials, first, searches);
	for (int s = 0; s < QUERY_SETS; s++)
		if (searches[s] != NULL)
			trials->sets[s].truth = exact_finish(searches[s]);
}

/* The squared distances of a query's true neighbours from it, as rows, after the pre-transform. */
static void
measure_apart(const Trials *trials, Reader *reader, int q, float *rows, float *squares)
{
	const QuerySet *set = &trials->sets[0];
	const PreTransform *transform = trials->view->model->transform;
	Size dims = transform->dims;
	float *own = rows + TRUTH_DEPTH * dims;
	int count = (int) set->truth[q].count;
	uint32 nodes[TRUTH_DEPTH];

	for (int i = 0; i < count; i++)
		nodes[i] = node_of(&set->truth[q].neighbors[i]);
	linker_read_vectors(trials->linker, reader, nodes, count, rows);
	pretransform_row(transform, set->queries[q].values, own);
	for (Size i = 0; i < (Size) count; i++)
	{
		pretransform_row(transform, rows + i * dims, rows + i * dims);
		squares[i] = kernels()->l2_sum(own, rows + i * dims, (int) dims);
	}
}

static void
hide_siblings(Trials *trials, Reader *reader, const uint32 *nodes)
{
	QuerySet *set = &trials->sets[0];
	float *rows = palloc(sizeof(float) * reader->dims * (TRUTH_DEPTH + 1));
	NearRows *near = palloc(sizeof(NearRows) * set->count);

	for (int q = 0; q < set->count; q++)
	{
		near[q] = (NearRows){palloc(sizeof(float) * TRUTH_DEPTH), (int) set->truth[q].count};
		measure_apart(trials, reader, q, rows, near[q].squares);
	}
	siblings_find(near, set->count, (double) trials->linker->nodes / trials->linker->lists);
	for (int q = 0; q < set->count; q++)
	{
		Answer *truth = &set->truth[q];
		HiddenNodes *hidden = &set->hidden[q];

		hidden->links = palloc(sizeof(Link) * (near[q].count + 1));
		hidden->links[hidden->count++] = linker_link(trials->linker, nodes[q]);
		truth->count = 0;
		for (int i = 0; i < near[q].count; i++)
		{
			if (near[q].squares[i] > near[q].reach)
				truth->neighbors[truth->count++] = truth->neighbors[i];
			else if (node_of(&truth->neighbors[i]) != nodes[q])
				hidden->links[hidden->count++] =
					linker_link(trials->linker, node_of(&truth->neighbors[i]));
		}
	}
}

static bool
accept_all(void *arg, int query, ItemPointer row, void **payload)
{
	return true;
}

/* The share of its k neighbours that a query missed.  A tie with the k-th counts. */
static double
share_missed(const QueryState *query, const Answer *truth, int k)
{
	int found = 0;

	for (int i = 0; i < query->result_count; i++)
		found += query->results[i].distance <= truth->neighbors[k - 1].distance;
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
find_point(const Trials *trials, int level, double recall, WalkPoint point, bool forced)
{
	Outcome last = {0};
	float last_reach = -1;

	if (1 - recall < LEAST_MISSED * unvouched(level, queries_for_k[level]))
		return (WalkPoint){-1};
	while (point.reach <= LONGEST_REACH)
	{
		Outcome outcome = try_reach(trials, level, recall, point);

		if (outcome.stalled || (!forced && last.cost >= 1))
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
		const Answer *truth = &set->truth[q];
		KeyMap map;
		double kth;
		double gap;

		if (truth->count < k || !pretransform_query(model->transform, set->queries[q].values,
													doublings + set->count, &map))
			continue;
		kth = Min(key_of(&map, truth->neighbors[k - 1].distance), FLT_MAX);
		gap = key_of(&map, truth->neighbors[Min(2 * k, truth->count) - 1].distance) - kth;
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

WalkTable
linker_calibrate(const Linker *linker, Store *store)
{
	MemoryContext caller = enter_new_context("batchivf trials");
	Reader *reader = linker_begin_task(linker);
	Trials trials = {linker, space_for_index(linker->index), &reader->generations[0]};
	uint32 nodes[HELD_OUT_NODES];
	WalkTable table;

	trials.sets[0] = held_out_set(linker, reader, nodes);
	if (store->meta.sample_dims == store->meta.dims)
	{
		Size size;
		const float *sample = (const float *) blob_read(store, &store->meta.sample, &size);

		trials.sets[1] = set_of(sample, (int) (size / sizeof(float) / reader->dims), reader->dims);
	}
	find_truth(&trials);
	hide_siblings(&trials, reader, nodes);

	for (int level = 0; level < WALK_KS; level++)
	{
		WalkPoint point = first_point(&trials, level);

		for (int r = 0; r < CALIBRATED_RECALLS; r++)
		{
			if (point.reach >= 0)
				point = find_point(&trials, level, calibrated_recalls[r], point,
								   store->meta.generations[0].graph.forced);
			table.points[level][r] = point;
		}
	}
	leave_context(caller);
	return table;
}
