/*
 * build.c
 *	  CREATE INDEX and REINDEX: one scan of the table into a spool, from
 *	  which the first generation is trained and filled.
 */
#include "postgres.h"

#include "utils/rel.h"

#include "index/am.h"
#include "index/kept_queries.h"
#include "index/options.h"
#include "index/table_scan.h"
#include "index/train.h"
#include "storage/pack.h"

static void
pack_row_id(void *packer, const SourceEntry *entry)
{
	pack_add(packer, &(Entry){.row = entry->row, .attributes = entry->attributes});
}

static void
write_unranked(const Source *source, const ScanCounts *counts)
{
	Generation generation;

	generation_open(source->store, UNRANKED_GENERATION, &generation);
	for (int list = 0; list < UNRANKED_LISTS; list++)
	{
		Packer *packer = pack_begin(&generation, NULL, counts->unranked[list], false);

		for (int part = 0; counts->unranked[list] > 0 && part < source->spool_parts; part++)
		{
			SpoolPart spool =
				table_scan_unranked(source->crew, list, part, source->store->fields.bytes);

			spool_scan(&spool, pack_row_id, packer);
		}
		pack_attach(packer, list);
	}
}

IndexBuildResult *
build_index(Relation table, Relation index, IndexInfo *info)
{
	IndexBuildResult *result = palloc(sizeof(IndexBuildResult));
	MemoryContext caller = enter_new_context("batchivf build");
	Store store;
	Training training = {.source = {.store = &store, .budget = options_maintenance_memory()}};
	Source *source = &training.source;
	ScanCounts counts;
	Linking linking;
	Meta meta;

	options_make_meta(index, space_for_index(index), &meta);
	training.workers = train_plan_workers(table, table_scan_bytes(table));
	source->crew = crew_begin(training.workers);
	source->spool_parts = table_scan_run(source->crew, table, index, info, &meta, &counts);
	source->entries = (double) counts.ranked;
	result->heap_tuples = counts.scanned;
	result->index_tuples = training.rows = counts.rows;

	store_create(index, MAIN_FORKNUM, &meta);
	store_open(&store, index);
	kept_queries_inherit(&store, table, info);
	if (counts.ranked > 0)
		train_generation(&training);
	linking = train_plan_linking(&training);
	if (linking_is_wanted(&linking, linking.mode == GRAPH_ON ? WARNING : NOTICE))
		linking_make(&linking);
	write_unranked(source, &counts);

	crew_end(source->crew);
	progress_end(false);
	leave_context(caller);
	return result;
}

void
build_init_fork(Relation index)
{
	Meta meta;

	options_make_meta(index, space_for_index(index), &meta);
	store_create(index, INIT_FORKNUM, &meta);
}
