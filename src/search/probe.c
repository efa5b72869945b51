/*
 * probe.c
 *	  Choosing the lists of each wave.
 *
 * The first wave is the nearest lists.  Routing also sets aside a reserve of
 * the lists with the lowest bounds, and the next wave is those of them whose
 * bound the k-th row so far has not beaten.  A query that wants more than its
 * reserve is routed again, for a larger one.
 */
#include "postgres.h"

#include "kernels/select.h"
#include "search/batch.h"

/* A two-level router scores at least this many lists for a first wave, and so many a probe. */
#define LISTS_TO_CHOOSE_AMONG 3072
#define LISTS_FOR_A_PROBE 32

#define LARGEST_RESERVE 512

/* When every row counts, the first probes suffice, and the reach only catches odd queries. */
#define TRUSTING_REACH 0.7f

/* Queries are made ready and routed this many at a time, while they are in cache. */
#define ROUTING_GROUP 128

typedef struct Routing
{
	Batch *batch;
	const int32 *queries;
	bool first;
	float *bounds;
	float *scratch;
	int32 *positions;
} Routing;

void
probe_prepare(Batch *batch)
{
	const Model *model = batch->view->model;
	const Tactics *tactics = &batch->tactics;
	Size table_bytes = tactics->flat ? 0 : TYPEALIGN(64, model->coder->table_bytes);
	Size route_bytes = tactics->every_list ? 0 : point_bytes(model->dims) + (model->lists + 7) / 8;
	Size each = table_bytes + TYPEALIGN(64, route_bytes);
	char *room = MemoryContextAllocHuge(CurrentMemoryContext, each * batch->query_count + 63);
	float *framed = palloc(sizeof(float) * model->dims + quantizer_scratch_bytes(model->dims));

	room = (char *) TYPEALIGN(64, room);
	batch->active_count = batch->query_count;
	for (int q = 0; q < batch->query_count; q++, room += each)
	{
		Query *query = &batch->queries[q];

		batch->active[q] = q;
		query->row_keys = plain_keys(model->metric);
		query->blind = false;
		if (each == 0)
			continue;
		query->blind = !frame_query(model->frame, query->value.values, framed, &query->list_keys);
		query->blind |= tactics->blind;
		if (!tactics->flat)
		{
			query->row_keys = query->list_keys;
			query->table.data = room;
			model->coder->ops->make_table(model->coder, framed, &query->table,
										  framed + model->dims);
		}
		if (!tactics->every_list)
		{
			query->point = point_from(framed, model->dims, (int16 *) (room + table_bytes));
			query->seen = (uint8 *) room + table_bytes + point_bytes(model->dims);
		}
	}
	pfree(framed);
}

static void
add_to_wave(Batch *batch, Query *query, Probe probe)
{
	query->wave[query->wave_count++] = probe;
	query->seen[probe.list / 8] |= 1 << probe.list % 8;
	query->probed++;
	batch->request->stats->lists_probed++;
}

/* Room for a wave, which later waves reuse, and for a reserve. */
static void
allocate_probes(Query *query, int first, int reserve)
{
	if (query->wave != NULL)
		pfree(query->wave);
	query->wave =
		palloc(sizeof(Probe) * Max(first, reserve) + (sizeof(Probe) + sizeof(float)) * reserve);
	query->wave_count = 0;
	query->reserve = query->wave + Max(first, reserve);
	query->bounds = (float *) (query->reserve + reserve);
	query->reserve_count = 0;
	query->beyond = -INFINITY;
}

static int
reserve_size(const Tactics *tactics, int probed, int available)
{
	int wanted = tactics->adaptive ? 3 * probed + 8 : probed;

	wanted = Min(wanted, Max(LARGEST_RESERVE, tactics->first_probes));
	return Min(wanted, Min(available, tactics->max_probes - probed));
}

static void
compute_bounds(const Routing *routing, float reach, const float *scores, const int32 *lists,
			   int count)
{
	const GenerationView *view = routing->batch->view;
	const float *radii = view->calibration->radii;

	if (!routing->batch->tactics.adaptive)
	{
		memcpy(routing->bounds, scores, sizeof(float) * count);
		return;
	}
	if (lists != NULL)
	{
		for (int i = 0; i < count; i++)
			routing->scratch[i] = radii[lists[i]];
		radii = routing->scratch;
	}
	effort_bounds(view->model, scores, radii, reach, count, routing->bounds);
}

/* Lists that are not to be chosen have an infinite bound. */
static void
fill_reserve(const Routing *routing, Query *query, const float *scores, const int32 *lists,
			 int count, int wanted)
{
	select_smallest(routing->bounds, count, wanted, routing->scratch, routing->positions);
	for (int i = 0; i < wanted; i++)
	{
		int at = routing->positions[i];

		query->reserve[i] = (Probe){lists ? lists[at] : at, scores[at]};
		query->bounds[i] = routing->bounds[at];
		query->beyond = Max(query->beyond, routing->bounds[at]);
	}
	query->reserve_count = wanted;
}

static void
take_routes(void *arg, int point, float *scores, const int32 *lists, int count)
{
	const Routing *routing = arg;
	Batch *batch = routing->batch;
	const Tactics *tactics = &batch->tactics;
	Query *query = &batch->queries[routing->queries[point]];
	int first = routing->first ? tactics->first_probes : 0;
	int probed = query->probed + first;
	int reserve = reserve_size(tactics, probed, count - probed);

	if (routing->first && (!tactics->adaptive || tactics->trusting))
		reserve = 0;
	allocate_probes(query, first, reserve);
	if (reserve > 0 || tactics->adaptive)
		compute_bounds(routing, query->reach, scores, lists, count);
	if (routing->first)
		select_smallest(scores, count, first, routing->scratch, routing->positions);
	for (int i = 0; i < first; i++)
	{
		int at = routing->positions[i];

		add_to_wave(batch, query, (Probe){lists ? lists[at] : at, scores[at]});
		routing->bounds[at] = INFINITY;
	}

	/* After the first time, all the lists are scored. */
	for (int list = 0; !routing->first && list < count; list++)
		if (query->seen[list / 8] & 1 << list % 8)
			routing->bounds[list] = INFINITY;
	if (reserve > 0)
		fill_reserve(routing, query, scores, lists, count, reserve);
	else if (tactics->adaptive && count > probed)
		query->beyond = select_limit(routing->bounds, count, 1, 0);
}

static void
route(Batch *batch, const int32 *queries, int count, bool first)
{
	const Model *model = batch->view->model;
	Routing routing = {.batch = batch, .first = first};
	int enough = model->lists;

	if (first)
		enough = Max(LISTS_TO_CHOOSE_AMONG, LISTS_FOR_A_PROBE * batch->tactics.first_probes);
	routing.bounds = palloc(sizeof(float) * (3 * model->lists + SELECT_SLACK));
	routing.scratch = routing.bounds + model->lists;
	routing.positions = (int32 *) (routing.scratch + model->lists);
	for (int done = 0; done < count; done += ROUTING_GROUP)
	{
		int part = Min(ROUTING_GROUP, count - done);
		Point points[ROUTING_GROUP];

		routing.queries = queries + done;
		for (int i = 0; i < part; i++)
			points[i] = batch->queries[routing.queries[i]].point;
		router_route(model->router, points, part, frame_by_product(model->frame), enough,
					 take_routes, &routing);
	}
	pfree(routing.bounds);
}

void
probe_first(Batch *batch)
{
	int lists = batch->view->model->lists;

	for (int a = 0; a < batch->active_count; a++)
	{
		Query *query = &batch->queries[batch->active[a]];

		query->probed = 0;
		query->reach = batch->tactics.reach * (batch->tactics.trusting ? TRUSTING_REACH : 1);
		if (batch->tactics.every_list)
		{
			query->probed = lists;
			batch->request->stats->lists_probed += lists;
		}
		else
			memset(query->seen, 0, (lists + 7) / 8);
	}
	if (!batch->tactics.every_list)
		route(batch, batch->active, batch->active_count, true);
}

void
probe_distrust(const Batch *batch, Query *query)
{
	query->reach = batch->tactics.reach;
	query->beyond = -INFINITY;
}

/* The highest bound that is worth a probe, or minus infinity if none is. */
static double
highest_bound(const Batch *batch, const Query *query)
{
	double furthest = settle_furthest(batch, query);

	if (query->probed == batch->tactics.max_probes)
		return -INFINITY;
	if (!batch->tactics.adaptive)
		return furthest == INFINITY ? INFINITY : -INFINITY;
	return query->blind ? INFINITY : key_of(&query->list_keys, furthest);
}

/* The limit only falls, so what is left of the reserve will never be wanted. */
static void
draw_reserve(Batch *batch, Query *query, double limit)
{
	for (int i = 0; i < query->reserve_count; i++)
		if (query->bounds[i] <= limit)
			add_to_wave(batch, query, query->reserve[i]);
	query->reserve_count = 0;
}

void
probe_next(Batch *batch, const int32 *queries, int count)
{
	int32 *again = palloc(sizeof(int32) * count);
	int again_count = 0;

	for (int i = 0; i < count; i++)
	{
		Query *query = &batch->queries[queries[i]];
		double limit = highest_bound(batch, query);

		query->wave_count = 0;
		if (limit == -INFINITY)
			continue;
		draw_reserve(batch, query, limit);
		if (query->wave_count == 0 && query->beyond <= limit)
			again[again_count++] = queries[i];
	}
	if (again_count > 0)
		route(batch, again, again_count, false);
	for (int i = 0; i < again_count; i++)
		draw_reserve(batch, &batch->queries[again[i]],
					 highest_bound(batch, &batch->queries[again[i]]));
	pfree(again);
}
