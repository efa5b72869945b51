/*
 * graph_check.c
 *	  Reads a graph's run, and holds it against itself and the directory.
 */
#include "postgres.h"

#include "port/pg_bitutils.h"

#include "graph/graph.h"

static bool
starts_are_sound(Generation *generation, const uint32 *starts)
{
	for (uint32 list = 0; list < generation->data.lists; list++)
	{
		ListEntry entry;

		if (!generation_read_lists(generation, (int) list, 1, &entry) ||
			starts[list + 1] - starts[list] > Min(entry.packed_count, MOST_LINKED_IN_A_LIST))
			return false;
	}
	return starts[0] == 0 && starts[generation->data.lists] == generation->data.graph.nodes;
}

/* Does each link name a node and that node's home, and are the members at home here? */
static bool
block_is_sound(const BlockLinks *block, uint32 home, uint32 lists, const uint32 *starts)
{
	const uint32 *homes = starts + lists + 1;

	for (uint32 bits = block->used | block->members; bits != 0; bits &= bits - 1)
	{
		int slot = pg_rightmost_one_pos32(bits);
		Link link = block->links[slot];
		uint32 list = vector_ref_list(link_vector(link));
		uint64 place = vector_ref_place(link_vector(link));

		if (list >= lists || place >= starts[list + 1] - starts[list] ||
			homes[starts[list] + place] != link_home(link) ||
			(link_home(link) == home) != (block->members >> slot & 1))
			return false;
	}
	return block->members != 0;
}

static void
complain(Store *store, const char *part)
{
	store_mismatch(store, store->meta.generations[0].graph.links.first,
				   psprintf("starts a graph whose %s do not match the lists", part));
}

void
graph_check(Generation *generation, const Model *model)
{
	Store *store = generation->store;
	const GenerationData *data = &generation->data;
	uint64 homes_end = graph_homes_end(data->lists, data->graph.nodes);
	uint32 *starts = palloc_huge(homes_end);
	uint32 members = 0;
	Stream stream;

	if (stream_open_run(store, &data->graph.links, PAGE_LINKS, &stream) &&
		stream_read(store, &stream, 0, homes_end, starts) &&
		!starts_are_sound(generation, starts) && !store->stale)
		complain(store, "nodes");
	for (uint32 home = 0; !store->stale && members < data->graph.nodes; home++)
	{
		BlockLayout layout = graph_block_layout(model, data->graph.nodes, stream.start);
		uint8 *block = palloc(layout.bytes);

		if (stream_read(store, &stream, graph_block_position(&layout, home), layout.bytes, block) &&
			!block_is_sound(graph_block_links(model, block), home, data->lists, starts))
			complain(store, "links");
		members += store->stale ? 0 : pg_popcount32(graph_block_links(model, block)->members);
		pfree(block);
	}
	stream_close(&stream);
	pfree(starts);
}
