/*
 * operating_point.h
 *	  The search parameters that give a recall at some k, and their table.
 *
 * A search probes the nearest lists, as many as the recall needs when every row
 * counts.  It then probes any other list that could hold a row nearer than the
 * k-th found, if the angle at the centroid between query and row has at most
 * the pruning cosine.  That holds recall when a filter pushes the k-th row
 * away.
 */
#ifndef BATCHIVF_OPERATING_POINT_H
#define BATCHIVF_OPERATING_POINT_H

#include "model/calibration.h"

typedef struct OperatingPoint
{
	float probes;		  /* lists that are probed in any case */
	float pruning_cosine; /* the higher, the more lists are probed */
	float margin;		  /* standard errors taken off each estimate */
	float headroom;		  /* standard errors by which the k-th key may exceed the k-th estimate */
	float depth;		  /* enough candidates for nearly every query */
} OperatingPoint;

#define CALIBRATED_KS 7
#define CALIBRATED_RECALLS 8

/* The values of k and of recall that are measured, ascending. */
extern const int calibrated_ks[CALIBRATED_KS];
extern const double calibrated_recalls[CALIBRATED_RECALLS];

struct Calibration
{
	OperatingPoint operating_points[CALIBRATED_KS][CALIBRATED_RECALLS];
	float *radii; /* of each list: the root mean square of its residuals */
};

extern OperatingPoint operating_point_for(const Calibration *calibration, double k, double recall);

/* For a model that has not been calibrated: every list, and a wide margin. */
extern OperatingPoint operating_point_default(const Model *model, int k);

/* Each list's bound: the lowest key in it under the pruning cosine, given its centroid's score. */
extern void list_bounds(const Model *model, const float *scores, const float *radii,
						float pruning_cosine, int count, float *bounds);

/* The least pruning cosine that brings a list's bound down to a key is (top - key) * rate. */
typedef struct BoundSlope
{
	float top;
	float rate;
} BoundSlope;

extern BoundSlope list_bound_slope(const Model *model, float score, float radius);

extern char *calibration_save(const Model *model, const Calibration *calibration, Size *size);

#endif
