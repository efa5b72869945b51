/*
 * vacuum.c
 *	  VACUUM's two calls: marking entries dead where they lie, then maintenance.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "index/am.h"
#include "index/describe.h"
#include "index/maintain.h"
#include "storage/listview.h"
#include "storage/locks.h"

#define DOOMED_CAPACITY 4096

#define MAX_ANALYZE_PAGES ((BlockNumber) (1024 * 1024 * 1024 / BLCKSZ))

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
	listview_visit(&deletion->view, NULL, false, judge_entry, deletion);
	kill_doomed(deletion);
	deletion->stats->num_index_tuples += (double) deletion->packed_live + deletion->pending_live;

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

	locks_begin_maintenance(info->index);
	store_open(&store, info->index);
	store.thorough = true;
	store.paced = true;
	store.strategy = info->strategy;
	generations = (int) store.meta.generation_count;
	for (int number = UNRANKED_GENERATION; number < generations; number++)
	{
		Generation generation;

		generation_open(&store, number, &generation);
		for (int list = 0; list < (int) generation.data.lists; list++)
			delete_from_list(deletion, &generation, list);
		stream_close(&generation.directory);
	}
	locks_end_maintenance(info->index);

	stats->num_pages = RelationGetNumberOfBlocks(info->index);
	pfree(deletion);
	return stats;
}

/*
 * Autovacuum's ANALYZE maintains the index too, as it does for GIN: it holds
 * the same lock, and comes after far fewer inserts than a VACUUM does.  But it
 * also holds a transaction id, so it leaves a large index to VACUUM.
 */
static bool
is_time_to_maintain(const IndexVacuumInfo *info)
{
	return !info->analyze_only || (MyBackendType == B_AUTOVAC_WORKER &&
								   RelationGetNumberOfBlocks(info->index) <= MAX_ANALYZE_PAGES);
}

IndexBulkDeleteResult *
vacuum_cleanup(IndexVacuumInfo *info, IndexBulkDeleteResult *stats)
{
	Maintenance maintenance = {
		.index = info->index, .strategy = info->strategy, .message_level = DEBUG1};
	IndexSummary summary;

	if (!is_time_to_maintain(info))
		return stats;
	maintain_index(&maintenance);

	if (stats == NULL)
		stats = palloc0(sizeof(IndexBulkDeleteResult));
	stats->num_pages = maintenance.pages;
	stats->pages_deleted = stats->pages_free = maintenance.free_pages;
	stats->num_index_tuples = maintenance.entries;

	describe_index(info->index, &summary);
	if (summary.metric == METRIC_MAXSIM)
	{
		stats->num_index_tuples = info->num_heap_tuples;
		stats->estimated_count = info->estimated_count;
	}
	return stats;
}
