/*
 * making.c
 *	  Whether an index gets a graph, and the order in which one is made.
 *
 * The run is written aside and one record on the metapage attaches it.  Searches leave it alone
 * until a second record adds its calibration.  The constants here are judgements.
 */
#include "postgres.h"

#include "utils/rel.h"

#include "graph/walk.h"
#include "linking/linker.h"
#include "search/graph_search.h"
#include "storage/locks.h"
#include "work/progress.h"

/* The index with its graph, as a multiple of its vectors. */
#define LARGEST_SIZE 2.15

/* The nodes that share a block: as few as the size allows.  Most groups are full, and some more. */
#define FEWEST_MEMBERS 2
#define MOST_MEMBERS 4
#define BLOCKS_FOR_A_GROUP 0.92

/* A walk for ten rows takes 20 steps or more, and must cost under DEAREST_WALK to be taken. */
#define STEPS_TO_BEAT 60
#define TYPICAL_K 10

/* Shorter vectors have codes that are scanned in less time than links take to follow. */
#define FEWEST_DIMENSIONS 256

/* Neighbours are sought in the lists that give this recall. */
#define RECALL_OF_LINKS 0.8

#define MOST_NODES ((double) NO_HOME)

/* Memory beside the nodes' arrays: the least for blocks that are being made, and the rest. */
#define BLOCKS_BYTES ((Size) 8 * 1024 * 1024)
#define OTHER_BYTES ((Size) 4 * 1024 * 1024)

static double
members_for_size(const Store *store, const Model *model)
{
	const GenerationData *data = &store->meta.generations[0];
	double vector = (double) model->dims * store->meta.element_bytes;
	double entry = data->code_bytes + sizeof(ItemPointerData) + store->fields.bytes;
	double lists = data->vector_bytes + entry * (store_has_keys(store) ? 2 : 1) +
				   (BLCKSZ / 2.0 + entry * BLOCK_ROWS / 2) * data->lists / Max(data->entries, 1);
	double room = LARGEST_SIZE * vector - lists - sizeof(uint32);

	return Max(ceil(BLOCKS_FOR_A_GROUP * graph_block_room(model) / Max(room, 1)), FEWEST_MEMBERS);
}

static bool
would_pay(const Linking *linking, const GenerationView *view)
{
	const Store *store = linking->store;
	double members = members_for_size(store, view->model);
	double bytes = view->entries / members * BLOCKS_FOR_A_GROUP * graph_block_room(view->model);

	/* Searches that fix keys follow no links. */
	return view->has_vectors && !store_has_keys(store) && members <= MOST_MEMBERS &&
		   view->model->dims >= FEWEST_DIMENSIONS &&
		   linking->recall <= calibrated_recalls[CALIBRATED_RECALLS - 2] &&
		   graph_fits_in_buffers(bytes / BLCKSZ) &&
		   graph_cost_spared(view, TYPICAL_K, linking->recall) >
			   STEPS_TO_BEAT * walk_step_cost(view->model);
}

/* Why a trained index can have no links, or NULL. */
static const char *
obstacle(const Store *store, const GenerationView *view)
{
	Metric metric = view->model->metric;

	if (store->meta.version < 2)
		return "It has the format of release 0.1.0, until it is reindexed.";
	if (metric != METRIC_L2 && metric != METRIC_IP && metric != METRIC_COSINE)
		return "Links serve only the metrics l2, ip and cosine.";
	if (view->model->codec == NULL)
		return "Links need codes, and the quantizer is flat.";
	if (view->entries >= MOST_NODES)
		return psprintf("Links serve at most %.0f rows.", MOST_NODES);
	return NULL;
}

bool
linking_is_wanted(const Linking *linking, int message_level)
{
	const Store *store = linking->store;
	MemoryContext caller;
	const GenerationView *view;
	const char *why_not;
	double bytes;
	bool wanted;

	if (linking->mode == GRAPH_OFF || store->meta.generation_count != 1 ||
		!generation_is_trained(&store->meta.generations[0]))
		return false;
	caller = enter_new_context("batchivf linking");
	view = &reader_open(store->index)->generations[0];
	why_not = obstacle(store, view);
	bytes = view->entries * LINKER_BYTES_FOR_A_NODE + BLOCKS_BYTES + OTHER_BYTES;
	wanted = linking->mode == GRAPH_ON || (why_not == NULL && would_pay(linking, view));
	if (wanted && why_not == NULL && !linking_has_graph(store) && bytes > (double) linking->budget)
		why_not = psprintf("Making them takes a maintenance_work_mem of %.0fMB.",
						   ceil(bytes / 1024 / 1024));
	if (wanted && why_not != NULL)
		ereport(message_level,
				(errmsg("index \"%s\" gets no links", RelationGetRelationName(store->index)),
				 errdetail_internal("%s", why_not)));
	leave_context(caller);
	return wanted && why_not == NULL;
}

static Linker
begin_linker(const Linking *linking)
{
	Store *store = linking->store;
	const GenerationData *data = &store->meta.generations[0];
	Linker linker = {.index_id = RelationGetRelid(store->index),
					 .lists = data->lists,
					 .index = store->index,
					 .store = store,
					 .vectors = -1};

	linker.crew = crew_begin(data->vector_bytes > 0 ? linking->workers : 0);
	linker.starts = crew_alloc(linker.crew, sizeof(uint32) * (data->lists + 1));
	return linker;
}

static void
end_linker(const Linker *linker)
{
	if (linker->vectors >= 0)
		FileClose(linker->vectors);
	crew_end(linker->crew);
}

/* Visit the directory: number the nodes, or else say whether any entry is not among them. */
static bool
survey_lists(Linker *linker, Store *store, bool number)
{
	Generation generation;
	bool has_later = false;

	generation_open(store, 0, &generation);
	for (uint32 list = 0; list < linker->lists; list++)
	{
		ListEntry entry;

		generation_read_lists(&generation, (int) list, 1, &entry);
		if (number)
			linker->starts[list + 1] = linker->nodes +=
				Min(Min(entry.packed_count, MOST_LINKED_IN_A_LIST), NO_HOME - 1 - linker->nodes);
		has_later |= entry.pending.count > 0 ||
					 entry.packed_count > linker->starts[list + 1] - linker->starts[list];
	}
	return has_later;
}

/* With inserts locked out, each is either seen here or will see the graph, and set the flag. */
static void
attach(Linker *linker, Store *store, GraphData graph)
{
	PageEdit edit;

	locks_acquire(store->index, INSERT_LOCK_EXCLUSIVE);
	graph.has_later = survey_lists(linker, store, false);
	store_edit_meta(store, &edit)->generations[0].graph = graph;
	store_finish_edit(store, &edit);
	locks_release(store->index, INSERT_LOCK_EXCLUSIVE);
}

static void
calibrate(Linker *linker, Store *store)
{
	WalkTable table = linker_calibrate(linker, store);
	RunRef run = blob_write(store, &table, sizeof(table));
	PageEdit edit;

	store_edit_meta(store, &edit)->generations[0].graph.calibration = run;
	store_finish_edit(store, &edit);
}

static RunRef
make_links(Linker *linker, Store *store, Size budget)
{
	const GenerationView *view = &linker_begin_task(linker)->generations[0];
	Size nodes = linker->nodes;
	Size spare = budget - Min(budget, nodes * LINKER_BYTES_FOR_A_NODE + OTHER_BYTES);
	RunRef run;

	linker->probes = operating_point_probes(
		operating_point_for(view->calibration, NEAREST_NODES, RECALL_OF_LINKS).probes);
	linker->probes = Min(Max(linker->probes, 2), (int) linker->lists);
	linker->nearest = crew_alloc(linker->crew, sizeof(uint32) * NEAREST_NODES * nodes);
	linker->forward = crew_alloc(linker->crew, FORWARD_LINKS * nodes);
	linker->backward = crew_alloc(linker->crew, sizeof(uint32) * BACKWARD_LINKS * nodes);
	progress_phase(store->index, PHASE_NEIGHBORS, linker->nodes);
	linker_find_neighbors(linker);
	linker_choose_links(linker);

	linker->homes = crew_alloc(linker->crew, sizeof(uint32) * 3 * nodes);
	linker->next_member = linker->homes + nodes;
	linker->founders = linker->next_member + nodes;
	linker_make_homes(linker, (int) Min(members_for_size(store, view->model), MOST_MEMBERS));
	progress_phase(store->index, PHASE_LINKS, linker->nodes);
	run = linker_write_run(linker, store, view->model, Max(spare / 2, BLOCKS_BYTES));

	crew_free(linker->crew, linker->nearest);
	crew_free(linker->crew, linker->forward);
	crew_free(linker->crew, linker->backward);
	crew_free(linker->crew, linker->homes);
	linker->nearest = linker->backward = linker->homes = NULL;
	linker->next_member = linker->founders = NULL;
	linker->forward = NULL;
	return run;
}

void
linking_make(const Linking *linking)
{
	Store *store = linking->store;
	MemoryContext caller = enter_new_context("batchivf linking");
	Linker linker = begin_linker(linking);

	Assert(!linking_has_graph(store));
	survey_lists(&linker, store, true);
	if (linker.nodes > 0)
	{
		GraphData graph = {.nodes = linker.nodes, .forced = linking->mode == GRAPH_ON};

		linker_spill_vectors(&linker, linking);
		graph.links = make_links(&linker, store, linking->budget);
		graph.held_out = linker.held_out;
		attach(&linker, store, graph);
		calibrate(&linker, store);
	}
	end_linker(&linker);
	leave_context(caller);
}

void
linking_calibrate(const Linking *linking)
{
	MemoryContext caller = enter_new_context("batchivf linking");
	Linker linker = begin_linker(linking);
	Graph graph;

	graph_open(linker_begin_task(&linker), &graph);
	stream_read(graph.store, &graph.stream, 0, graph_homes_start(linker.lists), linker.starts);
	linker.nodes = graph.data->nodes;
	linker_spill_vectors(&linker, linking);
	calibrate(&linker, linking->store);
	end_linker(&linker);
	leave_context(caller);
}

void
linking_drop(Store *store)
{
	PageEdit edit;

	store_edit_meta(store, &edit)->generations[0].graph = (GraphData){0};
	store_finish_edit(store, &edit);
}
