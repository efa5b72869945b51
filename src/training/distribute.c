/*
 * distribute.c
 *	  A distribution sort in files.
 *
 * Entries go to bins, each a range of lists.  Packing a bin is a task for the
 * crew: from memory if it fits, straight from its files if it is one list, and
 * else by splitting it again.  Its files are then deleted, so they shrink as
 * the index grows.
 */
#include "postgres.h"

#include <math.h>

#include "storage/model_cache.h"
#include "storage/pack.h"
#include "training/distribute.h"
#include "work/progress.h"

/* A bin's size limit, by judgement: larger ones fall out of the processor's cache. */
#define MAX_BIN_BYTES ((Size) 4 * 1024 * 1024)

/* A process keeps a file open for each. */
#define MOST_BINS 512

#define BIN_FILE(bin, member) ((CrewFile){"bin", bin, member})

#define NO_PART PG_UINT16_MAX
StaticAssertDecl(MOST_PARTS + 1 < NO_PART, "a part's number must fit in a Record");

/* Then the stored vector or its address, the code and the attributes, padded to 8 bytes. */
typedef struct Record
{
	ItemPointerData row;
	uint16 part;
	int64 list;
} Record;

typedef struct Layout
{
	Size vector_bytes; /* or those of an address */
	Size code;		   /* these two are offsets */
	Size attributes;
	Size bytes;
} Layout;

struct Distributor
{
	const Bins *bins;
	Crew *crew;
	const Generation *generation;
	MemoryContext context;
	Layout layout;
	ListTally *tallies;
	BufFile **files;
	Record *record;
};

typedef struct PackJob
{
	Bins bins; /* by now the first member's tallies are the sums, and origins those taken over */
	SourceName source;
} PackJob;

typedef struct BinPacker
{
	const Bins *bins;
	Source *source;
	Generation generation;
	const Model *model;
	Layout layout;
	Size room;
	Scratch loaded; /* one bin; kept, since fresh memory is slow to touch */
	MemoryContext context;
	void (*meanwhile)(void *arg); /* the leader's */
	void *arg;
} BinPacker;

/* Files whose parts ascend, read as one. */
typedef struct Input
{
	int count;
	int current;
	BufFile **files;
	Record *heads; /* the start of each one's next record */
} Input;

static Layout
lay_out(const Generation *generation, bool addressed)
{
	Layout layout = {addressed ? generation->address_bytes : generation->data.vector_bytes};

	layout.code = sizeof(Record) + INTALIGN(layout.vector_bytes);
	layout.attributes = layout.code + generation->data.code_bytes;
	layout.bytes = TYPEALIGN(8, layout.attributes + generation->store->fields.bytes);
	return layout;
}

static int
bin_count(int lists, int width)
{
	return (lists + width - 1) / width;
}

/* The memory in which one process may sort. */
static Size
room_for(const Source *source)
{
	return source->budget / 2 / crew_size(source->crew);
}

/* The width for bins of half the size that fits in memory, since lists differ. */
static int
choose_width(int lists, double bytes, Size room)
{
	double target = (double) Min(room / 2, MAX_BIN_BYTES);
	double most = Min(Max((double) room / 4 / BLCKSZ, 2), MOST_BINS);

	return (int) ceil(lists / floor(Min(bytes / target + 1, most)));
}

Bins
distribute_plan(const Source *source, const Generation *generation, bool addressed, int32 *origins)
{
	Size lists = generation->data.lists;
	double bytes = source->entries * (double) lay_out(generation, addressed).bytes;

	return (Bins){.tallies =
					  crew_alloc(source->crew, crew_size(source->crew) * lists * sizeof(ListTally)),
				  .origins = origins,
				  .width = choose_width((int) lists, bytes, room_for(source)),
				  .addressed = addressed};
}

Distributor *
distribute_begin(const Bins *bins, Crew *crew, const Generation *generation)
{
	Distributor *distributor = palloc(sizeof(Distributor));
	Layout layout = lay_out(generation, bins->addressed);
	int lists = (int) generation->data.lists;

	*distributor =
		(Distributor){.bins = bins,
					  .crew = crew,
					  .generation = generation,
					  .context = CurrentMemoryContext,
					  .layout = layout,
					  .tallies = bins->tallies + (Size) crew_member(crew) * lists,
					  .files = palloc0(bin_count(lists, bins->width) * sizeof(BufFile *)),
					  .record = palloc0(layout.bytes)};
	return distributor;
}

void
distribute_add(Distributor *distributor, int part, int list, const uint8 *code,
			   const SourceEntry *entry)
{
	const Generation *generation = distributor->generation;
	const Bins *bins = distributor->bins;
	const Layout *layout = &distributor->layout;
	Record *record = distributor->record;
	const void *vector =
		bins->addressed ? entry->address : generation_narrow(generation, entry->vector, record + 1);
	int bin = list / bins->width;

	*record = (Record){entry->row, (uint16) part, list};
	if (layout->vector_bytes > 0 && vector != record + 1)
		memcpy(record + 1, vector, layout->vector_bytes);
	memcpy((char *) record + layout->code, code, generation->data.code_bytes);
	memcpy((char *) record + layout->attributes, entry->attributes,
		   generation->store->fields.bytes);

	if (distributor->files[bin] == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(distributor->context);

		distributor->files[bin] =
			crew_create_file(distributor->crew, BIN_FILE(bin, crew_member(distributor->crew)));
		MemoryContextSwitchTo(caller);
	}
	BufFileWrite(distributor->files[bin], record, layout->bytes);
	distributor->tallies[list].entries++;
	if (bins->origins != NULL && bins->origins[list] != entry->list)
		distributor->tallies[list].newcomers++;
}

void
distribute_end(Distributor *distributor)
{
	int bins = bin_count((int) distributor->generation->data.lists, distributor->bins->width);

	for (int bin = 0; bin < bins; bin++)
	{
		if (distributor->files[bin] != NULL)
			BufFileClose(distributor->files[bin]);
	}
}

static void
read_head(Input *input, int file)
{
	if (!crew_read(input->files[file], &input->heads[file], sizeof(Record), true))
		input->heads[file].part = NO_PART;
}

/* A file may be NULL. */
static Input
open_input(BufFile **files, int count)
{
	Input input = {.count = count, .current = -1, .files = files};

	input.heads = palloc(count * sizeof(Record));
	for (int file = 0; file < count; file++)
		read_head(&input, file);
	return input;
}

static void
close_input(const Input *input)
{
	for (int file = 0; file < input->count; file++)
	{
		if (input->files[file] != NULL)
			BufFileClose(input->files[file]);
	}
}

/* A part's records lie together in one file, so the files are compared only between parts. */
static Record *
read_record(Input *input, const Layout *layout, void *out)
{
	Record *record = out;
	int file = input->current;

	for (int other = 0; input->current < 0 && other < input->count; other++)
		file = other == 0 || input->heads[other].part < input->heads[file].part ? other : file;
	*record = input->heads[file];
	if (record->part == NO_PART)
		elog(ERROR, "bin has fewer entries than were counted");
	crew_read(input->files[file], record + 1, layout->bytes - sizeof(Record), false);
	read_head(input, file);
	input->current = input->heads[file].part == record->part ? file : -1;
	return record;
}

/* Pack one list from records in memory, or from the input if there are none. */
static void
write_list(BinPacker *packer, int list, Input *input, Record *const *records)
{
	const Bins *bins = packer->bins;
	const Layout *layout = &packer->layout;
	uint64 count = bins->tallies[list].entries;
	Record *room;
	Packer *run;

	crew_count(packer->source->crew, (int64) count);
	if (bins->origins != NULL && bins->origins[list] >= 0)
		return;
	room = palloc(layout->bytes);
	run = pack_begin(&packer->generation, packer->model, count, bins->addressed);
	for (uint64 i = 0; i < count; i++)
	{
		Record *record = records != NULL ? records[i] : read_record(input, layout, room);

		if (generation_has_serials(&packer->generation.data))
			entry_key_set_home((char *) record + layout->attributes, list, (uint32) i);
		pack_add(run, &(Entry){.row = record->row,
							   .code = (const uint8 *) record + layout->code,
							   .vector = record + 1,
							   .attributes = (const char *) record + layout->attributes,
							   .address = (const VectorAddress *) (record + 1)});
	}
	pack_attach(run, list);
	pfree(room);
}

static void
write_from_memory(BinPacker *packer, Input *input, int first, int end, uint64 count)
{
	const ListTally *tallies = packer->bins->tallies;
	char *bytes =
		scratch_reserve(&packer->loaded, packer->context, Max(count, 1) * packer->layout.bytes);
	Record **sorted = palloc_huge(count * sizeof(Record *));
	uint64 *next = palloc0((end - first) * sizeof(uint64));

	for (int list = first + 1; list < end; list++)
		next[list - first] = next[list - first - 1] + tallies[list - 1].entries;
	for (uint64 i = 0; i < count; i++)
	{
		Record *record = read_record(input, &packer->layout, bytes + i * packer->layout.bytes);

		sorted[next[record->list - first]++] = record;
	}
	for (int list = first; list < end; list++)
		write_list(packer, list, NULL, sorted + next[list - first] - tallies[list].entries);
	pfree(sorted);
	pfree(next);
}

/* Pack the lists first .. end - 1, whose entries are the input's, and close that. */
static void
write_lists(BinPacker *packer, Input input, int first, int end)
{
	uint64 count = 0;
	int width;
	BufFile **files;
	Record *record;

	for (int list = first; list < end; list++)
		count += packer->bins->tallies[list].entries;
	if (end - first == 1 || count * packer->layout.bytes <= packer->room)
	{
		if (end - first == 1)
			write_list(packer, first, &input, NULL);
		else
			write_from_memory(packer, &input, first, end, count);
		close_input(&input);
		return;
	}

	width = choose_width(end - first, (double) (count * packer->layout.bytes), packer->room);
	files = palloc(bin_count(end - first, width) * sizeof(BufFile *));
	record = palloc(packer->layout.bytes);
	for (int bin = 0; bin < bin_count(end - first, width); bin++)
		files[bin] = BufFileCreateTemp(false);
	for (uint64 i = 0; i < count; i++)
	{
		read_record(&input, &packer->layout, record);
		BufFileWrite(files[(record->list - first) / width], record, packer->layout.bytes);
	}
	close_input(&input);
	for (int bin = 0; first < end; bin++, first += width)
	{
		if (BufFileSeek(files[bin], 0, 0, SEEK_SET) != 0)
			ereport(ERROR, (errcode(ERRCODE_IO_ERROR), errmsg("could not rewind temporary file")));
		write_lists(packer, open_input(&files[bin], 1), first, Min(first + width, end));
	}
}

static void
pack_bin(void *state, int bin)
{
	BinPacker *packer = state;
	Crew *crew = packer->source->crew;
	int first = bin * packer->bins->width;
	BufFile **files = palloc(crew_size(crew) * sizeof(BufFile *));

	for (int member = 0; member < crew_size(crew); member++)
		files[member] = crew_open_file(crew, BIN_FILE(bin, member));
	write_lists(packer, open_input(files, crew_size(crew)), first,
				Min(first + packer->bins->width, packer->model->lists));
	for (int member = 0; member < crew_size(crew); member++)
		crew_delete_file(crew, BIN_FILE(bin, member));
}

static BinPacker *
open_packer(const Bins *bins, Source *source)
{
	BinPacker *packer = palloc(sizeof(BinPacker));
	Store *store = source->store;

	*packer = (BinPacker){
		.bins = bins, .source = source, .room = room_for(source), .context = CurrentMemoryContext};
	generation_open(store, (int) store->meta.generation_count - 1, &packer->generation);
	packer->model = model_cache_get(store, &packer->generation.data);
	packer->layout = lay_out(&packer->generation, bins->addressed);
	return packer;
}

static void *
begin_worker(Crew *crew, const void *argument)
{
	const PackJob *job = argument;

	return open_packer(&job->bins, source_open(crew, &job->source));
}

static void
end_worker(void *state)
{
	source_close(((BinPacker *) state)->source);
}

static void
lead(void *state)
{
	const BinPacker *packer = state;

	packer->meanwhile(packer->arg);
}

CREW_JOB(batchivf_pack_job, PackJob, BINS_POINTERS, begin_worker, pack_bin, end_worker, lead);

/* Give lists their origins' runs where those are right for them, and forget the other origins. */
static void
take_over_runs(Generation *generation, Bins *bins)
{
	Generation before;

	generation_open(generation->store, 0, &before);
	for (int list = 0; list < (int) generation->data.lists; list++)
	{
		const ListTally *tally = &bins->tallies[list];
		ListEntry origin;

		if (bins->origins[list] < 0)
			continue;
		generation_read_lists(&before, bins->origins[list], 1, &origin);
		if (tally->newcomers == 0 && origin.pending.count == 0 && origin.packed_dead == 0 &&
			origin.packed_count == tally->entries &&
			(origin.repacked == 0 || !generation_has_serials(&before.data)))
			pack_give_run(generation, list, origin.packed, origin.packed_count);
		else
			bins->origins[list] = -1;
	}
	stream_close(&before.directory);
}

void
distribute_write(const Source *source, Bins *bins, uint64 *counts, void (*meanwhile)(void *arg),
				 void *arg)
{
	const Meta *meta = &source->store->meta;
	int lists = (int) meta->generations[meta->generation_count - 1].lists;
	MemoryContext caller = enter_new_context("batchivf packing");
	BinPacker *packer = open_packer(bins, unconstify(Source *, source));

	for (int list = 0; list < lists; list++)
	{
		for (Size member = 1; member < (Size) crew_size(source->crew); member++)
		{
			bins->tallies[list].entries += bins->tallies[member * lists + list].entries;
			bins->tallies[list].newcomers += bins->tallies[member * lists + list].newcomers;
		}
		counts[list] = bins->tallies[list].entries;
	}
	packer->meanwhile = meanwhile;
	packer->arg = arg;
	progress_phase(source->store->index, PHASE_WRITE, (int64) source->entries);
	if (bins->origins != NULL)
		take_over_runs(&packer->generation, bins);
	crew_run(source->crew, &batchivf_pack_job, &(PackJob){*bins, source_name(source)}, packer,
			 bin_count(lists, bins->width));
	crew_free(source->crew, bins->tallies);
	leave_context(caller);
}
