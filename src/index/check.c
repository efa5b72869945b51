/*
 * check.c
 *	  Reads every page in use, then merges the index's entries with the table's rows.
 *
 * An entry is compared by its row id and a tag: a hash of its attributes and of
 * its vector, or of what kind of row it is.  Only rows that the snapshot sees are
 * judged, since those were all indexed before it was taken.  Under keys, each of
 * their entries in a list must also have its twin in a bucket.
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

#include "graph/graph.h"
#include "index/check.h"
#include "index/options.h"
#include "index/rowkeys.h"
#include "storage/buckets.h"
#include "storage/locks.h"
#include "storage/model_cache.h"
#include "storage/sweep.h"
#include "types/space.h"

/* The kinds of row are the unranked lists' numbers, and this. */
#define KIND_RANKED UNRANKED_LISTS

typedef struct Check
{
	Store store;
	const Space *space;
	AttributeWriter *attributes;
	Generation generation;
	const Model *model; /* its, under keys */
	bool with_vectors;	/* every generation stores vectors */

	/* Of the list or bucket being read. */
	int list;
	int kind;
	uint64 live[2];	   /* packed, and pending */
	EntryKey fence;	   /* a bucket's */
	EntryKey previous; /* its last entry so far */
	EntryKey next_fence;

	RowKeys *entries;
	RowKeys *twins; /* the entries of lists and of buckets together */
	RowKeys *rows;
	MemoryContext row_context;
} Check;

static uint32
hash_more(uint32 hash, const void *bytes, Size size)
{
	return size > 0 ? hash_combine(hash, hash_bytes(bytes, (int) size)) : hash;
}

static uint32
hash_attributes(const Check *check, uint32 hash, const char *attributes)
{
	const FieldLayout *fields = &check->store.fields;

	return hash_more(hash, attributes + fields->offsets[FIELD_HASH],
					 fields->offsets[fields->count] - fields->offsets[FIELD_HASH]);
}

static uint16
row_tag(const Check *check, int kind, const char *attributes, const void *stored)
{
	uint32 hash = hash_attributes(check, kind, attributes);

	if (kind == KIND_RANKED && check->with_vectors)
		hash = hash_more(hash, stored, check->generation.data.vector_bytes);
	return (uint16) hash;
}

static void
note_twin(const Check *check, const Entry *entry, uint32 list)
{
	const GenerationData *data = &check->generation.data;
	uint32 home[] = {list, generation_has_serials(data) ? entry_key(entry->attributes).serial : 0};
	uint32 hash = hash_attributes(check, hash_more(0, home, sizeof(home)), entry->attributes);

	rowkeys_add(check->twins, &entry->row, (uint16) hash_more(hash, entry->code, data->code_bytes));
}

static void
note_entry(void *arg, const Entry *entry)
{
	Check *check = arg;

	check->live[(entry->place & PLACE_PENDING) != 0]++;
	rowkeys_add(check->entries, &entry->row,
				row_tag(check, check->kind, entry->attributes, entry->vector));
	if (check->generation.data.bucket_count > 0)
		note_twin(check, entry, check->list);
}

static void
note_bucket_entry(void *arg, const Entry *entry)
{
	Check *check = arg;
	EntryKey key = entry_key(entry->attributes);
	bool pending = (entry->place & PLACE_PENDING) != 0;

	if (buckets_compare(key, pending ? check->fence : check->previous) < 0 ||
		buckets_compare(key, check->next_fence) > 0)
		store_damaged(check->store.index, "Bucket %d has an entry out of order.", check->list);
	check->previous = key;
	check->live[pending]++;
	note_twin(check, entry, key.list);
}

static void
check_list(Check *check, Generation *generation, int list, EntryVisitor visit)
{
	ListView view;
	const ListEntry *entry = &view.entry;

	check->list = list;
	check->live[0] = check->live[1] = 0;
	if (listview_open(generation, list, &view) &&
		listview_visit(&view, check->model, WITH_VECTORS, visit, check) &&
		(check->live[0] + entry->packed_dead > entry->packed_count ||
		 check->live[1] + entry->pending_dead > entry->pending.count))
		store_damaged(check->store.index, "%s %d counts live entries as dead.",
					  generation->of_buckets ? "Bucket" : "List", list);
	listview_close(&view);
}

static void
check_buckets(Check *check)
{
	const EntryKey highest = {.list = PG_UINT32_MAX, .hash = PG_UINT64_MAX};
	int count = (int) check->generation.data.bucket_count;
	Generation buckets;
	const EntryKey *fences;

	generation_open_buckets(&check->generation, &buckets);
	fences = buckets_read_fences(&buckets);
	for (int bucket = 0; bucket < count && !check->store.stale; bucket++)
	{
		check->fence = check->previous = fences[bucket];
		check->next_fence = bucket + 1 < count ? fences[bucket + 1] : highest;
		if (buckets_compare(check->fence, check->next_fence) > 0)
			store_damaged(check->store.index, "Bucket %d is out of order.", bucket);
		check_list(check, &buckets, bucket, note_bucket_entry);
	}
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
	check->model = data->bucket_count > 0 ? model_cache_get(&check->store, data) : NULL;

	for (int list = 0; list < (int) data->lists && !check->store.stale; list++)
	{
		check->kind = number == UNRANKED_GENERATION ? list : KIND_RANKED;
		check_list(check, &check->generation, list, note_entry);
	}
	if (generation_has_graph(data) && !check->store.stale)
	{
		check_blob(check, &data->graph.calibration);
		graph_check(&check->generation, model_cache_get(&check->store, data));
	}
	if (data->bucket_count > 0 && !check->store.stale)
		check_buckets(check);
}

static Size
sort_memory(const Check *check)
{
	return options_maintenance_memory() / (store_has_keys(&check->store) ? 3 : 2);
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

	check->entries = rowkeys_begin(sort_memory(check));
	check->twins = rowkeys_begin(sort_memory(check));
	check_blob(check, &store->meta.sample);
	for (int number = UNRANKED_GENERATION; number < (int) store->meta.generation_count; number++)
		check_generation(check, number);
	if (store->stale)
	{
		rowkeys_end(check->entries);
		rowkeys_end(check->twins);
	}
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
	const char *attributes = columns_write(check->attributes, values, isnull, false);
	int column = space_column(index);
	Vectors value = {0};
	void *narrowed;

	if (!isnull[column])
		space_read_row(check->space, values[column], &value);
	narrowed = palloc(value.dims * sizeof(uint16));
	MemoryContextSwitchTo(caller);

	if (!space_has_distance(check->space, &value))
		rowkeys_add(
			check->rows, row,
			row_tag(check, isnull[column] ? UNRANKED_NULLS : UNRANKED_ZEROS, attributes, NULL));
	else if (value.dims != (int) check->store.meta.dims)
		refuse_row(check, "has another length than the index", row);
	else
	{
		for (Size i = 0; i < (Size) value.count; i++)
			rowkeys_add(check->rows, row,
						row_tag(check, KIND_RANKED, attributes,
								generation_narrow(&check->generation, value.values + i * value.dims,
												  narrowed)));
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
	check->rows = rowkeys_begin(sort_memory(check));
	check->attributes = columns_writer(index, &check->store.meta.columns);
	table_index_build_scan(table, index, info, true, false, note_row, check,
						   table_beginscan_strat(table, snapshot, 0, NULL, true, true));
}

/*
 * Pass the twins up to a row's, whose tags must come in pairs.  *twin is the
 * next, if it is valid.
 */
static void
match_twins(const Check *check, RowKey *twin, const ItemPointerData *row)
{
	RowKey unpaired = {0};

	while (ItemPointerIsValid(&twin->row) && row_number(&twin->row) <= row_number(row))
	{
		if (ItemPointerIsValid(&unpaired.row) && unpaired.tag != twin->tag)
			break;
		if (row_number(&twin->row) == row_number(row))
			unpaired = ItemPointerIsValid(&unpaired.row) ? (RowKey){0} : *twin;
		if (!rowkeys_next(check->twins, twin))
			*twin = (RowKey){0};
	}
	if (ItemPointerIsValid(&unpaired.row))
		refuse_row(check, "is not the same among the keys as in its list", row);
}

/* Entries whose rows the snapshot does not see are passed over. */
static void
match_entries_to_rows(const Check *check)
{
	RowKey entry;
	RowKey row;
	bool have_entry = rowkeys_next(check->entries, &entry);
	RowKey twin = {0};
	uint64 matched = 0;

	rowkeys_next(check->twins, &twin);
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
		match_twins(check, &twin, &row.row);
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
	rowkeys_end(check.twins);
	rowkeys_end(check.rows);
	UnregisterSnapshot(snapshot);
	MemoryContextDelete(MemoryContextSwitchTo(caller));
}
