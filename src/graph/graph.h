/*
 * graph.h
 *	  A generation's graph as it is stored: see "The graph" in docs/storage.md.
 *
 * The nodes are the entries that the lists had when the links were made.  A few nodes that lie
 * together share a block, their home, which has the codes of their neighbours.  So one step of a
 * walk reads one block, and scores it as a list's block is scored.
 *
 * The functions that return bool return false if the reader is stale.
 */
#ifndef BATCHIVF_GRAPH_H
#define BATCHIVF_GRAPH_H

#include "miscadmin.h"

#include "model/operating_point.h"
#include "storage/reader.h"

/* A node's home, list and place in that list, from high bits to low. */
typedef uint64 Link;

#define LINK_PLACE_BITS 16
#define LINK_LIST_BITS 20
#define LINK_NODE_BITS (LINK_LIST_BITS + LINK_PLACE_BITS)

/* A list's entries from this place on are not linked. */
#define MOST_LINKED_IN_A_LIST ((1U << LINK_PLACE_BITS) - 1)
#define NO_HOME ((1U << (64 - LINK_NODE_BITS)) - 1)
#define NO_LINK PG_UINT64_MAX

StaticAssertDecl(MAX_LISTS <= 1 << LINK_LIST_BITS, "a list's number must fit in a Link");

static inline Link
link_make(uint32 home, uint32 list, uint32 place)
{
	return (Link) home << LINK_NODE_BITS | (Link) list << LINK_PLACE_BITS | place;
}

static inline uint32
link_home(Link link)
{
	return (uint32) (link >> LINK_NODE_BITS);
}

static inline VectorRef
link_vector(Link link)
{
	return vector_ref(0, (uint32) (link >> LINK_PLACE_BITS) % (1U << LINK_LIST_BITS),
					  link % (1U << LINK_PLACE_BITS));
}

/*
 * What follows a block's codes.  They are of the rows' residuals from the block's anchor, which
 * is the rows' mean, rounded to bytes.
 */
typedef struct BlockLinks
{
	Link links[BLOCK_ROWS];
	uint32 used;	/* a bit for each slot */
	uint32 members; /* those of the nodes whose home this is */
	float unit;
	float square; /* the anchor's squared length */
	int8 anchor[FLEXIBLE_ARRAY_MEMBER];
} BlockLinks;

StaticAssertDecl(sizeof(BlockLinks) == 272, "BlockLinks is on disk");

static inline Size
graph_block_bytes(const Model *model)
{
	return (Size) BLOCK_ROWS * model->code_bytes + sizeof(BlockLinks) +
		   TYPEALIGN(16, model->coded_dims);
}

static inline BlockLinks *
graph_block_links(const Model *model, const uint8 *block)
{
	return (BlockLinks *) (block + (Size) BLOCK_ROWS * model->code_bytes);
}

/* The run has each list's first node and then the number of nodes, each node's home, the blocks. */
static inline uint64
graph_homes_start(uint32 lists)
{
	return sizeof(uint32) * (lists + UINT64CONST(1));
}

static inline uint64
graph_homes_end(uint32 lists, uint32 nodes)
{
	return graph_homes_start(lists) + sizeof(uint32) * (uint64) nodes;
}

/* Blocks start with a page, and none spans two if that leaves at most an eighth of each empty. */
typedef struct BlockLayout
{
	uint64 start;
	Size bytes;
	uint32 together; /* so many blocks lie end to end, */
	Size stride;	 /* in each stretch of this length */
} BlockLayout;

static inline BlockLayout
graph_block_layout(const Model *model, uint32 nodes, uint64 stream_start)
{
	Size bytes = graph_block_bytes(model);
	uint64 pages_before = stream_pages_for(stream_start + graph_homes_end(model->lists, nodes));
	bool by_pages = PAYLOAD_BYTES % bytes <= PAYLOAD_BYTES / 8;

	return (BlockLayout){pages_before * PAYLOAD_BYTES - stream_start, bytes,
						 by_pages ? PAYLOAD_BYTES / bytes : 1, by_pages ? PAYLOAD_BYTES : bytes};
}

static inline uint64
graph_block_position(const BlockLayout *layout, uint32 home)
{
	return layout->start + (uint64) (home / layout->together) * layout->stride +
		   home % layout->together * layout->bytes;
}

/* What a block takes of the run, with its share of the padding. */
static inline double
graph_block_room(const Model *model)
{
	BlockLayout layout = graph_block_layout(model, 0, 0);

	return (double) layout.stride / layout.together;
}

/* Walks are calibrated for the first so many of calibrated_ks. */
#define WALK_KS 5

/* How far a walk must go for some k and recall. */
typedef struct WalkPoint
{
	float reach;	/* see walk.h; negative if no walk was seen to give the recall */
	float cost;		/* as a share of that of probing lists for it */
	float usual;	/* the median of the held-out rows' k-th keys */
	float spread;	/* from there to their ninth decile */
	float doubling; /* the reach that usually holds twice as many rows */
} WalkPoint;

/* A batch shares its lists and not its steps, so it gains only from walks that cost under this. */
#define DEAREST_WALK 0.5

typedef struct WalkTable
{
	WalkPoint points[WALK_KS][CALIBRATED_RECALLS];
} WalkTable;

StaticAssertDecl(sizeof(WalkTable) == 800, "WalkTable is on disk");

typedef struct Graph
{
	Reader *reader;
	Store *store;
	const Model *model;
	const GraphData *data;
	Stream stream;
	BlockLayout blocks;
} Graph;

/* Would a graph of so many pages stay in shared buffers, beside the vectors that are reranked? */
static inline bool
graph_fits_in_buffers(double pages)
{
	return pages <= NBuffers / 2.0;
}

/* A list's nodes are its first entries. */
typedef struct ListNodes
{
	uint32 first;
	uint32 count;
} ListNodes;

/* Open the graph of the first generation, which has one. */
extern bool graph_open(Reader *reader, Graph *graph);

/* The calibration for a search.  It has a negative reach if there is none. */
extern WalkPoint graph_point_for(const Graph *graph, int64 k, double recall);

extern bool graph_list_nodes(const Graph *graph, uint32 list, ListNodes *nodes);
extern bool graph_read_homes(const Graph *graph, uint32 first_node, uint32 count, uint32 *homes);

extern bool graph_read_block(const Graph *graph, uint32 home, uint8 *block);

/* Open a node's list, so that its vector can be read. */
extern bool graph_open_node(const Graph *graph, VectorRef node);

/* The row ids of nodes, from their lists.  That of a dead one is invalid. */
extern bool graph_read_rows(const Graph *graph, const VectorRef *nodes, int count,
							ItemPointerData *rows);

/*
 * Nodes keep their places only while their graph lasts.  So whoever has used its links calls this
 * afterwards, which makes the reader stale if the graph is gone.
 */
extern bool graph_is_current(const Graph *graph);

/* graph_check.c: read all of a generation's graph, and raise an error if it names what is not
 * there. */
extern void graph_check(Generation *generation, const Model *model);

#endif
