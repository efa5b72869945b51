/*
 * describe.h
 *	  What the layers above may know of an index.
 */
#ifndef BATCHIVF_DESCRIBE_H
#define BATCHIVF_DESCRIBE_H

#include "utils/relcache.h"

#include "model/model.h"
#include "types/columns.h"

typedef struct IndexSummary
{
	Metric metric;
	bool trained;
	QuantizerKind quantizer;
	int dims; /* 0 while no length is known */
	int lists;
	bool has_vectors;
	double recall; /* the index option */
	ColumnSpec columns;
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

/* What batchivf_stats adds to that, mostly of the first generation. */
typedef struct IndexDetails
{
	int64 trained_at; /* a timestamptz; 0 if it is untrained, or in format 1 */
	int64 calibrated_at;
	int calibration_queries; /* -1 if there are some, but format 1 does not say how many */
	int generations;
	int64 regroupings;
	int code_bytes;
	int reduced_dims;
	int64 pages;
	int64 pages_in_use;
	int64 bucket_pages;	  /* of those */
	int64 pages_unfilled; /* the room between vectors that have stayed where they were written */
	int64 addressed_lists;
	int64 buckets;
	int64 graph_pages; /* of those in use */
	int64 linked_entries;
	int64 dead_entries;
	int64 null_rows;
	int64 zero_rows;
	double drift;
} IndexDetails;

/* Reads the directories, and the addresses of vectors.  Waits for nobody. */
extern void describe_details(Relation index, IndexDetails *details);

/* Load the pages into shared buffers and the models into the cache; returns the page count. */
extern int64 describe_prewarm(Relation index);

#endif
