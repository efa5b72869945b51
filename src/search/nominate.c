/*
 * nominate.c
 *	  Ordering the rows that are worth a true maxsim distance.
 *
 * Every vector of every query goes through one shared scan and keeps its best
 * entries.  A row is credited with how far its best entry beats the last one
 * kept, summed over the query's vectors.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "search/maxsim.h"

typedef struct Poll
{
	Batch batch; /* with a Query for each vector, numbered by its query's place in the poll */
	Canvass canvass;
	TaskList *hits; /* for each query: row, vector and estimated distance */
	float *floors;	/* for each vector: the distance of the last entry kept */
} Poll;

static void
choose_tactics(Poll *poll)
{
	Batch *batch = &poll->batch;
	SearchOptions options = batch->request->options;
	Tactics *tactics = &batch->tactics;

	options.k = poll->canvass.depth / 16;
	options.max_distance = INFINITY;
	*tactics = tactics_for(batch->view, &options, true);
	tactics->first_probes =
		Min(tactics->first_probes * poll->canvass.widening, tactics->max_probes);
	tactics->adaptive = false;
}

static void
record_hits(Poll *poll, int vector)
{
	Query *query = &poll->batch.queries[vector];
	const Pool *pool = &query->pool;
	float distance = INFINITY;

	pool_sort(&query->pool);
	for (int i = 0; i < Min(pool->count, poll->canvass.depth); i++)
	{
		int at = pool->order[i];
		double estimate = pool->scores[at] / query->row_keys.factor - query->row_keys.shift;

		distance = (float) Max(-1e30, Min(1e30, estimate));
		tasks_add(&poll->hits[query->number], pool->candidates[at].row, vector, 0)->score =
			distance;
	}

	/* A generation that is being built may hold only a few near entries, which set no floor. */
	if (poll->batch.generation == 0 || pool->count >= poll->canvass.depth ||
		poll->floors[vector] == INFINITY)
		poll->floors[vector] = Min(poll->floors[vector], distance);
}

static void
poll_generation(Poll *poll, int generation)
{
	Batch *batch = &poll->batch;

	batch->generation = generation;
	batch->view = &batch->reader->generations[generation];
	choose_tactics(poll);
	probe_prepare(batch);
	probe_first(batch);
	for (int v = 0; v < batch->query_count; v++)
		pool_start(&batch->queries[v].pool, poll->canvass.depth, 0, INFINITY);
	scan_waves(batch, NULL, NULL);
	for (int v = 0; v < batch->query_count; v++)
	{
		CHECK_FOR_INTERRUPTS();
		record_hits(poll, v);
	}
}

/* The sort is stable, so a vector's hits on a row are together, the best first. */
static Nominees
rank_rows(const Poll *poll, TaskList *hits, MemoryContext context)
{
	TaskList ranking = {0};
	Nominees nominees;

	tasks_sort(hits);
	for (int first = 0, at = 0; first < hits->count; first = at)
	{
		float credit = 0;
		uint32 bits;

		for (; at < hits->count && hits->tasks[at].key == hits->tasks[first].key; at++)
			if (at == first || hits->tasks[at].query != hits->tasks[at - 1].query)
				credit += fmaxf(0, poll->floors[hits->tasks[at].query] - hits->tasks[at].score);

		/* Floats above zero order as their bits do. */
		memcpy(&bits, &credit, sizeof(bits));
		tasks_add(&ranking, PG_UINT32_MAX - bits, 0, first);
	}
	tasks_sort(&ranking);
	nominees.count = ranking.count;
	nominees.rows = MemoryContextAllocHuge(context, sizeof(uint64) * ranking.count);
	nominees.credits = MemoryContextAllocHuge(context, sizeof(float) * ranking.count);
	for (int i = 0; i < ranking.count; i++)
	{
		uint32 bits = PG_UINT32_MAX - (uint32) ranking.tasks[i].key;

		nominees.rows[i] = hits->tasks[ranking.tasks[i].item].key;
		memcpy(&nominees.credits[i], &bits, sizeof(bits));
	}
	if (ranking.tasks != NULL)
		pfree(ranking.tasks);
	return nominees;
}

void
nominate_rows(const Batch *batch, const int32 *numbers, int count, Canvass canvass,
			  Nominees *nominees)
{
	MemoryContext caller = CurrentMemoryContext;
	Poll poll = {.batch = {.request = batch->request}, .canvass = canvass};
	Size total = 0;

	MemoryContextSwitchTo(AllocSetContextCreate(caller, "batchivf poll", ALLOCSET_DEFAULT_SIZES));
	for (int i = 0; i < count; i++)
		total += batch->request->queries[numbers[i]].count;
	poll.batch.reader = reader_open(batch->reader->index);
	poll.batch.queries = MemoryContextAllocHuge(CurrentMemoryContext, sizeof(Query) * total);
	poll.batch.active = palloc(sizeof(int32) * total);
	poll.floors = palloc(sizeof(float) * total);
	poll.hits = palloc0(sizeof(TaskList) * count);
	for (int i = 0; i < count; i++)
	{
		const Vectors *query = &batch->request->queries[numbers[i]];

		for (Size v = 0; v < (Size) query->count; v++)
		{
			Vectors one = {query->values + v * query->dims, query->dims, 1};

			if (vector_is_zero(one.values, one.dims))
				continue;
			poll.floors[poll.batch.query_count] = INFINITY;
			poll.batch.queries[poll.batch.query_count++] = (Query){.number = i, .value = one};
		}
	}
	poll.batch.reader->stale |= poll.batch.reader->dims != batch->reader->dims;
	for (int g = 0; g < poll.batch.reader->generation_count && !poll.batch.reader->stale; g++)
		poll_generation(&poll, g);
	batch->reader->stale |= poll.batch.reader->stale;
	for (int i = 0; i < count; i++)
		nominees[i] = rank_rows(&poll, &poll.hits[i], caller);
	MemoryContextDelete(MemoryContextSwitchTo(caller));
}
