/*
 * npy.h
 *	  The header of a NumPy .npy file.  Knows nothing of the server.
 */
#ifndef BATCHIVF_NPY_H
#define BATCHIVF_NPY_H

#include <stdbool.h>
#include <stddef.h>

#define NPY_MAX_AXES 3

typedef struct NpyArray
{
	char
		kind; /* 'f' for floating point, 'i' for signed and 'u' for unsigned integers or booleans */
	int width; /* bytes in an element */
	int axes;
	int shape[NPY_MAX_AXES];
	bool fortran_order; /* the first axis varies fastest */
	bool swapped;		/* its byte order is not this machine's */
	const char *data;	/* perhaps not aligned */
	size_t size;		/* of the data */
} NpyArray;

/* Returns NULL if the file holds exactly such an array, or else a sentence that says why not. */
extern const char *npy_parse(const char *file, size_t size, NpyArray *out);

/* Copy its data out, in C order and this machine's byte order. */
extern void npy_copy(const NpyArray *array, char *out);

#endif
