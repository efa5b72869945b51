/*
 * trial_queries.c
 *	  The queries that walks are calibrated on, and their exact answers.
 *
 * As for the lists, a held-out node stands for a new query, so it is hidden from its own search
 * together with its copies and siblings.
 */
#include "postgres.h"

#include "linking/linker.h"
#include "search/graph_search.h"

#define NODES_AT_ONCE 256

static ItemPointerData
row_of_node(uint32 node)
{
	return row_from_number((uint64) node << 16 | FirstOffsetNumber);
}

/* Those that have died since are left out, as their vectors may be unknown. */
static int
find_held_out(const Linker *linker, Reader *reader, uint32 *nodes)
{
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
	return count;
}

static void
add_nodes(const Linker *linker, uint32 first, ExactSearch *search)
{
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

		if (ItemPointerIsValid(&rows[i]))
			exact_add(search, &name, &(Vectors){vectors + i * dims, (int) dims, 1});
	}
	leave_context(caller);
}

/* "rows" has room for the neighbours' vectors and one more. */
static void
measure_apart(const Linker *linker, Reader *reader, TrialQuery *query, const float *vector,
			  float *rows)
{
	const PreTransform *transform = reader->generations[0].model->transform;
	Size dims = transform->dims;
	float *own = rows + TRUTH_DEPTH * dims;

	linker_read_vectors(linker, reader, query->nodes, query->count, rows);
	pretransform_row(transform, vector, own);
	for (Size i = 0; i < (Size) query->count; i++)
	{
		pretransform_row(transform, rows + i * dims, rows + i * dims);
		query->squares[i] = kernels()->l2_sum(own, rows + i * dims, (int) dims);
	}
}

static void
answer_slice(void *state, int slice)
{
	const Linker *linker = state;
	Reader *reader = linker_begin_task(linker);
	Size dims = reader->dims;
	int first = linker->query_count * slice / linker->slices;
	int count = linker->query_count * (slice + 1) / linker->slices - first;
	Vectors *values = palloc(sizeof(Vectors) * count);
	float *rows = palloc(sizeof(float) * dims * (TRUTH_DEPTH + 1));
	SearchRequest request = {
		space_for_index(linker->index),
		{.k = TRUTH_DEPTH, .recall = 1, .min_distance = -INFINITY, .max_distance = INFINITY},
		values,
		count,
		.stats = &(SearchStats){0}};
	ExactSearch *search;
	Answer *answers;

	for (int q = 0; q < count; q++)
		values[q] = (Vectors){linker->query_vectors + (first + q) * dims, (int) dims, 1};
	search = exact_begin(&request, NULL, NULL);
	for (uint32 node = 0; node < linker->nodes; node += NODES_AT_ONCE)
		add_nodes(linker, node, search);
	answers = exact_finish(search);
	for (int q = 0; q < count; q++)
	{
		TrialQuery *query = &linker->queries[first + q];

		query->count = (int) answers[q].count;
		for (int i = 0; i < query->count; i++)
		{
			query->nodes[i] = ItemPointerGetBlockNumber(&answers[q].neighbors[i].row);
			query->distances[i] = answers[q].neighbors[i].distance;
		}
		if (query->node != NO_NODE)
			measure_apart(linker, reader, query, values[q].values, rows);
	}
}

LINKER_JOB(batchivf_truth_job, answer_slice);

static void
hide_siblings(const Linker *linker)
{
	NearRows *near = palloc(sizeof(NearRows) * linker->node_queries);

	for (int q = 0; q < linker->node_queries; q++)
		near[q] = (NearRows){linker->queries[q].squares, linker->queries[q].count};
	siblings_find(near, linker->node_queries, (double) linker->nodes / linker->lists);
	for (int q = 0; q < linker->node_queries; q++)
	{
		TrialQuery *query = &linker->queries[q];

		query->hidden[query->hidden_count++] = linker_link(linker, query->node);
		query->count = 0;
		for (int i = 0; i < near[q].count; i++)
		{
			if (query->squares[i] > near[q].reach)
				query->distances[query->count++] = query->distances[i];
			else if (query->nodes[i] != query->node)
				query->hidden[query->hidden_count++] = linker_link(linker, query->nodes[i]);
		}
	}
}

void
linker_prepare_queries(Linker *linker, Store *store)
{
	Reader *reader = linker_begin_task(linker);
	Size bytes = sizeof(float) * reader->dims;
	uint32 nodes[HELD_OUT_NODES];
	Size size = 0;
	const char *sample = store->meta.sample_dims == store->meta.dims
							 ? blob_read(store, &store->meta.sample, &size)
							 : NULL;

	linker->node_queries = find_held_out(linker, reader, nodes);
	linker->query_count = linker->node_queries + (int) (size / bytes);
	linker->queries = crew_alloc(linker->crew, sizeof(TrialQuery) * (linker->query_count + 1));
	linker->query_vectors = crew_alloc(linker->crew, bytes * (linker->query_count + 1));
	linker_read_vectors(linker, reader, nodes, linker->node_queries, linker->query_vectors);
	if (sample != NULL)
		memcpy((char *) linker->query_vectors + bytes * linker->node_queries, sample, size);
	for (int q = 0; q < linker->query_count; q++)
		linker->queries[q].node = q < linker->node_queries ? nodes[q] : NO_NODE;

	linker->slices = Min(crew_size(linker->crew), linker->query_count);
	crew_run(linker->crew, &batchivf_truth_job, linker, linker, linker->slices);
	hide_siblings(linker);
}
