/*
 * keys.h
 *	  From the values of an index's key columns to the 64-bit hash that it keeps
 *	  rows together by.
 *
 * Equal values have equal hashes, in the sense of the type's own equality and
 * the column's collation.  Unequal ones may too, so a hash only narrows a
 * search: the condition itself is still tested on every row that is returned.
 */
#ifndef BATCHIVF_KEYS_H
#define BATCHIVF_KEYS_H

#include "fmgr.h"
#include "utils/relcache.h"

/* Of one key column's value, uncompressed; about a B-tree's limit. */
#define MAX_KEY_BYTES 2700

/*
 * How a column is hashed.  A build chooses, and the choice is stored, since an extension's
 * update can give a type a better way.  Never renumber.
 */
typedef enum KeyMethod
{
	KEY_INTEGER = 1,
	KEY_HASH_64 = 2, /* the extended function of the type's hash operator class */
	KEY_HASH_32 = 3,
	KEY_IMAGE = 4,	  /* its bytes: the type says that equal values have equal ones */
	KEY_UNGROUPED = 5 /* there is no way, so all values have one hash */
} KeyMethod;

/* Hashes values of one type as a key column's. */
typedef struct KeyHasher
{
	KeyMethod method;
	Oid collation;
	int16 length;
	bool by_value;
	FmgrInfo function;
} KeyHasher;

/* The hashes from first to last, inclusive. */
typedef struct KeyRange
{
	uint64 first;
	uint64 last;
} KeyRange;

/* Columns count from 0.  An error if the column's type has no equality. */
extern KeyMethod key_choose_method(Relation index, int column);

/* Does "column OPERATOR value", under this collation, hold only where their hashes are equal? */
extern bool key_is_fixed_by(Relation index, int column, KeyMethod method, Oid opno, Oid collation);

/* For the right side of such an operator or, with InvalidOid, for the column itself. */
extern void key_hasher_init(KeyHasher *hasher, Relation index, int column, KeyMethod method,
							Oid opno);
extern uint64 key_hash(KeyHasher *hasher, Datum value, bool isnull);

/*
 * The hashes of the rows whose first "fixed" key columns, of "count", have these hashes.  The
 * first column decides the high bits, so that fixing it alone still gives one range.
 */
extern KeyRange key_range(const uint64 *hashes, int fixed, int count);

/* Sort ranges of equal lengths, and drop repeats.  Returns how many are left. */
extern int key_ranges_sort(KeyRange *ranges, int count);

#endif
