"""Checks or formats the sources: layers, clang-format, -Werror, clang-tidy, ruff and mypy."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools import layers
from tools.cache import SOURCE, cache_dir
from tools.server import Server

C_FILES = ("src/**/*.[ch]", "test/**/*.[ch]", "bench/**/*.[ch]")
PYTHON_FILES = ("bench/**/*.py", "python/**/*.py", "test/**/*.py", "tools/**/*.py")
# Versions of clang-format disagree, so the environment has a pinned one.
CLANG_FORMAT = str(Path(sys.executable).with_name("clang-format"))


def find(patterns: tuple[str, ...], under: list[Path]) -> list[str]:
    paths = (path.relative_to(SOURCE) for pattern in patterns for path in SOURCE.glob(pattern))
    return sorted(str(path) for path in paths if any(map(path.is_relative_to, under)))


def passes(command: list[str], files: list[str]) -> bool:
    return not files or subprocess.call(command + files, cwd=SOURCE) == 0


def tidy(server: Server, files: list[str]) -> bool:
    flags = ["-std=gnu11", "-D_GNU_SOURCE", "-DUSE_ASSERT_CHECKING", "-Isrc"]
    flags += ["-isystem", server.config("includedir-server"), "-idirafter", "tools/include"]
    flags += ["-idirafter", server.config("includedir")]

    def check(file: str) -> bool:
        command = ["clang-tidy", "--quiet", file, "--", *flags]
        result = subprocess.run(command, cwd=SOURCE, capture_output=True, text=True, check=False)
        if result.returncode:
            print(result.stdout or result.stderr, end="", flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return all(list(pool.map(check, files)))


def layered() -> bool:
    found = layers.problems(SOURCE / "src")
    for problem in found:
        print(f"src: {problem}", flush=True)
    return not found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("under", nargs="*", type=Path, default=[Path()], help="files or folders")
    parser.add_argument("--format", action="store_true", help="rewrite the files instead")
    options = parser.parse_args()
    c_files, python_files = find(C_FILES, options.under), find(PYTHON_FILES, options.under)
    ruff = [sys.executable, "-m", "ruff", "--quiet"]
    os.environ["RUFF_NO_CACHE"] = "true"

    if options.format:
        passes([CLANG_FORMAT, "-i"], c_files)
        passes([*ruff, "check", "--fix-only"], python_files)
        passes([*ruff, "format"], python_files)
        return

    server = Server.find(flavor="strict")
    compiled = [file for file in c_files if file.startswith("src/") and file.endswith(".c")]
    if compiled:
        server.make(*(file.removesuffix(".c") + ".o" for file in compiled))
    typed = [file for file in python_files if file.startswith(("bench/", "python/", "tools/"))]
    mypy = [sys.executable, "-m", "mypy", f"--cache-dir={cache_dir('mypy', server.home.name)}"]
    checks = {
        "layers": not any(file.startswith("src/") for file in c_files) or layered(),
        "clang-format": passes([CLANG_FORMAT, "--dry-run", "--Werror"], c_files),
        "clang-tidy": tidy(server, compiled),
        "ruff check": passes([*ruff, "check", "--output-format=concise"], python_files),
        "ruff format": passes([*ruff, "format", "--diff"], python_files),
        "mypy": passes(mypy, typed),
    }
    if failed := [name for name, passed in checks.items() if not passed]:
        sys.exit(f"lint failed: {', '.join(failed)}")
    print("lint is clean")


if __name__ == "__main__":
    main()
