# Untested: this image has never been built.  It needs the archive of `make dist` beside this file.
FROM ann-benchmarks

ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl gnupg postgresql-common \
    && /usr/share/postgresql-common/pgdg/apt.postgresql.org.sh -y \
    && apt-get install -y --no-install-recommends \
        gcc libc6-dev libopenblas0 make postgresql-18 postgresql-18-pgvector postgresql-server-dev-18 \
    && pip install 'psycopg[binary]>=3.2'

ADD ann_benchmarks/algorithms/batchivf/batchivf-*.tar.gz /usr/src/
RUN make -C /usr/src/batchivf-*/ -j"$(nproc)" install

# The harness gives a run one core, and Docker gives it little shared memory for workers.
RUN pg_conftool 18 main set shared_buffers 4GB \
    && pg_conftool 18 main set maintenance_work_mem 4GB \
    && pg_conftool 18 main set max_parallel_maintenance_workers 0 \
    && pg_conftool 18 main set max_parallel_workers_per_gather 0 \
    && pg_ctlcluster 18 main start \
    && su postgres -c "createuser --superuser root && createdb harness" \
    && pg_ctlcluster 18 main stop

ENV BATCHIVF_DSN="dbname=harness"
ENTRYPOINT ["sh", "-c", "pg_ctlcluster 18 main start && exec python -u run_algorithm.py \"$@\"", "sh"]
