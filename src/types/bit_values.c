/*
 * bit_values.c
 *	  Turns bit strings, bytes and numbers into vectors of bits.
 */
#include "postgres.h"

#include "utils/varbit.h"

#include "compat.h"
#include "kernels/bits.h"
#include "types/bit_values.h"
#include "types/faults.h"

static void
check_length(int64 dims, int query_index)
{
	if (dims == 0 || dims > MAX_DIMENSIONS)
		fault_report(dims == 0 ? FAULT_EMPTY : FAULT_TOO_LONG, query_index);
}

void
bit_values_read(Datum value, int query_index, Vectors *out)
{
	/* A short header is left as it is, so the length may not be aligned. */
	const char *data = VARDATA_ANY(PG_DETOAST_DATUM_PACKED(value));
	int32 length;

	memcpy(&length, data, sizeof(length));
	check_length(length, query_index);
	*out = (Vectors){.dims = length, .count = 1, .bits = (const uint8 *) data + VARBITHDRSZ};
}

void
bit_values_unpack(Vectors *value)
{
	float *values = palloc(sizeof(float) * value->dims);

	bits_unpack(value->bits, value->dims, values);
	*value = (Vectors){values, value->dims, 1};
}

static void
unpack_bytes(const Space *space, const uint8 *bytes, int64 count, int query_index, Vectors *out)
{
	int64 dims = count == bits_bytes(space->dims) ? space->dims : count * 8;

	check_length(dims, query_index);
	if (dims % 8 != 0 && (bytes[count - 1] & 0xff >> dims % 8) != 0)
		ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION),
				errmsg("query vector has bits set beyond the column's %d", space->dims),
				errdetail("Its query_index is %d.", query_index),
				errhint("The first bit is the highest of the first byte."));
	*out = (Vectors){.dims = (int) dims, .count = 1, .bits = bytes};
	bit_values_unpack(out);
}

void
bit_values_read_bytes(const Space *space, Datum value, int query_index, Vectors *out)
{
	const bytea *bytes = DatumGetByteaPP(value);

	unpack_bytes(space, (const uint8 *) VARDATA_ANY(bytes), VARSIZE_ANY_EXHDR(bytes), query_index,
				 out);
}

/* Is each a whole number from 0 to "most"?  Written without branches, so that it is vectorised. */
static bool
are_whole(const float *values, int count, float most)
{
	int wrong = 0;

	for (int i = 0; i < count; i++)
		wrong |=
			(values[i] < 0) | (values[i] > most) | (values[i] + 0x1p23f - 0x1p23f != values[i]);
	return wrong == 0;
}

void
bit_values_from_numbers(const Space *space, int query_index, Vectors *query)
{
	bool packed = query->dims == bits_bytes(space->dims) && space->dims > 1;
	uint8 bytes[MAX_DIMENSIONS / 8] = {0};

	if (!are_whole(query->values, query->dims, packed ? PG_UINT8_MAX : 1))
		ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION),
				packed ? errmsg("query vector of packed bits must contain only bytes from 0 to 255")
					   : errmsg("query vector for a bit column must contain only 0 and 1"),
				errdetail("Its query_index is %d.", query_index),
				packed ? errhint("Send unsigned bytes, as numpy.packbits gives.")
					   : errhint("Quantize it as the rows were, as by binary_quantize(). Packed "
								 "bytes need a column of type bit(n) with 8 bits for each."));
	if (!packed)
		return;
	for (int i = 0; i < query->dims; i++)
		bytes[i] = (uint8) query->values[i];
	unpack_bytes(space, bytes, query->dims, query_index, query);
}
