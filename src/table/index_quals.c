/*
 * index_quals.c
 *	  Evaluates the values that conditions compare with, once for each group of
 *	  queries, and makes hashes of keys and tests of included columns from them.
 */
#include "postgres.h"

#include "catalog/pg_opfamily.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "executor/nodeSubplan.h"
#include "lib/qunique.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/array.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/resowner.h"
#include "utils/typcache.h"

#include "table/index_quals.h"

/* With more combinations of several keys' values than this, only the first key is used. */
#define MOST_COMBINATIONS 100000

/* One comparison, or one arm of an OR. */
typedef struct Term
{
	NodeTag form;	  /* T_OpExpr, T_ScalarArrayOpExpr, T_NullTest, or T_Const for no column */
	ExprState *value; /* NULL in a NullTest */
	bool wants_null;
	KeyHasher hasher;	   /* for a key */
	Comparison comparison; /* for an included column */
} Term;

typedef struct ColumnQual
{
	int column;
	List *terms;
} ColumnQual;

struct IndexQuals
{
	TableRows *rows;
	Relation index;
	const ColumnSpec *spec;
	ExprContext *context;
	List *keys; /* ColumnQuals */
	List *included;
	bool has_subplans;
	bool are_all; /* of the shared conditions */

	/* For ANY_INCLUDED: evaluated on a row of the table's type that has only those columns. */
	ExprState *slow;
	Bitmapset *slow_params;
	uint32 slow_columns;
	SlotType slot_types[MAX_INDEX_COLUMNS];
	char *rooms[MAX_INDEX_COLUMNS];
};

/* The values that a term compares with, less NULLs. */
typedef struct Values
{
	Datum *datums;
	int count;
} Values;

/* The distinct hashes that a key may have, each as a range of one; or any. */
typedef struct Hashes
{
	bool fixed;
	KeyRange *ranges;
	int count;
} Hashes;

/* Do the type's values order as the signed integers that they are stored as? */
static bool
orders_as_integer(Oid type)
{
	return type == DATEOID || type == TIMESTAMPOID || type == TIMESTAMPTZOID || type == TIMEOID ||
		   type == BOOLOID || type == MONEYOID;
}

static bool
equals_by_bytes(Oid type, Oid collation)
{
	if (type == TEXTOID || type == VARCHAROID)
		return OidIsValid(collation) && get_collation_isdeterministic(collation);
	return type == UUIDOID || type == BYTEAOID || type == OIDOID || type == CHAROID ||
		   type_is_enum(type);
}

Comparison
index_quals_comparison(Relation index, int column, Oid opno, Oid collation)
{
	Oid type = getBaseType(TupleDescAttr(RelationGetDescr(index), column)->atttypid);
	const TypeCacheEntry *entry = lookup_type_cache(type, TYPECACHE_BTREE_OPFAMILY);
	Comparison comparison = {0};
	Oid left;
	Oid right;

	if (!OidIsValid(entry->btree_opf))
		return comparison;
	comparison.strategy = get_op_opfamily_strategy(opno, entry->btree_opf);
	op_input_types(opno, &left, &right);
	if (comparison.strategy == 0 || left != entry->btree_opintype)
		return (Comparison){0};

	comparison.value_length = get_typlen(right);
	if ((type == FLOAT4OID || type == FLOAT8OID) && (right == FLOAT4OID || right == FLOAT8OID))
		comparison.kind = TEST_FLOAT;
	else if ((entry->btree_opf == INTEGER_BTREE_FAM_OID &&
			  (right == INT2OID || right == INT4OID || right == INT8OID)) ||
			 (left == right && orders_as_integer(type)))
		comparison.kind = TEST_INTEGER;
	else if (left == right && comparison.strategy == BTEqualStrategyNumber &&
			 equals_by_bytes(type, collation))
		comparison.kind = TEST_SLOT;
	else
		comparison.strategy = 0;
	return comparison;
}

static List *
add_terms(IndexQuals *quals, List *terms, int column, Expr *qual)
{
	Term *term;
	ListCell *cell;

	if (is_orclause(qual) && contain_var_clause((Node *) qual))
	{
		foreach (cell, ((BoolExpr *) qual)->args)
			terms = add_terms(quals, terms, column, lfirst(cell));
		return terms;
	}

	term = palloc0(sizeof(Term));
	term->form = contain_var_clause((Node *) qual) ? nodeTag(qual) : T_Const;
	if (term->form == T_Const)
		term->value = rows_compile(quals->rows, qual);
	else if (term->form == T_NullTest)
		term->wants_null = ((NullTest *) qual)->nulltesttype == IS_NULL;
	else
	{
		const OpExpr *single = (OpExpr *) qual;
		const ScalarArrayOpExpr *array = (ScalarArrayOpExpr *) qual;
		bool is_array = term->form == T_ScalarArrayOpExpr;
		Oid opno = is_array ? array->opno : single->opno;

		term->value = rows_compile(quals->rows, lsecond(is_array ? array->args : single->args));
		if (column < quals->spec->key_count)
			key_hasher_init(&term->hasher, quals->index, column, quals->spec->key_methods[column],
							opno);
		else
			term->comparison = index_quals_comparison(
				quals->index, column, opno, is_array ? array->inputcollid : single->inputcollid);
	}
	return lappend(terms, term);
}

static AttrNumber
table_column(const IndexQuals *quals, int included)
{
	return quals->index->rd_index->indkey.values[quals->spec->key_count + 1 + included];
}

static void
prepare_slow_test(IndexQuals *quals, List *expressions)
{
	TableRows *rows = quals->rows;
	List *vars = pull_var_clause((Node *) expressions, 0);
	ListCell *cell;

	quals->slow = rows_compile(rows, make_ands_explicit(expressions));
	quals->slow_params = scan_plan_add_params(NULL, (Node *) expressions);
	quals->context->ecxt_scantuple = ExecStoreAllNullTuple(
		ExecInitExtraTupleSlot(rows->node->state, RelationGetDescr(rows->table), &TTSOpsVirtual));
	for (int i = 0; i < quals->spec->included_count; i++)
	{
		foreach (cell, vars)
			if (lfirst_node(Var, cell)->varattno == table_column(quals, i))
				quals->slow_columns |= 1U << i;
		quals->rooms[i] = palloc(VARHDRSZ + quals->slot_types[i].bytes);
	}
}

IndexQuals *
index_quals_begin(const ScanPlan *plan, TableRows *rows, Relation index, const ColumnSpec *spec)
{
	int earlier_subplans = list_length(rows->node->subPlan);
	IndexQuals *quals;
	List *slow = NIL;
	ListCell *qual;
	ListCell *column;

	if (plan->index_quals == NIL)
		return NULL;
	quals = palloc(sizeof(IndexQuals));
	*quals = (IndexQuals){rows, index, spec, CreateExprContext(rows->node->state)};
	for (int i = 0; i < spec->included_count; i++)
		quals->slot_types[i] = slot_type(index, spec, i);
	forboth (qual, plan->index_quals, column, plan->index_columns)
	{
		ColumnQual *own;

		if (lfirst_int(column) == ANY_INCLUDED)
		{
			slow = lappend(slow, lfirst(qual));
			continue;
		}
		own = palloc(sizeof(ColumnQual));
		own->column = lfirst_int(column);
		own->terms = add_terms(quals, NIL, own->column, lfirst(qual));
		if (own->column < spec->key_count)
			quals->keys = lappend(quals->keys, own);
		else
			quals->included = lappend(quals->included, own);
	}
	if (slow != NIL)
		prepare_slow_test(quals, slow);
	quals->are_all =
		list_length(list_union_int(NIL, plan->index_sources)) == list_length(plan->shared_quals);
	quals->has_subplans = list_length(rows->node->subPlan) > earlier_subplans;
	return quals;
}

/* The operators are strict, so a NULL matches nothing. */
static Values
evaluate(const IndexQuals *quals, const Term *term)
{
	bool isnull;
	Datum value = ExecEvalExpr(term->value, quals->context, &isnull);
	Values values = {0};
	ArrayType *array;
	int16 length;
	bool by_value;
	char alignment;
	bool *nulls;
	int count;

	if (isnull)
		return values;
	if (term->form != T_ScalarArrayOpExpr)
		return (Values){memcpy(palloc(sizeof(Datum)), &value, sizeof(Datum)), 1};

	array = DatumGetArrayTypeP(value);
	get_typlenbyvalalign(ARR_ELEMTYPE(array), &length, &by_value, &alignment);
	deconstruct_array(array, ARR_ELEMTYPE(array), length, by_value, alignment, &values.datums,
					  &nulls, &count);
	for (int i = 0; i < count; i++)
		if (!nulls[i])
			values.datums[values.count++] = values.datums[i];
	return values;
}

static Hashes
hashes_of(const IndexQuals *quals, const ColumnQual *qual)
{
	Hashes hashes = {true, palloc(0)};
	ListCell *cell;

	foreach (cell, qual->terms)
	{
		Term *term = lfirst(cell);
		bool is_null = term->form == T_NullTest;
		Values values = is_null ? (Values){(Datum[]){0}, 1} : evaluate(quals, term);

		if (term->form == T_Const && values.count > 0 && DatumGetBool(values.datums[0]))
			return (Hashes){0};
		if (term->form == T_Const)
			continue;
		hashes.ranges =
			repalloc_huge(hashes.ranges, ((Size) hashes.count + values.count) * sizeof(KeyRange));
		for (int i = 0; i < values.count; i++)
		{
			uint64 hash = key_hash(&term->hasher, values.datums[i], is_null);

			CHECK_FOR_INTERRUPTS();
			hashes.ranges[hashes.count++] = (KeyRange){hash, hash};
		}
	}
	hashes.count = key_ranges_sort(hashes.ranges, hashes.count);
	return hashes;
}

static Hashes
intersect(Hashes a, Hashes b)
{
	int kept = 0;

	if (!a.fixed || !b.fixed)
		return a.fixed ? a : b;
	for (int i = 0, j = 0; i < a.count; i++)
	{
		while (j < b.count && b.ranges[j].first < a.ranges[i].first)
			j++;
		if (j < b.count && b.ranges[j].first == a.ranges[i].first)
			a.ranges[kept++] = a.ranges[i];
	}
	a.count = kept;
	return a;
}

static void
select_keys(const IndexQuals *quals, MemoryContext lasting, Selection *selection)
{
	int count = quals->spec->key_count;
	Hashes *columns = palloc0(count * sizeof(Hashes));
	double combinations = 1;
	int fixed = 0;
	KeyRange *keys;
	ListCell *cell;

	foreach (cell, quals->keys)
	{
		const ColumnQual *qual = lfirst(cell);

		columns[qual->column] = intersect(columns[qual->column], hashes_of(quals, qual));
	}
	for (; fixed < count && columns[fixed].fixed; fixed++)
		combinations *= columns[fixed].count;
	if (fixed == 0)
		return;
	if (fixed < count || combinations > MOST_COMBINATIONS)
	{
		fixed = 1;
		combinations = columns[0].count;
	}

	keys = MemoryContextAllocHuge(lasting, (Size) combinations * sizeof(KeyRange));
	for (int n = 0; n < (int) combinations; n++)
	{
		uint64 hashes[MAX_INDEX_COLUMNS];

		for (int column = 0, rest = n; column < fixed; rest /= columns[column++].count)
			hashes[column] = columns[column].ranges[rest % columns[column].count].first;
		keys[n] = key_range(hashes, fixed, count);
	}
	selection->fixes_keys = true;
	selection->keys = keys;
	selection->key_count = key_ranges_sort(keys, (int) combinations);
}

static uint64
ordinal_of(const Comparison *comparison, Datum value)
{
	int16 length = comparison->value_length;

	if (comparison->kind == TEST_FLOAT)
		return float_ordinal(length == sizeof(float4) ? DatumGetFloat4(value)
													  : DatumGetFloat8(value));
	if (length == sizeof(int64))
		return integer_ordinal(DatumGetInt64(value));
	if (length == sizeof(int32))
		return integer_ordinal(DatumGetInt32(value));
	return integer_ordinal(length == sizeof(int16) ? DatumGetInt16(value) : DatumGetBool(value));
}

/* "< ANY" and the like come to one range, the widest. */
static void
make_ranges(const Comparison *comparison, Values values, MemoryContext lasting, ColumnTest *test)
{
	StrategyNumber strategy = comparison->strategy;
	KeyRange *ranges = MemoryContextAllocHuge(lasting, values.count * sizeof(KeyRange));
	uint64 lowest;
	uint64 highest;

	for (int i = 0; i < values.count; i++)
		ranges[i].first = ranges[i].last = ordinal_of(comparison, values.datums[i]);
	test->ranges = ranges;
	test->count = key_ranges_sort(ranges, values.count);
	if (test->count == 0 || strategy == BTEqualStrategyNumber)
		return;

	lowest = ranges[0].first;
	highest = ranges[test->count - 1].first;
	if (strategy < BTEqualStrategyNumber)
		ranges[0] = (KeyRange){0, highest - (strategy == BTLessStrategyNumber)};
	else
		ranges[0] = (KeyRange){lowest + (strategy == BTGreaterStrategyNumber), PG_UINT64_MAX};
	test->count = !(strategy == BTLessStrategyNumber && highest == 0) &&
				  !(strategy == BTGreaterStrategyNumber && lowest == PG_UINT64_MAX);
}

static int
compare_slots(const void *a, const void *b, void *type)
{
	return memcmp(a, b, ((const SlotType *) type)->bytes);
}

static void
make_slots(SlotType *type, Values values, MemoryContext lasting, ColumnTest *test)
{
	char *slots = MemoryContextAllocHuge(lasting, (Size) values.count * type->bytes);

	for (Size i = 0; i < (Size) values.count; i++)
		slot_write(type, values.datums[i], slots + i * type->bytes);
	qsort_arg(slots, values.count, type->bytes, compare_slots, type);
	test->slots = slots;
	test->count = (int) qunique_arg(slots, values.count, type->bytes, compare_slots, type);
}

/* The two bounds of a BETWEEN become one test. */
static bool
narrow_earlier(ColumnTest *earlier, const ColumnTest *test)
{
	KeyRange *range = unconstify(KeyRange *, earlier->ranges);

	if (earlier->column != test->column || earlier->ranges == NULL || test->ranges == NULL ||
		earlier->count != 1 || test->count != 1)
		return false;
	range->first = Max(range->first, test->ranges->first);
	range->last = Min(range->last, test->ranges->last);
	earlier->count = range->first <= range->last;
	return true;
}

static void
select_included(IndexQuals *quals, MemoryContext lasting, Selection *selection)
{
	ColumnTest *tests =
		MemoryContextAlloc(lasting, list_length(quals->included) * sizeof(ColumnTest));
	ListCell *cell;

	selection->tests = tests;
	foreach (cell, quals->included)
	{
		const ColumnQual *qual = lfirst(cell);
		const Term *term = linitial(qual->terms);
		ColumnTest test = {qual->column - quals->spec->key_count - 1, term->comparison.kind};

		if (term->form == T_NullTest)
			test.kind = term->wants_null ? TEST_IS_NULL : TEST_NOT_NULL;
		else if (test.kind == TEST_SLOT)
			make_slots(&quals->slot_types[test.column], evaluate(quals, term), lasting, &test);
		else
			make_ranges(&term->comparison, evaluate(quals, term), lasting, &test);
		if (selection->test_count == 0 || !narrow_earlier(&tests[selection->test_count - 1], &test))
			tests[selection->test_count++] = test;
	}
}

/* Is it a cancel, a shortage or a fault, and not the doing of a row's values? */
static bool
must_be_raised(int code)
{
	int category = ERRCODE_TO_CATEGORY(code);

	return category == ERRCODE_OPERATOR_INTERVENTION || category == ERRCODE_TRANSACTION_ROLLBACK ||
		   category == ERRCODE_INSUFFICIENT_RESOURCES || category == ERRCODE_INTERNAL_ERROR ||
		   category == ERRCODE_SYSTEM_ERROR;
}

/* Has whatever a slow test holds, such as a catalog cache's entry; NULL until it is needed. */
static ResourceOwner test_owner;

static void
release_after_error(void)
{
	ResourceOwner owner = test_owner;

	/* Below the top level, an owner must have a parent to release its locks. */
	test_owner = NULL;
	ResourceOwnerNewParent(owner, CurrentResourceOwner);
	ResourceOwnerRelease(owner, RESOURCE_RELEASE_BEFORE_LOCKS, false, false);
	ResourceOwnerRelease(owner, RESOURCE_RELEASE_LOCKS, false, false);
	ResourceOwnerRelease(owner, RESOURCE_RELEASE_AFTER_LOCKS, false, false);
	ResourceOwnerDelete(owner);
}

/*
 * A row whose values raise an error passes: if it is visible, and no other condition excludes it,
 * the filter raises the error again.  A subtransaction for each row would cost too much, and
 * parallel mode allows none.  But the planner admits only functions that compute (is_impure), so
 * all that there is to undo is what their resource owner holds.
 */
static bool
passes_or_fails(const IndexQuals *quals)
{
	ExprContext *context = quals->context;
	MemoryContext caller = MemoryContextSwitchTo(context->ecxt_per_tuple_memory);
	ResourceOwner owner = CurrentResourceOwner;
	uint32 holdoffs = InterruptHoldoffCount;
	uint32 cancel_holdoffs = QueryCancelHoldoffCount;
	volatile bool passes = true;

	if (test_owner == NULL)
		test_owner = ResourceOwnerCreate(NULL, "batchivf included columns");
	CurrentResourceOwner = test_owner;
	PG_TRY();
	{
		bool isnull;

		passes = DatumGetBool(ExecEvalExpr(quals->slow, context, &isnull)) && !isnull;
	}
	PG_CATCH();
	{
		CurrentResourceOwner = owner;

		/* Only an abort can clean up after these, so it gets what is held. */
		if (must_be_raised(geterrcode()))
		{
			ResourceOwnerNewParent(test_owner, owner);
			test_owner = NULL;
			PG_RE_THROW();
		}
		FlushErrorState();
		release_after_error();
		InterruptHoldoffCount = holdoffs;
		QueryCancelHoldoffCount = cancel_holdoffs;
	}
	PG_END_TRY();
	CurrentResourceOwner = owner;
	MemoryContextSwitchTo(caller);
	ResetExprContext(context);
	return passes;
}

/* A Selection's slow test.  A row with a value that did not fit is left to the filter. */
static bool
test_slowly(void *arg, const char *const *slots)
{
	const IndexQuals *quals = arg;
	TupleTableSlot *row = quals->context->ecxt_scantuple;

	for (int i = 0; i < quals->spec->included_count; i++)
	{
		int column = table_column(quals, i) - 1;

		if (!(quals->slow_columns & 1U << i))
			continue;
		row->tts_isnull[column] = slots[i] == NULL;
		if (slots[i] != NULL &&
			!slot_read(&quals->slot_types[i], slots[i], quals->rooms[i], &row->tts_values[column]))
			return true;
	}
	return passes_or_fails(quals);
}

const Selection *
index_quals_select(IndexQuals *quals)
{
	MemoryContext lasting;
	MemoryContext caller;
	Selection selection = {0};
	QualCache *cache;

	if (quals == NULL)
		return NULL;
	cache = quals->rows->cache;
	lasting = cache->context;
	if (cache->selection == NULL)
	{
		caller = MemoryContextSwitchTo(quals->context->ecxt_per_tuple_memory);
		select_keys(quals, lasting, &selection);
		select_included(quals, lasting, &selection);
		MemoryContextSwitchTo(caller);
		ResetExprContext(quals->context);

		/* The filter may hash a subquery whose plan has just been run, and so looks unchanged. */
		quals->rows->params_changed |= quals->has_subplans;
		if (quals->slow != NULL)
		{
			/* An InitPlan could not survive an error that is caught. */
			ExecSetParamPlanMulti(quals->slow_params, quals->context);
			selection.test = test_slowly;
			selection.arg = quals;
			selection.columns = quals->slow_columns;
		}
		cache->selection =
			memcpy(MemoryContextAlloc(lasting, sizeof(Selection)), &selection, sizeof(Selection));
	}
	return cache->selection->fixes_keys || quals->included != NIL || quals->slow != NULL
			   ? cache->selection
			   : NULL;
}

/* Rare rows aside: those of another key with the same hash, and values that did not fit. */
bool
index_quals_suffice(IndexQuals *quals)
{
	const Selection *selection = index_quals_select(quals);

	return selection != NULL && quals->are_all && (selection->fixes_keys || quals->keys == NIL);
}
