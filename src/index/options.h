/*
 * options.h
 *	  The index options, and the metapage that a build makes of them.
 */
#ifndef BATCHIVF_OPTIONS_H
#define BATCHIVF_OPTIONS_H

#include "linking/linking.h"
#include "model/model.h"
#include "storage/format.h"
#include "types/space.h"

/* Define the index options; called once, when the library loads. */
extern void options_register(void);

extern bytea *options_parse(Datum reloptions, bool validate);

extern double options_recall(Relation index);
extern GraphMode options_graph(Relation index);

/* The metapage of an empty index. */
extern void options_make_meta(Relation index, const Space *space, Meta *meta);

/* Once a build knows the length: more subvectors fail a CREATE INDEX, and warn elsewhere. */
extern void options_check_subvectors(Relation index, const Meta *meta);

/* What training would be asked for, with this many entries. */
extern ModelSpec options_model_spec(const Meta *meta, double entries);

/* In bytes: maintenance_work_mem, or autovacuum_work_mem where that applies. */
extern Size options_maintenance_memory(void);

/* Raise the error for a row whose length is not the index's. */
extern void options_refuse_length(Relation index, const Meta *meta, int dims)
	__attribute__((noreturn));

#endif
