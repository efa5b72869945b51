/*
 * sample.h
 *	  A uniform sample of a source's entries, in random order.
 */
#ifndef BATCHIVF_SAMPLE_H
#define BATCHIVF_SAMPLE_H

#include "index/source.h"

typedef struct Sample
{
	int count;
	float *vectors;
	uint64 *rows; /* their row_number */
	double population;
} Sample;

/*
 * Takes the entries that hash lowest, in that order.  So the same rows give the
 * same sample in whatever order they are read, and the rows that one sample
 * held out of training still come first in a later one.
 */
extern Sample sample_draw(const Source *source, int capacity);

#endif
