/*
 * params.c
 *	  From a caller's options and an index's calibration to search parameters.
 *	  The constants and factors here are judgements.
 */
#include "postgres.h"

#include "search/batch.h"

static double
target_recall(const SearchOptions *options)
{
	return options->probes > 0 ? RECALL_OF_FIXED_PROBES : Min(options->recall, HIGHEST_RECALL);
}

/* Roughly the normal quantile, in standard errors, for a quarter of the allowed misses. */
static float
normal_margin(double recall)
{
	return (float) (sqrt(-2 * log((1 - recall) / 4)) - 0.7);
}

static OperatingPoint
point_for_options(const Calibration *calibration, const SearchOptions *options)
{
	double recall = target_recall(options);
	OperatingPoint point;
	OperatingPoint few;

	if (options->max_distance == INFINITY)
		return operating_point_for(calibration, (double) options->k, recall);

	/* A range may hold very few rows, so halve the misses and satisfy a small k too. */
	recall = (1 + recall) / 2;
	point = operating_point_for(
		calibration, options->k == SEARCH_ALL_ROWS ? K_OF_A_RANGE : (double) options->k, recall);
	few = operating_point_for(calibration, 3, recall);
	point.pruning_cosine = Max(point.pruning_cosine, few.pruning_cosine);
	point.margin = Max(point.margin, few.margin);
	return point;
}

static int64
rows_up_to(double count)
{
	return count < 1e15 ? (int64) ceil(count) : NO_BUDGET;
}

static void
plan_probes(SearchParams *params, int lists, const SearchOptions *options, OperatingPoint point)
{
	double first = options->probes > 0 ? options->probes : operating_point_probes(point.probes);

	if (params->by_risk)
		first = operating_point_probes(params->assume_visible ? point.alarmed_probes
															  : point.filtered_probes);
	params->risk_limit = point.risk_limit;
	params->alarm = params->assume_visible ? point.alarm : -INFINITY;
	params->pruning_cosine = point.pruning_cosine;
	params->max_probes = options->max_probes > 0 ? Min(options->max_probes, lists) : lists;
	if (params->adaptive && options->recall > HIGHEST_RECALL)
		first = lists;
	params->first_probes = (int) Min(Max(first, Max(1, options->min_probes)), params->max_probes);
}

/*
 * Candidates that overflow cost another scan.  Fixed probes promise one read of each list,
 * so they get a budget that the candidates kept are sure to cover.
 */
static void
plan_reranking(SearchParams *params, const SearchOptions *options, OperatingPoint point)
{
	double k = (double) options->k;

	if (params->by_risk && !params->assume_visible)
		point.margin = Max(point.margin, point.filtered_margin);
	params->far_margin = Max(point.margin, normal_margin(target_recall(options)));
	params->margin = options->min_distance > -INFINITY ? params->far_margin : point.margin;
	params->keep = rows_up_to(Max(point.depth, k) + 4);
	if (options->refine > 0)
	{
		params->prune = false;
		params->margin = params->far_margin = 0;
		params->budget = rows_up_to(k * Max(options->refine, 1));
	}
	else if (options->probes > 0)
		params->budget = rows_up_to(1.5 * Max(point.depth, k) + 8);
	if (params->budget != NO_BUDGET || !params->prune)
		params->keep = rows_up_to((double) params->budget * 1.125 + 4);
	else if (options->k != SEARCH_ALL_ROWS)
		params->headroom = point.headroom;
}

SearchParams
search_params_for(const GenerationView *view, const SearchOptions *options, bool has_conditions)
{
	const Model *model = view->model;
	bool exact = options->recall >= 1 && options->probes == 0;
	SearchParams params = {
		.every_list = !model->trained || (exact && options->max_probes == 0),
		.flat = model->codec == NULL || (exact && view->has_vectors),
		.rerank_all = exact && !view->has_vectors,
		.first_probes = model->lists,
		.max_probes = model->lists,
		.prune = true,
		.budget = NO_BUDGET,
		.keep = rows_up_to((double) options->k * 1.125 + 4),
	};
	OperatingPoint point;

	if (params.rerank_all)
		params.keep = NO_BUDGET;
	if (params.every_list)
		return params;
	point = point_for_options(view->calibration, options);
	params.adaptive = options->probes == 0;
	params.by_risk = params.adaptive && view->calibration->risk.spread > 0 &&
					 options->k != SEARCH_ALL_ROWS && options->min_distance == -INFINITY &&
					 model->metric != METRIC_MAXSIM;
	params.assume_visible = params.adaptive && !has_conditions && !params.rerank_all &&
							options->refine == 0 && options->min_distance == -INFINITY &&
							(options->max_distance == INFINITY || options->k != SEARCH_ALL_ROWS);

	/* A bound that k rows meet must not widen the search, so probing starts as with none. */
	if (options->max_distance < INFINITY && options->k != SEARCH_ALL_ROWS && options->probes == 0)
	{
		params.range_cosine = point.pruning_cosine;
		plan_probes(
			&params, model->lists, options,
			operating_point_for(view->calibration, (double) options->k, target_recall(options)));
	}
	else
		plan_probes(&params, model->lists, options, point);
	if (!params.flat && !params.rerank_all)
		plan_reranking(&params, options, point);
	return params;
}
