/*
 * describe.h
 *	  What the layers above may know of an index.
 */
#ifndef BATCHIVF_DESCRIBE_H
#define BATCHIVF_DESCRIBE_H

#include "utils/relcache.h"

#include "model/model.h"

typedef struct IndexSummary
{
	Metric metric;
	bool trained;
	QuantizerKind quantizer;
	int dims; /* 0 while no length is known */
	int lists;
	bool has_vectors;
	double recall; /* the index option */
} IndexSummary;

/* Reads only the metapage of a leaf index, so it is cheap enough for planning. */
extern void describe_index(Relation index, IndexSummary *summary);

/* Defines the index options; called once, when the library loads. */
extern void describe_register_options(void);

#endif
