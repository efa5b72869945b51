/*
 * select.h
 *	  Finding the smallest of an array of floats, none of them NaN.
 */
#ifndef BATCHIVF_SELECT_H
#define BATCHIVF_SELECT_H

#include <stdbool.h>
#include <stdint.h>

/* What a "positions" array needs beyond a slot for each value. */
#define SELECT_SLACK 16

/*
 * A limit that the "wanted" smallest values are within, and no others except
 * ties with the largest of them and up to "spare" more.  1 <= wanted <= count.
 */
extern float select_limit(const float *values, int count, int wanted, int spare);

/* The wanted-th smallest value. */
extern float select_nth(const float *values, int count, int wanted);

/*
 * The positions, ascending, of the "wanted" smallest values; ties go to the
 * earlier.  scratch has room for count floats.
 */
extern void select_smallest(const float *values, int count, int wanted, float *scratch,
							int32_t *positions);

#define MOST_SORTED 4096

/*
 * Sort positions by their values; ties keep their order.  Returns false, for the caller to sort by
 * comparing, if they are more than MOST_SORTED or are crowded together.
 */
extern bool select_sort(int32_t *order, int count, const float *values);

#endif
