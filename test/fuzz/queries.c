/*
 * queries.c
 *	  A libFuzzer target for the parsers of queries: text and .npy files.
 */
#include <assert.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "types/npy.h"
#include "types/text.h"

/* The buffer has exactly the promised size, so that AddressSanitizer sees any overrun. */
static void
check_text(const char *text, bool multivector, bool bits)
{
	float *values;
	float *next;
	TextReader reader;
	TextQuery query;

	if (bits)
		text_open_bits(&reader, text, (int) strlen(text) % 4);
	else
		text_open(&reader, text, multivector);
	next = values = malloc(text_max_numbers(&reader) * sizeof(float));
	while (text_next(&reader, next, &query))
	{
		assert(query.count == 0 || (query.dims >= 1 && query.dims <= MAX_DIMENSIONS));
		assert(query.count <= 1 || multivector);
		for (int i = 0; i < query.count * query.dims; i++)
			assert(isfinite(next[i]));
		next += (size_t) query.count * query.dims;
	}
	assert(reader.next >= text && reader.next <= text + strlen(text));
	assert(reader.fault != FAULT_NONE || *reader.next == '\0');
	assert(reader.fault != FAULT_SYNTAX || reader.expected != NULL);
	free(values);
}

static void
check_number(const char *text)
{
	const char *end;
	char *expected_end;
	float value = text_to_float(text, &end);
	float expected = strtof(text, &expected_end);

	assert(end == expected_end);
	assert(memcmp(&value, &expected, sizeof(float)) == 0);
}

/* Random digits never come near enough to halfway between two floats, so make some that do. */
static void
check_midpoint(const uint8_t *data)
{
	char text[64];
	float low;

	memcpy(&low, data, sizeof(low));
	snprintf(text, sizeof(text), "%.*g", 14 + data[sizeof(low)] % 6,
			 ((double) low + nextafterf(low, INFINITY)) / 2);
	check_number(text);
}

static void
check_npy(const char *file, size_t size)
{
	NpyArray array;
	size_t bytes;
	char *copy;

	if (npy_parse(file, size, &array) != NULL)
		return;
	assert(array.axes >= 1 && array.axes <= NPY_MAX_AXES);
	bytes = array.width;
	for (int i = 0; i < array.axes; i++)
		bytes *= array.shape[i];
	assert(array.data > file && array.data + bytes == file + size);
	copy = malloc(bytes);
	npy_copy(&array, copy);
	free(copy);
}

int
LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	char *text = strndup((const char *) data, size);

	check_text(text, false, false);
	check_text(text, true, false);
	check_text(text, false, true);
	check_number(text);
	if (size > sizeof(float))
		check_midpoint(data);
	check_npy((const char *) data, size);
	free(text);
	return 0;
}
