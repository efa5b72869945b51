/*
 * formula.c
 *	  Interval arithmetic over the built-in operations on floats and numerics.
 *
 * It is done in doubles, and not by the operations themselves, since those raise
 * errors on the extreme values that a span of distances includes.
 */
#include "postgres.h"

#include <math.h>

#include "access/transam.h"
#include "catalog/pg_type.h"
#include "executor/executor.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/optimizer.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "executor/formula.h"

/* Bounds on one operation's relative error.  A cast to numeric keeps 15 digits, or 6 of a real. */
#define DOUBLE_ERROR 1e-13
#define REAL_ERROR 1e-5

typedef enum Operation
{
	OP_CAST,
	OP_NEGATE,
	OP_ADD,
	OP_SUBTRACT,
	OP_SUBTRACT_FROM,
	OP_MULTIPLY,
	OP_DIVIDE,
	OP_DIVIDE_INTO,
	OP_POWER,
	OP_SQRT,
	OP_EXP,
	OP_LN,
	OP_ABS,

	/* These round. */
	OP_ROUND,
	OP_TYPMOD,
	OP_TRUNCATE,
	OP_FLOOR,
	OP_CEILING
} Operation;

static const struct
{
	const char *name;
	int arguments;
	int position; /* of the one that leads to the distance */
	Operation operation;
} operations[] = {
	{"float4", 1, 0, OP_CAST},	   {"float8", 1, 0, OP_CAST},	  {"numeric", 1, 0, OP_CAST},
	{"-", 1, 0, OP_NEGATE},		   {"+", 2, 0, OP_ADD},			  {"+", 2, 1, OP_ADD},
	{"-", 2, 0, OP_SUBTRACT},	   {"-", 2, 1, OP_SUBTRACT_FROM}, {"*", 2, 0, OP_MULTIPLY},
	{"*", 2, 1, OP_MULTIPLY},	   {"/", 2, 0, OP_DIVIDE},		  {"/", 2, 1, OP_DIVIDE_INTO},
	{"^", 2, 0, OP_POWER},		   {"power", 2, 0, OP_POWER},	  {"pow", 2, 0, OP_POWER},
	{"sqrt", 1, 0, OP_SQRT},	   {"|/", 1, 0, OP_SQRT},		  {"exp", 1, 0, OP_EXP},
	{"ln", 1, 0, OP_LN},		   {"abs", 1, 0, OP_ABS},		  {"@", 1, 0, OP_ABS},
	{"round", 1, 0, OP_ROUND},	   {"round", 2, 0, OP_ROUND},	  {"numeric", 2, 0, OP_TYPMOD},
	{"trunc", 1, 0, OP_TRUNCATE},  {"trunc", 2, 0, OP_TRUNCATE},  {"floor", 1, 0, OP_FLOOR},
	{"ceiling", 1, 0, OP_CEILING}, {"ceil", 1, 0, OP_CEILING},
};

typedef struct Step
{
	Operation operation;
	double error;
	Expr *operand; /* or NULL */
	ExprState *state;
	double value; /* of the operand: NaN for NULL, and 0 if there is none */
} Step;

static bool
has_row_value(Node *node, void *unused)
{
	return node != NULL && (IsA(node, Var) || IsA(node, PlaceHolderVar) || IsA(node, Aggref) ||
							IsA(node, WindowFunc) || IsA(node, GroupingFunc) ||
							expression_tree_walker(node, has_row_value, unused));
}

bool
formula_varies(Node *expression)
{
	return has_row_value(expression, NULL) || contain_volatile_functions(expression);
}

bool
formula_knows_type(Oid type)
{
	return type == FLOAT8OID || type == FLOAT4OID || type == NUMERICOID;
}

double
formula_value(Datum value, Oid type)
{
	if (type == NUMERICOID)
		return DatumGetFloat8(DirectFunctionCall1(numeric_float8_no_overflow, value));
	if (type == INT4OID)
		return DatumGetInt32(value);
	return type == FLOAT4OID ? DatumGetFloat4(value) : DatumGetFloat8(value);
}

/* The name of a built-in operator or function, and its arguments; else NULL. */
static const char *
built_in_call(Expr *expression, List **arguments)
{
	if (IsA(expression, OpExpr) && ((OpExpr *) expression)->opno < FirstGenbkiObjectId)
	{
		*arguments = ((OpExpr *) expression)->args;
		return get_opname(((OpExpr *) expression)->opno);
	}
	if (IsA(expression, FuncExpr) && ((FuncExpr *) expression)->funcid < FirstGenbkiObjectId)
	{
		*arguments = ((FuncExpr *) expression)->args;
		return get_func_name(((FuncExpr *) expression)->funcid);
	}
	return NULL;
}

/* Take the outermost operation off the formula's input; false if it is none of ours. */
static bool
peel(Formula *formula)
{
	Oid type = exprType((Node *) formula->input);
	List *arguments = NIL;
	const char *name = formula_knows_type(type) ? built_in_call(formula->input, &arguments) : NULL;

	for (int i = 0; name != NULL && i < lengthof(operations); i++)
	{
		Step *step;
		Node *inner;
		Node *operand;
		bool has_real;

		if (strcmp(name, operations[i].name) != 0 ||
			list_length(arguments) != operations[i].arguments)
			continue;
		inner = list_nth(arguments, operations[i].position);
		operand = list_length(arguments) == 2 ? list_nth(arguments, !operations[i].position) : NULL;
		if (!formula_knows_type(exprType(inner)) || formula_varies(operand))
			continue;

		has_real = type == FLOAT4OID || exprType(inner) == FLOAT4OID;
		step = palloc(sizeof(Step));
		*step = (Step){.operation = operations[i].operation,
					   .error = has_real ? REAL_ERROR : DOUBLE_ERROR,
					   .operand = (Expr *) operand};
		formula->steps = lcons(step, formula->steps);
		formula->coarse |= has_real || step->operation >= OP_ROUND;
		formula->input = (Expr *) inner;
		return true;
	}
	return false;
}

Formula *
formula_parse(Expr *expression)
{
	Formula *formula = palloc0(sizeof(Formula));

	formula->input = expression;
	while (peel(formula))
		continue;
	return formula;
}

static bool
set_operand(Step *step, Datum datum, bool isnull)
{
	double before = step->value;

	step->value = isnull ? NAN : formula_value(datum, exprType((Node *) step->operand));
	return step->value != before;
}

bool
formula_bind_constants(Formula *formula)
{
	ListCell *cell;

	foreach (cell, formula->steps)
	{
		Step *step = lfirst(cell);
		Const *constant = (Const *) step->operand;

		if (constant != NULL && !IsA(constant, Const))
			return false;
		if (constant != NULL)
			set_operand(step, constant->constvalue, constant->constisnull);
	}
	return true;
}

bool
formula_adds_zero(const Formula *formula)
{
	const Step *step = list_length(formula->steps) == 1 ? linitial(formula->steps) : NULL;

	return step != NULL && step->operation == OP_ADD && step->value == 0;
}

void
formula_compile(Formula *formula, PlanState *node)
{
	ListCell *cell;

	foreach (cell, formula->steps)
		((Step *) lfirst(cell))->state = ExecInitExpr(((Step *) lfirst(cell))->operand, node);
}

bool
formula_bind(Formula *formula, ExprContext *context)
{
	bool changed = false;
	ListCell *cell;

	foreach (cell, formula->steps)
	{
		Step *step = lfirst(cell);
		bool isnull;
		Datum datum;

		if (step->state == NULL)
			continue;
		datum = ExecEvalExprSwitchContext(step->state, context, &isnull);
		changed |= set_operand(step, datum, isnull);
	}
	return changed;
}

static Slope
sign_of(double value)
{
	return (Slope) ((value > 0) - (value < 0));
}

static Slope
slope_over(const Step *step, Span span)
{
	if (!isfinite(step->value))
		return SLOPE_UNKNOWN;
	switch (step->operation)
	{
		case OP_NEGATE:
		case OP_SUBTRACT_FROM:
			return SLOPE_FALLS;
		case OP_MULTIPLY:
		case OP_DIVIDE:
			return sign_of(step->value);
		case OP_DIVIDE_INTO:
			return span.low >= 0 || span.high < 0 ? sign_of(-step->value) : SLOPE_UNKNOWN;
		case OP_POWER:
			return span.low >= 0 ? sign_of(step->value) : SLOPE_UNKNOWN;
		case OP_ABS:
			return span.low >= 0 ? SLOPE_RISES : span.high <= 0 ? SLOPE_FALLS : SLOPE_UNKNOWN;
		case OP_ROUND:
		case OP_TRUNCATE:
			return fabs(step->value) < 100 ? SLOPE_RISES : SLOPE_UNKNOWN;
		default:
			return SLOPE_RISES;
	}
}

/* A numeric's type modifier keeps its scale in 11 bits, with a sign. */
static double
scale_of_typmod(double typmod)
{
	return Max(Min(((((int32) typmod - VARHDRSZ) & 0x7ff) ^ 1024) - 1024, 100), -100);
}

/* Floats round a half to even and numerics away from zero, so it goes to this side, 1 or -1. */
static double
round_to(double x, double scale, int side)
{
	return side * floor(side * x * pow(10, scale) + 0.5) / pow(10, scale);
}

/* Where SQL would raise an error there is no row, so the nearest valid argument serves. */
static double
compute(const Step *step, double x, int side)
{
	double c = step->value;

	switch (step->operation)
	{
		case OP_CAST:
			return x;
		case OP_NEGATE:
			return -x;
		case OP_ADD:
			return x + c + side * step->error * fabs(c);
		case OP_SUBTRACT:
			return x - c + side * step->error * fabs(c);
		case OP_SUBTRACT_FROM:
			return c - x + side * step->error * fabs(c);
		case OP_MULTIPLY:
			return x * c;
		case OP_DIVIDE:
			return x / c;
		case OP_DIVIDE_INTO:
			return c / (x == 0 ? 0.0 : x);
		case OP_POWER:
			return pow(fabs(x), c);
		case OP_SQRT:
			return sqrt(Max(x, 0));
		case OP_EXP:
			return exp(x);
		case OP_LN:
			return log(Max(x, 0));
		case OP_ABS:
			return fabs(x);
		case OP_ROUND:
			return round_to(x, c, side);
		case OP_TYPMOD:
			return round_to(x, scale_of_typmod(c), side);
		case OP_TRUNCATE:
			return trunc(x * pow(10, c)) / pow(10, c);
		case OP_FLOOR:
			return floor(x);
		case OP_CEILING:
			return ceil(x);
	}
	pg_unreachable();
}

static double
bound_of(const Step *step, double x, int side)
{
	double y = compute(step, x, side);

	return isfinite(y) ? y + side * step->error * fabs(y) : y;
}

Slope
formula_apply(const Formula *formula, Span *span)
{
	Slope slope = SLOPE_RISES;
	ListCell *cell;

	foreach (cell, formula->steps)
	{
		const Step *step = lfirst(cell);
		Slope own = slope_over(step, *span);

		if (own == SLOPE_UNKNOWN)
		{
			*span = (Span){-INFINITY, INFINITY};
			return SLOPE_UNKNOWN;
		}
		*span = (Span){bound_of(step, own == SLOPE_RISES ? span->low : span->high, -1),
					   bound_of(step, own == SLOPE_RISES ? span->high : span->low, 1)};
		slope = (Slope) (slope * own);
	}
	return slope;
}

Span
formula_domain(Metric metric)
{
	if (metric == METRIC_IP || metric == METRIC_MAXSIM)
		return (Span){-INFINITY, INFINITY};
	return (Span){0, metric == METRIC_COSINE ? 2 : metric == METRIC_JACCARD ? 1 : INFINITY};
}

static Node *
detach(Node *node, void *distance)
{
	CoerceToDomainValue *value;

	if (node == NULL || !equal(node, distance))
		return expression_tree_mutator(node, detach, distance);
	value = makeNode(CoerceToDomainValue);
	value->typeId = FLOAT8OID;
	value->typeMod = -1;
	value->location = -1;
	return (Node *) value;
}

Node *
formula_detach(Node *expression, const Expr *distance)
{
	return detach(expression, (void *) distance);
}
