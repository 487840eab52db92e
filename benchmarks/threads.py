"""Threads, each with its own block."""

import os
import platform
import sys
import threading
from collections.abc import Iterator

from benchmarks.harness import Contender, Row, compare
from benchmarks.ours import build_and_deliver, chunk_listeners, in_block


def in_threads(threads: int) -> Contender:
    def contender(count: int) -> None:
        works = [in_block(chunk_listeners(), build_and_deliver) for _ in range(threads)]
        started = [threading.Thread(target=work, args=[count]) for work in works]
        for thread in started:
            thread.start()
        for thread in started:
            thread.join()

    return contender


def run() -> Iterator[Row]:
    sizes = [1, 2, 4, 8]
    times = compare({str(size): in_threads(size) for size in sizes}, rounds=7, round_seconds=0.1)
    lock = "with the GIL" if getattr(sys, "_is_gil_enabled", lambda: True)() else "free-threaded"
    work = f"Events a second in all, by threads (Python {platform.python_version()}, {lock}, {os.cpu_count()} cores)"
    yield Row(work, "; ".join(f"{size}: {size / times[str(size)] / 1e6:.2f} million" for size in sizes))
