/*
 * effort.h
 *	  How hard a search must work for a recall, and the table that says so.
 *
 * A search probes the nearest lists, as many as the recall needs when every
 * row counts.  It then probes any other list that could, at a plausible angle,
 * hold a row nearer than the k-th found.  That second rule is what holds recall
 * when a filter pushes the k-th row away.
 */
#ifndef BATCHIVF_EFFORT_H
#define BATCHIVF_EFFORT_H

#include "model/calibration.h"

typedef struct Effort
{
	float probes;	/* lists that are probed in any case */
	float reach;	/* the cosine of the plausible angle */
	float margin;	/* standard errors taken off each estimate */
	float headroom; /* standard errors by which the k-th key may exceed the k-th estimate */
	float depth;	/* enough candidates for nearly every query */
} Effort;

#define EFFORT_COUNTS 7
#define EFFORT_RECALLS 8

/* The values of k and of recall that are measured, ascending. */
extern const int effort_counts[EFFORT_COUNTS];
extern const double effort_recalls[EFFORT_RECALLS];

struct Calibration
{
	Effort efforts[EFFORT_COUNTS][EFFORT_RECALLS];
	float *radii; /* of each list: the root mean square of its residuals */
};

extern Effort effort_for(const Calibration *calibration, double k, double recall);

/* With nothing to go by: every list, and a wide margin. */
extern Effort effort_unmeasured(const Model *model, int k);

/* Each list's bound: its nearest plausible row's key.  "scores" are the router's. */
extern void effort_bounds(const Model *model, const float *scores, const float *radii, float reach,
						  int count, float *bounds);

/* The inverse: the least reach that brings a list's bound down to a key is (top - key) * rate. */
typedef struct Descent
{
	float top;
	float rate;
} Descent;

extern Descent effort_descent(const Model *model, float score, float radius);

extern char *calibration_save(const Model *model, const Calibration *calibration, Size *size);

#endif
