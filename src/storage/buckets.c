/*
 * buckets.c
 *	  Finds buckets by binary search of their fences, where those lie in the
 *	  directory's pages.  The first fence is the lowest possible.
 */
#include "postgres.h"

#include "storage/append.h"
#include "storage/buckets.h"

static SortedArray
fence_hashes(const Generation *buckets)
{
	return (SortedArray){&buckets->directory, buckets->data.lists * sizeof(ListEntry),
						 sizeof(uint64)};
}

static SortedArray
fence_lists(const Generation *buckets)
{
	return (SortedArray){&buckets->directory,
						 buckets->data.lists * (sizeof(ListEntry) + sizeof(uint64)),
						 sizeof(uint32)};
}

/* Within a range: from the last bucket whose fence is below "low" to the last not above "high". */
static BucketRange
search_fences(Generation *buckets, SortedArray fences, BucketRange within, uint64 low, uint64 high)
{
	Store *store = buckets->store;
	uint32 first = stream_search(store, &fences, within.first + 1, within.last + 1, low, false);

	return (BucketRange){first - 1,
						 stream_search(store, &fences, first, within.last + 1, high, true) - 1};
}

BucketRange
buckets_for_keys(Generation *buckets, KeyRange keys)
{
	return search_fences(buckets, fence_hashes(buckets), (BucketRange){0, buckets->data.lists - 1},
						 keys.first, keys.last);
}

/* After the first of a hash's buckets, every fence has that hash, so their lists ascend. */
BucketRange
buckets_for_list(Generation *buckets, BucketRange of_hash, uint32 list)
{
	return search_fences(buckets, fence_lists(buckets), of_hash, list, list);
}

EntryKey *
buckets_read_fences(Generation *buckets)
{
	Size count = buckets->data.lists;
	Size bytes = count * (sizeof(uint64) + sizeof(uint32));
	EntryKey *fences = palloc_huge(count * sizeof(EntryKey));
	uint64 *hashes = palloc_huge(bytes);
	const uint32 *lists = (const uint32 *) (hashes + count);

	if (!stream_read(buckets->store, &buckets->directory, fence_hashes(buckets).position, bytes,
					 hashes))
		return NULL;
	for (Size i = 0; i < count; i++)
		fences[i] = (EntryKey){.list = lists[i], .hash = hashes[i]};
	pfree(hashes);
	return fences;
}

void
buckets_append(Generation *buckets, const Entry *entry)
{
	EntryKey key = entry_key(entry->attributes);
	BucketRange of_hash = buckets_for_keys(buckets, (KeyRange){key.hash, key.hash});

	append_to_list(buckets, (int) buckets_for_list(buckets, of_hash, key.list).last, entry, 0);
}
