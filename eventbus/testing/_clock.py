"""Repeatable times and ids."""

import contextlib
import itertools
import random
from collections.abc import Iterator

from eventbus._core import sources


@contextlib.contextmanager
def fixed_clock_and_ids(
    *, start_ns: int = 1_735_689_600_000_000_000, tick_ns: int = 1_000_000, seed: int = 0
) -> Iterator[None]:
    """Make timestamps, durations and ids repeat from run to run, in the whole process.

    The clock starts at `start_ns`, 2025-01-01 UTC by default, and moves on by `tick_ns` each time it is read.
    """
    if not (isinstance(start_ns, int) and isinstance(tick_ns, int) and tick_ns > 0):
        raise ValueError("start_ns must be an integer, and tick_ns a positive one")
    ticks = itertools.count(0, tick_ns)
    real = sources.wall_ns, sources.monotonic_ns, sources.random_bits
    origin = sources.monotonic_ns()
    sources.wall_ns = lambda: start_ns + next(ticks)
    sources.monotonic_ns = lambda: origin + next(ticks)
    sources.random_bits = random.Random(seed).getrandbits
    try:
        yield
    finally:
        sources.wall_ns, sources.monotonic_ns, sources.random_bits = real
