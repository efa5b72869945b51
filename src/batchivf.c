/*
 * batchivf.c
 *	  What happens when the library loads.
 */
#include "postgres.h"

#include "compat.h"
#include "index/describe.h"
#include "planner/hooks.h"
#include "planner/settings.h"

PG_MODULE_MAGIC;

void
_PG_init(void)
{
	describe_register_options();
	settings_register();
	hooks_install();
}
