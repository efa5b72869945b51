/*
 * train.c
 *	  Making a generation: sample, train, publish, encode, pack, attach.
 *
 * The new generation is published empty, so that it takes the inserts while the
 * old one, now sealed, is copied into its hidden runs.  One record on the
 * metapage then shows those runs and drops the old generation.
 */
#include "postgres.h"

#include <math.h>

#include "access/xact.h"
#include "miscadmin.h"
#include "optimizer/paths.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "index/health.h"
#include "index/options.h"
#include "index/train.h"
#include "storage/buckets.h"
#include "storage/locks.h"
#include "storage/model_cache.h"
#include "training/encoder.h"
#include "training/model_training.h"

/* The least of maintenance_work_mem for each process, by judgement. */
#define PROCESS_BYTES ((Size) 16 * 1024 * 1024)

/* Warn if memory makes the sample this many times smaller than training wants: a judgement. */
#define STARVED_FACTOR 4.0

int
train_plan_workers(Relation table, double bytes)
{
	int workers = RelationGetParallelWorkers(table, -1);

	if (!IsUnderPostmaster || IsInParallelMode() || !ActiveSnapshotSet() ||
		RelationUsesLocalBuffers(table))
		return 0;
	if (workers < 0 && bytes >= (double) min_parallel_table_scan_size * BLCKSZ)
		workers = (int) (options_maintenance_memory() / PROCESS_BYTES) - 1;
	return Max(Min(workers, max_parallel_maintenance_workers), 0);
}

/* The rows that a training at this size would hold out. */
static Sample
draw_held_out(const Training *training)
{
	const Source *source = &training->source;
	ModelSpec spec =
		options_model_spec(&source->store->meta, Max(source->entries, MIN_TRAINING_ROWS));
	int size = model_sample_size(&spec, source->budget);
	Sample sample = sample_draw(source, Min(size, LEADERS_POOL));
	Sample held_out =
		sample_hold_out(source, &sample, Min(model_held_out(&spec, size), sample.count));

	crew_free(source->crew, sample.rows);
	return held_out;
}

/* A list's entries on their way into buckets. */
typedef struct BucketFeed
{
	BucketRewrite *rewrite;
	Size attribute_bytes;
	char *attributes;
	int list;
} BucketFeed;

static void
feed_bucket(void *arg, const Entry *entry)
{
	BucketFeed *feed = arg;
	Entry copy = *entry;

	copy.attributes = memcpy(feed->attributes, entry->attributes, feed->attribute_bytes);
	entry_key_set_home(feed->attributes, feed->list, (uint32) entry->place);
	rewrite_add(feed->rewrite, &copy);
}

/*
 * Sort the entries of the hidden runs into buckets.  Returns with inserts locked out, and the
 * buckets' new directory in this copy of the generation.
 */
static void
write_buckets(const Source *source, Generation *generation)
{
	GenerationData *data = &generation->data;
	const Model *model = model_cache_get(source->store, data);
	BucketFeed feed = {.rewrite = rewrite_begin(generation, model, source->budget / 2),
					   .attribute_bytes = source->store->fields.bytes,
					   .attributes = palloc(source->store->fields.bytes)};

	data->building = 0;
	for (; feed.list < (int) data->lists; feed.list++)
	{
		ListView view;

		listview_open(generation, feed.list, &view);
		view.entry.pending.count = 0; /* those are in the buckets already */
		listview_visit(&view, model, 0, feed_bucket, &feed);
		listview_close(&view);
	}
	rewrite_replace(feed.rewrite, (BucketRange){0, data->bucket_count - 1});
	data->buckets = rewrite_finish(feed.rewrite, &data->bucket_count);
}

static void
note_calibration(GenerationData *data, const EncodedPass *pass)
{
	data->calibration = pass->calibration;
	data->graph.calibration = (RunRef){0}; /* it builds on the old one */
	data->calibration_queries = pass->calibration_queries;
	data->calibrated_at = GetCurrentTimestamp();
}

/* Only the lists of a regrouping are like the old ones, so that their vectors lie close together.
 */
static bool
leaves_vectors(const Training *training, const Generation *generation)
{
	return training->may_leave_vectors && generation->data.regroupings > 0 &&
		   generation_may_leave_vectors(generation, training->source.entries);
}

/* Fill the last generation's runs from the source, and make it the only one. */
static void
fill_and_attach(const Training *training, const Sample *held_out)
{
	const Source *source = &training->source;
	Store *store = source->store;
	int last = (int) store->meta.generation_count - 1;
	Generation generation;
	Bins bins;
	EncodedPass pass;
	PageEdit edit;
	Meta *meta;
	GenerationData data;
	double skew;

	generation_open(store, last, &generation);
	bins = distribute_plan(source, &generation, leaves_vectors(training, &generation),
						   training->regrouping.origins);
	pass = encoder_run(source, last, held_out, &bins);
	skew = health_skew(pass.counts, (int) generation.data.lists);
	if (store_has_keys(store))
		write_buckets(source, &generation);

	meta = store_edit_meta(store, &edit);
	data = meta->generations[last];
	data.building = 0;
	data.buckets = generation.data.buckets;
	data.bucket_count = generation.data.bucket_count;
	note_calibration(&data, &pass);
	data.entries += pass.entries;
	data.entries_at_regrouping = pass.entries;
	if (data.regroupings == 0)
	{
		data.rows_at_training = training->rows;
		data.entries_at_training = pass.entries;
	}
	data.error_at_training = Max(data.error_at_training, pass.error / Max(pass.entries, 1));
	data.skew_at_training = skew;
	memset(meta->generations, 0, sizeof(meta->generations));
	meta->generations[0] = data;
	meta->generation_count = 1;
	meta->epoch++;
	store_finish_edit(store, &edit);
	if (store_has_keys(store))
		locks_release(store->index, INSERT_LOCK_EXCLUSIVE);
}

/* INSERT_LOCK_EXCLUSIVE waits out the inserts into the generation before. */
static void
publish(Store *store, const GenerationData *data)
{
	PageEdit edit;
	Meta *meta;

	Assert(store->meta.generation_count < MAX_GENERATIONS);
	locks_acquire(store->index, INSERT_LOCK_EXCLUSIVE);
	meta = store_edit_meta(store, &edit);
	meta->generations[meta->generation_count] = *data;
	meta->generations[meta->generation_count++].building = 1;
	store_finish_edit(store, &edit);
	locks_release(store->index, INSERT_LOCK_EXCLUSIVE);
}

/*
 * The mean squared distance of held-out rows to their centroids.  It is what
 * to expect of new rows; those that were trained on lie a little closer.
 */
static double
expected_error(const Model *model, const Sample *held_out)
{
	int32 *lists = palloc(held_out->count * sizeof(int32));
	uint8 *codes = palloc((Size) held_out->count * model->code_bytes);

	if (held_out->count == 0)
		return 0;
	return model_encode(model, held_out->vectors, held_out->count, lists, codes, NULL) /
		   held_out->count;
}

/* The first generation's model with some lists split and merged, or NULL if too few would stay. */
static const Model *
regroup(Training *training, const ModelSpec *spec, const Sample *sample)
{
	Store *store = training->source.store;
	const Model *before = model_cache_get(store, &store->meta.generations[0]);

	progress_phase(store->index, PHASE_REGROUP, 0);
	return model_regroup(before, spec, sample->vectors, sample->count, health_list_states(store),
						 &training->regrouping);
}

/* Train on the sample, cut it down to its held-out rows, and write the model. */
static GenerationData
write_trained_generation(Training *training, const ModelSpec *spec, Sample *sample)
{
	Store *store = training->source.store;
	const GenerationData *before = &store->meta.generations[0];
	Size origin_bytes = model_planned_lists(spec) * sizeof(int32);
	int32 *origins = training->may_regroup ? crew_alloc(spec->crew, origin_bytes) : NULL;
	Sample held_out =
		sample_hold_out(&training->source, sample, model_held_out(spec, sample->count));
	MemoryContext caller = enter_new_context("batchivf training");
	const Model *model;
	GenerationData data;
	Size size;
	const char *bytes;

	training->regrouping = (Regrouping){.origins = origins};
	model = training->may_regroup ? regroup(training, spec, sample) : NULL;
	if (model == NULL)
	{
		training->regrouping = (Regrouping){0};
		progress_phase(store->index, PHASE_TRAIN, 0);
		model = model_train(spec, sample->vectors, sample->count);
	}

	data = generation_create(store, model, spec->rows);
	data.trained_at = GetCurrentTimestamp();
	if (training->regrouping.lists > 0)
	{
		data.regroupings = before->regroupings + 1;
		data.trained_at = before->trained_at;
		data.rows_at_training = before->rows_at_training;
		data.entries_at_training = before->entries_at_training;
	}
	bytes = model_save(model, &size);
	data.model = blob_write(store, bytes, size);
	sample->count = model_held_out(spec, sample->count);
	data.error_at_training = expected_error(model, sample);
	leave_context(caller);
	crew_free(training->source.crew, sample->rows);
	*sample = held_out;
	return data;
}

/* A model from a very thin sample still meets its recall, but slowly. */
static void
warn_if_starved(const Training *training, const ModelSpec *spec, int sample_size)
{
	double wanted = Min(model_sample_size(spec, MaxAllocHugeSize), spec->rows);

	if (sample_size * STARVED_FACTOR >= wanted)
		return;
	ereport(MyBackendType == B_AUTOVAC_WORKER ? LOG : NOTICE,
			(errmsg("index \"%s\" has memory to train on only %d of the %.0f vectors it wants",
					RelationGetRelationName(training->source.store->index), sample_size, wanted),
			 errdetail("Searches will be slower than they could be."),
			 errhint("Raise maintenance_work_mem to about %.0fMB, and retrain or REINDEX.",
					 ceil(1.3 * wanted * spec->dims * sizeof(float) / 1024 / 1024) + 4)));
}

bool
train_generation(Training *training)
{
	const Source *source = &training->source;
	Store *store = source->store;
	ModelSpec spec = options_model_spec(&store->meta, source->entries);
	Sample sample = {0};
	GenerationData data;

	/* Without the vectors of dead rows, the new generation must not store any either. */
	if (source->table != NULL)
		spec.quantizer = (QuantizerKind) store->meta.generations[0].quantizer;

	if (source->entries >= MIN_TRAINING_ROWS)
	{
		int size = model_sample_size(&spec, source->budget);

		warn_if_starved(training, &spec, size);
		sample = sample_draw(source, size);
	}

	spec.crew = source->crew;
	spec.rows = sample.population;
	if (sample.population >= MIN_TRAINING_ROWS)
		data = write_trained_generation(training, &spec, &sample);
	else if (source->table == NULL)
		data = generation_create(store, model_untrained(spec.metric, spec.dims), 0);
	else
		return false;

	publish(store, &data);
	fill_and_attach(training, &sample);
	return true;
}

void
train_resume(const Training *training)
{
	Sample held_out = draw_held_out(training);

	fill_and_attach(training, &held_out);
}

void
train_calibrate(const Training *training)
{
	Store *store = training->source.store;
	Sample held_out = draw_held_out(training);
	EncodedPass pass = encoder_run(&training->source, 0, &held_out, NULL);
	PageEdit edit;
	GenerationData *data = &store_edit_meta(store, &edit)->generations[0];

	note_calibration(data, &pass);
	data->changed = 0;
	store_finish_edit(store, &edit);
}

typedef struct RowRelay
{
	RowSink sink;
	void *arg;
} RowRelay;

static void
relay_entry(void *arg, const SourceEntry *entry)
{
	const RowRelay *relay = arg;
	ItemPointerData row = entry->row;

	relay->sink(relay->arg, &row, entry->attributes, entry->vector);
}

static void
scan_source(const void *source, RowSink sink, void *arg)
{
	for (int part = 0; part < source_parts(source); part++)
		source_scan(source, part, relay_entry, &(RowRelay){sink, arg});
}

Linking
train_plan_linking(const Training *training)
{
	Store *store = training->source.store;

	return (Linking){.store = store,
					 .mode = options_graph(store->index),
					 .recall = options_recall(store->index),
					 .budget = options_maintenance_memory(),
					 .workers = training->workers,
					 .scan = scan_source,
					 .source = &training->source};
}
