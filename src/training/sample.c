/*
 * sample.c
 *	  Finds the lowest hashes.
 *
 * A spool has its hashes apart, so the sample is chosen from those, and the crew then reads just
 * its vectors.  Other sources are read once, into a heap whose members each have a slot.
 */
#include "postgres.h"

#include <math.h>

#include "lib/binaryheap.h"
#include "miscadmin.h"

#include "calibration/calibration.h"
#include "storage/row_number.h"
#include "training/sample.h"
#include "work/progress.h"

/* Fewer groups are clusters, which new queries come from too: a judgement. */
#define FEWEST_LEADERS 128

typedef struct Sampler
{
	Sample sample;
	int capacity;
	Size dims;
	bool shared_rows; /* rows have several entries, so a row id alone cannot be hashed */
	uint64 *hashes;
	binaryheap *highest; /* of slots */
} Sampler;

static int
compare_slots(Datum left, Datum right, void *arg)
{
	const uint64 *hashes = arg;
	uint64 a = hashes[DatumGetInt32(left)];
	uint64 b = hashes[DatumGetInt32(right)];

	return (a > b) - (a < b);
}

static void
offer(void *arg, const SourceEntry *entry)
{
	Sampler *sampler = arg;
	Sample *sample = &sampler->sample;
	Size bytes = sampler->dims * sizeof(float);
	uint64 hash;
	bool full = sample->count == sampler->capacity;
	int slot = full ? DatumGetInt32(binaryheap_first(sampler->highest)) : sample->count;

	CHECK_FOR_INTERRUPTS();
	if (entry->vector == NULL)
		return;
	if ((int64) ++sample->population % 1024 == 0)
		progress_done((int64) sample->population);
	hash = spool_hash(entry, (int) sampler->dims, sampler->shared_rows);
	if (full && hash >= sampler->hashes[slot])
		return;

	sampler->hashes[slot] = hash;
	sample->rows[slot] = row_number(&entry->row);
	memcpy(sample->vectors + slot * sampler->dims, entry->vector, bytes);
	if (full)
		binaryheap_replace_first(sampler->highest, Int32GetDatum(slot));
	else
		binaryheap_add(sampler->highest, Int32GetDatum(sample->count++));
}

/* Permute the slots into the order of their hashes, one cycle at a time. */
static void
sort_slots(Sampler *sampler)
{
	Sample *sample = &sampler->sample;
	Size dims = sampler->dims;
	int *from = palloc(sample->count * sizeof(int));
	float *first = palloc(dims * sizeof(float));

	for (int i = sample->count; i-- > 0;)
		from[i] = DatumGetInt32(binaryheap_remove_first(sampler->highest));

	for (int start = 0; start < sample->count; start++)
	{
		uint64 first_row = sample->rows[start];

		memcpy(first, sample->vectors + start * dims, dims * sizeof(float));
		for (int to = start; from[to] != to;)
		{
			int next = from[to];

			CHECK_FOR_INTERRUPTS();
			memcpy(sample->vectors + to * dims,
				   next == start ? first : sample->vectors + next * dims, dims * sizeof(float));
			sample->rows[to] = next == start ? first_row : sample->rows[next];
			from[to] = to;
			to = next;
		}
	}
	pfree(from);
	pfree(first);
}

static Sample
allocate_sample(const Source *source, Size capacity)
{
	Size head = TYPEALIGN(CACHE_LINE, capacity * sizeof(uint64));
	char *memory = crew_alloc(source->crew,
							  head + Max(capacity, 1) * source->store->meta.dims * sizeof(float));

	return (Sample){.rows = (uint64 *) memory, .vectors = (float *) (memory + head)};
}

static Sample
draw_in_one_pass(const Source *source, int capacity)
{
	const Meta *meta = &source->store->meta;
	Sampler sampler = {.sample = allocate_sample(source, capacity),
					   .capacity = capacity,
					   .dims = meta->dims,
					   .shared_rows = meta->metric == METRIC_MAXSIM};

	sampler.hashes = palloc(capacity * sizeof(uint64));
	sampler.highest = binaryheap_allocate(capacity, compare_slots, sampler.hashes);
	for (int part = 0; part < source_parts(source); part++)
		source_scan(source, part, offer, &sampler);
	sort_slots(&sampler);
	binaryheap_free(sampler.highest);
	pfree(sampler.hashes);
	return sampler.sample;
}

/* An entry of a spool.  Once it is chosen, "order" is its slot in the sample. */
typedef struct Pick
{
	uint64 order;
	uint64 place; /* its part, then its number there */
} Pick;

#define NUMBER_BITS 48

#define ST_SORT sort_by_order
#define ST_ELEMENT_TYPE Pick
#define ST_COMPARE(a, b)                                                                           \
	((a)->order != (b)->order ? ((a)->order > (b)->order ? 1 : -1)                                 \
							  : ((a)->place > (b)->place) - ((a)->place < (b)->place))
#define ST_CHECK_FOR_INTERRUPTS
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

#define ST_SORT sort_by_place
#define ST_ELEMENT_TYPE Pick
#define ST_COMPARE(a, b) (((a)->place > (b)->place) - ((a)->place < (b)->place))
#define ST_CHECK_FOR_INTERRUPTS
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

/*
 * Put the lowest hashes up to a limit in order, at most "wanted" of them, and return their number.
 * There is room for twice as many.
 */
static int
pick_lowest(const Source *source, uint64 limit, int wanted, Pick *picks)
{
	int count = 0;

	for (int part = 0; part < source->spool_parts; part++)
	{
		SpoolPart spool = source_spool(source, part);
		BufFile *hashes = spool_open_hashes(&spool);
		Pick pick = {.place = (uint64) part << NUMBER_BITS};

		for (; crew_read(hashes, &pick.order, sizeof(uint64), true); pick.place++)
		{
			if (pick.order <= limit)
				picks[count++] = pick;
			if (count < 2 * wanted)
				continue;
			sort_by_order(picks, count);
			count = wanted;
			limit = picks[wanted - 1].order;
		}
		if (hashes != NULL)
			BufFileClose(hashes);
	}
	sort_by_order(picks, count);
	return Min(count, wanted);
}

typedef struct Gathering
{
	const int64 *starts; /* of each part among the picks */
	Pick *picks;
	Sample sample; /* its pointers come first too */
	SourceName name;
	Source *source;
} Gathering;

static void
gather_part(void *state, int part)
{
	const Gathering *gathering = state;
	const Sample *sample = &gathering->sample;
	SpoolPart spool = source_spool(gathering->source, part);
	Pick *picks = gathering->picks + gathering->starts[part];
	Size count = gathering->starts[part + 1] - gathering->starts[part];

	sort_by_place(picks, count);
	for (Size i = 0; i < count; i++)
	{
		ItemPointerData row;

		spool_read(&spool, picks[i].place % (UINT64CONST(1) << NUMBER_BITS), &row,
				   sample->vectors + picks[i].order * spool.dims);
		sample->rows[picks[i].order] = row_number(&row);
	}
	spool_close(&spool);
	crew_count(gathering->source->crew, (int64) count);
}

static void *
begin_worker(Crew *crew, const void *argument)
{
	Gathering *gathering = unconstify(void *, argument);

	gathering->source = source_open(crew, &gathering->name);
	return gathering;
}

static void
end_worker(void *state)
{
	source_close(((Gathering *) state)->source);
}

CREW_JOB(batchivf_gather_job, Gathering, 4, begin_worker, gather_part, end_worker);

static Sample
draw_from_spool(const Source *source, int capacity)
{
	int parts = source->spool_parts;
	int wanted = (int) Min(capacity, source->entries);
	double share = (wanted + 5 * sqrt(wanted)) / source->entries;
	Pick *lowest = palloc_huge(sizeof(Pick) * 2 * wanted);
	int64 *starts = crew_alloc(source->crew, (parts + 2) * sizeof(int64) + wanted * sizeof(Pick));
	Gathering gathering = {.starts = starts,
						   .picks = (Pick *) (starts + parts + 2),
						   .name = source_name(source),
						   .source = unconstify(Source *, source)};

	/* Hashes are even, so nearly always enough of them lie in that share of their range. */
	if (share >= 1 || pick_lowest(source, (uint64) ldexp(share, 64), wanted, lowest) < wanted)
		pick_lowest(source, PG_UINT64_MAX, wanted, lowest);
	for (int i = 0; i < wanted; i++)
		starts[(lowest[i].place >> NUMBER_BITS) + 2]++;
	for (int part = 0; part < parts; part++)
		starts[part + 2] += starts[part + 1];
	for (int i = 0; i < wanted; i++)
		gathering.picks[starts[(lowest[i].place >> NUMBER_BITS) + 1]++] =
			(Pick){i, lowest[i].place};
	pfree(lowest);

	gathering.sample = allocate_sample(source, wanted);
	gathering.sample.count = wanted;
	gathering.sample.population = source->entries;
	progress_phase(source->store->index, PHASE_SAMPLE, wanted);
	crew_run(source->crew, &batchivf_gather_job, &gathering, &gathering, parts);
	crew_free(source->crew, starts);
	return gathering.sample;
}

Sample
sample_draw(const Source *source, int capacity)
{
	progress_phase(source->store->index, PHASE_SAMPLE, (int64) source->entries);
	if (source->spool_parts > 0)
		return draw_from_spool(source, Max(capacity, 1));
	return draw_in_one_pass(source, Max(capacity, 1));
}

/* Their positions in the sample, after "first". */
static int
find_leaders(const Meta *meta, const Sample *sample, int first, int32 *leaders)
{
	RowSample pool = {(Metric) meta->metric, sample->vectors + (Size) first * meta->dims,
					  Min(sample->count, LEADERS_POOL) - first, (int) meta->dims};
	float reach =
		pool.metric != METRIC_MAXSIM && first >= FEWEST_LEADERS ? siblings_group_reach(&pool) : 0;
	int found = reach > 0 ? siblings_find_leaders(&pool, reach, first, leaders, NULL) : 0;

	return found >= FEWEST_LEADERS ? found : 0;
}

Sample
sample_hold_out(const Source *source, const Sample *sample, int count)
{
	Size dims = source->store->meta.dims;
	int32 *leaders = palloc(sizeof(int32) * count);
	int found = find_leaders(&source->store->meta, sample, count, leaders);
	Sample held_out = allocate_sample(source, count + found);

	held_out.count = count + found;
	held_out.leaders = found;
	held_out.population = sample->population;
	for (int i = 0; i < held_out.count; i++)
	{
		Size from = i < count ? i : count + leaders[i - count];

		held_out.rows[i] = sample->rows[from];
		memcpy(held_out.vectors + i * dims, sample->vectors + from * dims, sizeof(float) * dims);
	}
	pfree(leaders);
	return held_out;
}
