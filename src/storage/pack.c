/*
 * pack.c
 *	  Gathers entries into blocks, and swaps a list's streams for new ones.
 */
#include "postgres.h"

#include "storage/append.h"
#include "storage/locks.h"
#include "storage/pack.h"

/* The parts of a packed run. */
#define PART_BLOCKS 0
#define PART_FIELD(field) (1 + (field))
#define PART_PADDING(layout) PART_FIELD((layout)->count)
#define PART_VECTORS(layout) (PART_PADDING(layout) + 1)

struct Packer
{
	Generation *generation;
	const Model *model;
	RunWriter *writer; /* NULL if there are no entries */
	uint32 count;
	uint32 added;
	bool addressed;
	Chunk block;
};

/* Entries that were inserted while their list was being repacked. */
typedef struct LateEntries
{
	Generation *generation;
	PendingList pending;
} LateEntries;

static RunWriter *
begin_run(const Generation *generation, uint64 count, bool addressed)
{
	const FieldLayout *layout = &generation->store->fields;
	uint64 parts[MAX_FIELDS + 3] = {generation_blocks_bytes(generation, count)};
	RunWriter *writer;

	for (int field = generation->first_field; field < layout->count; field++)
		parts[PART_FIELD(field)] = TYPEALIGN64(8, count) * field_bytes(layout, field);
	parts[PART_PADDING(layout)] = generation_vectors_start(generation, count) -
								  generation_field_start(generation, count, layout->count);
	parts[PART_VECTORS(layout)] =
		count * (addressed ? generation->address_bytes : generation->data.vector_bytes);
	writer = run_begin(generation->store, PAGE_PACKED, parts, PART_VECTORS(layout) + 1);
	run_put(writer, PART_PADDING(layout), NULL, parts[PART_PADDING(layout)]);
	return writer;
}

static void
put_attributes(const Packer *packer, const char *attributes)
{
	const FieldLayout *layout = &packer->generation->store->fields;
	Size padding = packer->added == packer->count ? -packer->count % 8 : 0;

	for (int field = packer->generation->first_field; field < layout->count; field++)
	{
		Size width = field_bytes(layout, field);

		run_put(packer->writer, PART_FIELD(field), attributes + layout->offsets[field], width);
		run_put(packer->writer, PART_FIELD(field), NULL, padding * width);
	}
}

Packer *
pack_begin(Generation *generation, const Model *model, uint64 count, bool addressed)
{
	Packer *packer = palloc0(sizeof(Packer));

	generation_check_list_size(generation, count);
	packer->generation = generation;
	packer->model = model;
	packer->count = (uint32) count;
	packer->addressed = addressed;
	packer->block.block_stride = generation->block_stride;
	packer->block.blocks = palloc0(generation->block_stride);
	if (count > 0)
		packer->writer = begin_run(generation, count, addressed);
	return packer;
}

void
pack_add(Packer *packer, const Entry *entry)
{
	const GenerationData *data = &packer->generation->data;
	const FieldLayout *layout = &packer->generation->store->fields;
	Chunk *block = &packer->block;
	int slot = (int) (packer->added++ % BLOCK_ROWS);

	Assert(packer->added <= packer->count);
	chunk_row_ids(block, 0)[slot] = entry->row;
	if (data->code_bytes > 0)
		model_pack(packer->model, entry->code, block->blocks, slot);
	if (layout->bytes > 0)
		put_attributes(packer, entry->attributes);
	if (packer->addressed)
		run_put(packer->writer, PART_VECTORS(layout), entry->address,
				packer->generation->address_bytes);
	else if (data->vector_bytes > 0)
		run_put(packer->writer, PART_VECTORS(layout), entry->vector, data->vector_bytes);

	if (slot == BLOCK_ROWS - 1 || packer->added == packer->count)
	{
		run_put(packer->writer, PART_BLOCKS, block->blocks, block->block_stride);
		memset(block->blocks, 0, block->block_stride);
	}
}

RunRef
pack_finish(Packer *packer)
{
	RunRef run = {0};

	if (packer->writer != NULL)
	{
		run = run_finish(packer->writer);
		run.extent |= packer->addressed ? RUN_ADDRESSED : 0;
	}
	pfree(packer->block.blocks);
	pfree(packer);
	return run;
}

void
pack_attach(Packer *packer, int list)
{
	Generation *generation = packer->generation;
	uint32 count = packer->count;

	pack_give_run(generation, list, pack_finish(packer), count);
}

void
pack_give_run(Generation *generation, int list, RunRef run, uint32 count)
{
	PageEdit edit;
	ListEntry *entry = generation_edit_list(generation, list, &edit);

	entry->packed = run;
	entry->packed_count = count;
	entry->packed_dead = 0;
	entry->packed_drift = 1;
	store_finish_edit(generation->store, &edit);
}

/* arg counts the packed entries, then the pending ones. */
static void
count_entry(void *arg, const Entry *entry)
{
	((uint64 *) arg)[(entry->place & PLACE_PENDING) != 0]++;
}

static void
copy_entry(void *arg, const Entry *entry)
{
	pack_add(arg, entry);
}

static void
copy_late_entry(void *arg, const Entry *entry)
{
	LateEntries *late = arg;

	append_to_pending(late->generation, &late->pending, entry);
}

/* A new pending list of the entries after the first "seen".  The caller holds the list's lock. */
static PendingList
copy_late_entries(Generation *generation, const Model *model, int list, uint32 seen)
{
	LateEntries late = {.generation = generation};
	bool paced = generation->store->paced;
	ListView view;

	Assert(locks_held(generation->store->index, LIST_LOCK(list)));
	listview_open(generation, list, &view);
	generation->store->paced = false; /* inserts are waiting */
	listview_visit_pending(&view, model, seen, copy_late_entry, &late);
	generation->store->paced = paced;
	listview_close(&view);
	return late.pending;
}

/*
 * The new run and pending list are written aside, and one record on the directory swaps
 * both in.  A crash before that record orphans the new pages; a crash after it, the old
 * ones.
 */
uint64
pack_rewrite_list(Generation *generation, const Model *model, int list, bool addressed)
{
	Store *store = generation->store;
	uint64 live[2] = {0, 0};
	ListEntry fresh = {.repacked = 1};
	int with = addressed ? WITH_ADDRESSES : WITH_VECTORS;
	ListView view;
	Packer *packer;
	PageEdit edit;
	uint64 pages;

	Assert(locks_held(store->index, MAINTENANCE_LOCK));
	listview_open(generation, list, &view);
	listview_visit(&view, NULL, 0, count_entry, live);
	if (generation_has_graph(&generation->data))
	{
		with |= WITH_PACKED_DEAD;
		fresh.packed_dead = view.entry.packed_count - (uint32) live[0];
	}
	packer = pack_begin(generation, model, live[0] + live[1] + fresh.packed_dead, addressed);
	listview_visit(&view, model, with, copy_entry, packer);
	fresh.packed_count = packer->count;
	fresh.packed = pack_finish(packer);
	fresh.packed_drift = (float4) (((double) live[0] * view.entry.packed_drift +
									(double) live[1] * view.entry.pending_drift) /
								   (double) Max(live[0] + live[1], 1));
	fresh.pending_drift = view.entry.pending_drift;
	if (generation_has_serials(&generation->data))
		fresh.repacked += list_inserts_packed(&view.entry) + view.entry.pending.count;

	locks_acquire(store->index, LIST_LOCK(list));
	fresh.pending = copy_late_entries(generation, model, list, view.entry.pending.count);
	*generation_edit_list(generation, list, &edit) = fresh;
	store_finish_edit(store, &edit);
	locks_release(store->index, LIST_LOCK(list));

	pages = (uint64) run_pages(&fresh.packed) + view.records.pages;
	if (!addressed && !list_is_addressed(&view.entry))
		pages = (uint64) view.packed.pages + view.records.pages + view.vectors.pages;
	listview_close(&view);
	return pages;
}
