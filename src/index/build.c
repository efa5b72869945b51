/*
 * build.c
 *	  CREATE INDEX and REINDEX: one scan of the table into temporary files, from
 *	  which the first generation is trained and filled.
 */
#include "postgres.h"

#include "access/tableam.h"
#include "commands/progress.h"
#include "pgstat.h"
#include "utils/memutils.h"

#include "index/am.h"
#include "index/options.h"
#include "index/train.h"
#include "storage/pack.h"

typedef struct Build
{
	const Space *space;
	Meta meta;
	MemoryContext row_context;
	Spool ranked;
	Spool unranked[UNRANKED_LISTS];
	double rows;
} Build;

static void
spool_row(Relation index, ItemPointer row, Datum *values, bool *isnull, bool alive, void *arg)
{
	Build *build = arg;
	Vectors value = {0};
	const float nothing = 0;

	if (!isnull[0])
	{
		MemoryContext caller = MemoryContextSwitchTo(build->row_context);

		space_read_row(build->space, values[0], &value);
		MemoryContextSwitchTo(caller);
		if (build->meta.dims == 0)
			build->meta.dims = value.dims;
		if (value.dims != (int) build->meta.dims)
			options_refuse_length(index, &build->meta, value.dims);
		build->ranked.dims = value.dims;
	}

	if (!space_has_distance(build->space, &value))
		spool_add(&build->unranked[isnull[0] ? UNRANKED_NULLS : UNRANKED_ZEROS], row, &nothing);
	else
	{
		for (Size i = 0; i < (Size) value.count; i++)
			spool_add(&build->ranked, row, value.values + i * value.dims);
	}
	build->rows++;
	MemoryContextReset(build->row_context);
}

static void
pack_row_id(void *packer, ItemPointer row, const float *vector)
{
	pack_add(packer, &(Entry){.row = *row});
}

static void
write_unranked(Build *build, Store *store)
{
	Generation generation;

	generation_open(store, UNRANKED_GENERATION, &generation);
	for (int list = 0; list < UNRANKED_LISTS; list++)
	{
		Spool *spool = &build->unranked[list];
		Packer *packer = pack_begin(&generation, NULL, spool->count);

		spool_scan(spool, pack_row_id, packer);
		pack_attach(packer, list);
		spool_close(spool);
	}
}

static void
write_ranked(Build *build, Store *store, Relation table)
{
	Training training = {.source = {.spool = &build->ranked,
									.store = store,
									.budget = train_budget(),
									.entries = (double) build->ranked.count},
						 .rows = build->rows,
						 .report_progress = true};

	training.workers = train_plan_workers(&training.source, table);
	if (build->ranked.count > 0)
		train_generation(&training);
	spool_close(&build->ranked);
}

IndexBuildResult *
build_index(Relation table, Relation index, IndexInfo *info)
{
	IndexBuildResult *result = palloc(sizeof(IndexBuildResult));
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf build", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Build build = {.space = space_for_index(index)};
	Store store;

	build.row_context = AllocSetContextCreate(context, "batchivf row", ALLOCSET_DEFAULT_SIZES);
	options_make_meta(index, build.space, &build.meta);

	/* No synchronized scan, so that the same table gives the same index. */
	pgstat_progress_update_param(PROGRESS_CREATEIDX_SUBPHASE, PHASE_SCAN);
	result->heap_tuples =
		table_index_build_scan(table, index, info, false, true, spool_row, &build, NULL);
	result->index_tuples = build.rows;

	store_create(index, MAIN_FORKNUM, &build.meta);
	store_open(&store, index);
	write_ranked(&build, &store, table);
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

char *
build_phase_name(int64 phase)
{
	switch (phase)
	{
		case PROGRESS_CREATEIDX_SUBPHASE_INITIALIZE:
			return "initializing";
		case PHASE_SCAN:
			return "scanning table";
		case PHASE_SAMPLE:
			return "sampling rows";
		case PHASE_TRAIN:
			return "training";
		case PHASE_ENCODE:
			return "encoding and calibrating";
		case PHASE_WRITE:
			return "writing lists";
		default:
			return NULL;
	}
}
