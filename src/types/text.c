/*
 * text.c
 *	  The parser of queries written as text.
 *
 * One grammar covers every spelling.  A list is items between {} or [].  An
 * item is a list, a number or NULL, and may stand in double quotes, as the
 * vectors of a vector[] do.  Array bounds before the outer list are ignored.
 * For a column of bits, a vector may also be a string of them.
 */
#include "types/text.h"

#include <errno.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define SPACES " \t\n\r\v\f"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define MAX_MANTISSA_DIGITS 19 /* fit 64 bits */
#define MAX_EXACT_POWER 22	   /* of ten, in a double */

/* What has been read of one query. */
typedef struct Tally
{
	float *values;
	size_t numbers;
	bool has_null;
	TextQuery shape;
} Tally;

static bool
is_digit(char c)
{
	return c >= '0' && c <= '9';
}

/* Append a run of digits to *mantissa, which may wrap; count those after any leading zeros. */
static const char *
read_digits(const char *p, uint64_t *mantissa, size_t *significant)
{
	for (; is_digit(*p); p++)
	{
		*mantissa = *mantissa * 10 + (uint64_t) (*p - '0');
		*significant += *significant > 0 || *p != '0';
	}
	return p;
}

/*
 * Read an unsigned decimal to within two units in a double's last place, or
 * return NULL if it is not of the plain kind.
 */
static const char *
read_plain_decimal(const char *p, double *value)
{
	static const double powers[MAX_EXACT_POWER + 1] = {
		1e0,  1e1,	1e2,  1e3,	1e4,  1e5,	1e6,  1e7,	1e8,  1e9,	1e10, 1e11,
		1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
	uint64_t mantissa = 0;
	size_t significant = 0;
	ptrdiff_t exponent = 0;

	if (!is_digit(*p))
		return NULL;
	p = read_digits(p, &mantissa, &significant);
	if (*p == '.')
	{
		const char *fraction = p + 1;

		p = read_digits(fraction, &mantissa, &significant);
		exponent = fraction - p;
	}
	if (*p == 'e' || *p == 'E')
	{
		const char *digits = p + 1 + (p[1] == '-' || p[1] == '+');
		bool negative = p[1] == '-';
		uint64_t power = 0;
		size_t length = 0;

		p = read_digits(digits, &power, &length);
		if (p == digits || length > 2)
			return NULL;
		exponent += negative ? -(ptrdiff_t) power : (ptrdiff_t) power;
	}
	if (*p == 'x' || *p == 'X' || significant > MAX_MANTISSA_DIGITS ||
		exponent < -MAX_EXACT_POWER || exponent > MAX_EXACT_POWER)
		return NULL;

	*value =
		exponent < 0 ? (double) mantissa / powers[-exponent] : (double) mantissa * powers[exponent];
	return p;
}

/* Is a parsed double so near halfway between two floats that its error could decide which? */
static bool
near_float_midpoint(double value)
{
	const uint64_t half = UINT64_C(1) << 28; /* a double has 29 more bits than a float */
	uint64_t bits;

	memcpy(&bits, &value, sizeof(bits));
	bits &= 2 * half - 1;
	return bits >= half - 4 && bits <= half + 4;
}

float
text_to_float(const char *text, const char **end)
{
	double magnitude;
	char *rest;
	float value;

	*end = read_plain_decimal(text + (*text == '-'), &magnitude);
	if (*end != NULL && magnitude < 1e38 && !near_float_midpoint(magnitude))
		return (float) (*text == '-' ? -magnitude : magnitude);

	value = strtof(text, &rest);
	*end = rest;
	return value;
}

static bool
fail(TextReader *reader, Fault fault)
{
	reader->fault = fault;
	return false;
}

static bool
fail_syntax(TextReader *reader, const char *expected)
{
	reader->expected = expected;
	return fail(reader, FAULT_SYNTAX);
}

/* Skip spaces, and then the given character if it is there. */
static bool
take(TextReader *reader, char c)
{
	while (*reader->next == ' ' || (*reader->next >= '\t' && *reader->next <= '\r'))
		reader->next++;
	if (*reader->next != c)
		return false;
	reader->next += c != '\0';
	return true;
}

static bool
at_null(const char *p)
{
	return (*p == 'n' || *p == 'N') && strncasecmp(p, "null", 4) == 0;
}

/* Skip an opening bracket and return its mate, or return 0. */
static char
take_opener(TextReader *reader)
{
	if (take(reader, '{'))
		return '}';
	return take(reader, '[') ? ']' : '\0';
}

static bool
take_closer(TextReader *reader, char closer)
{
	return take(reader, closer) ||
		   fail_syntax(reader, closer == '}' ? "\",\" or \"}\"" : "\",\" or \"]\"");
}

static bool
read_number(TextReader *reader, Tally *tally)
{
	const char *end;
	float value;

	errno = 0;
	value = text_to_float(reader->next, &end);
	if (end == reader->next)
		return fail_syntax(reader, "a number");
	if (isnan(value))
		return fail(reader, FAULT_NAN);
	if (isinf(value))
		return fail(reader, errno == ERANGE ? FAULT_REAL_RANGE : FAULT_INFINITY);
	tally->values[tally->numbers++] = value;
	reader->next = end;
	return true;
}

static bool
count_vector(TextReader *reader, Tally *tally, int dims)
{
	if (tally->shape.count > 0 && dims != tally->shape.dims)
		return fail(reader, FAULT_RAGGED);
	tally->shape.dims = dims;
	tally->shape.count++;
	return true;
}

static bool
read_bit_string(TextReader *reader, Tally *tally)
{
	size_t length = strspn(reader->next, "01");

	if (length == 0)
		return fail_syntax(reader, "a string of 0 and 1");
	if (length > MAX_DIMENSIONS)
		return fail(reader, FAULT_TOO_LONG);
	for (size_t i = 0; i < length; i++)
		tally->values[tally->numbers + i] = (float) (reader->next[i] - '0');
	tally->numbers += length;
	reader->next += length;
	return count_vector(reader, tally, (int) length);
}

static bool read_item(TextReader *reader, int depth, Tally *tally);

/* NOLINTBEGIN(misc-no-recursion): at most two lists deep */
static bool
read_list(TextReader *reader, int depth, Tally *tally)
{
	char closer = take_opener(reader);
	int length = 0;

	if (closer == '\0')
		return fail_syntax(reader, "\"{\" or \"[\"");
	if (take(reader, closer))
		return fail(reader, FAULT_EMPTY);
	do
	{
		if (!read_item(reader, depth - 1, tally))
			return false;
		if (++length > MAX_DIMENSIONS && depth == 1)
			return fail(reader, FAULT_TOO_LONG);
	} while (take(reader, ','));

	return take_closer(reader, closer) && (depth > 1 || count_vector(reader, tally, length));
}

/* Read NULL, or a number (depth 0), a vector (1) or a list of vectors (2). */
static bool
read_item(TextReader *reader, int depth, Tally *tally)
{
	bool quoted = take(reader, '"');

	if (at_null(reader->next))
	{
		reader->next += 4;
		tally->has_null = true;
	}
	else if (!(reader->bit_strings ? read_bit_string(reader, tally)
			   : depth == 0		   ? read_number(reader, tally)
								   : read_list(reader, depth, tally)))
		return false;

	return !quoted || take(reader, '"') || fail_syntax(reader, "a closing quote");
}
/* NOLINTEND(misc-no-recursion) */

/* Find the first number, and how many lists enclose it; if there is none, the deepest nesting. */
static const char *
find_first_number(const char *p, int *enclosing)
{
	int depth = 0;
	int deepest = 0;

	for (; *p != '\0'; p++)
	{
		if (*p == '{' || *p == '[')
			depth++;
		else if (*p == '}' || *p == ']')
			depth--;
		else if (at_null(p))
			p += 3;
		else if (strchr(SPACES ",\"", *p) == NULL)
			break;
		if (depth > deepest)
			deepest = depth;
	}
	*enclosing = *p != '\0' ? depth : deepest;
	return p;
}

/* Skip a prefix such as "[0:1][1:3]=". */
static const char *
skip_bounds(const char *text)
{
	size_t length = strspn(text, SPACES "[]:+-0123456789");

	return text[length] == '=' && memchr(text, ':', length) != NULL ? text + length + 1 : text;
}

static bool
finish(TextReader *reader)
{
	reader->done = true;
	return take(reader, '\0') || fail_syntax(reader, "the end of the text");
}

/* A number and what parts it from the next take at least two characters. */
size_t
text_max_numbers(const TextReader *reader)
{
	return strlen(reader->next) / (reader->bit_strings ? 1 : 2) + 1;
}

/* Returns the first number. */
static const char *
start_text(TextReader *reader, const char *text)
{
	if (strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
		text += strlen(BYTE_ORDER_MARK);
	*reader = (TextReader){.next = skip_bounds(text), .query_depth = 1};
	return find_first_number(reader->next, &reader->depth);
}

static void
enter_batch(TextReader *reader)
{
	TextReader probe;
	char closer;

	/* An empty outer list is a batch of no queries, not a vector of no elements. */
	probe = *reader;
	closer = take_opener(&probe);
	if (closer != '\0' && take(&probe, closer))
	{
		*reader = probe;
		finish(reader);
	}
	else if (reader->depth > reader->query_depth)
		reader->closer = take_opener(reader);
}

void
text_open(TextReader *reader, const char *text, bool multivector)
{
	start_text(reader, text);
	reader->query_depth += multivector && reader->depth > 1;
	enter_batch(reader);
}

/* In a list, "1" and "101" are numbers, a bit and a byte, unless the column has that many bits. */
void
text_open_bits(TextReader *reader, const char *text, int dims)
{
	const char *first = start_text(reader, text);
	size_t length = strspn(first, "01");

	reader->bit_strings =
		reader->depth == 0 || (reader->depth == 1 && length > 0 &&
							   (length == (size_t) dims || length > (dims > 0 ? 3 : 1)));
	reader->depth += reader->bit_strings;
	enter_batch(reader);
}

bool
text_next(TextReader *reader, float *values, TextQuery *query)
{
	Tally tally = {0};

	tally.values = values;
	if (reader->done || !read_item(reader, reader->query_depth, &tally))
		return false;
	if (tally.has_null && tally.numbers > 0)
		return fail(reader, FAULT_NULL);
	*query = tally.has_null ? (TextQuery){0} : tally.shape;

	if (reader->closer == '\0')
		return finish(reader);
	return take(reader, ',') || (take_closer(reader, reader->closer) && finish(reader));
}
