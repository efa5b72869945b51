/*
 * calibrator.c
 *	  Finding the true neighbours of sample queries as the rows stream past,
 *	  and noting how a search would see each of them.
 */
#include "postgres.h"

#include "kernels/select.h"
#include "model/codes.h"
#include "model/fit.h"

/* Neighbours kept for a sample.  Recall at large k varies little, so few samples keep many. */
#define SHALLOW_NEIGHBORS 128
#define DEEP_NEIGHBORS 1200
#define DEEP_SAMPLES 80

#define FEWEST_SAMPLES 64
#define TILE_ROWS 256
#define TILE_BLOCKS (TILE_ROWS / BLOCK_ROWS)
#define NO_ROW PG_UINT64_MAX

/* What rounding a row may add to its score, as a share of the squares involved. */
#define ROUNDING_SLACK 1e-4f

/* A sample query's state while the rows stream past. */
typedef struct SampleScan
{
	uint64 own_row;
	QueryTable table;
	float limit; /* only a key below this is of interest */
} SampleScan;

struct Calibrator
{
	MemoryContext context;
	const Model *model;
	int held_out_count;
	int count;
	SampleQuery *samples;
	SampleScan *scans;
	float *queries; /* transformed */
	Int16Vector *points;

	double *list_squares;
	double *list_sizes;
	float *radii;

	/* The tile: the rows that are being compared with the samples now. */
	MemoryContext tile_context;
	int tile_rows;
	float *tile; /* transformed */
	const uint64 *ids;
	const int32 *lists;
	uint8 *blocks[TILE_BLOCKS];
	int16 *panels[TILE_BLOCKS];
	const void *opened[TILE_BLOCKS];

	float *keys;
	int32 *positions;
	float *scratch;
};

static int
wanted_by(const SampleQuery *sample)
{
	return sample->deep ? DEEP_NEIGHBORS : SHALLOW_NEIGHBORS;
}

static int
capacity_of(const SampleQuery *sample)
{
	return wanted_by(sample) * 3 / 2;
}

static void
add_samples(Calibrator *calibrator, const float *vectors, const uint64 *ids, int count)
{
	const Model *model = calibrator->model;
	void *scratch = palloc(quantizer_scratch_bytes(model->dims));

	for (int i = 0; i < count; i++)
	{
		SampleQuery *sample = &calibrator->samples[calibrator->count];
		SampleScan *scan = &calibrator->scans[calibrator->count];
		float *query = calibrator->queries + (Size) calibrator->count * model->dims;
		KeyMap unused;

		if (!pretransform_query(model->transform, vectors + (Size) i * model->dims, query, &unused))
			continue;
		*sample = (SampleQuery){.deep = i < Min(DEEP_SAMPLES, Max(count / 4, 16))};
		sample->neighbors = palloc(sizeof(TrueNeighbor) * capacity_of(sample));
		*scan = (SampleScan){.own_row = ids ? ids[i] : NO_ROW, .limit = INFINITY};
		calibrator->points[calibrator->count] =
			int16_vector_from(query, model->dims, palloc(int16_vector_bytes(model->dims)));
		if (model->codec != NULL)
		{
			scan->table.data = palloc(model->codec->table_bytes);
			model->codec->ops->make_table(model->codec, query, &scan->table, scratch);
		}
		calibrator->count++;
	}
	pfree(scratch);
}

static void
allocate_workspace(Calibrator *calibrator)
{
	const Model *model = calibrator->model;
	int most = DEEP_NEIGHBORS * 3 / 2;

	calibrator->list_squares = palloc0(sizeof(double) * model->lists);
	calibrator->list_sizes = palloc0(sizeof(double) * model->lists);
	calibrator->tile_rows = model->dims > 2048 ? BLOCK_ROWS : TILE_ROWS;
	calibrator->tile = palloc(sizeof(float) * calibrator->tile_rows * model->dims);
	calibrator->tile_context =
		AllocSetContextCreate(calibrator->context, "batchivf tile", ALLOCSET_DEFAULT_SIZES);
	calibrator->keys = palloc(sizeof(float) * most);
	calibrator->scratch = palloc(sizeof(float) * most);
	calibrator->positions = palloc(sizeof(int32) * (most + SELECT_SLACK));
	for (int b = 0; model->codec != NULL && b < calibrator->tile_rows / BLOCK_ROWS; b++)
	{
		calibrator->blocks[b] = palloc0((Size) BLOCK_ROWS * model->code_bytes);
		calibrator->panels[b] = palloc(codes_panel_bytes(model));
	}
}

Calibrator *
calibrator_begin(const Model *model, const float *held_out, const uint64 *ids, int held_out_count,
				 const float *queries, int query_count, Size budget)
{
	MemoryContext caller = enter_new_context("batchivf calibration");
	Calibrator *calibrator = palloc0(sizeof(Calibrator));
	Size each = (Size) 14 * model->dims + (Size) 20 * 1024;
	int most = (int) Min(MAX_CALIBRATION_QUERIES, budget / each / (query_count > 0 ? 2 : 1));
	int count;

	held_out_count = Min(held_out_count, Max(most, FEWEST_SAMPLES));
	query_count = Min(query_count, Max(most, FEWEST_SAMPLES));
	count = held_out_count + query_count;
	calibrator->context = CurrentMemoryContext;
	calibrator->model = model;
	calibrator->samples = palloc(sizeof(SampleQuery) * count);
	calibrator->scans = palloc(sizeof(SampleScan) * count);
	calibrator->queries = palloc(sizeof(float) * count * model->dims);
	calibrator->points = palloc(sizeof(Int16Vector) * count);
	add_samples(calibrator, held_out, ids, held_out_count);
	calibrator->held_out_count = calibrator->count;
	add_samples(calibrator, queries, NULL, query_count);
	allocate_workspace(calibrator);
	MemoryContextSwitchTo(caller);
	return calibrator;
}

/* Keep only a sample's nearest neighbours, and lower its limit to the furthest of them. */
static void
trim_neighbors(Calibrator *calibrator, int t)
{
	SampleQuery *sample = &calibrator->samples[t];
	float limit = -INFINITY;

	if (sample->count <= wanted_by(sample))
		return;
	for (int i = 0; i < sample->count; i++)
		calibrator->keys[i] = sample->neighbors[i].key;
	select_smallest(calibrator->keys, sample->count, wanted_by(sample), calibrator->scratch,
					calibrator->positions);
	sample->count = wanted_by(sample);
	for (int i = 0; i < sample->count; i++)
	{
		sample->neighbors[i] = sample->neighbors[calibrator->positions[i]];
		limit = Max(limit, sample->neighbors[i].key);
	}
	calibrator->scans[t].limit = limit;
}

static float
true_key(const Calibrator *calibrator, int t, int row)
{
	int dims = calibrator->model->dims;
	const float *query = calibrator->queries + (Size) t * dims;
	const float *vector = calibrator->tile + (Size) row * dims;

	if (pretransform_is_ip(calibrator->model->transform))
		return -kernels()->dot_sum(query, vector, dims);
	return kernels()->l2_sum(query, vector, dims);
}

static void
estimate_block(const Calibrator *calibrator, int t, int block, float *estimates)
{
	const QueryTable *table = &calibrator->scans[t].table;
	Lane lane = codes_lane(calibrator->model, table, 0, 0, 0);
	const void *data = table->data;
	uint32 hits;

	codes_score(calibrator->model, calibrator->blocks[block], calibrator->opened[block], &data,
				&lane, 1, estimates, &hits);
}

/*
 * Collect sample t's neighbours in the tile, given its int16 scores.  Their estimates lack
 * the list's score, and their errors hold only the row's scale, until complete_sample.
 */
static void
collect_neighbors(void *arg, int t, float *scores, const int32 *unused, int count)
{
	Calibrator *calibrator = arg;
	SampleQuery *sample = &calibrator->samples[t];
	const SampleScan *scan = &calibrator->scans[t];
	float slack = ROUNDING_SLACK * (calibrator->points[t].square + fabsf(scan->limit));
	int32 near[TILE_ROWS + SELECT_SLACK];
	int found = kernels()->positions_at_most(scores, count, scan->limit + slack, near);
	float estimates[BLOCK_ROWS];
	int estimated = -1;

	for (int i = 0; i < found; i++)
	{
		int row = near[i];
		int block = row / BLOCK_ROWS;
		TrueNeighbor neighbor = {.key = true_key(calibrator, t, row),
								 .list = calibrator->lists[row]};

		if (calibrator->ids[row] == scan->own_row || neighbor.key >= scan->limit)
			continue;
		if (calibrator->model->codec != NULL)
		{
			if (block != estimated)
				estimate_block(calibrator, t, block, estimates);
			estimated = block;
			neighbor.estimate = estimates[row % BLOCK_ROWS];
			neighbor.error = ((RowTerms *) calibrator->blocks[block])->scale[row % BLOCK_ROWS];
		}
		sample->neighbors[sample->count++] = neighbor;
		if (sample->count == capacity_of(sample))
			trim_neighbors(calibrator, t);
	}
}

/* Score a tile as if its rows were centroids: the int16 product is twice as fast as sgemm. */
static void
scan_tile(Calibrator *calibrator, const float *rows, const uint8 *codes, int count)
{
	const Model *model = calibrator->model;
	MemoryContext caller = MemoryContextSwitchTo(calibrator->tile_context);

	for (int i = 0; i < count; i++)
	{
		pretransform_row(model->transform, rows + (Size) i * model->dims,
						 calibrator->tile + (Size) i * model->dims);
		model_pack(model, codes + (Size) i * model->code_bytes, calibrator->blocks[i / BLOCK_ROWS],
				   i % BLOCK_ROWS);
	}
	for (int b = 0; model->codec != NULL && b * BLOCK_ROWS < count; b++)
		calibrator->opened[b] =
			codes_open_block(model, calibrator->blocks[b], calibrator->panels[b]);
	coarse_score(coarse_create(calibrator->tile, count, model->dims, NULL), calibrator->points,
				 calibrator->count, pretransform_is_ip(model->transform), count, collect_neighbors,
				 calibrator);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(calibrator->tile_context);
}

void
calibrator_add(Calibrator *calibrator, const float *rows, const uint64 *ids, const int32 *lists,
			   const uint8 *codes, const float *errors, int count)
{
	const Model *model = calibrator->model;

	for (int i = 0; i < count; i++)
	{
		calibrator->list_squares[lists[i]] += errors[i];
		calibrator->list_sizes[lists[i]]++;
	}
	for (int first = 0; first < count; first += calibrator->tile_rows)
	{
		calibrator->ids = ids + first;
		calibrator->lists = lists + first;
		scan_tile(calibrator, rows + (Size) first * model->dims,
				  codes + (Size) first * model->code_bytes,
				  Min(calibrator->tile_rows, count - first));
	}
}

#define ST_SORT sort_neighbors
#define ST_ELEMENT_TYPE TrueNeighbor
#define ST_COMPARE(a, b) (((a)->key > (b)->key) - ((a)->key < (b)->key))
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

static void
complete_sample(void *arg, int t, float *scores, const int32 *lists, int count)
{
	Calibrator *calibrator = arg;
	SampleQuery *sample = &calibrator->samples[t];

	trim_neighbors(calibrator, t);
	sort_neighbors(sample->neighbors, sample->count);
	for (int i = 0; i < sample->count; i++)
	{
		TrueNeighbor *neighbor = &sample->neighbors[i];
		float score = scores[neighbor->list];

		neighbor->slope =
			list_bound_slope(calibrator->model, score, calibrator->radii[neighbor->list]);
		neighbor->list_rank = kernels()->count_at_most(scores, count, nextafterf(score, -INFINITY));
		if (calibrator->model->codec == NULL)
			neighbor->estimate = neighbor->key;
		else
		{
			neighbor->estimate += score;
			neighbor->error *= codes_error(calibrator->model->transform, calibrator->model->codec,
										   &calibrator->scans[t].table, score);
		}
	}
}

/* Each list's radius.  The median counts as one more row, for lists with few or none. */
static float *
list_radii(const Calibrator *calibrator)
{
	int lists = calibrator->model->lists;
	float *radii = palloc(sizeof(float) * lists);
	double typical = 1;
	int filled = 0;

	for (int l = 0; l < lists; l++)
		if (calibrator->list_sizes[l] > 1)
			radii[filled++] = (float) (calibrator->list_squares[l] / calibrator->list_sizes[l]);
	if (filled > 0)
		typical = fmax(select_nth(radii, filled, (filled + 1) / 2), 1e-12);
	for (int l = 0; l < lists; l++)
		radii[l] =
			(float) sqrt((calibrator->list_squares[l] + typical) / (calibrator->list_sizes[l] + 1));
	return radii;
}

char *
calibrator_finish(Calibrator *calibrator, Size *size)
{
	MemoryContext caller = MemoryContextSwitchTo(calibrator->context);
	const Model *model = calibrator->model;
	int held_out = calibrator->held_out_count;
	SampleSet sets[2] = {{calibrator->samples, held_out},
						 {calibrator->samples + held_out, calibrator->count - held_out}};
	Calibration calibration = {.radii = list_radii(calibrator)};
	char *stored;

	calibrator->radii = calibration.radii;
	coarse_score(model->coarse, calibrator->points, calibrator->count,
				 pretransform_is_ip(model->transform), model->lists, complete_sample, calibrator);
	fit_operating_points(model, sets, lengthof(sets), &calibration);

	MemoryContextSwitchTo(caller);
	stored = calibration_save(model, &calibration, size);
	MemoryContextDelete(calibrator->context);
	return stored;
}
