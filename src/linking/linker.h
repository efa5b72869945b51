/*
 * linker.h
 *	  What the steps of making a graph share.
 *
 * Nodes are numbered through the lists.  neighbors.c finds each one's nearest others, homes.c
 * chooses among those and groups the nodes, blocks.c writes each group's block, and trials.c
 * calibrates walks on the result.
 */
#ifndef BATCHIVF_LINKER_H
#define BATCHIVF_LINKER_H

#include "storage/fd.h"

#include "calibration/calibration.h"
#include "graph/graph.h"
#include "linking/linking.h"
#include "search/tasks.h"
#include "types/vectors.h"
#include "work/crew.h"

#define NO_NODE PG_UINT32_MAX

/* For each node: the nearest that are found, the most of them used, and the most links back. */
#define NEAREST_NODES 24
#define FORWARD_LINKS 16
#define BACKWARD_LINKS 8

/* Enough true neighbours for the largest k, beyond a query's siblings. */
#define TRUTH_DEPTH (100 + MOST_SIBLINGS + 4)

/* A query that walks are calibrated on, and its true neighbours without the hidden nodes. */
typedef struct TrialQuery
{
	uint32 node; /* NO_NODE for one of the user's */
	int count;
	int hidden_count;
	uint32 nodes[TRUTH_DEPTH];
	double distances[TRUTH_DEPTH];
	float squares[TRUTH_DEPTH]; /* from the node, as rows, after the pre-transform */
	Link hidden[TRUTH_DEPTH + 1];
} TrialQuery;

/* Workers get a copy.  The arrays come first, and NO_NODE pads those of nodes. */
typedef struct Linker
{
	uint32 *starts;		 /* each list's first node, then the number of nodes */
	uint32 *nearest;	 /* [node][NEAREST_NODES], nearest first */
	uint8 *forward;		 /* [node][FORWARD_LINKS]: positions in that, most useful first */
	uint32 *backward;	 /* [node][BACKWARD_LINKS]: nodes that link to it */
	uint32 *homes;		 /* [node] */
	uint32 *next_member; /* [node]: the next with the same home */
	uint32 *founders;	 /* [home]: its first member */
	uint8 *written;		 /* the blocks of one round */
	TrialQuery *queries; /* held-out nodes, then the user's */
	float *query_vectors;
	WalkTable *table;

	Oid index_id;
	uint32 lists;
	uint32 nodes;
	uint32 blocks;
	uint32 held_out;	/* as in GraphData */
	uint32 first_block; /* of the round */
	int probes;
	int node_queries;
	int query_count;
	int slices;	 /* of the queries */
	bool forced; /* as in GraphData */

	/* Each process's own. */
	Relation index;
	Crew *crew;
	Store *store;  /* the leader's; NULL in a worker */
	File vectors;  /* if the index stores none; else -1 */
	TaskList rows; /* then each node's row number, ascending, with the node for a query */

	/* The leader writes one round's blocks while the next are made. */
	RunWriter *writer;
	const uint8 *unwritten;
	uint32 first_unwritten;
	uint32 unwritten_count;
	BlockLayout layout;
} Linker;

#define LINKER_POINTERS 11
#define LINKER_BYTES_FOR_A_NODE                                                                    \
	(sizeof(uint32) * (NEAREST_NODES + BACKWARD_LINKS + 3) + FORWARD_LINKS)

/* nodes.c */

extern void *linker_begin_worker(Crew *crew, const void *argument);
extern void linker_end_worker(void *state);

#define LINKER_JOB(symbol, ...)                                                                    \
	CREW_JOB(symbol, Linker, LINKER_POINTERS, .begin = linker_begin_worker,                        \
			 .end = linker_end_worker, .task = __VA_ARGS__)

/* Start a task: let a vacuum sleep, and open a reader in the current memory context. */
extern Reader *linker_begin_task(const Linker *linker);

/* A node's link; its home is NO_HOME until there are homes. */
extern Link linker_link(const Linker *linker, uint32 node);

/* Fill linker->vectors, if the index stores none. */
extern void linker_spill_vectors(Linker *linker, const Linking *linking);
extern void linker_read_vectors(const Linker *linker, Reader *reader, const uint32 *nodes,
								int count, float *out);

/* A RowFilter's "fetch", from that file. */
extern bool linker_fetch_spilled(void *linker, ItemPointer row, Vectors *value);

/*
 * The nodes that training held out stand in for queries when walks are calibrated: the centroids
 * lie nearer to the others.  Each has a home of its own, so that hiding it hides the links it gave.
 */
#define HELD_OUT_NODES 512
extern TaskList linker_held_out_nodes(const Linker *linker);

/* neighbors.c: fill in "nearest". */
extern void linker_find_neighbors(Linker *linker);

/* homes.c: fill in "forward" and "backward"; then the homes, of about so many nodes each. */
extern void linker_choose_links(Linker *linker);
extern void linker_make_homes(Linker *linker, int members);

/* A home's nodes, its members first.  Returns how many there are, up to BLOCK_ROWS. */
extern int linker_home_nodes(const Linker *linker, uint32 home, uint32 *nodes, int *members);

/* blocks.c.  It holds about "room" bytes of blocks at once. */
extern RunRef linker_write_run(Linker *linker, Store *store, const Model *model, Size room);

/* trial_queries.c: fill in "queries".  From here on the graph is attached. */
extern void linker_prepare_queries(Linker *linker, Store *store);

/* trials.c */
extern WalkTable linker_calibrate(Linker *linker, Store *store);

#endif
