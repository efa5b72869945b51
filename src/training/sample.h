/*
 * sample.h
 *	  A uniform sample of a source's entries, in random order.
 */
#ifndef BATCHIVF_SAMPLE_H
#define BATCHIVF_SAMPLE_H

#include "training/source.h"

/* Both arrays are in one piece of the crew's memory, which starts at "rows". */
typedef struct Sample
{
	uint64 *rows; /* their row_number */
	float *vectors;
	int count;
	double population;
} Sample;

/*
 * Takes the entries that hash lowest, in that order.  So the same rows give the
 * same sample in whatever order they are read, and the rows that one sample
 * held out of training still come first in a later one.
 */
extern Sample sample_draw(const Source *source, int capacity);

/* Keep the first entries, and free the rest. */
extern void sample_cut(const Source *source, Sample *sample, int count);

#endif
