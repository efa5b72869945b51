/*
 * nodes.c
 *	  From a node's number to its entry and its vector, in the leader and in workers.
 */
#include "postgres.h"

#include "access/genam.h"
#include "pgstat.h"

#include "linking/linker.h"

void *
linker_begin_worker(Crew *crew, const void *argument)
{
	Linker *linker = unconstify(void *, argument);

	linker->index = index_open(linker->index_id, AccessShareLock);
	linker->crew = crew;
	linker->store = NULL;
	return linker;
}

void
linker_end_worker(void *state)
{
	index_close(((Linker *) state)->index, AccessShareLock);
}

Reader *
linker_begin_task(const Linker *linker)
{
	Reader *reader;

	if (linker->store != NULL)
		store_pause(linker->store);
	reader = reader_open(linker->index);

	/* The maintenance lock keeps every page in its use. */
	reader_store(reader)->optimistic = false;
	return reader;
}

Link
linker_link(const Linker *linker, uint32 node)
{
	uint32 list = 0;

	for (uint32 left = linker->lists; left > 1; left -= left / 2)
		list += linker->starts[list + left / 2] <= node ? left / 2 : 0;
	return link_make(linker->homes != NULL ? linker->homes[node] : NO_HOME, list,
					 node - linker->starts[list]);
}

/* Collects the live nodes whose rows' keys are within a limit. */
typedef struct NodeKeys
{
	const uint32 *starts; /* from the list that is being read on */
	uint64 (*key_of)(const ItemPointerData *row);
	uint64 limit;
	TaskList tasks;
} NodeKeys;

static void
note_key(void *arg, const Entry *entry)
{
	NodeKeys *keys = arg;
	uint64 key = keys->key_of(&entry->row);

	if (entry->place < keys->starts[1] - keys->starts[0] && key <= keys->limit)
		tasks_add(&keys->tasks, key, (int) (keys->starts[0] + entry->place), 0);
}

/* Returns them in the order of their keys, each with the node for a query. */
static TaskList
sort_nodes(const Linker *linker, uint64 (*key_of)(const ItemPointerData *row), uint64 limit)
{
	NodeKeys keys = {linker->starts, key_of, limit};
	Generation generation;

	generation_open(linker->store, 0, &generation);
	for (uint32 list = 0; list < linker->lists; list++, keys.starts++)
	{
		ListView view;

		listview_open(&generation, (int) list, &view);
		listview_visit(&view, NULL, 0, note_key, &keys);
		listview_close(&view);
	}
	tasks_sort(&keys.tasks);
	return keys.tasks;
}

TaskList
linker_held_out_nodes(const Linker *linker)
{
	uint64 one_in = Max(linker->nodes / (2 * HELD_OUT_NODES), 1);
	TaskList nodes = sort_nodes(linker, row_lot, PG_UINT64_MAX / one_in);

	nodes.count = Min(nodes.count, (int) Min(HELD_OUT_NODES, linker->nodes / 8));
	return nodes;
}

static int
compare_keys(const void *a, const void *b)
{
	return (((const Task *) a)->key > ((const Task *) b)->key) -
		   (((const Task *) a)->key < ((const Task *) b)->key);
}

static void
write_vector(const Linker *linker, uint32 node, const float *vector)
{
	int bytes = (int) (sizeof(float) * linker->store->meta.dims);

	if (FileWrite(linker->vectors, (char *) vector, bytes, (off_t) node * bytes,
				  WAIT_EVENT_BUFFILE_WRITE) != bytes)
		ereport(ERROR, (errcode_for_file_access(), errmsg("could not write temporary file: %m")));
}

static uint32
node_of_row(const Linker *linker, ItemPointer row)
{
	const Task *found = bsearch(&(Task){row_number(row)}, linker->rows.tasks, linker->rows.count,
								sizeof(Task), compare_keys);

	return found != NULL ? (uint32) found->query : NO_NODE;
}

static void
spill_vector(void *arg, ItemPointer row, const char *attributes, const float *vector)
{
	uint32 node = node_of_row(arg, row);

	if (node != NO_NODE && vector != NULL)
		write_vector(arg, node, vector);
}

/* A dead row's vector reads as zeros, from a hole in the file. */
void
linker_spill_vectors(Linker *linker, const Linking *linking)
{
	const Meta *meta = &linker->store->meta;

	if (meta->generations[0].vector_bytes > 0)
		return;
	linker->vectors = OpenTemporaryFile(false);
	write_vector(linker, linker->nodes, palloc0(sizeof(float) * meta->dims));
	linker->rows = sort_nodes(linker, row_number, PG_UINT64_MAX);
	if (linker->rows.count > 0)
		linking->scan(linking->source, spill_vector, linker);
}

static void
read_spilled(const Linker *linker, uint32 node, float *out)
{
	int bytes = (int) (sizeof(float) * linker->store->meta.dims);

	if (FileRead(linker->vectors, (char *) out, bytes, (off_t) node * bytes,
				 WAIT_EVENT_BUFFILE_READ) != bytes)
		ereport(ERROR, (errcode_for_file_access(), errmsg("could not read temporary file: %m")));
}

bool
linker_fetch_spilled(void *linker, ItemPointer row, Vectors *value)
{
	int dims = (int) ((const Linker *) linker)->store->meta.dims;
	uint32 node = node_of_row(linker, row);
	float *vector = palloc(sizeof(float) * dims);

	if (node != NO_NODE)
		read_spilled(linker, node, vector);
	*value = (Vectors){vector, dims, 1};
	return node != NO_NODE;
}

typedef struct VectorCopy
{
	const Task *tasks;
	Size dims;
	float *out;
} VectorCopy;

static void
copy_vector(void *arg, int position, const float *vector)
{
	const VectorCopy *copy = arg;

	memcpy(copy->out + copy->tasks[position].item * copy->dims, vector, sizeof(float) * copy->dims);
}

void
linker_read_vectors(const Linker *linker, Reader *reader, const uint32 *nodes, int count,
					float *out)
{
	TaskList order = {0};
	VectorRef *refs;

	for (Size i = 0; linker->vectors >= 0 && i < (Size) count; i++)
		read_spilled(linker, nodes[i], out + i * reader->dims);
	if (linker->vectors >= 0 || count == 0)
		return;

	for (int i = 0; i < count; i++)
		tasks_add(&order, nodes[i], 0, i);
	tasks_sort(&order);
	refs = palloc(sizeof(VectorRef) * count);
	for (int i = 0; i < count; i++)
	{
		refs[i] = link_vector(linker_link(linker, (uint32) order.tasks[i].key));
		reader_list(reader, 0, (int) vector_ref_list(refs[i]));
	}
	reader_visit_vectors(reader, refs, count, copy_vector,
						 &(VectorCopy){order.tasks, reader->dims, out});
	pfree(refs);
	pfree(order.tasks);
}
