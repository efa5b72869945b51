/*
 * sample_search.c
 *	  The sample queries' neighbours, and the rows that a quantizer would leave to rerank.
 */
#include "postgres.h"

#include <float.h>

#include "port/pg_bitutils.h"

#include "kernels/select.h"
#include "model/codes.h"
#include "model/costs.h"
#include "model/products.h"
#include "training/sample_search.h"

/* A typical calibrated margin, by judgement: the standard errors within which rows are reranked. */
#define RERANK_MARGIN 2.2f

/* A neighbour with this share of the last one's key could be lost to an error. */
#define NEAR_THE_LAST 0.75f

static void
note_neighbors(SampleSearch *search, int query, const float *rows, const float *keys, int count,
			   float *scratch, int32 *positions)
{
	int dims = search->model->dims;

	select_smallest(keys, count, search->neighbors, scratch, positions);
	for (int i = 0; i < search->neighbors; i++)
		search->keys[query][i] = keys[positions[i]];
	select_smallest(keys, count, TYPICAL_K, scratch, positions);
	memcpy(search->nearest[query], positions, sizeof(int32) * TYPICAL_K);
	for (int i = 0; i < TYPICAL_K; i++)
	{
		const float *row = rows + (Size) positions[i] * dims;

		coarse_assign(search->model->coarse, row, 1, &search->lists[query][i]);
		search->nearest_keys[query][i] =
			kernels()->l2_sum(search->queries + (Size) query * dims, row, dims);
	}
}

/* So few queries that their keys take an eighth of the sample's memory, unless rows are short. */
static int
queries_at_once(int dims)
{
	return (int) pg_prevpower2_32(Min(Max(dims / 8, 8), SAMPLE_QUERIES));
}

int
sample_search_floats_for_a_row(int dims)
{
	return queries_at_once(dims) + 5;
}

static void
find_neighbors(SampleSearch *search, const float *rows, int count)
{
	bool inner_product = pretransform_is_ip(search->model->transform);
	int dims = search->model->dims;
	int at_once = queries_at_once(dims);
	float *squares = palloc_huge(sizeof(float) * count * (at_once + 2));
	float *scratch = squares + count;
	float *products = scratch + count;
	int32 *positions = palloc(sizeof(int32) * (count + SELECT_SLACK));

	search->neighbors = Min(NEIGHBORS, count);
	for (Size i = 0; i < (Size) count; i++)
		squares[i] = inner_product ? 0 : kernels()->dot_sum(rows + i * dims, rows + i * dims, dims);
	for (int query = 0; query < SAMPLE_QUERIES; query++)
	{
		float *keys = products + (Size) (query % at_once) * count;

		if (query % at_once == 0)
			products_of(search->queries + (Size) query * dims, at_once, rows, count, dims,
						inner_product ? -1 : -2, products);
		for (int i = 0; i < count; i++)
			keys[i] += squares[i];
		note_neighbors(search, query, rows, keys, count, scratch, positions);
	}
	pfree(squares);
	pfree(positions);
}

static void
rank_lists(void *arg, int query, float *scores, const int32 *lists, int count)
{
	SampleSearch *search = arg;

	for (int i = 0; i < TYPICAL_K; i++)
		search->ranks[query * TYPICAL_K + i] =
			(float) kernels()->count_at_most(scores, count, scores[search->lists[query][i]]);
}

void
residual_directions(const Model *model, float *rows, int count, float *lengths, float *tails)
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

void
sample_search_move(SampleSearch *search)
{
	const float *held_out = search->held_out;
	const Model *model = search->model;
	Size dims = model->dims;

	for (Size s = 0; s < SAMPLE_QUERIES; s++)
	{
		KeyMap unused;

		pretransform_query(model->transform, held_out + s * dims, search->queries + s * dims,
						   &unused);
		pretransform_row(model->transform, held_out + s * dims,
						 search->query_directions + s * dims);
	}
	model_reduce(model, search->queries, SAMPLE_QUERIES, search->tails);
	residual_directions(model, search->query_directions, SAMPLE_QUERIES, search->lengths, NULL);
}

void
sample_search_measure(SampleSearch *search, int count)
{
	const Model *model = search->model;
	Size dims = model->dims;
	char *rounded = palloc(SAMPLE_QUERIES * int16_vector_bytes(model->dims));
	Int16Vector points[SAMPLE_QUERIES];
	int ranked = SAMPLE_QUERIES * TYPICAL_K;

	search->queries = palloc(sizeof(float) * 2 * SAMPLE_QUERIES * dims);
	search->query_directions = search->queries + SAMPLE_QUERIES * dims;
	sample_search_move(search);
	for (int s = 0; s < SAMPLE_QUERIES; s++)
		points[s] = int16_vector_from(search->queries + s * dims, model->dims,
									  (int16 *) (rounded + s * int16_vector_bytes(model->dims)));
	find_neighbors(search, search->rows, count);
	coarse_score(model->coarse, points, SAMPLE_QUERIES, pretransform_is_ip(model->transform),
				 model->lists, rank_lists, search);
	search->rows_scanned =
		select_nth(search->ranks, ranked, ranked - ranked / 25) * search->spec->rows / model->lists;
	pfree(rounded);
}

/* The mean number of rows that a query would rerank; its own residual stands for theirs. */
static double
rows_to_rerank(const SampleSearch *search, const Quantizer *codec)
{
	Size dims = codec->dims;
	void *scratch = palloc(quantizer_scratch_bytes(codec->dims));
	QueryTable table = {.data = palloc(codec->table_bytes)};
	float *decoded = palloc(sizeof(float) * dims + codec->code_bytes);
	double total = 0;

	for (int s = 0; s < SAMPLE_QUERIES; s++)
	{
		const float *direction = search->query_directions + s * dims;
		float head = search->lengths[s];
		float error;
		int within;

		codec->ops->encode(codec, direction, (uint8 *) (decoded + dims), decoded, scratch);
		codec->ops->make_table(codec, search->queries + s * dims, &table, scratch);
		error =
			codes_error(search->model->transform, codec, &table, head * head + search->tails[s]) *
			codes_residual(head, search->tails[s]).length /
			fmaxf(kernels()->dot_sum(direction, decoded, codec->dims), 0.1f);
		within = kernels()->count_at_most(
			search->keys[s], search->neighbors,
			select_nth(search->keys[s], search->neighbors, TYPICAL_K) + RERANK_MARGIN * error);
		total += within == search->neighbors ? 2 * within : within;
	}
	pfree(scratch);
	pfree(table.data);
	pfree(decoded);
	return total / SAMPLE_QUERIES;
}

double
sample_search_cost(const SampleSearch *search, const Quantizer *codec)
{
	bool from_table = search->spec->reranks_from_table || search->spec->metric == METRIC_MAXSIM;

	return search->rows_scanned * cost_of_scoring(codec) + cost_of_table(codec) +
		   rows_to_rerank(search, codec) * cost_of_reranking(search->spec->dims, from_table);
}

/* The error of one estimate, in the units of a quantizer's.  "room" is for five vectors. */
static float
error_of_pair(const SampleSearch *search, const Quantizer *codec, Size s, int i, float *room,
			  void *scratch)
{
	const Model *model = search->model;
	Size dims = model->dims;
	float *direction =
		memcpy(room, search->rows + search->nearest[s][i] * dims, sizeof(float) * dims);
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
	base = search->tails[s] + kernels()->shift_and_scale(search->queries + s * codec->dims,
														 centroid, 1, codec->dims, apart);
	return (base + residual.square - 2 * scale * kernels()->dot_sum(apart, decoded, codec->dims) -
			search->nearest_keys[s][i]) /
		   (2 * scale * sqrtf(base) + FLT_MIN);
}

/* It is taken from the estimates that are too high for rows near the last, which decide the margin.
 */
float
sample_search_error(const SampleSearch *search, const Quantizer *codec)
{
	Size dims = search->model->dims;
	float *room = palloc(sizeof(float) * 5 * dims + quantizer_scratch_bytes(codec->dims));
	float errors[SAMPLE_QUERIES * TYPICAL_K];
	double squares = 0;
	float median;
	int count = 0;

	for (int s = 0; s < SAMPLE_QUERIES; s++)
	{
		float least = NEAR_THE_LAST * select_nth(search->nearest_keys[s], TYPICAL_K, TYPICAL_K);

		for (int i = 0; i < TYPICAL_K; i++)
			if (search->nearest[s][i] >= search->direction_count &&
				search->nearest_keys[s][i] >= least)
				errors[count++] = error_of_pair(search, codec, s, i, room, room + 5 * dims);
	}
	pfree(room);
	if (count == 0 || !kernels()->all_finite(errors, count))
		return 1;
	median = select_nth(errors, count, (count + 1) / 2);
	for (int i = 0; i < count; i++)
		squares += pow(Max(errors[i] - median, 0), 2);
	return (float) fmin(sqrt(2 * squares / count), 1);
}
