/*
 * misses.h
 *	  The NOTICE that tells why a statement gets no index or no batch, and how to rewrite it.
 */
#ifndef BATCHIVF_MISSES_H
#define BATCHIVF_MISSES_H

/* Under batchivf.explain_misses, and under EXPLAIN. */
extern bool misses_are_wanted(void);

/*
 * Returns true the first time that it is asked about a table, or any of its partitions,
 * for one owner.  That is a PlannerGlobal or an EState, and must have been palloc'd.
 */
extern bool misses_first_for_table(void *owner, Oid table);

#endif
