/*
 * model.c
 *	  Planning, training and storing a model.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "model/choose.h"
#include "model/codes.h"
#include "model/kmeans.h"

#define MODEL_VERSION 1

#define SAMPLE_ROWS_FOR_A_LIST 64
#define SAMPLE_ROWS_AT_LEAST 8192
#define MOST_HELD_OUT 512

/* Room for tiles and other small things, while training. */
#define TRAINING_OVERHEAD ((Size) 3 * 1024 * 1024)

typedef struct StoredModel
{
	int32 version;
	int32 metric;
	int32 dims;
	int32 quantizer;
	int32 lists; /* 0 if untrained */
	float scale;
} StoredModel;

StaticAssertDecl(sizeof(StoredModel) == 24, "StoredModel is stored");

Model *
model_untrained(Metric metric, int dims)
{
	Model *model = palloc(sizeof(Model));

	*model = (Model){.metric = metric, .dims = dims, .quantizer = QUANTIZER_FLAT, .lists = 1};
	return model;
}

/* The most lists, up to "lists", that a router can have. */
static int
allowed_lists(double lists, int dims)
{
	int most = (int) Min(MAX_LISTS, MaxAllocSize / 2 / (sizeof(float) * dims));
	int count = (int) Max(1, Min(lists, most));

	return count > ONE_LEVEL_LISTS ? count / KERNEL_ROWS * KERNEL_ROWS : count;
}

/* Short lists cost more to open than to scan; long ones are worth the routing that splits them. */
int
model_planned_lists(const ModelSpec *spec)
{
	double root = sqrt(spec->rows);
	double lists = Min(Max(2 * root, Min(spec->rows / 256, 4 * root)), spec->rows / 128);

	if (spec->lists > 0)
		lists = Min(spec->lists, spec->rows / 8);
	return allowed_lists(lists, spec->dims);
}

/* A list costs a row and a half while training, and needs two rows to train on. */
int
model_sample_size(const ModelSpec *spec, Size budget)
{
	Size row_bytes = sizeof(float) * spec->dims + 10 * sizeof(int32);
	double room = (double) (budget - Min(budget, TRAINING_OVERHEAD)) / (double) row_bytes;
	double lists = Min(model_planned_lists(spec), room / 3.5);
	double wanted = Max(SAMPLE_ROWS_AT_LEAST, lists * SAMPLE_ROWS_FOR_A_LIST) + MOST_HELD_OUT;

	return (int) Max(MIN_TRAINING_ROWS, Min(wanted, room - 1.5 * lists));
}

int
model_held_out(const ModelSpec *spec, int sample_size)
{
	return Min(MOST_HELD_OUT, sample_size / 4);
}

static void
adopt_codec(Model *model, Quantizer *codec)
{
	model->quantizer = codec->kind;
	model->codec = codec;
	model->subvectors = codec->subvectors;
	model->code_bytes = TERMS_BYTES + (int) TYPEALIGN(4, codec->code_bytes);
}

Model *
model_train(const ModelSpec *spec, float *sample, int sample_size)
{
	Model *model = model_untrained(spec->metric, spec->dims);
	int held_out = model_held_out(spec, sample_size);
	float *rows = sample + (Size) held_out * spec->dims;
	int count = sample_size - held_out;

	model->trained = true;
	model->lists = allowed_lists(Min(model_planned_lists(spec), count / 2), spec->dims);
	model->transform = pretransform_fit(spec->metric, spec->dims, rows, count);
	for (Size i = 0; i < (Size) count; i++)
		pretransform_row(model->transform, rows + i * spec->dims, rows + i * spec->dims);
	model->coarse = kmeans_train(rows, count, spec->dims, model->lists);
	if (spec->quantizer != QUANTIZER_FLAT)
		adopt_codec(model, choose_quantizer(model, spec, sample, rows, count));
	return model;
}

char *
model_save(const Model *model, Size *size)
{
	StoredModel stored = {MODEL_VERSION, model->metric, model->dims, model->quantizer};
	StringInfoData blob;

	if (model->trained)
	{
		stored.lists = model->lists;
		stored.scale = model->transform->scale;
	}
	initStringInfo(&blob);
	blob_put(&blob, &stored, sizeof(stored));
	if (model->trained)
	{
		blob_put(&blob, model->transform->center, sizeof(float) * model->dims);
		coarse_save(model->coarse, &blob);
	}
	if (model->codec != NULL)
		quantizer_save(model->codec, &blob);
	return blob_seal(&blob, size);
}

Model *
model_load(const char *bytes, Size size)
{
	BlobReader reader = blob_open(bytes, size);
	StoredModel stored;
	Model *model;

	blob_get(&reader, &stored, sizeof(stored));
	if (stored.version != MODEL_VERSION || stored.metric < METRIC_L2 ||
		stored.metric > METRIC_MAXSIM || stored.lists < 0 || stored.lists > MAX_LISTS ||
		stored.dims < (stored.lists > 0) || stored.dims > MAX_DIMENSIONS)
		return NULL;
	model = model_untrained(stored.metric, stored.dims);
	if (stored.lists == 0)
		return model;

	model->trained = true;
	model->lists = stored.lists;
	model->transform = palloc(sizeof(PreTransform));
	*model->transform = (PreTransform){stored.metric, stored.dims, stored.scale,
									   blob_get_copy(&reader, sizeof(float) * stored.dims)};
	model->coarse = coarse_load(&reader, stored.lists, stored.dims);
	if (stored.quantizer != QUANTIZER_FLAT)
		adopt_codec(model, quantizer_load(&reader, stored.quantizer, stored.dims));
	return reader.damaged || reader.left > 0 ? NULL : model;
}
