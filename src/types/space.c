/*
 * space.c
 *	  Finds the space of a type, an operator or an index, and measures in it.
 *
 * Every look-up is a few probes of the system caches and none uses the
 * search_path, so there is no cache here to invalidate.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/transam.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/catcache.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "kernels/bits.h"
#include "types/pgvector.h"
#include "types/space.h"
#include "types/symbol.h"

#define METRIC_SLOTS (LAST_METRIC + 1)

static const char *const metric_names[METRIC_SLOTS] = {NULL,	 "l2", "cosine",  "ip",
													   "maxsim", "l1", "hamming", "jaccard"};
static const char *const operator_names[METRIC_SLOTS] = {NULL,	 "<->", "<=>", "<#>",
														 "<@#>", "<+>", "<~>", "<%>"};

/* The C function behind each operator. */
static const char *const symbols[][METRIC_SLOTS] = {
	[KIND_REAL_ARRAY] = {NULL, "batchivf_l2_distance", "batchivf_cosine_distance",
						 "batchivf_ip_distance", "batchivf_maxsim_distance"},
	[KIND_VECTOR] = {NULL, "l2_distance", "cosine_distance",
					 "vector_negative_inner_product", [METRIC_L1] = "l1_distance"},
	[KIND_HALFVEC] = {NULL, "halfvec_l2_distance", "halfvec_cosine_distance",
					  "halfvec_negative_inner_product", [METRIC_L1] = "halfvec_l1_distance"},
	[KIND_VECTOR_ARRAY] = {[METRIC_MAXSIM] = "batchivf_vector_maxsim_distance"},
	[KIND_BIT] = {[METRIC_HAMMING] = "hamming_distance", [METRIC_JACCARD] = "jaccard_distance"},
};

const char *
metric_name(Metric metric)
{
	return metric_names[metric];
}

Metric
metric_from_name(const char *name)
{
	for (Metric metric = METRIC_L2; metric <= LAST_METRIC; metric++)
		if (pg_strcasecmp(name, metric_names[metric]) == 0)
			return metric;
	ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("unknown metric \"%s\"", name),
			errhint("The metrics are \"l2\", \"cosine\", \"ip\", \"maxsim\", \"l1\", "
					"\"hamming\" and \"jaccard\"."));
}

Metric
metric_from_operator_name(const char *name)
{
	for (Metric metric = METRIC_L2; metric <= LAST_METRIC; metric++)
		if (strcmp(name, operator_names[metric]) == 0)
			return metric;
	return 0;
}

bool
space_kind_of_type(Oid type, VectorKind *kind)
{
	Oid element;

	*kind = type == FLOAT4ARRAYOID ? KIND_REAL_ARRAY : KIND_BIT;
	if (type == FLOAT4ARRAYOID || type == BITOID || type == VARBITOID || pgvector_kind(type, kind))
		return true;
	if (type < FirstNormalObjectId)
		return false;
	element = get_element_type(type);
	if (!pgvector_kind(element, kind) || *kind != KIND_VECTOR)
		return false;
	*kind = KIND_VECTOR_ARRAY;
	return true;
}

/* Which metric the function computes on values of this kind; 0 for none. */
static Metric
metric_of_function(Oid function, VectorKind kind)
{
	for (Metric metric = METRIC_L2; metric <= LAST_METRIC; metric++)
		if (symbols[kind][metric] != NULL && function_has_symbol(function, symbols[kind][metric]))
			return metric;
	return 0;
}

/* The metric's operator on the type, in whichever schema holds its function; or InvalidOid. */
static Oid
find_operator(Oid type, VectorKind kind, Metric metric)
{
	CatCList *list = SearchSysCacheList3(OPERNAMENSP, CStringGetDatum(operator_names[metric]),
										 ObjectIdGetDatum(type), ObjectIdGetDatum(type));
	Oid found = InvalidOid;

	for (int i = 0; i < list->n_members; i++)
	{
		Form_pg_operator form = (Form_pg_operator) GETSTRUCT(&list->members[i]->tuple);

		if (function_has_symbol(form->oprcode, symbols[kind][metric]) &&
			get_func_namespace(form->oprcode) == form->oprnamespace)
			found = form->oid;
	}
	ReleaseSysCacheList(list);
	return found;
}

static Space *
make_space(Oid type, VectorKind kind, Metric metric, Oid opno)
{
	Space *space = palloc(sizeof(Space));

	*space = (Space){.metric = metric, .kind = kind, .type = type, .distance_op = opno};
	if (kind == KIND_VECTOR_ARRAY)
		opno = find_operator(get_element_type(type), KIND_VECTOR, METRIC_IP);
	if (kind != KIND_REAL_ARRAY && kind != KIND_BIT)
	{
		space->native = palloc(sizeof(FmgrInfo));
		fmgr_info(get_opcode(opno), space->native);
	}
	return space;
}

Space *
space_for_type(Oid type, Metric metric)
{
	Oid base = getBaseType(type);
	VectorKind kind;
	Oid opno;

	if (!space_kind_of_type(base, &kind))
		ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
				errmsg("batchivf cannot search a column of type %s", format_type_be(type)),
				errhint("The types are real[], and with pgvector, vector, halfvec, vector[] and "
						"bit."));
	if (symbols[kind][metric] == NULL)
		ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH),
				errmsg("metric \"%s\" does not apply to type %s", metric_name(metric),
					   format_type_be(type)),
				metric_is_of_bits(metric)
					? errhint("To search an expression of type bit, give it a column in a view.")
					: 0);

	if (kind == KIND_BIT)
		base = BITOID;
	opno = find_operator(base, kind, metric);
	if (!OidIsValid(opno))
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_FUNCTION),
				errmsg("type %s has no operator %s", format_type_be(type), operator_names[metric]),
				kind == KIND_VECTOR_ARRAY || kind == KIND_BIT
					? errhint("Run CREATE EXTENSION batchivf_pgvector CASCADE.")
					: 0);
	return make_space(base, kind, metric, opno);
}

int
space_column(Relation index)
{
	return IndexRelationGetNumberOfKeyAttributes(index) - 1;
}

bool
space_names_metric(Relation index, int column)
{
	return OidIsValid(index_getprocid(index, (AttrNumber) (column + 1), 1));
}

Space *
space_for_index(Relation index)
{
	int column = space_column(index);
	Oid type = index->rd_opcintype[column];
	Form_pg_attribute attribute = TupleDescAttr(RelationGetDescr(index), column);
	VectorKind kind;
	Metric metric = 0;
	Space *space;

	if (!space_names_metric(index, column))
		ereport(ERROR, errcode(ERRCODE_UNDEFINED_OBJECT),
				errmsg("column \"%s\" is the index's last, but names no metric",
					   NameStr(attribute->attname)),
				errhint("The vector comes after any keys, with an operator class such as "
						"array_cosine_ops or vector_cosine_ops."));
	if (space_kind_of_type(type, &kind))
		metric = metric_of_function(index_getprocid(index, (AttrNumber) (column + 1), 1), kind);
	if (metric == 0)
		ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				errmsg("the operator class of index \"%s\" has no distance that batchivf knows",
					   RelationGetRelationName(index)));
	space = space_for_type(type, metric);
	space->dims = space_declared_dims(attribute->atttypid, attribute->atttypmod);
	return space;
}

Space *
space_for_operator(Oid opno)
{
	Oid left;
	Oid right;
	VectorKind kind;
	Metric metric;

	if (opno < FirstNormalObjectId)
		return NULL;
	op_input_types(opno, &left, &right);
	if (left != right || !space_kind_of_type(left, &kind))
		return NULL;
	metric = metric_of_function(get_opcode(opno), kind);
	return metric == 0 ? NULL : make_space(left, kind, metric, opno);
}

Oid
space_operator_of(Oid function)
{
	Oid *types;
	int count;
	VectorKind kind;
	Metric metric;

	if (function < FirstNormalObjectId ||
		get_func_signature(function, &types, &count) != FLOAT8OID || count != 2 ||
		types[0] != types[1] || !space_kind_of_type(types[0], &kind))
		return InvalidOid;
	metric = metric_of_function(function, kind);
	return metric == 0 ? InvalidOid : find_operator(types[0], kind, metric);
}

static bool
is_too_long(const Node *operand)
{
	return space_declared_dims(exprType(operand), exprTypmod(operand)) > MAX_DIMENSIONS;
}

Space *
space_for_distance(const OpExpr *distance)
{
	Space *space = space_for_operator(distance->opno);

	if (space != NULL && space->kind == KIND_BIT &&
		(is_too_long(linitial(distance->args)) || is_too_long(lsecond(distance->args))))
		return NULL;
	return space;
}

/* The modifier of vector(n)[] is that of its elements.  That of varbit(n) is only a limit. */
int
space_declared_dims(Oid type, int32 typmod)
{
	if (type >= FirstNormalObjectId)
		type = getBaseTypeAndTypmod(type, &typmod);
	return type != VARBITOID && typmod > 0 ? typmod : 0;
}

bool
space_has_distance(const Space *space, const Vectors *value)
{
	if (value->count == 0)
		return false;
	return space->metric != METRIC_COSINE || !vector_is_zero(value->values, value->dims);
}

/* Its cost is the product of two lengths, so it is summed in steps that can be cancelled. */
static double
maxsim(const Vectors *row, const Vectors *query)
{
	double sum = 0;

	for (Size i = 0; i < (Size) query->count; i++)
	{
		CHECK_FOR_INTERRUPTS();
		sum +=
			distance_maxsim(row->values, row->count, query->values + i * row->dims, 1, row->dims);
	}
	return sum;
}

static pg_noinline double
distance_to_packed(Metric metric, const Vectors *row, const Vectors *query)
{
	uint8 packed[MAX_DIMENSIONS / 8];

	bits_pack(query->values, query->dims, packed);
	return bits_distance(metric, row->bits, packed, row->dims);
}

double
space_distance(const Space *space, const Vectors *row, const Vectors *query)
{
	Assert(row->dims == query->dims);
	if (row->bits != NULL)
		return distance_to_packed(space->metric, row, query);
	if (space->native != NULL)
		return pgvector_distance(space->native, space->kind, row, query);
	if (space->metric == METRIC_MAXSIM)
		return maxsim(row, query);
	return distance_between(space->metric, row->values, query->values, row->dims);
}
