/*
 * reduction.h
 *	  The reduced space: a transformed vector's coordinates along the rows'
 *	  principal axes, after a random rotation among those.
 *
 * The rotation gives every coordinate about the same spread, which is what a product quantizer
 * codes best.  What the axes miss is the vector's tail, of which only the squared length is kept.
 * The products are in integers, so a vector's coordinates are the same in any batch and on any
 * processor.
 */
#ifndef BATCHIVF_REDUCTION_H
#define BATCHIVF_REDUCTION_H

#include "model/blob.h"

typedef struct Reduction
{
	int dims;
	int kept;	   /* a multiple of KERNEL_ROWS, up to dims */
	int16 *panels; /* of the axes, as panel_sums takes them */
} Reduction;

/* The space that the first so many of some orthonormal axes span. */
extern Reduction *reduction_create(const float *axes, int kept, int dims);

/* Replace vectors by their coordinates, which then lie end to end from the same start. */
extern void reduction_apply(const Reduction *reduction, float *vectors, int count, float *tails);

/* The vectors that have these coordinates, and no tail. */
extern void reduction_lift(const Reduction *reduction, const float *coordinates, int count,
						   float *out);

/* The stored form is a whole number of cache lines. */
extern void reduction_save(const Reduction *reduction, StringInfo blob);
extern Reduction *reduction_load(BlobReader *reader, int dims);

/* axes.c */

/*
 * About the leading principal axes of centred rows, in order, or NULL if even all that are wanted
 * would hold under "least_share" of the rows' variance.
 */
extern float *axes_principal(const float *rows, int count, int dims, int wanted,
							 double least_share);

/* Orthonormal axes of a whole space, chosen as if at random. */
extern float *axes_random(int dims);

#endif
