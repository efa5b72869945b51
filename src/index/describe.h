/*
 * describe.h
 *	  What the layers above may know of an index.
 */
#ifndef BATCHIVF_DESCRIBE_H
#define BATCHIVF_DESCRIBE_H

#include "utils/relcache.h"

#include "model/model.h"

typedef struct IndexSummary
{
	Metric metric;
	bool trained;
	QuantizerKind quantizer;
	int dims; /* 0 while no length is known */
	int lists;
	bool has_vectors;
	double recall; /* the index option */
} IndexSummary;

/* Reads only the metapage of a leaf index, so it is cheap enough for planning. */
extern void describe_index(Relation index, IndexSummary *summary);

/* The row of batchivf_info. */
typedef struct IndexReport
{
	IndexSummary summary;
	int64 rows;
	int64 rows_at_training;
	int64 unpacked_rows;
	double list_skew;
	int format_version;
	const char *advice; /* NULL if nothing needs doing */
} IndexReport;

/* Reads the directory, and under maxsim every row id.  Waits for nobody. */
extern void describe_health(Relation index, IndexReport *report);

/* Load the pages into shared buffers and the models into the cache; returns the page count. */
extern int64 describe_prewarm(Relation index);

#endif
