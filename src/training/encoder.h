/*
 * encoder.h
 *	  One pass of all a source's entries through a model, by the crew.  It calibrates the model,
 *	  and may fill its generation's runs.  The result does not depend on the number of workers.
 */
#ifndef BATCHIVF_ENCODER_H
#define BATCHIVF_ENCODER_H

#include "training/distribute.h"
#include "training/sample.h"

typedef struct EncodedPass
{
	RunRef calibration; /* none if the model is untrained */
	uint32 calibration_queries;
	double entries;
	double error;	/* the sum of their squared distances to their centroids */
	uint64 *counts; /* of each list's entries, if it filled the runs */
} EncodedPass;

/* It fills the runs through the bins, unless those are NULL.  A spool is deleted if they take its
 * vectors. */
extern EncodedPass encoder_run(const Source *source, int generation, const Sample *held_out,
							   Bins *bins);

#endif
