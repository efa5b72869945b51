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
#include "commands/progress.h"
#include "miscadmin.h"
#include "optimizer/paths.h"
#include "pgstat.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "index/distribute.h"
#include "index/encoder.h"
#include "index/health.h"
#include "index/options.h"
#include "index/rowkeys.h"
#include "index/sample.h"
#include "index/train.h"
#include "storage/locks.h"
#include "storage/model_cache.h"

/* What a worker is taken to need, as in PostgreSQL's own builds. */
#define WORKER_BYTES ((Size) 32 * 1024 * 1024)

/* Warn if memory makes the sample this many times smaller than training wants: a judgement. */
#define STARVED_FACTOR 4.0

/* One pass of all entries through a model. */
typedef struct Pass
{
	const Training *training;
	Generation generation;
	const Model *model;
	Encoder *encoder;
	Calibrator *calibrator;	  /* NULL if untrained */
	Distributor *distributor; /* NULL if only calibrating */
	uint8 *blank_code;
	uint64 unreadable;
	uint32 calibration_queries;
	double entries;
	double error;
} Pass;

int
train_plan_workers(const Source *source, Relation table)
{
	double pages = source->entries * source->store->meta.dims * sizeof(float) / BLCKSZ;
	int workers = RelationGetParallelWorkers(table, -1);

	/* An index expression that is read from the table need not be safe in parallel mode. */
	if (!IsUnderPostmaster || IsInParallelMode() || !ActiveSnapshotSet() || source->table != NULL)
		return 0;
	if (workers < 0)
		workers =
			pages < min_parallel_table_scan_size ? 0 : (int) (source->budget / WORKER_BYTES) - 1;
	return Max(Min(workers, max_parallel_maintenance_workers), 0);
}

static void
report_phase(const Training *training, Phase phase)
{
	progress_phase(training->source.store->index, phase, (int64) training->source.entries);
}

/* The rows that a training at this size would hold out. */
static Sample
draw_held_out(const Training *training)
{
	const Source *source = &training->source;
	ModelSpec spec =
		options_model_spec(&source->store->meta, Max(source->entries, MIN_TRAINING_ROWS));

	return sample_draw(source, model_held_out(&spec, model_sample_size(&spec, source->budget)));
}

static Calibrator *
begin_calibrator(Pass *pass, const Sample *held_out)
{
	const Source *source = &pass->training->source;
	const Meta *meta = &source->store->meta;
	Size size = 0;
	char *queries = NULL;
	Calibrator *calibrator;

	if (meta->sample_dims == meta->dims)
		queries = blob_read(source->store, &meta->sample, &size);
	pass->calibration_queries = (uint32) (size / (meta->dims * sizeof(float)));
	calibrator = calibrator_begin(pass->model, held_out->vectors, held_out->rows, held_out->count,
								  (const float *) queries, (int) pass->calibration_queries,
								  source->budget / 2);
	if (queries != NULL)
		pfree(queries);
	return calibrator;
}

static void
take_batch(void *arg, const EncodedBatch *batch)
{
	Pass *pass = arg;
	Size dims = pass->model->dims;
	Size attribute_bytes = pass->generation.store->fields.bytes;

	if (pass->calibrator != NULL)
	{
		uint64 *rows = palloc(batch->count * sizeof(uint64));

		for (int i = 0; i < batch->count; i++)
			rows[i] = row_number(&batch->rows[i]);
		calibrator_add(pass->calibrator, batch->vectors, rows, batch->lists, batch->codes,
					   batch->errors, batch->count);
		pfree(rows);
	}
	for (int i = 0; i < batch->count; i++)
	{
		if (pass->distributor != NULL)
			distribute_add(pass->distributor, batch->lists[i], &batch->rows[i],
						   batch->codes + (Size) i * pass->model->code_bytes,
						   batch->attributes + i * attribute_bytes, batch->vectors + i * dims);
		pass->error += batch->errors[i];
	}

	pass->entries += batch->count;
	progress_done((int64) pass->entries);
}

/* A row whose value cannot be read keeps an entry somewhere, until VACUUM removes it. */
static void
take_entry(void *arg, ItemPointer row, const char *attributes, const float *vector)
{
	Pass *pass = arg;

	if (vector != NULL)
		encoder_add(pass->encoder, row, attributes, vector);
	else if (pass->distributor != NULL)
		distribute_add(pass->distributor, (int) (pass->unreadable++ % pass->model->lists), row,
					   pass->blank_code, attributes, NULL);
}

static void
open_pass(Pass *pass, const Training *training, int generation)
{
	Store *store = training->source.store;

	*pass = (Pass){.training = training};
	generation_open(store, generation, &pass->generation);
	pass->model = model_cache_get(store, &pass->generation.data);
	pass->blank_code = palloc0(pass->model->code_bytes);
}

/* Returns the calibration's run, if the model is trained. */
static RunRef
run_pass(Pass *pass, const Sample *held_out)
{
	const Training *training = pass->training;
	bool trained = pass->model->trained;
	RunRef run = {0};

	report_phase(training, PHASE_ENCODE);
	if (trained && held_out->count > 0)
		pass->calibrator = begin_calibrator(pass, held_out);
	pass->encoder = encoder_begin(pass->model, training->source.store->fields.bytes,
								  trained ? training->workers : 0, take_batch, pass);
	source_scan(&training->source, take_entry, pass);
	encoder_finish(pass->encoder);

	if (pass->calibrator != NULL)
	{
		Size size;
		char *bytes = calibrator_finish(pass->calibrator, &size);

		run = blob_write(training->source.store, bytes, size);
		pfree(bytes);
	}
	return run;
}

/*
 * Write the lists' runs and, under keys, the buckets.  Then it returns with inserts locked out,
 * and the buckets' new directory in the pass's copy of the generation.
 */
static void
write_runs(Pass *pass)
{
	const Training *training = pass->training;
	GenerationData *data = &pass->generation.data;
	BucketRewrite *buckets = NULL;

	report_phase(training, PHASE_WRITE);
	if (data->bucket_count > 0)
		buckets = rewrite_begin(&pass->generation, pass->model, training->source.budget / 4);
	distribute_write(pass->distributor, buckets, training->report_progress);
	if (buckets == NULL)
		return;
	rewrite_replace(buckets, (BucketRange){0, data->bucket_count - 1});
	data->buckets = rewrite_finish(buckets, &data->bucket_count);
}

static void
note_calibration(GenerationData *data, const Pass *pass, RunRef calibration)
{
	data->calibration = calibration;
	data->graph.calibration = (RunRef){0}; /* it builds on the old one */
	data->calibration_queries = pass->calibration_queries;
	data->calibrated_at = GetCurrentTimestamp();
}

/* Fill the last generation's runs from the source, and make it the only one. */
static void
fill_and_attach(const Training *training, const Sample *held_out)
{
	const Source *source = &training->source;
	Store *store = source->store;
	int last = (int) store->meta.generation_count - 1;
	Pass pass;
	RunRef calibration;
	PageEdit edit;
	Meta *meta;
	GenerationData data;
	double skew;

	open_pass(&pass, training, last);
	pass.distributor = distribute_begin(&pass.generation, pass.model, source);
	calibration = run_pass(&pass, held_out);
	skew = health_skew(distribute_counts(pass.distributor), pass.model->lists);
	write_runs(&pass);

	meta = store_edit_meta(store, &edit);
	data = meta->generations[last];
	data.building = 0;
	data.buckets = pass.generation.data.buckets;
	data.bucket_count = pass.generation.data.bucket_count;
	note_calibration(&data, &pass, calibration);
	data.entries += pass.entries;
	data.rows_at_training = training->rows;
	data.entries_at_training = pass.entries;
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

/* Train on the sample, cut it down to its held-out rows, and write the model. */
static GenerationData
write_trained_generation(Store *store, const ModelSpec *spec, Sample *sample)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf training", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	const Model *model = model_train(spec, sample->vectors, sample->count);
	GenerationData data = generation_create(store, model, spec->rows);
	Size size;
	const char *bytes;

	sample->count = model_held_out(spec, sample->count);
	sample->vectors =
		repalloc_huge(sample->vectors, Max(sample->count, 1) * sizeof(float) * spec->dims);
	bytes = model_save(model, &size);
	data.model = blob_write(store, bytes, size);
	data.error_at_training = expected_error(model, sample);
	data.trained_at = GetCurrentTimestamp();
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(context);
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
					 ceil(1.25 * wanted * spec->dims * sizeof(float) / 1024 / 1024) + 4)));
}

bool
train_generation(const Training *training)
{
	const Source *source = &training->source;
	Store *store = source->store;
	ModelSpec spec = options_model_spec(&store->meta, source->entries);
	Sample sample = {0};
	GenerationData data;

	/* Without the vectors of dead rows, the new generation must not store any either. */
	if (source->table != NULL)
		spec.quantizer = (QuantizerKind) store->meta.generations[0].quantizer;

	report_phase(training, PHASE_SAMPLE);
	if (source->entries >= MIN_TRAINING_ROWS)
	{
		int size = model_sample_size(&spec, source->budget);

		warn_if_starved(training, &spec, size);
		sample = sample_draw(source, size);
	}

	report_phase(training, PHASE_TRAIN);
	spec.rows = sample.population;
	if (sample.population >= MIN_TRAINING_ROWS)
		data = write_trained_generation(store, &spec, &sample);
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
	Pass pass;
	RunRef calibration;
	PageEdit edit;
	GenerationData *data;

	open_pass(&pass, training, 0);
	calibration = run_pass(&pass, &held_out);

	data = &store_edit_meta(store, &edit)->generations[0];
	note_calibration(data, &pass, calibration);
	data->changed = 0;
	store_finish_edit(store, &edit);
}

static void
scan_source(const void *source, RowSink sink, void *arg)
{
	source_scan(source, sink, arg);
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
