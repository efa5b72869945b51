/*
 * join_filter.c
 *	  Lets joins, EXISTS, NOT EXISTS and IN filter inside a search.
 *
 * The planner has made joins of them all before any hook runs.  Here the join
 * tree is flattened into tables and conditions, and each connected part of it
 * beside the searched table becomes an EXISTS again.  A scan that tests those
 * returns only rows that the joins will keep, each at least once.  So it can stop
 * at the LIMIT, and finds what the function finds under the same filter.
 *
 * The joins stay above the scan, unless they add no column and repeat no row.
 * The subqueries name the same tables with the same rights, and get their row
 * security anew; the scan tests them after its own table's.
 */
#include "postgres.h"

#include "catalog/pg_am.h"
#include "catalog/pg_class.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/subselect.h"
#include "parser/parsetree.h"
#include "rewrite/rewriteHandler.h"
#include "rewrite/rewriteManip.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"

#include "compat.h"
#include "planner/conditions.h"
#include "planner/join_filter.h"
#include "planner/join_read_ahead.h"
#include "planner/path_walk.h"
#include "planner/subquery_filter.h"

/* In the microseconds of cost.h, and judgements.  A cheap test is a few probes of an index. */
#define CHEAP_TEST 15.0
#define CHEAP_SECOND_RUN 300.0
#define JOINED_ROW 0.15 /* what a plan without the index spends on a row of the table */

/* Tables, and conditions of which some combination of their rows must pass all. */
typedef struct Block
{
	Relids tables;
	List *terms;
} Block;

typedef struct Term
{
	Node *clause;	/* or NULL */
	Block *negated; /* NOT EXISTS of this */
	Relids reads;	/* the tables outside "negated" */
} Term;

/* What is worked out once for a table and all its partitions. */
typedef struct JoinFilter
{
	PlannerInfo *root;
	RelOptInfo *leaf; /* the first to be planned, which stands for all */
	Relids table;
	Relids joined;	 /* with it already, as the source of query vectors */
	Relids tested;	 /* the tables whose rows a semi or anti join only looks for */
	Relids absent;	 /* those of anti joins, whose columns are NULL above */
	bool is_enough;	 /* the scan's rows are the joins' rows */
	List *shared;	 /* the conditions, on the parent table */
	List *per_query; /* those to be tested for each pair of query and row */
} JoinFilter;

/* The Blocks that the expression being made is in, innermost first. */
typedef struct Scope
{
	const Block *block;
	struct Scope *parent;
} Scope;

/* Is there anything that belongs to this query level, and so cannot move into a subquery? */
static bool
is_bound_to_level(Node *node, void *unused)
{
	return node != NULL &&
		   (IsA(node, PlaceHolderVar) || IsA(node, SubPlan) || IsA(node, AlternativeSubPlan) ||
			expression_tree_walker(node, is_bound_to_level, unused));
}

/* Might a second plan for it find other rows? */
static bool
picks_rows(Node *node, void *unused)
{
	Query *query = (Query *) node;

	if (node == NULL)
		return false;
	if (IsA(node, TableSampleClause))
		return true;
	if (!IsA(node, Query))
		return expression_tree_walker(node, picks_rows, unused);
	return query->limitCount != NULL || query->limitOffset != NULL || query->hasDistinctOn ||
		   query->hasWindowFuncs || query_tree_walker(query, picks_rows, unused, 0);
}

static bool
can_read_twice(PlannerInfo *root, int relid)
{
	RangeTblEntry *rte = planner_rt_fetch(relid, root);
	List *expressions = list_make3(rte->functions, rte->values_lists, rte->tablefunc);

	return bms_is_empty(find_base_rel(root, relid)->lateral_relids) && rte->tablesample == NULL &&
		   !rte->self_reference && !is_bound_to_level((Node *) expressions, NULL) &&
		   !picks_rows((Node *) rte->subquery, NULL) &&
		   !ahead_has_side_effects(root,
								   list_make3(expressions, rte->subquery, rte->securityQuals));
}

static bool
is_null_test_of(Node *clause, Relids tables)
{
	NullTest *test = (NullTest *) clause;

	return IsA(clause, NullTest) && test->nulltesttype == IS_NULL && IsA(test->arg, Var) &&
		   bms_is_member(((Var *) test->arg)->varno, tables);
}

static void
add_term(Block *block, Term term)
{
	block->terms = lappend(block->terms, memcpy(palloc(sizeof(Term)), &term, sizeof(Term)));
}

/* The second kind of clause that is left out is the mark of LEFT JOIN ... WHERE key IS NULL. */
static bool
add_clauses(JoinFilter *filter, Block *block, Node *quals, bool is_top)
{
	ListCell *cell;

	foreach (cell, (List *) quals)
	{
		Node *clause = lfirst(cell);
		Relids reads = pull_varnos(filter->root, clause);
		bool is_volatile = contain_volatile_functions(clause);

		if (is_top && (bms_equal(reads, filter->table) || (reads == NULL && !is_volatile)))
			continue;
		if (is_top && filter->joined != NULL && !is_volatile &&
			bms_is_subset(reads, bms_union(filter->joined, filter->table)))
			continue;
		if (is_null_test_of(clause, filter->absent))
			continue;
		if (is_volatile || is_bound_to_level(clause, NULL))
			return false;
		add_term(block, (Term){clause, NULL, reads});
	}
	return true;
}

static Relids
tables_read(const List *terms)
{
	Relids reads = NULL;
	ListCell *cell;

	foreach (cell, terms)
		reads = bms_add_members(reads, ((Term *) lfirst(cell))->reads);
	return reads;
}

/*
 * Add an item of the join tree to the block; false if it cannot be.  A LEFT JOIN
 * drops no row, so its right side is left out, and then no term may read that.
 */
static bool
flatten(JoinFilter *filter, Node *item, Block *block, bool is_top)
{
	JoinExpr *join = (JoinExpr *) item;
	Relids before;
	Block *negated;
	ListCell *cell;

	check_stack_depth();
	if (IsA(item, RangeTblRef))
	{
		int relid = ((RangeTblRef *) item)->rtindex;

		/* The planner may have merged a self-join into one table. */
		if (!bms_is_member(relid, filter->root->all_baserels))
			return true;
		block->tables = bms_add_member(block->tables, relid);
		if (bms_is_member(relid, filter->table) || bms_is_member(relid, filter->joined))
			return is_top;
		return can_read_twice(filter->root, relid);
	}
	if (IsA(item, FromExpr))
	{
		foreach (cell, ((FromExpr *) item)->fromlist)
			if (!flatten(filter, lfirst(cell), block, is_top))
				return false;
		return add_clauses(filter, block, ((FromExpr *) item)->quals, is_top);
	}

	if (join->jointype == JOIN_FULL || !flatten(filter, join->larg, block, is_top))
		return false;
	if (join->jointype == JOIN_LEFT)
		return true;
	if (join->jointype != JOIN_ANTI)
	{
		before = bms_copy(block->tables);
		if (!flatten(filter, join->rarg, block, is_top))
			return false;
		if (join->jointype == JOIN_SEMI)
			filter->tested = bms_join(filter->tested, bms_difference(block->tables, before));
		return add_clauses(filter, block, join->quals, is_top);
	}

	negated = palloc0(sizeof(Block));
	if (!flatten(filter, join->rarg, negated, false) ||
		!add_clauses(filter, negated, join->quals, false))
		return false;
	add_term(block,
			 (Term){NULL, negated, bms_difference(tables_read(negated->terms), negated->tables)});
	filter->tested = bms_add_members(filter->tested, negated->tables);
	filter->absent = bms_add_members(filter->absent, negated->tables);
	return true;
}

/* A subquery's range table has its block's tables, in order.  The searched table is outside all. */
static Node *
move_into_subquery(Node *node, void *scope)
{
	Var *var;

	if (node == NULL || !IsA(node, Var))
		return expression_tree_mutator(node, move_into_subquery, scope);
	var = (Var *) copyObject(node);
	for (const Scope *level = scope; level != NULL; level = level->parent, var->varlevelsup++)
	{
		int position = bms_member_index(level->block->tables, var->varno);

		if (position < 0)
			continue;
		var->varno = position + 1;
		var->varnosyn = var->varno;
		var->varattnosyn = var->varattno;
		break;
	}
	return (Node *) var;
}

static Query *
make_query(const PlannerInfo *root, List *rtable)
{
	Query *query = makeNode(Query);

	query->commandType = CMD_SELECT;
	query->rtable = rtable;
	query->jointree = makeFromExpr(NIL, NULL);
	COPY_PERMISSIONS(query, root->parse);
	for (int i = 1; i <= list_length(rtable); i++)
	{
		RangeTblRef *table = makeNode(RangeTblRef);

		table->rtindex = i;
		query->jointree->fromlist = lappend(query->jointree->fromlist, table);
	}
	return query;
}

/* The policies in the planner's entry have been planned, and cannot be planned again. */
static RangeTblEntry *
copy_table(PlannerInfo *root, int relid, int position, int depth)
{
	RangeTblEntry *rte = copyObject(planner_rt_fetch(relid, root));

	rte->lateral = false;
	rte->inh &= rte->rtekind == RTE_RELATION;
	if (rte->securityQuals != NIL)
	{
		Query *alone = make_query(root, list_make1(rte));

		rte->securityQuals = NIL;
		alone->canSetTag = true;
		rte = linitial(linitial_node(Query, QueryRewrite(alone))->rtable);
		ChangeVarNodes((Node *) rte->securityQuals, 1, position, 0);
	}
	else
		IncrementVarSublevelsUp_rtable(list_make1(rte), depth, 0);
	return rte;
}

static Node *
make_exists(PlannerInfo *root, const Block *block, Scope *outer, int depth)
{
	Scope scope = {block, outer};
	SubLink *exists = makeNode(SubLink);
	List *rtable = NIL;
	List *clauses = NIL;
	Query *query;
	ListCell *cell;

	for (int relid = -1; (relid = bms_next_member(block->tables, relid)) >= 0;)
		rtable = lappend(rtable, copy_table(root, relid, list_length(rtable) + 1, depth));
	foreach (cell, block->terms)
	{
		const Term *term = lfirst(cell);

		clauses =
			lappend(clauses, term->clause != NULL ? move_into_subquery(term->clause, &scope)
												  : (Node *) make_notclause((Expr *) make_exists(
														root, term->negated, &scope, depth + 1)));
	}
	query = make_query(root, rtable);
	query->jointree->quals = (Node *) make_ands_explicit(clauses);
	query->hasSubLinks = true;
	exists->subLinkType = EXISTS_SUBLINK;
	exists->subselect = (Node *) query;
	exists->location = -1;
	return (Node *) exists;
}

/* If the term equates something of these tables' with something of the others', the former. */
static Node *
side_of_equality(PlannerInfo *root, const Term *term, Relids tables, Relids others)
{
	OpExpr *equality = (OpExpr *) term->clause;

	if (!is_opclause(equality) || list_length(equality->args) != 2 ||
		!op_hashjoinable(equality->opno, exprType(linitial(equality->args))))
		return NULL;
	for (int side = 0; side < 2; side++)
	{
		Relids other_side = pull_varnos(root, list_nth(equality->args, !side));

		if (bms_equal(pull_varnos(root, list_nth(equality->args, side)), tables) &&
			!bms_is_empty(other_side) && bms_is_subset(other_side, others))
			return list_nth(equality->args, side);
	}
	return NULL;
}

static bool
has_btree(const JoinFilter *filter, Node *key)
{
	ListCell *cell;

	key = path_translate(filter->root, key, filter->leaf);
	foreach (cell, filter->leaf->indexlist)
		for (int column = 0; column < lfirst_node(IndexOptInfo, cell)->nkeycolumns; column++)
			if (lfirst_node(IndexOptInfo, cell)->relam == BTREE_AM_OID &&
				match_index_to_operand(key, column, lfirst(cell)))
				return true;
	return false;
}

/* Could PostgreSQL start from these tables, and find their matches by an index? */
static bool
can_join_by_index(const JoinFilter *filter, Relids tables)
{
	ListCell *cell;

	foreach (cell, filter->leaf->pathlist)
		if (bms_overlap(PATH_REQ_OUTER((Path *) lfirst(cell)), tables))
			return true;
	return false;
}

/* Does the block read the outer row, and never in an equality, whose values make good groups? */
static bool
suits_pairs(const JoinFilter *filter, const Block *block, bool is_negated)
{
	Bitmapset *outer = conditions_outer_params(filter->root);
	bool reads_outer_row = false;
	ListCell *cell;

	foreach (cell, block->terms)
	{
		Node *clause = ((Term *) lfirst(cell))->clause;

		if (!bms_overlap(scan_plan_add_params(NULL, clause), outer))
			continue;
		if (!is_negated && is_opclause(clause) && get_oprrest(((OpExpr *) clause)->opno) == F_EQSEL)
			return false;
		reads_outer_row = true;
	}
	return reads_outer_row;
}

/*
 * Plan EXISTS of the block, or NOT EXISTS, and add it to the filter.  With no cheap
 * test for one row it is hashed.  If a join that stays above, or a stronger condition,
 * reads the other tables again, that must not double the time.
 */
static bool
add_condition(JoinFilter *filter, const Block *block, bool is_negated, bool is_read_again)
{
	PlannerInfo *root = filter->root;
	Node *exists = SS_process_sublinks(root, make_exists(root, block, NULL, 1), true);
	SubqueryPlans subquery = subquery_filter_examine(root, exists);
	bool is_cheap = subquery.probe != NULL && subquery.probe_time <= CHEAP_TEST;
	double table_rows = find_base_rel(root, bms_singleton_member(filter->table))->rows;

	if (!is_cheap &&
		(subquery.hashed == NULL ||
		 (is_read_again && subquery.hash_time > CHEAP_SECOND_RUN + table_rows * JOINED_ROW)))
		return false;
	if (is_negated)
		exists = (Node *) make_notclause((Expr *) exists);
	if (is_cheap && suits_pairs(filter, block, is_negated))
		filter->per_query = lappend(filter->per_query, exists);
	else
		filter->shared = lappend(filter->shared, exists);
	return true;
}

/*
 * Add the conditions for one connected block.  Only a single equality with the
 * table gives a set of keys to look up, so where there is more between them, the
 * best equality alone makes a weaker condition that comes first.
 */
static bool
add_block(JoinFilter *filter, const Block *block)
{
	Block weaker = {block->tables};
	Term *best = NULL;
	double best_score = 0;
	bool is_indexed = false;
	bool all_equalities = true;
	ListCell *cell;

	foreach (cell, block->terms)
	{
		Term *term = lfirst(cell);
		Node *key = side_of_equality(filter->root, term, filter->table, block->tables);
		bool indexed = key != NULL && has_btree(filter, key);
		double score = key != NULL ? subquery_filter_distinct_values(filter->root, key) : 0;

		if (!bms_overlap(term->reads, filter->table))
			weaker.terms = lappend(weaker.terms, term);
		else if (key == NULL)
			all_equalities = false;
		else if (indexed != is_indexed ? indexed : score > best_score)
		{
			best = term;
			best_score = score;
			is_indexed = indexed;
		}
	}
	if (best == NULL || (!is_indexed && can_join_by_index(filter, block->tables)))
		return false;
	weaker.terms = lappend(weaker.terms, best);
	if (list_length(weaker.terms) < list_length(block->terms) && (is_indexed || !all_equalities) &&
		!add_condition(filter, &weaker, false, true))
		return false;
	return add_condition(filter, block, false, !filter->is_enough);
}

/* Take from "rest" this table, those connected to it other than through ours, and their terms. */
static Block
take_connected(const JoinFilter *filter, Block *rest, int relid)
{
	Block block = {bms_make_singleton(relid)};
	int count;
	ListCell *cell;

	do
	{
		count = bms_num_members(block.tables);
		foreach (cell, rest->terms)
			if (bms_overlap(((Term *) lfirst(cell))->reads, block.tables))
				block.tables = bms_join(
					block.tables, bms_difference(((Term *) lfirst(cell))->reads, filter->table));
	} while (count < bms_num_members(block.tables));

	foreach (cell, rest->terms)
		if (bms_overlap(((Term *) lfirst(cell))->reads, block.tables))
			block.terms = lappend(block.terms, lfirst(cell));
	rest->terms = list_difference_ptr(rest->terms, block.terms);
	rest->tables = bms_difference(rest->tables, block.tables);
	return block;
}

/* Does a unique index let at most one of this table's rows go with a row of those joined? */
static bool
is_unique_for(const JoinFilter *filter, const Block *all, int relid, Relids joined)
{
	RelOptInfo *rel = find_base_rel(filter->root, relid);
	List *keys = NIL;
	List *operators = NIL;
	ListCell *cell;

	foreach (cell, all->terms)
	{
		Term *term = lfirst(cell);
		Node *key = side_of_equality(filter->root, term, rel->relids, joined);

		if (key == NULL || exprCollation(key) != exprInputCollation(term->clause))
			continue;
		keys = lappend(keys, key);
		operators = lappend_oid(operators, ((OpExpr *) term->clause)->opno);
	}
	return rel->rtekind == RTE_RELATION &&
		   relation_has_unique_index_for(filter->root, rel, NIL, keys, operators);
}

/* Do the joins add no column and repeat no row?  They also test conditions that name no column. */
static bool
joins_only_filter(const JoinFilter *filter, const Block *all)
{
	PlannerInfo *root = filter->root;
	Node *output = (Node *) list_make2(root->processed_tlist, root->parse->havingQual);
	Relids joined = bms_copy(filter->table);
	Relids left = bms_difference(bms_difference(root->all_baserels, filter->tested), joined);

	if (root->hasPseudoConstantQuals || root->placeholder_list != NIL ||
		!bms_is_subset(pull_varnos(root, output), filter->table) ||
		!bms_is_subset(left, all->tables))
		return false;
	for (int relid = -1; (relid = bms_next_member(left, relid)) >= 0;)
		if (is_unique_for(filter, all, relid, joined))
		{
			joined = bms_add_member(joined, relid);
			left = bms_del_member(left, relid);
			relid = -1;
		}
	return bms_is_empty(left);
}

/* A part that does not read the table keeps all of its rows or none, and is left to the joins. */
static bool
derive_conditions(JoinFilter *filter)
{
	Block rest = {0};
	int relid;
	ListCell *cell;

	if (!flatten(filter, (Node *) filter->root->parse->jointree, &rest, true) ||
		!bms_is_subset(bms_union(tables_read(rest.terms), filter->table), rest.tables))
		return false;
	if (bms_overlap(tables_read(rest.terms), filter->joined) ||
		!bms_is_subset(filter->joined, bms_difference(rest.tables, filter->tested)))
		return false;
	filter->is_enough = filter->joined == NULL && joins_only_filter(filter, &rest);
	rest.tables = bms_difference(rest.tables, bms_union(filter->table, filter->joined));
	while ((relid = bms_next_member(rest.tables, -1)) >= 0)
	{
		Block block = take_connected(filter, &rest, relid);

		if (!bms_overlap(tables_read(block.terms), filter->table))
			filter->is_enough = false;
		else if (!add_block(filter, &block))
			return false;
	}
	foreach (cell, rest.terms)
	{
		Term *term = lfirst(cell);

		if (bms_is_empty(term->reads))
			filter->is_enough = false;
		else if (!add_condition(filter, term->negated, true, !filter->is_enough))
			return false;
	}
	return true;
}

/* The filter of the path's first table; or NULL. */
static JoinFilter *
first_filter(Path *path)
{
	while (scan_path_plan(path) == NULL)
	{
		List *children = path_children(path);

		if (children == NIL)
			return NULL;
		path = linitial(children);
	}
	return scan_path_plan(path)->join_filter;
}

/* The first partition decides for all. */
static JoinFilter *
find_filter(PlannerInfo *root, RelOptInfo *rel)
{
	JoinFilter *filter;

	for (Index i = 1; IS_OTHER_REL(rel) && i < rel->relid; i++)
	{
		RelOptInfo *other = root->simple_rel_array[i];

		if (other != NULL && bms_equal(other->top_parent_relids, rel->top_parent_relids) &&
			other->pathlist != NIL && !IS_DUMMY_REL(other) && !root->simple_rte_array[i]->inh &&
			root->simple_rte_array[i]->relkind == RELKIND_RELATION)
			return first_filter(linitial(other->pathlist));
	}
	filter = palloc0(sizeof(JoinFilter));
	filter->root = root;
	filter->leaf = rel;
	filter->table = IS_OTHER_REL(rel) ? rel->top_parent_relids : rel->relids;
	return derive_conditions(filter) ? filter : NULL;
}

bool
join_filter_absorb(PlannerInfo *root, RelOptInfo *rel, ScanPlan *plan)
{
	JoinFilter *filter = root->rowMarks == NIL ? find_filter(root, rel) : NULL;

	if (filter == NULL)
		return false;
	plan->join_filter = filter;
	plan->shared_quals = (List *) path_translate(root, (Node *) filter->shared, rel);
	plan->query_quals = (List *) path_translate(root, (Node *) filter->per_query, rel);
	return true;
}

/* The subqueries could not outlive a genetic search's memory. */
bool
join_filter_absorb_later(PlannerInfo *root, const RelOptInfo *joinrel, RelOptInfo *leaf,
						 ScanPlan *plan)
{
	JoinFilter filter = {root, leaf, IS_OTHER_REL(leaf) ? leaf->top_parent_relids : leaf->relids};

	filter.joined =
		bms_difference(bms_intersect(joinrel->relids, root->all_baserels), filter.table);
	if (CurrentMemoryContext != root->planner_cxt || !derive_conditions(&filter) ||
		bms_overlap(filter.table, filter.tested))
		return false;
	plan->shared_quals = filter.shared;
	plan->query_quals = filter.per_query;
	return true;
}

/* A foreign partition, for one, is scanned without the filter. */
static bool
filters_every_row(Path *path)
{
	List *children = path_children(path);
	ListCell *cell;

	if (scan_path_plan(path) != NULL)
		return scan_path_plan(path)->join_filter != NULL;
	foreach (cell, children)
		if (!filters_every_row(lfirst(cell)))
			return false;
	return children != NIL;
}

void
join_filter_adjust(PlannerInfo *root, RelOptInfo *joinrel)
{
	Relids tables = bms_intersect(joinrel->relids, root->all_baserels);
	RelOptInfo *table = NULL;
	JoinFilter *filter = NULL;
	ListCell *cell;

	for (int relid = -1; filter == NULL && (relid = bms_next_member(tables, relid)) >= 0;)
	{
		table = find_base_rel(root, relid);
		filter = first_filter(table->cheapest_total_path);
	}
	if (filter == NULL || joinrel->reloptkind != RELOPT_JOINREL ||
		!filters_every_row(table->cheapest_total_path))
		return;

	if (filter->is_enough && bms_equal(tables, root->all_baserels))
	{
		joinrel->pathlist = joinrel->partial_pathlist = NIL;
		foreach (cell, table->pathlist)
			if (((Path *) lfirst(cell))->param_info == NULL)
				add_path(joinrel, (Path *) create_projection_path(root, joinrel, lfirst(cell),
																  joinrel->reltarget));
	}
	joinrel->rows = table->cheapest_total_path->rows;
	foreach (cell, joinrel->pathlist)
		if (((Path *) lfirst(cell))->param_info == NULL)
			((Path *) lfirst(cell))->rows = joinrel->rows;
}
