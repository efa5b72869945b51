/*
 * model_cache.c
 *	  A cache keyed by the random stamps of runs, with counted references.
 *
 * A stamp never names anything else, so an entry cannot be wrong, only useless.
 * Useless ones are retired when the index's metapage no longer mentions them or
 * its file is gone, and freed when their last user is.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "catalog/pg_class.h"
#include "lib/ilist.h"
#include "utils/inval.h"
#include "utils/rel.h"
#include "utils/syscache.h"

#include "settings.h"
#include "storage/generation.h"
#include "storage/locks.h"
#include "storage/model_cache.h"
#include "work/shared_copy.h"

typedef struct CacheEntry
{
	dlist_node node;
	MemoryContext context; /* holds this struct too */
	Oid index;
	Oid file;
	uint64 generation;		  /* its directory's stamp */
	uint64 calibration;		  /* that run's stamp, if there is one */
	struct CacheEntry *model; /* NULL in a model's own entry */
	const void *value;
	int references; /* the cache's own included */
	bool suspect;	/* the index may have been dropped or rebuilt */
} CacheEntry;

static dlist_head cache = DLIST_STATIC_INIT(cache);
static bool any_suspect = false;

static void
release(void *arg)
{
	CacheEntry *entry = arg;

	while (entry != NULL && --entry->references == 0)
	{
		CacheEntry *model = entry->model;

		MemoryContextDelete(entry->context);
		entry = model;
	}
}

static const void *
lease(CacheEntry *entry)
{
	MemoryContextCallback *callback = palloc(sizeof(MemoryContextCallback));

	callback->func = release;
	callback->arg = entry;
	MemoryContextRegisterResetCallback(CurrentMemoryContext, callback);
	entry->references++;
	return entry->value;
}

/* An invalidation only marks entries: the catalog cannot be read here, and most change nothing. */
static void
suspect_relation(Datum arg, Oid relation)
{
	dlist_iter iter;

	dlist_foreach (iter, &cache)
	{
		CacheEntry *entry = dlist_container(CacheEntry, node, iter.cur);

		if (relation == InvalidOid || relation == entry->index)
			entry->suspect = any_suspect = true;
	}
}

static bool
file_is_gone(const CacheEntry *entry)
{
	HeapTuple tuple = SearchSysCache1(RELOID, ObjectIdGetDatum(entry->index));
	bool gone = true;

	if (HeapTupleIsValid(tuple))
	{
		gone = ((Form_pg_class) GETSTRUCT(tuple))->relfilenode != entry->file;
		ReleaseSysCache(tuple);
	}
	return gone;
}

static bool
is_replaced(const CacheEntry *entry, const Meta *meta)
{
	for (uint32 i = 0; i < meta->generation_count; i++)
	{
		const GenerationData *data = &meta->generations[i];

		if (data->directory.stamp == entry->generation)
			return entry->model != NULL && data->calibration.stamp != entry->calibration;
	}
	return true;
}

static void
retire_useless(const Store *store)
{
	dlist_mutable_iter iter;

	any_suspect = false;
	dlist_foreach_modify (iter, &cache)
	{
		CacheEntry *entry = dlist_container(CacheEntry, node, iter.cur);
		bool suspect = entry->suspect;

		entry->suspect = false;
		if ((entry->index == RelationGetRelid(store->index) && is_replaced(entry, &store->meta)) ||
			(suspect && file_is_gone(entry)))
		{
			dlist_delete(&entry->node);
			release(entry);
		}
	}
}

static CacheEntry *
find(const GenerationData *data, const CacheEntry *model)
{
	dlist_iter iter;

	dlist_foreach (iter, &cache)
	{
		CacheEntry *entry = dlist_container(CacheEntry, node, iter.cur);

		if (entry->generation == data->directory.stamp && entry->model == model &&
			(model == NULL || entry->calibration == data->calibration.stamp))
		{
			dlist_move_head(&cache, &entry->node);
			return entry;
		}
	}
	return NULL;
}

/* The model's stored form in memory that all backends share, if it is large and that can be had. */
static const char *
share_model(Store *store, const RunRef *run, Size *size)
{
	const char *shared;

	if (settings_shared_model_kb < 0 ||
		(uint64) run_pages(run) * BLCKSZ <= (uint64) settings_shared_model_kb * 1024)
		return NULL;
	locks_acquire(store->index, MODEL_LOCK);
	shared = shared_copy_find(run->stamp, size);
	if (shared == NULL)
	{
		char *bytes = blob_read(store, run, size);

		if (bytes != NULL)
		{
			shared = shared_copy_make(run->stamp, bytes, *size,
									  model_centroids_offset((int) store->meta.dims));
			pfree(bytes);
		}
	}
	locks_release(store->index, MODEL_LOCK);
	return shared;
}

static const Model *
parse_model(const Store *store, const GenerationData *data, const char *bytes, Size size,
			bool lasting)
{
	const Meta *meta = &store->meta;
	const Model *model = generation_is_trained(data)
							 ? model_load(bytes, size, lasting)
							 : model_untrained((Metric) meta->metric, (int) meta->dims);

	if (model == NULL || model->dims != (int) meta->dims || model->lists != (int) data->lists ||
		model->code_bytes != (int) data->code_bytes)
		store_damaged(store->index, "Its model cannot be read.");
	return model;
}

static void
remember(CacheEntry *entry)
{
	static bool listening = false;

	if (!listening)
		CacheRegisterRelcacheCallback(suspect_relation, (Datum) 0);
	listening = true;

	MemoryContextSetParent(entry->context, CacheMemoryContext);
	dlist_push_head(&cache, &entry->node);
	entry->references = 1;
	if (entry->model != NULL)
		entry->model->references++;
}

/* Load the generation's model or, given that, its calibration.  An error leaves nothing behind. */
static CacheEntry *
load(Store *store, const GenerationData *data, CacheEntry *model)
{
	const RunRef *run = model != NULL ? &data->calibration : &data->model;
	Size size = 0;
	const char *shared = NULL;
	char *bytes = NULL;
	MemoryContext context;
	MemoryContext caller;
	CacheEntry *entry;

	if (model != NULL)
		context = AllocSetContextCreate(CurrentMemoryContext, "batchivf calibration",
										ALLOCSET_SMALL_SIZES);
	else
		context =
			AllocSetContextCreate(CurrentMemoryContext, "batchivf model", ALLOCSET_SMALL_SIZES);
	caller = MemoryContextSwitchTo(context);
	if (model == NULL)
		shared = share_model(store, run, &size);
	if (shared == NULL && run_pages(run) > 0)
		bytes = blob_read(store, run, &size);
	if (store->stale)
	{
		leave_context(caller);
		return NULL;
	}

	MemoryContextSetIdentifier(context, pstrdup(RelationGetRelationName(store->index)));
	entry = palloc(sizeof(CacheEntry));
	*entry = (CacheEntry){.context = context,
						  .index = RelationGetRelid(store->index),
						  .file = store->index->rd_rel->relfilenode,
						  .generation = data->directory.stamp,
						  .calibration = data->calibration.stamp,
						  .model = model};
	if (model != NULL)
		entry->value = calibration_load(model->value, bytes, size);
	else
		entry->value =
			parse_model(store, data, shared != NULL ? shared : bytes, size, shared != NULL);
	if (entry->value == NULL)
		store_damaged(store->index, "Its calibration cannot be read.");
	MemoryContextSwitchTo(caller);

	if (bytes != NULL)
		pfree(bytes);
	remember(entry);
	return entry;
}

static CacheEntry *
find_or_load(Store *store, const GenerationData *data, CacheEntry *model)
{
	CacheEntry *entry;

	if (any_suspect)
		retire_useless(store);
	entry = find(data, model);
	if (entry != NULL)
		return entry;
	retire_useless(store);
	return load(store, data, model);
}

const Model *
model_cache_get(Store *store, const GenerationData *generation)
{
	CacheEntry *entry = find_or_load(store, generation, NULL);

	return entry != NULL ? lease(entry) : NULL;
}

const Calibration *
model_cache_get_calibration(Store *store, const GenerationData *generation)
{
	CacheEntry *entry = find_or_load(store, generation, NULL);

	if (entry == NULL)
		return NULL;
	lease(entry);
	entry = find_or_load(store, generation, entry);
	return entry != NULL ? lease(entry) : NULL;
}
