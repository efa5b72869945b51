/*
 * graph_search.c
 *	  The nearest lists find a query's neighbourhood, and a walk finds the rest of its candidates.
 *
 * Entries that came after the links were made are found as ever: every list that the recall
 * calls for is probed, but beyond the nearest few only those later entries are scored.
 *
 * A walk takes no notice of the filter, so it serves only where nearly every row passes.  A query
 * that meets too many dead or failing rows, mostly later entries, or no end to its walk is left to
 * the lists, and starts again there.  None of this depends on the batch, or on a mask.  The
 * constants here are judgements.
 */
#include "postgres.h"

#include "common/hashfn.h"

#include "graph/walk.h"
#include "model/costs.h"
#include "search/graph_search.h"

/* A walk starts from one in so many of the lists that a search without it would probe. */
#define PROBES_FOR_A_SEED_LIST 8
#define FEWEST_SEED_LISTS 2

/* A filter is tried on so many rows from all over the index, and may refuse one. */
#define TRIED_ROWS 12
#define REFUSED_BY_A_FILTER 0.06

/* Beyond these, squared errors could overflow: a query's squared length, and a seed's error. */
#define FURTHEST_QUERY 1e6f
#define LARGEST_ERROR 1e9f

/* The steps that any walk may take, and how many times the lists' cost under graph = on. */
#define LEAST_STEP_LIMIT 48
#define FORCED_STEP_FACTOR 4

typedef struct GraphSearch
{
	Batch batch; /* of the queries that walk */
	Graph graph;
	const WalkTrial *trial;
	WalkParams walk;
	int seed_lists;
	int most_refused;
	int started;
	int group_end;
	bool *walked;
	Scratch homes;
} GraphSearch;

double
graph_cost_of_lists(const GenerationView *view, int64 k, double recall)
{
	const Model *model = view->model;

	return operating_point_for(view->calibration, (double) k, recall).probes *
		   (PROBE_COST + view->entries / model->lists * cost_of_scoring(model->codec));
}

static int
seeds_for(int probes)
{
	return Max(probes / PROBES_FOR_A_SEED_LIST, FEWEST_SEED_LISTS);
}

double
graph_cost_spared(const GenerationView *view, int64 k, double recall)
{
	double probes = operating_point_for(view->calibration, (double) k, recall).probes;

	return graph_cost_of_lists(view, k, recall) * (1 - seeds_for((int) probes) / Max(probes, 1));
}

/* A walk meets too few rows to fill the budget that "refine" gives. */
static bool
may_walk(const Batch *batch)
{
	const SearchOptions *options = &batch->request->options;
	const GenerationData *data = &reader_store(batch->reader)->meta.generations[0];

	return batch->reader->generation_count == 1 && generation_has_graph(data) &&
		   batch->selector->selection == NULL && options->k <= calibrated_ks[WALK_KS - 1] &&
		   options->min_distance == -INFINITY && options->refine == 0;
}

/* The rows beyond k that a walk should find, where a share of them will not count. */
static int
spare_rows(int64 k, double refused_share)
{
	double expected = (double) k * refused_share / (1 - Min(refused_share, 0.5));

	return (int) (expected + 2 * sqrt(expected) + 0.6);
}

/* Returns false if a walk would not give the recall, or would not pay. */
static bool
plan_search(GraphSearch *search)
{
	Batch *batch = &search->batch;
	const GenerationView *view = &batch->reader->generations[0];
	const GraphData *data = search->graph.data;
	const SearchOptions *options = &batch->request->options;
	SearchParams *params = &batch->params;
	double recall = Min(options->recall, HIGHEST_RECALL);
	WalkPoint point = search->trial != NULL ? search->trial->point
											: graph_point_for(&search->graph, options->k, recall);
	int spare = spare_rows(options->k,
						   data->dead + (batch->filter->has_conditions ? REFUSED_BY_A_FILTER : 0));
	double steps;

	/* From disk, lists are far cheaper than links: a batch shares them, and they are short. */
	if (point.reach < 0 ||
		(!data->forced && search->trial == NULL &&
		 (point.cost >= DEAREST_WALK || !graph_fits_in_buffers(search->graph.stream.pages))))
		return false;
	*params = search_params_for(view, options, false);
	if (params->every_list || params->first_probes >= view->model->lists)
		return false;

	search->seed_lists = params->first_probes;
	if (params->adaptive)
	{
		int probes = operating_point_probes(
			operating_point_for(view->calibration, (double) options->k, recall).probes);
		int seeds = Max(seeds_for(probes), options->min_probes);

		/* A limit on the lists that falls short of the recall is a limit on work. */
		if (params->max_probes < Min(probes, view->model->lists))
			return false;
		search->seed_lists = Min(seeds, params->max_probes);
		if (search->trial != NULL)
			seeds++; /* for skip_nearest_list */
		else if (data->has_later)
			seeds = Max(probes, seeds);
		params->first_probes = Min(seeds, params->max_probes);
	}
	search->most_refused = params->adaptive ? spare + (int) options->k / 8 : PG_INT32_MAX;
	params->adaptive = params->by_risk = params->assume_visible = false;

	steps = Max(graph_cost_of_lists(view, options->k, recall) / walk_step_cost(view->model),
				LEAST_STEP_LIMIT + 2 * (double) options->k);
	search->walk = (WalkParams){(int) options->k + spare, point,
								(int) Min(steps * (data->forced ? FORCED_STEP_FACTOR : 1), 1e6),
								options->own_rows};
	return true;
}

/* The row id of a node that is chosen as if at random; invalid if it is dead. */
static ItemPointerData
tried_row(const Graph *graph, uint32 number)
{
	uint32 list = (uint32) ((uint64) number * graph->model->lists / TRIED_ROWS);
	ItemPointerData row = {0};
	ListNodes nodes;

	if (graph_list_nodes(graph, list, &nodes) && nodes.count > 0)
	{
		VectorRef node = vector_ref(0, list, murmurhash32(number + 1) % nodes.count);

		graph_read_rows(graph, &node, 1, &row);
	}
	return row;
}

/* Does the filter let nearly all rows pass, for this query?  "rows" is filled in as needed. */
static bool
filter_is_weak(const GraphSearch *search, int number, ItemPointerData *rows, int *known)
{
	int refused = 0;

	for (int i = 0; i < TRIED_ROWS && refused <= 1; i++)
	{
		if (i == *known)
			rows[(*known)++] = tried_row(&search->graph, i);
		if (search->batch.reader->stale)
			return false;
		if (ItemPointerIsValid(&rows[i]))
			refused += !row_filter_accept(&search->batch, number, &rows[i], NULL);
	}
	return refused <= 1;
}

/* Make a batch of the queries that will walk. */
static void
choose_queries(GraphSearch *search, const Batch *all)
{
	Batch *batch = &search->batch;
	ItemPointerData rows[TRIED_ROWS];
	int known = 0;
	bool weak = true;

	batch->queries = NULL;
	batch->query_count = 0;
	for (int q = 0; q < all->query_count && !all->reader->stale; q++)
	{
		if (all->filter->has_conditions && (q == 0 || all->filter->per_query))
			weak = filter_is_weak(search, all->queries[q].number, rows, &known);
		if (!weak)
			continue;
		if (batch->queries == NULL)
			batch->queries = palloc_huge(sizeof(QueryState) * all->query_count);
		batch->queries[batch->query_count++] = all->queries[q];
	}
}

static HiddenNodes
hidden_from(const GraphSearch *search, const QueryState *query)
{
	return search->trial != NULL ? search->trial->hidden[query->number] : (HiddenNodes){0};
}

/* Training has drawn a centroid towards the query's hidden siblings, and a new query has none. */
static void
skip_nearest_list(const Batch *batch, QueryState *query)
{
	probe_keep_nearest(batch, query, 1);
	probe_take_rest(query);
}

/* Score the seed lists, and the later entries of the other lists. */
static void
scan_for_seeds(GraphSearch *search)
{
	Batch *batch = &search->batch;

	probe_start(batch, 0, batch->params);
	for (int q = 0; q < batch->query_count; q++)
	{
		QueryState *query = &batch->queries[q];
		int more =
			search->walk.k - (int) batch->request->options.k + hidden_from(search, query).count;

		rerank_prepare(batch, query);
		rerank_start_probe_set(batch, query);
		query->candidates.keep += more;
		query->candidates.wanted += query->candidates.wanted > 0 ? more : 0;
		if (search->trial != NULL && hidden_from(search, query).count > 1)
			skip_nearest_list(batch, query);
		probe_keep_nearest(batch, query, search->seed_lists);
	}
	scan_probe_sets(batch, NULL, NULL);
	if (batch->params.first_probes == search->seed_lists || search->trial != NULL)
		return;
	for (int q = 0; q < batch->query_count; q++)
		probe_take_rest(&batch->queries[q]);
	batch->later_only = true;
	scan_probe_sets(batch, NULL, NULL);
}

/* A stretch of a query's candidates that are in one list, and the nodes among which they lie. */
typedef struct Stretch
{
	int end;
	uint32 list;
	uint32 first_place;
	ListNodes nodes;
} Stretch;

static Stretch
stretch_from(const GraphSearch *search, const Candidates *candidates, int first)
{
	Stretch stretch = {first, vector_ref_list(candidates->rows[first].vector)};
	uint64 low = vector_ref_place(candidates->rows[first].vector);
	uint64 high = low;
	ListNodes nodes;

	/* Places ascend in a list's candidates. */
	for (; stretch.end < candidates->count &&
		   vector_ref_list(candidates->rows[stretch.end].vector) == stretch.list;
		 stretch.end++)
		high = vector_ref_place(candidates->rows[stretch.end].vector);
	if (low < MOST_LINKED_IN_A_LIST && graph_list_nodes(&search->graph, stretch.list, &nodes) &&
		low < nodes.count)
	{
		stretch.first_place = (uint32) low;
		stretch.nodes =
			(ListNodes){nodes.first + (uint32) low, (uint32) (Min(high + 1, nodes.count) - low)};
	}
	return stretch;
}

static void
add_seeds(GraphSearch *search, Walk *walk, const QueryState *query, int first, Stretch stretch)
{
	const Candidates *candidates = &query->candidates;
	HiddenNodes hidden = hidden_from(search, query);
	float span = query->margin + search->batch.params.headroom;
	uint32 *homes = scratch_reserve(&search->homes, CurrentMemoryContext,
									sizeof(uint32) * Max(stretch.nodes.count, 1024));

	if (!graph_read_homes(&search->graph, stretch.nodes.first, stretch.nodes.count, homes))
		return;
	for (int i = first; i < stretch.end; i++)
	{
		uint64 place = vector_ref_place(candidates->rows[i].vector);
		Link link =
			place - stretch.first_place < stretch.nodes.count
				? link_make(homes[place - stretch.first_place], stretch.list, (uint32) place)
				: NO_LINK;
		float error = span > 0 ? (candidates->upper_bounds[i] - candidates->scores[i]) / span : 0;
		bool is_hidden = !(error < LARGEST_ERROR) || (link == NO_LINK && search->trial != NULL);

		for (int h = 0; h < hidden.count; h++)
			is_hidden |= link_vector(hidden.links[h]) == candidates->rows[i].vector;
		if (is_hidden)
			walk_add_hidden(walk, link);
		else
			walk_add_seed(walk, link, candidates->scores[i] + query->margin * error, error);
	}
}

/* A batch's state is far larger than the cache. */
static void
prefetch_query(const GraphSearch *search, int q)
{
	const Batch *batch = &search->batch;
	const QueryState *query = &batch->queries[Min(q, batch->query_count - 1)];

	prefetch_range(&batch->queries[Min(q + 1, batch->query_count - 1)], sizeof(QueryState));
	prefetch_range(query->table.data, batch->view->model->codec->table_bytes);
	prefetch_range(query->point.elements, int16_vector_bytes(batch->view->model->coded_dims));
	prefetch_range(query->candidates.rows, sizeof(Candidate) * query->candidates.count);
	prefetch_range(query->candidates.scores, sizeof(float) * query->candidates.count);
	prefetch_range(query->candidates.upper_bounds, sizeof(float) * query->candidates.count);
}

static bool
start_walk(void *arg, Walk *walk)
{
	GraphSearch *search = arg;
	QueryState *query;
	HiddenNodes hidden;

	do
	{
		if (search->started == search->group_end)
			return false;
		walk->query = search->started++;
		query = &search->batch.queries[walk->query];
	} while (query->rerank_all || query->point.square > FURTHEST_QUERY);

	prefetch_query(search, search->started);
	walk->table = &query->table;
	walk->point = &query->point;
	walk->margin = query->margin;
	candidates_cut(&query->candidates);
	for (int first = 0; first < query->candidates.count;)
	{
		Stretch stretch = stretch_from(search, &query->candidates, first);

		add_seeds(search, walk, query, first, stretch);
		first = stretch.end;
	}
	hidden = hidden_from(search, query);
	for (int h = 0; h < hidden.count; h++)
		if (walk_find(walk, hidden.links[h]) < 0)
			walk_add_hidden(walk, hidden.links[h]);
	return true;
}

/* Links know nothing of the later entries, nor the calibration of a query that lies among them. */
static bool
lies_among_later_entries(const GraphSearch *search, const Walk *walk, int seeds)
{
	int later = 0;

	for (int i = 0; i < seeds && search->graph.data->has_later; i++)
		later += walk->links[i] == NO_LINK && walk->estimates[i] <= walk->kth;
	return 4 * later > 3 * search->walk.k && search->most_refused < PG_INT32_MAX;
}

/* Make the rows that a walk met the query's candidates.  Those that links led to have no row id. */
static void
finish_walk(void *arg, const Walk *walk)
{
	GraphSearch *search = arg;
	Candidates *candidates = &search->batch.queries[walk->query].candidates;
	int seeds = candidates->count;

	search->batch.request->stats->graph_steps += walk->steps;
	search->batch.request->stats->rows_scored += (int64) walk->steps * BLOCK_ROWS;
	if (search->batch.reader->stale || walk->gave_up ||
		lies_among_later_entries(search, walk, seeds))
		return;
	search->walked[walk->query] = true;
	candidates_reopen(candidates, walk->count);
	for (int i = 0; i < walk->count; i++)
	{
		float score = walk->estimates[i] - walk->margin * walk_error(walk, i);
		Candidate row = i < seeds ? candidates->rows[i] : (Candidate){link_vector(walk->links[i])};

		/* A row that is too far out keeps its score.  So does one that may be the query itself. */
		if (i < seeds && (walk->sightings[i] > 0 ? search->batch.request->options.k == 1
												 : search->trial == NULL))
			score = Min(score, candidates->scores[i]);
		candidates->scores[candidates->count] = score;
		candidates->rows[candidates->count] = row;
		candidates->count += score <= Min(walk->limit, candidates->limit);
	}
}

/* The next queries are reranked while their candidates are still in the processor's cache. */
static void
walk_and_rerank_group(GraphSearch *search)
{
	Batch *batch = &search->batch;
	int first = search->started;

	search->group_end = first + Min(rerank_group_size(batch), batch->query_count - first);
	walk_all(&search->graph, &search->walk, &(WalkSource){search, start_walk, finish_walk});
	batch->active_count = 0;
	for (int q = first; q < search->group_end; q++)
		if (search->walked[q])
			batch->active[batch->active_count++] = q;
	rerank_candidates(batch);
}

static bool
is_answered(GraphSearch *search, int q)
{
	QueryState *query = &search->batch.queries[q];

	return search->walked[q] && query->result_count == search->batch.request->options.k &&
		   query->refused <= search->most_refused && !rerank_needs_rescan(&search->batch, query);
}

int
graph_search(Batch *all, const WalkTrial *trial)
{
	GraphSearch search = {.batch = *all, .trial = trial};
	Batch *batch = &search.batch;
	int answered = 0;
	int left = 0;

	if (!may_walk(all) || !graph_open(all->reader, &search.graph) || !plan_search(&search))
		return all->query_count;
	batch->graph = &search.graph;
	choose_queries(&search, all);
	if (batch->query_count == 0 || all->reader->stale)
		return all->query_count;

	scan_for_seeds(&search);
	search.walked = palloc0(sizeof(bool) * batch->query_count);
	while (search.started < batch->query_count && !all->reader->stale)
		walk_and_rerank_group(&search);
	if (!graph_is_current(&search.graph))
		return all->query_count;

	for (int q = 0; q < batch->query_count; q++)
		if (is_answered(&search, q))
			batch->queries[answered++] = batch->queries[q];
	for (int q = 0, next = 0; q < all->query_count; q++)
	{
		if (next < answered && batch->queries[next].number == all->queries[q].number)
			next++;
		else
			all->queries[left++] = all->queries[q];
	}
	memcpy(all->queries + left, batch->queries, sizeof(QueryState) * answered);
	return left;
}
