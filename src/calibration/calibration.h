/*
 * calibration.h
 *	  Measuring, against exact answers, how hard a search must work for each
 *	  recall on these rows.
 */
#ifndef BATCHIVF_CALIBRATION_H
#define BATCHIVF_CALIBRATION_H

#include "model/operating_point.h"

/* The most sample queries that are used. */
#define MAX_CALIBRATION_QUERIES 1000

/* The most rows that are taken for near copies of one, and not for a cluster that queries share. */
#define MOST_SIBLINGS 96

typedef struct Calibrator Calibrator;

/*
 * Rows that stand in for queries.  Each is left out of its own answer by its id, which is any
 * number that names the table row.  The last may be "leaders", of which each group has one.
 */
typedef struct HeldOut
{
	const float *vectors;
	const uint64 *ids;
	int count; /* with the leaders */
	int leaders;
} HeldOut;

/*
 * Start measuring a trained model.  "queries" are real queries, and may be none.  The
 * result serves each kind.  All are copied.  It stays within the budget, by
 * using fewer of them if it must, down to a floor of a few megabytes.
 */
extern Calibrator *calibrator_begin(const Model *model, HeldOut held_out, const float *queries,
									int query_count, Size budget);

/* Give the calibrator each row once, in any order, with model_encode's results; hundreds a call. */
extern void calibrator_add(Calibrator *calibrator, const float *rows, const uint64 *ids,
						   const int32 *lists, const uint8 *codes, const float *errors, int count);

/*
 * Pass what one calibrator has seen to another, which began with the same arguments.  The result
 * does not depend on which of them was given a row.
 */
extern void calibrator_export(const Calibrator *calibrator, BufFile *file);
extern void calibrator_merge(Calibrator *calibrator, BufFile *file);

/* The stored form of the result.  Frees the calibrator. */
extern char *calibrator_finish(Calibrator *calibrator, Size *size);

/*
 * How many of a row's nearest others are its siblings: copies, or parts of the same
 * document, which a new query would not have.  They are the most, up to a limit, that a gap
 * sets off from the rest.  "squares" are the others' squared distances, ascending.
 */
extern int count_siblings(const float *squares, int count, int most);

/* A held-out row's nearest others. */
typedef struct NearRows
{
	float *squares; /* their squared distances from it, in any order */
	int count;
	float reach; /* those up to here are its copies and siblings */
} NearRows;

/* Set each row's reach, and say if most rows are in groups.  "list_size" is a list's mean size. */
extern bool siblings_find(NearRows *rows, int count, double list_size);

/* Rows as they were given, in random order. */
typedef struct RowSample
{
	Metric metric;
	const float *vectors;
	int count;
	int dims;
} RowSample;

/* How far apart the rows of a group lie, if groups are large enough to show in the sample; or 0. */
extern float siblings_group_reach(const RowSample *sample);

/*
 * Find up to "most" rows with no such earlier one within reach, and return how many.  "groups", if
 * given, gets for each row up to there the position of its own in "leaders".
 */
extern int siblings_find_leaders(const RowSample *sample, float reach, int most, int32 *leaders,
								 int32 *groups);

#endif
