/*
 * scan_explain.c
 *	  What EXPLAIN says of a BatchIvfScan.
 */
#include "postgres.h"

#include "nodes/makefuncs.h"
#include "utils/rel.h"
#include "utils/ruleutils.h"

#include "compat.h"
#include "executor/misses.h"
#include "executor/scan_node.h"

static const char *const no_index_reasons[] = {
	[NO_INDEX_ON_COLUMN] = "the column has no batchivf index",
	[NO_INDEX_FOR_METRIC] = "the column's batchivf index is for another metric",
	[NO_INDEX_FOR_FILTER] = "the filter does not imply the partial index's condition",
};

static const char *const unbatched_reasons[] = {
	[BATCHING_NEEDLESS] = NULL,
	[BATCHING_ON] = NULL,
	[BATCHING_NO_JOIN] = "the rows that give the queries cannot be read ahead at this place",
	[BATCHING_DISABLED] = "batchivf.enable_batching is off",
	[BATCHING_SIDE_EFFECTS] = "the outer side has volatile functions or row locks",
	[BATCHING_UPDATES_PARTITIONS] = "the outer side is a partitioned table that is being changed",
	[BATCHING_VOLATILE_FILTER] = "the filter is volatile",
	[BATCHING_INDIRECT] = "the search depends on the outer row through a subquery or another join",
};

static const char *const batching_rewrites[lengthof(unbatched_reasons)] = {
	[BATCHING_NO_JOIN] =
		"Join the search with LATERAL, directly to the rows that give the queries.",
	[BATCHING_DISABLED] = "Turn it on.",
	[BATCHING_SIDE_EFFECTS] = "Store the outer rows first, in a table or an array.",
	[BATCHING_UPDATES_PARTITIONS] = "Search in a MATERIALIZED CTE, and join the table to that.",
	[BATCHING_VOLATILE_FILTER] = "Mark the filter's functions STABLE, if they are.",
	[BATCHING_INDIRECT] = "Compute that value in a column of the outer side.",
};

void
scan_report_miss(const ScanNode *scan)
{
	Batching batching = scan->plan.facts.batching;
	EState *estate = scan->node.ss.ps.state;
	Relation index = scan->search->index;

	if (unbatched_reasons[batching] == NULL || index == NULL || estate->es_epq_active != NULL ||
		scan->plan.facts.mode == SCAN_BATCH || !misses_are_wanted() ||
		!misses_first_for_table(estate, RelationGetRelid(scan->search->rows->table)))
		return;
	ereport(
		NOTICE,
		errmsg("index \"%s\" is searched for one query at a time", RelationGetRelationName(index)),
		errdetail("The queries are not batched, because %s.", unbatched_reasons[batching]),
		batching_rewrites[batching] != NULL ? errhint("%s", batching_rewrites[batching]) : 0);
}

static void
show_expression(const char *label, Expr *expression, List *context, ExplainState *es)
{
	ExplainPropertyText(label, deparse_expression((Node *) expression, context, es->verbose, false),
						es);
}

static void
show_quals(const char *label, List *quals, List *context, ExplainState *es)
{
	if (quals != NIL)
		show_expression(label, make_ands_explicit(quals), context, es);
}

/* What the index applies is shown as it was written, and left out of the filter. */
static void
show_shared_quals(const TableSearch *search, List *context, ExplainState *es)
{
	const ScanPlan *plan = search->plan;
	List *keys = NIL;
	List *included = NIL;
	ListCell *column;
	ListCell *source;

	forboth (column, plan->index_columns, source, plan->index_sources)
	{
		Expr *qual = list_nth(plan->shared_quals, lfirst_int(source));

		if (lfirst_int(column) != ANY_INCLUDED &&
			lfirst_int(column) < search->summary.columns.key_count)
			keys = list_append_unique_ptr(keys, qual);
		else
			included = lappend(included, qual);
	}
	show_quals("Key Cond", keys, context, es);
	show_quals("Included Cond", included, context, es);
	show_quals("Filter", list_difference_ptr(plan->shared_quals, list_concat(keys, included)),
			   context, es);
}

static void
show_if_set(const char *label, int value, ExplainState *es)
{
	if (value > 0)
		ExplainPropertyInteger(label, NULL, value, es);
}

/* With no trailing zeros, and as a number in the formats that tell numbers from text. */
static void
show_number(const char *label, double value, ExplainState *es)
{
	const char *text = psprintf("%.6f", value);
	int digits = 6;

	for (const char *last = text + strlen(text) - 1; *last == '0'; last--)
		digits--;
	ExplainPropertyFloat(label, NULL, value, digits, es);
}

static void
show_index(const TableSearch *search, ExplainState *es)
{
	const SearchOptions *options = &search->options;

	if (search->index == NULL)
	{
		ExplainPropertyText("Index Not Used", no_index_reasons[search->facts->no_index], es);
		return;
	}
	ExplainPropertyText("Index Name", RelationGetRelationName(search->index), es);
	ExplainPropertyText("Quantizer", quantizer_name(search->summary.quantizer), es);
	if (!search->summary.trained)
		ExplainPropertyBool("Trained", false, es);
	if (options->probes == 0)
		show_number("Recall", options->recall, es);
	show_if_set("Probes", options->probes, es);
	show_if_set("Min Probes", options->min_probes, es);
	show_if_set("Max Probes", options->max_probes, es);
	if (options->refine > 0)
		show_number("Refine", options->refine, es);
}

static void
show_counters(const TableSearch *search, ExplainState *es)
{
	StringInfoData used;

	initStringInfo(&used);
	for (FilterStrategy strategy = STRATEGY_EXACT; strategy <= STRATEGY_RECHECK; strategy++)
		if (search->counters.strategies_used & (1U << strategy))
			appendStringInfo(&used, "%s%s", used.len > 0 ? ", " : "",
							 settings_strategy_name(strategy));

	ExplainPropertyInteger("Queries", NULL, search->counters.queries, es);
	ExplainPropertyInteger("Batches", NULL, search->counters.batches, es);
	if (search->counters.own_queries > 0)
		ExplainPropertyInteger("Queries Filtered Alone", NULL, search->counters.own_queries, es);
	ExplainPropertyText("Filter Strategy", used.len > 0 ? used.data : "none", es);
	ExplainPropertyInteger("Lists Probed", NULL, search->counters.stats.lists_probed, es);
	ExplainPropertyInteger("Lists Read", NULL, search->counters.stats.lists_read, es);
	if (search->counters.stats.graph_steps > 0 || es->format != EXPLAIN_FORMAT_TEXT)
		ExplainPropertyInteger("Graph Steps", NULL, search->counters.stats.graph_steps, es);
	ExplainPropertyInteger("Rows Scored", NULL, search->counters.stats.rows_scored, es);
	ExplainPropertyInteger("Rows Reranked", NULL, search->counters.stats.rows_reranked, es);
	if (search->counters.workers_planned > 0)
	{
		ExplainPropertyInteger("Workers Planned", NULL, search->counters.workers_planned, es);
		ExplainPropertyInteger("Workers Launched", NULL, search->counters.workers_launched, es);
	}
	if (search->not_parallel != NULL)
		ExplainPropertyText("Not Parallel", search->not_parallel, es);
}

void
scan_explain_batching(const ScanPlan *plan, ExplainState *es)
{
	if (unbatched_reasons[plan->facts.batching] != NULL)
		ExplainPropertyText("Not Batched", unbatched_reasons[plan->facts.batching], es);
}

/* The rows plan shows as a child only if it has run, since only then has it been set up. */
void
scan_explain(CustomScanState *node, List *ancestors, ExplainState *es)
{
	ScanNode *scan = (ScanNode *) node;
	const ScanPlan *plan = &scan->plan;
	List *context = set_deparse_context_plan(es->deparse_cxt, node->ss.ps.plan, ancestors);

	show_index(scan->search, es);
	if (plan->distance != NULL && plan->facts.mode != SCAN_THRESHOLD)
		show_expression("Order By", plan->distance, context, es);
	if (plan->groups != NIL)
		show_expression("Nearest Groups", (Expr *) plan->groups, context, es);
	show_quals("Distance Cond", plan->range_quals, context, es);
	show_shared_quals(scan->search, context, es);
	show_quals("Query Filter", plan->query_quals, context, es);
	scan_explain_batching(plan, es);
	if (es->analyze)
		show_counters(scan->search, es);
}
