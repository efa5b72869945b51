/*
 * homes.c
 *	  From the nodes' nearest others to their links, and to the groups that share a block.
 *
 * A link is of little use if two shorter ones lead to the same node.  So a node's neighbours are
 * ordered by how many such detours they have, and links are also added in reverse, as in CAGRA
 * (Ootomo et al., 2024).  Only ranks count, and no vector is read.
 */
#include "postgres.h"

#include "miscadmin.h"

#include "linking/linker.h"

#define NODES_IN_A_TASK 4096
#define RANK_SLOTS 1024

/* A group takes its members from so many of the founder's nearest, for each member. */
#define NEAREST_FOR_A_MEMBER 4

static inline const uint32 *
nearest_of(const Linker *linker, uint32 node)
{
	return linker->nearest + (Size) node * NEAREST_NODES;
}

static inline uint32
forward_link(const Linker *linker, uint32 node, int rank)
{
	return nearest_of(linker, node)[linker->forward[(Size) node * FORWARD_LINKS + rank]];
}

static inline uint32
rank_slot(uint32 node)
{
	return node * 0x9E3779B1U >> 22;
}

/* "ranks" is a table from a node to its rank here.  A collision or an old entry loses a detour. */
static void
order_by_detours(const Linker *linker, uint32 node, uint8 *ranks)
{
	const uint32 *nearest = nearest_of(linker, node);
	uint8 *forward = linker->forward + (Size) node * FORWARD_LINKS;
	int32 keys[NEAREST_NODES];

	for (int i = 0; i < NEAREST_NODES; i++)
	{
		ranks[rank_slot(nearest[i])] = i;
		keys[i] = nearest[i] == NO_NODE ? PG_INT32_MAX / 2 + i : i;
	}
	for (int i = 0; i < NEAREST_NODES - 1 && nearest[i] != NO_NODE; i++)
	{
		const uint32 *onward = nearest_of(linker, nearest[i]);

		for (int j = 0; j < NEAREST_NODES - 1; j++)
		{
			int rank = ranks[rank_slot(onward[j])];

			keys[rank] += ((nearest[rank] == onward[j]) & (rank > Max(i, j))) * NEAREST_NODES;
		}
	}
	for (int i = 0; i < NEAREST_NODES; i++)
	{
		int place = 0;

		for (int j = 0; j < NEAREST_NODES; j++)
			place += keys[j] < keys[i];
		if (place < FORWARD_LINKS)
			forward[place] = i;
	}
}

static void
order_some_links(void *state, int task)
{
	const Linker *linker = state;
	uint32 first = (uint32) task * NODES_IN_A_TASK;
	uint8 ranks[RANK_SLOTS] = {0};

	for (uint32 node = first; node < Min(first + NODES_IN_A_TASK, linker->nodes); node++)
		order_by_detours(linker, node, ranks);
}

LINKER_JOB(batchivf_detours_job, order_some_links);

static void
link_back(const Linker *linker, uint32 from, uint32 to)
{
	uint32 *backward = linker->backward + (Size) from * BACKWARD_LINKS;
	bool linked = false;
	int used = 0;

	if (backward[BACKWARD_LINKS - 1] != NO_NODE)
		return;
	for (int i = 0; i < BACKWARD_LINKS; i++)
	{
		used += backward[i] != NO_NODE;
		linked |= forward_link(linker, from, i) == to;
	}
	backward[used] = linked ? NO_NODE : to;
}

void
linker_choose_links(Linker *linker)
{
	crew_run(linker->crew, &batchivf_detours_job, linker, linker,
			 (int) ((linker->nodes + NODES_IN_A_TASK - 1) / NODES_IN_A_TASK));
	memset(linker->backward, 0xff, sizeof(uint32) * BACKWARD_LINKS * linker->nodes);
	for (int rank = 0; rank < FORWARD_LINKS; rank++)
	{
		for (uint32 node = 0; node < linker->nodes; node++)
		{
			uint32 target = forward_link(linker, node, rank);

			CHECK_FOR_INTERRUPTS();
			if (target != NO_NODE)
				link_back(linker, target, node);
		}
	}
}

static inline bool
may_share(const Linker *linker, uint32 node)
{
	return node != NO_NODE && linker->homes[node] >= linker->held_out;
}

static void
found_home(Linker *linker, uint32 node)
{
	linker->homes[node] = linker->blocks;
	linker->next_member[node] = NO_NODE;
	linker->founders[linker->blocks++] = node;
}

static void
join_home(const Linker *linker, uint32 node, uint32 home)
{
	uint32 founder = linker->founders[home];

	linker->homes[node] = home;
	linker->next_member[node] = linker->next_member[founder];
	linker->next_member[founder] = node;
}

/* Make a group of a node and its nearest that have no home, if there are enough of them. */
static void
try_to_found(Linker *linker, uint32 node, int members)
{
	const uint32 *nearest = nearest_of(linker, node);
	uint32 others[NEAREST_NODES];
	int count = 0;

	for (int i = 0; i < Min(NEAREST_FOR_A_MEMBER * members, NEAREST_NODES); i++)
		if (nearest[i] != NO_NODE && linker->homes[nearest[i]] == NO_HOME)
			others[count++] = nearest[i];
	if (count < members - 1)
		return;
	found_home(linker, node);
	for (int i = 0; i < members - 1; i++)
		join_home(linker, others[i], linker->homes[node]);
}

static int
count_members(const Linker *linker, uint32 home)
{
	int count = 0;

	for (uint32 node = linker->founders[home]; node != NO_NODE; node = linker->next_member[node])
		count++;
	return count;
}

/* A group takes one more than its size, or twice its size if its neighbours' are all full. */
static void
find_home(Linker *linker, uint32 node, int members)
{
	const uint32 *nearest = nearest_of(linker, node);

	for (int most = members + 1; most <= 2 * members; most += members - 1)
	{
		for (int i = 0; i < NEAREST_NODES / 2; i++)
		{
			if (may_share(linker, nearest[i]) && linker->homes[nearest[i]] != NO_HOME &&
				count_members(linker, linker->homes[nearest[i]]) < most)
			{
				join_home(linker, node, linker->homes[nearest[i]]);
				return;
			}
		}
	}
	found_home(linker, node);
}

void
linker_make_homes(Linker *linker, int members)
{
	TaskList held_out = linker_held_out_nodes(linker);

	Assert(members >= 2 && 2 * members < BLOCK_ROWS);
	for (uint32 node = 0; node < linker->nodes; node++)
		linker->homes[node] = NO_HOME;
	for (; linker->held_out < (uint32) held_out.count; linker->held_out++)
		found_home(linker, held_out.tasks[linker->held_out].query);
	for (int pass = 0; pass < 2; pass++)
	{
		for (uint32 node = 0; node < linker->nodes; node++)
		{
			CHECK_FOR_INTERRUPTS();
			if (linker->homes[node] != NO_HOME)
				continue;
			if (pass > 0)
				find_home(linker, node, members);
			else
				try_to_found(linker, node, members);
		}
	}
}

static inline int
add_new(uint32 *nodes, int count, uint32 node)
{
	int known = node == NO_NODE || count == BLOCK_ROWS;

	for (int i = 0; i < count; i++)
		known |= nodes[i] == node;
	if (!known)
		nodes[count++] = node;
	return count;
}

/* The members take turns, each with its best link forward and its best link back. */
int
linker_home_nodes(const Linker *linker, uint32 home, uint32 *nodes, int *members)
{
	int count = 0;

	for (uint32 node = linker->founders[home]; node != NO_NODE; node = linker->next_member[node])
		nodes[count++] = node;
	*members = count;
	for (int rank = 0; rank < FORWARD_LINKS && count < BLOCK_ROWS; rank++)
	{
		for (int m = 0; m < *members; m++)
			count = add_new(nodes, count, forward_link(linker, nodes[m], rank));
		for (int m = 0; m < *members && rank < BACKWARD_LINKS; m++)
			count =
				add_new(nodes, count, linker->backward[(Size) nodes[m] * BACKWARD_LINKS + rank]);
	}
	return count;
}
