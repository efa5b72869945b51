/*
 * maxsim_candidates.c
 *	  Candidate generation: the rows that are worth a true maxsim distance.
 *
 * Every vector of every query goes through one shared scan, and keeps its best
 * entries among those that beat the last centroid it probes: many, since ranking
 * rows takes even poor ones.  The last one kept stands in for the rows that it
 * missed, as in XTR (Lee et al., 2023).  So a row's gain is how far its best entry
 * beats that one, summed over the query's vectors.  The constants here are judgements.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "miscadmin.h"
#include "port/pg_bitutils.h"

#include "kernels/select.h"
#include "maxsim/maxsim_state.h"

/* The lists that a vector first probes, for ten rows at a recall of 0.95; or up to twice as many.
 */
#define FIRST_PROBES 12

/* It keeps at most this share of the entries in so many average lists; less at a first try. */
#define KEPT_SHARE 0.8
#define KEPT_SHARE_AT_FIRST 0.3
#define FEWEST_KEPT 64
#define MOST_KEPT_BY_A_QUERY (512 * 1024)

/* Gains are rounded to the high bits of their floats, and those far below the highest are raised.
 */
#define LOW_BITS 16
#define GAIN_LEVELS 2048

/* What a vector found in one generation. */
typedef struct Found
{
	Candidates entries;
	KeyMap keys;
} Found;

/* A row that a query's vectors have met. */
typedef struct MetRow
{
	uint64 row;
	float gain;
	float last_gain; /* the part of that which the last vector to meet it gave */
	int last_vector;
} MetRow;

typedef struct RowGains
{
	MetRow *rows;
	int count;
	int32 *slots; /* a hash table of places among the rows, from 1 */
	int slot_bits;
	Scratch row_room;
	Scratch slot_room;
} RowGains;

static double
share_of_keys(const Batch *batch, int generation)
{
	double all = batch->reader->generations[generation].entries;

	return Min(Max(selector_entries(batch->selector, generation), 1) / Max(all, 1), 1);
}

/* There are no later probe sets, so the first makes up for the entries that other keys have. */
static SearchParams
stage_params(const Maxsim *maxsim, int stage, int generation)
{
	const Batch *batch = maxsim->batch;
	SearchOptions options = *maxsim->options;
	double k = Max(maxsim_rows_expected(&options), 10);
	SearchParams params;
	double probes;

	options.k = (int64) Min(k, PG_INT32_MAX);
	options.max_distance = INFINITY;
	params = search_params_for(&batch->reader->generations[generation], &options, true);
	probes = params.first_probes;
	if (options.probes == 0)
	{
		double fewest = FIRST_PROBES * pow(maxsim->strictness, 2) * sqrt(k / 10);

		probes = Max(Min(Max(probes, fewest), 2 * fewest), options.min_probes);
		if (options.recall > HIGHEST_RECALL)
			probes = params.max_probes;
	}
	probes *= pow(STAGE_GROWTH, stage) / share_of_keys(batch, generation);
	probes = Min(ceil(probes), params.max_probes);

	options.probes = (int) probes;
	params = key_route_params(batch, generation, &options, true);
	params.first_probes = (int) probes;
	params.adaptive = false;
	return params;
}

static StageWork
work_in_generation(const Maxsim *maxsim, int stage, const SearchParams *params, int generation,
				   const Vectors *query)
{
	const Batch *batch = maxsim->batch;
	double entries = selector_entries(batch->selector, generation);
	double in_probes =
		entries * params->first_probes / batch->reader->generations[generation].model->lists;
	bool is_widest = params->first_probes >= params->max_probes;
	bool is_first_try =
		stage == 0 && !is_widest && maxsim->options->probes == 0 && maxsim->options->refine == 0;
	double kept = Max(in_probes * (is_first_try ? KEPT_SHARE_AT_FIRST : KEPT_SHARE),
					  FEWEST_KEPT + maxsim_rows_expected(maxsim->options));

	return (StageWork){params->first_probes, params->every_list ? entries : in_probes,
					   ceil(Min(kept, (double) MOST_KEPT_BY_A_QUERY / query->count)), is_widest};
}

StageWork
maxsim_stage_work(const Maxsim *maxsim, int stage, const Vectors *query)
{
	StageWork total = {.is_widest = true};

	for (int g = 0; g < maxsim->batch->reader->generation_count; g++)
	{
		SearchParams params = stage_params(maxsim, stage, g);
		StageWork work = work_in_generation(maxsim, stage, &params, g, query);

		total = (StageWork){total.probes + work.probes, total.scanned + work.scanned,
							total.kept + work.kept, total.is_widest && work.is_widest};
	}
	return total;
}

/* The score of a row that is as far from a vector as the last centroid that it probes. */
static float
last_centroid_score(const Batch *scan, const QueryState *vector)
{
	double score = -INFINITY;

	if (scan->params.every_list || vector->rerank_all)
		return INFINITY;
	for (int p = 0; p < vector->probe_count; p++)
		score = Max(score, vector->probe_set[p].score);
	return float_above(
		key_of(&vector->row_keys, score / vector->list_keys.factor - vector->list_keys.shift));
}

/* The scan's vectors are numbered by their queries' places. */
static void
scan_generation(const Maxsim *maxsim, MaxsimQuery *const *queries, Batch *scan, int generation,
				Found *found)
{
	SearchParams params = stage_params(maxsim, maxsim->stage, generation);

	probe_start(scan, generation, params);
	for (int v = 0; v < scan->query_count; v++)
	{
		QueryState *vector = &scan->queries[v];
		StageWork work = work_in_generation(maxsim, maxsim->stage, &params, generation,
											queries[vector->number]->value);

		vector->candidates = (Candidates){0};
		candidates_start(&vector->candidates, (int) work.kept, 0,
						 last_centroid_score(scan, vector));
		candidates_expect(&vector->candidates, (int) work.kept);
	}
	scan_probe_sets(scan, NULL, NULL);
	for (int v = 0; v < scan->query_count; v++)
		found[(Size) v * MAX_GENERATIONS] =
			(Found){scan->queries[v].candidates, scan->queries[v].row_keys};
}

static inline float
estimate_of(const Found *found, double per_key, float score)
{
	return (float) Max(-1e30, Min(1e30, score * per_key - found->keys.shift));
}

/*
 * The estimated distance of the last entry that a vector keeps.  A generation that is being built
 * may hold only a few near entries, which set no floor.
 */
static float
floor_of(const Found *found, int generations)
{
	float lowest = INFINITY;

	for (int g = 0; g < generations; g++)
	{
		const Candidates *entries = &found[g].entries;
		float best;
		float last;

		if (entries->count == 0 || (entries->count < entries->keep && lowest < INFINITY))
			continue;
		if (entries->count > entries->keep)
			last = select_nth(entries->scores, entries->count, entries->keep);
		else
			kernels()->extremes(entries->scores, entries->count, &best, &last);
		lowest = Min(lowest, estimate_of(&found[g], 1 / found[g].keys.factor, last));
	}
	return lowest;
}

/* The slot that has a row's place, or else the empty one where it belongs. */
static inline int32 *
find_slot(const RowGains *gains, uint64 row)
{
	uint64 mask = (UINT64CONST(1) << gains->slot_bits) - 1;
	uint64 slot = row * UINT64CONST(0x9e3779b97f4a7c15) >> (64 - gains->slot_bits);

	while (gains->slots[slot] != 0 && gains->rows[gains->slots[slot] - 1].row != row)
		slot = (slot + 1) & mask;
	return &gains->slots[slot];
}

/* Make the hash table anew, with four slots or more for each of so many rows. */
static void
make_slots(RowGains *gains, Size rows)
{
	Size slots = pg_nextpower2_size_t(4 * rows + 2);

	gains->slot_bits = pg_leftmost_one_pos64(slots);
	gains->slots = scratch_reserve(&gains->slot_room, CurrentMemoryContext, sizeof(int32) * slots);
	memset(gains->slots, 0, sizeof(int32) * slots);
	for (int i = 0; i < gains->count; i++)
		*find_slot(gains, gains->rows[i].row) = i + 1;
}

static inline MetRow *
find_row(RowGains *gains, uint64 row)
{
	int32 *slot = find_slot(gains, row);

	if (*slot == 0)
	{
		gains->rows[gains->count] = (MetRow){row, .last_vector = -1};
		*slot = ++gains->count;
	}
	return &gains->rows[*slot - 1];
}

/* A vector's gain is added once the next comes, so that the order of its entries cannot matter. */
static void
add_gains(RowGains *gains, int vector, const Found *found, float floor)
{
	const Candidates *entries = &found->entries;
	double per_key = 1 / found->keys.factor;
	Size most = (Size) gains->count + entries->count;

	if (most >> (gains->slot_bits - 1) != 0)
		make_slots(gains, most);
	for (int i = 0; i < entries->count; i++)
	{
		float gain = floor - estimate_of(found, per_key, entries->scores[i]);
		MetRow *met;
		bool again;

		if (gain <= 0)
			continue;
		met = find_row(gains, entries->rows[i].row);
		again = met->last_vector == vector;
		met->gain += again ? 0 : met->last_gain;
		met->last_gain = Max(gain, again ? met->last_gain : 0);
		met->last_vector = vector;
	}
}

/* Floats that are not negative order as their bits do. */
static inline int
level_of(const MetRow *met)
{
	float gain = met->gain + met->last_gain;
	uint32 bits;

	memcpy(&bits, &gain, sizeof(bits));
	return (int) (bits >> LOW_BITS);
}

/* A counting sort, by how many levels each row lies below the highest. */
static CandidateRows
rank_rows(const RowGains *gains, MemoryContext context)
{
	CandidateRows candidates = {.count = gains->count};
	int32 starts[GAIN_LEVELS + 1] = {0};
	int top = 0;

	candidates.rows =
		MemoryContextAllocHuge(context, (sizeof(uint64) + sizeof(float)) * gains->count);
	candidates.gains = (float *) (candidates.rows + gains->count);
	for (int i = 0; i < gains->count; i++)
		top = Max(top, level_of(&gains->rows[i]));
	for (int i = 0; i < gains->count; i++)
		starts[Min(top - level_of(&gains->rows[i]), GAIN_LEVELS - 1) + 1]++;
	for (int below = 0; below < GAIN_LEVELS; below++)
		starts[below + 1] += starts[below];
	for (int i = 0; i < gains->count; i++)
	{
		int below = Min(top - level_of(&gains->rows[i]), GAIN_LEVELS - 1);
		uint32 bits = (uint32) (top - below) << LOW_BITS;

		candidates.rows[starts[below]] = gains->rows[i].row;
		memcpy(&candidates.gains[starts[below]++], &bits, sizeof(bits));
	}
	return candidates;
}

/* "found" has MAX_GENERATIONS places for each of a query's vectors. */
static void
sum_gains(RowGains *gains, const Found *found, int vectors, int generations, double rows)
{
	Size most = 0;

	for (Size i = 0; i < (Size) vectors * MAX_GENERATIONS; i++)
		most += found[i].entries.count;
	gains->rows = scratch_reserve(&gains->row_room, CurrentMemoryContext, sizeof(MetRow) * most);
	gains->count = 0;
	make_slots(gains, (Size) Min((double) most, rows));
	for (int v = 0; v < vectors; v++, found += MAX_GENERATIONS)
	{
		float floor = floor_of(found, generations);

		CHECK_FOR_INTERRUPTS();
		for (int g = 0; g < generations; g++)
			if (found[g].entries.count > 0)
				add_gains(gains, v, &found[g], floor);
	}
}

void
maxsim_generate_candidates(const Maxsim *maxsim, MaxsimQuery *const *queries, int count)
{
	MemoryContext caller = enter_new_context("batchivf maxsim candidates");
	const Batch *batch = maxsim->batch;
	Batch scan = {.request = batch->request, .reader = batch->reader, .selector = batch->selector};
	int *starts = palloc0(sizeof(int) * (count + 1));
	RowGains gains = {0};
	Size total = 0;
	Found *found;

	for (int q = 0; q < count; q++)
		total += queries[q]->value->count;
	scan.queries = palloc_huge(sizeof(QueryState) * total);
	found =
		palloc_extended(sizeof(Found) * total * MAX_GENERATIONS, MCXT_ALLOC_HUGE | MCXT_ALLOC_ZERO);
	for (int q = 0; q < count; q++)
	{
		const Vectors *query = queries[q]->value;

		for (Size v = 0; v < (Size) query->count; v++)
		{
			Vectors one = {query->values + v * query->dims, query->dims, 1};

			if (!vector_is_zero(one.values, one.dims))
				scan.queries[scan.query_count++] = (QueryState){.number = q, .value = one};
		}
		starts[q + 1] = scan.query_count;
	}
	for (int g = 0; g < batch->reader->generation_count && !batch->reader->stale; g++)
		scan_generation(maxsim, queries, &scan, g, found + g);
	for (int q = 0; q < count; q++)
	{
		sum_gains(&gains, found + (Size) starts[q] * MAX_GENERATIONS, starts[q + 1] - starts[q],
				  batch->reader->generation_count, maxsim->rows);
		queries[q]->stage = (Stage){rank_rows(&gains, caller)};
	}
	leave_context(caller);
}

#define ST_SORT sort_rows
#define ST_ELEMENT_TYPE uint64
#define ST_COMPARE(a, b) ((*(a) > *(b)) - (*(a) < *(b)))
#define ST_CHECK_FOR_INTERRUPTS
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

static int
end_of_ties(const CandidateRows *candidates, int rank)
{
	int end = rank + 1;

	while (end < candidates->count && candidates->gains[end] == candidates->gains[rank])
		end++;
	return end;
}

uint64
candidate_row(CandidateRows *candidates, int rank)
{
	while (candidates->in_order <= rank)
	{
		int start = candidates->in_order;

		candidates->in_order = end_of_ties(candidates, start);
		sort_rows(candidates->rows + start, candidates->in_order - start);
	}
	return candidates->rows[rank];
}

uint64
candidate_drawn(const CandidateRows *candidates, int rank, int number)
{
	uint64 factor = hash_bytes_uint32_extended(number, 0) | 1;
	uint64 drawn = candidates->rows[rank];

	for (int at = end_of_ties(candidates, rank) - 1;
		 at >= 0 && candidates->gains[at] == candidates->gains[rank]; at--)
		if (candidates->rows[at] * factor < drawn * factor)
			drawn = candidates->rows[at];
	return drawn;
}
