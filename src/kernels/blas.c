/*
 * blas.c
 *	  Loading OpenBLAS without its threads.
 *
 * The library starts a thread pool as it loads, unless the environment says
 * otherwise, and a backend must stay single-threaded.  So it is not linked,
 * but opened at first use with the variables set for that moment.
 */
#include "kernels/blas.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#ifdef __APPLE__
#define LIBRARY "libopenblas.0.dylib"
#else
#define LIBRARY "libopenblas.so.0"
#endif

/* From cblas.h, so that building needs no OpenBLAS headers. */
enum
{
	ROW_MAJOR = 101,
	AS_GIVEN = 111,
	TRANSPOSED = 112
};

typedef void (*Sgemm)(int order, int a_form, int b_form, int m, int n, int k, float alpha,
					  const float *a, int lda, const float *b, int ldb, float beta, float *c,
					  int ldc);

static Sgemm sgemm = NULL;

/* The second serves builds of the library that use OpenMP. */
static const char *const thread_variables[2] = {"OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"};

const char *
blas_load(void)
{
	char *saved[2];
	void *library;

	if (sgemm != NULL)
		return NULL;
	for (int i = 0; i < 2; i++)
	{
		const char *value = getenv(thread_variables[i]);

		saved[i] = value ? strdup(value) : NULL;
		setenv(thread_variables[i], "1", 1);
	}
	library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
	for (int i = 0; i < 2; i++)
	{
		if (saved[i] != NULL)
			setenv(thread_variables[i], saved[i], 1);
		else
			unsetenv(thread_variables[i]);
		free(saved[i]);
	}
	if (library != NULL)
		sgemm = (Sgemm) dlsym(library, "cblas_sgemm");
	return sgemm != NULL ? NULL : dlerror();
}

void
blas_products(const float *a, int a_count, const float *b, int b_count, int dims, float factor,
			  float *out)
{
	sgemm(ROW_MAJOR, AS_GIVEN, TRANSPOSED, a_count, b_count, dims, factor, a, dims, b, dims, 0, out,
		  b_count);
}

void
blas_add_combinations(const float *weights, int out_count, const float *b, int b_count, int dims,
					  float *out)
{
	sgemm(ROW_MAJOR, AS_GIVEN, AS_GIVEN, out_count, dims, b_count, 1, weights, b_count, b, dims, 1,
		  out, dims);
}
