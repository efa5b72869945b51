/*
 * describe.c
 *	  Read-only looks at an index, which take none of its locks.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "utils/memutils.h"

#include "index/describe.h"
#include "index/health.h"
#include "index/options.h"
#include "storage/reader.h"

/* While there are two generations, the first still has most of the rows. */
static void
summarize(const Store *store, IndexSummary *summary)
{
	const Meta *meta = &store->meta;
	const GenerationData *data = &meta->generations[0];
	bool trained = generation_is_trained(data);

	*summary = (IndexSummary){.metric = (Metric) meta->metric,
							  .trained = trained,
							  .quantizer = trained ? data->quantizer : QUANTIZER_FLAT,
							  .dims = (int) meta->dims,
							  .lists = trained ? (int) data->lists : 1,
							  .has_vectors = !trained || data->vector_bytes > 0,
							  .recall = options_recall(store->index),
							  .columns = meta->columns};
}

void
describe_index(Relation index, IndexSummary *summary)
{
	Store store;

	store_open(&store, index);
	summarize(&store, summary);
}

void
describe_health(Relation index, IndexReport *report)
{
	Store store;
	Health health;

	do
	{
		CHECK_FOR_INTERRUPTS();
		store_open(&store, index);
		store.optimistic = true;
		if (!health_measure(&store, &health))
			continue;
		report->rows = (int64) health_count_rows(&store, &health, false);
		report->unpacked_rows = (int64) health_count_rows(&store, &health, true);
	} while (store.stale);

	summarize(&store, &report->summary);
	report->rows_at_training = (int64) store.meta.generations[0].rows_at_training;
	report->list_skew = health.skew;
	report->format_version = (int) store.meta.version;
	report->advice = health_advice(&store.meta, &health);
}

static int64
pages_of_lists(Generation *generation)
{
	int64 pages = run_pages(&generation->data.directory);

	for (int list = 0; list < (int) generation->data.lists; list++)
	{
		ListEntry entry;

		if (!generation_read_lists(generation, list, 1, &entry))
			break;
		pages += (int64) (run_pages(&entry.packed) +
						  stream_pages_for(entry.pending.count * generation->record_bytes) +
						  stream_pages_for((uint64) entry.pending.count *
										   generation->data.vector_bytes));
	}
	return pages;
}

static void
count_pages(Store *store, IndexDetails *details)
{
	details->pages_in_use = 1 + run_pages(&store->meta.sample);
	for (int number = UNRANKED_GENERATION; number < (int) store->meta.generation_count; number++)
	{
		Generation generation;
		Generation buckets;

		if (!generation_open(store, number, &generation))
			return;
		details->pages_in_use += pages_of_lists(&generation) + run_pages(&generation.data.model) +
								 run_pages(&generation.data.calibration);
		if (generation.data.bucket_count > 0 && generation_open_buckets(&generation, &buckets))
			details->bucket_pages += pages_of_lists(&buckets);
	}
	details->pages_in_use += details->bucket_pages;
	details->pages = RelationGetNumberOfBlocks(store->index);
}

void
describe_details(Relation index, IndexDetails *details)
{
	Store store;
	Health health;
	const GenerationData *data = &store.meta.generations[0];

	do
	{
		CHECK_FOR_INTERRUPTS();
		store_open(&store, index);
		store.optimistic = true;
		if (!health_measure(&store, &health))
			continue;
		*details = (IndexDetails){.trained_at = data->trained_at,
								  .calibrated_at = data->calibrated_at,
								  .calibration_queries = (int) data->calibration_queries,
								  .generations = (int) store.meta.generation_count,
								  .code_bytes = (int) data->code_bytes,
								  .buckets = data->bucket_count,
								  .dead_entries = (int64) health.dead,
								  .null_rows = (int64) health.nulls,
								  .zero_rows = (int64) health.zeros,
								  .drift = health.drift};
		count_pages(&store, details);
	} while (store.stale);

	if (store.meta.version == 1 && store.meta.sample_dims != 0)
		details->calibration_queries = -1;
}

int64
describe_prewarm(Relation index)
{
	Store store;
	BlockNumber pages;

	store_open(&store, index);
	pages = store_prewarm(&store);
	reader_open(index);
	return pages;
}
