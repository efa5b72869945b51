/*
 * check.c
 *	  Reads every page in use, then merges the index's entries with the table's rows.
 *
 * An entry is compared by its row id and a tag: a hash of its vector, or what
 * kind of row it is.  Only rows that the snapshot sees are judged, since those
 * were all indexed before it was taken.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/tableam.h"
#include "access/transam.h"
#include "access/xlog.h"
#include "catalog/index.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "index/check.h"
#include "index/options.h"
#include "index/rowkeys.h"
#include "storage/locks.h"
#include "storage/model_cache.h"
#include "storage/sweep.h"
#include "types/space.h"

/* Tags up to UNRANKED_LISTS - 1 name an unranked list; this one, any vector. */
#define TAG_RANKED UNRANKED_LISTS

typedef struct Check
{
	Store store;
	const Space *space;
	Generation generation;
	bool with_vectors; /* every generation stores vectors */
	int unranked_list; /* the unranked list being read, or -1 */
	uint64 live[2];	   /* in the list being read: packed, and pending */
	RowKeys *entries;
	RowKeys *rows;
	MemoryContext row_context;
} Check;

static uint16
vector_tag(const Check *check, const void *stored)
{
	if (!check->with_vectors)
		return TAG_RANKED;
	return TAG_RANKED + hash_bytes(stored, (int) check->generation.data.vector_bytes) %
							(PG_UINT16_MAX - TAG_RANKED);
}

static void
note_entry(void *arg, const Entry *entry)
{
	Check *check = arg;

	check->live[(entry->place & PLACE_PENDING) != 0]++;
	rowkeys_add(check->entries, &entry->row,
				check->unranked_list >= 0 ? check->unranked_list
										  : vector_tag(check, entry->vector));
}

static void
check_list(Check *check, int list)
{
	ListView view;
	const ListEntry *entry = &view.entry;

	check->live[0] = check->live[1] = 0;
	if (listview_open(&check->generation, list, &view) &&
		listview_visit(&view, NULL, true, note_entry, check) &&
		(check->live[0] + entry->packed_dead > entry->packed_count ||
		 check->live[1] + entry->pending_dead > entry->pending.count))
		store_damaged(check->store.index, "List %d counts live entries as dead.", list);
	listview_close(&view);
}

static void
check_blob(Check *check, const RunRef *run)
{
	Size size;
	char *bytes = run_pages(run) > 0 ? blob_read(&check->store, run, &size) : NULL;

	if (bytes != NULL)
		pfree(bytes);
}

static void
check_generation(Check *check, int number)
{
	const GenerationData *data = &check->generation.data;

	if (!generation_open(&check->store, number, &check->generation))
		return;
	check_blob(check, &data->model);
	check_blob(check, &data->calibration);
	if (generation_is_trained(data))
		model_cache_get_calibration(&check->store, data);

	for (int list = 0; list < (int) data->lists && !check->store.stale; list++)
	{
		check->unranked_list = number == UNRANKED_GENERATION ? list : -1;
		check_list(check, list);
	}
}

/* Collect all entries, leaving the last generation open.  False if replay reused a page. */
static bool
collect_entries(Check *check, Relation index, bool on_standby)
{
	Store *store = &check->store;

	store_open(store, index);
	store->optimistic = on_standby;
	store->thorough = true;
	store->strategy = GetAccessStrategy(BAS_BULKREAD);
	if (!on_standby)
	{
		PageCensus census = sweep_pages(store, false);

		ereport(DEBUG1, (errmsg_internal("index \"%s\" has %u pages: %u free, %u orphaned",
										 RelationGetRelationName(index), census.total, census.free,
										 census.orphaned)));
	}

	check->with_vectors = true;
	for (uint32 i = 0; i < store->meta.generation_count; i++)
		check->with_vectors &= store->meta.generations[i].vector_bytes > 0;

	check->entries = rowkeys_begin(options_maintenance_memory() / 2);
	check_blob(check, &store->meta.sample);
	for (int number = UNRANKED_GENERATION; number < (int) store->meta.generation_count; number++)
		check_generation(check, number);
	if (store->stale)
		rowkeys_end(check->entries);
	return !store->stale;
}

static void
refuse_row(const Check *check, const char *problem, const ItemPointerData *row)
{
	store_damaged(check->store.index, "Row (%u,%u) of the table %s.",
				  ItemPointerGetBlockNumberNoCheck(row), ItemPointerGetOffsetNumberNoCheck(row),
				  problem);
}

static void
note_row(Relation index, ItemPointer row, Datum *values, bool *isnull, bool alive, void *arg)
{
	Check *check = arg;
	MemoryContext caller = MemoryContextSwitchTo(check->row_context);
	Vectors value = {0};
	void *narrowed;

	if (!isnull[0])
		space_read_row(check->space, values[0], &value);
	narrowed = palloc(value.dims * sizeof(uint16));
	MemoryContextSwitchTo(caller);

	if (!space_has_distance(check->space, &value))
		rowkeys_add(check->rows, row, isnull[0] ? UNRANKED_NULLS : UNRANKED_ZEROS);
	else if (value.dims != (int) check->store.meta.dims)
		refuse_row(check, "has another length than the index", row);
	else
	{
		for (Size i = 0; i < (Size) value.count; i++)
			rowkeys_add(
				check->rows, row,
				vector_tag(check, generation_narrow(&check->generation,
													value.values + i * value.dims, narrowed)));
	}
	MemoryContextReset(check->row_context);
}

static void
collect_rows(Check *check, Relation table, Snapshot snapshot)
{
	Relation index = check->store.index;
	IndexInfo *info = BuildIndexInfo(index);

	/* This is how a build scan is told that its snapshot is an ordinary one. */
	info->ii_Concurrent = true;
	check->rows = rowkeys_begin(options_maintenance_memory() / 2);
	table_index_build_scan(table, index, info, true, false, note_row, check,
						   table_beginscan_strat(table, snapshot, 0, NULL, true, true));
}

/* Entries whose rows the snapshot does not see are passed over. */
static void
match_entries_to_rows(const Check *check)
{
	RowKey entry;
	RowKey row;
	bool have_entry = rowkeys_next(check->entries, &entry);
	uint64 matched = 0;

	for (;;)
	{
		bool have_row = rowkeys_next(check->rows, &row);

		while (have_entry && (!have_row || row_number(&entry.row) < row_number(&row.row)))
		{
			if (row_number(&entry.row) == matched)
				refuse_row(check, "is in the index more than once", &entry.row);
			have_entry = rowkeys_next(check->entries, &entry);
		}
		if (!have_row)
			return;

		matched = row_number(&row.row);
		if (!have_entry || row_number(&entry.row) != matched)
			refuse_row(check, "is missing from the index", &row.row);
		if (entry.tag != row.tag)
			refuse_row(check, "has another value in the index", &row.row);
		have_entry = rowkeys_next(check->entries, &entry);
	}
}

/* A build can leave out row versions that only snapshots older than it see. */
static void
require_usable(Relation index, Snapshot snapshot)
{
	if (IsolationUsesXactSnapshot() && index->rd_index->indcheckxmin &&
		!TransactionIdPrecedes(HeapTupleHeaderGetXmin(index->rd_indextuple->t_data),
							   snapshot->xmin))
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("index \"%s\" is newer than this transaction's snapshot",
							   RelationGetRelationName(index))));
}

void
check_index(Relation table, Relation index)
{
	MemoryContext caller = MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "batchivf check", ALLOCSET_DEFAULT_SIZES));
	Snapshot snapshot = RegisterSnapshot(GetTransactionSnapshot());
	bool on_standby = RecoveryInProgress();
	Check check = {.space = space_for_index(index)};

	require_usable(index, snapshot);
	check.row_context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf row", ALLOCSET_DEFAULT_SIZES);

	locks_acquire(index, MAINTENANCE_LOCK);
	while (!collect_entries(&check, index, on_standby))
		CHECK_FOR_INTERRUPTS();
	locks_release(index, MAINTENANCE_LOCK);

	collect_rows(&check, table, snapshot);
	match_entries_to_rows(&check);

	rowkeys_end(check.entries);
	rowkeys_end(check.rows);
	UnregisterSnapshot(snapshot);
	MemoryContextDelete(MemoryContextSwitchTo(caller));
}
