/*
 * encoder.c
 *	  Each process encodes some parts of the source, with a calibrator of its own.  The leader's
 *	  then takes in what the workers' have found.
 */
#include "postgres.h"

#include "calibration/calibration.h"
#include "storage/model_cache.h"
#include "storage/row_number.h"
#include "training/encoder.h"
#include "work/progress.h"

#define BATCH_BYTES ((Size) 512 * 1024)
#define MAX_BATCH_ROWS 512

#define CALIBRATOR_FILE(member) ((CrewFile){"calibrator", 0, member})

typedef struct PartTotal
{
	double entries;
	double error;
} PartTotal;

typedef struct EncoderJob
{
	PartTotal *totals;
	const uint64 *held_out_rows;
	const float *held_out;
	Bins bins; /* its pointers come first too */
	bool filling;
	int held_out_count;
	int leaders;
	int generation;
	SourceName source;
} EncoderJob;

typedef struct Encoder
{
	const EncoderJob *job;
	Source *source;
	Generation generation;
	const Model *model;
	Calibrator *calibrator;	  /* NULL if untrained */
	Distributor *distributor; /* NULL if only calibrating */
	uint32 calibration_queries;
	RunRef calibration;
	uint64 unreadable;
	int part;

	/* The entries that wait to be encoded. */
	int capacity;
	int count;
	SourceEntry *entries;
	uint64 *rows;
	char *attributes;
	char *addresses;
	float *vectors;
	int32 *lists;
	float *errors;
	uint8 *codes;
} Encoder;

static void
begin_calibrator(Encoder *encoder)
{
	const EncoderJob *job = encoder->job;
	Store *store = encoder->source->store;
	Size size = 0;
	char *queries = NULL;

	if (store->meta.sample_dims == store->meta.dims)
		queries = blob_read(store, &store->meta.sample, &size);
	encoder->calibration_queries = (uint32) (size / (store->meta.dims * sizeof(float)));
	encoder->calibrator = calibrator_begin(
		encoder->model,
		(HeldOut){job->held_out, job->held_out_rows, job->held_out_count, job->leaders},
		(const float *) queries, (int) encoder->calibration_queries, encoder->source->budget / 2);
	if (queries != NULL)
		pfree(queries);
}

static Encoder *
open_encoder(const EncoderJob *job, Source *source)
{
	Store *store = source->store;
	Encoder *encoder = palloc(sizeof(Encoder));
	Size vector_bytes = store->meta.dims * sizeof(float);
	Size rows = Max(Min(BATCH_BYTES / vector_bytes, MAX_BATCH_ROWS) / BLOCK_ROWS, 1) * BLOCK_ROWS;

	*encoder = (Encoder){.job = job, .source = source, .capacity = (int) rows};
	generation_open(store, job->generation, &encoder->generation);
	encoder->model = model_cache_get(store, &encoder->generation.data);
	encoder->entries = palloc(rows * sizeof(SourceEntry));
	encoder->rows = palloc(rows * sizeof(uint64));
	encoder->attributes = palloc(rows * store->fields.bytes);
	encoder->addresses = palloc(rows * encoder->generation.address_bytes);
	encoder->vectors = palloc(rows * vector_bytes);
	encoder->lists = palloc0(rows * sizeof(int32));
	encoder->errors = palloc0(rows * sizeof(float));
	encoder->codes = palloc(rows * encoder->model->code_bytes);
	if (encoder->model->trained && job->held_out_count > 0)
		begin_calibrator(encoder);
	if (job->filling)
		encoder->distributor = distribute_begin(&job->bins, source->crew, &encoder->generation);
	return encoder;
}

static void
encode_batch(Encoder *encoder)
{
	const Model *model = encoder->model;
	PartTotal *total = &encoder->job->totals[encoder->part];
	int count = encoder->count;

	if (count == 0)
		return;
	model_encode(model, encoder->vectors, count, encoder->lists, encoder->codes, encoder->errors);
	if (encoder->calibrator != NULL)
		calibrator_add(encoder->calibrator, encoder->vectors, encoder->rows, encoder->lists,
					   encoder->codes, encoder->errors, count);
	for (Size i = 0; i < (Size) count; i++)
	{
		if (encoder->distributor != NULL)
			distribute_add(encoder->distributor, encoder->part, encoder->lists[i],
						   encoder->codes + i * model->code_bytes, &encoder->entries[i]);
		total->error += encoder->errors[i];
	}
	total->entries += count;
	crew_count(encoder->source->crew, count);
	encoder->count = 0;
}

/* A row whose value cannot be read keeps an entry somewhere, until VACUUM removes it. */
static void
take_unreadable(Encoder *encoder, const SourceEntry *entry)
{
	const Model *model = encoder->model;

	if (encoder->distributor != NULL)
		distribute_add(encoder->distributor, encoder->part,
					   (int) (encoder->unreadable++ % model->lists),
					   memset(encoder->codes, 0, model->code_bytes), entry);
}

static void
take_entry(void *arg, const SourceEntry *entry)
{
	Encoder *encoder = arg;
	Size dims = encoder->model->dims;
	Size attribute_bytes = encoder->source->store->fields.bytes;
	Size address_bytes = encoder->generation.address_bytes;
	Size at = encoder->count;
	SourceEntry *copy = &encoder->entries[at];

	if (entry->vector == NULL)
	{
		take_unreadable(encoder, entry);
		return;
	}
	*copy = (SourceEntry){.row = entry->row, .list = entry->list};
	copy->attributes =
		memcpy(encoder->attributes + at * attribute_bytes, entry->attributes, attribute_bytes);
	copy->vector = memcpy(encoder->vectors + at * dims, entry->vector, dims * sizeof(float));
	if (encoder->job->bins.addressed)
		copy->address =
			memcpy(encoder->addresses + at * address_bytes, entry->address, address_bytes);
	encoder->rows[at] = row_number(&entry->row);
	if (++encoder->count == encoder->capacity)
		encode_batch(encoder);
}

static void
encode_part(void *state, int part)
{
	Encoder *encoder = state;

	encoder->part = part;
	source_scan(encoder->source, part, take_entry, encoder);
	encode_batch(encoder);
	if (encoder->source->spool_parts > 0 && encoder->generation.data.vector_bytes > 0)
	{
		SpoolPart spool = source_spool(encoder->source, part);

		spool_delete(&spool);
	}
}

static void *
begin_worker(Crew *crew, const void *argument)
{
	const EncoderJob *job = argument;

	return open_encoder(job, source_open(crew, &job->source));
}

static void
end_worker(void *state)
{
	Encoder *encoder = state;
	Crew *crew = encoder->source->crew;

	if (encoder->distributor != NULL)
		distribute_end(encoder->distributor);
	if (encoder->calibrator != NULL)
	{
		BufFile *file = crew_create_file(crew, CALIBRATOR_FILE(crew_member(crew)));

		calibrator_export(encoder->calibrator, file);
		BufFileClose(file);
	}
	source_close(encoder->source);
}

CREW_JOB(batchivf_encode_job, EncoderJob, 3 + BINS_POINTERS, begin_worker, encode_part, end_worker);

/* Fitting the calibration is the leader's work, so it does that while the workers start to pack. */
static void
write_calibration(void *arg)
{
	Encoder *encoder = arg;
	Crew *crew = encoder->source->crew;
	Size size;
	char *bytes;

	if (encoder->calibrator == NULL)
		return;
	for (int member = 1; member < crew_size(crew); member++)
	{
		BufFile *file = crew_open_file(crew, CALIBRATOR_FILE(member));

		if (file == NULL)
			continue;
		calibrator_merge(encoder->calibrator, file);
		BufFileClose(file);
		crew_delete_file(crew, CALIBRATOR_FILE(member));
	}
	bytes = calibrator_finish(encoder->calibrator, &size);
	encoder->calibration = blob_write(encoder->source->store, bytes, size);
}

EncodedPass
encoder_run(const Source *source, int generation, const Sample *held_out, Bins *bins)
{
	Size lists = source->store->meta.generations[generation].lists;
	EncodedPass pass = {.counts = bins != NULL ? palloc(lists * sizeof(uint64)) : NULL};
	MemoryContext caller = enter_new_context("batchivf encoder");
	int parts = source_parts(source);
	EncoderJob job = {.totals = crew_alloc(source->crew, parts * sizeof(PartTotal)),
					  .held_out_rows = held_out->rows,
					  .held_out = held_out->vectors,
					  .bins = bins != NULL ? *bins : (Bins){0},
					  .filling = bins != NULL,
					  .held_out_count = held_out->count,
					  .leaders = held_out->leaders,
					  .generation = generation,
					  .source = source_name(source)};
	Encoder *encoder;

	progress_phase(source->store->index, PHASE_ENCODE, (int64) source->entries);
	encoder = open_encoder(&job, unconstify(Source *, source));
	crew_run(source->crew, &batchivf_encode_job, &job, encoder, parts);
	if (bins != NULL)
	{
		distribute_end(encoder->distributor);
		distribute_write(source, bins, pass.counts, write_calibration, encoder);
	}
	else
		write_calibration(encoder);
	pass.calibration = encoder->calibration;
	pass.calibration_queries = encoder->calibration_queries;
	for (int part = 0; part < parts; part++)
	{
		pass.entries += job.totals[part].entries;
		pass.error += job.totals[part].error;
	}
	crew_free(source->crew, job.totals);
	leave_context(caller);
	return pass;
}
