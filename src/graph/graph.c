/*
 * graph.c
 *	  Reading a graph's run, and its nodes' entries in the lists.
 */
#include "postgres.h"

#include <math.h>

#include "graph/graph.h"

bool
graph_open(Reader *reader, Graph *graph)
{
	Store *store = reader_store(reader);
	const GenerationData *data = &store->meta.generations[0];

	*graph = (Graph){.reader = reader,
					 .store = store,
					 .model = reader->generations[0].model,
					 .data = &data->graph};
	stream_open_run(store, &data->graph.links, PAGE_LINKS, &graph->stream);
	graph->blocks = graph_block_layout(graph->model, data->graph.nodes, graph->stream.start);
	return !reader_is_stale(reader);
}

static float
between(float a, float b, double share)
{
	return a + (float) share * (b - a);
}

static WalkPoint
blend(WalkPoint a, WalkPoint b, double share)
{
	if (share < 1e-6 || share > 1 - 1e-6)
		return share < 0.5 ? a : b;
	if (a.reach < 0 || b.reach < 0)
		return (WalkPoint){-1};
	return (WalkPoint){between(a.reach, b.reach, share), between(a.cost, b.cost, share),
					   between(a.usual, b.usual, share), between(a.spread, b.spread, share),
					   between(a.doubling, b.doubling, share)};
}

WalkPoint
graph_point_for(const Graph *graph, int64 k, double recall)
{
	WalkPoint point = {-1};
	double k_share;
	double recall_share;
	WalkTable *table;
	Size size;
	int c;
	int r;

	if (k > calibrated_ks[WALK_KS - 1] || recall > calibrated_recalls[CALIBRATED_RECALLS - 1] ||
		run_pages(&graph->data->calibration) == 0)
		return point;
	table = (WalkTable *) blob_read(graph->store, &graph->data->calibration, &size);
	if (reader_is_stale(graph->reader))
		return point;
	if (size != sizeof(WalkTable))
		store_damaged(graph->store->index, "Its graph's calibration cannot be read.");

	c = calibrated_k_below((double) k, &k_share);
	r = calibrated_recall_below(recall, &recall_share);
	point =
		blend(blend(table->points[c][r], table->points[c][r + 1], recall_share),
			  blend(table->points[c + 1][r], table->points[c + 1][r + 1], recall_share), k_share);
	pfree(table);
	return point;
}

static bool
read_bytes(const Graph *graph, const Stream *stream, uint64 position, Size size, void *out)
{
	return stream_read(graph->store, stream, position, size, out) ||
		   !reader_is_stale(graph->reader);
}

bool
graph_list_nodes(const Graph *graph, uint32 list, ListNodes *nodes)
{
	uint32 starts[2] = {0};

	if (!read_bytes(graph, &graph->stream, sizeof(uint32) * list, sizeof(starts), starts))
		return false;
	*nodes = (ListNodes){starts[0], starts[1] - starts[0]};
	if (nodes->count > MOST_LINKED_IN_A_LIST)
		store_damaged(graph->store->index, "Its graph has too many nodes in list %u.", list);
	return true;
}

static uint64
home_position(const Graph *graph, uint32 node)
{
	return graph_homes_start(graph->model->lists) + sizeof(uint32) * (uint64) node;
}

bool
graph_read_homes(const Graph *graph, uint32 first_node, uint32 count, uint32 *homes)
{
	return read_bytes(graph, &graph->stream, home_position(graph, first_node),
					  sizeof(uint32) * count, homes);
}

bool
graph_read_block(const Graph *graph, uint32 home, uint8 *block)
{
	return read_bytes(graph, &graph->stream, graph_block_position(&graph->blocks, home),
					  graph->blocks.bytes, block);
}

bool
graph_is_current(const Graph *graph)
{
	Store now;

	store_open(&now, graph->store->index);
	graph->store->stale |= now.meta.generations[0].graph.links.stamp != graph->data->links.stamp;
	return !reader_is_stale(graph->reader);
}

/* The list of a node, or NULL if the reader is stale. */
static const ListView *
list_of(const Graph *graph, VectorRef node)
{
	uint32 list = vector_ref_list(node);
	const ListView *view = NULL;

	if (list < (uint32) graph->model->lists)
		view = reader_list(graph->reader, 0, (int) list);
	if (graph->reader->stale)
		return NULL;
	if (view != NULL && vector_ref_place(node) < view->entry.packed_count)
		return view;
	if (graph_is_current(graph))
		store_damaged(graph->store->index, "Its graph names an entry that list %u lacks.", list);
	return NULL;
}

bool
graph_open_node(const Graph *graph, VectorRef node)
{
	return list_of(graph, node) != NULL;
}

typedef struct RowReading
{
	const Graph *graph;
	const VectorRef *nodes;
	ItemPointerData *rows;
} RowReading;

static ItemSpot
locate_row(void *arg, int at)
{
	const RowReading *reading = arg;
	VectorRef node = reading->nodes[at];
	const ListView *view = reader_list(reading->graph->reader, 0, (int) vector_ref_list(node));

	return spot_in_stream(reading->graph->store, &view->packed,
						  listview_row_position(view, vector_ref_place(node)),
						  sizeof(ItemPointerData));
}

static void
copy_row(void *arg, int at, const char *row)
{
	memcpy(&((RowReading *) arg)->rows[at], row, sizeof(ItemPointerData));
}

bool
graph_read_rows(const Graph *graph, const VectorRef *nodes, int count, ItemPointerData *rows)
{
	RowReading reading = {graph, nodes, rows};

	for (int i = 0; i < count; i++)
		if (!graph_open_node(graph, nodes[i]))
			return false;
	gather_items(graph->store,
				 &(ScatteredItems){count, sizeof(ItemPointerData), &reading, locate_row, copy_row});
	return !reader_is_stale(graph->reader);
}
