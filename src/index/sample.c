/*
 * sample.c
 *	  Keeps the lowest hashes seen so far in a heap, each with a slot of the sample.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "lib/binaryheap.h"
#include "miscadmin.h"
#include "utils/memutils.h"

#include "index/rowkeys.h"
#include "index/sample.h"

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
offer(void *arg, ItemPointer row, const char *attributes, const float *vector)
{
	Sampler *sampler = arg;
	Sample *sample = &sampler->sample;
	Size bytes = sampler->dims * sizeof(float);
	uint64 hash;
	bool full = sample->count == sampler->capacity;
	int slot = full ? DatumGetInt32(binaryheap_first(sampler->highest)) : sample->count;

	CHECK_FOR_INTERRUPTS();
	if (vector == NULL)
		return;
	sample->population++;
	hash = row_lot(row);
	if (sampler->shared_rows)
		hash = hash_bytes_extended((const unsigned char *) vector, (int) bytes, hash);
	if (full && hash >= sampler->hashes[slot])
		return;

	sampler->hashes[slot] = hash;
	sample->rows[slot] = row_number(row);
	memcpy(sample->vectors + slot * sampler->dims, vector, bytes);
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

Sample
sample_draw(const Source *source, int capacity)
{
	const Meta *meta = &source->store->meta;
	Sampler sampler = {.capacity = Max(capacity, 1),
					   .dims = meta->dims,
					   .shared_rows = meta->metric == METRIC_MAXSIM};

	sampler.sample.vectors = MemoryContextAllocHuge(
		CurrentMemoryContext, sampler.capacity * sampler.dims * sizeof(float));
	sampler.sample.rows = palloc(sampler.capacity * sizeof(uint64));
	sampler.hashes = palloc(sampler.capacity * sizeof(uint64));
	sampler.highest = binaryheap_allocate(sampler.capacity, compare_slots, sampler.hashes);

	source_scan(source, offer, &sampler);
	sort_slots(&sampler);
	binaryheap_free(sampler.highest);
	pfree(sampler.hashes);
	return sampler.sample;
}
