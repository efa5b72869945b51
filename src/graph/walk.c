/*
 * walk.c
 *	  Several walks at once, so that one's blocks come from memory while another's are scored.
 *
 * In each round a walk chooses a few steps, from its own rows alone.  So its path does not depend
 *on the walks beside it.  The constants here are judgements.
 */
#include "postgres.h"

#include <float.h>

#include "port/pg_bitutils.h"

#include "graph/walk.h"
#include "kernels/select.h"
#include "model/codes.h"
#include "model/costs.h"

#define WALKS_AT_ONCE 16
#define WIDEST 16

/* The further a query's neighbours lie, the more of them a reach misses, so it grows with that. */
#define MOST_DOUBLINGS 4.0f

#define FIRST_CAPACITY 256
#define SLOTS_FOR_A_ROW 2

/* The correlation between the errors of one row's estimates: the anchors lie near each other. */
#define SHARED_ERROR 0.4f

#define STEP_COST 220.0
#define STEP_BYTE_COST 0.08

typedef struct Step
{
	Walk *walk;
	uint32 home;
} Step;

typedef struct Walker
{
	const Graph *graph;
	const WalkParams *params;
	const WalkSource *source;
	int width;

	Step steps[WALKS_AT_ONCE * WIDEST]; /* of this round */
	int step_count;

	int16 *panel;
	Scratch room;
} Walker;

double
walk_step_cost(const Model *model)
{
	return STEP_COST + STEP_BYTE_COST * (double) graph_block_bytes(model) +
		   (model->codec->ops->expand ? BLOCK_ROWS * KERNEL_LANES * cost_of_scoring(model->codec)
									  : 0);
}

/* The slot that has a node, or the empty one where it belongs. */
static inline uint32 *
find_slot(const Walk *walk, Link link)
{
	uint32 mask = walk->capacity * SLOTS_FOR_A_ROW - 1;
	uint64 node = link << (64 - LINK_NODE_BITS);
	uint32 at = (uint32) ((node >> (64 - LINK_NODE_BITS)) * UINT64CONST(0x9E3779B97F4A7C15) >> 40);

	for (;; at++)
	{
		uint32 *slot = &walk->slots[at & mask];

		if (*slot == 0 || walk->links[*slot - 1] << (64 - LINK_NODE_BITS) == node)
			return slot;
	}
}

static void
clear_slots(Walk *walk)
{
	memset(walk->slots, 0, sizeof(uint32) * walk->capacity * SLOTS_FOR_A_ROW);
}

static void
grow(Walk *walk)
{
	Walk old = *walk;
	Size capacity = walk->capacity = Max(FIRST_CAPACITY, 2 * old.capacity);

	walk->links = palloc_huge(capacity * (sizeof(Link) + sizeof(float) * (4 + SLOTS_FOR_A_ROW)));
	walk->estimates = (float *) (walk->links + capacity);
	walk->open = walk->estimates + capacity;
	walk->variances = walk->open + capacity;
	walk->sightings = (int32 *) (walk->variances + capacity);
	walk->slots = (uint32 *) (walk->sightings + capacity);
	clear_slots(walk);
	for (int i = 0; i < old.count; i++)
	{
		walk->links[i] = old.links[i];
		walk->estimates[i] = old.estimates[i];
		walk->open[i] = old.open[i];
		walk->variances[i] = old.variances[i];
		walk->sightings[i] = old.sightings[i];
		*find_slot(walk, old.links[i]) = i + 1;
	}
	if (old.links != NULL)
		pfree(old.links);
}

static inline int
add_row(Walk *walk, uint32 *slot, Link link, float estimate, float error)
{
	int at = walk->count++;

	Assert(at < walk->capacity);
	*slot = at + 1;
	walk->links[at] = link;
	walk->estimates[at] = walk->open[at] = estimate;
	walk->variances[at] = error * error;
	walk->sightings[at] = 1;
	return at;
}

void
walk_add_seed(Walk *walk, Link link, float estimate, float error)
{
	int at;

	if (walk->count == walk->capacity)
		grow(walk);
	at = add_row(walk, find_slot(walk, link), link, estimate, error);
	if (link_home(link) == NO_HOME)
		walk->open[at] = INFINITY;
}

void
walk_add_hidden(Walk *walk, Link link)
{
	walk_add_seed(walk, link, INFINITY, 0);
	walk->sightings[walk->count - 1] = 0;
}

int
walk_find(const Walk *walk, Link link)
{
	return walk->count > 0 ? (int) *find_slot(walk, link) - 1 : -1;
}

float
walk_error(const Walk *walk, int position)
{
	return sqrtf(walk->variances[position] *
				 (1 + SHARED_ERROR * (float) (walk->sightings[position] - 1)));
}

/* Note a row that a block has, and return its position.  Estimates are weighed by their errors. */
static inline int
meet_row(Walk *walk, Link link, float estimate, float error)
{
	uint32 *slot = find_slot(walk, link);
	int at = (int) *slot - 1;
	float gain;

	if (at < 0)
		return add_row(walk, slot, link, estimate, error);
	if (unlikely(walk->sightings[at] == 0))
		return at;
	gain = walk->variances[at] / (walk->variances[at] + error * error + FLT_MIN);
	walk->estimates[at] += gain * (estimate - walk->estimates[at]);
	walk->open[at] = walk->open[at] == INFINITY ? INFINITY : walk->estimates[at];
	walk->variances[at] = gain * error * error;
	walk->sightings[at]++;
	return at;
}

static ItemSpot
locate_step(void *arg, int step)
{
	const Walker *walker = arg;
	const Graph *graph = walker->graph;

	return spot_in_stream(graph->store, &graph->stream,
						  graph_block_position(&graph->blocks, walker->steps[step].home),
						  graph->blocks.bytes);
}

static void
take_step(void *arg, int step, const char *bytes)
{
	const Walker *walker = arg;
	Walk *walk = walker->steps[step].walk;
	const uint8 *codes = (const uint8 *) bytes;
	const Model *model = walker->graph->model;
	const BlockLinks *block = graph_block_links(model, codes);
	const float *scales = ((const RowTerms *) codes)->scale;
	float product =
		(float) kernels()->byte_sum(block->anchor, walk->point->elements, model->coded_dims) *
		block->unit * walk->point->unit;
	float base = pretransform_is_ip(model->transform)
					 ? -product
					 : walk->point->square + block->square - 2 * product;
	float error = codes_error(model->transform, model->codec, walk->table, base);
	Lane lane = codes_lane(model, walk->table, base, walk->margin, walk->limit);
	const void *table = walk->table->data;
	float scores[BLOCK_ROWS] pg_attribute_aligned(32);
	uint32 hits;

	codes_score(model, codes, codes_open_block(model, codes, walker->panel), &table, &lane, 1,
				scores, &hits);

	/* The block's own nodes are noted in any case, so that none leads here again. */
	for (hits = (hits | block->members) & block->used; hits != 0; hits &= hits - 1)
	{
		int slot = pg_rightmost_one_pos32(hits);
		float own_error = error * scales[slot];
		int at =
			meet_row(walk, block->links[slot], scores[slot] + walk->margin * own_error, own_error);

		walk->open[at] = block->members >> slot & 1 ? INFINITY : walk->open[at];
	}
}

static void
update_limit(const Walker *walker, Walk *walk)
{
	const WalkParams *params = walker->params;
	int k = Max(params->k, WALK_LEAST_K);
	float hardness;
	float reach;

	walk->kth = walk->count < k ? INFINITY : select_limit(walk->estimates, walk->count, k, 0);
	hardness = (walk->kth - params->point.usual) / Max(params->point.spread, FLT_MIN);
	reach = params->point.reach + params->point.doubling * Min(Max(hardness, 0), MOST_DOUBLINGS);

	/* Products have no zero to measure from, but the rows have a length of about 1. */
	if (walk->kth == INFINITY)
		walk->limit = FLT_MAX;
	else if (pretransform_is_ip(walker->graph->model->transform))
		walk->limit = walk->kth + reach;
	else
		walk->limit = walk->kth + reach * Max(walk->kth, 0);
}

static void
queue_step(Walker *walker, int first, Walk *walk, uint32 home)
{
	for (int i = first; i < walker->step_count; i++)
		if (walker->steps[i].home == home)
			return;
	for (int i = 0; i < walk->barred_count; i++)
		if (walk->barred[i] == home)
			return;
	walker->steps[walker->step_count++] = (Step){walk, home};
	walk->steps++;
}

/* Queue a walk's next steps.  Returns false if it has ended. */
static bool
choose_steps(Walker *walker, Walk *walk)
{
	Size room = walk->capacity + SELECT_SLACK;
	int32 *within = scratch_reserve(&walker->room, CurrentMemoryContext, sizeof(int32) * 4 * room);
	int first = walker->step_count;
	int count;

	update_limit(walker, walk);
	count = kernels()->positions_at_most(walk->open, walk->count, walk->limit, within);
	walk->gave_up = count > 0 && walk->steps >= walker->params->most_steps;
	if (count == 0 || walk->gave_up)
		return false;
	if (count > walker->width)
	{
		int32 *best = within + room;
		float *values = (float *) (best + room);

		for (int i = 0; i < count; i++)
			values[i] = walk->open[within[i]];
		select_smallest(values, count, walker->width, values + room, best);
		for (count = 0; count < walker->width; count++)
			within[count] = within[best[count]];
	}
	for (int i = 0; i < count; i++)
	{
		queue_step(walker, first, walk, link_home(walk->links[within[i]]));
		walk->open[within[i]] = INFINITY;
	}
	if (walker->step_count == first)
		return choose_steps(walker, walk);
	while (walk->count + BLOCK_ROWS * (walker->step_count - first) > walk->capacity)
		grow(walk);
	return true;
}

static void
bar_best_homes(Walk *walk, int count)
{
	float *scratch = palloc(sizeof(float) * walk->count);

	if (walk->barred != NULL)
		pfree(walk->barred);
	walk->barred = palloc(sizeof(uint32) * (walk->count + SELECT_SLACK));
	walk->barred_count = Min(count, walk->count);
	if (walk->barred_count > 0)
		select_smallest(walk->estimates, walk->count, walk->barred_count, scratch,
						(int32 *) walk->barred);
	for (int i = 0; i < walk->barred_count; i++)
		walk->barred[i] = link_home(walk->links[walk->barred[i]]);
	pfree(scratch);
}

/* Fill a place with the next walk that has a step to take, if there is one. */
static bool
start_walk(Walker *walker, Walk *walk)
{
	const WalkSource *source = walker->source;

	while (!walker->graph->reader->stale)
	{
		if (walk->count > 0)
			clear_slots(walk);
		walk->count = walk->steps = 0;
		if (!source->start(source->arg, walk))
			return false;
		if (walker->params->barred > 0)
			bar_best_homes(walk, walker->params->barred);
		if (choose_steps(walker, walk))
			return true;
		source->finish(source->arg, walk);
	}
	return false;
}

void
walk_all(const Graph *graph, const WalkParams *params, const WalkSource *source)
{
	Walk walks[WALKS_AT_ONCE] = {0};
	Walk *busy[WALKS_AT_ONCE];
	int count = 0;
	Walker walker = {.graph = graph,
					 .params = params,
					 .source = source,
					 .width = Min(4 + params->k / 8, WIDEST),
					 .panel = palloc_cache_aligned(codes_panel_bytes(graph->model))};

	for (; count < WALKS_AT_ONCE && start_walk(&walker, &walks[count]); count++)
		busy[count] = &walks[count];
	while (count > 0)
	{
		int left = 0;

		gather_items(graph->store, &(ScatteredItems){walker.step_count, graph->blocks.bytes,
													 &walker, locate_step, take_step});
		walker.step_count = 0;
		for (int i = 0; i < count && !reader_is_stale(graph->reader); i++)
		{
			bool goes_on = choose_steps(&walker, busy[i]);

			if (!goes_on)
				source->finish(source->arg, busy[i]);
			if (goes_on || start_walk(&walker, busy[i]))
				busy[left++] = busy[i];
		}
		count = graph->reader->stale ? 0 : left;
	}
}
