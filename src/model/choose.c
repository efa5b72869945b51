/*
 * choose.c
 *	  Training the quantizer that was asked for, or the one that will search fastest.
 *
 * Short codes scan faster, but their errors put more rows in doubt, and each
 * of those must be reranked.  A few held-out rows stand in for queries: their
 * neighbours show how many rows a search will scan, and how many lie within a
 * candidate's error of the tenth.  The costs are constants, not timings, so
 * that the same table always gives the same index.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"

#include "kernels/select.h"
#include "model/choose.h"
#include "model/codes.h"
#include "model/products.h"
#include "model/router.h"

#define SCOUTS 64
StaticAssertDecl(SCOUTS <= MIN_TRAINING_ROWS / 4, "scouts are held-out rows");

#define NEIGHBORS 256
#define TYPICAL_K 10

/* Rows within this many standard errors of the k-th are reranked. */
#define DOUBT 2.2f

/* Nanoseconds on a current core, in a large batch. */
#define ROW_COST 1.0
#define LOOKUP_COST 0.032 /* for a byte of code */
#define PANEL_COST 0.04	  /* for a pair of dimensions */
#define TABLE_COST 0.4	  /* for a byte */
#define RERANK_COST 550.0
#define RERANK_DIMENSION_COST 0.6
#define TABLE_RERANK_FACTOR 6

/* Finer codes than the usual must leave the index this small, vectors aside, as a share of them. */
#define LARGEST_BESIDE_VECTORS 0.27
#define LARGEST_ALONE 0.37
#define ROW_ID_BYTES 6
#define FIXED_PAGES 12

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

typedef struct Survey
{
	const Model *model;
	const ModelSpec *spec;
	float *scouts; /* as queries */
	int neighbors;
	float keys[SCOUTS][NEIGHBORS];
	int32 lists[SCOUTS][TYPICAL_K];
	float ranks[SCOUTS * TYPICAL_K];
	double rows_scanned;

	/* The directions of the residuals of the training rows, and of the scouts. */
	const float *directions;
	int direction_count;
	float *scout_directions;
	double lengths[SCOUTS];
} Survey;

static void
note_neighbors(Survey *survey, int scout, const float *rows, const float *keys, int count,
			   float *scratch, int32 *positions)
{
	int dims = survey->model->dims;

	select_smallest(keys, count, survey->neighbors, scratch, positions);
	for (int i = 0; i < survey->neighbors; i++)
		survey->keys[scout][i] = keys[positions[i]];
	select_smallest(keys, count, TYPICAL_K, scratch, positions);
	for (int i = 0; i < TYPICAL_K; i++)
		router_assign(survey->model->router, rows + (Size) positions[i] * dims, 1,
					  &survey->lists[scout][i]);
}

/* Their keys take at most an eighth of the sample's memory, unless its rows are very short. */
static int
scouts_at_once(int dims)
{
	return (int) pg_prevpower2_32(Min(Max(dims / 8, 8), SCOUTS));
}

static void
find_neighbors(Survey *survey, const float *rows, int count)
{
	bool by_product = frame_by_product(survey->model->frame);
	int dims = survey->model->dims;
	int at_once = scouts_at_once(dims);
	float *squares =
		MemoryContextAllocHuge(CurrentMemoryContext, sizeof(float) * count * (at_once + 2));
	float *scratch = squares + count;
	float *products = scratch + count;
	int32 *positions = palloc(sizeof(int32) * (count + SELECT_SLACK));

	survey->neighbors = Min(NEIGHBORS, count);
	for (Size i = 0; i < (Size) count; i++)
		squares[i] = by_product ? 0 : kernels()->dot_sum(rows + i * dims, rows + i * dims, dims);
	for (int scout = 0; scout < SCOUTS; scout++)
	{
		float *keys = products + (Size) (scout % at_once) * count;

		if (scout % at_once == 0)
			products_of(survey->scouts + (Size) scout * dims, at_once, rows, count, dims,
						by_product ? -1 : -2, products);
		for (int i = 0; i < count; i++)
			keys[i] += squares[i];
		note_neighbors(survey, scout, rows, keys, count, scratch, positions);
	}
	pfree(squares);
	pfree(positions);
}

static void
rank_lists(void *arg, int scout, float *scores, const int32 *lists, int count)
{
	Survey *survey = arg;

	for (int i = 0; i < TYPICAL_K; i++)
		survey->ranks[scout * TYPICAL_K + i] =
			(float) kernels()->count_at_most(scores, count, scores[survey->lists[scout][i]]);
}

/* Replace rows by the directions of their residuals; "lengths" may be NULL. */
static void
take_directions(const Model *model, float *rows, int count, double *lengths)
{
	int32 *lists = palloc(sizeof(int32) * count);
	float *centroid = palloc(sizeof(float) * model->dims);

	router_assign(model->router, rows, count, lists);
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
survey_rows(Survey *survey, const float *held_out, const float *rows, int count)
{
	const Model *model = survey->model;
	Size dims = model->dims;
	char *wholes = palloc(SCOUTS * point_bytes(model->dims));
	Point points[SCOUTS];
	int ranked = SCOUTS * TYPICAL_K;

	survey->scouts = palloc(sizeof(float) * 2 * SCOUTS * dims);
	survey->scout_directions = survey->scouts + SCOUTS * dims;
	for (int s = 0; s < SCOUTS; s++)
	{
		float *scout = survey->scouts + s * dims;
		KeyMap unused;

		frame_query(model->frame, held_out + s * dims, scout, &unused);
		frame_row(model->frame, held_out + s * dims, survey->scout_directions + s * dims);
		points[s] =
			point_from(scout, model->dims, (int16 *) (wholes + s * point_bytes(model->dims)));
	}
	take_directions(model, survey->scout_directions, SCOUTS, survey->lengths);
	find_neighbors(survey, rows, count);
	router_route(model->router, points, SCOUTS, frame_by_product(model->frame), model->lists,
				 rank_lists, survey);
	survey->rows_scanned =
		select_nth(survey->ranks, ranked, ranked - ranked / 25) * survey->spec->rows / model->lists;
	pfree(wholes);
}

/* A scout's own residual stands for those of its neighbours. */
static double
rows_in_doubt(const Survey *survey, const Quantizer *coder)
{
	Size dims = coder->dims;
	void *scratch = palloc(quantizer_scratch_bytes(coder->dims));
	Table table = {.data = palloc(coder->table_bytes)};
	float *decoded = palloc(sizeof(float) * dims + coder->code_bytes);
	double total = 0;

	for (int s = 0; s < SCOUTS; s++)
	{
		const float *direction = survey->scout_directions + s * dims;
		float length = (float) survey->lengths[s];
		float error;
		int within;

		coder->ops->encode(coder, direction, (uint8 *) (decoded + dims), decoded, scratch);
		coder->ops->make_table(coder, survey->scouts + s * dims, &table, scratch);
		error = codes_error(survey->model->frame, coder, &table, length * length) * length /
				fmaxf(kernels()->dot_sum(direction, decoded, coder->dims), 0.1f);
		within = kernels()->count_at_most(
			survey->keys[s], survey->neighbors,
			select_nth(survey->keys[s], survey->neighbors, TYPICAL_K) + DOUBT * error);
		total += within == survey->neighbors ? 2 * within : within;
	}
	pfree(scratch);
	pfree(table.data);
	pfree(decoded);
	return total / SCOUTS;
}

static double
search_cost(const Survey *survey, const Quantizer *coder)
{
	double row = ROW_COST + coder->pairs * (coder->ops->expand ? PANEL_COST : LOOKUP_COST);
	double rerank = RERANK_COST + RERANK_DIMENSION_COST * coder->dims;

	if (survey->spec->reranks_from_table || survey->spec->metric == METRIC_MAXSIM)
		rerank *= TABLE_RERANK_FACTOR;
	return survey->rows_scanned * row + TABLE_COST * (double) coder->table_bytes +
		   rows_in_doubt(survey, coder) * rerank;
}

/* A list wastes half a page and half a block. */
static bool
is_small_enough(const Survey *survey, const Quantizer *coder)
{
	const ModelSpec *spec = survey->spec;
	double entry = (double) coder->code_bytes + TERMS_BYTES + ROW_ID_BYTES;
	double list = BLCKSZ / 2.0 + entry * BLOCK_ROWS / 2 + (double) point_bytes(spec->dims);
	double bytes = entry + (survey->model->lists * list + FIXED_PAGES * BLCKSZ) / spec->rows;

	return bytes / spec->dims / spec->element_bytes <=
		   (spec->reranks_from_table ? LARGEST_ALONE : LARGEST_BESIDE_VECTORS);
}

static Quantizer *
train(const Survey *survey, QuantizerKind kind, double width)
{
	return quantizer_train(kind, survey->directions, survey->direction_count, survey->model->dims,
						   survey->spec->subvectors, width);
}

/* Coarser codes are tried while they pay; failing those, finer ones, which must pay well. */
static Quantizer *
cheapest(const Survey *survey)
{
	int count = (int) lengthof(candidates) - (survey->spec->quantizer == QUANTIZER_AUTO ? 0 : 1);
	Quantizer *best = train(survey, QUANTIZER_PQ4, candidates[USUAL_CANDIDATE].width);
	const Quantizer *usual = best;
	double best_cost = search_cost(survey, best);

	for (int step = -1; step <= 1 && best == usual; step += 2)
	{
		for (int c = USUAL_CANDIDATE + step; c >= 0 && c < count; c += step)
		{
			Quantizer *coder = train(survey, candidates[c].kind, candidates[c].width);
			double cost = search_cost(survey, coder);

			if (step > 0 && !is_small_enough(survey, coder))
				break;
			if (cost < (step < 0 ? 0.95 : 0.8) * best_cost)
			{
				best = coder;
				best_cost = cost;
			}
			else if (step < 0)
				break;
		}
	}
	return best;
}

Quantizer *
choose_quantizer(const Model *model, const ModelSpec *spec, const float *held_out, float *rows,
				 int count)
{
	QuantizerKind kind = spec->quantizer == QUANTIZER_AUTO ? QUANTIZER_PQ4 : spec->quantizer;
	bool open = kind == QUANTIZER_PQ4 && spec->subvectors == 0;
	Survey *survey = palloc(sizeof(Survey));
	int used = Min(count, kind == QUANTIZER_PQ8 ? 8192 : 2048);

	*survey = (Survey){.model = model, .spec = spec, .directions = rows, .direction_count = used};
	if (open)
		survey_rows(survey, held_out, rows, count);
	take_directions(model, rows, used, NULL);
	return open ? cheapest(survey) : train(survey, kind, PQ8_WIDTH);
}
