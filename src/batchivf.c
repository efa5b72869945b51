/*
 * batchivf.c
 *	  What happens when the library loads.
 */
#include "postgres.h"

#include "compat.h"
#include "hooks.h"
#include "index/options.h"
#include "kernels/kernels.h"
#include "settings.h"

PG_MODULE_MAGIC;

void
_PG_init(void)
{
	options_register();
	settings_register();
	hooks_install();
	elog(DEBUG1, "batchivf uses its %s kernels", kernels()->name);
}
