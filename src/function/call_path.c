/*
 * call_path.c
 *	  Plans BatchIvfSearch, and finds the fields of "item" that a query uses.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "catalog/pg_type.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/restrictinfo.h"
#include "optimizer/tlist.h"
#include "utils/lsyscache.h"

#include "executor/node.h"
#include "function/call.h"
#include "function/call_node.h"
#include "types/symbol.h"

typedef struct ItemUses
{
	int varno;
	Index level;
	bool whole;
	List *selects; /* one FieldSelect for each field */
} ItemUses;

static bool
is_column(const Node *node, const ItemUses *uses, AttrNumber column)
{
	const Var *var = (const Var *) node;

	return IsA(node, Var) && var->varno == uses->varno && var->varlevelsup == uses->level &&
		   var->varattno == column;
}

static Var *
make_column(int varno, int column, Oid type)
{
	return makeVar(varno, (AttrNumber) (column + 1), type, -1, InvalidOid, 0);
}

static bool
find_item_uses(Node *node, void *arg)
{
	ItemUses *uses = arg;

	if (node == NULL)
		return false;
	if (IsA(node, FieldSelect) &&
		is_column((Node *) ((FieldSelect *) node)->arg, uses, COLUMN_ITEM + 1))
	{
		FieldSelect *select = (FieldSelect *) copyObject(node);

		select->arg =
			(Expr *) make_column(uses->varno, COLUMN_ITEM, exprType((Node *) select->arg));
		uses->selects = list_append_unique(uses->selects, select);
		return false;
	}
	if (is_column(node, uses, COLUMN_ITEM + 1) || is_column(node, uses, InvalidAttrNumber))
		uses->whole = true;
	if (!IsA(node, Query))
		return expression_tree_walker(node, find_item_uses, uses);

	uses->level++;
	query_tree_walker((Query *) node, find_item_uses, uses, QTW_IGNORE_JOINALIASES);
	uses->level--;
	return false;
}

static ItemUses
survey_item(PlannerInfo *root, const RelOptInfo *rel)
{
	ItemUses uses = {.varno = (int) rel->relid};

	query_tree_walker(root->parse, find_item_uses, &uses, QTW_IGNORE_JOINALIASES);
	find_item_uses((Node *) root->processed_tlist, &uses);
	find_item_uses((Node *) root->append_rel_list, &uses);
	if (uses.whole)
		uses.selects = NIL;
	return uses;
}

static Plan *
create_plan_node(PlannerInfo *root, RelOptInfo *rel, CustomPath *path, List *tlist, List *clauses,
				 List *children)
{
	FuncExpr *call = linitial(path->custom_private);
	ItemUses uses = survey_item(root, rel);
	CustomScan *node = makeNode(CustomScan);
	List *fields = NIL;
	ListCell *cell;
	List *columns =
		list_make4(make_column(uses.varno, COLUMN_QUERY_INDEX, INT4OID),
				   make_column(uses.varno, COLUMN_RANK, INT4OID),
				   make_column(uses.varno, COLUMN_DISTANCE, FLOAT8OID),
				   make_column(uses.varno, COLUMN_ITEM, exprType(linitial(call->args))));

	foreach (cell, uses.selects)
		fields = lappend_int(fields, lfirst_node(FieldSelect, cell)->fieldnum);

	node->scan.plan.targetlist = tlist;
	node->scan.plan.qual = extract_actual_clauses(clauses, false);
	node->flags = path->flags;
	node->methods = &call_plan_methods;
	node->custom_scan_tlist = add_to_flat_tlist(NIL, list_concat(columns, uses.selects));
	node->custom_exprs = list_make1(call);
	node->custom_private = list_make2(fields, makeBoolean(uses.whole));
	return &node->scan.plan;
}

static const CustomPathMethods path_methods = {"BatchIvfSearch", create_plan_node};

static bool
needs_whole_row(const RelOptInfo *rel)
{
	Bitmapset *columns = NULL;
	ListCell *cell;

	pull_varattnos((Node *) rel->reltarget->exprs, rel->relid, &columns);
	foreach (cell, rel->baserestrictinfo)
		pull_varattnos((Node *) lfirst_node(RestrictInfo, cell)->clause, rel->relid, &columns);
	return !bms_is_empty(rel->attr_needed[-rel->min_attr]) ||
		   bms_is_member(-FirstLowInvalidHeapAttributeNumber, columns);
}

/*
 * The Function Scan stays where the node could not do its work: WITH ORDINALITY,
 * and where the result's whole row is needed, as UPDATE needs it for its recheck.
 */
void
call_node_consider(PlannerInfo *root, RelOptInfo *rel, RangeTblEntry *rte)
{
	FuncExpr *call = (FuncExpr *) linitial_node(RangeTblFunction, rte->functions)->funcexpr;
	Path *path;

	if (list_length(rte->functions) != 1 || rte->funcordinality || !IsA(call, FuncExpr) ||
		list_length(call->args) != ARG_COUNT || IS_DUMMY_REL(rel) ||
		!function_has_symbol(call->funcid, "batchivf_search") || needs_whole_row(rel))
		return;

	path = node_make_path(linitial(rel->pathlist), &path_methods, NIL, list_make1(call));
	((CustomPath *) path)->flags = CUSTOMPATH_SUPPORT_PROJECTION;
	rel->pathlist = list_make1(path);
}
