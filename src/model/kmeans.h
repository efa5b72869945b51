/*
 * kmeans.h
 *	  Choosing the centroids.
 */
#ifndef BATCHIVF_KMEANS_H
#define BATCHIVF_KMEANS_H

#include "model/coarse_quantizer.h"

/* The rows are in the model's frame and in random order; "lists" suits a router. */
extern CoarseQuantizer *kmeans_train(const float *rows, int count, int dims, int lists);

#endif
