/*
 * train.h
 *	  Making a generation from a source of entries, and measuring one.  Builds
 *	  and maintenance both do it this way.
 *
 * The caller holds the maintenance lock, or is building the index.
 */
#ifndef BATCHIVF_TRAIN_H
#define BATCHIVF_TRAIN_H

#include "linking/linking.h"
#include "model/model.h"
#include "training/source.h"
#include "work/progress.h"

typedef struct Training
{
	Source source;
	double rows;	  /* in the whole index, for batchivf_info */
	int workers;	  /* that the source's crew may have */
	bool may_regroup; /* derive the model from the first generation's, if most of it still fits */
	bool may_leave_vectors; /* where they are, after that */
	Regrouping regrouping;	/* what came of it; no lists if it was not done */
} Training;

/* How many workers are worth starting for so many bytes of a table, within the settings. */
extern int train_plan_workers(Relation table, double bytes);

/*
 * Replace the first generation, if there is one, by a new one; it is untrained
 * if the entries are few.  With few entries and none of their vectors in the
 * index, does nothing and returns false.
 */
extern bool train_generation(Training *training);

/* Complete a replacement that a crash or an error interrupted. */
extern void train_resume(const Training *training);

/* Measure the first generation, which is trained, again. */
extern void train_calibrate(const Training *training);

/* How the same source and workers would make a graph.  The training must outlive the result. */
extern Linking train_plan_linking(const Training *training);

#endif
