/*
 * call_relation.c
 *	  Has a cached statement analysed again when a table that it searches changes.
 *
 * NULL::items is a constant of the table's row type, and the plan cache tracks
 * no row types.  It does track functions.  So the tables that analysed calls
 * name are watched, and a change to one is announced, within this backend, as a
 * change to batchivf_search.
 *
 * That comes too late for a statement that is already under way: one that has
 * waited for the lock of a transaction that swaps two tables, or one that was
 * prepared before the library was loaded.  Its table is not on the watch list,
 * and the name is then looked up again in the statement's text.
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "parser/parse_type.h"
#include "storage/lmgr.h"
#include "tcop/utility.h"
#include "utils/hsearch.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/plancache.h"
#include "utils/varlena.h"

#include "function/call_relation.h"
#include "types/symbol.h"

typedef struct WatchedRelation
{
	Oid relation;
	uint32 function_hash; /* in the PROCOID cache */
} WatchedRelation;

static HTAB *watched;

static void
announce_change(WatchedRelation *entry)
{
	CallSyscacheCallbacks(PROCOID, entry->function_hash);
	hash_search(watched, &entry->relation, HASH_REMOVE, NULL);
}

/* InvalidOid stands for every relation. */
static void
on_relation_change(Datum unused, Oid relation)
{
	WatchedRelation *entry = hash_search(watched, &relation, HASH_FIND, NULL);
	HASH_SEQ_STATUS all;

	if (entry != NULL)
		announce_change(entry);
	if (OidIsValid(relation))
		return;
	hash_seq_init(&all, watched);
	while ((entry = hash_seq_search(&all)) != NULL)
		announce_change(entry);
}

void
call_relation_install(void)
{
	HASHCTL control = {.keysize = sizeof(Oid), .entrysize = sizeof(WatchedRelation)};

	watched = hash_create("batchivf searched relations", 16, &control, HASH_ELEM | HASH_BLOBS);
	CacheRegisterRelcacheCallback(on_relation_change, 0);

	/* Statements that were analysed before now have not been seen. */
	ResetPlanCache();
}

/* Named arguments are still in the order in which they were written, so "rel" may be any. */
static void
watch(const FuncExpr *call)
{
	uint32 hash = GetSysCacheHashValue1(PROCOID, ObjectIdGetDatum(call->funcid));
	ListCell *cell;

	foreach (cell, call->args)
	{
		Oid relation = get_typ_typrelid(exprType(lfirst(cell)));

		if (OidIsValid(relation))
			*(WatchedRelation *) hash_search(watched, &relation, HASH_ENTER, NULL) =
				(WatchedRelation){relation, hash};
	}
}

static bool
watch_calls(Node *node, void *unused)
{
	if (node == NULL)
		return false;
	if (IsA(node, Query))
		return query_tree_walker((Query *) node, watch_calls, unused, 0);
	if (IsA(node, FuncExpr) && ((FuncExpr *) node)->funcretset &&
		function_has_symbol(((FuncExpr *) node)->funcid, "batchivf_search"))
		watch((FuncExpr *) node);
	return expression_tree_walker(node, watch_calls, unused);
}

void
call_relation_watch(Query *statement)
{
	if (statement->commandType == CMD_UTILITY)
		statement = UtilityContainsQuery(statement->utilityStmt);
	watch_calls((Node *) statement, NULL);
}

/* The text after the word and any blanks; NULL if it does not start with the word. */
static const char *
skip_word(const char *text, const char *word)
{
	if (text == NULL || pg_strncasecmp(text, word, strlen(word)) != 0)
		return NULL;
	text += strlen(word);
	return text + strspn(text, " \t\r\n");
}

/* The type in the "NULL::name" or "CAST(NULL AS name)" that made the constant; or InvalidOid. */
static Oid
look_up_again(const Const *rel, const char *statement)
{
	const char *cast;
	const char *name;
	int length = 0;
	List *parts;

	if (statement == NULL || !IsA(rel, Const) || rel->location < 0 ||
		(Size) rel->location >= strlen(statement))
		return InvalidOid;
	cast = skip_word(statement + rel->location, "NULL");
	name = skip_word(cast, "::") != NULL ? skip_word(cast, "::") : skip_word(cast, "AS");
	if (name == NULL)
		return InvalidOid;
	for (bool quoted = false; name[length] != '\0' && (quoted || !strchr(",)", name[length]));)
		quoted ^= name[length++] == '"';
	if (!SplitIdentifierString(pnstrdup(name, length), '.', &parts) || parts == NIL)
		return InvalidOid;
	for (int i = 0; i < list_length(parts); i++)
		list_nth_cell(parts, i)->ptr_value = makeString(list_nth(parts, i));
	return LookupTypeNameOid(NULL, makeTypeNameFromNameList(parts), true);
}

static Oid
lock_by_row_type(Oid row_type)
{
	Oid relation = get_typ_typrelid(row_type);
	char kind = get_rel_relkind(relation);

	if (kind != RELKIND_RELATION && kind != RELKIND_PARTITIONED_TABLE && kind != RELKIND_MATVIEW &&
		kind != RELKIND_VIEW && kind != RELKIND_FOREIGN_TABLE)
		ereport(ERROR, errcode(ERRCODE_WRONG_OBJECT_TYPE),
				errmsg("rel has type %s, which is not the row type of a table or view",
					   format_type_be(row_type)),
				errhint("Write the first argument as NULL::the_table."));
	LockRelationOid(relation, AccessShareLock);
	return relation;
}

Oid
call_relation_lock(const FuncExpr *call, const char *statement)
{
	Oid relation = lock_by_row_type(exprType(linitial(call->args)));
	Oid named;

	if (hash_search(watched, &relation, HASH_FIND, NULL) != NULL)
		return relation;
	named = look_up_again(linitial(call->args), statement);
	return OidIsValid(named) ? lock_by_row_type(named) : relation;
}
