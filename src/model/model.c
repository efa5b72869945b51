/*
 * model.c
 *	  A model's stored form.
 */
#include "postgres.h"

#include "model/model.h"

#define PLAIN_VERSION 1
#define REDUCED_VERSION 2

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

	*model = (Model){.metric = metric,
					 .dims = dims,
					 .quantizer = QUANTIZER_FLAT,
					 .lists = 1,
					 .coded_dims = dims};
	return model;
}

void
model_set_codec(Model *model, Quantizer *codec)
{
	model->quantizer = codec->kind;
	model->codec = codec;
	model->code_bytes = TERMS_BYTES + (int) TYPEALIGN(4, codec->code_bytes);
}

void
model_reduce(const Model *model, float *vectors, int count, float *tails)
{
	if (model->reduction != NULL)
		reduction_apply(model->reduction, vectors, count, tails);
	else
		memset(tails, 0, sizeof(float) * count);
}

Int16Vector
model_point(const Model *model, const float *reduced, float tail, int16 *elements)
{
	Int16Vector point = int16_vector_from(reduced, model->coded_dims, elements);

	point.square += tail;
	return point;
}

char *
model_save(const Model *model, Size *size)
{
	StoredModel stored = {model->reduction != NULL ? REDUCED_VERSION : PLAIN_VERSION, model->metric,
						  model->dims, model->quantizer};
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
		if (model->metric == METRIC_L1)
			blob_put(&blob, &model->transform->l1_ratio, sizeof(float));
		if (model->reduction != NULL)
			reduction_save(model->reduction, &blob);
		coarse_save(model->coarse, &blob);
	}
	if (model->codec != NULL)
		quantizer_save(model->codec, &blob);
	return blob_seal(&blob, size);
}

Size
model_centroids_offset(int dims)
{
	return sizeof(StoredModel) + sizeof(float) * dims;
}

Model *
model_load(const char *bytes, Size size, bool lasting)
{
	BlobReader reader = blob_open(bytes, size);
	StoredModel stored;
	Model *model;

	reader.lasting = lasting;
	blob_get(&reader, &stored, sizeof(stored));
	if (stored.version < PLAIN_VERSION || stored.version > REDUCED_VERSION ||
		stored.metric < METRIC_L2 || stored.metric > LAST_METRIC || stored.lists < 0 ||
		stored.lists > MAX_LISTS || stored.dims < (stored.lists > 0) ||
		stored.dims > MAX_DIMENSIONS)
		return NULL;
	model = model_untrained(stored.metric, stored.dims);
	if (stored.lists == 0)
		return model;

	model->trained = true;
	model->lists = stored.lists;
	model->transform = palloc(sizeof(PreTransform));
	*model->transform = (PreTransform){stored.metric, stored.dims, stored.scale,
									   blob_get_copy(&reader, sizeof(float) * stored.dims)};
	if (stored.metric == METRIC_L1)
		blob_get(&reader, &model->transform->l1_ratio, sizeof(float));
	if (stored.version == REDUCED_VERSION)
	{
		model->reduction = reduction_load(&reader, stored.dims);
		model->coded_dims = model->reduction->kept;
	}
	model->coarse = coarse_load(&reader, stored.lists, model->coded_dims);
	if (stored.quantizer != QUANTIZER_FLAT)
		model_set_codec(model, quantizer_load(&reader, stored.quantizer, model->coded_dims));
	return reader.damaged || reader.left > 0 ? NULL : model;
}
