/*
 * format.h
 *	  Everything that is written to disk.  docs/storage.md explains it.
 *
 * Every released version must stay readable.  Version 1 differs only in its
 * metapage, which lacks the later fields of Meta and GenerationData.  An addition
 * takes a feature bit and some of the reserved bytes, which are zero until then.
 */
#ifndef BATCHIVF_FORMAT_H
#define BATCHIVF_FORMAT_H

#include "storage/bufpage.h"
#include "storage/itemptr.h"

#include "types/columns.h"

#define FORMAT_MAGIC 0xBA7C41F5U
#define FORMAT_VERSION 2

/* A library refuses an index that has a feature which it does not know. */
#define FEATURE_KEYS 0x01
#define FEATURE_INCLUDED 0x02
#define FEATURE_BITS 0x100
#define FEATURE_L1 0x200
#define KNOWN_FEATURES (FEATURE_KEYS | FEATURE_INCLUDED | FEATURE_BITS | FEATURE_L1)

#define META_BLOCK 0
#define UNRANKED_BLOCK 1
#define UNRANKED_STAMP 1

typedef enum PageKind
{
	PAGE_META = 1,
	PAGE_FREE_LIST = 2,
	PAGE_DIRECTORY = 3,
	PAGE_BLOB = 4,
	PAGE_PACKED = 5,
	PAGE_RECORDS = 6,
	PAGE_VECTORS = 7,
	PAGE_LINKS = 8
} PageKind;

/* The start of every page.  The payload follows, and ends at pd_lower. */
typedef struct PageHead
{
	char standard[SizeOfPageHeaderData];
	uint32 checksum; /* CRC-32C of what follows, up to pd_lower */
	uint32 kind;
	uint64 stamp;	  /* names the stream; never used twice */
	uint32 sequence;  /* the page's place in the stream */
	BlockNumber next; /* only in a pending list's records */
	char reserved[16];
} PageHead;

#define PAYLOAD_ALIGN 64
#define PAYLOAD_BYTES ((Size) BLCKSZ - sizeof(PageHead))

/*
 * A run: a stream whose length is known when it is written.  It starts with the
 * block numbers of all its pages, padded to PAYLOAD_ALIGN.
 */
typedef struct RunRef
{
	uint64 stamp;
	BlockNumber first;
	uint32 extent; /* the number of pages, 0 for no run, plus the flags below */
} RunRef;

/* Without this flag the pages are consecutive, and their numbers need not be read. */
#define RUN_SCATTERED 0x80000000U

/* Since version 2: a list's run has a VectorAddress in place of each vector. */
#define RUN_ADDRESSED 0x40000000U

#define MAX_RUN_PAGES (RUN_ADDRESSED - 1)

/* Where a vector has stayed since it was written, in a run or pending list that is otherwise gone.
 */
typedef struct VectorAddress
{
	uint64 stamp;
	uint32 sequence; /* of its first page */
	uint16 offset;	 /* in that page's payload */
	uint16 kind;
	BlockNumber blocks[FLEXIBLE_ARRAY_MEMBER]; /* as in a PendingRecord, padded to 8 bytes */
} VectorAddress;

/* The entries added to a list since it was packed: a stream of records and one of vectors. */
typedef struct PendingList
{
	uint64 stamp;
	uint32 count; /* what lies beyond this many entries means nothing */
	BlockNumber head;
	BlockNumber tail;
	BlockNumber vector_tail;
} PendingList;

/* An entry in a pending list.  Its code follows the block numbers, then its attributes. */
typedef struct PendingRecord
{
	ItemPointerData row;
	uint16 reserved;
	BlockNumber blocks[FLEXIBLE_ARRAY_MEMBER]; /* the pages of its vector */
} PendingRecord;

/* A list, in its generation's directory. */
typedef struct ListEntry
{
	RunRef packed; /* blocks of codes and row ids, each field of the attributes, then vectors */
	PendingList pending;
	uint32 packed_count;
	uint32 packed_dead; /* both counts of the dead are lower bounds */
	uint32 pending_dead;
	uint32 repacked;	 /* 0 until pending entries move to the run; under keys, 1 + how many did */
	float4 packed_drift; /* mean squared distance to the centroid, over that at training */
	float4 pending_drift;
} ListEntry;

/*
 * A generation's graph, or zeros.  It names entries by their lists and places, so while it lasts
 * no packed entry may move, not even a dead one.  graph/graph.h has the runs' contents.
 */
typedef struct GraphData
{
	RunRef links;
	RunRef calibration; /* none until it is measured */
	uint32 nodes;
	float4 dead;	  /* about what share of them */
	uint32 held_out;  /* the first so many blocks each have one member, which calibration uses */
	uint16 has_later; /* nonzero if any entry is not a node */
	uint16 forced;	  /* nonzero if it was made under graph = on */
} GraphData;

/* A model and its lists. */
typedef struct GenerationData
{
	RunRef directory;
	RunRef model;		/* none if untrained */
	RunRef calibration; /* none until it is measured */
	uint32 lists;
	uint32 code_bytes;
	uint32 vector_bytes; /* 0 if no vectors are stored */
	uint16 quantizer;
	uint16 building; /* nonzero while the packed runs do not count yet */
	float8 entries;	 /* an estimate */
	float8 changed;	 /* entries that repacking added or dropped since calibration */
	float8 rows_at_training;
	float8 entries_at_training;
	float8 error_at_training;
	float8 skew_at_training;

	/* Since version 2. */
	RunRef buckets; /* under keys: their ListEntries, then the fences' hashes, then their lists */
	uint32 bucket_count;
	uint32 calibration_queries; /* of the sample from batchivf_calibrate */
	int64 trained_at;			/* a timestamptz, or 0 */
	int64 calibrated_at;
	GraphData graph;
	float8 entries_at_regrouping; /* or at training, if that came last */
	uint64 regroupings;			  /* since training */
	uint64 reduced_dims;		  /* 0 unless its model has a reduced space */
	uint64 reserved[4];
} GenerationData;

/* The lists at UNRANKED_BLOCK, which hold only row ids. */
#define UNRANKED_NULLS 0
#define UNRANKED_ZEROS 1
#define UNRANKED_LISTS 2

/* The options as they were at the last build. */
typedef struct BuildOptions
{
	uint32 dimensions; /* 0 if the length is learned from the rows */
	uint32 lists;
	uint32 subvectors;
	uint16 quantizer;
	uint16 store_vectors;
} BuildOptions;

#define MAX_GENERATIONS 2

typedef struct Meta
{
	uint32 magic;
	uint32 version;
	uint64 epoch; /* rises before any page that a reader may know of is reused */
	BuildOptions options;
	uint16 metric;
	uint16 element_bytes; /* of a stored vector: 4; 2 for half precision; 0 for packed bits */
	uint32 dims;		  /* 0 while no length is known */
	BlockNumber free_head;
	uint32 free_left; /* how many of the block numbers on that page are still free */
	RunRef sample;	  /* the queries given to batchivf_calibrate */
	uint32 sample_dims;
	uint32 generation_count;
	GenerationData generations[MAX_GENERATIONS]; /* inserts go to the last */

	/* Since version 2. */
	uint32 features;
	ColumnSpec columns;
	uint64 reserved[10];
} Meta;

static inline uint32
meta_vector_bytes(const Meta *meta, uint32 dims)
{
	return meta->features & FEATURE_BITS ? (dims + 7) / 8 : dims * meta->element_bytes;
}

#define GENERATION_BYTES_V1 offsetof(GenerationData, buckets)
#define META_BYTES_V1 (offsetof(Meta, generations) + MAX_GENERATIONS * GENERATION_BYTES_V1)

/* A page of the free list, itself free once its block numbers are used up. */
typedef struct FreeList
{
	BlockNumber next;
	uint32 next_left;
	BlockNumber blocks[FLEXIBLE_ARRAY_MEMBER]; /* descending, taken from the end */
} FreeList;

#define FREE_LIST_CAPACITY ((PAYLOAD_BYTES - sizeof(FreeList)) / sizeof(BlockNumber))

StaticAssertDecl(sizeof(PageHead) == PAYLOAD_ALIGN, "PageHead is on disk");
StaticAssertDecl(sizeof(RunRef) == 16, "RunRef is on disk");
StaticAssertDecl(sizeof(VectorAddress) == 16, "VectorAddress is on disk");
StaticAssertDecl(sizeof(PendingList) == 24, "PendingList is on disk");
StaticAssertDecl(sizeof(PendingRecord) == 8, "PendingRecord is on disk");
StaticAssertDecl(sizeof(ListEntry) == PAYLOAD_ALIGN, "a ListEntry must not span pages");
StaticAssertDecl(sizeof(GenerationData) == 256, "GenerationData is on disk");
StaticAssertDecl(sizeof(BuildOptions) == 16, "BuildOptions is on disk");
StaticAssertDecl(sizeof(Meta) == 768, "Meta is on disk");
StaticAssertDecl(GENERATION_BYTES_V1 == 112 && META_BYTES_V1 == 296, "version 1 is released");
StaticAssertDecl(sizeof(FreeList) == 8, "FreeList is on disk");

#endif
