/*
 * calibration.h
 *	  Measuring, against exact answers, how hard a search must work for each
 *	  recall on these rows.
 */
#ifndef BATCHIVF_CALIBRATION_H
#define BATCHIVF_CALIBRATION_H

#include "model/model.h"

/* The most sample queries that are used. */
#define MAX_CALIBRATION_QUERIES 1000

/* The most rows that are taken for near copies of one, and not for a cluster that queries share. */
#define MOST_SIBLINGS 96

typedef struct Calibrator Calibrator;
typedef struct Calibration Calibration;

/*
 * Start measuring a trained model.  "held_out" are rows that stand in for
 * queries; each is left out of its own answer by its id, which is any number
 * that names the table row.  "queries" are real queries, and may be none.  The
 * result serves both kinds.  Both are copied.  It stays within the budget, by
 * using fewer of them if it must, down to a floor of a few megabytes.
 */
extern Calibrator *calibrator_begin(const Model *model, const float *held_out, const uint64 *ids,
									int held_out_count, const float *queries, int query_count,
									Size budget);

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

/* Set each row's reach.  "list_size" is the mean number of rows in a list. */
extern void siblings_find(NearRows *rows, int count, double list_size);

/* Would calibrating again give a kind of calibration that this is not? */
extern bool calibration_is_outdated(const Calibration *calibration);

/* Copy a stored calibration; NULL on damage.  Size 0 gives one that probes every list. */
extern Calibration *calibration_load(const Model *model, const char *bytes, Size size);

#endif
