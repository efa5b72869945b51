/*
 * effort.c
 *	  Reading and storing a calibration.
 */
#include "postgres.h"

#include "kernels/kernels.h"
#include "model/blob.h"
#include "model/effort.h"
#include "model/frame.h"

#define CALIBRATION_VERSION 1

StaticAssertDecl(sizeof(Effort) == 20, "Effort is stored");

const int effort_counts[EFFORT_COUNTS] = {1, 3, 10, 30, 100, 300, 1000};
const double effort_recalls[EFFORT_RECALLS] = {0.5, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995, 0.999};

static Effort
blend(Effort a, Effort b, double share)
{
	float t = (float) Max(share, 0);

	return (Effort){a.probes + t * (b.probes - a.probes), a.reach + t * (b.reach - a.reach),
					a.margin + t * (b.margin - a.margin),
					a.headroom + t * (b.headroom - a.headroom), a.depth + t * (b.depth - a.depth)};
}

/* Linear in the logarithm of the share of neighbours missed. */
static Effort
effort_in_row(const Effort *row, double recall)
{
	int r = 0;
	double share;
	Effort effort;

	while (r < EFFORT_RECALLS - 2 && recall > effort_recalls[r + 1])
		r++;
	share = log((1 - effort_recalls[r]) / (1 - recall)) /
			log((1 - effort_recalls[r]) / (1 - effort_recalls[r + 1]));
	if (share <= 1)
		return blend(row[r], row[r + 1], share);

	/* Beyond what a sample can show, be generous. */
	effort = row[r + 1];
	return (Effort){effort.probes * (float) (share * share), effort.reach * (float) sqrt(share),
					effort.margin * (float) share, effort.headroom,
					effort.depth * (float) (share * share)};
}

/* Linear in the logarithm of k; past the table, the work grows as k does. */
Effort
effort_for(const Calibration *calibration, double k, double recall)
{
	double largest = effort_counts[EFFORT_COUNTS - 1];
	int c = 0;
	Effort effort;

	while (c < EFFORT_COUNTS - 2 && k > effort_counts[c + 1])
		c++;
	effort = blend(effort_in_row(calibration->efforts[c], recall),
				   effort_in_row(calibration->efforts[c + 1], recall),
				   log(Min(k, largest) / effort_counts[c]) /
					   log((double) effort_counts[c + 1] / effort_counts[c]));
	if (k > largest)
	{
		effort.probes *= (float) sqrt(k / largest);
		effort.depth *= (float) (k / largest);
	}
	return effort;
}

Effort
effort_unmeasured(const Model *model, int k)
{
	return (Effort){
		.probes = (float) model->lists, .margin = 4, .headroom = 4, .depth = 100 + 10 * (float) k};
}

void
effort_bounds(const Model *model, const float *scores, const float *radii, float reach, int count,
			  float *restrict bounds)
{
	if (!frame_by_product(model->frame))
	{
		kernels()->cosine_rule(scores, radii, reach, count, bounds);
		return;
	}
	for (int i = 0; i < count; i++)
		bounds[i] = scores[i] - reach * radii[i];
}

Descent
effort_descent(const Model *model, float score, float radius)
{
	float distance;

	if (frame_by_product(model->frame))
		return (Descent){score, 1 / radius};
	distance = sqrtf(Max(fabsf(score), 1e-30f));
	radius = Min(radius, distance);
	return (Descent){score + radius * radius, 1 / (2 * radius * distance)};
}

char *
calibration_save(const Model *model, const Calibration *calibration, Size *size)
{
	int32 version = CALIBRATION_VERSION;
	StringInfoData blob;

	initStringInfo(&blob);
	blob_put(&blob, &version, sizeof(version));
	blob_put(&blob, calibration->efforts, sizeof(calibration->efforts));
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
		for (int c = 0; c < EFFORT_COUNTS; c++)
			for (int r = 0; r < EFFORT_RECALLS; r++)
				calibration->efforts[c][r] = effort_unmeasured(model, effort_counts[c]);
		return calibration;
	}
	blob_get(&reader, &version, sizeof(version));
	blob_get(&reader, calibration->efforts, sizeof(calibration->efforts));
	calibration->radii = blob_get_copy(&reader, sizeof(float) * model->lists);
	return reader.damaged || reader.left > 0 || version != CALIBRATION_VERSION ? NULL : calibration;
}
