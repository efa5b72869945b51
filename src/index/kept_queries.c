/*
 * kept_queries.c
 *	  Finds the index that a build replaces.
 *
 * PostgreSQL does not say which that is.  But a concurrent rebuild names the new index after the
 * old, and any other leaves the old file in place until it commits, named by an earlier version of
 * the index's row in pg_class.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "access/xlogutils.h"
#include "catalog/storage.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "utils/fmgroids.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "compat.h"
#include "index/kept_queries.h"
#include "storage/stream.h"
#include "work/attempt.h"

#define CONCURRENT_SUFFIX "_ccnew"

KeptQueries
kept_queries_read(Relation index)
{
	Store store;
	Size size = 0;
	char *bytes = NULL;

	do
	{
		CHECK_FOR_INTERRUPTS();
		store_open(&store, index);
		store.optimistic = store.thorough = true;
		if (store.meta.sample_dims == 0)
			return (KeptQueries){0};
		bytes = blob_read(&store, &store.meta.sample, &size);
	} while (store.stale);
	return (KeptQueries){(float *) bytes, (int) (size / sizeof(float) / store.meta.sample_dims),
						 (int) store.meta.sample_dims};
}

/* The valid twin that an index's name is made from, perhaps cut short; or NULL. */
static Relation
open_twin(Relation table, Relation index)
{
	const char *name = RelationGetRelationName(index);
	const char *suffix = NULL;
	ListCell *cell;

	for (const char *at = name; (at = strstr(at, CONCURRENT_SUFFIX)) != NULL; at++)
		suffix = at;
	foreach (cell, suffix != NULL ? RelationGetIndexList(table) : NIL)
	{
		Relation other = index_open(lfirst_oid(cell), AccessShareLock);
		const char *other_name = RelationGetRelationName(other);
		int column = IndexRelationGetNumberOfKeyAttributes(index) - 1;

		if (other->rd_index->indisvalid && other->rd_rel->relam == index->rd_rel->relam &&
			IndexRelationGetNumberOfKeyAttributes(other) == column + 1 &&
			other->rd_opfamily[column] == index->rd_opfamily[column] &&
			other->rd_index->indkey.values[column] == index->rd_index->indkey.values[column] &&
			strncmp(other_name, name, suffix - name) == 0 &&
			(other_name[suffix - name] == '\0' ||
			 strlen(name) > NAMEDATALEN - 1 - MAX_MULTIBYTE_CHAR_LEN))
			return other;
		index_close(other, AccessShareLock);
	}
	return NULL;
}

/* The file that this transaction last took from the index, as a fake relation; or NULL. */
static Relation
open_old_file(Relation index)
{
	RelationFile *doomed;
	int count = smgrGetPendingDeletes(true, &doomed); /* the latest first */
	Relation catalog = table_open(RelationRelationId, AccessShareLock);
	char persistence = 0;
	Relation old = NULL;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_class_oid, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(RelationGetRelid(index)));
	scan = systable_beginscan(catalog, ClassOidIndexId, true, SnapshotAny, 1, &key);
	while (HeapTupleIsValid(tuple = systable_getnext(scan)))
	{
		Form_pg_class version = (Form_pg_class) GETSTRUCT(tuple);

		for (int i = 0; i < count; i++)
		{
			if (FILE_NUMBER(doomed[i]) != version->relfilenode)
				continue;
			persistence = version->relpersistence;
			count = i;
		}
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	if (persistence == 0)
		return NULL;
	old = CreateFakeRelcacheEntry(doomed[count]);
	old->rd_rel->relpersistence = persistence;
	old->rd_rel->relkind = RELKIND_INDEX;
	old->rd_rel->relname = index->rd_rel->relname;
	return old;
}

typedef struct Inheritance
{
	Relation from;
	KeptQueries queries;
} Inheritance;

static void
read_inheritance(void *arg)
{
	Inheritance *inheritance = arg;

	/* ALTER TABLE makes an index with an empty file, and then rebuilds it. */
	if (RelationGetNumberOfBlocks(inheritance->from) > 0)
		inheritance->queries = kept_queries_read(inheritance->from);
}

/* A rebuild is the cure for damage, so nothing in the old index may fail it. */
void
kept_queries_inherit(Store *store, Relation table, const IndexInfo *info)
{
	Inheritance inheritance = {0};
	const KeptQueries *queries = &inheritance.queries;
	ErrorData *error;
	RunRef run;
	PageEdit edit;
	Meta *meta;

	if (!IsInParallelMode())
		inheritance.from =
			info->ii_Concurrent ? open_twin(table, store->index) : open_old_file(store->index);
	if (inheritance.from == NULL)
		return;
	error = attempt(read_inheritance, &inheritance);
	if (info->ii_Concurrent)
		index_close(inheritance.from, AccessShareLock);
	else
		FreeFakeRelcacheEntry(inheritance.from);

	if (error != NULL && error->sqlerrcode == ERRCODE_QUERY_CANCELED)
		ReThrowError(error);
	if (error != NULL)
		ereport(NOTICE, (errmsg("could not read the calibration queries of the old index \"%s\"",
								RelationGetRelationName(store->index)),
						 errdetail_internal("%s", error->message),
						 errhint("If it had any, call batchivf_calibrate again.")));
	if (queries->count == 0)
		return;

	run = blob_write(store, queries->vectors, sizeof(float) * queries->count * queries->dims);
	meta = store_edit_meta(store, &edit);
	meta->sample = run;
	meta->sample_dims = queries->dims;
	store_finish_edit(store, &edit);
}
