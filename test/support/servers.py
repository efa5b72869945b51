"""Keeping a server busy, and noticing that it crashed."""

import re
import threading
from contextlib import contextmanager

import pytest

CRASH = re.compile(r"TRAP:|PANIC:|Sanitizer|runtime error:|terminated by signal (?!9\b)")


def assert_no_crash(log):
    if crash := CRASH.search(log):
        pytest.fail(f"the server crashed:\n{log[crash.start() :][:4000]}", pytrace=False)


@contextmanager
def repeating(*actions, ends_with=()):
    """Call each action over and over in a thread of its own while the block runs.

    An exception listed in `ends_with` ends its thread quietly; any other fails the test.
    Yields how often each has finished.
    """
    stop = threading.Event()
    counts = [0] * len(actions)
    failures = []

    def run(number):
        try:
            while not stop.is_set():
                actions[number]()
                counts[number] += 1
        except ends_with:
            pass
        except BaseException as failure:
            failures.append(failure)
            counts[:] = [float("inf")] * len(counts)  # so that nobody waits for them

    threads = [threading.Thread(target=run, args=[i]) for i in range(len(actions))]
    for thread in threads:
        thread.start()
    try:
        yield counts
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    if failures:
        raise failures[0]
