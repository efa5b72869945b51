/*
 * convert.h
 *	  Checks and conversions of whole arrays of elements.
 */
#ifndef BATCHIVF_CONVERT_H
#define BATCHIVF_CONVERT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Is there no NaN and no infinity? */
extern bool convert_all_finite(const float *values, size_t count);

/* IEEE half precision.  Narrowing rounds to nearest even; too large becomes infinity. */
extern void convert_half_to_float(const uint16_t *in, float *out, size_t count);
extern void convert_float_to_half(const float *in, uint16_t *out, size_t count);

#endif
