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
#define NATIVE_ORDER '>'
#else
#define NATIVE_ORDER '<'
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
	static const char *const types[] = {"f2'", "f4'", "f8'", "i1'", "i2'", "i4'", "i8'", "u1'"};
	static const char *const unsupported =
		"Its elements must be float16, float32, float64, uint8 or signed integers.";
	char order;

	if (!take(cursor, "'") || cursor->next == cursor->end)
		return unsupported;
	order = *cursor->next++;
	for (size_t i = 0; i < sizeof(types) / sizeof(types[0]); i++)
	{
		if (!take(cursor, types[i]))
			continue;
		out->kind = types[i][0];
		out->width = types[i][1] - '0';
		if (out->width > 1 && order != NATIVE_ORDER)
			return "Its byte order is not the server's.";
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
read_order(Cursor *cursor)
{
	if (take(cursor, "True"))
		return "It is in Fortran order, not C order.";
	return take(cursor, "False") ? NULL : malformed;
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
			problem = read_order(cursor);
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

	*out = (NpyArray){.data = file + prefix + header_size};
	problem = read_header(&(Cursor){file + prefix, out->data}, out);
	if (problem != NULL)
		return problem;

	/* A double cannot overflow here, and is exact for any size that could match. */
	data_size = out->width;
	for (int i = 0; i < out->axes; i++)
		data_size *= out->shape[i];
	if (data_size != (double) (size - prefix - header_size))
		return "Its length does not match its shape.";
	return NULL;
}
