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
	int leaders; /* in the result of sample_hold_out: how many of the last entries are such */
	double population;
} Sample;

/*
 * Takes the entries that hash lowest, in that order.  So the same rows give the
 * same sample in whatever order they are read, and the rows that one sample
 * held out of training still come first in a later one.
 */
extern Sample sample_draw(const Source *source, int capacity);

/* Leaders are sought among so many entries. */
#define LEADERS_POOL 4096

/*
 * Copy a sample's first entries.  If a few large groups hold much of it, those say little of a
 * query from a new group, so one further entry from each of many groups is added.
 */
extern Sample sample_hold_out(const Source *source, const Sample *sample, int count);

#endif
