/*
 * selector.c
 *	  Finds keys among the buckets, and chooses each chunk's entries.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "port/pg_bitutils.h"

#include "search/selector.h"

/* Of a bucket's pending entries, only so many are read to count those of a key. */
#define PENDING_TO_COUNT 4096

/* Start with a bit for each of the chunk's entries. */
static void
want_all(Selector *selector, Chunk *chunk)
{
	int blocks = chunk_blocks(chunk);

	selector->wanted =
		scratch_reserve(&selector->bits, selector->reader->context, 2 * sizeof(uint32) * blocks);
	for (int block = 0; block < blocks; block++)
		selector->wanted[block] = chunk_wanted(chunk, block);
	chunk->wanted = selector->wanted;
	if (selector->selection->test != NULL)
		selector->tested = memset(selector->wanted + blocks, 0, sizeof(uint32) * blocks);
}

static bool
any_wanted(const Chunk *chunk)
{
	uint32 bits = 0;

	for (int block = 0; block < chunk_blocks(chunk); block++)
		bits |= chunk->wanted[block];
	return bits != 0;
}

static void
want_keys(Selector *selector, const Chunk *chunk, const KeyRange *keys, int count)
{
	const uint64 *hashes = reader_field(selector->reader, FIELD_HASH);

	if (hashes != NULL)
		selection_test_hashes(hashes, keys, count, chunk_blocks(chunk), selector->wanted);
}

/* About how many of a bucket's pending entries have a key. */
static double
count_pending(Selector *selector, int generation, ListView *bucket, const KeyRange *key)
{
	double read = 0;
	double found = 0;
	Chunk chunk;

	reader_start_bucket(selector->reader, generation, bucket, 0, 0);
	while (read < PENDING_TO_COUNT && reader_advance(selector->reader, &chunk))
	{
		want_all(selector, &chunk);
		want_keys(selector, &chunk, key, 1);
		found += (double) pg_popcount((const char *) chunk.wanted,
									  chunk_blocks(&chunk) * (int) sizeof(uint32));
		read += chunk.count;
	}
	return found > 0 ? found * bucket->entry.pending.count / read : 0;
}

/* Look at the first or the last of a key's buckets, which it may share with others. */
static void
measure_edge(Selector *selector, int generation, const KeyRange *key, uint32 number, KeyRun *run)
{
	KeyRuns *all = &selector->keys[generation];
	ListView *bucket = reader_open_bucket(selector->reader, generation, number);
	uint32 from = 0;
	uint32 to = bucket->entry.packed_count;

	if (reader_is_stale(selector->reader))
		return;
	if (number == run->buckets.first)
		run->from = from = listview_search(bucket, FIELD_HASH, 0, to, key->first, false);
	if (number == run->buckets.last)
		run->to = to = listview_search(bucket, FIELD_HASH, from, to, key->last, true);
	all->entries += to - from + count_pending(selector, generation, bucket, key);
	all->pending += bucket->entry.pending.count;
}

/* The buckets between those hold nothing else. */
static void
measure_middle(Selector *selector, int generation, BucketRange range)
{
	KeyRuns *all = &selector->keys[generation];
	ListEntry entries[64];

	for (uint32 first = range.first + 1; first < range.last; first += lengthof(entries))
	{
		int count = (int) Min(range.last - first, lengthof(entries));

		if (!generation_read_lists(reader_buckets(selector->reader, generation), (int) first, count,
								   entries))
			return;
		for (int i = 0; i < count; i++)
		{
			all->entries += (double) entries[i].packed_count + entries[i].pending.count;
			all->pending += entries[i].pending.count;
		}
	}
}

const KeyRuns *
selector_find_keys(Selector *selector, int generation)
{
	const Selection *selection = selector->selection;
	KeyRuns *all = &selector->keys[generation];
	Reader *reader = selector->reader;

	if (all->runs != NULL)
		return all;
	all->runs = MemoryContextAllocHuge(reader->context, selection->key_count * sizeof(KeyRun));
	for (int i = 0; i < selection->key_count && !reader_is_stale(reader); i++)
	{
		const KeyRange *key = &selection->keys[i];
		KeyRun *run = &all->runs[i];

		CHECK_FOR_INTERRUPTS();
		run->buckets = buckets_for_keys(reader_buckets(reader, generation), *key);
		measure_edge(selector, generation, key, run->buckets.first, run);
		measure_middle(selector, generation, run->buckets);
		if (run->buckets.last > run->buckets.first)
			measure_edge(selector, generation, key, run->buckets.last, run);
		all->buckets += run->buckets.last - run->buckets.first + 1;
	}
	reader_is_stale(reader);
	return all;
}

void
selector_start_list(Selector *selector, int generation, int list)
{
	selector->among_buckets = false;
	reader_start_list(selector->reader, generation, list);
}

void
selector_start_unranked(Selector *selector, int list)
{
	selector->among_buckets = false;
	reader_start_unranked(selector->reader, list);
}

/* Start the reader on the next bucket that may have the key's entries, or the next key's. */
static bool
next_bucket(Selector *selector)
{
	Reader *reader = selector->reader;
	const KeyRun *runs = selector->keys[selector->generation].runs;
	BucketRange *left = &selector->left;
	const KeyRun *run;
	ListView *bucket;

	if (reader->stale ||
		(left->first > left->last && ++selector->key >= selector->selection->key_count))
		return false;
	run = &runs[selector->key];
	if (left->first > left->last)
		*left = selector->list == ALL_LISTS
					? run->buckets
					: buckets_for_list(reader_buckets(reader, selector->generation), run->buckets,
									   selector->list);
	bucket = reader_open_bucket(reader, selector->generation, left->first);
	if (reader_is_stale(reader))
		return false;

	selector->from = left->first == run->buckets.first ? run->from : 0;
	selector->to = left->first == run->buckets.last ? run->to : bucket->entry.packed_count;
	if (selector->list != ALL_LISTS)
	{
		selector->from = listview_search(bucket, FIELD_LIST, selector->from, selector->to,
										 selector->list, false);
		selector->to =
			listview_search(bucket, FIELD_LIST, selector->from, selector->to, selector->list, true);
	}
	left->first++;
	reader_start_bucket(reader, selector->generation, bucket, selector->from, selector->to);
	return !reader_is_stale(reader);
}

void
selector_start_keys(Selector *selector, int generation, int list)
{
	selector_find_keys(selector, generation);
	selector->among_buckets = true;
	selector->generation = generation;
	selector->list = list;
	selector->key = -1;
	selector->left = (BucketRange){1, 0};
	next_bucket(selector);
}

/* A bucket's packed entries are chosen by their places, and its pending ones by their fields. */
static void
want_bucket_entries(Selector *selector, const Chunk *chunk)
{
	const uint32 *lists;

	if (!(chunk->first_vector & PLACE_PENDING))
	{
		if (chunk->first_vector < selector->from)
			selector->wanted[0] &= PG_UINT32_MAX << (selector->from - chunk->first_vector);
		return;
	}
	want_keys(selector, chunk, &selector->selection->keys[selector->key], 1);
	lists = selector->list != ALL_LISTS ? reader_field(selector->reader, FIELD_LIST) : NULL;
	for (int i = 0; lists != NULL && i < chunk->count; i++)
		selector->wanted[i / BLOCK_ROWS] &=
			~((uint32) (lists[i] != (uint32) selector->list) << i % BLOCK_ROWS);
}

static void
apply_test(Selector *selector, const Chunk *chunk, const ColumnTest *test)
{
	Reader *reader = selector->reader;
	int field = FIELD_SLOT(test->column);
	const void *array;

	if (test->kind != TEST_IS_NULL && test->kind != TEST_NOT_NULL &&
		(array = reader_field(reader, field)) != NULL)
		selection_test_values(test, array, field_bytes(reader->fields, field), chunk_blocks(chunk),
							  selector->wanted);
	if (any_wanted(chunk) && (array = reader_field(reader, FIELD_IS_NULL(test->column))) != NULL)
		selection_test_nulls(array, test->kind == TEST_IS_NULL, chunk_blocks(chunk),
							 selector->wanted);
}

/* Returns false if no entry is wanted. */
static bool
choose_entries(Selector *selector, Chunk *chunk)
{
	const Selection *selection = selector->selection;

	want_all(selector, chunk);
	if (selector->among_buckets)
		want_bucket_entries(selector, chunk);
	else if (selection->fixes_keys)
		want_keys(selector, chunk, selection->keys, selection->key_count);
	for (int i = 0; i < selection->test_count && any_wanted(chunk); i++)
		apply_test(selector, chunk, &selection->tests[i]);
	return any_wanted(chunk);
}

bool
selector_next_chunk(Selector *selector, Chunk *chunk)
{
	Reader *reader = selector->reader;

	if (selector->selection == NULL)
		return reader_next_chunk(reader, chunk);
	if (selector->among_buckets && selector->key >= selector->selection->key_count)
		return false;
	do
	{
		while (reader_advance(reader, chunk))
		{
			if (choose_entries(selector, chunk))
				return reader_read_blocks(reader, chunk);
		}
	} while (selector->among_buckets && next_bucket(selector));
	return false;
}

void
selector_prefetch_list(Selector *selector, int generation, int list)
{
	const Selection *selection = selector->selection;

	if (selector_fixes_keys(selector))
		reader_prefetch_field(selector->reader, generation, list, FIELD_HASH);
	else if (selection != NULL && selection->test_count > 0)
		reader_prefetch_field(selector->reader, generation, list,
							  FIELD_SLOT(selection->tests[0].column));
	else
		reader_prefetch_list(selector->reader, generation, list);
}

/* Each entry is tested once, however many queries meet it. */
bool
selector_test_slowly(Selector *selector, int entry)
{
	const Selection *selection = selector->selection;
	Reader *reader = selector->reader;
	int block = entry / BLOCK_ROWS;
	uint32 bit = 1U << entry % BLOCK_ROWS;
	const char *slots[MAX_INDEX_COLUMNS];

	if (selector->tested[block] & bit)
		return (selector->wanted[block] & bit) != 0;
	selector->tested[block] |= bit;
	for (uint32 columns = selection->columns; columns != 0; columns &= columns - 1)
	{
		int column = pg_rightmost_one_pos32(columns);
		const char *array = reader_field(reader, FIELD_SLOT(column));
		const uint8 *is_null = reader_field(reader, FIELD_IS_NULL(column));

		if (reader->stale)
			return false;
		slots[column] =
			is_null[entry] ? NULL : array + entry * field_bytes(reader->fields, FIELD_SLOT(column));
	}
	if (!selection->test(selection->arg, slots))
		selector->wanted[block] &= ~bit;
	return (selector->wanted[block] & bit) != 0;
}
