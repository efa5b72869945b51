/*
 * formula.h
 *	  Arithmetic on one distance, such as 1 - d or round((d * 100)::numeric, 1),
 *	  and what it does to a span of distances.
 *
 * A formula is a chain of built-in operations, each of which has one argument that
 * leads to the distance and at most one that is the same for every row.  Each
 * gives NULL for NULL and, with a finite operand other than 0, NaN only for NaN.
 */
#ifndef BATCHIVF_FORMULA_H
#define BATCHIVF_FORMULA_H

#include "nodes/execnodes.h"

#include "kernels/distance.h"

typedef struct Span
{
	double low;
	double high;
} Span;

typedef enum Slope
{
	SLOPE_FALLS = -1,
	SLOPE_UNKNOWN = 0,
	SLOPE_RISES = 1
} Slope;

typedef struct Formula
{
	Expr *input; /* what is left under the operations, which the caller hopes is a distance */
	List *steps; /* innermost first; NIL if the expression is its own input */
	bool coarse; /* it rounds, so that distances well apart can give one value */
} Formula;

extern Formula *formula_parse(Expr *expression);

/* Take the operands' values from the expression.  Returns false unless all are constants. */
extern bool formula_bind_constants(Formula *formula);

/* Of one whose operands are bound: is it "input + 0"? */
extern bool formula_adds_zero(const Formula *formula);

/* Evaluate the operands, for this node.  Returns whether any has a new value. */
extern void formula_compile(Formula *formula, PlanState *node);
extern bool formula_bind(Formula *formula, ExprContext *context);

/* Widen the span to hold every result for a number in it, rounding included. */
extern Slope formula_apply(const Formula *formula, Span *span);

/* The numbers that a metric can give. */
extern Span formula_domain(Metric metric);

/* A value of one of the types that a formula can have, as the nearest double. */
extern bool formula_knows_type(Oid type);
extern double formula_value(Datum value, Oid type);

/* Does the expression have another value for each row, group or call? */
extern bool formula_varies(Node *expression);

/* A copy of the expression that reads the distance from an ExprContext's domainValue. */
extern Node *formula_detach(Node *expression, const Expr *distance);

#endif
