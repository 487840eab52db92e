"""Measures contenders side by side, in interleaved rounds, so that a noisy machine hits all alike."""

import gc
import operator
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

# Does the work `count` times. It owns its loop and its set-up, so that both sides pay for them alike.
Contender = Callable[[int], object]


class Row(NamedTuple):
    work: str
    result: str
    target: str = ""
    met: bool | None = None


def compare(
    contenders: Mapping[str, Contender],
    *,
    rounds: int = 15,
    round_seconds: float = 0.03,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Return each contender's median seconds for one unit of work, with each round scaled to the usual pace."""
    counts = {name: _calibrate(contender, round_seconds, clock) for name, contender in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            samples[name].append(_time(contender, counts[name], clock) / counts[name])
    paces = [statistics.geometric_mean(times) for times in zip(*samples.values(), strict=True)]
    usual = statistics.median(paces)
    return {name: usual * statistics.median(map(operator.truediv, times, paces)) for name, times in samples.items()}


def _time(contender: Contender, count: int, clock: Callable[[], float]) -> float:
    gc.collect(1)
    started = clock()
    contender(count)
    return clock() - started


def _calibrate(contender: Contender, seconds: float, clock: Callable[[], float]) -> int:
    contender(1)
    count = 1
    while (elapsed := _time(contender, count, clock)) < seconds / 2:
        count *= 2
    return max(1, round(count * seconds / elapsed))


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def faster_than(work: str, ours: float, peer: str, theirs: float, at_least: float | None = None) -> Row:
    result = f"{theirs / ours:.2f}× as fast as {peer} ({duration(ours)} against {duration(theirs)})"
    return Row(work, result) if at_least is None else Row(work, result, f"≥ {at_least:g}×", theirs / ours >= at_least)


def cost_over(work: str, ours: float, baseline: str, theirs: float, at_most: float | None = None) -> Row:
    result = f"{ours / theirs:.2f}× the cost of {baseline} ({duration(ours)} against {duration(theirs)})"
    return Row(work, result) if at_most is None else Row(work, result, f"≤ {at_most:g}×", ours / theirs <= at_most)
