/*
 * train.h
 *	  Making a generation from a source of entries, and measuring one.  Builds
 *	  and maintenance both do it this way.
 *
 * The caller holds the maintenance lock, or is building the index.
 */
#ifndef BATCHIVF_TRAIN_H
#define BATCHIVF_TRAIN_H

#include "index/source.h"
#include "linking/linking.h"
#include "model/model.h"
#include "work/progress.h"

typedef struct Training
{
	Source source;
	double rows; /* in the whole index, for batchivf_info */
	int workers;
	bool report_progress;
} Training;

/* How many workers are worth starting for this source, within the settings. */
extern int train_plan_workers(const Source *source, Relation table);

/*
 * Replace the first generation, if there is one, by a new one; it is untrained
 * if the entries are few.  With few entries and none of their vectors in the
 * index, does nothing and returns false.
 */
extern bool train_generation(const Training *training);

/* Complete a replacement that a crash or an error interrupted. */
extern void train_resume(const Training *training);

/* Measure the first generation, which is trained, again. */
extern void train_calibrate(const Training *training);

/* How the same source and workers would make a graph.  The training must outlive the result. */
extern Linking train_plan_linking(const Training *training);

#endif
