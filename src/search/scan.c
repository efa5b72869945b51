/*
 * scan.c
 *	  Reading each probed list once, in page order, for all the queries that probe it.
 */
#include "postgres.h"

#include "search/scanner.h"

/* The reader is told of up to so many lists ahead, half of them at a time, unless it asks for more.
 */
#define LISTS_AHEAD 8

/* The block that has the first of them may have some nodes too. */
static void
start_later_entries(const Batch *batch, int list)
{
	ListNodes nodes = {0};

	graph_list_nodes(batch->graph, list, &nodes);
	selector_start_list(batch->selector, batch->generation, list);
	reader_skip_to(batch->reader, nodes.count);
}

static void
scan_list(Scanner *scanner, int list)
{
	Batch *batch = scanner->batch;

	batch->request->stats->lists_read++;
	if (batch->later_only)
		start_later_entries(batch, list);
	else if (batch->params.route == ROUTE_LISTS)
		selector_start_list(batch->selector, batch->generation, list);
	else
		selector_start_keys(batch->selector, batch->generation, list);
	if (batch->params.flat)
		scan_list_flat(scanner);
	else
		scan_list_codes(scanner);
}

static void
scan_every_list(Scanner *scanner)
{
	Batch *batch = scanner->batch;

	scanner->member_count = batch->active_count;
	memcpy(scanner->members, batch->active, sizeof(int32) * batch->active_count);
	memset(scanner->list_scores, 0, sizeof(float) * batch->active_count);
	if (batch->params.route == ROUTE_LISTS)
	{
		for (int list = 0; list < batch->view->model->lists && !batch->reader->stale; list++)
			scan_list(scanner, list);
	}
	else if (batch->params.flat)
	{
		selector_start_keys(batch->selector, batch->generation, ALL_LISTS);
		scan_list_flat(scanner);
	}
	else
		scan_whole_keys(scanner);
	if (batch->params.route == ROUTE_WHOLE_KEYS)
		batch->request->stats->lists_read +=
			(int64) batch->selector->keys[batch->generation].buckets;
	scan_flush_flat(scanner);
}

/* The position of the first task for the next list. */
static int
end_of_list(const TaskList *probes, int at)
{
	uint64 list = probes->tasks[at].key;

	while (at < probes->count && probes->tasks[at].key == list)
		at++;
	return at;
}

/* Prefetch the codes of the list whose tasks start here, and the state of its first queries. */
static void
look_ahead(Scanner *scanner, int at)
{
	const TaskList *probes = &scanner->probes;
	Batch *batch = scanner->batch;

	if (at == probes->count)
		return;
	if (batch->selector->selection == NULL && !batch->later_only)
		reader_queue_prefetch(batch->reader, batch->generation, (int) probes->tasks[at].key,
							  &scanner->next_list);
	for (int i = at; i < Min(at + Min(scanner->member_count, 64), probes->count); i++)
	{
		const QueryState *query = &batch->queries[probes->tasks[i].query];

		__builtin_prefetch(&query->margin);
		__builtin_prefetch(&query->candidates.limit);
	}
}

static void
open_probed_lists(const Scanner *scanner)
{
	const Batch *batch = scanner->batch;
	const TaskList *probes = &scanner->probes;
	uint32 *lists = palloc(sizeof(uint32) * Min(probes->count, batch->view->model->lists));
	int count = 0;

	for (int at = 0; at < probes->count; at = end_of_list(probes, at))
		lists[count++] = (uint32) probes->tasks[at].key;
	reader_open_lists(batch->reader, batch->generation, lists, count);
	pfree(lists);
}

static void
scan_probed_lists(Scanner *scanner)
{
	Batch *batch = scanner->batch;
	TaskList *probes = &scanner->probes;
	int announced = 0;
	int lead = 0;

	probes->count = 0;
	for (int a = 0; a < batch->active_count; a++)
	{
		const QueryState *query = &batch->queries[batch->active[a]];

		for (int p = 0; p < query->probe_count; p++)
			tasks_add(probes, query->probe_set[p].list, batch->active[a], 0)->score =
				query->probe_set[p].score;
	}
	tasks_sort(probes);
	if (batch->params.route == ROUTE_LISTS)
		open_probed_lists(scanner);

	for (int at = 0; at < probes->count && !batch->reader->stale;
		 at += scanner->member_count, lead--)
	{
		int most = lead <= LISTS_AHEAD / 2 ? LISTS_AHEAD : 0;

		for (; announced < probes->count && (lead <= most || (batch->params.route == ROUTE_LISTS &&
															  reader_wants_notice(batch->reader)));
			 lead++)
		{
			if (batch->params.route == ROUTE_LISTS && !batch->later_only)
				selector_prefetch_list(batch->selector, batch->generation,
									   (int) probes->tasks[announced].key);
			announced = end_of_list(probes, announced);
		}
		scanner->member_count = end_of_list(probes, at) - at;
		for (int m = 0; m < scanner->member_count; m++)
		{
			scanner->members[m] = probes->tasks[at + m].query;
			Assert(m == 0 || scanner->members[m] > scanner->members[m - 1]);
			scanner->list_scores[m] = probes->tasks[at + m].score;
		}
		look_ahead(scanner, at + scanner->member_count);
		scan_list(scanner, (int) probes->tasks[at].key);
		scan_flush_flat(scanner);
	}
}

void
scan_probe_sets(Batch *batch, const RowSet *mask, const RowSet *refused)
{
	Scanner *scanner = batch->scanner;

	if (batch->active_count == 0)
		return;
	if (scanner == NULL)
	{
		batch->scanner = scanner = palloc0(sizeof(Scanner));
		scanner->batch = batch;
		scanner->members = palloc(sizeof(int32) * batch->query_count);
		scanner->list_scores = palloc(sizeof(float) * batch->query_count);
	}
	scanner->mask = mask;
	scanner->refused =
		mask == NULL && refused != NULL && rowset_count(refused) > 0 ? refused : NULL;
	if (batch->params.every_list)
		scan_every_list(scanner);
	else
		scan_probed_lists(scanner);
}
