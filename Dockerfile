# Untested: this image has never been built.
#
# The official postgres image with batchivf and pgvector, and run in the same way:
#   docker build -t batchivf --build-arg PG_MAJOR=18 .
#   docker run --shm-size=1g -e POSTGRES_PASSWORD=... batchivf
ARG PG_MAJOR=18

FROM postgres:$PG_MAJOR AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev make "postgresql-server-dev-$PG_MAJOR"
WORKDIR /usr/src/batchivf
COPY Makefile *.control ./
COPY tools/include tools/include
COPY src src
RUN make clean && make -j"$(nproc)" && make install DESTDIR=/staged

FROM postgres:$PG_MAJOR
RUN apt-get update \
    && apt-get install -y --no-install-recommends libopenblas0 "postgresql-$PG_MAJOR-pgvector" \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /staged/ /
COPY LICENSE /usr/share/doc/batchivf/copyright
