/*
 * operating_point.h
 *	  The search parameters that give a recall at some k, and their table.
 *
 * A search probes the nearest lists, as many as the recall needs when every row
 * counts, or fewer if not all do.  It goes on while the risk of stopping
 * (termination.h) is above a limit.
 *
 * A range that holds fewer than k rows gives no k-th row to judge by.  There a
 * search probes any list that could hold a row in range, if the angle at the
 * centroid between query and row has at most the pruning cosine.  So does one
 * with a lower bound on the distance, whose results lie in a thin ring, and every
 * search whose calibration is of version 1, which has no risk model.
 */
#ifndef BATCHIVF_OPERATING_POINT_H
#define BATCHIVF_OPERATING_POINT_H

#include "model/model.h"

typedef struct OperatingPoint
{
	float probes;		  /* lists that are probed in any case */
	float pruning_cosine; /* the higher, the more lists are probed */
	float margin;		  /* standard errors taken off each estimate */
	float headroom;		  /* standard errors by which the k-th key may exceed the k-th estimate */
	float depth;		  /* enough candidates for nearly every query */

	/* With a risk model.  Risks are logarithms. */
	float filtered_probes; /* in place of "probes", where not every row counts */
	float filtered_margin; /* and of "margin" */
	float risk_limit;	   /* a query probes until its risk is within this */
	float alarm;		   /* with no filter, it goes beyond its first probes only from this risk */
	float alarmed_probes;  /* those first probes: fewer than "probes", since some queries go on */
} OperatingPoint;

/* A whole number of lists, from one that was interpolated. */
static inline int
operating_point_probes(float probes)
{
	return (int) Min(ceil(probes - 0.05), MAX_LISTS);
}

#define CALIBRATED_KS 7
#define CALIBRATED_RECALLS 8

/* The values of k and of recall that are measured, ascending. */
extern const int calibrated_ks[CALIBRATED_KS];
extern const double calibrated_recalls[CALIBRATED_RECALLS];

/*
 * For interpolating: the position of a measured value that has another after it, and how far on
 * towards that one the argument lies, in the logarithm of k or of the share of neighbours missed.
 */
extern int calibrated_k_below(double k, double *share);
extern int calibrated_recall_below(double recall, double *share);

/* What calibration fits to the rows, once for all k and recalls. */
typedef struct RiskModel
{
	float spread; /* the standard deviation of cosines; 0 if there is no model */
	float growth; /* a risk grows as this power of the whole weight, which filters raise */
} RiskModel;

typedef struct Calibration
{
	OperatingPoint operating_points[CALIBRATED_KS][CALIBRATED_RECALLS];
	RiskModel risk;

	/*
	 * Lists are ranked by their score less so many radii.  By inner product, a wide list
	 * can hold better rows than a narrow one whose centroid scores better.
	 */
	float optimism;
	float *radii; /* of each list: the root mean square of its residuals */
	float *sizes; /* with a risk model: its rows, as a share of the mean; never 0 */
} Calibration;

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

/* Would calibrating again give a kind of calibration that this is not? */
extern bool calibration_is_outdated(const Calibration *calibration);

/* Copy a stored calibration; NULL on damage.  Size 0 gives one that probes every list. */
extern Calibration *calibration_load(const Model *model, const char *bytes, Size size);

#endif
