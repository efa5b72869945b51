/*
 * calibrator.c
 *	  Finding the true neighbours of sample queries as the rows stream past,
 *	  and noting how a search would see each of them.
 */
#include "postgres.h"

#include "utils/memutils.h"

#include "kernels/select.h"
#include "model/codes.h"
#include "model/fit.h"
#include "model/products.h"
#include "model/router.h"

/* Recall at large k varies little between queries, so only some need to look deep. */
#define SHALLOW_NEIGHBORS 128
#define DEEP_NEIGHBORS 1200
#define DEEP_TRIALS 80

#define FEWEST_TRIALS 64
#define TILE_ROWS 256
#define NO_ROW PG_UINT64_MAX

/* What a trial needs while it gathers sightings. */
typedef struct Lookout
{
	uint64 own_row;
	Table table;
	float square;
	float limit; /* only a key below this is of interest */
} Lookout;

struct Calibrator
{
	MemoryContext context;
	const Model *model;
	int held_out_count;
	int count;
	Trial *trials;
	Lookout *lookouts;
	float *queries; /* in the model's frame */

	double *list_squares;
	double *list_sizes;

	int tile_rows;
	float *tile;
	float *products; /* [query][row] */
	float *keys;
	int32 *positions;
	float *scratch;
	uint8 *block;
	int16 *panel;
};

static int
wanted_by(const Trial *trial)
{
	return trial->deep ? DEEP_NEIGHBORS : SHALLOW_NEIGHBORS;
}

static int
capacity_of(const Trial *trial)
{
	return wanted_by(trial) * 3 / 2;
}

static void
add_trials(Calibrator *calibrator, const float *vectors, const uint64 *ids, int count)
{
	const Model *model = calibrator->model;
	void *scratch = palloc(quantizer_scratch_bytes(model->dims));

	for (int i = 0; i < count; i++)
	{
		Trial *trial = &calibrator->trials[calibrator->count];
		Lookout *lookout = &calibrator->lookouts[calibrator->count];
		float *query = calibrator->queries + (Size) calibrator->count * model->dims;
		KeyMap unused;

		if (!frame_query(model->frame, vectors + (Size) i * model->dims, query, &unused))
			continue;
		*trial = (Trial){.deep = i < Min(DEEP_TRIALS, Max(count / 4, 16))};
		trial->sightings = palloc(sizeof(Sighting) * capacity_of(trial));
		*lookout = (Lookout){.own_row = ids ? ids[i] : NO_ROW, .limit = INFINITY};
		if (!frame_by_product(model->frame))
			lookout->square = kernels()->dot_sum(query, query, model->dims);
		if (model->coder != NULL)
		{
			lookout->table.data = palloc(model->coder->table_bytes);
			model->coder->ops->make_table(model->coder, query, &lookout->table, scratch);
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
	calibrator->products = palloc(sizeof(float) * calibrator->tile_rows * calibrator->count);
	calibrator->keys = palloc(sizeof(float) * most);
	calibrator->scratch = palloc(sizeof(float) * Max(most, model->dims));
	calibrator->positions = palloc(sizeof(int32) * (most + SELECT_SLACK));
	if (model->coder != NULL)
	{
		calibrator->block = palloc0((Size) BLOCK_ROWS * model->code_bytes);
		calibrator->panel = palloc(codes_panel_bytes(model));
	}
}

Calibrator *
calibrator_begin(const Model *model, const float *held_out, const uint64 *ids, int held_out_count,
				 const float *queries, int query_count, Size budget)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "batchivf calibration", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	Calibrator *calibrator = palloc0(sizeof(Calibrator));
	Size each = (Size) 14 * model->dims + (Size) 20 * 1024;
	int most = (int) Min(MAX_CALIBRATION_QUERIES, budget / each / (query_count > 0 ? 2 : 1));
	int count;

	held_out_count = Min(held_out_count, Max(most, FEWEST_TRIALS));
	query_count = Min(query_count, Max(most, FEWEST_TRIALS));
	count = held_out_count + query_count;
	calibrator->context = context;
	calibrator->model = model;
	calibrator->trials = palloc(sizeof(Trial) * count);
	calibrator->lookouts = palloc(sizeof(Lookout) * count);
	calibrator->queries = palloc(sizeof(float) * count * model->dims);
	add_trials(calibrator, held_out, ids, held_out_count);
	calibrator->held_out_count = calibrator->count;
	add_trials(calibrator, queries, NULL, query_count);
	allocate_workspace(calibrator);
	MemoryContextSwitchTo(caller);
	return calibrator;
}

/* Keep only the nearest of a trial's sightings. */
static void
trim_sightings(Calibrator *calibrator, int t)
{
	Trial *trial = &calibrator->trials[t];
	float limit = -INFINITY;

	if (trial->count <= wanted_by(trial))
		return;
	for (int i = 0; i < trial->count; i++)
		calibrator->keys[i] = trial->sightings[i].key;
	select_smallest(calibrator->keys, trial->count, wanted_by(trial), calibrator->scratch,
					calibrator->positions);
	trial->count = wanted_by(trial);
	for (int i = 0; i < trial->count; i++)
	{
		trial->sightings[i] = trial->sightings[calibrator->positions[i]];
		limit = Max(limit, trial->sightings[i].key);
	}
	calibrator->lookouts[t].limit = limit;
}

/* Up to a block of rows, and their keys for each trial, less the query's squared length. */
typedef struct Passing
{
	int count;
	const uint64 *ids;
	const int32 *lists;
	const float *keys;
	int stride;
	const void *opened;
} Passing;

/* Until the lists are scored, an estimate lacks its list's part, and an error is a scale. */
static void
sight_block(Calibrator *calibrator, const Passing *rows, int t)
{
	const Model *model = calibrator->model;
	Trial *trial = &calibrator->trials[t];
	Lookout *lookout = &calibrator->lookouts[t];
	const float *keys = rows->keys + (Size) t * rows->stride;
	int32 near[BLOCK_ROWS + SELECT_SLACK];
	int found =
		kernels()->positions_at_most(keys, rows->count, lookout->limit - lookout->square, near);
	float estimates[BLOCK_ROWS];

	if (found > 0 && model->coder != NULL)
	{
		Lane lane = codes_lane(model, &lookout->table, 0, 0, 0);
		const void *table = lookout->table.data;
		uint32 hits;

		codes_score(model, calibrator->block, rows->opened, &table, &lane, 1, estimates, &hits);
	}
	for (int i = 0; i < found; i++)
	{
		int row = near[i];
		Sighting sighting = {.key = keys[row] + lookout->square, .list = rows->lists[row]};

		if (rows->ids[row] == lookout->own_row || sighting.key >= lookout->limit)
			continue;
		if (model->coder != NULL)
		{
			sighting.estimate = estimates[row];
			sighting.error = ((RowTerms *) calibrator->block)->scale[row];
		}
		trial->sightings[trial->count++] = sighting;
		if (trial->count == capacity_of(trial))
			trim_sightings(calibrator, t);
	}
}

/* Fill in the products, as keys, and add the rows to their lists' radii. */
static void
measure_tile(Calibrator *calibrator, const float *rows, const int32 *lists, int count)
{
	const Model *model = calibrator->model;
	bool by_product = frame_by_product(model->frame);
	int dims = model->dims;
	float squares[TILE_ROWS];

	for (int i = 0; i < count; i++)
	{
		float *row = calibrator->tile + (Size) i * dims;

		frame_row(model->frame, rows + (Size) i * dims, row);
		squares[i] = by_product ? 0 : kernels()->dot_sum(row, row, dims);
		if (i == 0 || lists[i] != lists[i - 1])
			router_centroid(model->router, lists[i], calibrator->scratch);
		calibrator->list_squares[lists[i]] += kernels()->l2_sum(row, calibrator->scratch, dims);
		calibrator->list_sizes[lists[i]]++;
	}
	if (calibrator->count > 0)
		products_of(calibrator->queries, calibrator->count, calibrator->tile, count, dims,
					by_product ? -1 : -2, calibrator->products);
	for (int t = 0; t < calibrator->count; t++)
		for (int i = 0; i < count; i++)
			calibrator->products[(Size) t * count + i] += squares[i];
}

void
calibrator_add(Calibrator *calibrator, const float *rows, const uint64 *ids, const int32 *lists,
			   const uint8 *codes, int count)
{
	const Model *model = calibrator->model;

	for (int first = 0; first < count; first += calibrator->tile_rows)
	{
		int part = Min(calibrator->tile_rows, count - first);

		measure_tile(calibrator, rows + (Size) first * model->dims, lists + first, part);
		for (int at = first; at < first + part; at += BLOCK_ROWS)
		{
			Passing passing = {Min(BLOCK_ROWS, first + part - at), ids + at, lists + at,
							   calibrator->products + (at - first), part};

			if (model->coder != NULL)
			{
				for (int slot = 0; slot < passing.count; slot++)
					model_pack(model, codes + (Size) (at + slot) * model->code_bytes,
							   calibrator->block, slot);
				passing.opened = codes_open_block(model, calibrator->block, calibrator->panel);
			}
			for (int t = 0; t < calibrator->count; t++)
				sight_block(calibrator, &passing, t);
		}
	}
}

#define ST_SORT sort_sightings
#define ST_ELEMENT_TYPE Sighting
#define ST_COMPARE(a, b) (((a)->key > (b)->key) - ((a)->key < (b)->key))
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

static void
complete_trial(void *arg, int t, float *scores, const int32 *lists, int count)
{
	Calibrator *calibrator = arg;
	Trial *trial = &calibrator->trials[t];

	trim_sightings(calibrator, t);
	sort_sightings(trial->sightings, trial->count);
	for (int i = 0; i < trial->count; i++)
	{
		Sighting *sighting = &trial->sightings[i];
		float score = scores[sighting->list];

		sighting->list_score = score;
		sighting->list_rank = kernels()->count_at_most(scores, count, nextafterf(score, -INFINITY));
		if (calibrator->model->coder == NULL)
			sighting->estimate = sighting->key;
		else
		{
			sighting->estimate += score;
			sighting->error *= codes_error(calibrator->model->frame, calibrator->model->coder,
										   &calibrator->lookouts[t].table, score);
		}
	}
}

/* A list with few rows, or none yet, leans on the typical radius. */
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
	Point *points = palloc(sizeof(Point) * calibrator->count);
	TrialSet sets[2] = {{calibrator->trials, held_out},
						{calibrator->trials + held_out, calibrator->count - held_out}};
	Calibration calibration = {.radii = list_radii(calibrator)};
	char *stored;

	for (int t = 0; t < calibrator->count; t++)
		points[t] = point_from(calibrator->queries + (Size) t * model->dims, model->dims,
							   palloc(point_bytes(model->dims)));
	router_route(model->router, points, calibrator->count, frame_by_product(model->frame),
				 model->lists, complete_trial, calibrator);
	fit_efforts(model, sets, lengthof(sets), &calibration);

	MemoryContextSwitchTo(caller);
	stored = calibration_save(model, &calibration, size);
	MemoryContextDelete(calibrator->context);
	return stored;
}
