/*
 * kernels.c
 *	  The choice of instruction set, made once for each process.
 */
#include "kernels/kernels.h"

#include <stdlib.h>
#include <string.h>

const Kernels *kernels_chosen = NULL;

const Kernels *const *
kernels_available(void)
{
	const Kernels *all[] = {kernels_avx512(), kernels_avx2(), kernels_neon(), &kernels_scalar};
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
