/*
 * kernels.c
 *	  The choice of instruction set, made once for each process, and the one
 *	  conversion that needs no version for each.
 */
#include "kernels/kernels.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

const Kernels *kernels_chosen = NULL;

const Kernels *const *
kernels_available(void)
{
#ifdef __x86_64__
	const Kernels *all[] = {kernels_avx512(), kernels_avx2(), &kernels_scalar};
#elif defined(__AARCH64EL__)
	const Kernels *all[] = {&kernels_neon, &kernels_scalar};
#else
	const Kernels *all[] = {&kernels_scalar};
#endif
	static const Kernels *available[sizeof(all) / sizeof(all[0]) + 1];
	int count = 0;

	for (size_t i = 0; i < sizeof(all) / sizeof(all[0]); i++)
		if (all[i] != NULL)
			available[count++] = all[i];
	return available;
}

const Kernels *
kernels_choose(void)
{
	const char *wanted = getenv("BATCHIVF_ISA");
	const Kernels *const *table = kernels_available();

	for (kernels_chosen = *table; wanted != NULL && *table != NULL; table++)
		if (strcmp(wanted, (*table)->name) == 0)
			kernels_chosen = *table;
	return kernels_chosen;
}

/* Written without branches, so that it is vectorised. */
void
float_to_half(const float *in, uint16_t *out, size_t count)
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
