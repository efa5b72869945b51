/*
 * insert.c
 *	  Adding a row to the newest generation, and learning the vectors' length.
 */
#include "postgres.h"

#include "access/tableam.h"
#include "miscadmin.h"
#include "storage/predicate.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "index/am.h"
#include "index/options.h"
#include "storage/append.h"
#include "storage/buckets.h"
#include "storage/locks.h"
#include "storage/model_cache.h"

/* A row counts as at most this far out, so that one outlier does not look like drift. */
#define MAX_ROW_DRIFT 100.0

/* Kept for a statement. */
typedef struct InsertCache
{
	const Space *space;
	AttributeWriter *attributes;
	MemoryContext row_context;
} InsertCache;

/* A search for a row that holds the index to its learned length. */
typedef struct LengthClaim
{
	Store *store;
	Relation table;
	SnapshotData not_dead;
	int wanted;
} LengthClaim;

static void
refuse_if_alive(void *arg, const Entry *entry)
{
	LengthClaim *claim = arg;
	ItemPointerData row = entry->row;

	if (table_index_fetch_tuple_check(claim->table, &row, &claim->not_dead, NULL))
		options_refuse_length(claim->store->index, &claim->store->meta, claim->wanted);
}

/* Raise the error unless every row of the index's length is dead to all transactions. */
static void
require_no_rows(Store *store, Relation table, int wanted)
{
	LengthClaim claim = {.store = store, .table = table, .wanted = wanted};
	Generation generation;
	ListView zeros;

	InitNonVacuumableSnapshot(claim.not_dead, GlobalVisTestFor(table));
	for (uint32 i = 0; i < store->meta.generation_count; i++)
	{
		if (generation_open(store, (int) i, &generation))
			listview_visit_all(&generation, 0, refuse_if_alive, &claim);
	}
	if (generation_open(store, UNRANKED_GENERATION, &generation) &&
		listview_open(&generation, UNRANKED_ZEROS, &zeros))
		listview_visit(&zeros, NULL, 0, refuse_if_alive, &claim);
}

/* Drop a learned length that no row has.  A first check without locks refuses a bad row at once. */
static void
forget_length(Store *store, Relation table, int wanted)
{
	if (store->meta.options.dimensions != 0)
		options_refuse_length(store->index, &store->meta, wanted);

	store->optimistic = true;
	require_no_rows(store, table, wanted);
	store->optimistic = false;

	locks_acquire(store->index, MAINTENANCE_LOCK);
	locks_acquire(store->index, INSERT_LOCK_EXCLUSIVE);
	store_refresh(store);
	if ((int) store->meta.dims != wanted)
	{
		require_no_rows(store, table, wanted);
		generation_drop_all(store, wanted);
	}
	locks_release(store->index, INSERT_LOCK_EXCLUSIVE);
	locks_release(store->index, MAINTENANCE_LOCK);
}

/* Give the index an untrained generation of this length, unless another backend was quicker. */
static void
start_generation(Store *store, int dims)
{
	const Meta *seen = &store->meta;

	locks_acquire(store->index, INSERT_LOCK_EXCLUSIVE);
	store_refresh(store);
	if (seen->generation_count == 0 && (seen->dims == 0 || (int) seen->dims == dims))
	{
		GenerationData data = generation_create(store, model_untrained(seen->metric, dims), 0);
		PageEdit edit;
		Meta *meta = store_edit_meta(store, &edit);

		meta->dims = dims;
		meta->generations[meta->generation_count++] = data;
		store_finish_edit(store, &edit);
	}
	locks_release(store->index, INSERT_LOCK_EXCLUSIVE);
}

/* Returns holding INSERT_LOCK_SHARED, with a store that can take the value. */
static void
open_for_value(Store *store, Relation index, Relation table, const Vectors *value)
{
	const Meta *meta = &store->meta;

	for (;;)
	{
		locks_acquire(index, INSERT_LOCK_SHARED);
		store_open(store, index);
		if (value->count == 0 || ((int) meta->dims == value->dims && meta->generation_count > 0))
			return;
		locks_release(index, INSERT_LOCK_SHARED);

		CHECK_FOR_INTERRUPTS();
		if (meta->dims != 0 && (int) meta->dims != value->dims)
			forget_length(store, table, value->dims);
		start_generation(store, value->dims);
	}
}

static void
append_unranked(Store *store, ItemPointer row, const char *attributes, int list)
{
	Generation generation;

	generation_open(store, UNRANKED_GENERATION, &generation);
	append_to_list(&generation, list, &(Entry){.row = *row, .attributes = attributes}, 0);
}

/* Searches that follow links must now look beyond the nodes.  The graph may be gone meanwhile. */
static void
note_later_entries(Store *store)
{
	PageEdit edit;

	store_edit_meta(store, &edit)->generations[0].graph.has_later = true;
	store_finish_edit(store, &edit);
}

/*
 * A crash can leave an entry in its list but not in its bucket, or under maxsim only some of a
 * row's entries.  But then the row is dead.
 */
static void
append_vectors(Store *store, ItemPointer row, char *attributes, const Vectors *value)
{
	Generation generation;
	Generation buckets;
	const Model *model;
	int32 *lists = palloc0(value->count * sizeof(int32));
	void *narrowed = palloc(value->dims * sizeof(uint16));
	uint8 *codes;
	double drift = 0;

	generation_open(store, (int) store->meta.generation_count - 1, &generation);
	if (store_has_keys(store))
		generation_open_buckets(&generation, &buckets);
	if (generation_has_graph(&generation.data) && !generation.data.graph.has_later)
		note_later_entries(store);
	model = model_cache_get(store, &generation.data);
	codes = MemoryContextAllocHuge(CurrentMemoryContext, (Size) value->count * model->code_bytes);
	if (model->trained)
	{
		double error = model_encode(model, value->values, value->count, lists, codes, NULL);
		double usual = generation.data.error_at_training * value->count;

		if (error > 0)
			drift = error < MAX_ROW_DRIFT * usual ? error / usual : MAX_ROW_DRIFT;
	}

	for (Size i = 0; i < (Size) value->count; i++)
	{
		Entry entry = {
			.row = *row,
			.code = codes + i * model->code_bytes,
			.vector = generation_narrow(&generation, value->values + i * value->dims, narrowed),
			.attributes = attributes};
		uint32 serial;

		CHECK_FOR_INTERRUPTS();
		serial = append_to_list(&generation, lists[i], &entry, drift);
		if (!store_has_keys(store))
			continue;
		entry_key_set_home(attributes, lists[i], serial);
		buckets_append(&buckets, &entry);
	}
}

static InsertCache *
statement_cache(Relation index, IndexInfo *info)
{
	if (info->ii_AmCache == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(info->ii_Context);
		InsertCache *cache = palloc(sizeof(InsertCache));
		Store store = {0};

		if (IndexRelationGetNumberOfAttributes(index) > 1)
			store_open(&store, index);
		cache->space = space_for_index(index);
		cache->attributes = columns_writer(index, &store.meta.columns);
		cache->row_context =
			AllocSetContextCreate(info->ii_Context, "batchivf insert", ALLOCSET_DEFAULT_SIZES);
		info->ii_AmCache = cache;
		MemoryContextSwitchTo(caller);
	}
	return info->ii_AmCache;
}

bool
insert_row(Relation index, Datum *values, bool *isnull, ItemPointer row, Relation table,
		   IndexUniqueCheck unique, bool unchanged, IndexInfo *info)
{
	const InsertCache *cache = statement_cache(index, info);
	MemoryContext caller = MemoryContextSwitchTo(cache->row_context);
	char *attributes = columns_write(cache->attributes, values, isnull, true);
	int column = space_column(index);
	Vectors value = {0};
	Store store;

	if (!isnull[column])
		space_read_row(cache->space, values[column], &value);

	open_for_value(&store, index, table, &value);
	if (space_has_distance(cache->space, &value))
		append_vectors(&store, row, attributes, &value);
	else
		append_unranked(&store, row, attributes, isnull[column] ? UNRANKED_NULLS : UNRANKED_ZEROS);
	locks_release(index, INSERT_LOCK_SHARED);

	/* PostgreSQL checks for serialization conflicts before the entry exists, so check again. */
	CheckForSerializableConflictIn(index, NULL, InvalidBlockNumber);

	MemoryContextSwitchTo(caller);
	MemoryContextReset(cache->row_context);
	return false;
}
