/*
 * tactics.c
 *	  From a caller's options and an index's calibration to what a search does.
 */
#include "postgres.h"

#include "search/batch.h"

/* Beyond this the calibration has nothing to say, and every list is probed. */
#define HIGHEST_RECALL 0.9999

/* With a fixed number of probes, reranking should lose next to nothing. */
#define RECALL_OF_FIXED_PROBES 0.98

/* What a range holds is unknown; it is searched as if for this many rows, and more surely. */
#define K_OF_A_RANGE 100

static double
target_recall(const SearchOptions *options)
{
	return options->probes > 0 ? RECALL_OF_FIXED_PROBES : Min(options->recall, HIGHEST_RECALL);
}

/* About the standard errors beyond which lie a quarter of the allowed misses. */
static float
normal_margin(double recall)
{
	return (float) (sqrt(-2 * log((1 - recall) / 4)) - 0.7);
}

static Effort
effort_of(const Calibration *calibration, const SearchOptions *options)
{
	double recall = target_recall(options);
	Effort effort;
	Effort few;

	if (options->max_distance == INFINITY)
		return effort_for(calibration, (double) options->k, recall);

	/* The range may hold just one row. */
	recall = (1 + recall) / 2;
	effort = effort_for(calibration,
						options->k == SEARCH_ALL_ROWS ? K_OF_A_RANGE : (double) options->k, recall);
	few = effort_for(calibration, 3, recall);
	effort.reach = Max(effort.reach, few.reach);
	effort.margin = Max(effort.margin, few.margin);
	return effort;
}

static int64
rows_up_to(double count)
{
	return count < 1e15 ? (int64) ceil(count) : NO_BUDGET;
}

static void
plan_probes(Tactics *tactics, int lists, const SearchOptions *options, Effort effort)
{
	double first = options->probes > 0 ? options->probes : ceil(effort.probes - 0.05);

	tactics->adaptive = options->probes == 0;
	tactics->reach = effort.reach;
	tactics->max_probes = options->max_probes > 0 ? Min(options->max_probes, lists) : lists;
	if (tactics->adaptive && options->recall > HIGHEST_RECALL)
		first = lists;
	tactics->first_probes = (int) Min(Max(first, Max(1, options->min_probes)), tactics->max_probes);
}

/*
 * A pool that overflows costs another scan.  Fixed probes promise one read of
 * each list, so they get a budget that the pool is sure to cover.
 */
static void
plan_reranking(Tactics *tactics, const SearchOptions *options, Effort effort)
{
	double k = (double) options->k;

	tactics->far_margin = Max(effort.margin, normal_margin(target_recall(options)));
	tactics->margin = options->min_distance > -INFINITY ? tactics->far_margin : effort.margin;
	tactics->keep = rows_up_to(Max(effort.depth, k) + 4);
	if (options->refine > 0)
	{
		tactics->prune = false;
		tactics->margin = tactics->far_margin = 0;
		tactics->budget = rows_up_to(k * Max(options->refine, 1));
	}
	else if (options->probes > 0)
		tactics->budget = rows_up_to(1.5 * Max(effort.depth, k) + 8);
	if (tactics->budget != NO_BUDGET || !tactics->prune)
		tactics->keep = rows_up_to((double) tactics->budget * 1.125 + 4);
	else if (options->k != SEARCH_ALL_ROWS)
		tactics->headroom = effort.headroom;
}

Tactics
tactics_for(const GenerationView *view, const SearchOptions *options, bool has_conditions)
{
	const Model *model = view->model;
	bool exact = options->recall >= 1 && options->probes == 0;
	Tactics tactics = {
		.every_list = !model->trained || (exact && options->max_probes == 0),
		.flat = model->coder == NULL || (exact && view->has_vectors),
		.blind = exact && !view->has_vectors,
		.first_probes = model->lists,
		.max_probes = model->lists,
		.prune = true,
		.budget = NO_BUDGET,
		.keep = rows_up_to((double) options->k * 1.125 + 4),
	};
	Effort effort;

	if (tactics.blind)
		tactics.keep = NO_BUDGET;
	if (tactics.every_list)
		return tactics;
	effort = effort_of(view->calibration, options);
	plan_probes(&tactics, model->lists, options, effort);
	tactics.trusting = tactics.adaptive && !has_conditions && !tactics.blind &&
					   options->refine == 0 && options->min_distance == -INFINITY &&
					   options->max_distance == INFINITY;
	if (!tactics.flat && !tactics.blind)
		plan_reranking(&tactics, options, effort);
	return tactics;
}
