/*
 * products.h
 *	  OpenBLAS for the backend: loaded at first use, with an error if it is missing.
 */
#ifndef BATCHIVF_PRODUCTS_H
#define BATCHIVF_PRODUCTS_H

#include "miscadmin.h"

#include "kernels/blas.h"

static inline void
require_blas(void)
{
	const char *trouble = blas_load();

	if (trouble != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_UNDEFINED_FILE),
				 errmsg("batchivf could not load OpenBLAS: %s", trouble),
				 errhint("Install OpenBLAS on the server; Debian's package is libopenblas0.")));
	CHECK_FOR_INTERRUPTS();
}

/* out[i][j] = factor * (a[i] . b[j]); see blas_products. */
static inline void
products_of(const float *a, int a_count, const float *b, int b_count, int dims, float factor,
			float *out)
{
	require_blas();
	blas_products(a, a_count, b, b_count, dims, factor, out);
}

/* See blas_add_combinations. */
static inline void
add_combinations_of(const float *weights, int out_count, const float *b, int b_count, int dims,
					float *out)
{
	require_blas();
	blas_add_combinations(weights, out_count, b, b_count, dims, out);
}

#endif
