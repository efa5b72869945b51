/*
 * model_training.c
 *	  Training a model, anew or from an older one: how many lists, and on how many rows.
 */
#include "postgres.h"

#include "kernels/kernels.h"
#include "training/coding.h"
#include "training/model_training.h"
#include "training/sample_search.h"

#define SAMPLE_ROWS_FOR_A_LIST 64
#define SAMPLE_ROWS_AT_LEAST 8192
#define MOST_HELD_OUT 512

/* Room for tiles and other small things, while training. */
#define TRAINING_OVERHEAD ((Size) 3 * 1024 * 1024)

/* Judgements: a regrouping keeps one list in so many, and a quantizer that is this much worse. */
#define FEWEST_KEPT 3
#define MOST_MISFIT 1.15

/* The most lists, up to "lists", that a coarse quantizer can have. */
static int
allowed_lists(double lists, int dims)
{
	int most = (int) Min(MAX_LISTS, MaxAllocSize / 2 / (sizeof(float) * dims));
	int count = (int) Max(1, Min(lists, most));

	return count > ONE_LEVEL_LISTS ? count / KERNEL_ROWS * KERNEL_ROWS : count;
}

/* From 2 to 4 times the root of the rows, by judgement: opening a short list outweighs its scan. */
int
model_planned_lists(const ModelSpec *spec)
{
	double root = sqrt(spec->rows);
	double lists = Min(Max(2 * root, Min(spec->rows / 256, 4 * root)), spec->rows / 128);

	if (spec->lists > 0)
		lists = Min(spec->lists, spec->rows / 8);
	return allowed_lists(lists, spec->dims);
}

/*
 * In training, a list takes the memory of a row and a half, and needs two rows to train on.  A row
 * also has its place in k-means, or later in the choice of a coding.
 */
int
model_sample_size(const ModelSpec *spec, Size budget)
{
	Size row_bytes =
		sizeof(float) * (spec->dims + Max(10, sample_search_floats_for_a_row(spec->dims)));
	Size overhead = Max(TRAINING_OVERHEAD, budget / 32);
	double room = (double) (budget - Min(budget, overhead)) / (double) row_bytes;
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
transform_rows(const Model *model, float *rows, int count)
{
	for (Size i = 0; i < (Size) count; i++)
		pretransform_row(model->transform, rows + i * model->dims, rows + i * model->dims);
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
	transform_rows(model, rows, count);
	model->coarse = coarse_train(rows, count, spec->dims, model->lists, spec->crew);
	if (spec->quantizer != QUANTIZER_FLAT)
		coding_choose(model, spec, sample, rows, count);
	return model;
}

/* Is a newly chosen coding worth coding every row again?  "rows" were not trained on. */
static bool
is_clearly_better(const Model *fresh, const Model *old, const float *rows, int count)
{
	int bytes = old->codec->code_bytes;

	return fresh->quantizer != old->quantizer ||
		   abs(fresh->codec->code_bytes - bytes) * 5 > bytes ||
		   coding_misfit(old, rows, count) > MOST_MISFIT * coding_misfit(fresh, rows, count) + 1e-3;
}

/* Lists are regrouped in the whole space.  Those that stay get their centroids back exactly. */
static CoarseQuantizer *
in_space_of(const Model *old, CoarseQuantizer *whole, const int32 *origins)
{
	CoarseQuantizer *coarse;

	if (old->reduction == NULL)
		return whole;
	coarse = coarse_reduce(whole, old->reduction);
	for (int list = 0; list < coarse_lists(coarse); list++)
		if (origins[list] >= 0)
			coarse_copy_centroid(coarse, list, old->coarse, origins[list]);
	return coarse;
}

Model *
model_regroup(const Model *old, const ModelSpec *spec, float *sample, int sample_size,
			  const ListState *states, Regrouping *regrouping)
{
	Model *model = memcpy(palloc(sizeof(Model)), old, sizeof(Model));
	bool *merged = palloc(old->lists);
	int held_out = model_held_out(spec, sample_size);
	float *rows = sample + (Size) held_out * spec->dims;
	int count = sample_size - held_out;
	int tested = Min(count / 2, MOST_HELD_OUT);
	Model fresh;

	model->lists = allowed_lists(Min(model_planned_lists(spec), count / 2), spec->dims);
	regrouping->lists = model->lists;
	regrouping->merged = coarse_choose_merges(states, old->lists, model->lists, merged);
	if ((old->lists - regrouping->merged) * FEWEST_KEPT < model->lists)
		return NULL;

	transform_rows(model, rows, count);
	fresh = *model;
	fresh.reduction = NULL;
	fresh.coded_dims = fresh.dims;
	fresh.coarse = coarse_regroup(old->reduction != NULL ? coarse_lift(old->coarse, old->reduction)
														 : old->coarse,
								  states, merged, rows, count, regrouping, spec->crew);
	model->coarse = in_space_of(old, fresh.coarse, regrouping->origins);
	if (model->codec == NULL)
		return model;
	count -= tested;
	coding_choose(&fresh, spec, sample, rows, count);
	regrouping->new_codes =
		is_clearly_better(&fresh, model, rows + (Size) count * spec->dims, tested);
	if (regrouping->new_codes)
	{
		*model = fresh;
		memset(regrouping->origins, -1, sizeof(int32) * model->lists);
	}
	return model;
}
