/*
 * probe.c
 *	  Choosing the lists of each probe set.
 *
 * The first set is the nearest lists.  The unprobed lists with the lowest
 * bounds are kept as a reserve, and the next set is those of them whose bound
 * the k-th row so far has not beaten.  A query that wants more than its reserve
 * has the lists scored again, for a larger one.  The constants here are
 * judgements.
 */
#include "postgres.h"

#include "kernels/select.h"
#include "search/batch.h"

/* With two levels, the first probe set is chosen among so many lists, or so many a probe. */
#define LISTS_TO_CHOOSE_AMONG 3072
#define LISTS_FOR_A_PROBE 32

#define LARGEST_RESERVE 512

/* With no filter the first probes give the recall, and a lower cosine catches only outliers. */
#define ASSUME_VISIBLE_COSINE_SHARE 0.7f

/* Queries have their lists scored this many at a time, while they are in cache. */
#define COARSE_GROUP 128

typedef struct ListChoice
{
	Batch *batch;
	const int32 *queries;
	bool first;
	float *bounds;
	float *scratch;
	int32 *positions;
} ListChoice;

/* Give each query its lookup table, and its rounded form for the coarse quantizer. */
static void
prepare_queries(Batch *batch)
{
	const Model *model = batch->view->model;
	const SearchParams *params = &batch->params;
	bool whole_keys = params->route == ROUTE_WHOLE_KEYS;
	bool scored = !params->flat && !(whole_keys && params->rerank_all);
	bool routed = !params->every_list || (whole_keys && scored);
	Size table_bytes = scored ? TYPEALIGN(64, model->codec->table_bytes) : 0;
	Size coarse_bytes = routed ? int16_vector_bytes(model->dims) + (model->lists + 7) / 8 : 0;
	Size each = table_bytes + TYPEALIGN(64, coarse_bytes);
	char *room = palloc_cache_aligned(each * batch->query_count);
	float *transformed =
		palloc(each > 0 ? sizeof(float) * model->dims + quantizer_scratch_bytes(model->dims) : 0);

	for (int q = 0; q < batch->query_count; q++, room += each)
	{
		QueryState *query = &batch->queries[q];

		batch->active[q] = q;
		query->row_keys = plain_keys(model->metric);
		query->rerank_all = params->rerank_all;
		query->pruning_cosine =
			params->pruning_cosine * (params->assume_visible ? ASSUME_VISIBLE_COSINE_SHARE : 1);
		query->probed = params->every_list ? model->lists : 0;
		batch->request->stats->lists_probed +=
			whole_keys ? (int64) batch->selector->keys[batch->generation].buckets : query->probed;
		if (each == 0)
			continue;
		query->rerank_all |= !pretransform_query(model->transform, query->value.values, transformed,
												 &query->list_keys);
		if (scored)
		{
			query->row_keys = query->list_keys;
			query->table.data = room;
			model->codec->ops->make_table(model->codec, transformed, &query->table,
										  transformed + model->dims);
		}
		if (routed)
		{
			query->point =
				int16_vector_from(transformed, model->dims, (int16 *) (room + table_bytes));
			query->seen = (uint8 *) room + table_bytes + int16_vector_bytes(model->dims);
			memset(query->seen, 0, (model->lists + 7) / 8);
		}
	}
	pfree(transformed);
}

static void
add_probe(Batch *batch, QueryState *query, Probe probe)
{
	Assert(!(query->seen[probe.list / 8] & 1 << probe.list % 8));
	Assert(query->probed < batch->params.max_probes);
	query->probe_set[query->probe_count++] = probe;
	query->seen[probe.list / 8] |= 1 << probe.list % 8;
	query->probed++;
	batch->request->stats->lists_probed++;
}

/* Make room for a probe set, which later ones reuse, and for a reserve. */
static void
allocate_probes(QueryState *query, int first, int reserve)
{
	if (query->probe_set != NULL)
		pfree(query->probe_set);
	query->probe_set =
		palloc(sizeof(Probe) * Max(first, reserve) + (sizeof(Probe) + sizeof(float)) * reserve);
	query->probe_count = 0;
	query->reserve = query->probe_set + Max(first, reserve);
	query->bounds = (float *) (query->reserve + reserve);
	query->reserve_count = 0;
	query->beyond = -INFINITY;
}

static int
reserve_size(const SearchParams *params, int probed, int available)
{
	int wanted = params->adaptive ? 3 * probed + 8 : probed;

	wanted = Min(wanted, Max(LARGEST_RESERVE, params->first_probes));
	return Min(wanted, Min(available, params->max_probes - probed));
}

static void
compute_bounds(const ListChoice *choice, float pruning_cosine, const float *scores,
			   const int32 *lists, int count)
{
	const GenerationView *view = choice->batch->view;
	const float *radii = view->calibration->radii;

	if (!choice->batch->params.adaptive)
	{
		memcpy(choice->bounds, scores, sizeof(float) * count);
		return;
	}
	if (lists != NULL)
	{
		for (int i = 0; i < count; i++)
			choice->scratch[i] = radii[lists[i]];
		radii = choice->scratch;
	}
	list_bounds(view->model, scores, radii, pruning_cosine, count, choice->bounds);
}

/* Make the lists with the lowest bounds the reserve.  Those already probed have infinite ones. */
static void
fill_reserve(const ListChoice *choice, QueryState *query, const float *scores, const int32 *lists,
			 int count, int wanted)
{
	select_smallest(choice->bounds, count, wanted, choice->scratch, choice->positions);
	for (int i = 0; i < wanted; i++)
	{
		int at = choice->positions[i];

		query->reserve[i] = (Probe){lists ? lists[at] : at, scores[at]};
		query->bounds[i] = choice->bounds[at];
		query->beyond = Max(query->beyond, choice->bounds[at]);
	}
	query->reserve_count = wanted;
}

static void
take_list_scores(void *arg, int point, float *scores, const int32 *lists, int count)
{
	const ListChoice *choice = arg;
	Batch *batch = choice->batch;
	const SearchParams *params = &batch->params;
	QueryState *query = &batch->queries[choice->queries[point]];
	int first = choice->first ? params->first_probes : 0;
	int probed = query->probed + first;
	int reserve = reserve_size(params, probed, count - probed);

	if (choice->first && (!params->adaptive || params->assume_visible))
		reserve = 0;
	allocate_probes(query, first, reserve);
	if (reserve > 0 || params->adaptive)
		compute_bounds(choice, query->pruning_cosine, scores, lists, count);
	if (choice->first)
		select_smallest(scores, count, first, choice->scratch, choice->positions);
	for (int i = 0; i < first; i++)
	{
		int at = choice->positions[i];

		add_probe(batch, query, (Probe){lists ? lists[at] : at, scores[at]});
		choice->bounds[at] = INFINITY;
	}

	/* For later probe sets every list is scored, so positions are list numbers. */
	for (int list = 0; !choice->first && list < count; list++)
		if (query->seen[list / 8] & 1 << list % 8)
			choice->bounds[list] = INFINITY;
	if (reserve > 0)
		fill_reserve(choice, query, scores, lists, count, reserve);
	else if (params->adaptive && count > probed)
		query->beyond = select_limit(choice->bounds, count, 1, 0);
}

static void
choose_lists(Batch *batch, const int32 *queries, int count, bool first)
{
	const Model *model = batch->view->model;
	ListChoice choice = {.batch = batch, .first = first};
	int enough = model->lists;

	if (first)
		enough = Max(LISTS_TO_CHOOSE_AMONG, LISTS_FOR_A_PROBE * batch->params.first_probes);
	choice.bounds = palloc(sizeof(float) * (3 * model->lists + SELECT_SLACK));
	choice.scratch = choice.bounds + model->lists;
	choice.positions = (int32 *) (choice.scratch + model->lists);
	for (int done = 0; done < count; done += COARSE_GROUP)
	{
		int part = Min(COARSE_GROUP, count - done);
		Int16Vector points[COARSE_GROUP];

		choice.queries = queries + done;
		for (int i = 0; i < part; i++)
			points[i] = batch->queries[choice.queries[i]].point;
		coarse_score(model->coarse, points, part, pretransform_is_ip(model->transform), enough,
					 take_list_scores, &choice);
	}
	pfree(choice.bounds);
}

void
probe_start(Batch *batch, int generation, SearchParams params)
{
	batch->generation = generation;
	batch->view = &batch->reader->generations[generation];
	batch->params = params;
	batch->active = palloc(sizeof(int32) * batch->query_count);
	batch->active_count = batch->query_count;
	prepare_queries(batch);
	if (!params.every_list)
		choose_lists(batch, batch->active, batch->active_count, true);
}

void
probe_as_filtered(const Batch *batch, QueryState *query)
{
	query->pruning_cosine = batch->params.pruning_cosine;
	query->beyond = -INFINITY;
}

/* The distance beyond which a query wants no more rows. */
static double
furthest_wanted(const Batch *batch, const QueryState *query)
{
	double furthest = -INFINITY;

	if (query->result_count < batch->request->options.k)
		return batch->request->options.max_distance;
	for (int i = 0; i < query->result_count; i++)
		furthest = Max(furthest, query->results[i].distance);
	return furthest;
}

/* The highest bound that is worth a probe, or minus infinity if none is. */
static double
highest_bound(const Batch *batch, const QueryState *query)
{
	double furthest = furthest_wanted(batch, query);

	if (query->probed == batch->params.max_probes)
		return -INFINITY;
	if (!batch->params.adaptive)
		return furthest == INFINITY ? INFINITY : -INFINITY;
	return query->rerank_all ? INFINITY : key_of(&query->list_keys, furthest);
}

/* Probe the reserve's lists within the limit.  It only falls, so the rest will never be wanted. */
static void
draw_reserve(Batch *batch, QueryState *query, double limit)
{
	for (int i = 0; i < query->reserve_count; i++)
		if (query->bounds[i] <= limit)
			add_probe(batch, query, query->reserve[i]);
	query->reserve_count = 0;
}

static void
draw_probe_sets(Batch *batch, const int32 *queries, int count)
{
	int32 *again = palloc(sizeof(int32) * count);
	int again_count = 0;

	for (int i = 0; i < count; i++)
	{
		QueryState *query = &batch->queries[queries[i]];
		double limit = highest_bound(batch, query);

		query->probe_count = 0;
		if (limit == -INFINITY)
			continue;
		draw_reserve(batch, query, limit);
		if (query->probe_count == 0 && query->beyond <= limit)
			again[again_count++] = queries[i];
	}
	if (again_count > 0)
		choose_lists(batch, again, again_count, false);
	for (int i = 0; i < again_count; i++)
		draw_reserve(batch, &batch->queries[again[i]],
					 highest_bound(batch, &batch->queries[again[i]]));
	pfree(again);
}

/* A range may hold very few rows, so a query that would end short of k looks at a wider angle. */
void
probe_next(Batch *batch, const int32 *queries, int count)
{
	int32 *short_ones = palloc(sizeof(int32) * count);
	int short_count = 0;

	draw_probe_sets(batch, queries, count);
	for (int i = 0; i < count; i++)
	{
		QueryState *query = &batch->queries[queries[i]];

		if (batch->params.range_cosine == 0 ||
			query->pruning_cosine >= batch->params.range_cosine || query->probe_count > 0 ||
			query->result_count >= batch->request->options.k)
			continue;
		query->pruning_cosine = batch->params.range_cosine;
		query->reserve_count = 0;
		query->beyond = -INFINITY;
		short_ones[short_count++] = queries[i];
	}
	draw_probe_sets(batch, short_ones, short_count);
	pfree(short_ones);
}
