/*
 * npy.c
 *	  The parser of .npy headers, format versions 1 to 3.
 *
 * A file is a magic string, a version, the header's length, the header and the
 * elements.  The header is a Python literal such as
 *
 *		{'descr': '<f4', 'fortran_order': False, 'shape': (1000, 128), }
 */
#include "types/npy.h"

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define MAGIC "\x93NUMPY"
#define MAGIC_SIZE (sizeof(MAGIC) - 1)

#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
#define FOREIGN_ORDER '<'
#else
#define FOREIGN_ORDER '>'
#endif

static const char *const malformed = "Its header is malformed.";

typedef struct Cursor
{
	const char *next;
	const char *end;
} Cursor;

/* Skip spaces, and then the token if it is there.  Either kind of quote matches '. */
static bool
take(Cursor *cursor, const char *token)
{
	const char *p;

	while (cursor->next < cursor->end && (*cursor->next == ' ' || *cursor->next == '\n'))
		cursor->next++;
	for (p = cursor->next; *token != '\0'; p++, token++)
		if (p == cursor->end || (*p == '"' ? '\'' : *p) != *token)
			return false;
	cursor->next = p;
	return true;
}

static const char *
read_type(Cursor *cursor, NpyArray *out)
{
	static const char *const types[] = {"f2'", "f4'", "f8'", "i1'", "i2'",
										"i4'", "i8'", "u1'", "b1'"};
	static const char *const unsupported =
		"Its elements must be float16, float32, float64, bool, uint8 or signed integers.";
	char order;

	if (!take(cursor, "'") || cursor->next == cursor->end)
		return unsupported;
	order = *cursor->next++;
	for (size_t i = 0; i < sizeof(types) / sizeof(types[0]); i++)
	{
		if (!take(cursor, types[i]))
			continue;
		out->kind = (char) (types[i][0] == 'b' ? 'u' : types[i][0]);
		out->width = types[i][1] - '0';
		out->swapped = out->width > 1 && order == FOREIGN_ORDER;
		return NULL;
	}
	return unsupported;
}

static const char *
read_shape(Cursor *cursor, NpyArray *out)
{
	out->axes = 0;
	if (!take(cursor, "("))
		return malformed;
	while (!take(cursor, ")"))
	{
		const char *start = cursor->next;
		int64_t length = 0;

		for (; cursor->next < cursor->end && *cursor->next >= '0' && *cursor->next <= '9';
			 cursor->next++)
		{
			length = length * 10 + (*cursor->next - '0');
			if (length > INT_MAX)
				return "Its shape is too large.";
		}
		if (cursor->next == start)
			return malformed;
		if (out->axes == NPY_MAX_AXES)
			return "It has more than 3 axes.";
		out->shape[out->axes++] = (int) length;
		take(cursor, ",");
	}
	return out->axes == 0 ? "It holds a scalar." : NULL;
}

static const char *
read_order(Cursor *cursor, NpyArray *out)
{
	out->fortran_order = take(cursor, "True");
	return out->fortran_order || take(cursor, "False") ? NULL : malformed;
}

static const char *
read_header(Cursor *cursor, NpyArray *out)
{
	if (!take(cursor, "{"))
		return malformed;
	while (!take(cursor, "}"))
	{
		const char *problem = malformed;

		if (take(cursor, "'descr':"))
			problem = read_type(cursor, out);
		else if (take(cursor, "'fortran_order':"))
			problem = read_order(cursor, out);
		else if (take(cursor, "'shape':"))
			problem = read_shape(cursor, out);
		if (problem != NULL)
			return problem;
		take(cursor, ",");
	}
	return out->width == 0 || out->axes == 0 ? malformed : NULL;
}

const char *
npy_parse(const char *file, size_t size, NpyArray *out)
{
	const unsigned char *version = (const unsigned char *) file + MAGIC_SIZE;
	size_t prefix = MAGIC_SIZE + 2;
	size_t header_size = 0;
	size_t length_bytes;
	double data_size;
	const char *problem;

	if (size < prefix + 4 || memcmp(file, MAGIC, MAGIC_SIZE) != 0)
		return "It does not start as a .npy file does.";
	if (version[0] < 1 || version[0] > 3)
		return "Its format version is not 1, 2 or 3.";

	length_bytes = version[0] == 1 ? 2 : 4;
	for (size_t i = 0; i < length_bytes; i++)
		header_size |= (size_t) (unsigned char) file[prefix + i] << (8 * i);
	prefix += length_bytes;
	if (header_size > size - prefix)
		return "Its header is cut short.";

	*out = (NpyArray){.data = file + prefix + header_size, .size = size - prefix - header_size};
	problem = read_header(&(Cursor){file + prefix, out->data}, out);
	if (problem != NULL)
		return problem;

	/* A double cannot overflow here, and is exact for any size that could match. */
	data_size = out->width;
	for (int i = 0; i < out->axes; i++)
		data_size *= out->shape[i];
	if (data_size != (double) out->size)
		return "Its length does not match its shape.";
	return NULL;
}

/* The width is a constant in each call, so that an element moves in one instruction. */
static inline void
copy_elements(const NpyArray *array, const size_t width, char *out)
{
	size_t lengths[NPY_MAX_AXES] = {1, 1, 1};
	size_t steps[NPY_MAX_AXES] = {0};
	size_t step = width;

	for (int i = 0; i < array->axes; i++)
	{
		int axis = array->fortran_order ? i : array->axes - 1 - i;

		lengths[axis] = array->shape[axis];
		steps[axis] = step;
		step *= lengths[axis];
	}
	for (size_t i = 0; i < lengths[0]; i++)
		for (size_t j = 0; j < lengths[1]; j++)
			for (size_t k = 0; k < lengths[2]; k++, out += width)
			{
				const char *element = array->data + i * steps[0] + j * steps[1] + k * steps[2];

				memcpy(out, element, width);
				for (size_t byte = 0; array->swapped && byte < width; byte++)
					out[byte] = element[width - 1 - byte];
			}
}

void
npy_copy(const NpyArray *array, char *out)
{
	if (array->size == 0)
		return;
	if (!array->fortran_order && !array->swapped)
		memcpy(out, array->data, array->size);
	else if (array->width == sizeof(float))
		copy_elements(array, sizeof(float), out);
	else
		copy_elements(array, array->width, out);
}
