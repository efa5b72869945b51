/*
 * quantizer.c
 *	  What all quantizers share: training, measuring and storing one.
 */
#include "postgres.h"

#include <math.h>

#include "miscadmin.h"

#include "kernels/kernels.h"
#include "model/quantizer.h"

#define ROWS_TO_MEASURE 512

static const struct
{
	const char *name;
	const QuantizerOps *ops;
} kinds[] = {
	[QUANTIZER_AUTO] = {"auto", NULL},	 [QUANTIZER_FLAT] = {"flat", NULL},
	[QUANTIZER_SQ8] = {"sq8", &sq8_ops}, [QUANTIZER_PQ4] = {"pq4", &pq4_ops},
	[QUANTIZER_PQ8] = {"pq8", &pq8_ops}, [QUANTIZER_RABITQ] = {"rabitq", &rabitq_ops},
};

const char *
quantizer_name(QuantizerKind kind)
{
	return (Size) kind < lengthof(kinds) ? kinds[kind].name : "unknown";
}

/* The standard error of an estimated product, measured between pairs of training directions. */
static float
measure_error(const Quantizer *codec, const float *directions, int count)
{
	const Kernels *kernel = kernels();
	int dims = codec->dims;
	uint8 *code = palloc(codec->code_bytes);
	float *decoded = palloc(sizeof(float) * dims);
	void *scratch = palloc(quantizer_scratch_bytes(dims));
	double squares = 0;

	count = Min(count, ROWS_TO_MEASURE);
	for (Size i = 0; i < (Size) count; i++)
	{
		const float *direction = directions + i * dims;
		const float *other = directions + (i + 1) % count * dims;
		float along;

		CHECK_FOR_INTERRUPTS();
		codec->ops->encode(codec, direction, code, decoded, scratch);
		along = kernel->dot_sum(direction, decoded, dims) * kernel->dot_sum(direction, other, dims);
		squares += pow(kernel->dot_sum(other, decoded, dims) - along, 2);
	}
	pfree(code);
	pfree(decoded);
	pfree(scratch);

	/* The floor leaves a margin for later rows where the sample was coded perfectly. */
	return (float) fmax(sqrt(squares / count), 1e-3 / sqrt(dims));
}

Quantizer *
quantizer_train(QuantizerKind kind, const float *directions, int count, int dims, int subvectors,
				double width)
{
	Quantizer *codec = palloc(sizeof(Quantizer));

	*codec = (Quantizer){.kind = kind, .ops = kinds[kind].ops, .dims = dims};
	if (codec->ops->words > 0)
		codebook_train(codec, directions, count, subvectors, width);
	codec->ops->prepare(codec);
	codec->error = measure_error(codec, directions, count);
	return codec;
}

static Size
starts_bytes(const Quantizer *codec)
{
	return sizeof(int32) * (codec->subvectors + 2);
}

static Size
codebook_bytes(const Quantizer *codec)
{
	return sizeof(float) * codec->dims * codec->ops->words;
}

void
quantizer_save(const Quantizer *codec, StringInfo blob)
{
	blob_put(blob, &codec->error, sizeof(codec->error));
	if (codec->ops->words == 0)
		return;
	blob_put(blob, &codec->subvectors, sizeof(int32));
	blob_put(blob, codec->starts, starts_bytes(codec));
	blob_put(blob, codec->codebook, codebook_bytes(codec));
}

static bool
starts_are_sound(const Quantizer *codec)
{
	for (int s = 0; s < codec->subvectors; s++)
		if (codec->starts[s] >= codec->starts[s + 1])
			return false;
	return codec->starts[0] == 0 && codec->starts[codec->subvectors] == codec->dims &&
		   codec->starts[codec->subvectors + 1] == codec->dims;
}

Quantizer *
quantizer_load(BlobReader *reader, QuantizerKind kind, int dims)
{
	Quantizer *codec = palloc(sizeof(Quantizer));

	*codec = (Quantizer){.kind = kind, .dims = dims};
	codec->ops = (Size) kind < lengthof(kinds) ? kinds[kind].ops : NULL;
	reader->damaged |= codec->ops == NULL;
	blob_get(reader, &codec->error, sizeof(codec->error));
	if (!reader->damaged && codec->ops->words > 0)
	{
		blob_get(reader, &codec->subvectors, sizeof(int32));
		reader->damaged |= codec->subvectors < 1 || codec->subvectors > dims;
		codec->starts = blob_get_copy(reader, starts_bytes(codec));
		codec->codebook = blob_get_copy(reader, codebook_bytes(codec));
		reader->damaged = reader->damaged || !starts_are_sound(codec);
	}
	if (!reader->damaged)
		codec->ops->prepare(codec);
	return codec;
}
