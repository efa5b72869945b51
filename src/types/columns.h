/*
 * columns.h
 *	  What an entry keeps of its row's key and included columns: its attributes.
 *
 * The attributes are fields of fixed widths, end to end: an EntryKey if the
 * index has keys, then for each included column a slot and a byte that is 1 for
 * NULL.  An index with neither kind of column has none.
 *
 * The slot of a variable-length value is a 16-bit length, the value's bytes and
 * zeros.  If those do not fit, the length is SLOT_OVERFLOW and a hash of them
 * follows.  Either way, values with equal bytes have equal slots.
 */
#ifndef BATCHIVF_COLUMNS_H
#define BATCHIVF_COLUMNS_H

#include "types/keys.h"

#define MAX_INDEX_COLUMNS 32

/* The bytes of a variable-length value that a slot holds. */
#define DEFAULT_INCLUDE_BYTES 38
#define MIN_INCLUDE_BYTES 8
#define MAX_INCLUDE_BYTES 1024

#define SLOT_OVERFLOW PG_UINT16_MAX

/* Stored in the metapage. */
typedef struct ColumnSpec
{
	uint16 key_count;
	uint16 included_count;
	uint8 key_methods[MAX_INDEX_COLUMNS];
	uint16 slot_bytes[MAX_INDEX_COLUMNS];
} ColumnSpec;

/* Where an entry lies among the lists, and what it is grouped by.  Stored, but not aligned. */
typedef struct EntryKey
{
	uint32 list;
	uint32 serial; /* names it within that list: see storage/buckets.h */
	uint64 hash;
} EntryKey;

/* The numbers of the fields.  Without keys, the first three have no width. */
#define FIELD_LIST 0
#define FIELD_SERIAL 1
#define FIELD_HASH 2
#define FIELD_SLOT(included) (3 + 2 * (included))
#define FIELD_IS_NULL(included) (4 + 2 * (included))
#define MAX_FIELDS FIELD_SLOT(MAX_INDEX_COLUMNS)

typedef struct FieldLayout
{
	int count;
	int bytes; /* of all, padded to a multiple of 4 */
	uint16 offsets[MAX_FIELDS + 1];
} FieldLayout;

static inline Size
field_bytes(const FieldLayout *layout, int field)
{
	return layout->offsets[field + 1] - layout->offsets[field];
}

static inline EntryKey
entry_key(const char *attributes)
{
	EntryKey key;

	memcpy(&key, attributes, sizeof(key));
	return key;
}

static inline void
entry_key_set_home(char *attributes, uint32 list, uint32 serial)
{
	memcpy(attributes + offsetof(EntryKey, list), &list, sizeof(list));
	memcpy(attributes + offsetof(EntryKey, serial), &serial, sizeof(serial));
}

/* Check an index's definition, and decide how its columns are stored.  0 bytes is the default. */
extern void columns_choose(Relation index, int include_bytes, ColumnSpec *spec);

/* False if the spec is out of range. */
extern bool columns_lay_out(const ColumnSpec *spec, FieldLayout *layout);

/* Makes attributes of rows.  Lives in the current memory context. */
typedef struct AttributeWriter AttributeWriter;

extern AttributeWriter *columns_writer(Relation index, const ColumnSpec *spec);

/*
 * The attributes of a row, given all its index columns; valid until the next call.  The list
 * and the serial are 0.  A key that is too long is an error, if the row is alive.
 */
extern char *columns_write(AttributeWriter *writer, const Datum *values, const bool *isnull,
						   bool alive);

/* The type and the width of an included column's slots. */
typedef struct SlotType
{
	int16 length; /* the type's */
	bool by_value;
	uint16 bytes;
} SlotType;

extern SlotType slot_type(Relation index, const ColumnSpec *spec, int included);
extern void slot_write(const SlotType *type, Datum value, char *slot);

/* False if the value did not fit.  "room" is aligned, and VARHDRSZ longer than the slot. */
extern bool slot_read(const SlotType *type, const char *slot, char *room, Datum *value);

#endif
