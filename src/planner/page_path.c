/*
 * page_path.c
 *	  Plans BatchIvfPages.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "optimizer/paramassign.h"
#include "optimizer/tlist.h"
#include "parser/parsetree.h"

#include "executor/node.h"
#include "executor/page_node.h"
#include "planner/path_walk.h"
#include "planner/upper_paths.h"

/* A query level, and whether the scans below count groups. */
typedef struct Level
{
	const PlannerInfo *root;
	bool has_groups;
} Level;

static List *
scans_below(Path *path)
{
	PathFinds finds = {0};

	path_walk(path, &finds);
	for (int i = 0; i < list_length(finds.subqueries); i++)
		path_walk(((SubqueryScanPath *) list_nth(finds.subqueries, i))->subpath, &finds);
	return list_concat(finds.scans, finds.joined_scans);
}

/* If one row stands for each group at this level, the groups' keys; else NIL. */
static List *
group_keys(const Level *level)
{
	const Query *query = level->root->parse;
	List *clauses = query->hasDistinctOn ? query->distinctClause : NIL;

	if (clauses == NIL && level->has_groups && list_length(query->windowClause) == 1)
		clauses = linitial_node(WindowClause, query->windowClause)->partitionClause;
	return get_sortgrouplist_exprs(clauses, level->root->processed_tlist);
}

static bool column_depends_on_other_rows(Expr *column, Level *level);

static bool
depends_on_other_rows(Node *node, void *arg)
{
	const Level *level = arg;
	const PlannerInfo *root = level->root;
	const Var *var = (const Var *) node;
	PlannerInfo *subquery;
	TargetEntry *column;

	if (node == NULL || IsA(node, WindowFunc) || IsA(node, Aggref))
		return node != NULL;
	if (!IsA(node, Var))
		return expression_tree_walker(node, depends_on_other_rows, arg);
	subquery = var->varno > 0 && var->varno < root->simple_rel_array_size &&
					   root->simple_rel_array[var->varno] != NULL
				   ? root->simple_rel_array[var->varno]->subroot
				   : NULL;
	column = subquery != NULL ? get_tle_by_resno(subquery->processed_tlist, var->varattno) : NULL;
	return column != NULL &&
		   column_depends_on_other_rows(column->expr, &(Level){subquery, level->has_groups});
}

/*
 * Can a row's value change when a deeper search finds other rows beside it?  A group
 * keeps its key, but another of its rows may come to stand for it.
 */
static bool
column_depends_on_other_rows(Expr *column, Level *level)
{
	List *keys = group_keys(level);

	return (keys != NIL && !list_member(keys, column)) ||
		   depends_on_other_rows((Node *) column, level);
}

/* EXPLAIN can show a window function only at its own node.  This node evaluates nothing. */
static Node *
without_windows(Node *node, void *unused)
{
	WindowFunc *function = (WindowFunc *) node;

	if (node == NULL || !IsA(node, WindowFunc))
		return expression_tree_mutator(node, without_windows, unused);
	return (Node *) makeFuncExpr(function->winfnoid, function->wintype, function->args,
								 function->wincollid, function->inputcollid, COERCE_EXPLICIT_CALL);
}

static Plan *
create_plan_node(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist, List *clauses,
				 List *children)
{
	List *input = ((Plan *) linitial(children))->targetlist;
	List *columns = NIL;
	Level level = {root, false};
	CustomScan *node;
	ListCell *cell;

	foreach (cell, scans_below(linitial(path->custom_paths)))
		level.has_groups |= ((ScanPlan *) lfirst(cell))->groups != NIL;
	foreach (cell, input)
		if (!column_depends_on_other_rows(lfirst_node(TargetEntry, cell)->expr, &level))
			columns = lappend_int(columns, foreach_current_index(cell));
	input = (List *) without_windows((Node *) input, NULL);
	node = (CustomScan *) pass_through_plan(&page_plan_methods, input, children,
											list_make3(makeInteger((int) root->query_level),
													   makeInteger(assign_special_exec_param(root)),
													   columns));
	node->custom_scan_tlist = copyObject(input);
	node->custom_exprs = copyObject(path->custom_private);
	return &node->scan.plan;
}

static const CustomPathMethods path_methods = {"BatchIvfPages", create_plan_node};

static void
put_under(LimitPath *limit, List *limits)
{
	limit->subpath =
		node_make_path(limit->subpath, &path_methods, list_make1(limit->subpath), limits);
	limit->subpath->parent = limit->path.parent;
}

void
page_block_bound(LimitPath *limit)
{
	put_under(limit, NIL);
}

/* Do this level's LIMIT and OFFSET bound scans in the path, and all of them to a fixed size? */
static bool
has_paged_scans(const PlannerInfo *root, Path *path)
{
	bool found = false;
	ListCell *cell;

	foreach (cell, scans_below(path))
	{
		const ScanPlan *scan = lfirst(cell);

		if (scan->page == NULL || scan->facts.limit_level != root->query_level)
			continue;
		if (scan->facts.mode == SCAN_OPEN_ENDED)
			return false;
		found = true;
	}
	return found;
}

/* The input runs several times, so it must be free of effects. */
void
page_add_steps(PlannerInfo *root, RelOptInfo *final)
{
	Query *query = root->parse;
	ListCell *cell;

	if (query->limitOffset == NULL || query->limitOption == LIMIT_OPTION_WITH_TIES)
		return;
	foreach (cell, final->pathlist)
		if (IsA(lfirst(cell), LimitPath) && has_paged_scans(root, lfirst(cell)) &&
			!contain_volatile_functions((Node *) query))
			put_under(lfirst(cell), list_make2(query->limitCount, query->limitOffset));
}
