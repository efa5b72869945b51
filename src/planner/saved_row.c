/*
 * saved_row.c
 *	  Copies rows out of slots and back.
 */
#include "postgres.h"

#include "utils/datum.h"
#include "utils/expandeddatum.h"

#include "compat.h"
#include "planner/saved_row.h"

static bool
is_expanded(Datum value, int length)
{
	return length == -1 && VARATT_IS_EXTERNAL_EXPANDED(DatumGetPointer(value));
}

static Size
flat_size(Datum value, int length)
{
	if (is_expanded(value, length))
		return EOH_get_flat_size(DatumGetEOHP(value));
	return datumGetSize(value, false, length);
}

static bool
is_by_reference(TupleTableSlot *slot, int column)
{
	return !slot->tts_isnull[column] && !TupleDescAttr(slot->tts_tupleDescriptor, column)->attbyval;
}

SavedRow *
saved_row_make(TupleTableSlot *slot, int count)
{
	TupleDesc desc = slot->tts_tupleDescriptor;
	Size header = MAXALIGN(offsetof(SavedRow, values) + count * (sizeof(Datum) + sizeof(bool)));
	Size size = header;
	SavedRow *row;
	char *data;

	slot_getsomeattrs(slot, count);
	for (int i = 0; i < count; i++)
		if (is_by_reference(slot, i))
			size += MAXALIGN(flat_size(slot->tts_values[i], TupleDescAttr(desc, i)->attlen));

	row = palloc_extended(size, MCXT_ALLOC_HUGE);
	row->size = size;
	row->isnull = (bool *) (row->values + count);
	data = (char *) row + header;
	for (int i = 0; i < count; i++)
	{
		Datum value = slot->tts_values[i];

		if (is_by_reference(slot, i))
		{
			int length = TupleDescAttr(desc, i)->attlen;
			Size bytes = flat_size(value, length);

			if (is_expanded(value, length))
				EOH_flatten_into(DatumGetEOHP(value), data, bytes);
			else
				memcpy(data, DatumGetPointer(value), bytes);
			value = PointerGetDatum(data);
			data += MAXALIGN(bytes);
		}
		row->values[i] = value;
		row->isnull[i] = slot->tts_isnull[i];
	}
	return row;
}

TupleTableSlot *
saved_row_store(const SavedRow *row, TupleTableSlot *slot)
{
	for (int i = 0; i < slot->tts_tupleDescriptor->natts; i++)
	{
		slot->tts_values[i] = row->values[i];
		slot->tts_isnull[i] = row->isnull[i];
	}
	return ExecStoreVirtualTuple(slot);
}
