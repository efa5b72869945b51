/*
 * kmeans.h
 *	  Choosing the centroids.
 */
#ifndef BATCHIVF_KMEANS_H
#define BATCHIVF_KMEANS_H

#include "model/router.h"

/* The rows are in the model's frame and in random order; "lists" suits a router. */
extern Router *kmeans_train(const float *rows, int count, int dims, int lists);

#endif
