# The developer's goals; docs/development.md describes them.
#
# Each installs what it needs, builds outside the checkout, and uses a private copy of the
# server and throw-away clusters.  PG is a major version or the path of a pg_config.

PG ?= $(PG_CONFIG)
export PG
export PYTHONPATH = $(CURDIR)/python/src
export PYTHONDONTWRITEBYTECODE = 1

# run PROFILE MODULE ARGUMENTS...
run = @sh tools/run

.PHONY: $(DEV_GOALS)
.NOTPARALLEL:

demo:
	$(run) demo bench.demo

bench:
	$(run) bench bench $(ARGS)

test:
	$(run) test tools.suite $(ONLY) $(if $(ACCEPT),--accept) -- $(ARGS)

test-all:
	$(run) test tools.suite $(ONLY) --servers $(or $(SERVERS),15 16 17 18) --flavor strict -- $(ARGS)

test-clients:
	$(run) clients tools.suite $(or $(ONLY),clients) -- $(ARGS)

stress:
	$(run) test tools.suite $(or $(ONLY),pytest) -- -m stress --scale $(or $(SCALE),20) $(ARGS)

# Debian 12's server deadlocks in gettext when libasan is preloaded.
sanitize:
	$(run) test tools.suite $(or $(ONLY),unit regress isolation) --servers $(or $(PG),18) \
		--flavor sanitize -- $(ARGS)

differential:
	$(run) test tools.differential $(if $(COUNT),--count $(COUNT)) $(if $(SEED),--seed $(SEED)) \
		$(if $(REV),--revision $(REV)) $(if $(ONLY),--only $(ONLY)) $(ARGS)

test-arm:
	$(run) arm tools.standalone arm

fuzz:
	$(run) fuzz tools.standalone fuzz --seconds $(or $(TIME),60)

lint:
	$(run) lint tools.lint $(ONLY)

format:
	$(run) lint tools.lint --format $(ONLY)

psql:
	$(run) test tools.psql $(ARGS)

dist:
	$(run) test tools.package dist $(EXTVERSION)

deb:
	$(run) deb tools.package deb $(EXTVERSION)
