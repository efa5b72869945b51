/*
 * misses.c
 *	  Decides when a miss is reported.
 */
#include "postgres.h"

#include "catalog/partition.h"
#include "lib/ilist.h"
#include "tcop/pquery.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

#include "executor/misses.h"
#include "settings.h"

/* It lives as long as its owner's memory. */
typedef struct Reported
{
	dlist_node link;
	MemoryContextCallback callback;
	void *owner;
	Oid table;
} Reported;

static dlist_head reported = DLIST_STATIC_INIT(reported);

/* A hook on EXPLAIN would be too late for the statement that loads the library. */
bool
misses_are_wanted(void)
{
	return settings_explain_misses ||
		   (ActivePortal != NULL && ActivePortal->commandTag == CMDTAG_EXPLAIN);
}

static void
forget(void *entry)
{
	dlist_delete(&((Reported *) entry)->link);
}

bool
misses_first_for_table(void *owner, Oid table)
{
	MemoryContext context = GetMemoryChunkContext(owner);
	List *ancestors = get_rel_relispartition(table) ? get_partition_ancestors(table) : NIL;
	Reported *entry;
	dlist_iter cursor;

	if (ancestors != NIL)
		table = llast_oid(ancestors);
	dlist_foreach (cursor, &reported)
	{
		entry = dlist_container(Reported, link, cursor.cur);
		if (entry->owner == owner && entry->table == table)
			return false;
	}
	entry = MemoryContextAlloc(context, sizeof(Reported));
	*entry = (Reported){.callback = {forget, entry}, .owner = owner, .table = table};
	dlist_push_head(&reported, &entry->link);
	MemoryContextRegisterResetCallback(context, &entry->callback);
	return true;
}
