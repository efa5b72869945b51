/*
 * index_quals.h
 *	  Turns the conditions that an index applies itself into the engine's Selection.
 *
 * One on a single column has that column on the left:
 *
 *		column OPERATOR value
 *		column OPERATOR ANY (array)
 *		column IS NULL, or for an included column IS NOT NULL
 *		for a key: an OR of these, and of conditions that name no column
 *
 * One for ANY_INCLUDED is any expression of included columns whose functions only compute.
 */
#ifndef BATCHIVF_INDEX_QUALS_H
#define BATCHIVF_INDEX_QUALS_H

#include "access/stratnum.h"

#include "table/table_rows.h"
#include "types/selection.h"

#define ANY_INCLUDED (-1)

/* How the engine can apply an operator to an included column. */
typedef struct Comparison
{
	StrategyNumber strategy; /* a B-tree's, or 0 if it cannot */
	TestKind kind;
	int16 value_length; /* of the type on the right */
} Comparison;

/* "column" counts all the index's columns, from 0. */
extern Comparison index_quals_comparison(Relation index, int column, Oid opno, Oid collation);

typedef struct IndexQuals IndexQuals;

/* NULL if the plan has none. */
extern IndexQuals *index_quals_begin(const ScanPlan *plan, TableRows *rows, Relation index,
									 const ColumnSpec *spec);

/*
 * The selection under the parameters' present values, which is kept in the rows' QualCache.  NULL
 * if it would let every row through, or "quals" is NULL.
 */
extern const Selection *index_quals_select(IndexQuals *quals);

/* Is there a selection, and does every row that it lets through pass the shared conditions? */
extern bool index_quals_suffice(IndexQuals *quals);

#endif
