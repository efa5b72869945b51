/*
 * call_relation.h
 *	  Keeps a cached statement's NULL::items meaning the table that has that name now.
 */
#ifndef BATCHIVF_CALL_RELATION_H
#define BATCHIVF_CALL_RELATION_H

#include "nodes/parsenodes.h"

/* Called once, when the library loads. */
extern void call_relation_install(void);

/* For a statement that has just been analysed. */
extern void call_relation_watch(Query *statement);

/*
 * The table or view to search, locked; an error if the call's first argument
 * names none.  "statement" is the text of the running statement, or NULL.
 */
extern Oid call_relation_lock(const FuncExpr *call, const char *statement);

#endif
