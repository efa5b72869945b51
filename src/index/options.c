/*
 * options.c
 *	  Defines and checks the index options.
 *
 * Only "recall" and "graph" are read from the catalog while the index is in use.  The rest
 * are copied to the metapage by a build, so changing any of them blocks nobody.
 */
#include "postgres.h"

#include "access/reloptions.h"
#include "miscadmin.h"
#include "postmaster/autovacuum.h"
#include "tcop/pquery.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"

#include "index/options.h"

#define DEFAULT_RECALL 0.95

typedef struct IndexOptions
{
	int32 vl_len_;
	int lists;
	int quantizer;
	int graph;
	int subvectors;
	int dimensions;
	int include_bytes;
	bool store_vectors;
	double recall;
} IndexOptions;

static const IndexOptions default_options = {
	.quantizer = QUANTIZER_AUTO, .store_vectors = true, .recall = DEFAULT_RECALL};

static relopt_enum_elt_def quantizer_names[] = {{"auto", QUANTIZER_AUTO},
												{"flat", QUANTIZER_FLAT},
												{"sq8", QUANTIZER_SQ8},
												{"pq4", QUANTIZER_PQ4},
												{"pq8", QUANTIZER_PQ8},
												{"rabitq", QUANTIZER_RABITQ},
												{NULL, 0}};

static relopt_enum_elt_def graph_names[] = {{"auto", GRAPH_AUTO}, {"on", GRAPH_ON},
											{"off", GRAPH_OFF},	  {"true", GRAPH_ON},
											{"false", GRAPH_OFF}, {NULL, 0}};

static relopt_kind option_kind;

void
options_register(void)
{
	const LOCKMODE lock = ShareUpdateExclusiveLock;

	option_kind = add_reloption_kind();
	add_int_reloption(option_kind, "lists", "Number of lists", 0, 1, MAX_LISTS, lock);
	add_enum_reloption(option_kind, "quantizer", "How rows are coded", quantizer_names,
					   QUANTIZER_AUTO,
					   "Valid values are \"auto\", \"flat\", \"sq8\", \"pq4\", \"pq8\" and "
					   "\"rabitq\".",
					   lock);
	add_enum_reloption(option_kind, "graph", "Link each row to its neighbors", graph_names,
					   GRAPH_AUTO, "Valid values are \"auto\", \"on\" and \"off\".", lock);
	add_int_reloption(option_kind, "subvectors", "Number of product sub-quantizers", 0, 1,
					  MAX_DIMENSIONS, lock);
	add_int_reloption(option_kind, "dimensions", "Length of every vector", 0, 1, MAX_DIMENSIONS,
					  lock);
	add_int_reloption(option_kind, "include_bytes",
					  "Bytes kept of each included column of variable length", 0, MIN_INCLUDE_BYTES,
					  MAX_INCLUDE_BYTES, lock);
	add_bool_reloption(option_kind, "store_vectors", "Keep whole vectors beside their codes", true,
					   lock);
	add_real_reloption(option_kind, "recall", "Recall that searches aim for", DEFAULT_RECALL, 0, 1,
					   lock);
}

bytea *
options_parse(Datum reloptions, bool validate)
{
	static const relopt_parse_elt table[] = {
		{"lists", RELOPT_TYPE_INT, offsetof(IndexOptions, lists)},
		{"quantizer", RELOPT_TYPE_ENUM, offsetof(IndexOptions, quantizer)},
		{"graph", RELOPT_TYPE_ENUM, offsetof(IndexOptions, graph)},
		{"subvectors", RELOPT_TYPE_INT, offsetof(IndexOptions, subvectors)},
		{"dimensions", RELOPT_TYPE_INT, offsetof(IndexOptions, dimensions)},
		{"include_bytes", RELOPT_TYPE_INT, offsetof(IndexOptions, include_bytes)},
		{"store_vectors", RELOPT_TYPE_BOOL, offsetof(IndexOptions, store_vectors)},
		{"recall", RELOPT_TYPE_REAL, offsetof(IndexOptions, recall)}};
	IndexOptions *options = build_reloptions(reloptions, validate, option_kind,
											 sizeof(IndexOptions), table, lengthof(table));

	if (validate && options != NULL && options->recall <= 0)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("option \"recall\" must be above 0 and at most 1")));
	return (bytea *) options;
}

static const IndexOptions *
options_of(Relation index)
{
	return index->rd_options != NULL ? (const IndexOptions *) index->rd_options : &default_options;
}

double
options_recall(Relation index)
{
	return options_of(index)->recall;
}

GraphMode
options_graph(Relation index)
{
	return (GraphMode) options_of(index)->graph;
}

/* The length that the option or the column's type declares, or 0. */
static int
declared_length(Relation index, const Space *space)
{
	int from_option = options_of(index)->dimensions;
	int from_type = space->dims;

	if (from_type > MAX_DIMENSIONS)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("column cannot have more than %d dimensions for a batchivf index",
							   MAX_DIMENSIONS)));
	if (from_option != 0 && from_type != 0 && from_option != from_type)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("option \"dimensions\" is %d, but the column's type has %d",
							   from_option, from_type)));
	return Max(from_option, from_type);
}

/*
 * Is the user asking for this index now?  Otherwise it may be one that an
 * earlier release accepted, being rebuilt, copied to a new partition or restored.
 * A dump turns check_function_bodies off to say that its objects existed before.
 */
static bool
is_new_definition(void)
{
	return check_function_bodies && ActivePortal != NULL &&
		   ActivePortal->commandTag == CMDTAG_CREATE_INDEX;
}

void
options_check_subvectors(Relation index, const Meta *meta)
{
	bool refuse = is_new_definition();

	if (meta->options.subvectors <= meta->dims)
		return;
	ereport(refuse ? ERROR : WARNING,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("option \"subvectors\" is %u, but index \"%s\" has only %u dimensions",
					meta->options.subvectors, RelationGetRelationName(index), meta->dims),
			 refuse ? errhint("Set it to at most %u, or leave it out.", meta->dims)
					: errdetail("It counts as %u.", meta->dims)));
}

/* Codes estimate inner products, which say too little of a direct metric. */
static void
make_flat(Meta *meta)
{
	if (meta->options.quantizer != QUANTIZER_AUTO && meta->options.quantizer != QUANTIZER_FLAT)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("quantizer \"%s\" does not apply to metric \"%s\"",
							   quantizer_name(meta->options.quantizer), metric_name(meta->metric)),
						errhint("Leave it out: this metric's lists are flat.")));
	meta->options.quantizer = QUANTIZER_FLAT;
	meta->features |= meta->metric == METRIC_L1 ? FEATURE_L1 : FEATURE_BITS;
}

void
options_make_meta(Relation index, const Space *space, Meta *meta)
{
	int dims = declared_length(index, space);
	const IndexOptions *options = options_of(index);

	*meta = (Meta){.magic = FORMAT_MAGIC,
				   .version = FORMAT_VERSION,
				   .options = {.dimensions = dims,
							   .lists = options->lists,
							   .subvectors = options->subvectors,
							   .quantizer = options->quantizer,
							   .store_vectors = options->store_vectors},
				   .metric = space->metric,
				   .element_bytes = space->kind == KIND_BIT		  ? 0
									: space->kind == KIND_HALFVEC ? sizeof(uint16)
																  : sizeof(float),
				   .dims = dims,
				   .free_head = InvalidBlockNumber};
	columns_choose(index, options->include_bytes, &meta->columns);
	meta->features = (meta->columns.key_count > 0 ? FEATURE_KEYS : 0) |
					 (meta->columns.included_count > 0 ? FEATURE_INCLUDED : 0);
	if (metric_is_direct(space->metric))
		make_flat(meta);
}

void
options_refuse_length(Relation index, const Meta *meta, int dims)
{
	ereport(ERROR,
			(errcode(ERRCODE_DATA_EXCEPTION),
			 errmsg("vector has %d dimensions, but index \"%s\" has %u", dims,
					RelationGetRelationName(index), meta->dims),
			 meta->options.dimensions == 0
				 ? errdetail("The index took that length from a row that some transaction can "
							 "still see.")
				 : 0));
}

Size
options_maintenance_memory(void)
{
	bool own = MyBackendType == B_AUTOVAC_WORKER && autovacuum_work_mem != -1;

	return (Size) Max(own ? autovacuum_work_mem : maintenance_work_mem, 1024) * 1024;
}

ModelSpec
options_model_spec(const Meta *meta, double entries)
{
	return (ModelSpec){.metric = (Metric) meta->metric,
					   .dims = (int) meta->dims,
					   .quantizer = (QuantizerKind) meta->options.quantizer,
					   .lists = (int) meta->options.lists,
					   .subvectors = (int) meta->options.subvectors,
					   .element_bytes = meta->element_bytes,
					   .reranks_from_table = !meta->options.store_vectors,
					   .keyed = meta->columns.key_count > 0,
					   .may_reduce = meta->version > 1,
					   .rows = entries};
}
