/*
 * hooks.c
 *	  Installs the planner hooks.
 *
 * The library is not preloaded.  Opening a batchivf index, or simplifying a call
 * of batchivf_search, loads it in the middle of planning, in time for these
 * hooks but not for planner_hook.
 */
#include "postgres.h"

#include "optimizer/cost.h"
#include "optimizer/paths.h"
#include "optimizer/planner.h"
#include "parser/analyze.h"

#include "executor/merge_node.h"
#include "executor/page_node.h"
#include "executor/read_ahead.h"
#include "executor/scan_node.h"
#include "function/call_node.h"
#include "function/call_query.h"
#include "function/call_relation.h"
#include "hooks.h"
#include "planner/join_filter.h"
#include "planner/scan_path.h"
#include "planner/upper_paths.h"
#include "planner/vector_join.h"
#include "shard/shard_path.h"
#include "shard/shard_scan.h"

static post_parse_analyze_hook_type previous_analysis_hook;
static set_rel_pathlist_hook_type previous_rel_hook;
static set_join_pathlist_hook_type previous_join_hook;
static create_upper_paths_hook_type previous_upper_hook;

static void
on_relation(PlannerInfo *root, RelOptInfo *rel, Index rti, RangeTblEntry *rte)
{
	if (previous_rel_hook != NULL)
		previous_rel_hook(root, rel, rti, rte);

	if (call_query_is_planning(root))
		call_query_plan_relation(root, rel, rte);
	else if (rte->rtekind == RTE_FUNCTION)
		call_node_consider(root, rel, rte);
	else if (rte->rtekind == RTE_RELATION && settings_enable_scan && enable_indexscan)
	{
		scan_path_consider(root, rel, rte);
		shard_path_consider(root, rel, rte);
	}
}

static void
on_join(PlannerInfo *root, RelOptInfo *joinrel, RelOptInfo *outer, RelOptInfo *inner,
		JoinType jointype, JoinPathExtraData *extra)
{
	if (previous_join_hook != NULL)
		previous_join_hook(root, joinrel, outer, inner, jointype, extra);

	if (settings_enable_scan && enable_indexscan && !call_query_is_planning(root))
	{
		vector_join_consider(root, joinrel, outer, inner, jointype, extra);
		join_filter_adjust(root, joinrel);
	}
}

static void
on_upper_relation(PlannerInfo *root, UpperRelationKind stage, RelOptInfo *input, RelOptInfo *output,
				  void *extra)
{
	if (previous_upper_hook != NULL)
		previous_upper_hook(root, stage, input, output, extra);

	if (stage == (root->parse->hasWindowFuncs ? UPPERREL_WINDOW : UPPERREL_ORDERED))
		join_restore_order(root, input, output);
	if (stage == UPPERREL_ORDERED)
	{
		merge_replace_sorts(root, output);
		shard_path_gather(output);
	}
	else if (stage == UPPERREL_FINAL)
	{
		join_sort_after_limit(root, input, output);
		page_add_steps(root, output);
		join_add_read_ahead(root);
		if (call_query_is_planning(root))
			return;
		subquery_add_read_ahead(root, output);
		index_misses_report(root, output);
	}
}

static void
on_analysis(ParseState *state, Query *statement, JumbleState *jumble)
{
	if (previous_analysis_hook != NULL)
		previous_analysis_hook(state, statement, jumble);
	call_relation_watch(statement);
}

void
hooks_install(void)
{
	call_relation_install();
	RegisterCustomScanMethods(&call_plan_methods);
	RegisterCustomScanMethods(&read_ahead_plan_methods);
	RegisterCustomScanMethods(&scan_plan_methods);
	RegisterCustomScanMethods(&merge_plan_methods);
	RegisterCustomScanMethods(&page_plan_methods);
	RegisterCustomScanMethods(&shard_scan_methods);
	RegisterCustomScanMethods(&shards_methods);

	previous_analysis_hook = post_parse_analyze_hook;
	post_parse_analyze_hook = on_analysis;
	previous_rel_hook = set_rel_pathlist_hook;
	set_rel_pathlist_hook = on_relation;
	previous_join_hook = set_join_pathlist_hook;
	set_join_pathlist_hook = on_join;
	previous_upper_hook = create_upper_paths_hook;
	create_upper_paths_hook = on_upper_relation;
}
