/*
 * columns.c
 *	  Checks an index's columns, and turns their values into attributes and back.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "access/tupmacs.h"
#include "catalog/pg_type.h"
#include "common/hashfn.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "compat.h"
#include "types/columns.h"
#include "types/space.h"

/* By default, a varchar(n) or char(n) gets room for n bytes, up to this many. */
#define MOST_DECLARED_BYTES 126

StaticAssertDecl(sizeof(ColumnSpec) == 100, "ColumnSpec is on disk");
StaticAssertDecl(sizeof(EntryKey) == 16, "EntryKey is on disk");
StaticAssertDecl(INDEX_MAX_KEYS <= MAX_INDEX_COLUMNS, "a ColumnSpec describes every column");

struct AttributeWriter
{
	Relation index;
	ColumnSpec spec;
	FieldLayout layout;
	KeyHasher *hashers;
	SlotType *slots;
	char *attributes;
};

static Form_pg_attribute
included_attribute(Relation index, int included)
{
	return TupleDescAttr(RelationGetDescr(index), space_column(index) + 1 + included);
}

static int
choose_slot_bytes(Form_pg_attribute attribute, int include_bytes)
{
	int32 typmod = attribute->atttypmod;
	Oid type = getBaseTypeAndTypmod(attribute->atttypid, &typmod);

	if (attribute->attlen > MAX_INCLUDE_BYTES || attribute->attlen < -1)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("included column \"%s\" has a type that is longer than %d bytes",
							   NameStr(attribute->attname), MAX_INCLUDE_BYTES)));
	if (attribute->attlen > 0)
		return attribute->attlen;
	if (include_bytes == 0 && (type == VARCHAROID || type == BPCHAROID) && typmod > VARHDRSZ)
		include_bytes = Min(Max(typmod - VARHDRSZ, MIN_INCLUDE_BYTES), MOST_DECLARED_BYTES);
	return (int) sizeof(uint16) + (include_bytes > 0 ? include_bytes : DEFAULT_INCLUDE_BYTES);
}

void
columns_choose(Relation index, int include_bytes, ColumnSpec *spec)
{
	int keys = space_column(index);

	*spec = (ColumnSpec){.key_count = keys,
						 .included_count = IndexRelationGetNumberOfAttributes(index) - keys - 1};
	for (int i = 0; i < keys; i++)
	{
		if (space_names_metric(index, i))
			ereport(ERROR,
					(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
					 errmsg("column \"%s\" names a metric, but is not the index's last column",
							NameStr(TupleDescAttr(RelationGetDescr(index), i)->attname)),
					 errhint("A batchivf index has any number of keys, then one vector.")));
		spec->key_methods[i] = key_choose_method(index, i);
	}
	for (int i = 0; i < spec->included_count; i++)
		spec->slot_bytes[i] = choose_slot_bytes(included_attribute(index, i), include_bytes);
}

bool
columns_lay_out(const ColumnSpec *spec, FieldLayout *layout)
{
	uint16 *offsets = layout->offsets;
	bool keyed = spec->key_count > 0;

	if (spec->key_count + spec->included_count >= MAX_INDEX_COLUMNS)
		return false;
	offsets[FIELD_LIST] = 0;
	offsets[FIELD_SERIAL] = keyed ? offsetof(EntryKey, serial) : 0;
	offsets[FIELD_HASH] = keyed ? offsetof(EntryKey, hash) : 0;
	offsets[FIELD_SLOT(0)] = keyed ? sizeof(EntryKey) : 0;
	for (int i = 0; i < spec->included_count; i++)
	{
		if (spec->slot_bytes[i] > sizeof(uint16) + MAX_INCLUDE_BYTES)
			return false;
		offsets[FIELD_IS_NULL(i)] = offsets[FIELD_SLOT(i)] + spec->slot_bytes[i];
		offsets[FIELD_SLOT(i + 1)] = offsets[FIELD_IS_NULL(i)] + 1;
	}
	layout->count = FIELD_SLOT(spec->included_count);
	layout->bytes = (int) TYPEALIGN(4, offsets[layout->count]);
	return true;
}

SlotType
slot_type(Relation index, const ColumnSpec *spec, int included)
{
	Form_pg_attribute attribute = included_attribute(index, included);

	return (SlotType){attribute->attlen, attribute->attbyval, spec->slot_bytes[included]};
}

static void
write_varying(const SlotType *type, Datum value, char *slot)
{
	struct varlena *bytes = PG_DETOAST_DATUM_PACKED(value);
	Size size = VARSIZE_ANY_EXHDR(bytes);
	uint16 length = size <= type->bytes - sizeof(uint16) ? (uint16) size : SLOT_OVERFLOW;
	uint64 hash;

	memset(slot, 0, type->bytes);
	memcpy(slot, &length, sizeof(length));
	if (length != SLOT_OVERFLOW)
	{
		memcpy(slot + sizeof(length), VARDATA_ANY(bytes), size);
		return;
	}
	hash = hash_bytes_extended((const unsigned char *) VARDATA_ANY(bytes), (int) size, 0);
	memcpy(slot + sizeof(length), &hash, sizeof(hash));
}

void
slot_write(const SlotType *type, Datum value, char *slot)
{
	Datum aligned;

	if (type->length < 0)
		write_varying(type, value, slot);
	else if (type->by_value)
	{
		store_att_byval(&aligned, value, type->length);
		memcpy(slot, &aligned, type->bytes);
	}
	else
		memcpy(slot, DatumGetPointer(value), type->bytes);
}

bool
slot_read(const SlotType *type, const char *slot, char *room, Datum *value)
{
	uint16 length;

	if (type->length > 0)
	{
		memcpy(room, slot, type->bytes);
		*value = fetch_att(room, type->by_value, type->length);
		return true;
	}
	memcpy(&length, slot, sizeof(length));
	if (length > type->bytes - sizeof(length))
		return false;
	SET_VARSIZE(room, VARHDRSZ + length);
	memcpy(room + VARHDRSZ, slot + sizeof(length), length);
	*value = PointerGetDatum(room);
	return true;
}

AttributeWriter *
columns_writer(Relation index, const ColumnSpec *spec)
{
	AttributeWriter *writer = palloc(sizeof(AttributeWriter));

	*writer = (AttributeWriter){.index = index,
								.spec = *spec,
								.hashers = palloc(spec->key_count * sizeof(KeyHasher)),
								.slots = palloc(spec->included_count * sizeof(SlotType))};
	columns_lay_out(spec, &writer->layout);
	writer->attributes = palloc(writer->layout.bytes);
	for (int i = 0; i < spec->key_count; i++)
		key_hasher_init(&writer->hashers[i], index, i, spec->key_methods[i], InvalidOid);
	for (int i = 0; i < spec->included_count; i++)
		writer->slots[i] = slot_type(index, spec, i);
	return writer;
}

static void
check_key_length(Relation index, int column, Datum value)
{
	Size bytes = toast_raw_datum_size(value) - VARHDRSZ;

	if (bytes > MAX_KEY_BYTES)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("key of %zu bytes is too long for index \"%s\"", bytes,
							   RelationGetRelationName(index)),
						errdetail("Column \"%s\" is a key, and can have at most %d bytes.",
								  NameStr(TupleDescAttr(RelationGetDescr(index), column)->attname),
								  MAX_KEY_BYTES),
						errhint("Make the key a digest of the value, such as its md5.")));
}

char *
columns_write(AttributeWriter *writer, const Datum *values, const bool *isnull, bool alive)
{
	const uint16 *offsets = writer->layout.offsets;
	char *attributes = memset(writer->attributes, 0, writer->layout.bytes);
	int keys = writer->spec.key_count;
	uint64 hashes[MAX_INDEX_COLUMNS];

	for (int i = 0; i < keys; i++)
	{
		if (alive && !isnull[i] && writer->hashers[i].length == -1)
			check_key_length(writer->index, i, values[i]);
		hashes[i] = key_hash(&writer->hashers[i], values[i], isnull[i]);
	}
	if (keys > 0)
		memcpy(attributes, &(EntryKey){.hash = key_range(hashes, keys, keys).first},
			   sizeof(EntryKey));

	for (int i = 0; i < writer->spec.included_count; i++)
	{
		if (isnull[keys + 1 + i])
			attributes[offsets[FIELD_IS_NULL(i)]] = 1;
		else
			slot_write(&writer->slots[i], values[keys + 1 + i],
					   attributes + offsets[FIELD_SLOT(i)]);
	}
	return attributes;
}
