/*
 * coding.c
 *	  Choosing the space and the quantizer that will search fastest.
 *
 * Short codes scan faster, but their errors leave more rows to rerank.  A few held-out rows stand
 * in for queries: their neighbours show how many rows a search will scan, and how many lie within
 * a quantizer's error of the tenth.  A reduced space codes the same rows better with fewer bytes,
 * but adds the error of the tails that it drops.  The costs are constants, not timings, so that the
 * same table always gives the same index.
 */
#include "postgres.h"

#include <float.h>

#include "port/pg_bitutils.h"

#include "kernels/select.h"
#include "model/codes.h"
#include "model/coding.h"
#include "model/costs.h"
#include "model/products.h"

#define SAMPLE_QUERIES 64
StaticAssertDecl(SAMPLE_QUERIES <= MIN_TRAINING_ROWS / 4, "scouts are held-out rows");

#define NEIGHBORS 256
#define TYPICAL_K 10

/* A typical calibrated margin, by judgement: the standard errors within which rows are reranked. */
#define RERANK_MARGIN 2.2f

/* A neighbour with this share of the last one's key could be lost to an error. */
#define NEAR_THE_LAST 0.75f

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

typedef struct Workload
{
	const Model *model;
	const ModelSpec *spec;
	float *queries; /* transformed, and in the model's space */
	float tails[SAMPLE_QUERIES];
	int neighbors;
	float keys[SAMPLE_QUERIES][NEIGHBORS];
	float nearest_keys[SAMPLE_QUERIES][TYPICAL_K]; /* under L2 */
	int32 nearest[SAMPLE_QUERIES][TYPICAL_K];	   /* among the training rows */
	int32 lists[SAMPLE_QUERIES][TYPICAL_K];
	float ranks[SAMPLE_QUERIES * TYPICAL_K];
	double rows_scanned;

	/* The directions of the sample queries' residuals, and their lengths. */
	float *query_directions;
	float lengths[SAMPLE_QUERIES];

	/* The training rows, of which the first so many give way to their residuals' directions. */
	float *rows;
	int direction_count;
	const float *held_out; /* as given */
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
	memcpy(workload->nearest[query], positions, sizeof(int32) * TYPICAL_K);
	for (int i = 0; i < TYPICAL_K; i++)
	{
		const float *row = rows + (Size) positions[i] * dims;

		coarse_assign(workload->model->coarse, row, 1, &workload->lists[query][i]);
		workload->nearest_keys[query][i] =
			kernels()->l2_sum(workload->queries + (Size) query * dims, row, dims);
	}
}

/* So few queries that their keys take an eighth of the sample's memory, unless rows are short. */
static int
queries_at_once(int dims)
{
	return (int) pg_prevpower2_32(Min(Max(dims / 8, 8), SAMPLE_QUERIES));
}

int
coding_floats_for_a_row(int dims)
{
	return queries_at_once(dims) + 5;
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

/*
 * Replace transformed rows by the directions of their residuals, in the model's space.  Their
 * lengths there, and their tails, may be left out.
 */
static void
take_directions(const Model *model, float *rows, int count, float *lengths, float *tails)
{
	int32 *lists = palloc((sizeof(int32) + sizeof(float)) * count);
	float *centroid = palloc(sizeof(float) * model->coded_dims);

	model_reduce(model, rows, count, tails != NULL ? tails : (float *) (lists + count));
	coarse_assign(model->coarse, rows, count, lists);
	for (int i = 0; i < count; i++)
	{
		double length =
			codes_direction(model, rows + (Size) i * model->coded_dims, lists[i], centroid);

		if (lengths != NULL)
			lengths[i] = (float) length;
	}
	pfree(lists);
	pfree(centroid);
}

static void
prepare_queries(Workload *workload)
{
	const float *held_out = workload->held_out;
	const Model *model = workload->model;
	Size dims = model->dims;

	for (Size s = 0; s < SAMPLE_QUERIES; s++)
	{
		KeyMap unused;

		pretransform_query(model->transform, held_out + s * dims, workload->queries + s * dims,
						   &unused);
		pretransform_row(model->transform, held_out + s * dims,
						 workload->query_directions + s * dims);
	}
	model_reduce(model, workload->queries, SAMPLE_QUERIES, workload->tails);
	take_directions(model, workload->query_directions, SAMPLE_QUERIES, workload->lengths, NULL);
}

/* In the whole space. */
static void
measure_workload(Workload *workload, int count)
{
	const Model *model = workload->model;
	Size dims = model->dims;
	char *rounded = palloc(SAMPLE_QUERIES * int16_vector_bytes(model->dims));
	Int16Vector points[SAMPLE_QUERIES];
	int ranked = SAMPLE_QUERIES * TYPICAL_K;

	workload->queries = palloc(sizeof(float) * 2 * SAMPLE_QUERIES * dims);
	workload->query_directions = workload->queries + SAMPLE_QUERIES * dims;
	prepare_queries(workload);
	for (int s = 0; s < SAMPLE_QUERIES; s++)
		points[s] = int16_vector_from(workload->queries + s * dims, model->dims,
									  (int16 *) (rounded + s * int16_vector_bytes(model->dims)));
	find_neighbors(workload, workload->rows, count);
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
		float head = workload->lengths[s];
		float error;
		int within;

		codec->ops->encode(codec, direction, (uint8 *) (decoded + dims), decoded, scratch);
		codec->ops->make_table(codec, workload->queries + s * dims, &table, scratch);
		error = codes_error(workload->model->transform, codec, &table,
							head * head + workload->tails[s]) *
				codes_residual(head, workload->tails[s]).length /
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
		   rows_to_rerank(workload, codec) * cost_of_reranking(workload->spec->dims, from_table);
}

/* Would the index be within its size limit?  A list wastes half a page and half a block. */
static bool
is_small_enough(const Workload *workload, const Quantizer *codec)
{
	const ModelSpec *spec = workload->spec;
	double entry = (double) codec->code_bytes + TERMS_BYTES + ROW_ID_BYTES;
	double list = BLCKSZ / 2.0 + entry * BLOCK_ROWS / 2 + (double) int16_vector_bytes(codec->dims);
	double bytes = entry + (workload->model->lists * list + FIXED_PAGES * BLCKSZ) / spec->rows;

	if (spec->keyed)
		bytes += entry + KEY_BYTES;
	return bytes / spec->dims / spec->element_bytes <=
		   (spec->reranks_from_table ? LARGEST_ALONE : LARGEST_BESIDE_VECTORS);
}

/* The error of one estimate, in the units of a quantizer's.  "room" is for five vectors. */
static float
error_of_pair(const Workload *workload, const Quantizer *codec, Size s, int i, float *room,
			  void *scratch)
{
	const Model *model = workload->model;
	Size dims = model->dims;
	float *direction =
		memcpy(room, workload->rows + workload->nearest[s][i] * dims, sizeof(float) * dims);
	float *centroid = room + dims;
	float *apart = room + 2 * dims;
	float *decoded = room + 3 * dims;
	Residual residual;
	float tail;
	float base;
	float scale;
	int32 list;

	model_reduce(model, direction, 1, &tail);
	coarse_assign(model->coarse, direction, 1, &list);
	residual = codes_residual((float) codes_direction(model, direction, list, centroid), tail);
	codec->ops->encode(codec, direction, (uint8 *) (room + 4 * dims), decoded, scratch);
	scale = residual.length / fmaxf(kernels()->dot_sum(direction, decoded, codec->dims), 0.1f);
	base = workload->tails[s] + kernels()->shift_and_scale(workload->queries + s * codec->dims,
														   centroid, 1, codec->dims, apart);
	return (base + residual.square - 2 * scale * kernels()->dot_sum(apart, decoded, codec->dims) -
			workload->nearest_keys[s][i]) /
		   (2 * scale * sqrtf(base) + FLT_MIN);
}

/*
 * A quantizer's error between the sample queries and their neighbours, tails and all.  It is taken
 * from the estimates that are too high for rows near the last, since those decide the margin.
 */
static float
error_near_queries(const Workload *workload, const Quantizer *codec)
{
	Size dims = workload->model->dims;
	float *room = palloc(sizeof(float) * 5 * dims + quantizer_scratch_bytes(codec->dims));
	float errors[SAMPLE_QUERIES * TYPICAL_K];
	double squares = 0;
	float median;
	int count = 0;

	for (int s = 0; s < SAMPLE_QUERIES; s++)
	{
		float least = NEAR_THE_LAST * select_nth(workload->nearest_keys[s], TYPICAL_K, TYPICAL_K);

		for (int i = 0; i < TYPICAL_K; i++)
			if (workload->nearest[s][i] >= workload->direction_count &&
				workload->nearest_keys[s][i] >= least)
				errors[count++] = error_of_pair(workload, codec, s, i, room, room + 5 * dims);
	}
	pfree(room);
	if (count == 0 || !kernels()->all_finite(errors, count))
		return 1;
	median = select_nth(errors, count, (count + 1) / 2);
	for (int i = 0; i < count; i++)
		squares += pow(Max(errors[i] - median, 0), 2);
	return (float) fmin(sqrt(2 * squares / count), 1);
}

static Quantizer *
train(const Workload *workload, QuantizerKind kind, double width)
{
	return quantizer_train(kind, workload->rows, workload->direction_count, workload->model->dims,
						   workload->spec->subvectors, width);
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

/* A whole number of a code's 4-byte words. */
static Quantizer *
train_reduced(const Workload *workload, int subvectors)
{
	int dims = workload->model->coded_dims;
	Quantizer *codec = quantizer_train(QUANTIZER_PQ4, workload->rows, workload->direction_count,
									   dims, Min(Max(subvectors / 8 * 8, 8), dims), 0);

	codec->error = fmaxf(codec->error, error_near_queries(workload, codec));
	return codec;
}

/* Start from so many subvectors, and try coarser codes while each saves 10%. */
static Quantizer *
cheapest_reduced(const Workload *workload, int subvectors)
{
	Quantizer *best = train_reduced(workload, subvectors);

	for (;;)
	{
		Quantizer *codec = train_reduced(workload, best->subvectors * 3 / 4);

		if (!(search_cost(workload, codec) < 0.9 * search_cost(workload, best)))
			return best;
		best = codec;
	}
}

/* How many axes are worth finding, and fit in memory twice. */
static int
axes_to_find(const ModelSpec *spec, int count)
{
	double affordable = (double) count * coding_floats_for_a_row(spec->dims) / 2 / spec->dims;
	int most = Min(Max(spec->dims / 2, Min(spec->dims, FEW_AXES)),
				   Min(MOST_AXES, count / ROWS_FOR_AN_AXIS));

	if (!spec->may_reduce || spec->dims < 2 * KERNEL_ROWS || count < 2 * CODEBOOK_ROWS ||
		(spec->metric != METRIC_L2 && spec->metric != METRIC_COSINE))
		return 0;
	return (int) Min(most, affordable) / KERNEL_ROWS * KERNEL_ROWS;
}

/* What a query costs under a model, for comparing spaces. */
static double
cost_in_space(const Workload *workload)
{
	const Model *model = workload->model;
	Quantizer codec = *model->codec;

	if (model->reduction == NULL)
		codec.error = fmaxf(codec.error, error_near_queries(workload, &codec));
	return search_cost(workload, &codec) +
		   ROUTE_COST * model->coded_dims *
			   (Min(model->lists, ONE_LEVEL_LISTS) + (model->reduction != NULL ? model->dims : 0));
}

/* Train a quantizer for a model that was just moved, on the rows that follow the directions. */
static void
train_in_space(Workload *workload, Model *model, int subvectors)
{
	Size length = (Size) workload->direction_count * model->dims;

	workload->model = model;
	prepare_queries(workload);
	memcpy(workload->rows, workload->rows + length, sizeof(float) * length);
	take_directions(model, workload->rows, workload->direction_count, NULL, NULL);
	model_set_codec(model, cheapest_reduced(workload, subvectors));
}

/* Try all the axes, and then ever fewer with codes as long, while searching gets cheaper. */
static void
try_reduced_spaces(Model *model, Workload *workload, const float *axes, int kept)
{
	const CoarseQuantizer *whole = model->coarse;
	double least = cost_in_space(workload);
	int subvectors = workload->spec->reranks_from_table ? kept : (int) (kept / REDUCED_WIDTH);

	for (; kept > 0; kept = kept * 3 / 4 / KERNEL_ROWS * KERNEL_ROWS)
	{
		Model reduced = *model;
		double cost;

		reduced.coded_dims = kept;
		reduced.reduction = reduction_create(axes, kept, model->dims);
		reduced.coarse = coarse_reduce(whole, reduced.reduction);
		train_in_space(workload, &reduced, subvectors);
		cost = cost_in_space(workload);
		workload->model = model;
		if (cost >= least)
			return;
		*model = reduced;
		least = cost;
		subvectors = model->codec->subvectors;
	}
}

/* Choose the quantizer's width, and the space. */
static void
choose_freely(Model *model, Workload *workload, int count)
{
	int axis_count = axes_to_find(workload->spec, count);
	float *axes = NULL;

	measure_workload(workload, count);
	if (axis_count > 0)
		axes = axes_principal(workload->rows,
							  Min(Max(AXES_ROWS, ROWS_FOR_AN_AXIS * axis_count), count),
							  model->dims, axis_count, LEAST_SHARE_HELD);
	take_directions(model, workload->rows, workload->direction_count, NULL, NULL);
	model_set_codec(model, cheapest(workload));
	if (axes == NULL)
		return;
	try_reduced_spaces(model, workload, axes, axis_count);
	pfree(axes);
}

void
coding_choose(Model *model, const ModelSpec *spec, const float *held_out, float *rows, int count)
{
	QuantizerKind kind = spec->quantizer == QUANTIZER_AUTO ? QUANTIZER_PQ4 : spec->quantizer;
	Workload *workload = palloc(sizeof(Workload));
	int used = Min(count, kind == QUANTIZER_PQ8 ? PQ8_CODEBOOK_ROWS : CODEBOOK_ROWS);

	*workload = (Workload){
		.model = model, .spec = spec, .rows = rows, .direction_count = used, .held_out = held_out};
	if (kind == QUANTIZER_PQ4 && spec->subvectors == 0)
		choose_freely(model, workload, count);
	else
	{
		take_directions(model, rows, used, NULL, NULL);
		model_set_codec(model, train(workload, kind, PQ8_WIDTH));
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

		take_directions(model, memcpy(direction, rows + i * dims, sizeof(float) * dims), 1, &head,
						&tail);
		codec->ops->encode(codec, direction, (uint8 *) (decoded + dims), decoded, scratch);
		missed += 1 - pow(kernels()->dot_sum(direction, decoded, codec->dims), 2) /
						  fmaxf(kernels()->dot_sum(decoded, decoded, codec->dims), FLT_MIN) *
						  (1 - tail / (head * head + tail + FLT_MIN));
	}
	return missed / count;
}
