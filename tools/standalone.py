"""Builds and runs the C tests that need another compiler: on emulated Arm, or under libFuzzer."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from tools.cache import SOURCE, cache_dir
from tools.server import Server

CFLAGS = ["-std=gnu11", "-D_GNU_SOURCE", "-g", "-Wall", "-Werror", "-Isrc"]
CFLAGS += ["-fno-math-errno", "-ffp-contract=off"]


def passes(*command: str | Path) -> bool:
    return subprocess.call(command, cwd=SOURCE) == 0


def run_on_arm(test: Path) -> bool:
    """Cross-compile a unit test with the kernels and run it under qemu."""
    program = Server.find().home / f"arm-{test.stem}"
    sources = [test, *SOURCE.glob("src/kernels/*.c")]
    built = passes("aarch64-linux-gnu-gcc", *CFLAGS, "-O3", "-o", program, *sources, "-ldl", "-lm")
    return built and passes("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program)


def fuzz(target: Path, seconds: int) -> bool:
    """Fuzz a target, linked with the sources beside the project's headers that it includes."""
    program = Server.find().home / f"fuzz-{target.stem}"
    headers = re.findall(r'#include "(.*)\.h"', target.read_text())
    sources = [path for header in headers for path in SOURCE.glob(f"src/{header}.c")]
    flags = ["-O1", "-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    corpus = cache_dir("fuzz", target.stem)
    options = [f"-max_total_time={seconds}", f"-artifact_prefix={corpus}-", "-verbosity=0"]
    options += ["-print_final_stats=1", str(corpus), "test/fuzz/seeds"]
    built = passes("clang", *CFLAGS, *flags, "-o", program, target, *sources, "-lm")
    return built and passes(program, *options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=("arm", "fuzz"))
    parser.add_argument("--seconds", type=int, default=60, help="how long to fuzz each target")
    options = parser.parse_args()
    if options.job == "arm":
        results = [run_on_arm(test) for test in sorted(SOURCE.glob("test/*/*_test.c"))]
    else:
        results = [fuzz(target, options.seconds) for target in sorted(SOURCE.glob("test/fuzz/*.c"))]
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    sys.exit(0 if results and all(results) else 1)


if __name__ == "__main__":
    main()
