/*
 * health.h
 *	  Measuring an index from its directories, and deciding what it needs.
 */
#ifndef BATCHIVF_HEALTH_H
#define BATCHIVF_HEALTH_H

#include "storage/generation.h"

/* Why an index should get a new generation, if it should. */
typedef enum Retraining
{
	RETRAIN_NOT,
	RETRAIN_INTERRUPTED,
	RETRAIN_UNTRAINED,
	RETRAIN_GROWN,
	RETRAIN_SHRUNK,
	RETRAIN_DRIFTED,
	RETRAIN_SKEWED,
	RETRAIN_WORN
} Retraining;

/* Counts are of entries that VACUUM has not marked dead, in all generations. */
typedef struct Health
{
	double entries;
	double unpacked;
	double dead;
	double dead_nodes; /* of those: packed ones, which stay while a graph lasts */
	double nulls;
	double zeros;
	double skew; /* skew and drift are those of the first generation */
	double drift;
	bool worn; /* under keys: a list has used up half of its serials */
	Retraining retraining;
	bool may_regroup; /* splitting and merging lists would do for that */
	bool miscalibrated;
	double unlinked; /* entries added or dead since a graph was made, as a share of its nodes */
} Health;

/* Returns false if the store is stale. */
extern bool health_measure(Store *store, Health *health);

/* Rows of the table, which under maxsim takes reading and sorting every row id. */
extern double health_count_rows(Store *store, const Health *health, bool only_unpacked);

/* The mean size of an entry's list, over the mean size of a list: 1 if all are equal. */
extern double health_skew(const uint64 *counts, int lists);

/* Of each of the first generation's lists.  Needs the maintenance lock. */
extern ListState *health_list_states(Store *store);

/* Is enough of the list dead or unpacked for VACUUM to rewrite it? */
extern bool health_worth_repacking(const ListEntry *entry);

/* Has so much changed that VACUUM should make the graph again? */
extern bool health_worth_relinking(const Meta *meta, const Health *health);

/* What to tell the user, or NULL if nothing needs doing. */
extern const char *health_advice(const Meta *meta, const Health *health);

#endif
