/*
 * kernels.c
 *	  The choice of instruction set, made once for each process.
 */
#include "kernels/kernels.h"

#include <stdlib.h>
#include <string.h>

const Kernels *kernels_chosen = NULL;

const Kernels *
kernels_choose(void)
{
	const char *wanted = getenv("BATCHIVF_ISA");
	const Kernels *best = kernels_avx2();

	if (best == NULL)
		best = kernels_neon();
	if (best == NULL || (wanted != NULL && strcmp(wanted, kernels_scalar.name) == 0))
		best = &kernels_scalar;
	kernels_chosen = best;
	return best;
}
