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

/* The pages that addresses name. */
typedef struct AddressedPages
{
	uint8 *bitmap;
	BlockNumber end;
	int64 count;
} AddressedPages;

static void
count_once(void *arg, BlockNumber block)
{
	AddressedPages *pages = arg;
	uint8 bit = 1 << (block % BITS_PER_BYTE);

	if (block >= pages->end || (pages->bitmap[block / BITS_PER_BYTE] & bit))
		return;
	pages->bitmap[block / BITS_PER_BYTE] |= bit;
	pages->count++;
}

static int64
pages_of_lists(Generation *generation, IndexDetails *details)
{
	int64 pages = run_pages(&generation->data.directory);
	AddressedPages addressed = {.end = RelationGetNumberOfBlocks(generation->store->index)};
	double bytes = 0;

	addressed.bitmap = palloc0(addressed.end / BITS_PER_BYTE + 1);
	for (int list = 0; list < (int) generation->data.lists; list++)
	{
		ListView view;

		if (!listview_open(generation, list, &view) ||
			!listview_visit_addressed_pages(&view, count_once, &addressed))
			break;
		pages += (int64) view.packed.pages + view.records.pages + view.vectors.pages;
		if (list_is_addressed(&view.entry))
		{
			details->addressed_lists++;
			bytes += (double) (view.entry.packed_count - view.entry.packed_dead) *
					 generation->data.vector_bytes;
		}
		listview_close(&view);
	}
	pfree(addressed.bitmap);
	details->pages_unfilled += Max(addressed.count - (int64) stream_pages_for((uint64) bytes), 0);
	return pages + addressed.count;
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
		details->pages_in_use += pages_of_lists(&generation, details) +
								 run_pages(&generation.data.model) +
								 run_pages(&generation.data.calibration);
		details->graph_pages +=
			run_pages(&generation.data.graph.links) + run_pages(&generation.data.graph.calibration);
		if (generation.data.bucket_count > 0 && generation_open_buckets(&generation, &buckets))
			details->bucket_pages += pages_of_lists(&buckets, details);
	}
	details->pages_in_use += details->bucket_pages + details->graph_pages;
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
								  .regroupings = (int64) data->regroupings,
								  .code_bytes = (int) data->code_bytes,
								  .reduced_dims = (int) data->reduced_dims,
								  .buckets = data->bucket_count,
								  .linked_entries = data->graph.nodes,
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
