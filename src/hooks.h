/*
 * hooks.h
 *	  Where the planner layer enters PostgreSQL's planner.
 */
#ifndef BATCHIVF_HOOKS_H
#define BATCHIVF_HOOKS_H

/* Called once, when the library loads. */
extern void hooks_install(void);

#endif
