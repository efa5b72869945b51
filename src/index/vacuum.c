/*
 * vacuum.c
 *	  Marks the entries of dead rows where they lie.
 *
 * An error here must fail the VACUUM, which would otherwise free row ids that
 * the index still names.  So nothing here needs a new page or a temporary file.
 */
#include "postgres.h"

#include "index/am.h"
#include "storage/listview.h"
#include "storage/locks.h"

#define DOOMED_CAPACITY 4096

typedef struct Deletion
{
	IndexBulkDeleteCallback is_dead;
	void *arg;
	IndexBulkDeleteResult *stats;
	ListView view;
	uint32 packed_live;
	uint32 pending_live;
	int doomed_count;
	uint64 doomed[DOOMED_CAPACITY];
} Deletion;

static void
kill_doomed(Deletion *deletion)
{
	listview_kill(&deletion->view, deletion->doomed, deletion->doomed_count);
	if (!deletion->view.generation->of_buckets)
		deletion->stats->tuples_removed += deletion->doomed_count;
	deletion->doomed_count = 0;
}

static void
judge_entry(void *arg, const Entry *entry)
{
	Deletion *deletion = arg;
	ItemPointerData row = entry->row;

	if (deletion->is_dead(&row, deletion->arg))
		deletion->doomed[deletion->doomed_count++] = entry->place;
	else if (entry->place & PLACE_PENDING)
		deletion->pending_live++;
	else
		deletion->packed_live++;

	if (deletion->doomed_count == DOOMED_CAPACITY)
		kill_doomed(deletion);
}

/* The dead are counted afresh, which mends counts that a crash left too low. */
static void
delete_from_list(Deletion *deletion, Generation *generation, int list)
{
	const ListEntry *seen = &deletion->view.entry;
	uint32 packed_dead;
	uint32 pending_dead;

	listview_open(generation, list, &deletion->view);
	deletion->packed_live = deletion->pending_live = 0;
	listview_visit(&deletion->view, NULL, 0, judge_entry, deletion);
	kill_doomed(deletion);
	if (!generation->of_buckets)
		deletion->stats->num_index_tuples +=
			(double) deletion->packed_live + deletion->pending_live;

	packed_dead = seen->packed_count - deletion->packed_live;
	pending_dead = seen->pending.count - deletion->pending_live;
	if (packed_dead != seen->packed_dead || pending_dead != seen->pending_dead)
	{
		PageEdit edit;
		ListEntry *entry = generation_edit_list(generation, list, &edit);

		entry->packed_dead = packed_dead;
		entry->pending_dead = pending_dead;
		store_finish_edit(generation->store, &edit);
	}
	listview_close(&deletion->view);
}

static void
delete_from_lists(Deletion *deletion, Generation *generation)
{
	for (int list = 0; list < (int) generation->data.lists; list++)
		delete_from_list(deletion, generation, list);
	stream_close(&generation->directory);
}

IndexBulkDeleteResult *
vacuum_bulk_delete(IndexVacuumInfo *info, IndexBulkDeleteResult *stats,
				   IndexBulkDeleteCallback is_dead, void *arg)
{
	Deletion *deletion = palloc0(sizeof(Deletion));
	Store store;
	int generations;

	if (stats == NULL)
		stats = palloc0(sizeof(IndexBulkDeleteResult));
	stats->num_index_tuples = 0;
	deletion->is_dead = is_dead;
	deletion->arg = arg;
	deletion->stats = stats;

	locks_acquire(info->index, MAINTENANCE_LOCK);
	store_open(&store, info->index);
	store.thorough = true;
	store.paced = true;
	store.strategy = info->strategy;
	generations = (int) store.meta.generation_count;
	for (int number = UNRANKED_GENERATION; number < generations; number++)
	{
		Generation generation;
		Generation buckets;

		generation_open(&store, number, &generation);
		if (generation.data.bucket_count > 0 && generation_open_buckets(&generation, &buckets))
			delete_from_lists(deletion, &buckets);
		delete_from_lists(deletion, &generation);
	}
	locks_release(info->index, MAINTENANCE_LOCK);

	stats->num_pages = RelationGetNumberOfBlocks(info->index);
	pfree(deletion);
	return stats;
}
