/*
 * codes.c
 *	  Turning rows into codes, and laying codes out in blocks.
 *
 * A row's code is its bias, its scale and the quantizer's bytes.  A block is a
 * RowTerms, then byte 0 of every row, byte 1 of every row, and so on.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "port/pg_bitutils.h"

#include "model/codes.h"

StaticAssertDecl(BLOCK_ROWS == KERNEL_ROWS, "a block is what a kernel scans");
StaticAssertDecl(sizeof(RowTerms) == (Size) BLOCK_ROWS * TERMS_BYTES, "RowTerms is stored");

#define ENCODE_BATCH 128

/* The least cosine counted between a residual and its code, so that a bad code is not magnified. */
#define LEAST_COSINE 0.2f

/* A tail is taken to follow its head up to so many times the head's square.  A judgement. */
#define LONGEST_FOLLOWING_TAIL 1.5f

typedef struct Workspace
{
	float *centroid;
	float *decoded;
	void *scratch;
} Workspace;

Residual
codes_residual(float head, float tail)
{
	float following = fminf(tail, LONGEST_FOLLOWING_TAIL * head * head);

	return (Residual){following > 0 ? head + following / head : head,
					  head * head + following - 2 * (tail - following)};
}

double
codes_direction(const Model *model, float *row, int list, float *centroid)
{
	coarse_centroid(model->coarse, list, centroid);
	kernels()->shift_and_scale(row, centroid, 1, model->coded_dims, row);
	return normalize_vector(row, model->coded_dims, row);
}

static void
encode_direction(const Model *model, const float *direction, Residual residual,
				 const Workspace *work, uint8 *code)
{
	const Kernels *kernel = kernels();
	float *terms = memset(code, 0, model->code_bytes);
	int dims = model->coded_dims;
	float along;

	model->codec->ops->encode(model->codec, direction, code + TERMS_BYTES, work->decoded,
							  work->scratch);
	along = LEAST_COSINE * sqrtf(kernel->dot_sum(work->decoded, work->decoded, dims));
	along = fmaxf(along, kernel->dot_sum(direction, work->decoded, dims));
	terms[1] = residual.length / fmaxf(along, 1e-3f);
	if (!pretransform_is_ip(model->transform))
		terms[0] =
			residual.square + 2 * terms[1] * kernel->dot_sum(work->centroid, work->decoded, dims);
}

double
model_encode(const Model *model, const float *rows, int count, int32 *lists, uint8 *codes,
			 float *errors)
{
	Size dims = model->dims;
	double squares = 0;
	Workspace work;
	float *transformed;

	if (!model->trained)
	{
		memset(lists, 0, sizeof(int32) * count);
		return 0;
	}
	work.centroid = palloc(sizeof(float) * dims * (2 + Min(count, ENCODE_BATCH)));
	work.decoded = work.centroid + dims;
	work.scratch = palloc(quantizer_scratch_bytes(model->dims));
	transformed = work.decoded + dims;
	for (int first = 0; first < count; first += ENCODE_BATCH)
	{
		int part = Min(ENCODE_BATCH, count - first);
		bool estimable[ENCODE_BATCH];
		float tails[ENCODE_BATCH];

		for (int i = 0; i < part; i++)
			estimable[i] = pretransform_row(model->transform, rows + (first + i) * dims,
											transformed + i * dims);
		model_reduce(model, transformed, part, tails);
		coarse_assign(model->coarse, transformed, part, lists + first);
		for (int i = 0; i < part; i++)
		{
			float *row = transformed + (Size) i * model->coded_dims;
			double length = codes_direction(model, row, lists[first + i], work.centroid);
			uint8 *code;

			CHECK_FOR_INTERRUPTS();
			squares += length * length + tails[i];
			if (errors != NULL)
				errors[first + i] = (float) (length * length + tails[i]);
			if (model->codec == NULL)
				continue;
			code = codes + (Size) (first + i) * model->code_bytes;
			encode_direction(model, row, codes_residual((float) length, tails[i]), &work, code);

			/* A row too far out to estimate gets the lowest bias, so it is always reranked. */
			if (!estimable[i])
				*(float *) code = -INFINITY;
		}
	}
	pfree(work.centroid);
	pfree(work.scratch);
	return squares;
}

void
codes_encode_block(const Model *model, float *centre, float *rows, const float *tails, uint32 slots,
				   uint8 *block)
{
	Size dims = model->coded_dims;
	Workspace work = {centre, palloc(sizeof(float) * dims + model->code_bytes),
					  palloc(quantizer_scratch_bytes(model->dims))};
	uint8 *code = (uint8 *) (work.decoded + dims);

	for (; slots != 0; slots &= slots - 1)
	{
		int slot = pg_rightmost_one_pos32(slots);
		float *row = rows + slot * dims;
		float length;

		kernels()->shift_and_scale(row, centre, 1, model->coded_dims, row);
		length = (float) normalize_vector(row, model->coded_dims, row);
		encode_direction(model, row, codes_residual(length, tails[slot]), &work, code);
		model_pack(model, code, block, slot);
	}
	pfree(work.decoded);
	pfree(work.scratch);
}

static Size
column_of(const Model *model, int slot)
{
	return sizeof(RowTerms) + (model->codec->ops->expand ? slot : lookup_position(slot));
}

void
model_pack(const Model *model, const uint8 *code, uint8 *block, int slot)
{
	RowTerms *terms = (RowTerms *) block;
	int bytes = model->code_bytes - TERMS_BYTES;

	Assert(slot >= 0 && slot < BLOCK_ROWS);
	if (model->codec == NULL)
		return;
	memcpy(&terms->bias[slot], code, sizeof(float));
	memcpy(&terms->scale[slot], code + sizeof(float), sizeof(float));
	block += column_of(model, slot);
	for (int i = 0; i < bytes; i++, block += BLOCK_ROWS)
		*block = code[TERMS_BYTES + i];
}

void
model_unpack(const Model *model, const uint8 *block, int slot, uint8 *code)
{
	const RowTerms *terms = (const RowTerms *) block;
	int bytes = model->code_bytes - TERMS_BYTES;

	if (model->codec == NULL)
		return;
	memcpy(code, &terms->bias[slot], sizeof(float));
	memcpy(code + sizeof(float), &terms->scale[slot], sizeof(float));
	block += column_of(model, slot);
	for (int i = 0; i < bytes; i++, block += BLOCK_ROWS)
		code[TERMS_BYTES + i] = *block;
}
