/*
 * operating_point.c
 *	  Reading and storing a calibration.
 */
#include "postgres.h"

#include "kernels/kernels.h"
#include "model/operating_point.h"

#define CALIBRATION_VERSION 1

StaticAssertDecl(sizeof(OperatingPoint) == 20, "OperatingPoint is stored");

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
							a.depth + t * (b.depth - a.depth)};
}

/* Interpolate between calibrated recalls, in the logarithm of the share of neighbours missed. */
static OperatingPoint
point_for_recall(const OperatingPoint *row, double recall)
{
	int r = 0;
	double share;
	OperatingPoint point;

	while (r < CALIBRATED_RECALLS - 2 && recall > calibrated_recalls[r + 1])
		r++;
	share = log((1 - calibrated_recalls[r]) / (1 - recall)) /
			log((1 - calibrated_recalls[r]) / (1 - calibrated_recalls[r + 1]));
	if (share <= 1)
		return blend(row[r], row[r + 1], share);

	/* Above the highest calibrated recall, extrapolate generously; the powers are a judgement. */
	point = row[r + 1];
	return (OperatingPoint){
		point.probes * (float) (share * share), point.pruning_cosine * (float) sqrt(share),
		point.margin * (float) share, point.headroom, point.depth * (float) (share * share)};
}

/* Interpolate in the logarithm of k; above the largest k, the work grows with k. */
OperatingPoint
operating_point_for(const Calibration *calibration, double k, double recall)
{
	double largest = calibrated_ks[CALIBRATED_KS - 1];
	int c = 0;
	OperatingPoint point;

	Assert(k >= 1 && recall < 1);
	while (c < CALIBRATED_KS - 2 && k > calibrated_ks[c + 1])
		c++;
	point = blend(point_for_recall(calibration->operating_points[c], recall),
				  point_for_recall(calibration->operating_points[c + 1], recall),
				  log(Min(k, largest) / calibrated_ks[c]) /
					  log((double) calibrated_ks[c + 1] / calibrated_ks[c]));
	if (k > largest)
	{
		point.probes *= (float) sqrt(k / largest);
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

char *
calibration_save(const Model *model, const Calibration *calibration, Size *size)
{
	int32 version = CALIBRATION_VERSION;
	StringInfoData blob;

	initStringInfo(&blob);
	blob_put(&blob, &version, sizeof(version));
	blob_put(&blob, calibration->operating_points, sizeof(calibration->operating_points));
	blob_put(&blob, calibration->radii, sizeof(float) * model->lists);
	return blob_seal(&blob, size);
}

Calibration *
calibration_load(const Model *model, const char *bytes, Size size)
{
	Calibration *calibration = palloc(sizeof(Calibration));
	BlobReader reader = blob_open(bytes, size);
	int32 version;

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
	blob_get(&reader, calibration->operating_points, sizeof(calibration->operating_points));
	calibration->radii = blob_get_copy(&reader, sizeof(float) * model->lists);
	return reader.damaged || reader.left > 0 || version != CALIBRATION_VERSION ? NULL : calibration;
}
