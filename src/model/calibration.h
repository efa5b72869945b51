/*
 * calibration.h
 *	  What each recall costs on these rows, measured against exact answers.
 */
#ifndef BATCHIVF_CALIBRATION_H
#define BATCHIVF_CALIBRATION_H

#include "model/model.h"

/* The most sample queries that are used. */
#define MAX_CALIBRATION_QUERIES 1000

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

/* Show it every row once, in any order, with what model_encode gave it; hundreds a call. */
extern void calibrator_add(Calibrator *calibrator, const float *rows, const uint64 *ids,
						   const int32 *lists, const uint8 *codes, const float *errors, int count);

/* The stored form of the result.  Frees the calibrator. */
extern char *calibrator_finish(Calibrator *calibrator, Size *size);

/* Copies what it keeps; NULL on damage.  With size 0: a cautious one, for a model not yet measured.
 */
extern Calibration *calibration_load(const Model *model, const char *bytes, Size size);

#endif
