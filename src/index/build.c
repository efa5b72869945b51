/*
 * build.c
 *	  CREATE INDEX and REINDEX: one scan of the table into spools, from
 *	  which the first generation is trained and filled.
 */
#include "postgres.h"

#include "access/tableam.h"
#include "commands/progress.h"
#include "pgstat.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "index/am.h"
#include "index/options.h"
#include "index/rowkeys.h"
#include "index/train.h"
#include "storage/pack.h"

/* Memory that the spool leaves for training, by judgement; beyond that, vectors go to a file. */
#define TRAINING_RESERVE ((Size) 8 * 1024 * 1024)
#define SPOOL_SHARE 3

typedef struct Build
{
	Relation table;
	const Space *space;
	Meta meta;
	AttributeWriter *attributes;
	bool length_settled; /* the vectors' length is declared, or that of a live row */
	MemoryContext row_context;
	ItemPointer row; /* the row being read, or NULL */
	Spool ranked;
	Spool unranked[UNRANKED_LISTS];
	double rows;
} Build;

static void
name_row(void *arg)
{
	const Build *build = arg;

	if (build->row != NULL)
		errcontext("while indexing row (%u,%u) of table \"%s\"",
				   ItemPointerGetBlockNumber(build->row), ItemPointerGetOffsetNumber(build->row),
				   RelationGetRelationName(build->table));
}

/* An EntrySink for a spool without vectors.  Under maxsim it may get a row several times. */
static void
spool_row_id(void *spool, ItemPointer row, const char *attributes, const float *vector)
{
	const float nothing = 0;

	if (row_number(row) != row_number(&((Spool *) spool)->last))
		spool_add(spool, row, attributes, &nothing);
}

static void
settle_length(Build *build, Relation index)
{
	options_check_subvectors(index, &build->meta);
	build->length_settled = true;
}

/*
 * Does the row have the index's length?  Deleted rows need not, so that one
 * transaction can replace all vectors by longer ones and then index them.  They
 * are kept as rows without a distance, for the snapshots that still see them.
 */
static bool
accept_length(Build *build, Relation index, int dims, bool alive)
{
	Meta *meta = &build->meta;

	if (meta->dims == 0 || (alive && !build->length_settled && dims != (int) meta->dims))
	{
		spool_scan(&build->ranked, spool_row_id, &build->unranked[UNRANKED_NULLS]);
		spool_close(&build->ranked);
		build->ranked = (Spool){dims, build->ranked.attribute_bytes, build->ranked.room};
		meta->dims = dims;
	}
	if (alive && dims != (int) meta->dims)
		options_refuse_length(index, meta, dims);
	if (alive && !build->length_settled)
		settle_length(build, index);
	return dims == (int) meta->dims;
}

static void
spool_row(Relation index, ItemPointer row, Datum *values, bool *isnull, bool alive, void *arg)
{
	Build *build = arg;
	MemoryContext caller = MemoryContextSwitchTo(build->row_context);
	int column = build->meta.columns.key_count;
	Vectors value = {0};
	const char *attributes;

	build->row = row;
	if (!isnull[column])
		space_read_row(build->space, values[column], &value);
	attributes = columns_write(build->attributes, values, isnull, alive);
	MemoryContextSwitchTo(caller);

	if (isnull[column] || !accept_length(build, index, value.dims, alive))
		spool_row_id(&build->unranked[UNRANKED_NULLS], row, attributes, NULL);
	else if (!space_has_distance(build->space, &value))
		spool_row_id(&build->unranked[UNRANKED_ZEROS], row, attributes, NULL);
	else
	{
		for (Size i = 0; i < (Size) value.count; i++)
			spool_add(&build->ranked, row, attributes, value.values + i * value.dims);
	}
	build->row = NULL;
	build->rows++;
	MemoryContextReset(build->row_context);
}

/* No synchronized scan, so that the same table gives the same index. */
static double
spool_table(Build *build, Relation index, IndexInfo *info)
{
	ErrorContextCallback context = {
		.previous = error_context_stack, .callback = name_row, .arg = build};
	FieldLayout fields;
	double scanned;

	build->attributes = columns_writer(index, &build->meta.columns);
	columns_lay_out(&build->meta.columns, &fields);
	build->ranked.attribute_bytes = fields.bytes;
	for (int list = 0; list < UNRANKED_LISTS; list++)
		build->unranked[list].attribute_bytes = fields.bytes;
	if (build->meta.dims != 0)
		settle_length(build, index);
	build->ranked.dims = (int) build->meta.dims;
	build->ranked.room =
		(Max(options_maintenance_memory(), TRAINING_RESERVE) - TRAINING_RESERVE) / SPOOL_SHARE;
	pgstat_progress_update_param(PROGRESS_CREATEIDX_SUBPHASE, PHASE_SCAN);
	error_context_stack = &context;
	scanned =
		table_index_build_scan(build->table, index, info, false, true, spool_row, build, NULL);
	error_context_stack = context.previous;
	return scanned;
}

static void
pack_row_id(void *packer, ItemPointer row, const char *attributes, const float *vector)
{
	pack_add(packer, &(Entry){.row = *row, .attributes = attributes});
}

static void
write_unranked(Build *build, Store *store)
{
	Generation generation;

	generation_open(store, UNRANKED_GENERATION, &generation);
	for (int list = 0; list < UNRANKED_LISTS; list++)
	{
		Spool *spool = &build->unranked[list];
		Packer *packer = pack_begin(&generation, NULL, spool->count, false);

		spool_scan(spool, pack_row_id, packer);
		pack_attach(packer, list);
		spool_close(spool);
	}
}

static void
write_ranked(Build *build, Store *store)
{
	Training training = {
		.source = {.spool = &build->ranked,
				   .store = store,
				   .budget = options_maintenance_memory() - spool_memory(&build->ranked),
				   .entries = (double) build->ranked.count},
		.rows = build->rows,
		.report_progress = true};
	Linking linking;

	training.workers = train_plan_workers(&training.source, build->table);
	if (build->ranked.count > 0)
		train_generation(&training);

	/* Links need the memory, and the spool only if the index has no vectors. */
	linking = train_plan_linking(&training);
	if (store->meta.options.store_vectors)
		spool_close(&build->ranked);
	if (linking_is_wanted(&linking, linking.mode == GRAPH_ON ? WARNING : NOTICE))
		linking_make(&linking);
	if (!store->meta.options.store_vectors)
		spool_close(&build->ranked);
}

IndexBuildResult *
build_index(Relation table, Relation index, IndexInfo *info)
{
	IndexBuildResult *result = palloc(sizeof(IndexBuildResult));
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf build", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Build build = {.table = table, .space = space_for_index(index)};
	Store store;

	build.row_context = AllocSetContextCreate(context, "batchivf row", ALLOCSET_DEFAULT_SIZES);
	options_make_meta(index, build.space, &build.meta);

	result->heap_tuples = spool_table(&build, index, info);
	result->index_tuples = build.rows;

	store_create(index, MAIN_FORKNUM, &build.meta);
	store_open(&store, index);
	write_ranked(&build, &store);
	write_unranked(&build, &store);

	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
	return result;
}

void
build_init_fork(Relation index)
{
	Meta meta;

	options_make_meta(index, space_for_index(index), &meta);
	store_create(index, INIT_FORKNUM, &meta);
}
