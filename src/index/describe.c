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
							  .recall = options_recall(store->index)};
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
