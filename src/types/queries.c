/*
 * queries.c
 *	  Splits the "queries" argument, however it is spelt, into its queries.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "parser/parse_coerce.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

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
append_query(const Space *space, Vectors query, QueryBatch *batch)
{
	CHECK_FOR_INTERRUPTS();
	values_round(space, batch->count + 1, &query);
	if (space->metric == METRIC_MAXSIM)
		drop_padding(&query);

	if (batch->count > 0 && (batch->count & (batch->count - 1)) == 0)
		batch->queries = repalloc_huge(batch->queries, (Size) batch->count * 2 * sizeof(Vectors));
	batch->queries[batch->count++] = query;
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
		append_query(space, query, out);
	}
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
				errdetail_internal("%s", problem));
	grid_open_npy(&grid, &npy);
	read_grid(space, &grid, out);
}

static void
report_syntax(const TextReader *reader, int query_index)
{
	int rest = (int) strnlen(reader->next, (Size) 2 * EXCERPT_BYTES);
	const char *found =
		rest == 0
			? "the end of the text"
			: psprintf("\"%.*s\"", pg_mbcliplen(reader->next, rest, EXCERPT_BYTES), reader->next);

	ereport(ERROR, errcode(ERRCODE_INVALID_TEXT_REPRESENTATION),
			errmsg("malformed queries: expected %s, but found %s", reader->expected, found),
			errdetail("Its query_index is %d.", query_index));
}

static void
read_text(const Space *space, const char *string, QueryBatch *out)
{
	float *values = palloc_extended(text_max_numbers(string) * sizeof(float), MCXT_ALLOC_HUGE);
	TextReader reader;
	TextQuery query;

	text_open(&reader, string, space->metric == METRIC_MAXSIM);
	is_batch(space, reader.depth);
	while (text_next(&reader, values, &query))
	{
		append_query(space, (Vectors){values, query.dims, query.count}, out);
		values += (Size) query.count * query.dims;
	}

	if (reader.fault == FAULT_SYNTAX)
		report_syntax(&reader, out->count + 1);
	else if (reader.fault != FAULT_NONE)
		values_report(reader.fault, out->count + 1);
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

void
queries_read(const Space *space, Datum value, Oid type, QueryBatch *out)
{
	Grid grid;

	*out = (QueryBatch){.queries = palloc(sizeof(Vectors))};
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
