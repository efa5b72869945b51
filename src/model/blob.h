/*
 * blob.h
 *	  The stored form of a model or a calibration: fields in native byte
 *	  order, then a checksum.
 */
#ifndef BATCHIVF_BLOB_H
#define BATCHIVF_BLOB_H

#include "lib/stringinfo.h"

#include "model/alloc.h"

typedef struct BlobReader
{
	const char *at;
	Size left;
	bool damaged;
	bool lasting; /* the bytes outlive what is read from them */
} BlobReader;

/* CRC-32C, as blobs and pages use it. */
extern uint32 checksum_of(const char *bytes, Size size);

extern void blob_put(StringInfo blob, const void *bytes, Size size);
extern char *blob_seal(StringInfo blob, Size *size);

extern BlobReader blob_open(const char *bytes, Size size);

/* Past the end, these set "damaged", and give zeros or NULL. */
extern void blob_get(BlobReader *reader, void *out, Size size);
extern void *blob_get_copy(BlobReader *reader, Size size);

/* The same, but lasting bytes that start a cache line are not copied, and must not be changed. */
extern void *blob_get_view(BlobReader *reader, Size size);

#endif
