/*
 * convert.c
 *	  Checks and conversions of whole arrays of elements.
 */
#include "kernels/convert.h"

#include <math.h>
#include <string.h>

#include "kernels/kernels.h"

bool
convert_all_finite(const float *values, size_t count)
{
	return kernels()->all_finite(values, count);
}

void
convert_half_to_float(const uint16_t *in, float *out, size_t count)
{
	kernels()->half_to_float(in, out, count);
}

/* Written without branches, so that it is vectorised. */
void
convert_float_to_half(const float *in, uint16_t *out, size_t count)
{
	for (size_t i = 0; i < count; i++)
	{
		/* Beside 0.5, a float's last place is a subnormal half's. */
		float shifted = fabsf(in[i]) + 0.5f;
		int32_t small;
		int32_t bits;
		int32_t size;
		int32_t half;

		memcpy(&small, &shifted, sizeof(small));
		memcpy(&bits, &in[i], sizeof(bits));
		size = bits & 0x7fffffff;
		half = (size - 0x38000000 + 0xfff + ((size >> 13) & 1)) >> 13;
		half = size < 0x38800000 ? small - 0x3f000000 : half;
		half = half > 0x7c00 ? 0x7c00 : half;
		half = size > 0x7f800000 ? 0x7e00 : half;
		out[i] = (uint16_t) (half | ((bits >> 16) & 0x8000));
	}
}
