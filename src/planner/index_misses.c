/*
 * index_misses.c
 *	  Finds the distances on indexed values that a finished query level sorts or filters
 *	  by with no index, and says why.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/cost.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/tlist.h"
#include "parser/parsetree.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "executor/formula.h"
#include "executor/misses.h"
#include "planner/demand.h"
#include "planner/index_choice.h"
#include "planner/knn_order.h"
#include "planner/path_walk.h"
#include "planner/upper_paths.h"
#include "settings.h"
#include "types/space.h"

typedef struct Advice
{
	const char *reason;
	const char *rewrite;
} Advice;

static const Advice obstacles[] = {
	[OBSTACLE_NO_LIMIT] = {"No LIMIT applies to the distance's order, so the answer must be exact.",
						   "Add ORDER BY the distance and a LIMIT. A large LIMIT beside a bound on "
						   "the distance costs only as much as the rows in range."},
	[OBSTACLE_ROWS_DROPPED] = {"A join, condition or OFFSET stands between the subquery and the "
							   "LIMIT.",
							   "Move the LIMIT, and any conditions, into the subquery."},
	[OBSTACLE_SET_FUNCTION] = {"A set-returning function in the select list changes the number of "
							   "rows.",
							   "Find the nearest rows in a subquery with its own LIMIT."},
	[OBSTACLE_WINDOW] = {"A window function needs rows beyond the nearest.",
						 "Find the nearest rows in a subquery with its own LIMIT, and apply the "
						 "window function to those."},
	[OBSTACLE_DISTINCT] = {"DISTINCT keeps rows in another order than the distance's.",
						   "Put DISTINCT ON (key) ... ORDER BY key, distance in a subquery, and "
						   "ORDER BY the distance with a LIMIT outside it."},
	[OBSTACLE_AGGREGATE] = {"An aggregate or HAVING needs more than each group's nearest row.",
							"Use only min(distance), and ORDER BY it with a LIMIT; or aggregate a "
							"subquery that has its own LIMIT."},
};

/* One distance, on values of one table that have an index. */
typedef struct Miss
{
	PlannerInfo *root;
	List *paths; /* those that may become the plan */

	RelOptInfo *rel; /* a table, or the partition that has the index */
	IndexChoice choice;
	const char *symbol; /* of the operator */
	bool is_function;	/* inner_product(), which no index serves */
	bool is_cast;
	Node *query;
} Miss;

static Relids
table_of(const RelOptInfo *rel)
{
	return IS_OTHER_REL(rel) ? rel->top_parent_relids : rel->relids;
}

/* Does the path search the table by any vector index? */
static bool
searches(Path *path, Relids table)
{
	List *children = path_children(path);
	ListCell *cell;

	check_stack_depth();
	if (scan_path_plan(path) != NULL ||
		(IsA(path, IndexPath) && ((IndexPath *) path)->indexorderbys != NIL))
		return bms_equal(table_of(path->parent), table);
	foreach (cell, children)
		if (searches(lfirst(cell), table))
			return true;
	return false;
}

static bool
find_index(Miss *miss, Node *vector)
{
	PlannerInfo *root = miss->root;
	Relids table = pull_varnos(root, vector);

	for (int i = 1; i < root->simple_rel_array_size; i++)
	{
		RelOptInfo *rel = root->simple_rel_array[i];

		if (rel == NULL || rel->indexlist == NIL || root->simple_rte_array[i]->inh ||
			IS_DUMMY_REL(rel) || !bms_equal(table_of(rel), table))
			continue;
		miss->rel = rel;
		miss->choice = index_choose(rel, (Expr *) path_translate(root, vector, rel),
									metric_from_operator_name(miss->symbol), InvalidOid);
		if (OidIsValid(miss->choice.index) ||
			(OidIsValid(miss->choice.passed_over) && !miss->choice.other_method))
			return true;
	}
	return false;
}

/* The value under a cast; or NULL. */
static Node *
uncast(Node *value)
{
	if (IsA(value, FuncExpr) && (((FuncExpr *) value)->funcformat == COERCE_IMPLICIT_CAST ||
								 ((FuncExpr *) value)->funcformat == COERCE_EXPLICIT_CAST))
		return linitial(((FuncExpr *) value)->args);
	return NULL;
}

/* Why the index does not fit the distance; or no reason. */
static Advice
advise_on_distance(const Miss *miss, Oid index)
{
	if (miss->is_function)
		return (Advice){"The inner product is written as a function.",
						"Use the operator <#>, which gives its negative."};
	if (miss->is_cast)
		return (Advice){
			"The operator casts the indexed values to the type of the query vector.",
			psprintf("Cast the query vector to %s.", format_type_be(index_choice_type(index)))};
	if (!OidIsValid(miss->choice.index) && miss->choice.reason == NO_INDEX_FOR_METRIC)
		return (Advice){psprintf("It is for metric \"%s\", and the search is for \"%s\".",
								 metric_name(index_choice_metric(index)),
								 metric_name(metric_from_operator_name(miss->symbol))),
						"Use the index's operator, or build an index for this one."};
	if (!OidIsValid(miss->choice.index))
		return (Advice){"The conditions do not imply its WHERE condition.",
						"Repeat that condition in the query, with constants."};
	if (!settings_enable_scan || !enable_indexscan)
		return (Advice){
			psprintf("%s is off.", enable_indexscan ? "batchivf.enable_scan" : "enable_indexscan"),
			"Turn it on."};
	if (formula_varies(miss->query))
		return (Advice){"The query vector changes from row to row.",
						"Search for each vector in a LATERAL subquery, with ORDER BY the distance "
						"and a LIMIT."};
	return (Advice){0};
}

static Advice
advise_on_statement(const Miss *miss)
{
	PlannerInfo *root = miss->root;
	ScanPlan plan = {0};
	Demand demand;

	if (!demand_of_level(root, &demand))
		return obstacles[demand.obstacle];
	if (knn_match_demand(root, miss->rel, &plan))
	{
		if (plan.facts.mode != SCAN_OPEN_ENDED)
			return (Advice){"The table is sampled, or its scan depends on a lateral reference.",
							"Search the table itself, in a subquery with its own LIMIT."};
		if (knn_allows_open_ended(root))
			return (Advice){"The planner expects the join to keep so few rows that comparing them "
							"all is cheaper.",
							"If it keeps many, run ANALYZE, or write it as a condition: column = "
							"ANY (ARRAY(SELECT ...))."};
		return (Advice){"A join or row lock may drop rows before they are grouped, ranked or tied.",
						"Write a join that only filters as a condition: column = ANY (ARRAY(SELECT "
						"...)). Make any other outside a subquery that has the LIMIT."};
	}
	if (root->parse->hasDistinctOn)
		return obstacles[OBSTACLE_DISTINCT];
	if (demand.groups != NIL)
		return (Advice){"The groups are not known to come nearest first, from this table alone.",
						"ORDER BY the unrounded min(distance), and group by this table's columns."};
	return (Advice){"The first sort key is not one that puts the nearest rows first.",
					"ORDER BY the distance, or a similarity such as 1 - distance DESC. To sort by "
					"more, do so outside a subquery that has the LIMIT."};
}

static void
report(const Miss *miss)
{
	Relids table = table_of(miss->rel);
	RangeTblEntry *parent = planner_rt_fetch(bms_next_member(table, -1), miss->root);
	Oid index = OidIsValid(miss->choice.index) ? miss->choice.index : miss->choice.passed_over;
	Advice advice;

	if (parent->rtekind != RTE_RELATION)
		parent = planner_rt_fetch(miss->rel->relid, miss->root);
	if (!misses_first_for_table(miss->root->glob, parent->relid))
		return;
	advice = advise_on_distance(miss, index);
	if (advice.reason == NULL)
		advice = advise_on_statement(miss);
	ereport(NOTICE,
			errmsg("index \"%s\" is not used, so every row is compared", get_rel_name(index)),
			errdetail("%s", advice.reason), errhint("%s", advice.rewrite));
}

/* The arguments, if the node is a distance; else NIL. */
static List *
match_distance(Node *node, Miss *miss)
{
	Space *space = knn_distance_space(node);

	miss->is_function = space == NULL && IsA(node, FuncExpr) &&
						strcmp(get_func_name(((FuncExpr *) node)->funcid), "inner_product") == 0;
	if (space == NULL && !miss->is_function)
		return NIL;
	miss->symbol = space != NULL ? get_opname(space->distance_op) : "<#>";
	return IsA(node, OpExpr) ? ((OpExpr *) node)->args : ((FuncExpr *) node)->args;
}

/* Of two indexed sides, as in a self-join, either may be the one that is searched. */
static bool
is_searched(const Miss *miss, Node *side)
{
	ListCell *cell;

	foreach (cell, miss->paths)
		if (searches(lfirst(cell), pull_varnos(miss->root, side)))
			return true;
	return false;
}

static bool
find_misses(Node *node, void *arg)
{
	Miss *miss = arg;
	List *sides = node != NULL ? match_distance(node, miss) : NIL;

	if (list_length(sides) != 2)
		return node != NULL && expression_tree_walker(node, find_misses, arg);
	if (is_searched(miss, linitial(sides)) || is_searched(miss, lsecond(sides)))
		return false;
	for (int side = 0; side < 2; side++)
	{
		Node *vector = list_nth(sides, side);

		miss->query = list_nth(sides, !side);
		miss->is_cast = !find_index(miss, vector);
		if (!miss->is_cast || (uncast(vector) != NULL && find_index(miss, uncast(vector))))
		{
			report(miss);
			break;
		}
	}
	return false;
}

/* The level above has yet to choose among a subquery's paths, so any of them may serve. */
void
index_misses_report(PlannerInfo *root, RelOptInfo *final)
{
	Query *query = root->parse;
	List *paths = final->pathlist;
	List *clauses = list_copy(query->sortClause);
	Miss miss = {.root = root};
	ListCell *cell;

	if (!misses_are_wanted() || paths == NIL || query->setOperations != NULL)
		return;
	if (root->parent_root == NULL)
	{
		set_cheapest(final);
		paths = list_make1(final->cheapest_total_path);
	}
	miss.paths = paths;
	foreach (cell, query->windowClause)
		clauses = list_concat(clauses, lfirst_node(WindowClause, cell)->orderClause);
	find_misses((Node *) list_make3(get_sortgrouplist_exprs(clauses, root->processed_tlist),
									query->jointree, query->havingQual),
				&miss);
}
