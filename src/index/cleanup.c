/*
 * cleanup.c
 *	  Maintenance at the end of VACUUM and of autovacuum's ANALYZE, which must
 *	  not keep either from its own job.
 *
 * Maintenance only makes the index faster, and can stop anywhere, as at a crash.
 * So it runs in a subtransaction, and its error becomes a warning.
 *
 * In two cases it is put off until the command is about to commit, which holds
 * its locks until then.  A parallel VACUUM cannot start a subtransaction before
 * PostgreSQL 17.  ANALYZE loses its statistics unless it commits, so a cancel
 * must not abort it; at that point, ending the maintenance ends the command.
 */
#include "postgres.h"

#include "access/multixact.h"
#include "access/table.h"
#include "access/xact.h"
#include "commands/defrem.h"
#include "commands/vacuum.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "tcop/pquery.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "compat.h"
#include "index/am.h"
#include "index/describe.h"
#include "index/maintain.h"
#include "index/table_scan.h"
#include "work/attempt.h"

#define MAX_ANALYZE_PAGES ((BlockNumber) (1024 * 1024 * 1024 / BLCKSZ))

/* The maintenance of one index. */
typedef struct Cleanup
{
	Oid index_id;
	NameData name;
	IndexVacuumInfo info; /* its relations may have been closed */
	IndexBulkDeleteResult *stats;
	bool verbose;
} Cleanup;

/* The jobs that wait for this transaction's commit, in its memory. */
static List *postponed = NIL;

/* Maintain the index and fill in the statistics; the command has locked it already. */
static void
maintain(void *arg)
{
	const Cleanup *cleanup = arg;
	IndexBulkDeleteResult *stats = cleanup->stats;
	Relation index = index_open(cleanup->index_id, NoLock);
	Maintenance maintenance = {.index = index,
							   .table = table_open(index->rd_index->indrelid, NoLock),
							   .in_vacuum = true,
							   .strategy = cleanup->info.strategy,
							   .message_level = cleanup->verbose ? INFO : DEBUG1};
	int nesting = NewGUCNestLevel();
	IndexSummary summary;
	bool counts_rows;
	Oid user;
	int security;

	/* It may run the index's expression.  If it was postponed, the command has undone all this. */
	GetUserIdAndSecContext(&user, &security);
	SetUserIdAndSecContext(maintenance.table->rd_rel->relowner,
						   security | SECURITY_RESTRICTED_OPERATION);
	RESTRICT_SEARCH_PATH();
	PushActiveSnapshot(GetTransactionSnapshot());
	describe_index(index, &summary);
	if (!cleanup->info.analyze_only || summary.has_vectors ||
		table_scan_bytes(maintenance.table) <= (double) MAX_ANALYZE_PAGES * BLCKSZ)
		maintain_index(&maintenance);
	PopActiveSnapshot();
	AtEOXact_GUC(false, nesting);
	SetUserIdAndSecContext(user, security);

	table_close(maintenance.table, NoLock);
	index_close(index, NoLock);

	counts_rows = summary.metric != METRIC_MAXSIM;
	stats->num_pages = maintenance.pages;
	stats->pages_deleted = stats->pages_free = maintenance.free_pages;
	stats->num_index_tuples = counts_rows ? maintenance.entries : cleanup->info.num_heap_tuples;
	stats->estimated_count = !counts_rows && cleanup->info.estimated_count;
}

/* Returns false if it was cancelled under ANALYZE.  Cancelling it under VACUUM is an error. */
static bool
try_to_maintain(Cleanup *cleanup)
{
	MemoryContext caller = MemoryContextSwitchTo(
		AllocSetContextCreate(CurrentMemoryContext, "batchivf cleanup", ALLOCSET_SMALL_SIZES));
	ErrorData *error = attempt(maintain, cleanup);
	bool cancelled = error != NULL && error->sqlerrcode == ERRCODE_QUERY_CANCELED;

	if (cancelled && !cleanup->info.analyze_only)
		ReThrowError(error);
	if (error != NULL)
		ereport(
			cancelled ? LOG : WARNING,
			(errcode(error->sqlerrcode),
			 errmsg("could not finish maintenance of index \"%s\": %s", NameStr(cleanup->name),
					error->message),
			 error->detail != NULL ? errdetail_internal("%s", error->detail) : 0,
			 errhint("%s", error->hint != NULL ? error->hint : "The next VACUUM tries again.")));
	MemoryContextDelete(MemoryContextSwitchTo(caller));
	return !cancelled;
}

/* What VACUUM would have done with the statistics, had it got them in time. */
static void
update_catalog(const Cleanup *cleanup)
{
	Relation index;

	if (cleanup->info.analyze_only || cleanup->stats->estimated_count)
		return;
	index = index_open(cleanup->index_id, NoLock);
	UPDATE_INDEX_STATISTICS(index, cleanup->stats->num_pages, cleanup->stats->num_index_tuples);
	index_close(index, NoLock);
}

static void
run_postponed(XactEvent event, void *arg)
{
	List *due = event == XACT_EVENT_PRE_COMMIT ? postponed : NIL;
	ListCell *cell;

	postponed = NIL;
	foreach (cell, due)
	{
		if (!try_to_maintain(lfirst(cell)))
			break;
		update_catalog(lfirst(cell));
	}
}

static void
postpone(const Cleanup *cleanup)
{
	static bool listening = false;
	MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);
	Cleanup *copy = palloc(sizeof(Cleanup));

	if (!listening)
		RegisterXactCallback(run_postponed, NULL);
	listening = true;

	*copy = *cleanup;
	copy->stats = palloc(sizeof(IndexBulkDeleteResult));
	*copy->stats = *cleanup->stats;
	postponed = lappend(postponed, copy);
	MemoryContextSwitchTo(caller);
}

/*
 * Autovacuum's ANALYZE maintains the index too, as it does for GIN: it holds
 * the same lock, and comes after far fewer inserts than a VACUUM does.  But it
 * also holds a transaction id, so it leaves a large index to VACUUM, and one that
 * would have to read a large table.
 */
static bool
is_time_to_maintain(const IndexVacuumInfo *info)
{
	return !info->analyze_only || (MyBackendType == B_AUTOVAC_WORKER &&
								   RelationGetNumberOfBlocks(info->index) <= MAX_ANALYZE_PAGES);
}

/* VACUUM does not tell an index whether it is VERBOSE, but its statement does. */
static bool
is_verbose(void)
{
	const PlannedStmt *running = ActivePortal != NULL ? PortalGetPrimaryStmt(ActivePortal) : NULL;
	bool verbose = false;
	ListCell *cell;

	if (running == NULL || running->utilityStmt == NULL || !IsA(running->utilityStmt, VacuumStmt))
		return false;
	foreach (cell, castNode(VacuumStmt, running->utilityStmt)->options)
	{
		if (strcmp(lfirst_node(DefElem, cell)->defname, "verbose") == 0)
			verbose = defGetBoolean(lfirst(cell));
	}
	return verbose;
}

IndexBulkDeleteResult *
cleanup_index(IndexVacuumInfo *info, IndexBulkDeleteResult *stats)
{
	Cleanup cleanup = {.index_id = RelationGetRelid(info->index),
					   .name = info->index->rd_rel->relname,
					   .info = *info,
					   .verbose = is_verbose()};

	if (!is_time_to_maintain(info))
		return stats;

	/* Until maintenance has counted the rows, pg_class keeps the count that it has. */
	cleanup.stats = stats != NULL ? stats : palloc0(sizeof(IndexBulkDeleteResult));
	cleanup.stats->num_pages = RelationGetNumberOfBlocks(info->index);
	cleanup.stats->estimated_count = true;

	if (info->analyze_only || IsInParallelMode())
		postpone(&cleanup);
	else
		try_to_maintain(&cleanup);
	return cleanup.stats;
}
