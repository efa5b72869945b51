/*
 * settings.c
 *	  Defines the settings.
 */
#include "postgres.h"

#include <limits.h>

#include "utils/guc.h"

#include "settings.h"

bool settings_enable_scan = true;
bool settings_enable_batching = true;
bool settings_explain_misses = false;
int settings_batch_memory_kb = 64 * 1024;
int settings_shared_model_kb = 16 * 1024;

Tuning settings_tuning;
int settings_strategy = STRATEGY_AUTO;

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
							 "0 means the index's own; 1 means exact.", &settings_tuning.recall, 0,
							 0, 1, PGC_USERSET, GUC_EXPLAIN, NULL, NULL, NULL);
	define_probes("batchivf.probes", "Sets the number of lists to probe, in place of a recall.",
				  &settings_tuning.probes);
	define_probes("batchivf.min_probes", "Sets the fewest lists that a query probes.",
				  &settings_tuning.min_probes);
	define_probes("batchivf.max_probes", "Sets the most lists that a query probes.",
				  &settings_tuning.max_probes);
	DefineCustomRealVariable("batchivf.refine",
							 "Sets how many candidates to rerank, per row asked.", "0 means unset.",
							 &settings_tuning.refine, 0, 0, MAX_REFINE, PGC_USERSET, GUC_EXPLAIN,
							 check_refine, NULL, NULL);
	DefineCustomEnumVariable("batchivf.filter_strategy", "Sets how a search applies its filter.",
							 NULL, &settings_strategy, STRATEGY_AUTO, strategies, PGC_USERSET,
							 GUC_EXPLAIN, NULL, NULL, NULL);
	DefineCustomIntVariable("batchivf.batch_memory", "Sets the working memory of a search.",
							"Larger batches run as micro-batches.", &settings_batch_memory_kb,
							64 * 1024, 64, MAX_KILOBYTES, PGC_USERSET, GUC_UNIT_KB | GUC_EXPLAIN,
							NULL, NULL, NULL);
	DefineCustomIntVariable("batchivf.shared_model_size",
							"Sets the size beyond which backends share one copy of a model.",
							"-1 means never.", &settings_shared_model_kb, 16 * 1024, -1,
							MAX_KILOBYTES, PGC_SUSET, GUC_UNIT_KB, NULL, NULL, NULL);
	DefineCustomBoolVariable("batchivf.enable_scan", "Lets plain SQL use batchivf indexes.", NULL,
							 &settings_enable_scan, true, PGC_USERSET, GUC_EXPLAIN, NULL, NULL,
							 NULL);
	DefineCustomBoolVariable(
		"batchivf.enable_batching", "Lets a kNN join read ahead and search its queries together.",
		NULL, &settings_enable_batching, true, PGC_USERSET, GUC_EXPLAIN, NULL, NULL, NULL);
	DefineCustomBoolVariable(
		"batchivf.explain_misses", "Says why a search in plain SQL gets no index or no batch.",
		"EXPLAIN always does.", &settings_explain_misses, false, PGC_USERSET, 0, NULL, NULL, NULL);
	MarkGUCPrefixReserved("batchivf");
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
