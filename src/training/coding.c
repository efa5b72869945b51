/*
 * coding.c
 *	  Choosing the space and the quantizer that will search fastest.
 *
 * Short codes scan faster, but their errors leave more rows to rerank.  A reduced space codes the
 * same rows better with fewer bytes, but adds the error of the tails that it drops.  The costs are
 * constants, not timings, so that the same table always gives the same index.
 */
#include "postgres.h"

#include <float.h>

#include "model/codes.h"
#include "model/costs.h"
#include "training/coding.h"
#include "training/sample_search.h"

/* Size limits for finer codes: the index without its vectors, as a share of their size. */
#define LARGEST_BESIDE_VECTORS 0.27
#define LARGEST_ALONE 0.37
#define ROW_ID_BYTES 6
#define KEY_BYTES 32 /* in both copies of an entry */
#define FIXED_PAGES 12

/* The rows that a quantizer is trained on. */
#define CODEBOOK_ROWS 2048
#define PQ8_CODEBOOK_ROWS 8192

/* The rows that principal axes are found from, and the least for each axis. */
#define AXES_ROWS 4096
#define ROWS_FOR_AN_AXIS 8

/* Half the dimensions are tried, or more while projecting is cheap, since rotating helps too. */
#define FEW_AXES 192
#define MOST_AXES 768

/* Axes that hold less of the rows than this are not tried: a judgement. */
#define LEAST_SHARE_HELD 0.85

typedef struct Candidate
{
	QuantizerKind kind;
	double width; /* dimensions in a subvector */
} Candidate;

/* From coarse to fine. */
static const Candidate candidates[] = {{QUANTIZER_PQ4, 6}, {QUANTIZER_PQ4, 4}, {QUANTIZER_PQ4, 3},
									   {QUANTIZER_PQ4, 2}, {QUANTIZER_PQ4, 1}, {QUANTIZER_SQ8, 1}};

#define USUAL_CANDIDATE 3
#define PQ8_WIDTH 4

/* In a reduced space every dimension counts, so the first codes to be tried are finer. */
#define REDUCED_WIDTH 1.5

/* Would the index be within its size limit?  A list wastes half a page and half a block. */
static bool
is_small_enough(const SampleSearch *search, const Quantizer *codec)
{
	const ModelSpec *spec = search->spec;
	double entry = (double) codec->code_bytes + TERMS_BYTES + ROW_ID_BYTES;
	double list = BLCKSZ / 2.0 + entry * BLOCK_ROWS / 2 + (double) int16_vector_bytes(codec->dims);
	double bytes = entry + (search->model->lists * list + FIXED_PAGES * BLCKSZ) / spec->rows;

	if (spec->keyed)
		bytes += entry + KEY_BYTES;
	return bytes / spec->dims / spec->element_bytes <=
		   (spec->reranks_from_table ? LARGEST_ALONE : LARGEST_BESIDE_VECTORS);
}

static Quantizer *
train(const SampleSearch *search, QuantizerKind kind, double width)
{
	return quantizer_train(kind, search->rows, search->direction_count, search->model->dims,
						   search->spec->subvectors, width);
}

/* Try coarser codes while each saves 5%; if none does, finer ones, which must save 20%. */
static Quantizer *
cheapest(const SampleSearch *search)
{
	int count = (int) lengthof(candidates) - (search->spec->quantizer == QUANTIZER_AUTO ? 0 : 1);
	Quantizer *best = train(search, QUANTIZER_PQ4, candidates[USUAL_CANDIDATE].width);
	const Quantizer *usual = best;
	double best_cost = sample_search_cost(search, best);

	for (int step = -1; step <= 1 && best == usual; step += 2)
	{
		for (int c = USUAL_CANDIDATE + step; c >= 0 && c < count; c += step)
		{
			Quantizer *codec = train(search, candidates[c].kind, candidates[c].width);
			double cost = sample_search_cost(search, codec);

			if (step > 0 && !is_small_enough(search, codec))
				break;
			if (cost < (step < 0 ? 0.95 : 0.8) * best_cost)
			{
				best = codec;
				best_cost = cost;
			}
			else if (step < 0)
				break;
		}
	}
	return best;
}

/* A whole number of a code's 4-byte words. */
static Quantizer *
train_reduced(const SampleSearch *search, int subvectors)
{
	int dims = search->model->coded_dims;
	Quantizer *codec = quantizer_train(QUANTIZER_PQ4, search->rows, search->direction_count, dims,
									   Min(Max(subvectors / 8 * 8, 8), dims), 0);

	codec->error = fmaxf(codec->error, sample_search_error(search, codec));
	return codec;
}

/* Start from so many subvectors, and try coarser codes while each saves 10%. */
static Quantizer *
cheapest_reduced(const SampleSearch *search, int subvectors)
{
	Quantizer *best = train_reduced(search, subvectors);

	for (;;)
	{
		Quantizer *codec = train_reduced(search, best->subvectors * 3 / 4);

		if (!(sample_search_cost(search, codec) < 0.9 * sample_search_cost(search, best)))
			return best;
		best = codec;
	}
}

/* How many axes are worth finding, and fit in memory twice. */
static int
axes_to_find(const ModelSpec *spec, int count)
{
	double affordable =
		(double) count * sample_search_floats_for_a_row(spec->dims) / 2 / spec->dims;
	int most = Min(Max(spec->dims / 2, Min(spec->dims, FEW_AXES)),
				   Min(MOST_AXES, count / ROWS_FOR_AN_AXIS));

	if (!spec->may_reduce || spec->dims < 2 * KERNEL_ROWS || count < 2 * CODEBOOK_ROWS ||
		(spec->metric != METRIC_L2 && spec->metric != METRIC_COSINE))
		return 0;
	return (int) Min(most, affordable) / KERNEL_ROWS * KERNEL_ROWS;
}

/* What a query costs under a model, for comparing spaces. */
static double
cost_in_space(const SampleSearch *search)
{
	const Model *model = search->model;
	Quantizer codec = *model->codec;

	if (model->reduction == NULL)
		codec.error = fmaxf(codec.error, sample_search_error(search, &codec));
	return sample_search_cost(search, &codec) +
		   ROUTE_COST * model->coded_dims *
			   (Min(model->lists, ONE_LEVEL_LISTS) + (model->reduction != NULL ? model->dims : 0));
}

/* Train a quantizer for a model that was just moved, on the rows that follow the directions. */
static void
train_in_space(SampleSearch *search, Model *model, int subvectors)
{
	Size length = (Size) search->direction_count * model->dims;

	search->model = model;
	sample_search_move(search);
	memcpy(search->rows, search->rows + length, sizeof(float) * length);
	residual_directions(model, search->rows, search->direction_count, NULL, NULL);
	model_set_codec(model, cheapest_reduced(search, subvectors));
}

/* Try all the axes, and then ever fewer with codes as long, while searching gets cheaper. */
static void
try_reduced_spaces(Model *model, SampleSearch *search, const float *axes, int kept)
{
	const CoarseQuantizer *whole = model->coarse;
	double least = cost_in_space(search);
	int subvectors = search->spec->reranks_from_table ? kept : (int) (kept / REDUCED_WIDTH);

	for (; kept > 0; kept = kept * 3 / 4 / KERNEL_ROWS * KERNEL_ROWS)
	{
		Model reduced = *model;
		double cost;

		reduced.coded_dims = kept;
		reduced.reduction = reduction_create(axes, kept, model->dims);
		reduced.coarse = coarse_reduce(whole, reduced.reduction);
		train_in_space(search, &reduced, subvectors);
		cost = cost_in_space(search);
		search->model = model;
		if (cost >= least)
			return;
		*model = reduced;
		least = cost;
		subvectors = model->codec->subvectors;
	}
}

/* Choose the quantizer's width, and the space. */
static void
choose_freely(Model *model, SampleSearch *search, int count)
{
	int axis_count = axes_to_find(search->spec, count);
	float *axes = NULL;

	sample_search_measure(search, count);
	if (axis_count > 0)
		axes =
			axes_principal(search->rows, Min(Max(AXES_ROWS, ROWS_FOR_AN_AXIS * axis_count), count),
						   model->dims, axis_count, LEAST_SHARE_HELD);
	residual_directions(model, search->rows, search->direction_count, NULL, NULL);
	model_set_codec(model, cheapest(search));
	if (axes == NULL)
		return;
	try_reduced_spaces(model, search, axes, axis_count);
	pfree(axes);
}

void
coding_choose(Model *model, const ModelSpec *spec, const float *held_out, float *rows, int count)
{
	QuantizerKind kind = spec->quantizer == QUANTIZER_AUTO ? QUANTIZER_PQ4 : spec->quantizer;
	SampleSearch *search = palloc(sizeof(SampleSearch));
	int used = Min(count, kind == QUANTIZER_PQ8 ? PQ8_CODEBOOK_ROWS : CODEBOOK_ROWS);

	*search = (SampleSearch){
		.model = model, .spec = spec, .rows = rows, .direction_count = used, .held_out = held_out};
	if (kind == QUANTIZER_PQ4 && spec->subvectors == 0)
		choose_freely(model, search, count);
	else
	{
		residual_directions(model, rows, used, NULL, NULL);
		model_set_codec(model, train(search, kind, PQ8_WIDTH));
	}
}

double
coding_misfit(const Model *model, const float *rows, int count)
{
	const Quantizer *codec = model->codec;
	Size dims = model->dims;
	void *scratch = palloc(quantizer_scratch_bytes(codec->dims));
	float *direction = palloc(sizeof(float) * 2 * dims + codec->code_bytes);
	float *decoded = direction + dims;
	double missed = 0;

	for (Size i = 0; i < (Size) count; i++)
	{
		float head;
		float tail;

		residual_directions(model, memcpy(direction, rows + i * dims, sizeof(float) * dims), 1,
							&head, &tail);
		codec->ops->encode(codec, direction, (uint8 *) (decoded + dims), decoded, scratch);
		missed += 1 - pow(kernels()->dot_sum(direction, decoded, codec->dims), 2) /
						  fmaxf(kernels()->dot_sum(decoded, decoded, codec->dims), FLT_MIN) *
						  (1 - tail / (head * head + tail + FLT_MIN));
	}
	return missed / count;
}
