/*
 * probe.c
 *	  Choosing the lists of each probe set.
 *
 * The first set is the nearest lists, and later ones are drawn from a reserve.
 * A query that goes by risk keeps the next nearest lists there, and draws as
 * many as bring its risk within the limit.  One that goes by bounds keeps the
 * lists with the lowest, and draws those whose bound the k-th row so far has not
 * beaten.  model/operating_point.h says which does which.  A query that wants
 * more than its reserve has the lists scored again, for a larger one.  The
 * constants here are judgements.
 */
#include "postgres.h"

#include "kernels/select.h"
#include "search/batch.h"

/* With two levels, the first probe set is chosen among so many lists, or so many a probe. */
#define LISTS_TO_CHOOSE_AMONG 3072
#define LISTS_FOR_A_PROBE 32

#define LARGEST_RESERVE 512

/* Under a filter, a reserve by risk serves until so many times the lists have been probed. */
#define RESERVE_GROWTH 4

/* With no filter the first probes give the recall, and a lower cosine catches only outliers. */
#define ASSUME_VISIBLE_COSINE_SHARE 0.7f

/* Queries have their lists scored this many at a time, while they are in cache. */
#define COARSE_GROUP 128

/* And so many are taken into a reduced space together. */
#define REDUCED_GROUP 16

typedef struct ListChoice
{
	Batch *batch;
	const int32 *queries;
	bool first;
	float *bounds;
	float *scratch;
	int32 *positions;
} ListChoice;

/* Transform some queries into the model's space, and note which are beyond its estimates. */
static void
transform_queries(const Model *model, QueryState *queries, int count, float *out, float *tails)
{
	for (Size i = 0; i < (Size) count; i++)
		queries[i].rerank_all |= !pretransform_query(model->transform, queries[i].value.values,
													 out + i * model->dims, &queries[i].list_keys);
	model_reduce(model, out, count, tails);
}

/* Give each query its lookup table, and its rounded form for the coarse quantizer. */
static void
make_tables_and_points(Batch *batch, bool scored, bool routed)
{
	const Model *model = batch->view->model;
	Size table_bytes = scored ? TYPEALIGN(CACHE_LINE, model->codec->table_bytes) : 0;
	Size point_bytes = int16_vector_bytes(model->coded_dims);
	Size seen_bytes = (model->lists + 7) / 8;
	Size each = table_bytes + (routed ? TYPEALIGN(CACHE_LINE, point_bytes + seen_bytes) : 0);
	int group = model->reduction != NULL ? Min(REDUCED_GROUP, batch->query_count) : 1;
	char *room = palloc_cache_aligned(each * batch->query_count);
	float *transformed =
		palloc(sizeof(float) * model->dims * group + quantizer_scratch_bytes(model->coded_dims));
	float tails[REDUCED_GROUP];

	for (int q = 0; q < batch->query_count; q++, room += each)
	{
		QueryState *query = &batch->queries[q];
		const float *reduced = transformed + (Size) (q % group) * model->coded_dims;

		if (q % group == 0)
			transform_queries(model, query, Min(group, batch->query_count - q), transformed, tails);
		if (scored)
		{
			query->row_keys = query->list_keys;
			query->table.data = room;
			model->codec->ops->make_table(model->codec, reduced, &query->table,
										  transformed + (Size) model->dims * group);
		}
		if (routed)
		{
			query->point =
				model_point(model, reduced, tails[q % group], (int16 *) (room + table_bytes));
			query->seen = memset(room + table_bytes + point_bytes, 0, seen_bytes);
		}
	}
	pfree(transformed);
}

static void
prepare_queries(Batch *batch)
{
	const Model *model = batch->view->model;
	const SearchParams *params = &batch->params;
	bool whole_keys = params->route == ROUTE_WHOLE_KEYS;
	bool scored = !params->flat && !(whole_keys && params->rerank_all);
	bool routed = !params->every_list || (whole_keys && scored);

	for (int q = 0; q < batch->query_count; q++)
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
	}
	if (scored || routed)
		make_tables_and_points(batch, scored, routed);
}

static inline bool
is_probed(const QueryState *query, int list)
{
	return query->seen[list / 8] & 1 << list % 8;
}

static void
add_probe(Batch *batch, QueryState *query, Probe probe)
{
	Assert(!is_probed(query, probe.list));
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
choose_by_bounds(const ListChoice *choice, QueryState *query, const float *scores,
				 const int32 *lists, int count)
{
	Batch *batch = choice->batch;
	const SearchParams *params = &batch->params;
	int first = choice->first ? params->first_probes : 0;
	int probed = query->probed + first;
	int reserve = reserve_size(params, probed, count - probed);

	if (choice->first && (!params->adaptive || params->assume_visible))
		reserve = 0;
	allocate_probes(query, first, reserve);
	if (reserve > 0 || params->adaptive)
		compute_bounds(choice, query->pruning_cosine, scores, lists, count);
	if (choice->first)
		select_smallest(list_priorities(batch->view->calibration,
										(ListScores){scores, lists, count},
										choice->scratch + count),
						count, first, choice->scratch, choice->positions);
	for (int i = 0; i < first; i++)
	{
		int at = choice->positions[i];

		add_probe(batch, query, (Probe){lists ? lists[at] : at, scores[at]});
		choice->bounds[at] = INFINITY;
	}

	/* For later probe sets every list is scored, so positions are list numbers. */
	for (int list = 0; !choice->first && list < count; list++)
		if (is_probed(query, list))
			choice->bounds[list] = INFINITY;
	if (reserve > 0)
		fill_reserve(choice, query, scores, lists, count, reserve);
	else if (params->adaptive && count > probed)
		query->beyond = select_limit(choice->bounds, count, 1, 0);
}

/* With no filter few queries need a reserve, so none is made until they do. */
static void
choose_by_rank(const ListChoice *choice, QueryState *query, const float *scores, const int32 *lists,
			   int count)
{
	Batch *batch = choice->batch;
	const SearchParams *params = &batch->params;
	int first = choice->first ? params->first_probes : 0;
	int probed = query->probed + first;
	int reserve =
		Min((RESERVE_GROWTH - 1) * probed + 8, Max(LARGEST_RESERVE, params->first_probes));
	int ranked;

	reserve = choice->first && params->assume_visible ? 0 : Min(reserve, count - probed);
	ranked = profile_horizon(probed + reserve, count);
	profile_lists(batch->view->model, batch->view->calibration, (ListScores){scores, lists, count},
				  ranked, choice->scratch, choice->positions, query->profile);
	allocate_probes(query, first, reserve);
	for (int rank = 0; rank < ranked && (rank < first || query->reserve_count < reserve); rank++)
	{
		int at = choice->positions[rank];
		Probe probe = {lists ? lists[at] : at, scores[at]};

		if (rank < first)
			add_probe(batch, query, probe);
		else if (!is_probed(query, probe.list))
			query->reserve[query->reserve_count++] = probe;
	}
}

static void
take_list_scores(void *arg, int point, float *scores, const int32 *lists, int count)
{
	const ListChoice *choice = arg;
	QueryState *query = &choice->batch->queries[choice->queries[point]];

	if (query->profile != NULL)
		choose_by_rank(choice, query, scores, lists, count);
	else
		choose_by_bounds(choice, query, scores, lists, count);
}

static void
choose_lists(Batch *batch, const int32 *queries, int count, bool first)
{
	const Model *model = batch->view->model;
	ListChoice choice = {.batch = batch, .first = first};
	int enough = model->lists;

	if (first)
		enough = Max(LISTS_TO_CHOOSE_AMONG, LISTS_FOR_A_PROBE * batch->params.first_probes);
	choice.bounds = palloc(sizeof(float) * (4 * model->lists + SELECT_SLACK));
	choice.scratch = choice.bounds + model->lists;
	choice.positions = (int32 *) (choice.scratch + (Size) 2 * model->lists);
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
	ListProfile *profiles;

	batch->generation = generation;
	batch->view = &batch->reader->generations[generation];
	batch->params = params;
	batch->active = palloc(sizeof(int32) * batch->query_count);
	batch->active_count = batch->query_count;
	prepare_queries(batch);
	if (params.every_list)
		return;
	profiles = params.by_risk ? palloc_huge(sizeof(ListProfile) * batch->query_count) : NULL;
	for (int q = 0; q < batch->query_count; q++)
	{
		QueryState *query = &batch->queries[q];

		query->profile = params.by_risk && !query->rerank_all ? &profiles[q] : NULL;
		query->goal = 0;
		query->alarm = params.alarm;
	}
	choose_lists(batch, batch->active, batch->active_count, true);
}

void
probe_keep_nearest(const Batch *batch, QueryState *query, int count)
{
	const Calibration *calibration = batch->view->calibration;
	Probe *probes = query->probe_set;

	for (int kept = 0; count < query->probe_count && kept < count; kept++)
	{
		float lowest = INFINITY;
		int best = kept;
		Probe nearest;

		for (int p = kept; p < query->probe_count; p++)
		{
			float priority = list_priority(calibration, probes[p].list, probes[p].score);

			best = priority < lowest ? p : best;
			lowest = Min(lowest, priority);
		}
		nearest = probes[best];
		probes[best] = probes[kept];
		probes[kept] = nearest;
	}
	query->probe_count = Min(query->probe_count, count);
}

void
probe_take_rest(QueryState *query)
{
	query->probe_set += query->probe_count;
	query->probe_count = query->probed - query->probe_count;
}

void
probe_as_filtered(const Batch *batch, QueryState *query)
{
	query->pruning_cosine = batch->params.pruning_cosine;
	query->beyond = query->alarm = -INFINITY;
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

/*
 * Probe the reserve's lists within the limit.  It only falls, so the rest will never be
 * wanted.  Returns false if the lists must be scored first.
 */
static bool
draw_by_bounds(Batch *batch, QueryState *query, bool just_scored)
{
	double limit = highest_bound(batch, query);

	if (limit == -INFINITY)
		return true;
	for (int i = 0; i < query->reserve_count; i++)
		if (query->bounds[i] <= limit)
			add_probe(batch, query, query->reserve[i]);
	query->reserve_count = 0;
	return query->probe_count > 0 || query->beyond > limit || just_scored;
}

/* Give the results of the last probe set their shells.  Lists are probed in order of rank. */
static void
note_shells(const Batch *batch, QueryState *query, int32 *places)
{
	int before = query->probed - query->probe_count;

	for (int p = 0; p < query->probe_count; p++)
		places[query->probe_set[p].list] = p;
	for (int i = 0; i < query->result_count; i++)
	{
		ResultRow *result = &query->results[i];
		int place;

		if (result->shell != SHELL_NOT_KNOWN)
			continue;
		place = places[result->list];
		Assert(query->probe_set[place].list == result->list);
		result->shell = shell_of(before + place);
		result->priority =
			list_priority(batch->view->calibration, result->list, query->probe_set[place].score);
	}
}

/* How many lists the query should have probed by the end of its next set. */
static int
next_goal(const Batch *batch, const QueryState *query)
{
	RiskModel risk = batch->view->calibration->risk;
	Progress progress = {query->probed,
						 float_above(key_of(&query->list_keys, furthest_wanted(batch, query)))};
	Outlook outlook;
	int step;

	for (int i = 0; i < query->result_count; i++)
		progress_add(&progress, query->results[i].shell, query->results[i].priority);
	outlook = outlook_for(query->profile, risk.spread, &progress);
	step = outlook_step(&outlook, risk.growth, batch->params.risk_limit);
	if (step == 0 || outlook_risk(&outlook, risk.growth, 0) <= query->alarm)
		return query->probed;
	return Min(shell_end(shell_of(query->probed - 1) + step), batch->params.max_probes);
}

/* Probe the nearest lists in the reserve.  Returns false if the lists must be scored first. */
static bool
draw_by_risk(Batch *batch, QueryState *query)
{
	if (query->probed == batch->params.max_probes)
		return true;
	if (query->goal <= query->probed)
	{
		if (profile_horizon(query->probed, query->profile->lists) > query->profile->ranked)
			return false;
		query->goal = next_goal(batch, query);
	}
	if (query->goal > query->probed)
	{
		/* Half a probe set would cost a round. */
		if (query->reserve_count < Min(query->goal - query->probed, LARGEST_RESERVE))
			return false;
		query->alarm = -INFINITY;
		for (; query->probed < query->goal && query->reserve_count > 0; query->reserve_count--)
			add_probe(batch, query, *query->reserve++);
	}
	return true;
}

static void
draw_probe_sets(Batch *batch, const int32 *queries, int count)
{
	int32 *pending = palloc(sizeof(int32) * (count + batch->view->model->lists));
	int32 *places = pending + count;

	for (int i = 0; i < count; i++)
	{
		QueryState *query = &batch->queries[queries[i]];

		if (!batch->params.every_list && query->profile != NULL)
			note_shells(batch, query, places);
		query->probe_count = 0;
		pending[i] = queries[i];
	}
	for (bool scored = false; count > 0 && !batch->params.every_list; scored = true)
	{
		int left = 0;

		for (int i = 0; i < count; i++)
		{
			QueryState *query = &batch->queries[pending[i]];

			if (!(query->profile ? draw_by_risk(batch, query)
								 : draw_by_bounds(batch, query, scored)))
				pending[left++] = pending[i];
		}
		count = left;
		if (count > 0)
			choose_lists(batch, pending, count, false);
	}
	pfree(pending);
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

		if (batch->params.every_list || batch->params.range_cosine == 0 || query->probe_count > 0 ||
			query->result_count >= batch->request->options.k ||
			(query->profile == NULL && query->pruning_cosine >= batch->params.range_cosine))
			continue;
		query->profile = NULL;
		query->pruning_cosine = batch->params.range_cosine;
		query->reserve_count = 0;
		query->beyond = -INFINITY;
		short_ones[short_count++] = queries[i];
	}
	draw_probe_sets(batch, short_ones, short_count);
	pfree(short_ones);
}
