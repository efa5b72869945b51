/*
 * key_route.c
 *	  Choosing how to reach the entries of the keys that a search fixes.
 *
 * The choice rests on the keys' entries and the options, and never on the size
 * of the batch.  The costs are those of model/costs.h, and judgements like them.
 */
#include "postgres.h"

#include "model/costs.h"
#include "search/batch.h"

#define OWN_LIST_COST 1.5	   /* giving a row its own list's score */
#define FLAT_COST 0.1		   /* for a dimension of a row */
#define CENTROID_COST 0.15	   /* for a dimension of one, read for one query */
#define CENTROIDS_COST 1.5	   /* the same for a whole block of them */
#define FIND_IN_KEY_COST 300.0 /* finding a key's entries in a list */
#define PENDING_COST 10.0	   /* passing over a pending entry */

/*
 * With no risk model, a search that skips rows probes about so many times the lists of one
 * for as many more.
 */
#define FILTERED_PROBES 3

/*
 * A key's rows may lie together and far from the query, and then about half of the lists are
 * probed in vain.  Scoring the whole key is preferred to the risk of so many, up to this limit.
 */
#define PROBES_IN_VAIN 300.0

/* Scoring leaves about so many rows to rerank, for each that is wanted. */
#define RERANKS_FOR_A_ROW 1.7

static double
expected_probes(const GenerationView *view, const SearchOptions *options, double share)
{
	double lists = view->model->lists;
	double k = (options->k == SEARCH_ALL_ROWS ? K_OF_A_RANGE : (double) options->k) / share;
	double recall = Min(options->recall, HIGHEST_RECALL);
	double probes = operating_point_for(view->calibration, k, recall).probes *
					(view->calibration->risk.spread > 0 ? 1 : FILTERED_PROBES);

	if (options->probes > 0)
		probes = options->probes;
	else if (options->recall > HIGHEST_RECALL)
		probes = lists;
	return Min(Max(probes, Max(options->min_probes, lists * k / Max(view->entries, 1))), lists);
}

static Route
cheapest_route(const GenerationView *view, const SearchOptions *options, const Selection *selection,
			   const KeyRuns *keys)
{
	const Model *model = view->model;
	double total = Max(view->entries, keys->entries);
	double share = keys->entries / total;
	double probes = expected_probes(view, options, share);
	double row = model->codec != NULL ? cost_of_scoring(model->codec)
									  : FLAT_COST * scanned_floats(model->metric, model->dims);
	double count = selection->key_count;
	double in_list = keys->entries / model->lists;
	double whole =
		(keys->entries + BLOCK_ROWS * count) * (row + OWN_LIST_COST) + keys->pending * PENDING_COST;
	double by_list = probes * (PROBE_COST + (in_list + BLOCK_ROWS * Min(count, in_list)) * row +
							   count * (FIND_IN_KEY_COST + keys->pending / keys->buckets));
	double in_lists = probes * (PROBE_COST + total / model->lists *
												 (ROW_COST + row * Min(1, BLOCK_ROWS * share)));

	/* Lists ascend only among the entries of one hash. */
	if (selection->keys[0].first != selection->keys[0].last)
		by_list = INFINITY;
	if (whole <= Min(by_list, in_lists) ||
		whole <= Min(model->lists / 2.0, PROBES_IN_VAIN) * (PROBE_COST + FIND_IN_KEY_COST))
		return ROUTE_WHOLE_KEYS;
	return by_list < in_lists ? ROUTE_KEYS_BY_LIST : ROUTE_LISTS;
}

/* With very few entries, making a table and scoring centroids costs more than it saves. */
static bool
is_worth_scoring(const GenerationView *view, const SearchOptions *options, double entries)
{
	const Model *model = view->model;
	double rerank = cost_of_reranking(model->dims, !view->has_vectors);
	double blocks = ceil((double) model->lists / KERNEL_ROWS);
	double centroids = model->coded_dims * Min(entries * CENTROID_COST, blocks * CENTROIDS_COST);

	return model->metric == METRIC_MAXSIM ||
		   entries * rerank > centroids + cost_of_table(model->codec) +
								  RERANKS_FOR_A_ROW * (double) options->k * rerank;
}

/* No list is left out, so only the options that bear on reranking count. */
static SearchParams
params_for_whole_keys(const GenerationView *view, SearchOptions options, double entries)
{
	SearchParams params;

	if (options.probes > 0)
		options.recall = Min(Max(options.recall, RECALL_OF_FIXED_PROBES), HIGHEST_RECALL);
	options.probes = options.min_probes = options.max_probes = 0;
	params = search_params_for(view, &options, true);
	if (!params.flat && !params.rerank_all && !is_worth_scoring(view, &options, entries))
		params = (SearchParams){
			.rerank_all = true, .prune = true, .budget = NO_BUDGET, .keep = NO_BUDGET};
	params.route = ROUTE_WHOLE_KEYS;
	params.every_list = true;
	params.adaptive = params.by_risk = false;
	params.first_probes = params.max_probes = view->model->lists;
	return params;
}

SearchParams
key_route_params(const Batch *batch, int generation, const SearchOptions *options,
				 bool has_conditions)
{
	const GenerationView *view = &batch->reader->generations[generation];
	const Selection *selection = batch->selector->selection;
	SearchParams params = search_params_for(view, options, has_conditions || selection != NULL);
	const KeyRuns *keys;

	if (!selector_fixes_keys(batch->selector))
		return params;
	keys = selector_find_keys(batch->selector, generation);
	params.route = params.every_list || keys->entries == 0 || batch->reader->stale
					   ? ROUTE_WHOLE_KEYS
					   : cheapest_route(view, options, selection, keys);
	if (params.route == ROUTE_WHOLE_KEYS)
		return params_for_whole_keys(view, *options, keys->entries);
	return params;
}
