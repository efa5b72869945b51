/*
 * maintenance.c
 *	  The SQL functions that look after an index: who may call each, what it
 *	  locks, and visiting the leaves of a partitioned index.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/xlog.h"
#include "catalog/index.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_inherits.h"
#include "commands/defrem.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "utils/acl.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "api/stats.h"
#include "compat.h"
#include "index/check.h"
#include "index/describe.h"
#include "index/kept_queries.h"
#include "index/maintain.h"

PG_FUNCTION_INFO_V1(batchivf_info);
PG_FUNCTION_INFO_V1(batchivf_stats);
PG_FUNCTION_INFO_V1(batchivf_optimize);
PG_FUNCTION_INFO_V1(batchivf_calibrate);
PG_FUNCTION_INFO_V1(batchivf_calibration_queries);
PG_FUNCTION_INFO_V1(batchivf_check);
PG_FUNCTION_INFO_V1(batchivf_prewarm);

/* Each includes those before it. */
typedef enum Audience
{
	FOR_OWNER,
	FOR_READERS,
	FOR_MONITORS
} Audience;

typedef void (*LeafAction)(Relation table, Relation index, void *arg);

typedef struct Operation
{
	LeafAction action;
	Audience audience;
	bool writes;	  /* so it locks as VACUUM does */
	bool needs_valid; /* an invalid index is an error, not something to pass over */
} Operation;

static void
require_right(Oid index_id, Oid table_id, Audience audience)
{
	Oid user = GetUserId();

	if (OWNS_RELATION(table_id, user))
		return;
	if (audience == FOR_OWNER)
		aclcheck_error(ACLCHECK_NOT_OWNER, OBJECT_INDEX, get_rel_name(index_id));
	if (audience == FOR_MONITORS && has_privs_of_role(user, ROLE_PG_STAT_SCAN_TABLES))
		return;
	if (pg_class_aclcheck(table_id, user, ACL_SELECT) != ACLCHECK_OK)
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_TABLE, get_rel_name(table_id));
}

/* Check the caller's right before taking any lock; returns the index and its descendants. */
static List *
find_indexes(Oid index_id, Audience audience)
{
	Oid table_id = IndexGetRelation(index_id, true);
	const char *name = get_rel_name(index_id);
	Relation table;
	Relation index;
	bool ours;

	if (name == NULL)
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_TABLE),
						errmsg("relation with OID %u does not exist", index_id)));
	if (!OidIsValid(table_id))
		ereport(ERROR,
				(errcode(ERRCODE_WRONG_OBJECT_TYPE), errmsg("\"%s\" is not an index", name)));
	require_right(index_id, table_id, audience);

	table = relation_open(table_id, AccessShareLock);
	index = relation_open(index_id, AccessShareLock);
	ours = index->rd_rel->relam == get_index_am_oid("batchivf", false);
	relation_close(index, AccessShareLock);
	relation_close(table, AccessShareLock);
	if (!ours)
		ereport(ERROR, (errcode(ERRCODE_WRONG_OBJECT_TYPE),
						errmsg("\"%s\" is not a batchivf index", name)));
	return find_all_inheritors(index_id, NoLock, NULL);
}

/* Why the index cannot be read here and now, or NULL. */
static const char *
obstacle(Relation index)
{
	if (RELATION_IS_OTHER_TEMP(index))
		return "It belongs to another session.";
	if (!RelationIsPermanent(index) && RecoveryInProgress())
		return "It is unlogged, and recovery is in progress.";
	if (!index->rd_index->indisvalid)
		return "It is not valid.";
	return NULL;
}

/* The index's expression and predicate run as the table's owner, as they do in a build. */
static void
act_as_owner(const Operation *operation, Relation table, Relation index, void *arg)
{
	MemoryContext caller = MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "batchivf leaf", ALLOCSET_DEFAULT_SIZES));
	int nesting = NewGUCNestLevel();
	Oid user;
	int security;

	GetUserIdAndSecContext(&user, &security);
	SetUserIdAndSecContext(table->rd_rel->relowner, security | SECURITY_RESTRICTED_OPERATION);
	RESTRICT_SEARCH_PATH();
	operation->action(table, index, arg);
	AtEOXact_GUC(false, nesting);
	SetUserIdAndSecContext(user, security);
	MemoryContextDelete(MemoryContextSwitchTo(caller));
}

static void
act_on_index(const Operation *operation, Relation table, Relation index, void *arg)
{
	const char *reason = obstacle(index);

	if (index->rd_rel->relkind != RELKIND_INDEX)
		return;
	if (reason == NULL)
		act_as_owner(operation, table, index, arg);
	else if (operation->needs_valid)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("cannot use index \"%s\"", RelationGetRelationName(index)),
						errdetail_internal("%s", reason)));
}

/* Each leaf is locked only while it is worked on.  One that is dropped meanwhile is skipped. */
static void
for_each_leaf(const Operation *operation, Oid root, void *arg)
{
	LOCKMODE table_lock = operation->writes ? ShareUpdateExclusiveLock : AccessShareLock;
	LOCKMODE index_lock = operation->writes ? RowExclusiveLock : AccessShareLock;
	List *indexes = find_indexes(root, operation->audience);
	ListCell *cell;

	foreach (cell, indexes)
	{
		Oid table_id = IndexGetRelation(lfirst_oid(cell), true);
		Relation table = OidIsValid(table_id) ? try_relation_open(table_id, table_lock) : NULL;
		Relation index = table != NULL ? try_relation_open(lfirst_oid(cell), index_lock) : NULL;

		if (index != NULL)
		{
			act_on_index(operation, table, index, arg);
			relation_close(index, index_lock);
		}
		if (table != NULL)
			relation_close(table, table_lock);
	}
}

static void
add_info_row(Relation table, Relation index, void *arg)
{
	ReturnSetInfo *result = arg;
	IndexReport report;
	const IndexSummary *summary = &report.summary;

	describe_health(index, &report);
	{
		NullableDatum columns[] = {{ObjectIdGetDatum(RelationGetRelid(index))},
								   {BoolGetDatum(summary->trained)},
								   {CStringGetTextDatum(metric_name(summary->metric))},
								   {CStringGetTextDatum(quantizer_name(summary->quantizer))},
								   {Int32GetDatum(summary->dims), summary->dims == 0},
								   {Int32GetDatum(summary->lists)},
								   {Int64GetDatum(report.rows)},
								   {Int64GetDatum(report.rows_at_training), !summary->trained},
								   {Int64GetDatum(report.unpacked_rows)},
								   {Float8GetDatum(report.list_skew)},
								   {Int32GetDatum(report.format_version)},
								   {BoolGetDatum(report.advice != NULL)},
								   {CStringGetTextDatum(report.advice != NULL ? report.advice : ""),
									report.advice == NULL}};
		Datum values[lengthof(columns)];
		bool isnull[lengthof(columns)];

		for (Size i = 0; i < lengthof(columns); i++)
		{
			values[i] = columns[i].value;
			isnull[i] = columns[i].isnull;
		}
		tuplestore_putvalues(result->setResult, result->setDesc, values, isnull);
	}
}

Datum
batchivf_info(PG_FUNCTION_ARGS)
{
	const Operation operation = {.action = add_info_row, .audience = FOR_MONITORS};

	InitMaterializedSRF(fcinfo, 0);
	for_each_leaf(&operation, PG_GETARG_OID(0), fcinfo->resultinfo);
	return (Datum) 0;
}

static void
add_stats_row(Relation table, Relation index, void *arg)
{
	ReturnSetInfo *result = arg;
	Datum stats = stats_of_index(index);
	bool isnull = false;

	tuplestore_putvalues(result->setResult, result->setDesc, &stats, &isnull);
}

Datum
batchivf_stats(PG_FUNCTION_ARGS)
{
	const Operation operation = {.action = add_stats_row, .audience = FOR_MONITORS};

	InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
	for_each_leaf(&operation, PG_GETARG_OID(0), fcinfo->resultinfo);
	return (Datum) 0;
}

static void
optimize_leaf(Relation table, Relation index, void *retrain)
{
	Maintenance maintenance = {
		.index = index, .table = table, .retrain = *(bool *) retrain, .message_level = DEBUG1};

	maintain_index(&maintenance);
}

Datum
batchivf_optimize(PG_FUNCTION_ARGS)
{
	const Operation operation = {
		.action = optimize_leaf, .audience = FOR_OWNER, .writes = true, .needs_valid = true};
	bool retrain = PG_GETARG_BOOL(1);

	PreventCommandDuringRecovery("batchivf_optimize()");
	for_each_leaf(&operation, PG_GETARG_OID(0), &retrain);
	PG_RETURN_VOID();
}

static void
calibrate_leaf(Relation table, Relation index, void *arg)
{
	FunctionCallInfo fcinfo = arg;
	QueryBatch queries;

	queries_read(space_for_index(index), PG_GETARG_DATUM(1), get_fn_expr_argtype(fcinfo->flinfo, 1),
				 &queries);
	maintain_calibrate(table, index, &queries);
}

Datum
batchivf_calibrate(PG_FUNCTION_ARGS)
{
	const Operation operation = {
		.action = calibrate_leaf, .audience = FOR_OWNER, .writes = true, .needs_valid = true};

	if (PG_ARGISNULL(0) || PG_ARGISNULL(1))
		ereport(ERROR, (errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
						errmsg("%s must not be null", PG_ARGISNULL(0) ? "index" : "queries")));
	PreventCommandDuringRecovery("batchivf_calibrate()");
	for_each_leaf(&operation, PG_GETARG_OID(0), fcinfo);
	PG_RETURN_VOID();
}

static void
add_queries_row(Relation table, Relation index, void *arg)
{
	ReturnSetInfo *result = arg;
	KeptQueries queries = kept_queries_read(index);
	int sizes[] = {queries.count, queries.dims};
	Datum *elements = palloc(sizeof(Datum) * queries.count * queries.dims);
	Datum values[2] = {ObjectIdGetDatum(RelationGetRelid(index))};

	if (queries.count == 0)
		return;
	for (int i = 0; i < queries.count * queries.dims; i++)
		elements[i] = Float4GetDatum(queries.vectors[i]);
	values[1] = PointerGetDatum(construct_md_array(elements, NULL, 2, sizes, (int[]){1, 1},
												   FLOAT4OID, sizeof(float), true, TYPALIGN_INT));
	tuplestore_putvalues(result->setResult, result->setDesc, values, (bool[2]){false});
}

Datum
batchivf_calibration_queries(PG_FUNCTION_ARGS)
{
	const Operation operation = {.action = add_queries_row, .audience = FOR_OWNER};

	InitMaterializedSRF(fcinfo, 0);
	for_each_leaf(&operation, PG_GETARG_OID(0), fcinfo->resultinfo);
	return (Datum) 0;
}

static void
check_leaf(Relation table, Relation index, void *arg)
{
	check_index(table, index);
}

Datum
batchivf_check(PG_FUNCTION_ARGS)
{
	const Operation operation = {.action = check_leaf, .audience = FOR_OWNER, .needs_valid = true};

	for_each_leaf(&operation, PG_GETARG_OID(0), NULL);
	PG_RETURN_VOID();
}

static void
prewarm_leaf(Relation table, Relation index, void *pages)
{
	*(int64 *) pages += describe_prewarm(index);
}

Datum
batchivf_prewarm(PG_FUNCTION_ARGS)
{
	const Operation operation = {.action = prewarm_leaf, .audience = FOR_READERS};
	int64 pages = 0;

	for_each_leaf(&operation, PG_GETARG_OID(0), &pages);
	PG_RETURN_INT64(pages);
}
