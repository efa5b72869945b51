/*
 * read_ahead.h
 *	  BatchIvfReadAhead, which buffers the outer rows of a kNN join so that the
 *	  scans on its inner side can search for many of them at once.
 */
#ifndef BATCHIVF_READ_AHEAD_H
#define BATCHIVF_READ_AHEAD_H

#include "nodes/extensible.h"

/* The items of the plan node's custom_private. */
enum
{
	READ_AHEAD_SELF,	/* Integer: the executor parameter through which scans find the node */
	READ_AHEAD_EAGER,	/* Boolean: every outer row will be asked for */
	READ_AHEAD_PARAMS,	/* integer list: the parameters that the join sets from an outer row */
	READ_AHEAD_COLUMNS, /* integer list: the column, from 0, that gives each of them */
};

typedef struct BufferedRow
{
	MinimalTuple tuple;
	NullableDatum params[FLEXIBLE_ARRAY_MEMBER]; /* the used ones, detoasted */
} BufferedRow;

typedef struct ReadAhead
{
	CustomScanState node;

	/* What the scans may read. */
	Bitmapset *params; /* those that come from the outer row */
	int64 batch;	   /* counts the fillings of the buffer */
	int count;
	int current; /* the row that the join is working on */

	BufferedRow **rows;
	TupleTableSlot *slot;
	MemoryContext context;
	int next_size;
	bool exhausted;
	int64 rows_read;

	/* The parameters that some scan reads, and their columns. */
	int used_count;
	int *used_params;
	int *used_columns;
} ReadAhead;

extern const CustomScanMethods read_ahead_plan_methods;

/* For a scan that is starting up and reads "params".  NULL if the node is not running. */
extern ReadAhead *read_ahead_attach(EState *estate, int self_param, const Bitmapset *params);

/* Set the parameters as the join will for this row.  Select the current row again afterwards. */
extern void read_ahead_select(ReadAhead *ahead, int row);

#endif
