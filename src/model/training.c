/*
 * training.c
 *	  Training a model: how many lists it gets, and which quantizer.
 *
 * Under "auto" the quantizer is the one that will search fastest.  Short codes
 * scan faster, but their errors leave more rows to rerank.  A few held-out rows
 * stand in for queries: their neighbours show how many rows a search will scan,
 * and how many lie within a quantizer's error of the tenth.  The costs are
 * constants, not timings, so that the same table always gives the same index.
 */
#include "postgres.h"

#include <float.h>

#include "port/pg_bitutils.h"

#include "kernels/select.h"
#include "model/codes.h"
#include "model/costs.h"
#include "model/products.h"

#define SAMPLE_ROWS_FOR_A_LIST 64
#define SAMPLE_ROWS_AT_LEAST 8192
#define MOST_HELD_OUT 512

/* Room for tiles and other small things, while training. */
#define TRAINING_OVERHEAD ((Size) 3 * 1024 * 1024)

#define SAMPLE_QUERIES 64
StaticAssertDecl(SAMPLE_QUERIES <= MIN_TRAINING_ROWS / 4, "scouts are held-out rows");

#define NEIGHBORS 256
#define TYPICAL_K 10

/* A typical calibrated margin, by judgement: the standard errors within which rows are reranked. */
#define RERANK_MARGIN 2.2f

/* Size limits for finer codes: the index without its vectors, as a share of their size. */
#define LARGEST_BESIDE_VECTORS 0.27
#define LARGEST_ALONE 0.37
#define ROW_ID_BYTES 6
#define KEY_BYTES 32 /* in both copies of an entry */
#define FIXED_PAGES 12

/* Judgements: a regrouping keeps one list in so many, and a quantizer that is this much worse. */
#define FEWEST_KEPT 3
#define MOST_MISFIT 1.15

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

typedef struct Workload
{
	const Model *model;
	const ModelSpec *spec;
	float *queries; /* transformed */
	int neighbors;
	float keys[SAMPLE_QUERIES][NEIGHBORS];
	int32 lists[SAMPLE_QUERIES][TYPICAL_K];
	float ranks[SAMPLE_QUERIES * TYPICAL_K];
	double rows_scanned;

	/* The directions of the residuals of the training rows, and of the sample queries. */
	const float *directions;
	int direction_count;
	float *query_directions;
	double lengths[SAMPLE_QUERIES];
} Workload;

static void
note_neighbors(Workload *workload, int query, const float *rows, const float *keys, int count,
			   float *scratch, int32 *positions)
{
	int dims = workload->model->dims;

	select_smallest(keys, count, workload->neighbors, scratch, positions);
	for (int i = 0; i < workload->neighbors; i++)
		workload->keys[query][i] = keys[positions[i]];
	select_smallest(keys, count, TYPICAL_K, scratch, positions);
	for (int i = 0; i < TYPICAL_K; i++)
		coarse_assign(workload->model->coarse, rows + (Size) positions[i] * dims, 1,
					  &workload->lists[query][i]);
}

/* So few queries that their keys take an eighth of the sample's memory, unless rows are short. */
static int
queries_at_once(int dims)
{
	return (int) pg_prevpower2_32(Min(Max(dims / 8, 8), SAMPLE_QUERIES));
}

static void
find_neighbors(Workload *workload, const float *rows, int count)
{
	bool inner_product = pretransform_is_ip(workload->model->transform);
	int dims = workload->model->dims;
	int at_once = queries_at_once(dims);
	float *squares = palloc_huge(sizeof(float) * count * (at_once + 2));
	float *scratch = squares + count;
	float *products = scratch + count;
	int32 *positions = palloc(sizeof(int32) * (count + SELECT_SLACK));

	workload->neighbors = Min(NEIGHBORS, count);
	for (Size i = 0; i < (Size) count; i++)
		squares[i] = inner_product ? 0 : kernels()->dot_sum(rows + i * dims, rows + i * dims, dims);
	for (int query = 0; query < SAMPLE_QUERIES; query++)
	{
		float *keys = products + (Size) (query % at_once) * count;

		if (query % at_once == 0)
			products_of(workload->queries + (Size) query * dims, at_once, rows, count, dims,
						inner_product ? -1 : -2, products);
		for (int i = 0; i < count; i++)
			keys[i] += squares[i];
		note_neighbors(workload, query, rows, keys, count, scratch, positions);
	}
	pfree(squares);
	pfree(positions);
}

static void
rank_lists(void *arg, int query, float *scores, const int32 *lists, int count)
{
	Workload *workload = arg;

	for (int i = 0; i < TYPICAL_K; i++)
		workload->ranks[query * TYPICAL_K + i] =
			(float) kernels()->count_at_most(scores, count, scores[workload->lists[query][i]]);
}

/* Replace rows by the directions of their residuals; "lengths" may be NULL. */
static void
take_directions(const Model *model, float *rows, int count, double *lengths)
{
	int32 *lists = palloc(sizeof(int32) * count);
	float *centroid = palloc(sizeof(float) * model->dims);

	coarse_assign(model->coarse, rows, count, lists);
	for (int i = 0; i < count; i++)
	{
		double length = codes_direction(model, rows + (Size) i * model->dims, lists[i], centroid);

		if (lengths != NULL)
			lengths[i] = length;
	}
	pfree(lists);
	pfree(centroid);
}

static void
measure_workload(Workload *workload, const float *held_out, const float *rows, int count)
{
	const Model *model = workload->model;
	Size dims = model->dims;
	char *rounded = palloc(SAMPLE_QUERIES * int16_vector_bytes(model->dims));
	Int16Vector points[SAMPLE_QUERIES];
	int ranked = SAMPLE_QUERIES * TYPICAL_K;

	workload->queries = palloc(sizeof(float) * 2 * SAMPLE_QUERIES * dims);
	workload->query_directions = workload->queries + SAMPLE_QUERIES * dims;
	for (int s = 0; s < SAMPLE_QUERIES; s++)
	{
		float *query = workload->queries + s * dims;
		KeyMap unused;

		pretransform_query(model->transform, held_out + s * dims, query, &unused);
		pretransform_row(model->transform, held_out + s * dims,
						 workload->query_directions + s * dims);
		points[s] = int16_vector_from(query, model->dims,
									  (int16 *) (rounded + s * int16_vector_bytes(model->dims)));
	}
	take_directions(model, workload->query_directions, SAMPLE_QUERIES, workload->lengths);
	find_neighbors(workload, rows, count);
	coarse_score(model->coarse, points, SAMPLE_QUERIES, pretransform_is_ip(model->transform),
				 model->lists, rank_lists, workload);
	workload->rows_scanned = select_nth(workload->ranks, ranked, ranked - ranked / 25) *
							 workload->spec->rows / model->lists;
	pfree(rounded);
}

/* The mean number of rows that a query would rerank; its own residual stands for theirs. */
static double
rows_to_rerank(const Workload *workload, const Quantizer *codec)
{
	Size dims = codec->dims;
	void *scratch = palloc(quantizer_scratch_bytes(codec->dims));
	QueryTable table = {.data = palloc(codec->table_bytes)};
	float *decoded = palloc(sizeof(float) * dims + codec->code_bytes);
	double total = 0;

	for (int s = 0; s < SAMPLE_QUERIES; s++)
	{
		const float *direction = workload->query_directions + s * dims;
		float length = (float) workload->lengths[s];
		float error;
		int within;

		codec->ops->encode(codec, direction, (uint8 *) (decoded + dims), decoded, scratch);
		codec->ops->make_table(codec, workload->queries + s * dims, &table, scratch);
		error = codes_error(workload->model->transform, codec, &table, length * length) * length /
				fmaxf(kernels()->dot_sum(direction, decoded, codec->dims), 0.1f);
		within = kernels()->count_at_most(
			workload->keys[s], workload->neighbors,
			select_nth(workload->keys[s], workload->neighbors, TYPICAL_K) + RERANK_MARGIN * error);
		total += within == workload->neighbors ? 2 * within : within;
	}
	pfree(scratch);
	pfree(table.data);
	pfree(decoded);
	return total / SAMPLE_QUERIES;
}

static double
search_cost(const Workload *workload, const Quantizer *codec)
{
	bool from_table = workload->spec->reranks_from_table || workload->spec->metric == METRIC_MAXSIM;

	return workload->rows_scanned * cost_of_scoring(codec) + cost_of_table(codec) +
		   rows_to_rerank(workload, codec) * cost_of_reranking(codec->dims, from_table);
}

/* Would the index be within its size limit?  A list wastes half a page and half a block. */
static bool
is_small_enough(const Workload *workload, const Quantizer *codec)
{
	const ModelSpec *spec = workload->spec;
	double entry = (double) codec->code_bytes + TERMS_BYTES + ROW_ID_BYTES;
	double list = BLCKSZ / 2.0 + entry * BLOCK_ROWS / 2 + (double) int16_vector_bytes(spec->dims);
	double bytes = entry + (workload->model->lists * list + FIXED_PAGES * BLCKSZ) / spec->rows;

	if (spec->keyed)
		bytes += entry + KEY_BYTES;
	return bytes / spec->dims / spec->element_bytes <=
		   (spec->reranks_from_table ? LARGEST_ALONE : LARGEST_BESIDE_VECTORS);
}

static Quantizer *
train(const Workload *workload, QuantizerKind kind, double width)
{
	return quantizer_train(kind, workload->directions, workload->direction_count,
						   workload->model->dims, workload->spec->subvectors, width);
}

/* Try coarser codes while each saves 5%; if none does, finer ones, which must save 20%. */
static Quantizer *
cheapest(const Workload *workload)
{
	int count = (int) lengthof(candidates) - (workload->spec->quantizer == QUANTIZER_AUTO ? 0 : 1);
	Quantizer *best = train(workload, QUANTIZER_PQ4, candidates[USUAL_CANDIDATE].width);
	const Quantizer *usual = best;
	double best_cost = search_cost(workload, best);

	for (int step = -1; step <= 1 && best == usual; step += 2)
	{
		for (int c = USUAL_CANDIDATE + step; c >= 0 && c < count; c += step)
		{
			Quantizer *codec = train(workload, candidates[c].kind, candidates[c].width);
			double cost = search_cost(workload, codec);

			if (step > 0 && !is_small_enough(workload, codec))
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

/* The rows are transformed, and are overwritten.  The held-out rows are as given. */
static Quantizer *
choose_quantizer(const Model *model, const ModelSpec *spec, const float *held_out, float *rows,
				 int count)
{
	QuantizerKind kind = spec->quantizer == QUANTIZER_AUTO ? QUANTIZER_PQ4 : spec->quantizer;
	bool open = kind == QUANTIZER_PQ4 && spec->subvectors == 0;
	Workload *workload = palloc(sizeof(Workload));
	int used = Min(count, kind == QUANTIZER_PQ8 ? 8192 : 2048);

	*workload =
		(Workload){.model = model, .spec = spec, .directions = rows, .direction_count = used};
	if (open)
		measure_workload(workload, held_out, rows, count);
	take_directions(model, rows, used, NULL);
	return open ? cheapest(workload) : train(workload, kind, PQ8_WIDTH);
}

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
 * also has its place in k-means, or later its keys in find_neighbors.
 */
int
model_sample_size(const ModelSpec *spec, Size budget)
{
	Size row_bytes = sizeof(float) * (spec->dims + Max(10, queries_at_once(spec->dims) + 5));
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
		model_set_codec(model, choose_quantizer(model, spec, sample, rows, count));
	return model;
}

/* The mean share of a direction that its code misses. */
static double
misfit(const Quantizer *codec, const float *directions, int count)
{
	int dims = codec->dims;
	void *scratch = palloc(quantizer_scratch_bytes(dims));
	float *decoded = palloc(sizeof(float) * dims + codec->code_bytes);
	double missed = 0;

	for (int i = 0; i < count; i++, directions += dims)
	{
		codec->ops->encode(codec, directions, (uint8 *) (decoded + dims), decoded, scratch);
		missed += 1 - pow(kernels()->dot_sum(directions, decoded, dims), 2) /
						  fmaxf(kernels()->dot_sum(decoded, decoded, dims), FLT_MIN);
	}
	return missed / count;
}

/* Is a newly chosen quantizer worth coding every row again?  "rows" were not trained on. */
static bool
is_clearly_better(const Model *model, const Quantizer *fresh, float *rows, int count)
{
	const Quantizer *old = model->codec;

	if (fresh->kind != old->kind || abs(fresh->code_bytes - old->code_bytes) * 5 > old->code_bytes)
		return true;
	take_directions(model, rows, count, NULL);
	return misfit(old, rows, count) > MOST_MISFIT * misfit(fresh, rows, count) + 1e-3;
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
	Quantizer *fresh;

	model->lists = allowed_lists(Min(model_planned_lists(spec), count / 2), spec->dims);
	regrouping->lists = model->lists;
	regrouping->merged = coarse_choose_merges(states, old->lists, model->lists, merged);
	if ((old->lists - regrouping->merged) * FEWEST_KEPT < model->lists)
		return NULL;

	transform_rows(model, rows, count);
	model->coarse =
		coarse_regroup(old->coarse, states, merged, rows, count, regrouping, spec->crew);
	if (model->codec == NULL)
		return model;
	count -= tested;
	fresh = choose_quantizer(model, spec, sample, rows, count);
	regrouping->new_codes =
		is_clearly_better(model, fresh, rows + (Size) count * spec->dims, tested);
	if (regrouping->new_codes)
	{
		model_set_codec(model, fresh);
		memset(regrouping->origins, -1, sizeof(int32) * model->lists);
	}
	return model;
}
