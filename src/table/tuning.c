/*
 * tuning.c
 *	  Ranks the settings between a call's arguments and the index's options.
 */
#include "postgres.h"

#include "table/tuning.h"

/* Stands in for a recall of 1 when the number of probes is limited, which is not exact. */
#define HIGHEST_INEXACT_RECALL 0.9999

/* A setting's bound applies unless an argument replaces or contradicts it. */
static void
resolve_probe_bounds(const Tuning *arguments, SearchOptions *options)
{
	int least = Max(arguments->probes, arguments->min_probes);

	options->own_rows = arguments->own_rows;
	options->max_probes = arguments->max_probes;
	if (options->max_probes == 0 && arguments->recall < 1 && settings_tuning.max_probes >= least)
		options->max_probes = settings_tuning.max_probes;

	options->min_probes = arguments->min_probes;
	if (options->min_probes == 0 && arguments->probes == 0)
		options->min_probes = settings_tuning.min_probes;

	if (options->max_probes > 0)
	{
		options->min_probes = Min(options->min_probes, options->max_probes);
		options->probes = Min(options->probes, options->max_probes);
	}
	if (options->probes > 0)
		options->probes = Max(options->probes, options->min_probes);
}

FilterStrategy
tuning_resolve(const Tuning *arguments, double index_recall, SearchOptions *options)
{
	const Tuning *target = arguments->names_target ? arguments : &settings_tuning;

	options->probes = target->probes;
	options->recall = target->probes == 0 && target->recall > 0 ? target->recall : index_recall;
	options->refine = arguments->refine > 0 ? arguments->refine : settings_tuning.refine;
	resolve_probe_bounds(arguments, options);

	if (options->probes > 0 || options->max_probes > 0)
		options->recall = Min(options->recall, HIGHEST_INEXACT_RECALL);
	if (options->recall >= 1)
	{
		options->min_probes = 0;
		options->refine = 0;
	}
	return arguments->strategy != STRATEGY_UNSET ? arguments->strategy : settings_strategy;
}
