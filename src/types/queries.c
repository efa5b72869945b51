/*
 * queries.c
 *	  Splits the "queries" argument, however it is spelt, into its queries.
 */
#include "postgres.h"

#include <ctype.h>

#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "types/bit_values.h"
#include "types/queries.h"
#include "types/text.h"
#include "types/values.h"

#define EXCERPT_BYTES 20

/* Is an array of this depth a batch, and not one query?  A deeper one is an error. */
static bool
is_batch(const Space *space, int depth)
{
	int batch_depth = space->metric == METRIC_MAXSIM ? 3 : 2;

	if (depth > batch_depth)
		ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION),
				errmsg("queries must be at most a %d-D array under metric \"%s\", not %d-D",
					   batch_depth, metric_name(space->metric), depth));
	return depth == batch_depth;
}

/* Zero vectors add nothing to a maxsim distance.  A query of nothing else keeps one. */
static void
drop_padding(Vectors *query)
{
	int dims = query->dims;
	float *kept = NULL;
	int count = 0;

	while (query->count > 1 &&
		   vector_is_zero(query->values + (Size) (query->count - 1) * dims, dims))
		query->count--;

	/* Only padding that comes before a real vector calls for a copy. */
	for (int i = 0; i < query->count; i++)
	{
		const float *vector = query->values + (Size) i * dims;

		if (i == query->count - 1 || !vector_is_zero(vector, dims))
		{
			if (kept != NULL)
				memcpy(kept + (Size) count * dims, vector, dims * sizeof(float));
			count++;
		}
		else if (kept == NULL)
		{
			kept = palloc_extended((Size) query->count * dims * sizeof(float), MCXT_ALLOC_HUGE);
			memcpy(kept, query->values, (Size) count * dims * sizeof(float));
		}
	}
	query->count = count;
	if (kept != NULL)
		query->values = kept;
}

/* The batch's array is grown whenever its count reaches a power of two. */
static void
append_query(Vectors query, QueryBatch *batch)
{
	CHECK_FOR_INTERRUPTS();
	if (batch->count > 0 && (batch->count & (batch->count - 1)) == 0)
		batch->queries = repalloc_huge(batch->queries, (Size) batch->count * 2 * sizeof(Vectors));
	batch->queries[batch->count++] = query;
}

static void
append_numbers(const Space *space, Vectors query, QueryBatch *batch)
{
	values_round(space, batch->count + 1, &query);
	if (space->kind == KIND_BIT && query.count > 0)
		bit_values_from_numbers(space, batch->count + 1, &query);
	if (space->metric == METRIC_MAXSIM)
		drop_padding(&query);
	append_query(query, batch);
}

static void
read_grid(const Space *space, Grid *grid, QueryBatch *out)
{
	bool batch = is_batch(space, grid_depth(grid));
	int count = batch ? grid->shape[0] : 1;

	if (grid->axes > 0 && grid->shape[0] == 0)
		return;
	while (out->count < count)
	{
		Vectors query;

		grid_read(grid, batch ? 1 : 0, out->count + 1, &query);
		append_numbers(space, query, out);
	}
}

/* A bit string, or for a bytea its bytes' bits.  Neither passes for numbers, which may be packed.
 */
static void
read_bits(const Space *space, Datum value, Oid type, QueryBatch *out)
{
	Vectors query;

	if (type == BYTEAOID)
		bit_values_read_bytes(space, value, out->count + 1, &query);
	else
	{
		bit_values_read(value, out->count + 1, &query);
		if (query.dims == 1 && space->dims > 1)
			ereport(ERROR, errcode(ERRCODE_DATA_EXCEPTION),
					errmsg("query vector has 1 bit, but the column has %d", space->dims),
					errdetail("Its query_index is %d.", out->count + 1),
					errhint("A cast to bit or bit[] keeps one bit. Cast to bit(%d)[] or varbit[].",
							space->dims));
		bit_values_unpack(&query);
	}
	append_query(query, out);
}

static void
read_bit_array(const Space *space, Datum value, Oid element, QueryBatch *out)
{
	ArrayType *array = DatumGetArrayTypeP(value);
	ArrayIterator iterator = array_create_iterator(array, 0, NULL);
	bool isnull;

	is_batch(space, ARR_NDIM(array) + 1);
	while (array_iterate(iterator, &value, &isnull))
	{
		if (isnull)
			append_query((Vectors){0}, out);
		else
			read_bits(space, value, element, out);
	}
	array_free_iterator(iterator);
}

/* The spellings that only a column of bits has.  False if this is none of them. */
static bool
read_for_bits(const Space *space, Datum value, Oid type, QueryBatch *out)
{
	Oid element = get_base_element_type(type);
	Oid base = getBaseType(OidIsValid(element) ? element : type);
	bool is_bits = base == BITOID || base == VARBITOID;
	Grid grid;

	if (!OidIsValid(element) && is_bits)
		read_bits(space, value, base, out);
	else if (OidIsValid(element) && (is_bits || base == BYTEAOID))
		read_bit_array(space, value, base, out);
	else if (OidIsValid(element) && base == BOOLOID)
	{
		grid_open_booleans(&grid, value);
		read_grid(space, &grid, out);
	}
	else
		return false;
	return true;
}

static const char *
advise_on_file(const char *file, Size size)
{
	if (size >= 4 && memcmp(file, "PK\3\4", 4) == 0)
		return "This is a zip archive, such as a .npz file. Send one of its arrays, as numpy.save "
			   "writes it.";
	return "Send the bytes that numpy.save writes for an array of numbers. Text must have type "
		   "text, not bytea.";
}

static void
read_npy(const Space *space, Datum value, QueryBatch *out)
{
	bytea *file = DatumGetByteaP(value);
	NpyArray npy;
	Grid grid;
	const char *problem = npy_parse(VARDATA(file), VARSIZE(file) - VARHDRSZ, &npy);

	if (problem != NULL)
		ereport(ERROR, errcode(ERRCODE_INVALID_BINARY_REPRESENTATION),
				errmsg("queries of type bytea must be a NumPy .npy file of numbers"),
				errdetail_internal("%s", problem),
				errhint("%s", advise_on_file(VARDATA(file), VARSIZE(file) - VARHDRSZ)));
	grid_open_npy(&grid, &npy);
	read_grid(space, &grid, out);
}

/* What to send instead, if malformed text is in a form that some other program writes; or NULL. */
static const char *
advise_on_text(const TextReader *reader, const char *text)
{
	const char *found = reader->next;
	bool at_start = strcspn(text, "[{") >= (Size) (found - text);
	bool at_number = *found != '\0' && strchr("+-.0123456789", *found) != NULL;

	if (reader->bit_strings)
		return "Send bit strings in a list, as {0101,1100}.";
	if (reader->done && (*found == '[' || *found == '{'))
		return "For JSON lines, join the lines with commas and put [ and ] around them, or send "
			   "them as text[].";
	if (strstr(text, "\":") != NULL)
		return "Send the vectors alone, as [[1,2],[3,4]], and not the JSON objects that hold them.";
	if (strstr(text, "array(") != NULL || strstr(text, "tensor(") != NULL ||
		strstr(text, "...") != NULL || (!at_start && at_number && isspace((uint8) found[-1])))
		return "An array as NumPy prints it lacks commas, digits or elements. Send "
			   "json.dumps(array.tolist()), or the bytes that numpy.save writes.";
	if (at_start && *found != '\0')
		return "For CSV rows, put [ and ] around each row and around them all, with commas between "
			   "and no header: [[1,2],[3,4]].";
	return NULL;
}

static void
report_syntax(const TextReader *reader, const char *text, int query_index)
{
	const char *advice = advise_on_text(reader, text);
	int rest = (int) strnlen(reader->next, (Size) 2 * EXCERPT_BYTES);
	const char *found =
		rest == 0
			? "the end of the text"
			: psprintf("\"%.*s\"", pg_mbcliplen(reader->next, rest, EXCERPT_BYTES), reader->next);

	ereport(ERROR, errcode(ERRCODE_INVALID_TEXT_REPRESENTATION),
			errmsg("malformed queries: expected %s, but found %s", reader->expected, found),
			errdetail("Its query_index is %d.", query_index),
			advice != NULL ? errhint("%s", advice) : 0);
}

static void
read_text(const Space *space, const char *string, QueryBatch *out)
{
	TextReader reader;
	TextQuery query;
	float *values;

	if (space->kind == KIND_BIT)
		text_open_bits(&reader, string, space->dims);
	else
		text_open(&reader, string, space->metric == METRIC_MAXSIM);
	is_batch(space, reader.depth);
	values = palloc_extended(text_max_numbers(&reader) * sizeof(float), MCXT_ALLOC_HUGE);
	while (text_next(&reader, values, &query))
	{
		if (reader.bit_strings)
			append_query((Vectors){values, query.dims, query.count}, out);
		else
			append_numbers(space, (Vectors){values, query.dims, query.count}, out);
		values += (Size) query.count * query.dims;
	}

	if (reader.fault == FAULT_SYNTAX)
		report_syntax(&reader, string, out->count + 1);
	else if (reader.fault != FAULT_NONE)
		fault_report(reader.fault, out->count + 1);
}

/* Strings and JSON, and arrays of them: drivers that lack a vector type send those. */
static bool
is_textual(Oid type)
{
	Oid element = get_base_element_type(type);

	type = getBaseType(OidIsValid(element) ? element : type);
	return type == JSONOID || type == JSONBOID || type == UNKNOWNOID ||
		   TypeCategory(type) == TYPCATEGORY_STRING;
}

static void
read_any(const Space *space, Datum value, Oid type, QueryBatch *out)
{
	Grid grid;

	if (space->kind == KIND_BIT && read_for_bits(space, value, type, out))
		return;
	if (grid_open(&grid, value, type))
		read_grid(space, &grid, out);
	else if (getBaseType(type) == BYTEAOID)
		read_npy(space, value, out);
	else if (is_textual(type))
	{
		Oid output;
		bool is_varlena;
		char *string;

		getTypeOutputInfo(type, &output, &is_varlena);
		string = OidOutputFunctionCall(output, value);
		read_text(space, string, out);
		pfree(string);
	}
	else
		ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
				errmsg("queries cannot be of type %s", format_type_be(type)),
				errhint("Pass an array of numbers or of vectors, one vector, text, JSON, or a .npy "
						"file as bytea."));
}

/* A zero vector is most often an embedding that failed, and its empty answer is easily missed. */
static void
notice_zero_queries(const Space *space, const QueryBatch *batch)
{
	int zeros = 0;
	int first = 0;

	for (int q = 0; q < batch->count; q++)
		if (batch->queries[q].count > 0 && !space_has_distance(space, &batch->queries[q]) &&
			zeros++ == 0)
			first = q + 1;
	if (zeros > 0)
		ereport(
			NOTICE,
			errmsg_plural("%d query vector is zero, so it has no cosine distance to any row",
						  "%d query vectors are zero, so they have no cosine distance to any row",
						  zeros, zeros),
			zeros == 1 ? errdetail("Its query_index is %d.", first)
					   : errdetail("The first one's query_index is %d.", first));
}

void
queries_read(const Space *space, Datum value, Oid type, QueryBatch *out)
{
	*out = (QueryBatch){.queries = palloc(sizeof(Vectors))};
	read_any(space, value, type, out);
	notice_zero_queries(space, out);
}
