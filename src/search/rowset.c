/*
 * rowset.c
 *	  A set of row ids, as a hash table of small bitmaps.
 *
 * A bitmap covers 16 offsets in each of 4 table pages, which is dense both
 * when vectors are inline, a few to a page, and when they are toasted.
 */
#include "postgres.h"

#include "search/rowset.h"

typedef struct Patch
{
	uint64 key;
	uint64 bits;
	char status;
} Patch;

#define SH_PREFIX patches
#define SH_ELEMENT_TYPE Patch
#define SH_KEY_TYPE uint64
#define SH_KEY key
#define SH_HASH_KEY(table, key) ((uint32) (((key) *UINT64CONST(0x9e3779b97f4a7c15)) >> 32))
#define SH_EQUAL(table, a, b) ((a) == (b))
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

struct RowSet
{
	patches_hash *patches;
	Size max_bytes;
	int64 count;
};

static inline uint64
key_for(const ItemPointerData *row)
{
	return (uint64) (row->ip_posid >> 4) << 32 | BlockIdGetBlockNumber(&row->ip_blkid) >> 2;
}

static inline uint64
bit_for(const ItemPointerData *row)
{
	return UINT64CONST(1) << ((row->ip_blkid.bi_lo & 3) << 4 | (row->ip_posid & 15));
}

RowSet *
rowset_create(Size max_bytes)
{
	RowSet *set = palloc(sizeof(RowSet));

	*set = (RowSet){patches_create(CurrentMemoryContext, 16, NULL), max_bytes};
	return set;
}

void
rowset_free(RowSet *set)
{
	patches_destroy(set->patches);
	pfree(set);
}

bool
rowset_add(RowSet *set, ItemPointer row)
{
	patches_hash *table = set->patches;
	Patch *patch = patches_lookup(table, key_for(row));
	bool found;

	Assert(ItemPointerIsValid(row));
	if (patch == NULL)
	{
		/* While the table doubles, the old one is there too. */
		if (table->members >= table->grow_threshold &&
			3 * table->size * sizeof(Patch) > set->max_bytes)
			return false;
		patch = patches_insert(table, key_for(row), &found);
		patch->bits = 0;
	}
	set->count += (patch->bits & bit_for(row)) == 0;
	patch->bits |= bit_for(row);
	return true;
}

bool
rowset_contains(const RowSet *set, const ItemPointerData *row)
{
	Patch *patch = patches_lookup(set->patches, key_for(row));

	return patch != NULL && (patch->bits & bit_for(row)) != 0;
}

/* An invalid row id is never added, so it is never found. */
uint32
rowset_contains_each(const RowSet *set, const ItemPointerData *rows, int count)
{
	uint32 bits = 0;

	for (int i = 0; i < count; i++)
		bits |= (uint32) rowset_contains(set, &rows[i]) << i;
	return bits;
}

int64
rowset_count(const RowSet *set)
{
	return set->count;
}
