/*
 * source.c
 *	  Reads entries from a build's spool, from the index, or from the table rows
 *	  that the index names.
 */
#include "postgres.h"

#include "access/tableam.h"
#include "access/xlog.h"
#include "catalog/index.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "utils/snapmgr.h"

#include "index/rowkeys.h"
#include "index/source.h"
#include "types/space.h"

typedef struct IndexPass
{
	Generation generation;
	EntrySink sink;
	void *arg;
	float *scratch;
} IndexPass;

typedef struct TablePass
{
	const Source *source;
	EntrySink sink;
	void *arg;
	const Space *space;
	IndexInfo *info;
	EState *estate;
	TupleTableSlot *slot;
	IndexFetchTableData *fetch;
	SnapshotData not_dead;
} TablePass;

static void
pass_entry(void *arg, const Entry *entry)
{
	IndexPass *pass = arg;
	ItemPointerData row = entry->row;

	pass->sink(pass->arg, &row, generation_widen(&pass->generation, entry->vector, pass->scratch));
}

static void
scan_index(const Source *source, EntrySink sink, void *arg)
{
	IndexPass pass = {.sink = sink, .arg = arg};

	pass.scratch = palloc(source->store->meta.dims * sizeof(float));
	generation_open(source->store, 0, &pass.generation);
	listview_visit_all(&pass.generation, true, pass_entry, &pass);
	pfree(pass.scratch);
}

/*
 * Leave in the slot the last version in a HOT chain that the snapshot accepts.
 * Versions from before the index was built may hold another value.
 */
static bool
fetch_last_version(TablePass *pass, ItemPointerData row, Snapshot snapshot)
{
	ItemPointerData last;
	bool more = false;

	ItemPointerSetInvalid(&last);
	do
	{
		if (!table_index_fetch_tuple(pass->fetch, &row, snapshot, pass->slot, &more, NULL))
			break;
		last = row;
	} while (more);
	return ItemPointerIsValid(&last) &&
		   table_tuple_fetch_row_version(pass->source->table, &last, SnapshotAny, pass->slot);
}

/* The vectors of the row in the slot, until the executor's per-tuple memory is reset. */
static Vectors
read_indexed_value(TablePass *pass)
{
	MemoryContext caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(pass->estate));
	Datum values[INDEX_MAX_KEYS];
	bool isnull[INDEX_MAX_KEYS];
	Vectors value = {0};

	GetPerTupleExprContext(pass->estate)->ecxt_scantuple = pass->slot;
	FormIndexDatum(pass->info, pass->slot, pass->estate, values, isnull);
	if (!isnull[0])
		space_read_row(pass->space, values[0], &value);
	MemoryContextSwitchTo(caller);

	if (!space_has_distance(pass->space, &value) ||
		value.dims != (int) pass->source->store->meta.dims)
		store_damaged(pass->source->store->index, "Its entry for row (%u,%u) does not fit the row.",
					  ItemPointerGetBlockNumber(&pass->slot->tts_tid),
					  ItemPointerGetOffsetNumber(&pass->slot->tts_tid));
	return value;
}

/*
 * A dead row's TOAST data may be gone.  Its entry can go too, unless the row
 * has not been pruned: until it is, no recovery conflict has ended the queries
 * on a standby that see it.
 */
static void
pass_row(TablePass *pass, ItemPointer row)
{
	if (fetch_last_version(pass, *row, &pass->not_dead))
	{
		Vectors value = read_indexed_value(pass);

		for (int i = 0; i < value.count; i++)
			pass->sink(pass->arg, row, value.values + (Size) i * value.dims);
		ResetPerTupleExprContext(pass->estate);
	}
	else if (XLogStandbyInfoActive() && fetch_last_version(pass, *row, SnapshotAny))
		pass->sink(pass->arg, row, NULL);
}

static void
scan_table(const Source *source, EntrySink sink, void *arg)
{
	Relation index = source->store->index;
	RowKeys *keys = rowkeys_begin(source->budget / 8);
	TablePass pass = {.source = source,
					  .sink = sink,
					  .arg = arg,
					  .space = space_for_index(index),
					  .info = BuildIndexInfo(index),
					  .estate = CreateExecutorState(),
					  .slot = table_slot_create(source->table, NULL),
					  .fetch = table_index_fetch_begin(source->table)};
	Generation generation;
	RowKey key;

	InitNonVacuumableSnapshot(pass.not_dead, GlobalVisTestFor(source->table));
	generation_open(source->store, 0, &generation);
	listview_visit_all(&generation, false, rowkeys_add_entry, keys);
	while (rowkeys_next_row(keys, &key))
	{
		CHECK_FOR_INTERRUPTS();
		pass_row(&pass, &key.row);
	}

	ExecDropSingleTupleTableSlot(pass.slot);
	table_index_fetch_end(pass.fetch);
	FreeExecutorState(pass.estate);
	rowkeys_end(keys);
}

void
source_scan(const Source *source, EntrySink sink, void *arg)
{
	if (source->spool != NULL)
		spool_scan(source->spool, sink, arg);
	else if (source->table != NULL)
		scan_table(source, sink, arg);
	else
		scan_index(source, sink, arg);
}
