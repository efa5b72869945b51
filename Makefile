# Builds and installs the extension with PGXS: make, make install, make installcheck.
# The developer's goals, which do their own set-up, are in tools/dev.mk.

EXTVERSION := $(shell sed -n "s/^default_version = '\(.*\)'/\1/p" batchivf.control)

DEV_GOALS = demo bench test test-all test-arm test-clients stress sanitize fuzz lint format \
	differential psql dist deb

ifneq ($(filter $(DEV_GOALS),$(MAKECMDGOALS)),)
include tools/dev.mk
else

PG_CONFIG ?= pg_config

MODULE_big = batchivf
OBJS = $(patsubst %.c,%.o,$(sort $(wildcard src/*.c src/*/*.c)))
EXTENSION = $(basename $(wildcard *.control))
DATA = $(wildcard src/sql/*.sql)

# Fused multiply-adds would make distances differ between instruction sets.
PG_CFLAGS = -std=gnu11 -O3 -fno-math-errno -ffp-contract=off -fvisibility=hidden \
	-Wno-declaration-after-statement $(EXTRA_CFLAGS)
# PostgreSQL 15 leaves PGDLLEXPORT empty.
PG_CPPFLAGS = -Isrc -idirafter tools/include -MMD -MP \
	'-DPGDLLEXPORT=__attribute__((visibility("default")))'
SHLIB_LINK = -ldl -lm
override with_llvm = no

PGXS := $(shell $(PG_CONFIG) --pgxs)
ifeq ($(wildcard $(PGXS)),)
$(error no PGXS found with $(PG_CONFIG): install PostgreSQL's server headers, or set PG_CONFIG)
endif

REGRESS = $(sort $(basename $(notdir $(wildcard sql/*.sql))))
ifeq ($(wildcard $(shell $(PG_CONFIG) --sharedir)/extension/vector.control),)
REGRESS := $(filter-out pgvector%,$(REGRESS))
endif
REGRESS_OPTS = --load-extension=batchivf --encoding=UTF8 --no-locale
ifneq ($(wildcard $(dir $(PGXS))../test/isolation/pg_isolation_regress),)
ISOLATION = $(sort $(basename $(notdir $(wildcard test/specs/*.spec))))
ISOLATION_OPTS = --inputdir=test --load-extension=batchivf
endif

UNIT_TESTS = $(basename $(wildcard test/*/*_test.c))
EXTRA_CLEAN = $(OBJS:.o=.d) $(UNIT_TESTS) $(UNIT_TESTS:=.o) $(UNIT_TESTS:=.d)

include $(PGXS)

# Some servers have -O2 in CPPFLAGS, which comes last; the kernels run at half speed without -O3.
override CPPFLAGS := $(filter-out -O2,$(CPPFLAGS))

# A prebuilt server may name a compiler that only its builder had, and that one's newer flags.
ifeq ($(shell command -v $(firstword $(CC))),)
CC = cc
override CFLAGS := $(filter-out -Wmissing-variable-declarations,$(CFLAGS))
endif

$(UNIT_TESTS): %: %.o $(filter src/kernels/%,$(OBJS))
	$(CC) $(CFLAGS) -o $@ $^ $(SHLIB_LINK)

$(OBJS): Makefile
-include $(OBJS:.o=.d) $(UNIT_TESTS:=.d)

endif
