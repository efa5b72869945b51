/*
 * call.c
 *	  Checks the arguments of batchivf_search, each alone and against each other.
 */
#include "postgres.h"

#include <math.h>

#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/jsonb.h"
#include "utils/lsyscache.h"
#include "utils/numeric.h"

#include "function/call.h"
#include "function/call_relation.h"

static bool
given(const NullableDatum *args, CallArgument which)
{
	return !args[which].isnull;
}

static char *
read_text(const NullableDatum *args, CallArgument which)
{
	return given(args, which) ? TextDatumGetCString(args[which].value) : NULL;
}

static void
require(bool holds, const char *argument, const char *rule)
{
	if (!holds)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("%s must be %s", argument, rule));
}

static void
forbid(bool holds, const char *one, const char *other)
{
	if (holds)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("%s contradicts %s", one, other));
}

static int
read_probes(const NullableDatum *args, CallArgument which, const char *name)
{
	if (!given(args, which))
		return 0;
	require(DatumGetInt32(args[which].value) >= 1, name, "at least 1");
	return DatumGetInt32(args[which].value);
}

static double
read_distance(const NullableDatum *args, CallArgument which, const char *name, double otherwise)
{
	double value = given(args, which) ? DatumGetFloat8(args[which].value) : otherwise;

	require(!isnan(value), name, "a number, not NaN");
	return value;
}

static void
read_target(const NullableDatum *args, Tuning *tuning)
{
	const char *exactness = "recall => 1";

	if (given(args, ARG_RECALL))
	{
		tuning->recall = DatumGetFloat8(args[ARG_RECALL].value);
		require(tuning->recall > 0 && tuning->recall <= 1, "recall", "above 0 and at most 1");
		forbid(tuning->probes > 0, "recall", "probes");
	}
	if (given(args, ARG_EXACT) && DatumGetBool(args[ARG_EXACT].value))
	{
		forbid(tuning->recall > 0 && tuning->recall < 1, "exact", "a recall below 1");
		tuning->recall = 1;
		exactness = "exact";
	}
	else
		forbid(given(args, ARG_EXACT) && tuning->recall == 1, "exact => false", exactness);

	forbid(tuning->recall == 1 && tuning->probes > 0, exactness, "probes");
	forbid(tuning->recall == 1 && tuning->max_probes > 0, exactness, "max_probes");
	tuning->names_target = tuning->recall > 0 || tuning->probes > 0 || given(args, ARG_EXACT);
}

static void
read_tuning(const NullableDatum *args, Tuning *tuning)
{
	tuning->probes = read_probes(args, ARG_PROBES, "probes");
	tuning->min_probes = read_probes(args, ARG_MIN_PROBES, "min_probes");
	tuning->max_probes = read_probes(args, ARG_MAX_PROBES, "max_probes");
	if (tuning->max_probes > 0)
	{
		require(tuning->min_probes <= tuning->max_probes, "min_probes", "at most max_probes");
		require(tuning->probes <= tuning->max_probes, "probes", "at most max_probes");
	}
	require(tuning->probes == 0 || tuning->probes >= tuning->min_probes, "probes",
			"at least min_probes");
	read_target(args, tuning);

	if (given(args, ARG_REFINE))
	{
		tuning->refine = DatumGetFloat8(args[ARG_REFINE].value);
		require(tuning->refine >= 1, "refine", "at least 1");
		tuning->refine = Min(tuning->refine, MAX_REFINE);
	}
	if (given(args, ARG_FILTER_STRATEGY))
		tuning->strategy = settings_strategy_from_name(read_text(args, ARG_FILTER_STRATEGY));
}

static void
read_each(const JsonbValue *numbers, Call *call)
{
	const char *name = "\"each\" in options";
	const char *rule = "an array of the numbers of params";
	int params = call->params != NULL && ARR_NDIM(call->params) > 0 ? ARR_DIMS(call->params)[0] : 0;

	require(numbers->type == jbvBinary && JsonContainerIsArray(numbers->val.binary.data), name,
			rule);
	for (uint32 i = 0; i < JsonContainerSize(numbers->val.binary.data); i++)
	{
		JsonbValue *element = getIthJsonbValueFromContainer(numbers->val.binary.data, i);
		double number;

		require(element->type == jbvNumeric, name, rule);
		number = DatumGetFloat8(
			DirectFunctionCall1(numeric_float8_no_overflow, NumericGetDatum(element->val.numeric)));
		require(number >= 1 && number <= params && number == floor(number), name, rule);
		call->each = bms_add_member(call->each, (int) number);
	}
}

static void
add_distinct_column(const JsonbValue *name, Call *call)
{
	if (name == NULL || name->type != jbvString)
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("\"distinct_on\" in options must be a column's name, or an array of one or "
					   "more"));
	call->distinct_on = list_append_unique(
		call->distinct_on, makeString(pnstrdup(name->val.string.val, name->val.string.len)));
}

static void
read_distinct_on(const JsonbValue *names, Call *call)
{
	if (names->type == jbvBinary && JsonContainerIsArray(names->val.binary.data))
		for (uint32 i = 0; i < Max(JsonContainerSize(names->val.binary.data), 1); i++)
			add_distinct_column(getIthJsonbValueFromContainer(names->val.binary.data, i), call);
	else if (names->type != jbvNull)
		add_distinct_column(names, call);
}

static void
read_options(Jsonb *options, Call *call)
{
	JsonbIterator *iterator = JsonbIteratorInit(&options->root);
	JsonbValue value;

	require(JB_ROOT_IS_OBJECT(options), "options", "a JSON object");
	JsonbIteratorNext(&iterator, &value, true);
	while (JsonbIteratorNext(&iterator, &value, true) == WJB_KEY)
	{
		char *key = pnstrdup(value.val.string.val, value.val.string.len);

		JsonbIteratorNext(&iterator, &value, true);
		if (strcmp(key, "each") == 0)
			read_each(&value, call);
		else if (strcmp(key, "distinct_on") == 0)
			read_distinct_on(&value, call);
		else
			ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
					errmsg("unknown key \"%s\" in options", key));
	}
}

Call *
call_from_options(const NullableDatum *args)
{
	Call *call = palloc0(sizeof(Call));

	if (!given(args, ARG_K) && !given(args, ARG_MAX_DISTANCE))
		ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				errmsg("k may be NULL only with max_distance"));
	call->k = given(args, ARG_K) ? DatumGetInt64(args[ARG_K].value) : SEARCH_ALL_ROWS;
	require(call->k >= 1, "k", "at least 1");
	call->min_distance = read_distance(args, ARG_MIN_DISTANCE, "min_distance", -INFINITY);
	call->max_distance = read_distance(args, ARG_MAX_DISTANCE, "max_distance", INFINITY);
	require(call->min_distance <= call->max_distance, "min_distance", "at most max_distance");

	call->filter = read_text(args, ARG_FILTER);
	if (given(args, ARG_PARAMS))
	{
		call->params = DatumGetArrayTypePCopy(args[ARG_PARAMS].value);
		require(ARR_NDIM(call->params) <= 1, "params", "a one-dimensional array");
	}
	if (given(args, ARG_METRIC))
		call->metric = metric_from_name(read_text(args, ARG_METRIC));
	call->skip_unindexed =
		given(args, ARG_SKIP_UNINDEXED) && DatumGetBool(args[ARG_SKIP_UNINDEXED].value);
	read_tuning(args, &call->tuning);
	if (given(args, ARG_OPTIONS))
		read_options(DatumGetJsonbP(args[ARG_OPTIONS].value), call);
	return call;
}

Call *
call_from_arguments(const FuncExpr *function, const char *statement, const NullableDatum *args)
{
	Oid relation = call_relation_lock(function, statement);
	Call *call;

	if (!given(args, ARG_COL))
		ereport(ERROR, errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED), errmsg("col must not be NULL"));

	call = call_from_options(args);
	call->relation = relation;
	call->item_relation = get_typ_typrelid(exprType(linitial(function->args)));
	call->column = pstrdup(NameStr(*DatumGetName(args[ARG_COL].value)));
	return call;
}
