/*
 * blas.h
 *	  Matrix products on OpenBLAS, in the calling thread.
 */
#ifndef BATCHIVF_BLAS_H
#define BATCHIVF_BLAS_H

/* Load the library, if that is not yet done.  Returns NULL, or why it cannot be loaded. */
extern const char *blas_load(void);

/*
 * out[i][j] = factor * (a[i] . b[j]).  The rounding depends on the shapes, so a result may
 * bound a distance but never be one.  blas_load must have succeeded.
 */
extern void blas_products(const float *a, int a_count, const float *b, int b_count, int dims,
						  float factor, float *out);

/* out[i] += the sum of weights[i][j] * b[j]. */
extern void blas_add_combinations(const float *weights, int out_count, const float *b, int b_count,
								  int dims, float *out);

#endif
