/*
 * shard_plan.c
 *	  Writes the statement for a shard, and builds the plan nodes that run it.
 */
#include "postgres.h"

#include "catalog/pg_am.h"
#include "catalog/pg_class.h"
#include "catalog/pg_type.h"
#include "commands/defrem.h"
#include "common/shortest_dec.h"
#include "foreign/fdwapi.h"
#include "foreign/foreign.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "optimizer/paramassign.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/tlist.h"
#include "parser/parsetree.h"
#include "rewrite/rewriteManip.h"
#include "utils/builtins.h"
#include "utils/json.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "compat.h"
#include "planner/path_walk.h"
#include "shard/fdw_internals.h"
#include "shard/shard_plan.h"
#include "types/symbol.h"

/* What a fetched value is taken to need, as text and then parsed. */
#define FIXED_VALUE_BYTES 64
#define VARIABLE_VALUE_BYTES 4096

/* Rows in one FETCH. */
#define SMALLEST_FETCH 100
#define LARGEST_FETCH 1000000

bool
shard_plan_applies(const RelOptInfo *rel, const RangeTblEntry *rte)
{
	return rte->rtekind == RTE_RELATION && rte->relkind == RELKIND_FOREIGN_TABLE && !rte->inh &&
		   !IS_DUMMY_REL((RelOptInfo *) rel) && bms_is_empty(rel->lateral_relids) &&
		   function_has_symbol(
			   GetForeignDataWrapper(GetForeignServer(rel->serverid)->fdwid)->fdwhandler,
			   "postgres_fdw_handler");
}

static const char *
option_or(List *options, const char *name, const char *otherwise)
{
	ListCell *cell;

	foreach (cell, options)
		if (strcmp(lfirst_node(DefElem, cell)->defname, name) == 0)
			return defGetString(lfirst(cell));
	return otherwise;
}

static const char *
remote_table(Oid table)
{
	List *options = GetForeignTable(table)->options;

	return quote_qualified_identifier(
		option_or(options, "schema_name", get_namespace_name(get_rel_namespace(table))),
		option_or(options, "table_name", get_rel_name(table)));
}

static const char *
remote_column(Oid table, const Var *column)
{
	return option_or(GetForeignColumnOptions(table, column->varattno), "column_name",
					 get_attname(table, column->varattno, false));
}

/* As postgres_fdw does for any extension, take the schema to be the same on the shard. */
static const char *
remote_schema(void)
{
	Oid handler = GetSysCacheOid1(AMNAME, Anum_pg_am_amhandler, CStringGetDatum("batchivf"));

	return get_namespace_name(get_func_namespace(handler));
}

static void
append_number(StringInfo out, const char *argument, double value)
{
	char digits[DOUBLE_SHORTEST_DECIMAL_LEN];

	double_to_shortest_decimal_buf(value, digits);
	appendStringInfo(out, ", %s => '%s'", argument, digits);
}

/* What neither the arguments nor this server's settings name is left to the shard. */
char *
shard_plan_tuning(const ShardRequest *request)
{
	SearchOptions options = {0};
	FilterStrategy strategy = tuning_resolve(&request->tuning, 0, &options);
	const char *names[] = {"probes", "min_probes", "max_probes"};
	int probes[] = {options.probes, options.min_probes, options.max_probes};
	StringInfoData out;

	initStringInfo(&out);
	appendStringInfo(&out, "filter_strategy => '%s'", settings_strategy_name(strategy));
	if (options.recall > 0)
		append_number(&out, "recall", options.recall);
	else if (request->tuning.names_target)
		appendStringInfoString(&out, ", exact => false");
	for (int i = 0; i < lengthof(probes); i++)
		if (probes[i] > 0)
			appendStringInfo(&out, ", %s => %d", names[i], probes[i]);
	if (options.refine > 0)
		append_number(&out, "refine", options.refine);
	if (request->skip_unindexed)
		appendStringInfoString(&out, ", skip_unindexed => true");
	return out.data;
}

/* A statement's parameters are those of the filter, and then the ShardArguments that it needs. */
static int
parameter_of(const Shard *shard, ShardArgument argument)
{
	return list_length(shard->filter.params) + 1 + (int) argument;
}

static void
write_groups(StringInfo out, const Shard *shard)
{
	StringInfoData options;
	ListCell *cell;

	initStringInfo(&options);
	foreach (cell, shard->groups)
	{
		appendStringInfoString(&options, options.len == 0 ? "{\"distinct_on\": [" : ", ");
		escape_json(&options, remote_column(shard->relation, lfirst(cell)));
	}
	appendStringInfoString(&options, "]}");
	appendStringInfo(out, ", options => %s", quote_literal_cstr(options.data));
}

static void
write_search(StringInfo out, const Shard *shard, Metric metric)
{
	int params = list_length(shard->filter.params);

	appendStringInfo(out,
					 "query_index, distance FROM %s(NULL::%s, %s, $%d::bytea, k => $%d::bigint",
					 quote_qualified_identifier(remote_schema(), "batchivf_search"),
					 remote_table(shard->relation),
					 quote_literal_cstr(remote_column(shard->relation, shard->vector)),
					 parameter_of(shard, SHARD_QUERIES), parameter_of(shard, SHARD_K));
	appendStringInfo(out, ", metric => '%s', %s", metric_name(metric), shard->tuning);
	appendStringInfo(out, ", min_distance => $%d::float8, max_distance => $%d::float8",
					 parameter_of(shard, SHARD_MIN_DISTANCE),
					 parameter_of(shard, SHARD_MAX_DISTANCE));
	if (shard->groups != NIL)
		write_groups(out, shard);
	if (shard->filter.text != NULL)
		appendStringInfo(out, ", filter => %s", quote_literal_cstr(shard->filter.text));
	for (int i = 1; i <= params; i++)
		appendStringInfo(out, "%s$%d::text%s", i == 1 ? ", params => ARRAY[" : ", ", i,
						 i == params ? "]" : "");
	appendStringInfoChar(out, ')');
}

static void
write_rows(StringInfo out, const Shard *shard)
{
	appendStringInfo(out, "1, 0 FROM %s WHERE %s LIMIT $%d::bigint", remote_table(shard->relation),
					 shard->filter.text != NULL ? shard->filter.text : "true",
					 parameter_of(shard, SHARD_K));
}

/* A foreign table may declare another type than its shard has, if the text is the same. */
static void
write_check(StringInfo out, const Shard *shard, Metric metric)
{
	appendStringInfo(out,
					 "1, 0 FROM pg_proc WHERE proname = 'batchivf_search'"
					 " AND pronamespace = to_regnamespace(%s)"
					 " AND has_schema_privilege(pronamespace, 'USAGE')"
					 " AND has_function_privilege(oid, 'EXECUTE')"
					 " AND pg_typeof((NULL::%s).%s)::text = %s",
					 quote_literal_cstr(quote_identifier(remote_schema())),
					 remote_table(shard->relation),
					 quote_identifier(remote_column(shard->relation, shard->vector)),
					 quote_literal_cstr(format_type_be_qualified(shard->vector->vartype)));

	/* Release 0.1.0 has neither these metrics nor this function. */
	if (metric_is_direct(metric))
		appendStringInfoString(
			out, " AND EXISTS (SELECT FROM pg_proc WHERE proname = 'batchivf_stats')");
}

static char *
write_statement(const Shard *shard, ShardStatement statement, List *columns, Metric metric)
{
	StringInfoData out;
	ListCell *cell;

	initStringInfo(&out);
	appendStringInfoString(&out, "SELECT ");
	foreach (cell, columns)
		appendStringInfo(&out, "%s%s, ", statement == SHARD_SEARCH ? "(item)." : "",
						 quote_identifier(remote_column(shard->relation, lfirst(cell))));
	if (statement == SHARD_SEARCH)
		write_search(&out, shard, metric);
	else if (statement == SHARD_ROWS)
		write_rows(&out, shard);
	else
		write_check(&out, shard, metric);
	return out.data;
}

static Node *
refer_to_scan_tuple(Node *node, void *scan_tlist)
{
	if (node != NULL && IsA(node, Var))
		return (Node *) makeVarFromTargetEntry(INDEX_VAR, tlist_member((Expr *) node, scan_tlist));
	return expression_tree_mutator(node, refer_to_scan_tuple, scan_tlist);
}

static List *
append_target(List *tlist, void *value)
{
	return lappend(tlist,
				   makeTargetEntry(value, (AttrNumber) (list_length(tlist) + 1), NULL, false));
}

/* The scan has the form of a pushed-down join, whose rows need not be those of a table. */
static ForeignScan *
make_scan(const Shard *shard, char *statement, List *columns, List *arguments)
{
	ForeignScan *scan = makeNode(ForeignScan);
	Plan *plan = &scan->scan.plan;
	Oid extra_types[] = {INT4OID, FLOAT8OID};
	List *retrieved = NIL;
	ListCell *cell;

	scan->fdw_scan_tlist = add_to_flat_tlist(NIL, columns);
	foreach (cell, shard->fields)
		plan->targetlist = append_target(plan->targetlist,
										 refer_to_scan_tuple(lfirst(cell), scan->fdw_scan_tlist));
	fix_opfuncids((Node *) plan->targetlist);
	for (int i = 0; i < lengthof(extra_types); i++)
	{
		scan->fdw_scan_tlist =
			append_target(scan->fdw_scan_tlist, makeNullConst(extra_types[i], -1, InvalidOid));
		plan->targetlist = append_target(
			plan->targetlist, makeVarFromTargetEntry(INDEX_VAR, llast(scan->fdw_scan_tlist)));
	}
	for (int i = 1; i <= list_length(scan->fdw_scan_tlist); i++)
		retrieved = lappend_int(retrieved, i);

	plan->async_capable = true;
	scan->operation = CMD_SELECT;
	scan->fs_server = GetForeignServerIdByRelId(shard->relation);
	SET_FOREIGN_RELIDS(scan, bms_make_singleton((int) shard->table));
	SET_FOREIGN_USER(scan, shard->user);
	scan->fdw_exprs = list_concat_copy(shard->filter.params, arguments);
	scan->fdw_private = FDW_MAKE_PRIVATE(statement, retrieved, shard->table);
	return scan;
}

static List *
columns_in(List *fields)
{
	return list_union(NIL, pull_var_clause((Node *) fields, PVC_INCLUDE_PLACEHOLDERS));
}

void
shard_plan_statement(Shard *shard, ShardStatement statement, const ShardRequest *request)
{
	static const int argument_counts[] = {
		[SHARD_SEARCH] = SHARD_MAX_DISTANCE + 1, [SHARD_ROWS] = SHARD_K + 1, [SHARD_CHECK] = 0};
	List *columns = columns_in(shard->fields);

	shard->table_name = get_rel_name(shard->relation);
	shard->server_name = GetForeignServer(GetForeignServerIdByRelId(shard->relation))->servername;
	shard->tuning = shard_plan_tuning(request);
	shard->scan =
		make_scan(shard, write_statement(shard, statement, columns, request->metric), columns,
				  list_truncate(list_copy(shard->arguments), argument_counts[statement]));
}

Size
shard_plan_row_bytes(const Shard *shard)
{
	List *columns = columns_in(shard->fields);
	Size bytes = (Size) 2 * FIXED_VALUE_BYTES;
	ListCell *cell;

	foreach (cell, columns)
		bytes += get_typlen(exprType(lfirst(cell))) > 0 ? FIXED_VALUE_BYTES : VARIABLE_VALUE_BYTES;
	return bytes;
}

bool
shard_plan_describe(PlannerInfo *root, RelOptInfo *rel, List *conditions, Shard *shard)
{
	static const Oid types[] = {[SHARD_K] = INT8OID,
								[SHARD_QUERIES] = BYTEAOID,
								[SHARD_MIN_DISTANCE] = FLOAT8OID,
								[SHARD_MAX_DISTANCE] = FLOAT8OID};

	shard->table = rel->relid;
	shard->relation = root->simple_rte_array[rel->relid]->relid;
	shard->user = rel->userid;
	for (int i = 0; i < lengthof(types); i++)
		shard->arguments =
			lappend(shard->arguments, generate_new_exec_param(root, types[i], -1, InvalidOid));
	return shard_filter_make(root, rel, conditions, &shard->filter);
}

static bool
is_user_column(const Node *node)
{
	return IsA(node, Var) && ((const Var *) node)->varattno > 0;
}

Var *
shard_plan_column(Node *vector)
{
	while (IsA(vector, RelabelType))
		vector = (Node *) ((RelabelType *) vector)->arg;
	return is_user_column(vector) ? (Var *) vector : NULL;
}

/* A view may compute its columns, but only from what the shard can return. */
static bool
can_fetch(List *fields)
{
	List *columns = columns_in(fields);
	ListCell *cell;

	foreach (cell, columns)
		if (!is_user_column(lfirst(cell)))
			return false;
	return !contain_subplans((Node *) fields);
}

/* Rows from asynchronous scans would arrive, and so break ties, in no fixed order. */
static const char *
fetch_every_row(RelOptInfo *rel, const char *reason)
{
	rel->fdwroutine->IsForeignPathAsyncCapable = NULL;
	return reason;
}

const char *
shard_plan_table(PlannerInfo *root, RelOptInfo *rel, const ShardRequest *request, List **shards)
{
	Oid table = root->simple_rte_array[rel->relid]->relid;
	List *targets =
		(List *) path_translate(root, (Node *) get_tlist_exprs(root->processed_tlist, false), rel);
	Shard *shard = palloc0(sizeof(Shard));
	ListCell *cell;

	foreach (cell, request->group_fields)
		shard->groups =
			lappend(shard->groups, shard_plan_column(list_nth(targets, lfirst_int(cell))));
	shard->fields = list_truncate(list_copy(targets), list_length(targets) - 1);
	shard->vector = shard_plan_column(llast(targets));
	if (shard_filter_excludes(root, rel, table))
		mark_dummy_rel(rel);
	else if (shard->vector == NULL || list_member_ptr(shard->groups, NULL) ||
			 !can_fetch(shard->fields))
		return fetch_every_row(
			rel, "a shard cannot compute the view's columns, so all its rows are fetched");
	else if (request->lacks_init_plans ||
			 !shard_plan_describe(root, rel, rel->baserestrictinfo, shard))
		return fetch_every_row(rel,
							   "the filter cannot be sent to a shard, so its rows are fetched");
	else
	{
		shard_plan_statement(shard, SHARD_SEARCH, request);
		shard->scan->scan.plan.plan_width = rel->reltarget->width;
		*shards = lappend(*shards, shard);
		mark_dummy_rel(rel);
	}
	return NULL;
}

/* The tables of a subquery get new numbers when the planner flattens the range table. */
static void
renumber_table(Shard *shard, List *range_table)
{
	ForeignScan *scan = shard->scan;
	Index table = 1;

	if (shard->table <= list_length(range_table) &&
		rt_fetch(shard->table, range_table)->relid == shard->relation)
		return;
	while (rt_fetch(table, range_table)->relid != shard->relation)
		table++;
	scan->fdw_scan_tlist = copyObject(scan->fdw_scan_tlist);
	ChangeVarNodes((Node *) scan->fdw_scan_tlist, (int) shard->table, (int) table, 0);
	SET_FOREIGN_RELIDS(scan, bms_make_singleton((int) table));
	scan->fdw_private = FDW_MAKE_PRIVATE(FDW_STATEMENT(scan), FDW_COLUMNS(scan), table);
	shard->table = table;
}

Plan *
shard_plan_append(List *shards, Plan *local)
{
	Append *append = makeNode(Append);
	ListCell *cell;

	foreach (cell, shards)
	{
		Shard *shard = lfirst(cell);
		Size rows =
			budget_bytes(BUDGET_SHARD_ROWS) / list_length(shards) / shard_plan_row_bytes(shard);

		FDW_FETCH_SIZE(shard->scan) = (int) Min(Max(rows, SMALLEST_FETCH), LARGEST_FETCH);
		append->appendplans = lappend(append->appendplans, shard->scan);
		append->plan.plan_width = Max(append->plan.plan_width, shard->scan->scan.plan.plan_width);
	}
	append->nasyncplans = list_length(shards);
	if (local != NULL)
	{
		append->plan.targetlist = local->targetlist;
		append->plan.plan_width = Max(append->plan.plan_width, local->plan_width);
		append->appendplans = lappend(append->appendplans, local);
	}
	append->first_partial_plan = list_length(append->appendplans);
	SET_NO_PRUNING(append);
	return &append->plan;
}

void
shard_plan_attach(PlannedStmt *statement, List *shards)
{
	ListCell *cell;

	foreach (cell, shards)
		renumber_table(lfirst(cell), statement->rtable);
	statement->planTree = shard_plan_append(shards, statement->planTree);
}
