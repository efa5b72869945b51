/*
 * settings.c
 *	  Defines the settings, and ranks them between arguments and index options.
 */
#include "postgres.h"

#include <limits.h>

#include "utils/guc.h"

#include "settings.h"

/* Stands in for a recall of 1 when the number of probes is limited, which is not exact. */
#define HIGHEST_INEXACT_RECALL 0.9999

bool settings_enable_scan = true;
bool settings_enable_batching = true;
int settings_batch_memory_kb = 64 * 1024;

static Tuning settings;
static int strategy_setting = STRATEGY_AUTO;

static const struct config_enum_entry strategies[] = {
	{"auto", STRATEGY_AUTO, false},
	{"exact", STRATEGY_EXACT, false},
	{"mask", STRATEGY_MASK, false},
	{"recheck", STRATEGY_RECHECK, false},
	{NULL, 0, false},
};

static bool
check_refine(double *value, void **extra, GucSource source)
{
	if (*value == 0 || *value >= 1)
		return true;
	GUC_check_errdetail("It must be at least 1, or 0 for unset.");
	return false;
}

static void
define_probes(const char *name, const char *description, int *variable)
{
	DefineCustomIntVariable(name, description, "0 means unset.", variable, 0, 0, INT_MAX,
							PGC_USERSET, GUC_EXPLAIN, NULL, NULL, NULL);
}

void
settings_register(void)
{
	DefineCustomRealVariable("batchivf.recall", "Sets the recall that searches aim for.",
							 "0 means the index's own; 1 means exact.", &settings.recall, 0, 0, 1,
							 PGC_USERSET, GUC_EXPLAIN, NULL, NULL, NULL);
	define_probes("batchivf.probes", "Sets the number of lists to probe, in place of a recall.",
				  &settings.probes);
	define_probes("batchivf.min_probes", "Sets the fewest lists that a query probes.",
				  &settings.min_probes);
	define_probes("batchivf.max_probes", "Sets the most lists that a query probes.",
				  &settings.max_probes);
	DefineCustomRealVariable(
		"batchivf.refine", "Sets how many candidates to rerank, per row asked.", "0 means unset.",
		&settings.refine, 0, 0, MAX_REFINE, PGC_USERSET, GUC_EXPLAIN, check_refine, NULL, NULL);
	DefineCustomEnumVariable("batchivf.filter_strategy", "Sets how a search applies its filter.",
							 NULL, &strategy_setting, STRATEGY_AUTO, strategies, PGC_USERSET,
							 GUC_EXPLAIN, NULL, NULL, NULL);
	DefineCustomIntVariable("batchivf.batch_memory", "Sets the working memory of a search.",
							"Larger batches run as micro-batches.", &settings_batch_memory_kb,
							64 * 1024, 64, MAX_KILOBYTES, PGC_USERSET, GUC_UNIT_KB | GUC_EXPLAIN,
							NULL, NULL, NULL);
	DefineCustomBoolVariable("batchivf.enable_scan", "Lets plain SQL use batchivf indexes.", NULL,
							 &settings_enable_scan, true, PGC_USERSET, GUC_EXPLAIN, NULL, NULL,
							 NULL);
	DefineCustomBoolVariable(
		"batchivf.enable_batching", "Lets a kNN join read ahead and search its queries together.",
		NULL, &settings_enable_batching, true, PGC_USERSET, GUC_EXPLAIN, NULL, NULL, NULL);
	MarkGUCPrefixReserved("batchivf");
}

/* A setting's bound applies unless an argument replaces or contradicts it. */
static void
resolve_probe_bounds(const Tuning *arguments, SearchOptions *options)
{
	int least = Max(arguments->probes, arguments->min_probes);

	options->max_probes = arguments->max_probes;
	if (options->max_probes == 0 && arguments->recall < 1 && settings.max_probes >= least)
		options->max_probes = settings.max_probes;

	options->min_probes = arguments->min_probes;
	if (options->min_probes == 0 && arguments->probes == 0)
		options->min_probes = settings.min_probes;

	if (options->max_probes > 0)
	{
		options->min_probes = Min(options->min_probes, options->max_probes);
		options->probes = Min(options->probes, options->max_probes);
	}
	if (options->probes > 0)
		options->probes = Max(options->probes, options->min_probes);
}

FilterStrategy
settings_resolve(const Tuning *arguments, double index_recall, SearchOptions *options)
{
	const Tuning *target = arguments->names_target ? arguments : &settings;

	options->probes = target->probes;
	options->recall = target->probes == 0 && target->recall > 0 ? target->recall : index_recall;
	options->refine = arguments->refine > 0 ? arguments->refine : settings.refine;
	resolve_probe_bounds(arguments, options);

	if (options->probes > 0 || options->max_probes > 0)
		options->recall = Min(options->recall, HIGHEST_INEXACT_RECALL);
	if (options->recall >= 1)
	{
		options->min_probes = 0;
		options->refine = 0;
	}
	return arguments->strategy != STRATEGY_UNSET ? arguments->strategy : strategy_setting;
}

const char *
settings_strategy_name(FilterStrategy strategy)
{
	return strategies[strategy - STRATEGY_AUTO].name;
}

FilterStrategy
settings_strategy_from_name(const char *name)
{
	for (const struct config_enum_entry *entry = strategies; entry->name != NULL; entry++)
		if (pg_strcasecmp(name, entry->name) == 0)
			return entry->val;
	ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			errmsg("unknown filter_strategy \"%s\"", name),
			errhint("The strategies are \"auto\", \"exact\", \"mask\" and \"recheck\"."));
}
