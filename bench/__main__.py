"""Runs sections of the benchmark: make bench ARGS="filters batches --data fashion"."""

import argparse
import importlib.util
import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path

SECTIONS = {
    "headline": "best throughput at each recall beside every peer, build, size, and the plot",
    "batches": "batch sizes, a single query's latency, a new connection, two cores",
    "phases": "the time of each step of a batch, beside the processor's limit; needs perf",
    "recall": "recall with no tuning: targets, k, inner product, unlike queries, ranges",
    "awkward": "recall, and batchivf_recall's own figure, on 200 generated data sets",
    "quantizers": "size and speed of each quantizer, and of store_vectors = off",
    "maxsim": "multivector search beside its exact scan and 0.1.0; data: wordnet, unrelated, zipf",
    "bits": "Hamming search of quantized embeddings beside hnsw and FAISS's binary IVF",
    "filters": "filters by share and strategy beside pgvector, deleted rows, the exact scan",
    "tenants": "key and included columns: Zipf tenants beside FAISS and pgvector, 200,000 tenants",
    "lateral": "the kNN join against the function, and a whole table's self-join",
    "shapes": "each spelling of a search in plain SQL, with this index, hnsw and none",
    "builds": "build and insert speed beside pgvector",
    "upkeep": "an index that is left to autovacuum through growth, drift and churn",
    "serving": "small batches from several clients under row security, with writes",
    "buffers": "shared_buffers at a tenth of the index",
    "scale": "ten times the SIFT set",
    "large": "a build of five million generated vectors of 768 dimensions",
    "shards": "two shards on two cores against two partitions on one",
    "stream": "a million queries through the Python package",
    "frameworks": "a batch in LangChain and LlamaIndex against their own loops over hnsw",
}
SEVERAL_CORES = {"batches", "builds", "upkeep", "serving", "buffers", "large", "shards", "stream"}
PEERS = ("faiss", "faiss-reduced", "symphonyqg", "lorann", "scann", "lance", "hnsw", "ivfflat")
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LANCE_CPU_THREADS")


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:<12}{summary}" for name, summary in SECTIONS.items())
    parser = argparse.ArgumentParser(
        prog="bench",
        description=f"{__doc__}\n\nsections:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", help="any of the above, or all; by default, headline")
    add("--data", nargs="+", help="fashion, sift, wordnet, lemmas, or a NAME_base.fvecs")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="by default, all")
    add("--rows", type=int, help="cut each data set to this many rows, for a trial")
    add("--with", dest="index", default="", help='batchivf\'s index options, as in "lists = 512"')
    add(
        "--rounds",
        type=int,
        default=5,
        help="timed repeats, of which the median counts",
    )
    add(
        "--against",
        metavar="REVISION",
        help="time this tree beside a git revision, and then any sections",
    )
    add("--no-plot", dest="plot", action="store_false", help="skip the plot and its extra recall")
    add("--keep-indexes", action="store_true", help="reuse indexes made by an earlier build")
    options = parser.parse_args()
    if unknown := set(options.sections) - {*SECTIONS, "all"}:
        parser.error(f"unknown section: {', '.join(sorted(unknown))}")
    sections = [*SECTIONS] if "all" in options.sections else options.sections
    options.sections = ["against", *sections] if options.against else sections or ["headline"]
    return options


def main() -> None:
    options = parse_arguments()
    # The libraries read these as they load, so the imports wait until now.
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"), LANCE_LOG="error")
    import faiss

    from bench.database import persistent_cluster, refresh_extension
    from bench.report import Report
    from bench.run import Run, one_core
    from tools.cache import cache_dir
    from tools.server import Server

    server = Server.find(os.environ.get("PG") or "18").install()
    peers = list(options.peers)
    if not server.has_extension("vector"):
        print("This server has no pgvector, so hnsw and ivfflat are left out.\n")
        peers = [peer for peer in peers if peer not in ("hnsw", "ivfflat")]
    if "lorann" in peers and not importlib.util.find_spec("lorann"):
        print(f"LoRANN is left out. To compile it: {sys.executable} -m pip install lorann\n")
        peers.remove("lorann")
    cpuinfo = Path("/proc/cpuinfo").read_text()
    context = {
        "processor": cpuinfo.partition("model name")[2].partition("\n")[0].strip("\t: "),
        "cores": os.cpu_count(),
        "server": server.config("version"),
        "FAISS": f"{faiss.__version__} ({faiss.get_compile_options().strip()})",
    }
    if "avx2" in cpuinfo and "AVX" not in faiss.get_compile_options():
        raise SystemExit("this FAISS does not use AVX2, so it would be no fair peer")
    print("; ".join(f"{name}: {text}" for name, text in context.items()), end="\n\n")

    results = cache_dir("results")
    with persistent_cluster(server) as cluster:
        refresh_extension(cluster, options.keep_indexes)
        for name in options.sections:
            start = time.monotonic()
            print(f"## {name}\n", flush=True)
            report = Report(results / name, context | {"arguments": vars(options)})
            section = importlib.import_module(f"bench.sections.{name}")
            run = Run(
                cluster,
                report,
                options.data,
                peers,
                options.rows,
                options.index,
                options.rounds,
                options.plot,
                options.against,
            )
            with nullcontext() if name in SEVERAL_CORES else one_core(cluster):
                section.measure(run)
            print(f"({time.monotonic() - start:.0f} s; saved as {results / name}.*)\n")


if __name__ == "__main__":
    main()
