/*
 * pack.c
 *	  Gathers entries into blocks, and swaps a list's streams for new ones.
 */
#include "postgres.h"

#include "storage/append.h"
#include "storage/locks.h"
#include "storage/pack.h"

struct Packer
{
	Generation *generation;
	const Model *model;
	RunWriter *writer; /* NULL if there are no entries */
	uint32 count;
	uint32 added;
	Chunk block;
};

/* Entries that were inserted while their list was being repacked. */
typedef struct LateEntries
{
	Generation *generation;
	uint64 first_place;
	PendingList pending;
} LateEntries;

Packer *
pack_begin(Generation *generation, const Model *model, uint64 count)
{
	Packer *packer = palloc0(sizeof(Packer));

	generation_check_list_size(count);
	packer->generation = generation;
	packer->model = model;
	packer->count = (uint32) count;
	packer->block.block_stride = generation->block_stride;
	packer->block.blocks = palloc0(generation->block_stride);
	if (count > 0)
		packer->writer =
			run_begin(generation->store, PAGE_PACKED, generation_blocks_bytes(generation, count),
					  count * generation->data.vector_bytes);
	return packer;
}

void
pack_add(Packer *packer, const Entry *entry)
{
	const GenerationData *data = &packer->generation->data;
	Chunk *block = &packer->block;
	int slot = (int) (packer->added++ % BLOCK_ROWS);

	Assert(packer->added <= packer->count);
	chunk_row_ids(block, 0)[slot] = entry->row;
	if (data->code_bytes > 0)
		model_pack(packer->model, entry->code, block->blocks, slot);
	if (data->vector_bytes > 0)
		run_put_back(packer->writer, entry->vector, data->vector_bytes);

	if (slot == BLOCK_ROWS - 1 || packer->added == packer->count)
	{
		run_put_front(packer->writer, block->blocks, block->block_stride);
		memset(block->blocks, 0, block->block_stride);
	}
}

static RunRef
pack_finish(Packer *packer)
{
	RunRef run = {0};

	if (packer->writer != NULL)
		run = run_finish(packer->writer);
	pfree(packer->block.blocks);
	pfree(packer);
	return run;
}

void
pack_attach(Packer *packer, int list)
{
	Generation *generation = packer->generation;
	uint32 count = packer->count;
	RunRef run = pack_finish(packer);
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

	if (entry->place >= late->first_place)
		append_to_pending(late->generation, &late->pending, entry);
}

/* A new pending list of the entries after the first "seen".  The caller holds the list's lock. */
static PendingList
copy_late_entries(Generation *generation, const Model *model, int list, uint32 seen)
{
	LateEntries late = {.generation = generation, .first_place = PLACE_PENDING + seen};
	bool paced = generation->store->paced;
	ListView view;

	Assert(locks_held(generation->store->index, LIST_LOCK(list)));
	listview_open(generation, list, &view);
	view.entry.packed_count = 0;
	generation->store->paced = false; /* inserts are waiting */
	if (view.entry.pending.count > seen)
		listview_visit(&view, model, true, copy_late_entry, &late);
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
pack_rewrite_list(Generation *generation, const Model *model, int list)
{
	Store *store = generation->store;
	uint64 live[2] = {0, 0};
	ListEntry fresh = {.repacked = 1};
	ListView view;
	Packer *packer;
	PageEdit edit;
	uint64 pages;

	Assert(locks_held(store->index, MAINTENANCE_LOCK));
	listview_open(generation, list, &view);
	listview_visit(&view, NULL, false, count_entry, live);
	packer = pack_begin(generation, model, live[0] + live[1]);
	listview_visit(&view, model, true, copy_entry, packer);
	fresh.packed_count = packer->count;
	fresh.packed = pack_finish(packer);
	fresh.packed_drift = (float4) (((double) live[0] * view.entry.packed_drift +
									(double) live[1] * view.entry.pending_drift) /
								   Max(fresh.packed_count, 1));
	fresh.pending_drift = view.entry.pending_drift;

	locks_acquire(store->index, LIST_LOCK(list));
	fresh.pending = copy_late_entries(generation, model, list, view.entry.pending.count);
	*generation_edit_list(generation, list, &edit) = fresh;
	store_finish_edit(store, &edit);
	locks_release(store->index, LIST_LOCK(list));

	pages = (uint64) view.packed.pages + view.records.pages + view.vectors.pages;
	listview_close(&view);
	return pages;
}
