/*
 * qual_caches.c
 *	  Keeps the QualCaches, and finds them by step and key.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "lib/stringinfo.h"
#include "nodes/pg_list.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"

#include "table/qual_caches.h"

/* Groups are found by a hash of their key; of two that collide, the later one stays. */
typedef struct KeptGroup
{
	uint32 hash;
	char *key;
	int key_length;
	QualCache *cache;
} KeptGroup;

typedef struct Step
{
	MemoryContext context;
	HTAB *groups;
	QualCache *keyless;
	Trials trials;
} Step;

struct QualCaches
{
	Size most_bytes;
	List *steps;
	int step;
	StringInfoData key; /* of the current group; empty for none */
};

static void
add_step(QualCaches *caches)
{
	MemoryContext caller = MemoryContextSwitchTo(GetMemoryChunkContext(caches));
	Step *step = palloc0(sizeof(Step));

	step->context = AllocSetContextCreate(CurrentMemoryContext, "batchivf qual caches",
										  ALLOCSET_START_SMALL_SIZES);
	caches->steps = lappend(caches->steps, step);
	MemoryContextSwitchTo(caller);
}

QualCaches *
qual_caches_create(Size most_bytes)
{
	QualCaches *caches = palloc0(sizeof(QualCaches));

	caches->most_bytes = most_bytes;
	add_step(caches);
	return caches;
}

static QualCache *
make_cache(const Step *step)
{
	QualCache *cache = MemoryContextAllocZero(step->context, sizeof(QualCache));

	cache->context = step->context;
	return cache;
}

/* The step's cache for the current key.  Unless "create" is set, NULL if it has none. */
static QualCache *
find_cache(const QualCaches *caches, Step *step, bool create)
{
	const StringInfoData *key = &caches->key;
	KeptGroup *group;
	uint32 hash;
	bool found;

	if (key->len == 0 && step->keyless == NULL && create)
		step->keyless = make_cache(step);
	if (key->len == 0)
		return step->keyless;
	if (step->groups == NULL && !create)
		return NULL;
	if (step->groups == NULL)
		step->groups = hash_create("batchivf groups", 16,
								   &(HASHCTL){.keysize = sizeof(uint32),
											  .entrysize = sizeof(KeptGroup),
											  .hcxt = step->context},
								   HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);

	hash = hash_bytes((const unsigned char *) key->data, key->len);
	group = hash_search(step->groups, &hash, create ? HASH_ENTER : HASH_FIND, &found);
	if (found && group->key_length == key->len && memcmp(group->key, key->data, key->len) == 0)
		return group->cache;
	if (!create)
		return NULL;
	group->cache = make_cache(step);
	group->key = memcpy(MemoryContextAlloc(step->context, key->len), key->data, key->len);
	group->key_length = key->len;
	return group->cache;
}

static void
empty_step(Step *step)
{
	MemoryContextReset(step->context);
	step->groups = NULL;
	step->keyless = NULL;
}

/* Matches that the step before has collected are taken over. */
static QualCache *
current_cache(QualCaches *caches, bool may_evict)
{
	Step *step = list_nth(caches->steps, caches->step);
	const QualCache *earlier = NULL;
	QualCache *cache;

	if (may_evict && caches->key.len > 0 &&
		MemoryContextMemAllocated(step->context, false) > caches->most_bytes >> caches->step)
		empty_step(step);
	cache = find_cache(caches, step, true);

	if (caches->step > 0 && !cache->collected)
		earlier = find_cache(caches, list_nth(caches->steps, caches->step - 1), false);
	if (earlier != NULL && earlier->matches != NULL)
	{
		Size bytes = earlier->match_count * sizeof(ItemPointerData);

		cache->matches =
			memcpy(MemoryContextAllocHuge(step->context, bytes), earlier->matches, bytes);
		cache->match_count = earlier->match_count;
		cache->collected = true;
	}
	return cache;
}

QualCache *
qual_caches_forget(QualCaches *caches)
{
	ListCell *cell;

	foreach (cell, caches->steps)
		empty_step(lfirst(cell));
	caches->key.len = 0;
	return current_cache(caches, false);
}

static void
set_key(QualCaches *caches, const char *key, int key_length)
{
	if (caches->key.data == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(GetMemoryChunkContext(caches));

		initStringInfo(&caches->key);
		MemoryContextSwitchTo(caller);
	}
	resetStringInfo(&caches->key);
	appendBinaryStringInfo(&caches->key, key, key_length);
}

QualCache *
qual_caches_switch_group(QualCaches *caches, const char *key, int key_length)
{
	set_key(caches, key, key_length);
	return current_cache(caches, true);
}

QualCache *
qual_caches_name_group(QualCaches *caches, const char *key, int key_length)
{
	Step *step = list_nth(caches->steps, caches->step);
	QualCache *keyless = step->keyless;
	QualCache *cache;

	Assert(caches->key.len == 0);
	set_key(caches, key, key_length);
	cache = find_cache(caches, step, true);
	*cache = *keyless;
	step->keyless = NULL;
	return cache;
}

/* The first page never comes back to step 0, so coming back must change nothing there. */
QualCache *
qual_caches_switch_step(QualCaches *caches, int step)
{
	while (list_length(caches->steps) <= step)
		add_step(caches);
	caches->step = step;
	return current_cache(caches, step > 0);
}

int
qual_caches_step(const QualCaches *caches)
{
	return caches->step;
}

Trials *
qual_caches_trials(const QualCaches *caches)
{
	return &((Step *) list_nth(caches->steps, caches->step))->trials;
}
