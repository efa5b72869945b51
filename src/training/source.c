/*
 * source.c
 *	  Reads entries from a build's spool, from the index, or from the table rows
 *	  that the index names.
 */
#include "postgres.h"

#include <math.h>

#include "access/detoast.h"
#include "access/genam.h"
#include "access/tableam.h"
#include "access/xlog.h"
#include "catalog/index.h"
#include "executor/executor.h"
#include "optimizer/optimizer.h"
#include "port/pg_bswap.h"
#include "storage/procarray.h"
#include "utils/snapmgr.h"

#include "storage/listview.h"
#include "storage/row_number.h"
#include "training/source.h"
#include "types/space.h"
#include "work/attempt.h"
#include "work/record_sort.h"

typedef struct IndexPass
{
	Generation generation;
	EntrySink sink;
	void *arg;
	float *scratch;
	int list;
} IndexPass;

typedef struct TablePass
{
	const Source *source;
	EntrySink sink;
	void *arg;
	const Space *space;
	IndexInfo *info;
	EState *estate;
	Bitmapset *columns; /* that the index reads, as pull_varattnos numbers them */
	TupleTableSlot *slot;
	TupleTableSlot *copy; /* of the slot's row, with those columns out of TOAST */
	IndexFetchTableData *fetch;
	SnapshotData not_dead;
	RecordSort *entries;
	int list; /* that is being sorted */
} TablePass;

/* An entry being sorted by its row.  Its attributes follow. */
typedef struct RowRecord
{
	uint32 row[2]; /* its row_number, big-endian */
	int32 list;
} RowRecord;

static void
pass_entry(void *arg, const Entry *entry)
{
	IndexPass *pass = arg;

	pass->sink(pass->arg,
			   &(SourceEntry){entry->row, entry->attributes,
							  generation_widen(&pass->generation, entry->vector, pass->scratch),
							  entry->address, pass->list});
}

static int
lists_in_a_part(const Source *source)
{
	const Meta *meta = &source->store->meta;
	double parts = Min(source->entries * meta->dims * sizeof(float) / PART_BYTES + 1, MOST_PARTS);

	return (int) ceil(meta->generations[0].lists / floor(parts));
}

static void
scan_index(const Source *source, int part, EntrySink sink, void *arg)
{
	IndexPass pass = {.sink = sink, .arg = arg, .list = part * lists_in_a_part(source)};
	int end;

	pass.scratch = palloc(source->store->meta.dims * sizeof(float));
	generation_open(source->store, 0, &pass.generation);
	end = Min(pass.list + lists_in_a_part(source), (int) pass.generation.data.lists);
	for (; pass.list < end; pass.list++)
	{
		ListView view;

		listview_open(&pass.generation, pass.list, &view);
		listview_visit(&view, NULL, WITH_VECTORS | WITH_ADDRESSES, pass_entry, &pass);
		listview_close(&view);
	}
	stream_close(&pass.generation.directory);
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

/* Fill the copy from the slot, in the current memory context. */
static void
copy_out_of_toast(void *arg)
{
	const TablePass *pass = arg;
	TupleTableSlot *copy = ExecClearTuple(pass->copy);
	TupleDesc columns = copy->tts_tupleDescriptor;
	bool whole_row = bms_is_member(-FirstLowInvalidHeapAttributeNumber, pass->columns);

	for (int i = 0; i < columns->natts; i++)
	{
		Datum value = slot_getattr(pass->slot, i + 1, &copy->tts_isnull[i]);

		if (!copy->tts_isnull[i] && TupleDescAttr(columns, i)->attlen == -1 &&
			(whole_row || bms_is_member(i + 1 - FirstLowInvalidHeapAttributeNumber, pass->columns)))
			value =
				PointerGetDatum(detoast_external_attr((struct varlena *) DatumGetPointer(value)));
		copy->tts_values[i] = value;
	}
	ExecStoreVirtualTuple(copy);
}

/*
 * The last version of a row that is not dead, in a form that stays readable
 * until the executor's per-tuple memory is reset; or NULL.
 *
 * Outside VACUUM, our snapshot keeps the TOAST data of the versions that it sees.  Any other can
 * die at any moment, when its inserter aborts or the last snapshot that sees it
 * ends, and anyone may then prune that data.  So it is copied first.  If some is
 * missing, that is damage only if the version is still alive afterwards.
 */
static TupleTableSlot *
fetch_readable_version(TablePass *pass, ItemPointer row)
{
	Relation table = pass->source->table;
	ErrorData *error = NULL;
	ItemPointerData failed;

	while (fetch_last_version(pass, *row, &pass->not_dead))
	{
		MemoryContext caller;

		if (error != NULL && ItemPointerEquals(&failed, &pass->slot->tts_tid))
			ReThrowError(error);
		if (!HeapTupleHasExternal(ExecFetchSlotHeapTuple(pass->slot, false, NULL)) ||
			(!pass->source->in_vacuum &&
			 table_tuple_satisfies_snapshot(table, pass->slot, GetActiveSnapshot())))
			return pass->slot;

		caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(pass->estate));
		error = attempt(copy_out_of_toast, pass);
		MemoryContextSwitchTo(caller);
		if (error == NULL)
			return pass->copy;
		if (error->sqlerrcode != ERRCODE_DATA_CORRUPTED)
			ReThrowError(error);

		/* Computing the horizon also brings the one behind not_dead up to date. */
		failed = pass->slot->tts_tid;
		GetOldestNonRemovableTransactionId(table);
	}
	return NULL;
}

/*
 * The vectors of a version of the row in the slot, until the executor's per-
 * tuple memory is reset.
 */
static Vectors
read_indexed_value(TablePass *pass, TupleTableSlot *version)
{
	MemoryContext caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(pass->estate));
	Datum values[INDEX_MAX_KEYS];
	bool isnull[INDEX_MAX_KEYS];
	int column = pass->source->store->meta.columns.key_count;
	Vectors value = {0};

	GetPerTupleExprContext(pass->estate)->ecxt_scantuple = version;
	FormIndexDatum(pass->info, version, pass->estate, values, isnull);
	if (!isnull[column])
		space_read_row(pass->space, values[column], &value);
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
pass_row(TablePass *pass, SourceEntry entry)
{
	TupleTableSlot *version = fetch_readable_version(pass, &entry.row);

	/* A row's entries may come from several lists, and an unreadable one's goes to any. */
	if (version == NULL || pass->space->metric == METRIC_MAXSIM)
		entry.list = -1;
	if (version != NULL)
	{
		Vectors value = read_indexed_value(pass, version);

		for (int i = 0; i < value.count; i++)
		{
			entry.vector = value.values + (Size) i * value.dims;
			pass->sink(pass->arg, &entry);
		}
	}
	else if (XLogStandbyInfoActive() && fetch_last_version(pass, entry.row, SnapshotAny))
		pass->sink(pass->arg, &entry);
	ResetPerTupleExprContext(pass->estate);
	store_pause(pass->source->store);
}

static Bitmapset *
columns_read_by(const IndexInfo *info)
{
	Bitmapset *columns = NULL;

	pull_varattnos((Node *) info->ii_Expressions, 1, &columns);
	for (int i = 0; i < info->ii_NumIndexAttrs; i++)
	{
		if (info->ii_IndexAttrNumbers[i] != 0)
			columns = bms_add_member(columns, info->ii_IndexAttrNumbers[i] -
												  FirstLowInvalidHeapAttributeNumber);
	}
	return columns;
}

static void
sort_entry(void *arg, const Entry *entry)
{
	TablePass *pass = arg;
	RowRecord *record = (RowRecord *) record_sort_room(pass->entries);
	uint64 number = pg_hton64(row_number(&entry->row));

	memcpy(record->row, &number, sizeof(number));
	record->list = pass->list;
	memcpy(record + 1, entry->attributes, pass->source->store->fields.bytes);
	record_sort_add(pass->entries);
}

/* In the table's order.  Attributes come from the index, since a dead row's may be unreadable. */
static void
pass_rows(TablePass *pass)
{
	const Source *source = pass->source;
	Generation generation;
	const RowRecord *record;
	uint64 last = 0;

	pass->entries =
		record_sort_begin(sizeof(RowRecord) + source->store->fields.bytes, source->budget / 8);
	generation_open(source->store, 0, &generation);
	for (; pass->list < (int) generation.data.lists; pass->list++)
	{
		ListView view;

		listview_open(&generation, pass->list, &view);
		listview_visit(&view, NULL, 0, sort_entry, pass);
		listview_close(&view);
	}
	while ((record = (const RowRecord *) record_sort_next(pass->entries)) != NULL)
	{
		uint64 number;

		memcpy(&number, record->row, sizeof(number));
		if (number != last)
			pass_row(pass, (SourceEntry){.row = row_from_number(pg_ntoh64(number)),
										 .attributes = (const char *) (record + 1),
										 .list = record->list});
		last = number;
	}
	record_sort_end(pass->entries);
}

static void
scan_table(const Source *source, EntrySink sink, void *arg)
{
	Relation index = source->store->index;
	TablePass pass = {.source = source,
					  .sink = sink,
					  .arg = arg,
					  .space = space_for_index(index),
					  .info = BuildIndexInfo(index),
					  .estate = CreateExecutorState(),
					  .slot = table_slot_create(source->table, NULL),
					  .copy =
						  MakeSingleTupleTableSlot(RelationGetDescr(source->table), &TTSOpsVirtual),
					  .fetch = table_index_fetch_begin(source->table)};

	pass.columns = columns_read_by(pass.info);
	InitNonVacuumableSnapshot(pass.not_dead, GlobalVisTestFor(source->table));
	pass_rows(&pass);

	ExecDropSingleTupleTableSlot(pass.copy);
	ExecDropSingleTupleTableSlot(pass.slot);
	table_index_fetch_end(pass.fetch);
	FreeExecutorState(pass.estate);
}

SourceName
source_name(const Source *source)
{
	return (SourceName){RelationGetRelid(source->store->index), source->spool_parts, source->budget,
						source->entries};
}

/* The leader's locks keep the pages from being reused. */
Source *
source_open(Crew *crew, const SourceName *name)
{
	Source *source = palloc(sizeof(Source));

	*source = (Source){.spool_parts = name->spool_parts,
					   .store = palloc(sizeof(Store)),
					   .crew = crew,
					   .budget = name->budget,
					   .entries = name->entries};
	store_open(source->store, index_open(name->index, AccessShareLock));
	source->store->thorough = name->spool_parts == 0;
	return source;
}

void
source_close(Source *source)
{
	index_close(source->store->index, AccessShareLock);
}

int
source_parts(const Source *source)
{
	if (source->spool_parts > 0)
		return source->spool_parts;
	if (source->table != NULL)
		return 1;
	return ((int) source->store->meta.generations[0].lists - 1) / lists_in_a_part(source) + 1;
}

SpoolPart
source_spool(const Source *source, int part)
{
	return (SpoolPart){source->crew, SPOOL_RANKED, part, (int) source->store->meta.dims,
					   source->store->fields.bytes};
}

void
source_scan(const Source *source, int part, EntrySink sink, void *arg)
{
	SpoolPart spool = source_spool(source, part);

	if (source->spool_parts > 0)
		spool_scan(&spool, sink, arg);
	else if (source->table != NULL)
		scan_table(source, sink, arg);
	else
		scan_index(source, part, sink, arg);
}
