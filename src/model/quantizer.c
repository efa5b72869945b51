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

/* How far the part of a decoded vector that is off its direction moves a product with another. */
static float
measure_error(const Quantizer *coder, const float *directions, int count)
{
	const Kernels *kernel = kernels();
	int dims = coder->dims;
	uint8 *code = palloc(coder->code_bytes);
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
		coder->ops->encode(coder, direction, code, decoded, scratch);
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
	Quantizer *coder = palloc0(sizeof(Quantizer));

	coder->kind = kind;
	coder->ops = kinds[kind].ops;
	coder->dims = dims;
	if (coder->ops->words > 0)
		codebook_train(coder, directions, count, subvectors, width);
	coder->ops->prepare(coder);
	coder->error = measure_error(coder, directions, count);
	return coder;
}

static Size
starts_bytes(const Quantizer *coder)
{
	return sizeof(int32) * (coder->subvectors + 2);
}

static Size
codebook_bytes(const Quantizer *coder)
{
	return sizeof(float) * coder->dims * coder->ops->words;
}

void
quantizer_save(const Quantizer *coder, StringInfo blob)
{
	blob_put(blob, &coder->error, sizeof(coder->error));
	if (coder->ops->words == 0)
		return;
	blob_put(blob, &coder->subvectors, sizeof(int32));
	blob_put(blob, coder->starts, starts_bytes(coder));
	blob_put(blob, coder->codebook, codebook_bytes(coder));
}

static bool
starts_are_sound(const Quantizer *coder)
{
	for (int s = 0; s < coder->subvectors; s++)
		if (coder->starts[s] >= coder->starts[s + 1])
			return false;
	return coder->starts[0] == 0 && coder->starts[coder->subvectors] == coder->dims &&
		   coder->starts[coder->subvectors + 1] == coder->dims;
}

Quantizer *
quantizer_load(BlobReader *reader, QuantizerKind kind, int dims)
{
	Quantizer *coder = palloc0(sizeof(Quantizer));

	coder->kind = kind;
	coder->ops = (Size) kind < lengthof(kinds) ? kinds[kind].ops : NULL;
	coder->dims = dims;
	reader->damaged |= coder->ops == NULL;
	blob_get(reader, &coder->error, sizeof(coder->error));
	if (!reader->damaged && coder->ops->words > 0)
	{
		blob_get(reader, &coder->subvectors, sizeof(int32));
		reader->damaged |= coder->subvectors < 1 || coder->subvectors > dims;
		coder->starts = blob_get_copy(reader, starts_bytes(coder));
		coder->codebook = blob_get_copy(reader, codebook_bytes(coder));
		reader->damaged = reader->damaged || !starts_are_sound(coder);
	}
	if (!reader->damaged)
		coder->ops->prepare(coder);
	return coder;
}
