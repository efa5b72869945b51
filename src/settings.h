/*
 * settings.h
 *	  The batchivf.* settings.
 */
#ifndef BATCHIVF_SETTINGS_H
#define BATCHIVF_SETTINGS_H

#define MAX_REFINE 1e9

typedef enum FilterStrategy
{
	STRATEGY_UNSET,
	STRATEGY_AUTO,
	STRATEGY_EXACT,
	STRATEGY_MASK,
	STRATEGY_RECHECK
} FilterStrategy;

/* What one level, the arguments or the settings, asks for.  Zero means "not given". */
typedef struct Tuning
{
	bool names_target; /* names a recall, probes or "exact", even as false */
	double recall;	   /* 1 for "exact" */
	int probes;
	int min_probes;
	int max_probes;
	int own_rows; /* no setting: see SearchOptions */
	double refine;
	FilterStrategy strategy;
} Tuning;

extern Tuning settings_tuning;
extern int settings_strategy; /* a FilterStrategy */
extern bool settings_enable_scan;
extern bool settings_enable_batching;
extern bool settings_explain_misses;
extern int settings_shared_model_kb; /* -1 for never */
extern int settings_batch_memory_kb; /* read it through table/budget.h */

extern void settings_register(void);

extern const char *settings_strategy_name(FilterStrategy strategy);
extern FilterStrategy settings_strategy_from_name(const char *name); /* an error if unknown */

#endif
