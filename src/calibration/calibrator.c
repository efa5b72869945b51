/*
 * calibrator.c
 *	  Finding the true neighbours of sample queries as the rows stream past,
 *	  and noting how a search would see each of them.
 *
 * Each query makes two samples: one among all rows, and one under a made-up filter.  A
 * held-out row stands for a new query, so its copies and siblings are held out with it.
 */
#include "postgres.h"

#include "common/hashfn.h"

#include "calibration/calibrator.h"
#include "kernels/select.h"
#include "model/codes.h"

/* Recall at large k varies little, so few samples keep many neighbours. */
#define DEEP_NEIGHBORS 1200
#define DEEP_SAMPLES 80

/* A filter passes one row in 2 to the power of a grade.  Under FILTER_REGION each list has one. */
#define RANDOM_GRADE 5
#define STRAY_GRADE 9
#define GRADES 16
#define LISTS_FOR_A_CLUMP 16
#define KINDS_OF_FILTER 3

#define FEWEST_SAMPLES 64

#define NO_ROW PG_UINT64_MAX

/* What rounding a row may add to its score, as a share of the squares involved. */
#define ROUNDING_SLACK 1e-4f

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
grade_lists(void *arg, int region, float *scores, const int32 *lists, int count)
{
	uint8 *grades = ((Calibrator *) arg)->grades[region] = palloc0(count);

	for (int grade = 1; grade < GRADES; grade++)
	{
		float limit = select_nth(scores, count, 1 + grade * (count - 1) / GRADES);

		for (int list = 0; list < count; list++)
			grades[list] += scores[list] > limit;
	}
}

/* Take a few centroids as the centres of regions, and grade the lists by distance from each. */
static void
make_regions(Calibrator *calibrator)
{
	const Model *model = calibrator->model;
	float *centroid = palloc(sizeof(float) * model->dims);
	Int16Vector centres[REGIONS];

	for (int region = 0; region < REGIONS; region++)
	{
		coarse_centroid(model->coarse, region * model->lists / REGIONS, centroid);
		centres[region] =
			model_point(model, centroid, 0, palloc(int16_vector_bytes(model->coded_dims)));
	}
	coarse_score(model->coarse, centres, REGIONS, false, model->lists, grade_lists, calibrator);
}

/* The grades for query t: of a region whose centre is not near it, if there is one. */
static const uint8 *
region_for(const Calibrator *calibrator, int t, const float *query)
{
	int region = t / KINDS_OF_FILTER % REGIONS;
	int32 list;

	coarse_assign(calibrator->model->coarse, query, 1, &list);
	for (int tries = 1; tries < REGIONS && calibrator->grades[region][list] < 2; tries++)
		region = (region + 1) % REGIONS;
	return calibrator->grades[region];
}

/* A vector that makes up much of the table must not make up much of the sample. */
static bool
is_repeated(const Calibrator *calibrator, const float *query)
{
	Size dims = calibrator->model->dims;

	for (int t = calibrator->first_leader; t < calibrator->count; t++)
		if (memcmp(calibrator->queries + t * dims, query, sizeof(float) * dims) == 0)
			return true;
	return false;
}

static const float *
own_vector_for(const Model *model, const float *vector, const float *query)
{
	float *row;

	if (model->metric != METRIC_IP)
		return model->metric == METRIC_MAXSIM ? NULL : query;
	row = palloc(sizeof(float) * model->dims);
	pretransform_row(model->transform, vector, row);
	return row;
}

static void
add_samples(Calibrator *calibrator, const float *vectors, const uint64 *ids, int count)
{
	const Model *model = calibrator->model;
	float *reduced = palloc(sizeof(float) * model->dims + quantizer_scratch_bytes(model->dims));

	for (int i = 0; i < count; i++)
	{
		SampleQuery *samples = samples_of(calibrator, calibrator->count);
		SampleScan *scan = &calibrator->scans[calibrator->count];
		float *query = calibrator->queries + (Size) calibrator->count * model->dims;
		KeyMap keys;
		float tail;

		if (!pretransform_query(model->transform, vectors + (Size) i * model->dims, query, &keys))
			continue;
		if (ids != NULL && is_repeated(calibrator, query))
			continue;
		*scan = (SampleScan){
			.own_row = ids ? ids[i] : NO_ROW, .keys = keys, .limits = {INFINITY, INFINITY}};
		if (metric_is_direct(model->metric))
			scan->given = memcpy(palloc(sizeof(float) * model->dims),
								 vectors + (Size) i * model->dims, sizeof(float) * model->dims);
		if (ids != NULL)
			scan->own_vector = own_vector_for(model, vectors + (Size) i * model->dims, query);
		for (int s = 0; s < SAMPLES_OF_A_QUERY; s++)
		{
			samples[s] = (SampleQuery){.profile = &scan->profile,
									   .deep = i < Min(DEEP_SAMPLES, Max(count / 4, 16))};
			samples[s].neighbors = palloc(sizeof(TrueNeighbor) * capacity_of(&samples[s]));
		}
		samples[1].filter = (SampleFilter) (FILTER_RANDOM + i % KINDS_OF_FILTER);
		model_reduce(model, memcpy(reduced, query, sizeof(float) * model->dims), 1, &tail);
		scan->grades =
			samples[1].filter == FILTER_REGION ? region_for(calibrator, i, reduced) : NULL;
		calibrator->points[calibrator->count] =
			int16_vector_from(query, model->dims, palloc(int16_vector_bytes(model->dims)));
		calibrator->routed[calibrator->count] =
			model_point(model, reduced, tail, palloc(int16_vector_bytes(model->coded_dims)));
		if (model->codec != NULL)
		{
			scan->table.data = palloc(model->codec->table_bytes);
			model->codec->ops->make_table(model->codec, reduced, &scan->table,
										  reduced + model->dims);
		}
		calibrator->count++;
	}
	pfree(reduced);
}

static void
allocate_workspace(Calibrator *calibrator)
{
	const Model *model = calibrator->model;
	int most = Max(DEEP_NEIGHBORS * 3 / 2, model->lists);

	calibrator->list_squares = palloc0(sizeof(double) * model->lists);
	calibrator->list_sizes = palloc0(sizeof(double) * model->lists);
	calibrator->ranks = palloc(sizeof(uint32) * model->lists);
	calibrator->tile_rows = model->dims > 2048 ? BLOCK_ROWS : TILE_ROWS;
	calibrator->tile = palloc(sizeof(float) * calibrator->tile_rows * model->dims);
	calibrator->tile_context =
		AllocSetContextCreate(calibrator->context, "batchivf tile", ALLOCSET_DEFAULT_SIZES);
	calibrator->keys = palloc(sizeof(float) * most);
	calibrator->scratch = palloc(sizeof(float) * most * 2);
	calibrator->positions = palloc(sizeof(int32) * (most + SELECT_SLACK));
	for (int b = 0; model->codec != NULL && b < calibrator->tile_rows / BLOCK_ROWS; b++)
	{
		calibrator->blocks[b] = palloc0((Size) BLOCK_ROWS * model->code_bytes);
		calibrator->panels[b] = palloc(codes_panel_bytes(model));
	}
}

Calibrator *
calibrator_begin(const Model *model, HeldOut held_out, const float *queries, int query_count,
				 Size budget)
{
	MemoryContext caller = enter_new_context("batchivf calibration");
	Calibrator *calibrator = palloc0(sizeof(Calibrator));
	Size each = ((Size) 18 * model->dims + (Size) 40 * 1024) *
				(1 + (held_out.leaders > 0) + (query_count > 0));
	int most = (int) Max(Min(MAX_CALIBRATION_QUERIES, budget / each), FEWEST_SAMPLES);
	int drawn = held_out.count - held_out.leaders;
	int count = Min(drawn, most) + Min(held_out.leaders, most) + Min(query_count, most);

	calibrator->context = CurrentMemoryContext;
	calibrator->model = model;
	make_regions(calibrator);
	calibrator->samples = palloc(sizeof(SampleQuery) * count * SAMPLES_OF_A_QUERY);
	calibrator->scans = palloc(sizeof(SampleScan) * count);
	calibrator->queries = palloc(sizeof(float) * count * model->dims);
	calibrator->points = palloc(sizeof(Int16Vector) * count);
	calibrator->routed = palloc(sizeof(Int16Vector) * count);
	add_samples(calibrator, held_out.vectors, held_out.ids, Min(drawn, most));
	calibrator->first_leader = calibrator->count;
	add_samples(calibrator, held_out.vectors + (Size) drawn * model->dims, held_out.ids + drawn,
				Min(held_out.leaders, most));
	calibrator->held_out_count = calibrator->count;
	add_samples(calibrator, queries, NULL, Min(query_count, most));
	allocate_workspace(calibrator);
	MemoryContextSwitchTo(caller);
	return calibrator;
}

#define ST_SORT sort_neighbors
#define ST_ELEMENT_TYPE TrueNeighbor
#define ST_COMPARE(a, b)                                                                           \
	((a)->key != (b)->key ? ((a)->key > (b)->key ? 1 : -1)                                         \
						  : ((a)->lot > (b)->lot) - ((a)->lot < (b)->lot))
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

/* Keep only a sample's nearest neighbours, and lower its limit to the furthest of them. */
static void
trim_neighbors(Calibrator *calibrator, int t, int s)
{
	SampleQuery *sample = &samples_of(calibrator, t)[s];
	SampleScan *scan = &calibrator->scans[t];
	int kept = 0;

	if (sample->count <= wanted_by(sample))
		return;
	for (int i = 0; i < sample->count; i++)
		calibrator->keys[i] = sample->neighbors[i].key;
	scan->limits[s] = select_nth(calibrator->keys, sample->count, wanted_by(sample));
	for (int i = 0; i < sample->count; i++)
		if (sample->neighbors[i].key <= scan->limits[s])
			sample->neighbors[kept++] = sample->neighbors[i];
	sample->count = wanted_by(sample);
	if (kept > sample->count)
		sort_neighbors(sample->neighbors, kept);
	scan->last_lots[s] =
		kept > sample->count ? sample->neighbors[sample->count].lot : PG_UINT32_MAX;
}

static float
true_key(const Calibrator *calibrator, int t, int row)
{
	int dims = calibrator->model->dims;
	const float *query = calibrator->queries + (Size) t * dims;
	const float *vector = calibrator->tile + (Size) row * dims;
	const SampleScan *scan = &calibrator->scans[t];

	if (scan->given != NULL)
		return (float) key_of(&scan->keys,
							  distance_between(calibrator->model->metric, scan->given,
											   calibrator->given + (Size) row * dims, dims));
	if (pretransform_is_ip(calibrator->model->transform))
		return -kernels()->dot_sum(query, vector, dims);
	return kernels()->l2_sum(query, vector, dims);
}

static float
apart_from_own(const Calibrator *calibrator, const SampleScan *scan, int row, float key)
{
	int dims = calibrator->model->dims;

	if (scan->own_vector == NULL)
		return INFINITY;
	if (calibrator->model->metric != METRIC_IP)
		return key;
	return kernels()->l2_sum(scan->own_vector, calibrator->tile + (Size) row * dims, dims);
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

static inline bool
passes_filter(const Calibrator *calibrator, int t, SampleFilter filter, int row)
{
	int grade = filter == FILTER_RANDOM ? RANDOM_GRADE : 0;

	if (filter == FILTER_CLUMPS &&
		(calibrator->lists[row] + t / KINDS_OF_FILTER) % LISTS_FOR_A_CLUMP != 0)
		grade = STRAY_GRADE;
	else if (filter == FILTER_REGION)
		grade = calibrator->scans[t].grades[calibrator->lists[row]];
	return ((calibrator->lots[row] + t / KINDS_OF_FILTER) & ((1U << grade) - 1)) == 0;
}

/* The highest score that a row with this key can have.  L2 is never above L1. */
static float
highest_score(const Model *model, float key)
{
	return model->metric == METRIC_L1 ? key / model->transform->l1_ratio : key;
}

/*
 * Collect a sample's neighbours in the tile, given its query's int16 scores.  Their estimates
 * lack the list's score, and their errors hold only the row's scale, until completion.c.
 */
static void
collect_for_sample(Calibrator *calibrator, int t, int s, const float *scores, int count)
{
	SampleQuery *sample = &samples_of(calibrator, t)[s];
	const SampleScan *scan = &calibrator->scans[t];
	float limit = highest_score(calibrator->model, scan->limits[s]);
	float slack = ROUNDING_SLACK * (calibrator->points[t].square + fabsf(limit));
	int32 near[TILE_ROWS + SELECT_SLACK];
	int found = kernels()->positions_at_most(scores, count, limit + slack, near);
	float estimates[BLOCK_ROWS];
	int estimated = -1;

	for (int i = 0; i < found; i++)
	{
		int row = near[i];
		int block = row / BLOCK_ROWS;
		TrueNeighbor neighbor = {.list = calibrator->lists[row], .lot = calibrator->lots[row]};

		if (!passes_filter(calibrator, t, sample->filter, row) ||
			calibrator->ids[row] == scan->own_row)
			continue;
		neighbor.key = true_key(calibrator, t, row);
		if (neighbor.key > scan->limits[s] ||
			(neighbor.key == scan->limits[s] && neighbor.lot >= scan->last_lots[s]))
			continue;
		neighbor.apart = apart_from_own(calibrator, scan, row, neighbor.key);
		if (neighbor.apart == 0)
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
			trim_neighbors(calibrator, t, s);
	}
}

static void
collect_neighbors(void *arg, int t, float *scores, const int32 *unused, int count)
{
	for (int s = 0; s < SAMPLES_OF_A_QUERY; s++)
		collect_for_sample(arg, t, s, scores, count);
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
		calibrator->lots[i] = hash_bytes((const uint8 *) &calibrator->ids[i], sizeof(uint64));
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
		calibrator->given = rows + (Size) first * model->dims;
		calibrator->ids = ids + first;
		calibrator->lists = lists + first;
		scan_tile(calibrator, rows + (Size) first * model->dims,
				  codes + (Size) first * model->code_bytes,
				  Min(calibrator->tile_rows, count - first));
	}
}

void
calibrator_export(const Calibrator *calibrator, BufFile *file)
{
	BufFileWrite(file, calibrator->list_squares, sizeof(double) * calibrator->model->lists);
	BufFileWrite(file, calibrator->list_sizes, sizeof(double) * calibrator->model->lists);
	for (int i = 0; i < calibrator->count * SAMPLES_OF_A_QUERY; i++)
	{
		SampleQuery *sample = &calibrator->samples[i];

		BufFileWrite(file,
					 &calibrator->scans[i / SAMPLES_OF_A_QUERY].limits[i % SAMPLES_OF_A_QUERY],
					 sizeof(float));
		BufFileWrite(file, &sample->count, sizeof(int));
		BufFileWrite(file, sample->neighbors, sizeof(TrueNeighbor) * sample->count);
	}
}

static void
add_from_file(BufFile *file, double *sums, int count)
{
	for (int i = 0; i < count; i++)
	{
		double term;

		crew_read(file, &term, sizeof(term), false);
		sums[i] += term;
	}
}

void
calibrator_merge(Calibrator *calibrator, BufFile *file)
{
	add_from_file(file, calibrator->list_squares, calibrator->model->lists);
	add_from_file(file, calibrator->list_sizes, calibrator->model->lists);
	for (int i = 0; i < calibrator->count * SAMPLES_OF_A_QUERY; i++)
	{
		int t = i / SAMPLES_OF_A_QUERY;
		int s = i % SAMPLES_OF_A_QUERY;
		SampleQuery *sample = &calibrator->samples[i];
		float limit;
		int count;

		crew_read(file, &limit, sizeof(limit), false);
		crew_read(file, &count, sizeof(count), false);
		while (count > 0)
		{
			int part = Min(count, capacity_of(sample) - sample->count);

			crew_read(file, sample->neighbors + sample->count, sizeof(TrueNeighbor) * part, false);
			sample->count += part;
			count -= part;
			trim_neighbors(calibrator, t, s);
		}

		/* From here on a limit says only that some rows were left out. */
		calibrator->scans[t].limits[s] = Min(calibrator->scans[t].limits[s], limit);
	}
}

void
calibrator_sort_sample(Calibrator *calibrator, int t, int s)
{
	SampleQuery *sample = &samples_of(calibrator, t)[s];

	trim_neighbors(calibrator, t, s);
	sample->has_all_rows = calibrator->scans[t].limits[s] == INFINITY;
	sort_neighbors(sample->neighbors, sample->count);
}
