/*
 * operating_point.c
 *	  Reading and storing a calibration.
 */
#include "postgres.h"

#include "kernels/kernels.h"
#include "model/operating_point.h"

/* Version 1 has no risk model, and its operating points end before the fields that need one. */
#define CALIBRATION_VERSION 2
#define POINT_BYTES_IN_VERSION_1 20

StaticAssertDecl(offsetof(OperatingPoint, filtered_probes) == POINT_BYTES_IN_VERSION_1 &&
					 sizeof(OperatingPoint) == 40 && sizeof(RiskModel) == 8,
				 "these are stored");

const int calibrated_ks[CALIBRATED_KS] = {1, 3, 10, 30, 100, 300, 1000};
const double calibrated_recalls[CALIBRATED_RECALLS] = {0.5,	 0.8,  0.9,	  0.95,
													   0.98, 0.99, 0.995, 0.999};

static OperatingPoint
blend(OperatingPoint a, OperatingPoint b, double share)
{
	float t = (float) Max(share, 0);

	return (OperatingPoint){a.probes + t * (b.probes - a.probes),
							a.pruning_cosine + t * (b.pruning_cosine - a.pruning_cosine),
							a.margin + t * (b.margin - a.margin),
							a.headroom + t * (b.headroom - a.headroom),
							a.depth + t * (b.depth - a.depth),
							a.filtered_probes + t * (b.filtered_probes - a.filtered_probes),
							a.filtered_margin + t * (b.filtered_margin - a.filtered_margin),
							a.risk_limit + t * (b.risk_limit - a.risk_limit),
							a.alarm + t * (b.alarm - a.alarm),
							a.alarmed_probes + t * (b.alarmed_probes - a.alarmed_probes)};
}

int
calibrated_recall_below(double recall, double *share)
{
	int r = 0;

	while (r < CALIBRATED_RECALLS - 2 && recall > calibrated_recalls[r + 1])
		r++;
	*share = log((1 - calibrated_recalls[r]) / (1 - recall)) /
			 log((1 - calibrated_recalls[r]) / (1 - calibrated_recalls[r + 1]));
	return r;
}

int
calibrated_k_below(double k, double *share)
{
	int c = 0;

	while (c < CALIBRATED_KS - 2 && k > calibrated_ks[c + 1])
		c++;
	*share = log(Min(k, calibrated_ks[c + 1]) / calibrated_ks[c]) /
			 log((double) calibrated_ks[c + 1] / calibrated_ks[c]);
	return c;
}

static OperatingPoint
point_for_recall(const OperatingPoint *row, double recall)
{
	double share;
	int r = calibrated_recall_below(recall, &share);
	OperatingPoint point;

	if (share <= 1)
		return blend(row[r], row[r + 1], share);

	/* Above the highest calibrated recall, extrapolate generously; the powers are a judgement. */
	point = row[r + 1];
	point.probes *= (float) (share * share);
	point.filtered_probes *= (float) (share * share);
	point.alarmed_probes = point.probes;
	point.depth *= (float) (share * share);
	point.pruning_cosine *= (float) sqrt(share);
	point.margin *= (float) share;
	point.filtered_margin *= (float) share;
	point.risk_limit -= (float) (4 * (share - 1));
	return point;
}

/* Above the largest k, the work grows with k. */
OperatingPoint
operating_point_for(const Calibration *calibration, double k, double recall)
{
	double largest = calibrated_ks[CALIBRATED_KS - 1];
	double share;
	int c = calibrated_k_below(k, &share);
	OperatingPoint point;

	Assert(k >= 1 && recall < 1);
	point = blend(point_for_recall(calibration->operating_points[c], recall),
				  point_for_recall(calibration->operating_points[c + 1], recall), share);
	if (k > largest)
	{
		point.probes *= (float) sqrt(k / largest);
		point.filtered_probes *= (float) sqrt(k / largest);
		point.alarmed_probes = point.probes;
		point.depth *= (float) (k / largest);
	}
	return point;
}

OperatingPoint
operating_point_default(const Model *model, int k)
{
	return (OperatingPoint){
		.probes = (float) model->lists, .margin = 4, .headroom = 4, .depth = 100 + 10 * (float) k};
}

void
list_bounds(const Model *model, const float *scores, const float *radii, float pruning_cosine,
			int count, float *restrict bounds)
{
	if (!pretransform_is_ip(model->transform))
	{
		kernels()->cosine_rule(scores, radii, pruning_cosine, count, bounds);
		return;
	}
	for (int i = 0; i < count; i++)
		bounds[i] = scores[i] - pruning_cosine * radii[i];
}

BoundSlope
list_bound_slope(const Model *model, float score, float radius)
{
	float distance;

	if (pretransform_is_ip(model->transform))
		return (BoundSlope){score, 1 / radius};
	distance = sqrtf(Max(fabsf(score), 1e-30f));
	radius = Min(radius, distance);
	return (BoundSlope){score + radius * radius, 1 / (2 * radius * distance)};
}

bool
calibration_is_outdated(const Calibration *calibration)
{
	return calibration->sizes == NULL;
}

char *
calibration_save(const Model *model, const Calibration *calibration, Size *size)
{
	int32 version = CALIBRATION_VERSION;
	StringInfoData blob;

	initStringInfo(&blob);
	blob_put(&blob, &version, sizeof(version));
	blob_put(&blob, calibration->operating_points, sizeof(calibration->operating_points));
	blob_put(&blob, &calibration->risk, sizeof(RiskModel));
	blob_put(&blob, &calibration->optimism, sizeof(float));
	blob_put(&blob, calibration->sizes, sizeof(float) * model->lists);
	blob_put(&blob, calibration->radii, sizeof(float) * model->lists);
	return blob_seal(&blob, size);
}

Calibration *
calibration_load(const Model *model, const char *bytes, Size size)
{
	Calibration *calibration = palloc0(sizeof(Calibration));
	BlobReader reader = blob_open(bytes, size);
	int32 version = 0;

	if (size == 0)
	{
		calibration->radii = palloc0(sizeof(float) * model->lists);
		for (int c = 0; c < CALIBRATED_KS; c++)
			for (int r = 0; r < CALIBRATED_RECALLS; r++)
				calibration->operating_points[c][r] =
					operating_point_default(model, calibrated_ks[c]);
		return calibration;
	}
	blob_get(&reader, &version, sizeof(version));
	if (version != 1 && version != CALIBRATION_VERSION)
		return NULL;
	for (int c = 0; c < CALIBRATED_KS; c++)
		for (int r = 0; r < CALIBRATED_RECALLS; r++)
			blob_get(&reader, &calibration->operating_points[c][r],
					 version == 1 ? POINT_BYTES_IN_VERSION_1 : sizeof(OperatingPoint));
	if (version > 1)
	{
		blob_get(&reader, &calibration->risk, sizeof(RiskModel));
		blob_get(&reader, &calibration->optimism, sizeof(float));
		calibration->sizes = blob_get_copy(&reader, sizeof(float) * model->lists);
	}
	calibration->radii = blob_get_copy(&reader, sizeof(float) * model->lists);
	return reader.damaged || reader.left > 0 ? NULL : calibration;
}
