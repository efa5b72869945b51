/*
 * neighbors.c
 *	  Each node's nearest others: the index joined with itself, by its codes alone.
 *
 * Nodes come in the order of their lists, so the queries of a batch probe much the same lists.
 */
#include "postgres.h"

#include "linking/linker.h"
#include "search/batch.h"

#define NODES_IN_A_TASK 256

static void
keep_nearest(const Linker *linker, uint32 node, Candidates *candidates)
{
	uint32 *nearest = linker->nearest + (Size) node * NEAREST_NODES;
	int found = 0;

	candidates_sort(candidates);
	for (int i = 0; i < candidates->count && found < NEAREST_NODES; i++)
	{
		int at = candidates->order[i];
		const uint32 *starts = linker->starts + vector_ref_list(candidates->rows[at].vector);
		uint64 place = vector_ref_place(candidates->rows[at].vector);

		/* A row that is too far out to be estimated has the lowest score for every query. */
		if (place < starts[1] - starts[0] && starts[0] + place != node &&
			candidates->scores[at] > -INFINITY)
			nearest[found++] = starts[0] + (uint32) place;
	}
	while (found < NEAREST_NODES)
		nearest[found++] = NO_NODE;
}

static void
find_some_neighbors(void *state, int task)
{
	const Linker *linker = state;
	uint32 first = (uint32) task * NODES_IN_A_TASK;
	int count = (int) Min(NODES_IN_A_TASK, linker->nodes - first);
	Reader *reader = linker_begin_task(linker);
	Size dims = reader->dims;
	float *vectors = palloc(sizeof(float) * dims * count);
	uint32 nodes[NODES_IN_A_TASK];
	SearchStats stats = {0};
	Batch batch = {.request = &(SearchRequest){.stats = &stats},
				   .reader = reader,
				   .selector = &(Selector){.reader = reader},
				   .queries = palloc(sizeof(QueryState) * count),
				   .query_count = count};

	for (int i = 0; i < count; i++)
	{
		nodes[i] = first + i;
		batch.queries[i] = (QueryState){.number = i, .value = {vectors + i * dims, (int) dims, 1}};
	}
	linker_read_vectors(linker, reader, nodes, count, vectors);
	probe_start(&batch, 0,
				(SearchParams){.first_probes = linker->probes, .max_probes = linker->probes});

	/* After the nearest list, few rows of the others are good enough to be kept. */
	for (int i = 0; i < count; i++)
	{
		candidates_start(&batch.queries[i].candidates, NEAREST_NODES + 1, 0, INFINITY);
		probe_keep_nearest(&batch, &batch.queries[i], 1);
	}
	scan_probe_sets(&batch, NULL, NULL);
	for (int i = 0; i < count; i++)
		probe_take_rest(&batch.queries[i]);
	scan_probe_sets(&batch, NULL, NULL);

	for (int i = 0; i < count; i++)
		keep_nearest(linker, first + i, &batch.queries[i].candidates);
	crew_count(linker->crew, count);
}

LINKER_JOB(batchivf_neighbors_job, find_some_neighbors);

void
linker_find_neighbors(Linker *linker)
{
	crew_run(linker->crew, &batchivf_neighbors_job, linker, linker,
			 (int) ((linker->nodes + NODES_IN_A_TASK - 1) / NODES_IN_A_TASK));
}
