/*
 * bucket_rewrite.c
 *	  Sorts the entries of some buckets, cuts them into new buckets of even size,
 *	  and writes a new directory.
 *
 * All of that is written aside, and the caller's one record on the metapage
 * swaps it in.  A crash before that record orphans the new pages; a crash after
 * it, the old ones.  Inserts go to the old buckets until the very end, when they
 * are locked out and the last of their entries are moved.  The old directory
 * never changes afterwards, so a search that still reads it finds every row
 * that its snapshot sees.
 */
#include "postgres.h"

#include "port/pg_bswap.h"

#include "storage/append.h"
#include "storage/buckets.h"
#include "storage/locks.h"
#include "storage/pack.h"
#include "work/record_sort.h"

/* Late entries are moved beside the inserts, this often at most, until only so few are left. */
#define CATCH_UP_PASSES 4
#define FEW_LATE_ENTRIES 200

/* Big-endian, so that its bytes give the order.  The code follows, then the attributes. */
typedef struct SortRecord
{
	uint32 hash[2];
	uint32 list;
	uint32 serial;
	ItemPointerData row;
	uint16 padding;
} SortRecord;

/* Old buckets, and the new ones that replace them. */
typedef struct Replacement
{
	BucketRange old;
	BucketRange fresh;
} Replacement;

struct BucketRewrite
{
	MemoryContext context;
	Generation buckets;
	const Model *model;
	Size budget;

	ListEntry *old; /* of a replaced bucket, pending.count is how many have been moved */
	EntryKey *old_fences;
	uint32 old_done; /* those before it have their place in the new directory */

	ListEntry *fresh;
	EntryKey *fences;
	uint32 count;
	uint32 capacity;
	List *replacements;
	const Replacement *catching_up;

	RecordSort *sort;
	uint64 sorted;
};

BucketRewrite *
rewrite_begin(const Generation *generation, const Model *model, Size budget)
{
	MemoryContext caller = enter_new_context("batchivf buckets");
	BucketRewrite *rewrite = palloc0(sizeof(BucketRewrite));

	rewrite->context = CurrentMemoryContext;
	rewrite->model = model;
	rewrite->budget = budget;
	generation_open_buckets(generation, &rewrite->buckets);
	rewrite->capacity = rewrite->buckets.data.lists;
	rewrite->old = palloc_huge(rewrite->capacity * sizeof(ListEntry));
	rewrite->fresh = palloc_huge(rewrite->capacity * sizeof(ListEntry));
	rewrite->fences = palloc_huge(rewrite->capacity * sizeof(EntryKey));
	rewrite->old_fences = buckets_read_fences(&rewrite->buckets);
	MemoryContextSwitchTo(caller);
	return rewrite;
}

void
rewrite_add(BucketRewrite *rewrite, const Entry *entry)
{
	Size code_bytes = rewrite->buckets.data.code_bytes;
	Size attribute_bytes = rewrite->buckets.store->fields.bytes;
	EntryKey key = entry_key(entry->attributes);
	char *record;

	if (rewrite->sort == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(rewrite->context);

		rewrite->sort =
			record_sort_begin(sizeof(SortRecord) + code_bytes + attribute_bytes, rewrite->budget);
		MemoryContextSwitchTo(caller);
	}
	record = record_sort_room(rewrite->sort);
	*(SortRecord *) record =
		(SortRecord){.hash = {pg_hton32((uint32) (key.hash >> 32)), pg_hton32((uint32) key.hash)},
					 .list = pg_hton32(key.list),
					 .serial = pg_hton32(key.serial),
					 .row = entry->row};
	if (code_bytes > 0)
		memcpy(record + sizeof(SortRecord), entry->code, code_bytes);
	memcpy(record + sizeof(SortRecord) + code_bytes, entry->attributes, attribute_bytes);
	record_sort_add(rewrite->sort);
	rewrite->sorted++;
}

static void
add_entry(void *rewrite, const Entry *entry)
{
	rewrite_add(rewrite, entry);
}

static Entry
next_sorted(BucketRewrite *rewrite)
{
	const SortRecord *record = (const SortRecord *) record_sort_next(rewrite->sort);
	const uint8 *code = (const uint8 *) (record + 1);

	return (Entry){.row = record->row,
				   .code = code,
				   .attributes = (const char *) code + rewrite->buckets.data.code_bytes};
}

/* Add an empty bucket to the new directory, and return its number. */
static uint32
add_bucket(BucketRewrite *rewrite, EntryKey fence)
{
	if (rewrite->count == rewrite->capacity)
	{
		rewrite->capacity *= 2;
		rewrite->fresh = repalloc_huge(rewrite->fresh, rewrite->capacity * sizeof(ListEntry));
		rewrite->fences = repalloc_huge(rewrite->fences, rewrite->capacity * sizeof(EntryKey));
	}
	rewrite->fresh[rewrite->count] = (ListEntry){0};
	rewrite->fences[rewrite->count] = fence;
	return rewrite->count++;
}

/* Leave places for old buckets that stay.  Their entries are copied once inserts are locked out. */
static void
keep_buckets(BucketRewrite *rewrite, uint32 end)
{
	Assert(end >= rewrite->old_done);
	for (; rewrite->old_done < end; rewrite->old_done++)
		add_bucket(rewrite, rewrite->old_fences[rewrite->old_done]);
}

/* There is at least one new bucket, and the first keeps the old fence, so no key is left out. */
static void
pack_sorted_entries(BucketRewrite *rewrite, EntryKey first_fence)
{
	uint64 left = rewrite->sorted;
	uint32 first = add_bucket(rewrite, first_fence);

	for (uint32 bucket = first; left > 0; bucket++)
	{
		uint64 parts = left < BUCKET_ENTRIES ? 1 : (left + BUCKET_ENTRIES / 2) / BUCKET_ENTRIES;
		uint64 count = Min(TYPEALIGN64(BLOCK_ROWS, (left + parts - 1) / parts), left);
		Packer *packer = pack_begin(&rewrite->buckets, rewrite->model, count, false);

		for (uint64 i = 0; i < count; i++)
		{
			Entry entry = next_sorted(rewrite);

			if (i == 0 && bucket > first)
				add_bucket(rewrite, entry_key(entry.attributes));
			pack_add(packer, &entry);
		}
		rewrite->fresh[bucket].packed = pack_finish(packer);
		rewrite->fresh[bucket].packed_count = (uint32) count;
		left -= count;
	}
	if (rewrite->sort != NULL)
		record_sort_end(rewrite->sort);
	rewrite->sort = NULL;
	rewrite->sorted = 0;
}

uint64
rewrite_replace(BucketRewrite *rewrite, BucketRange range)
{
	MemoryContext caller = MemoryContextSwitchTo(rewrite->context);
	Replacement *replacement = palloc(sizeof(Replacement));
	uint64 pages = 0;

	keep_buckets(rewrite, range.first);
	for (uint32 bucket = range.first; bucket <= range.last; bucket++)
	{
		ListView view;

		listview_open(&rewrite->buckets, (int) bucket, &view);
		listview_visit(&view, rewrite->model, 0, add_entry, rewrite);
		rewrite->old[bucket] = view.entry;
		pages += (uint64) view.packed.pages + view.records.pages;
		listview_close(&view);
	}
	*replacement = (Replacement){.old = range, .fresh.first = rewrite->count};
	pack_sorted_entries(rewrite, rewrite->old_fences[range.first]);
	replacement->fresh.last = rewrite->count - 1;
	rewrite->replacements = lappend(rewrite->replacements, replacement);
	rewrite->old_done = range.last + 1;
	MemoryContextSwitchTo(caller);
	return pages;
}

static void
move_late_entry(void *arg, const Entry *entry)
{
	BucketRewrite *rewrite = arg;
	EntryKey key = entry_key(entry->attributes);
	BucketRange range = rewrite->catching_up->fresh;

	while (range.first < range.last)
	{
		uint32 middle = range.last - (range.last - range.first) / 2;

		if (buckets_compare(rewrite->fences[middle], key) <= 0)
			range.first = middle;
		else
			range.last = middle - 1;
	}
	append_to_pending(&rewrite->buckets, &rewrite->fresh[range.first].pending, entry);
}

/* Move what has been inserted into the replaced buckets since; returns how many entries. */
static uint64
catch_up(BucketRewrite *rewrite)
{
	uint64 moved = 0;
	ListCell *cell;

	foreach (cell, rewrite->replacements)
	{
		const Replacement *replacement = rewrite->catching_up = lfirst(cell);

		for (uint32 bucket = replacement->old.first; bucket <= replacement->old.last; bucket++)
		{
			uint32 *seen = &rewrite->old[bucket].pending.count;
			ListView view;

			listview_open(&rewrite->buckets, (int) bucket, &view);
			listview_visit_pending(&view, rewrite->model, *seen, move_late_entry, rewrite);
			moved += view.entry.pending.count - *seen;
			*seen = view.entry.pending.count;
			listview_close(&view);
		}
	}
	return moved;
}

static void
copy_kept_buckets(BucketRewrite *rewrite)
{
	uint32 from = 0;
	uint32 to = 0;
	ListCell *cell;

	generation_read_lists(&rewrite->buckets, 0, (int) rewrite->buckets.data.lists, rewrite->old);
	foreach (cell, rewrite->replacements)
	{
		const Replacement *replacement = lfirst(cell);

		memcpy(rewrite->fresh + to, rewrite->old + from,
			   (replacement->old.first - from) * sizeof(ListEntry));
		from = replacement->old.last + 1;
		to = replacement->fresh.last + 1;
	}
	memcpy(rewrite->fresh + to, rewrite->old + from, (rewrite->count - to) * sizeof(ListEntry));
}

RunRef
rewrite_finish(BucketRewrite *rewrite, uint32 *bucket_count)
{
	MemoryContext caller = MemoryContextSwitchTo(rewrite->context);
	Store *store = rewrite->buckets.store;
	bool paced = store->paced;
	RunRef directory;

	Assert(rewrite->sorted == 0);
	keep_buckets(rewrite, rewrite->buckets.data.lists);
	for (int pass = 0; pass < CATCH_UP_PASSES; pass++)
	{
		if (catch_up(rewrite) <= FEW_LATE_ENTRIES)
			break;
	}

	locks_acquire(store->index, INSERT_LOCK_EXCLUSIVE);
	store->paced = false; /* inserts are waiting */
	catch_up(rewrite);
	copy_kept_buckets(rewrite);
	directory = generation_write_buckets(store, rewrite->fresh, rewrite->fences, rewrite->count);
	store->paced = paced;

	*bucket_count = rewrite->count;
	stream_close(&rewrite->buckets.directory);
	leave_context(caller);
	return directory;
}
