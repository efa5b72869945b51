/*
 * keys.c
 *	  Hashes keys with their types' own functions, as hash partitioning does.
 *
 * Those are stable across releases and across pg_upgrade, which keeps the OIDs
 * of enums' values.  All types in a hash operator family hash alike, so a value
 * of another type than the column's needs no cast.
 */
#include "postgres.h"

#include "access/hash.h"
#include "access/nbtree.h"
#include "catalog/pg_type.h"
#include "common/hashfn.h"
#include "lib/qunique.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/typcache.h"

#include "compat.h"
#include "types/keys.h"

#define NULL_HASH UINT64CONST(0x9e3779b97f4a7c15)

/* With several key columns, the bits that those after the first share. */
#define LATER_COLUMNS_MASK ((UINT64CONST(1) << 28) - 1)

static TypeCacheEntry *
column_type(Relation index, int column)
{
	return lookup_type_cache(getBaseType(TupleDescAttr(RelationGetDescr(index), column)->atttypid),
							 TYPECACHE_EQ_OPR | TYPECACHE_HASH_PROC | TYPECACHE_HASH_EXTENDED_PROC |
								 TYPECACHE_HASH_OPFAMILY | TYPECACHE_BTREE_OPFAMILY);
}

static bool
has_equal_images(const TypeCacheEntry *type, Oid collation)
{
	Oid proc = get_opfamily_proc(type->btree_opf, type->btree_opintype, type->btree_opintype,
								 BTEQUALIMAGE_PROC);

	return OidIsValid(proc) && DatumGetBool(OidFunctionCall1Coll(
								   proc, collation, ObjectIdGetDatum(type->btree_opintype)));
}

KeyMethod
key_choose_method(Relation index, int column)
{
	const TypeCacheEntry *type = column_type(index, column);
	Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(index), column);

	if (!OidIsValid(type->eq_opr))
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_FUNCTION),
						errmsg("key column \"%s\" has type %s, which has no equality operator",
							   NameStr(attribute->attname), format_type_be(attribute->atttypid)),
						errhint("Make the key an expression of another type, or put the column "
								"under INCLUDE.")));

	/* hashint8 folds a number's halves together, which makes composite ids collide. */
	if (type->type_id == INT2OID || type->type_id == INT4OID || type->type_id == INT8OID)
		return KEY_INTEGER;
	if (OidIsValid(type->hash_extended_proc))
		return KEY_HASH_64;
	if (OidIsValid(type->hash_proc))
		return KEY_HASH_32;
	if (has_equal_images(type, index->rd_indcollation[column]))
		return KEY_IMAGE;
	ereport(NOTICE,
			(errmsg("key column \"%s\" will not make searches faster", NameStr(attribute->attname)),
			 errdetail("Type %s has no hash function.", format_type_be(attribute->atttypid))));
	return KEY_UNGROUPED;
}

static Oid
hash_function(const TypeCacheEntry *type, KeyMethod method, Oid value_type)
{
	return get_opfamily_proc(type->hash_opf, value_type, value_type,
							 method == KEY_HASH_64 ? HASHEXTENDED_PROC : HASHSTANDARD_PROC);
}

bool
key_is_fixed_by(Relation index, int column, KeyMethod method, Oid opno, Oid collation)
{
	const TypeCacheEntry *type = column_type(index, column);
	Oid own_collation = index->rd_indcollation[column];
	Oid left;
	Oid right;

	/* Strings that are equal under a deterministic collation are equal under any. */
	if (collation != own_collation && OidIsValid(collation) &&
		!get_collation_isdeterministic(collation))
		return false;
	if (method == KEY_UNGROUPED)
		return false;
	if (opno == type->eq_opr)
		return true;
	if (method == KEY_IMAGE || !op_in_opfamily(opno, type->hash_opf))
		return false;

	op_input_types(opno, &left, &right);
	if (method == KEY_INTEGER)
		return left == type->type_id && (right == INT2OID || right == INT4OID || right == INT8OID);

	/* hashname takes no notice of collations. */
	return left == type->hash_opintype && OidIsValid(hash_function(type, method, right)) &&
		   (!OidIsValid(own_collation) || get_collation_isdeterministic(own_collation));
}

void
key_hasher_init(KeyHasher *hasher, Relation index, int column, KeyMethod method, Oid opno)
{
	const TypeCacheEntry *type = column_type(index, column);
	Oid value_type = type->hash_opintype;
	Oid left;

	*hasher = (KeyHasher){.method = method,
						  .collation = index->rd_indcollation[column],
						  .length = type->typlen,
						  .by_value = type->typbyval};
	if (OidIsValid(opno) && opno != type->eq_opr)
	{
		op_input_types(opno, &left, &value_type);
		get_typlenbyval(value_type, &hasher->length, &hasher->by_value);
	}
	if (method == KEY_HASH_64 || method == KEY_HASH_32)
		fmgr_info(hash_function(type, method, value_type), &hasher->function);
}

static uint64
hash_integer(int64 value)
{
	return hash_bytes_extended((const unsigned char *) &value, sizeof(value), 0);
}

static uint64
hash_image(const KeyHasher *hasher, Datum value)
{
	struct varlena *bytes;

	if (hasher->length == sizeof(int64) && hasher->by_value)
		return hash_integer(DatumGetInt64(value));
	if (hasher->length == sizeof(int32) && hasher->by_value)
		return hash_integer(DatumGetInt32(value));
	if (hasher->by_value)
		return hash_integer(hasher->length == 1 ? (int8) DatumGetChar(value)
												: DatumGetInt16(value));
	if (hasher->length > 0)
		return hash_bytes_extended((const unsigned char *) DatumGetPointer(value), hasher->length,
								   0);
	bytes = PG_DETOAST_DATUM_PACKED(value);
	return hash_bytes_extended((const unsigned char *) VARDATA_ANY(bytes),
							   (int) VARSIZE_ANY_EXHDR(bytes), 0);
}

uint64
key_hash(KeyHasher *hasher, Datum value, bool isnull)
{
	if (isnull || hasher->method == KEY_UNGROUPED)
		return NULL_HASH;
	if (hasher->method == KEY_HASH_64)
		return hash_integer(DatumGetInt64(
			FunctionCall2Coll(&hasher->function, hasher->collation, value, UInt64GetDatum(0))));
	if (hasher->method == KEY_HASH_32)
		return hash_integer(
			DatumGetUInt32(FunctionCall1Coll(&hasher->function, hasher->collation, value)));
	return hash_image(hasher, value);
}

KeyRange
key_range(const uint64 *hashes, int fixed, int count)
{
	uint64 high = hashes[0] & ~LATER_COLUMNS_MASK;
	uint64 low = 0;

	Assert(fixed >= 1 && fixed <= count);
	if (count == 1)
		return (KeyRange){hashes[0], hashes[0]};
	if (fixed < count)
		return (KeyRange){high, high | LATER_COLUMNS_MASK};
	for (int i = 1; i < count; i++)
		low = hash_integer((int64) (low + hashes[i]));
	high |= low & LATER_COLUMNS_MASK;
	return (KeyRange){high, high};
}

static int
compare_ranges(const void *left, const void *right)
{
	const KeyRange *a = left;
	const KeyRange *b = right;

	return (a->first > b->first) - (a->first < b->first);
}

int
key_ranges_sort(KeyRange *ranges, int count)
{
	qsort(ranges, count, sizeof(KeyRange), compare_ranges);
	return (int) qunique(ranges, count, sizeof(KeyRange), compare_ranges);
}
