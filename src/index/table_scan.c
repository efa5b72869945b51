/*
 * table_scan.c
 *	  Each stretch of the table's blocks becomes a part of the spool, so the entries keep the
 *	  table's order with any number of workers.
 *
 * Where the vectors' length must be learned, the leader first reads stretches into part 0 until a
 * live row has settled it.
 */
#include "postgres.h"

#include <math.h>

#include "access/genam.h"
#include "access/heapam.h"
#include "access/tableam.h"
#include "catalog/index.h"
#include "catalog/pg_proc.h"
#include "miscadmin.h"
#include "optimizer/clauses.h"
#include "utils/snapmgr.h"

#include "index/options.h"
#include "index/table_scan.h"
#include "storage/row_number.h"
#include "work/progress.h"

typedef struct ScanJob
{
	ScanCounts *counts; /* of each part */
	Oid table;
	Oid index;
	bool concurrent;
	BlockNumber start; /* of part 1 */
	BlockNumber stretch;
	BlockNumber end;
	Meta meta;
} ScanJob;

typedef struct TableScan
{
	ScanJob *job;
	Crew *crew;
	Relation table;
	Relation index;
	IndexInfo *info;
	const Space *space;
	AttributeWriter *attributes;
	bool length_settled; /* the vectors' length is declared, or that of a live row */
	MemoryContext row_context;
	ItemPointer row; /* the row being read, or NULL */
	ScanCounts *counts;
	SpoolPart ranked;
	SpoolPart unranked[UNRANKED_LISTS];
} TableScan;

double
table_scan_bytes(Relation table)
{
	double blocks = RelationGetNumberOfBlocks(table);

	if (OidIsValid(table->rd_rel->reltoastrelid))
	{
		Relation toast = table_open(table->rd_rel->reltoastrelid, AccessShareLock);

		blocks += RelationGetNumberOfBlocks(toast);
		table_close(toast, AccessShareLock);
	}
	return blocks * BLCKSZ;
}

SpoolPart
table_scan_unranked(Crew *crew, int list, int part, Size attribute_bytes)
{
	return (SpoolPart){crew, list == UNRANKED_NULLS ? "nulls" : "zeros", part, 0, attribute_bytes};
}

static void
name_row(void *arg)
{
	const TableScan *scan = arg;

	if (scan->row != NULL)
		errcontext("while indexing row (%u,%u) of table \"%s\"",
				   ItemPointerGetBlockNumber(scan->row), ItemPointerGetOffsetNumber(scan->row),
				   RelationGetRelationName(scan->table));
}

/* An EntrySink for a spool without vectors.  Under maxsim it may get a row several times. */
static void
spool_row_id(void *spool, const SourceEntry *entry)
{
	if (row_number(&entry->row) != row_number(&((SpoolPart *) spool)->last))
		spool_add(spool, entry);
}

static void
settle_length(TableScan *scan)
{
	options_check_subvectors(scan->index, &scan->job->meta);
	scan->length_settled = true;
}

/*
 * Does the row have the index's length?  Deleted rows need not, so that one
 * transaction can replace all vectors by longer ones and then index them.  They
 * are kept as rows without a distance, for the snapshots that still see them.
 */
static bool
accept_length(TableScan *scan, int dims, bool alive)
{
	Meta *meta = &scan->job->meta;

	if (meta->dims == 0 || (alive && !scan->length_settled && dims != (int) meta->dims))
	{
		spool_scan(&scan->ranked, spool_row_id, &scan->unranked[UNRANKED_NULLS]);
		spool_delete(&scan->ranked);
		meta->dims = scan->ranked.dims = dims;
	}
	if (alive && dims != (int) meta->dims)
		options_refuse_length(scan->index, meta, dims);
	if (alive && !scan->length_settled)
		settle_length(scan);
	return dims == (int) meta->dims;
}

static void
spool_row(Relation index, ItemPointer row, Datum *values, bool *isnull, bool alive, void *arg)
{
	TableScan *scan = arg;
	MemoryContext caller = MemoryContextSwitchTo(scan->row_context);
	int column = scan->job->meta.columns.key_count;
	SourceEntry entry = {.row = *row};
	Vectors value = {0};

	scan->row = row;
	if (!isnull[column])
		space_read_row(scan->space, values[column], &value);
	entry.attributes = columns_write(scan->attributes, values, isnull, alive);
	MemoryContextSwitchTo(caller);

	if (isnull[column] || !accept_length(scan, value.dims, alive))
		spool_row_id(&scan->unranked[UNRANKED_NULLS], &entry);
	else if (!space_has_distance(scan->space, &value))
		spool_row_id(&scan->unranked[UNRANKED_ZEROS], &entry);
	else
	{
		for (Size i = 0; i < (Size) value.count; i++)
		{
			CHECK_FOR_INTERRUPTS();
			entry.vector = value.values + i * value.dims;
			spool_add(&scan->ranked, &entry);
		}
	}
	scan->row = NULL;
	scan->counts->rows++;
	MemoryContextReset(scan->row_context);
}

static bool
is_heap(Relation table)
{
	return table->rd_tableam == GetHeapamTableAmRoutine();
}

/* A concurrent build must read all stretches under one snapshot, so it brings its own scan. */
static void
scan_stretch(TableScan *scan, BlockNumber first)
{
	const ScanJob *job = scan->job;
	ErrorContextCallback context = {
		.previous = error_context_stack, .callback = name_row, .arg = scan};
	BlockNumber count = Min(job->stretch, job->end - first);
	TableScanDesc blocks = NULL;

	if (is_heap(scan->table))
	{
		blocks = table_beginscan_strat(
			scan->table, job->concurrent ? GetActiveSnapshot() : SnapshotAny, 0, NULL, true, false);
		heap_setscanlimits(blocks, first, count);
	}
	error_context_stack = &context;
	scan->counts->scanned += table_index_build_scan(scan->table, scan->index, scan->info,
													blocks != NULL, false, spool_row, scan, blocks);
	error_context_stack = context.previous;
	crew_count(scan->crew, count);
}

static void
begin_part(TableScan *scan, int part)
{
	const Meta *meta = &scan->job->meta;
	FieldLayout fields;

	columns_lay_out(&meta->columns, &fields);
	scan->counts = &scan->job->counts[part];
	scan->ranked = (SpoolPart){scan->crew,		 SPOOL_RANKED, part,
							   (int) meta->dims, fields.bytes, meta->metric == METRIC_MAXSIM};
	for (int list = 0; list < UNRANKED_LISTS; list++)
		scan->unranked[list] = table_scan_unranked(scan->crew, list, part, fields.bytes);
}

static void
end_part(TableScan *scan)
{
	scan->counts->ranked = scan->ranked.count;
	scan->counts->broken_hot_chain = scan->info->ii_BrokenHotChain;
	spool_close(&scan->ranked);
	for (int list = 0; list < UNRANKED_LISTS; list++)
	{
		scan->counts->unranked[list] = scan->unranked[list].count;
		spool_close(&scan->unranked[list]);
	}
}

static void
scan_part(void *state, int task)
{
	TableScan *scan = state;

	begin_part(scan, 1 + task);
	scan_stretch(scan, scan->job->start + task * scan->job->stretch);
	end_part(scan);
}

static TableScan *
open_scan(Crew *crew, ScanJob *job, Relation table, Relation index, IndexInfo *info)
{
	TableScan *scan = palloc(sizeof(TableScan));

	*scan = (TableScan){.job = job,
						.crew = crew,
						.table = table,
						.index = index,
						.info = info,
						.space = space_for_index(index),
						.attributes = columns_writer(index, &job->meta.columns)};
	scan->row_context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf row", ALLOCSET_DEFAULT_SIZES);
	return scan;
}

static void *
begin_worker(Crew *crew, const void *argument)
{
	ScanJob *job = unconstify(void *, argument);
	Relation table = table_open(job->table, AccessShareLock);
	Relation index = index_open(job->index, AccessShareLock);
	TableScan *scan = open_scan(crew, job, table, index, BuildIndexInfo(index));

	scan->info->ii_Concurrent = job->concurrent;
	scan->length_settled = true;
	return scan;
}

static void
end_worker(void *state)
{
	const TableScan *scan = state;

	index_close(scan->index, AccessShareLock);
	table_close(scan->table, AccessShareLock);
}

CREW_JOB(batchivf_scan_job, ScanJob, 1, begin_worker, scan_part, end_worker);

static bool
is_parallel_safe_index(const IndexInfo *info)
{
	Query *query = makeNode(Query);

	query->commandType = CMD_SELECT;
	query->havingQual = (Node *) list_make2(info->ii_Expressions, info->ii_Predicate);
	return max_parallel_hazard(query) == PROPARALLEL_SAFE;
}

static void
add_counts(ScanCounts *sum, const ScanCounts *part)
{
	sum->scanned += part->scanned;
	sum->rows += part->rows;
	sum->ranked += part->ranked;
	for (int list = 0; list < UNRANKED_LISTS; list++)
		sum->unranked[list] += part->unranked[list];
	sum->broken_hot_chain |= part->broken_hot_chain;
}

int
table_scan_run(Crew *crew, Relation table, Relation index, IndexInfo *info, Meta *meta,
			   ScanCounts *counts)
{
	int most = is_heap(table) ? (int) Min(table_scan_bytes(table) / PART_BYTES + 1, MOST_PARTS) : 1;
	ScanJob job = {.counts = crew_alloc(crew, (1 + most) * sizeof(ScanCounts)),
				   .table = RelationGetRelid(table),
				   .index = RelationGetRelid(index),
				   .concurrent = info->ii_Concurrent,
				   .meta = *meta};
	TableScan *scan = open_scan(crew, &job, table, index, info);
	int tasks;

	/* Rows that the snapshot sees lie in the blocks that are counted after it is taken. */
	if (job.concurrent)
		PushActiveSnapshot(GetTransactionSnapshot());
	job.end = Max(RelationGetNumberOfBlocks(table), !is_heap(table));
	job.stretch = (BlockNumber) Max(ceil((double) job.end / most), 1);
	progress_phase(index, PHASE_SCAN, job.end);

	if (meta->dims != 0)
		settle_length(scan);
	begin_part(scan, 0);
	for (; !scan->length_settled && job.start < job.end;
		 job.start += Min(job.stretch, job.end - job.start))
		scan_stretch(scan, job.start);
	end_part(scan);

	tasks = (int) ceil((double) (job.end - job.start) / job.stretch);
	progress_phase(index, PHASE_SCAN, job.end - job.start);
	crew_run(crew, &batchivf_scan_job, is_parallel_safe_index(info) ? &job : NULL, scan, tasks);
	if (job.concurrent)
		PopActiveSnapshot();

	*counts = (ScanCounts){0};
	for (int part = 0; part <= tasks; part++)
		add_counts(counts, &job.counts[part]);
	info->ii_BrokenHotChain |= counts->broken_hot_chain;
	meta->dims = job.meta.dims;
	crew_free(crew, job.counts);
	return 1 + tasks;
}
