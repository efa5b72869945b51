/*
 * stats.c
 *	  Puts an index's state into jsonb.  Fields may be added, but never change their meaning.
 */
#include "postgres.h"

#include <math.h>

#include "catalog/pg_type.h"
#include "utils/builtins.h"
#include "utils/json.h"
#include "utils/rel.h"

#include "api/stats.h"
#include "index/describe.h"
#include "types/space.h"

static void
add_field(StringInfo json, const char *name, const char *value)
{
	appendStringInfo(json, "%s\"%s\": %s", json->len > 1 ? ", " : "", name,
					 value != NULL ? value : "null");
}

static char *
json_text(const char *text)
{
	StringInfoData json;

	if (text == NULL)
		return NULL;
	initStringInfo(&json);
	escape_json(&json, text);
	return json.data;
}

static char *
json_integer(int64 value)
{
	return psprintf(INT64_FORMAT, value);
}

static char *
json_ratio(double value)
{
	return isfinite(value) ? psprintf("%.3f", value) : NULL;
}

static char *
json_time(int64 time)
{
	return time != 0
			   ? json_text(JsonEncodeDateTime(NULL, Int64GetDatum(time), TIMESTAMPTZOID, NULL))
			   : NULL;
}

/* The definitions of some of the index's columns. */
static char *
json_columns(Relation index, int first, int count)
{
	StringInfoData json;

	initStringInfo(&json);
	for (int i = first; i < first + count; i++)
	{
		Datum definition =
			DirectFunctionCall3(pg_get_indexdef_ext, ObjectIdGetDatum(RelationGetRelid(index)),
								Int32GetDatum(i + 1), BoolGetDatum(true));

		appendStringInfo(&json, "%s%s", i > first ? ", " : "",
						 json_text(TextDatumGetCString(definition)));
	}
	return psprintf("[%s]", json.data);
}

static void
add_definition(StringInfo json, Relation index, const IndexReport *report)
{
	const IndexSummary *summary = &report->summary;
	int keys = summary->columns.key_count;
	Datum name = DirectFunctionCall1(regclassout, ObjectIdGetDatum(RelationGetRelid(index)));

	add_field(json, "index", json_text(DatumGetCString(name)));
	add_field(json, "format_version", json_integer(report->format_version));
	add_field(json, "keys", json_columns(index, 0, keys));
	add_field(json, "included", json_columns(index, keys + 1, summary->columns.included_count));
	add_field(json, "metric", json_text(metric_name(summary->metric)));
	add_field(json, "dimensions", summary->dims > 0 ? json_integer(summary->dims) : NULL);
	add_field(json, "stores_vectors", summary->has_vectors ? "true" : "false");
	add_field(json, "recall", json_ratio(summary->recall));
}

static void
add_training(StringInfo json, const IndexReport *report, const IndexDetails *details)
{
	const IndexSummary *summary = &report->summary;
	const char *sample = details->calibration_queries != 0 ? "rows and queries" : "rows";

	add_field(json, "trained", summary->trained ? "true" : "false");
	add_field(json, "trained_at", json_time(details->trained_at));
	add_field(json, "rows_at_training",
			  summary->trained ? json_integer(report->rows_at_training) : NULL);
	add_field(json, "regroupings", json_integer(details->regroupings));
	add_field(json, "retraining", details->generations > 1 ? "true" : "false");
	add_field(json, "quantizer", json_text(quantizer_name(summary->quantizer)));
	add_field(json, "code_bytes", json_integer(details->code_bytes));
	add_field(json, "reduced_dimensions",
			  details->reduced_dims > 0 ? json_integer(details->reduced_dims) : NULL);
	add_field(json, "lists", json_integer(summary->lists));
	add_field(json, "calibrated_on", summary->trained ? json_text(sample) : NULL);
	add_field(json, "calibrated_at", summary->trained ? json_time(details->calibrated_at) : NULL);
	add_field(json, "calibration_queries",
			  details->calibration_queries >= 0 ? json_integer(details->calibration_queries)
												: NULL);
}

static void
add_contents(StringInfo json, const IndexReport *report, const IndexDetails *details)
{
	add_field(json, "rows", json_integer(report->rows));
	add_field(json, "unpacked_rows", json_integer(report->unpacked_rows));
	add_field(json, "null_rows", json_integer(details->null_rows));
	add_field(json, "zero_rows", json_integer(details->zero_rows));
	add_field(json, "dead_entries", json_integer(details->dead_entries));
	add_field(json, "list_skew", json_ratio(report->list_skew));
	add_field(json, "drift", report->summary.trained ? json_ratio(details->drift) : NULL);
	add_field(json, "pages", json_integer(details->pages));
	add_field(json, "pages_in_use", json_integer(details->pages_in_use));
	add_field(json, "pages_free", json_integer(details->pages - details->pages_in_use));
	add_field(json, "pages_unfilled", json_integer(details->pages_unfilled));
	add_field(json, "scattered_lists", json_integer(details->addressed_lists));
	add_field(json, "key_buckets", json_integer(details->buckets));
	add_field(json, "key_pages", json_integer(details->bucket_pages));
	add_field(json, "graph_nodes", json_integer(details->linked_entries));
	add_field(json, "graph_pages", json_integer(details->graph_pages));
	add_field(json, "advice", json_text(report->advice));
}

Datum
stats_of_index(Relation index)
{
	IndexReport report;
	IndexDetails details;
	StringInfoData json;

	describe_health(index, &report);
	describe_details(index, &details);
	initStringInfo(&json);
	appendStringInfoChar(&json, '{');
	add_definition(&json, index, &report);
	add_training(&json, &report, &details);
	add_contents(&json, &report, &details);
	appendStringInfoChar(&json, '}');
	return DirectFunctionCall1(jsonb_in, CStringGetDatum(json.data));
}
