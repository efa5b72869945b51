/*
 * exact.c
 *	  The exact shared scan over rows that the caller supplies.
 *
 * Rows gather in a tile.  One product bounds their distances to all the
 * queries, and only a pair whose bound could matter gets its true distance.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "kernels/kernels.h"
#include "kernels/select.h"
#include "model/alloc.h"
#include "search/answer.h"
#include "search/lower_bounds.h"

struct ExactSearch
{
	MemoryContext caller;
	MemoryContext context;
	const SearchRequest *request;
	ExactAccept accept;
	void *arg;
	Nearest *nearest; /* for each query */
	int live_queries;

	/* The vectors of all the queries that have a distance, and whose each is. */
	const float **query_vectors;
	int32 *owners;
	int vector_count;
	int visited; /* the vector whose bounds are being looked at */

	/* The tile: row r has vectors starts[r] .. starts[r + 1] - 1. */
	int dims; /* 0 before the first row */
	LowerBounds *lower;
	int capacity;
	Size vector_bytes;
	char *vectors;
	int row_count;
	ItemPointerData *rows;
	int32 *starts;
	double *sums; /* under maxsim, of the bounds of the query's vectors so far */
	float *bounds;
	int32 *positions;
};

ExactSearch *
exact_begin(const SearchRequest *request, ExactAccept accept, void *arg)
{
	MemoryContext caller = enter_new_context("batchivf exact");
	ExactSearch *exact = palloc(sizeof(ExactSearch));
	Size total = 0;

	request_keep_heap(request);
	*exact = (ExactSearch){caller, CurrentMemoryContext, request, accept, arg};
	for (int q = 0; q < request->query_count; q++)
		total += request->queries[q].count;
	exact->nearest = palloc(sizeof(Nearest) * request->query_count);
	exact->query_vectors = palloc(sizeof(float *) * total);
	exact->owners = palloc(sizeof(int32) * (total + 1));
	for (int q = 0; q < request->query_count; q++)
	{
		const Vectors *query = &request->queries[q];

		exact->nearest[q] = (Nearest){.limit = request->options.max_distance};
		if (!space_has_distance(request->space, query))
			continue;
		exact->live_queries++;
		for (int v = 0; v < query->count; v++)
		{
			exact->query_vectors[exact->vector_count] = query->values + (Size) v * query->dims;
			exact->owners[exact->vector_count++] = q;
		}
	}
	exact->owners[exact->vector_count] = -1;
	MemoryContextSwitchTo(caller);
	return exact;
}

static void
offer_row(ExactSearch *exact, int query, Neighbor neighbor)
{
	const SearchRequest *request = exact->request;
	MemoryContext outer;

	request->stats->rows_reranked++;
	if (neighbor.distance > exact->nearest[query].limit ||
		!distance_in_range(&request->options, neighbor.distance) ||
		(exact->accept && !exact->accept(exact->arg, query, &neighbor.row)))
		return;
	outer = MemoryContextSwitchTo(exact->caller);
	nearest_add(&exact->nearest[query], request->options.k, neighbor);
	MemoryContextSwitchTo(outer);
}

/* Offer a query the rows whose bounds are up to "highest", and above *lowest if that is given. */
static void
consider_between(ExactSearch *exact, int query, const float *bounds, const float *lowest,
				 float highest)
{
	const SearchRequest *request = exact->request;
	KeyMap keys = plain_keys(request->space->metric);
	Nearest *nearest = &exact->nearest[query];
	float limit = float_above(key_of(&keys, nearest->limit));
	int count = kernels()->positions_at_most(bounds, exact->row_count, Min(limit, highest),
											 exact->positions);

	CHECK_FOR_INTERRUPTS();
	for (int i = 0; i < count; i++)
	{
		int r = exact->positions[i];
		Neighbor neighbor = {.row = exact->rows[r]};

		if (bounds[r] > limit || (lowest != NULL && bounds[r] <= *lowest))
			continue;
		neighbor.distance = lower_bounds_distance(exact->lower, request->space, exact->starts[r],
												  exact->starts[r + 1] - exact->starts[r],
												  exact->visited, &request->queries[query]);
		Assert(request->space->native != NULL ||
			   bounds[r] <= float_above(key_of(&keys, neighbor.distance)));
		offer_row(exact, query, neighbor);
		limit = float_above(key_of(&keys, nearest->limit));
	}
}

/* Offer a query a tile.  If it lacks k rows, the lowest bounds go first, to rule out the rest. */
static void
consider_rows(ExactSearch *exact, int query, const float *bounds)
{
	int64 missing = exact->request->options.k - exact->nearest[query].answer.count;
	float likely;

	if (request_gave_up(exact->request, query))
		return;
	if (missing <= 0 || missing >= exact->row_count)
	{
		consider_between(exact, query, bounds, NULL, INFINITY);
		return;
	}
	likely = select_limit(bounds, exact->row_count, (int) missing, 0);
	consider_between(exact, query, bounds, NULL, likely);
	consider_between(exact, query, bounds, &likely, INFINITY);
}

static void
visit_bounds(void *arg, int vector, const float *bounds)
{
	ExactSearch *exact = arg;
	int query = exact->owners[vector];
	bool first = vector == 0 || exact->owners[vector - 1] != query;

	exact->visited = vector;
	if (exact->request->space->metric != METRIC_MAXSIM)
	{
		consider_rows(exact, query, bounds);
		return;
	}
	for (int r = 0; r < exact->row_count; r++)
	{
		float best = INFINITY;

		for (int v = exact->starts[r]; v < exact->starts[r + 1]; v++)
			best = Min(best, bounds[v]);
		exact->sums[r] = (first ? 0 : exact->sums[r]) + best;
	}
	if (exact->owners[vector + 1] == query)
		return;
	for (int r = 0; r < exact->row_count; r++)
		exact->bounds[r] = float_below(exact->sums[r]);
	consider_rows(exact, query, exact->bounds);
}

static float
key_limit(void *arg, int vector)
{
	const ExactSearch *exact = arg;
	KeyMap keys = plain_keys(exact->request->space->metric);

	return float_above(key_of(&keys, exact->nearest[exact->owners[vector]].limit));
}

/* Under maxsim no one vector's bound rules a row out. */
static void
flush_tile(ExactSearch *exact)
{
	bool is_maxsim = exact->request->space->metric == METRIC_MAXSIM;
	int visited;

	if (exact->row_count == 0)
		return;
	visited = lower_bounds_compute(exact->lower, exact->vectors, exact->starts[exact->row_count],
								   NULL, exact->vector_count, is_maxsim ? NULL : key_limit,
								   visit_bounds, exact);
	exact->request->stats->rows_scored +=
		(int64) exact->row_count * (is_maxsim ? exact->live_queries : visited);
	exact->row_count = 0;
}

static void
start_tiles(ExactSearch *exact, int dims)
{
	MemoryContext outer = MemoryContextSwitchTo(exact->context);
	int most = lower_bounds_tile_rows(dims);

	exact->dims = dims;
	exact->lower = lower_bounds_create(exact->request->space->metric, dims, exact->query_vectors,
									   exact->vector_count);
	exact->capacity = most;
	exact->vector_bytes = scanned_bytes(exact->request->space->metric, dims);
	exact->vectors = palloc(most * exact->vector_bytes);
	exact->rows = palloc(sizeof(ItemPointerData) * most);
	exact->starts = palloc0(sizeof(int32) * (most + 1));
	exact->sums = palloc(sizeof(double) * most);
	exact->bounds = palloc(sizeof(float) * most);
	exact->positions = palloc(sizeof(int32) * (most + SELECT_SLACK));
	MemoryContextSwitchTo(outer);
}

void
exact_add(ExactSearch *exact, ItemPointer row, const Vectors *value)
{
	int used;

	if (value->count > 0 && value->dims != exact->dims)
		request_check_dims(exact->request, value->dims, NULL);
	if (exact->live_queries == 0 || !space_has_distance(exact->request->space, value))
		return;

	/* A lone query shares no product, so a tile would only be one more copy. */
	if (exact->request->query_count == 1 && value->bits == NULL)
	{
		const SearchRequest *request = exact->request;

		request->stats->rows_scored++;
		if (!request_gave_up(request, 0))
			offer_row(exact, 0,
					  (Neighbor){space_distance(request->space, value, request->queries), *row});
		return;
	}
	if (exact->dims == 0)
		start_tiles(exact, value->dims);
	if (exact->row_count == lower_bounds_tile_rows(exact->dims) ||
		exact->starts[exact->row_count] + value->count > exact->capacity)
		flush_tile(exact);
	if (value->count > exact->capacity)
	{
		exact->capacity = value->count;
		exact->vectors = repalloc_huge(exact->vectors, value->count * exact->vector_bytes);
	}
	Assert((value->bits != NULL) == metric_is_of_bits(exact->request->space->metric));
	used = exact->starts[exact->row_count];
	memcpy(exact->vectors + used * exact->vector_bytes,
		   value->bits != NULL ? (const void *) value->bits : value->values,
		   value->count * exact->vector_bytes);
	exact->rows[exact->row_count++] = *row;
	exact->starts[exact->row_count] = used + value->count;
}

Answer *
exact_finish(ExactSearch *exact)
{
	int count = exact->request->query_count;
	Answer *answers = MemoryContextAlloc(exact->caller, sizeof(Answer) * count);

	flush_tile(exact);
	for (int q = 0; q < count; q++)
	{
		if (!exact->request->keeps_order)
			nearest_trim(&exact->nearest[q], exact->request->options.k);
		answers[q] = exact->nearest[q].answer;
	}
	MemoryContextDelete(exact->context);
	return answers;
}
