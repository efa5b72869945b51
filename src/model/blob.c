/*
 * blob.c
 *	  The stored form of a model or a calibration.
 */
#include "postgres.h"

#include "port/pg_crc32c.h"

#include "model/blob.h"

uint32
checksum_of(const char *bytes, Size size)
{
	pg_crc32c crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, bytes, size);
	FIN_CRC32C(crc);
	return crc;
}

void
blob_put(StringInfo blob, const void *bytes, Size size)
{
	appendBinaryStringInfo(blob, bytes, (int) size);
}

char *
blob_seal(StringInfo blob, Size *size)
{
	pg_crc32c crc = checksum_of(blob->data, blob->len);

	blob_put(blob, &crc, sizeof(crc));
	*size = blob->len;
	return blob->data;
}

BlobReader
blob_open(const char *bytes, Size size)
{
	BlobReader reader = {.at = bytes, .damaged = true};
	pg_crc32c crc;

	if (size >= sizeof(crc))
	{
		reader.left = size - sizeof(crc);
		memcpy(&crc, bytes + reader.left, sizeof(crc));
		reader.damaged = !EQ_CRC32C(crc, checksum_of(bytes, reader.left));
	}
	return reader;
}

void
blob_get(BlobReader *reader, void *out, Size size)
{
	reader->damaged |= size > reader->left;
	if (reader->damaged)
	{
		memset(out, 0, size);
		return;
	}
	memcpy(out, reader->at, size);
	reader->at += size;
	reader->left -= size;
}

void *
blob_get_copy(BlobReader *reader, Size size)
{
	void *copy;

	reader->damaged |= size > reader->left;
	if (reader->damaged)
		return NULL;
	copy = palloc_cache_aligned(size);
	blob_get(reader, copy, size);
	return copy;
}

void *
blob_get_view(BlobReader *reader, Size size)
{
	const char *start = reader->at;

	if (!reader->lasting || reader->damaged || size > reader->left ||
		(uintptr_t) start % CACHE_LINE != 0)
		return blob_get_copy(reader, size);
	reader->at += size;
	reader->left -= size;
	return unconstify(char *, start);
}
