"""Latency percentiles in bounded memory."""

from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import accumulate

from eventbus import (
    AgentExecutionFinishedEvent,
    EndSpanEvent,
    ToolExecutionResultEvent,
    paid_call,
)
from eventbus._spend.stats import MAX_NAMES, OTHER

_RANKS = {"p50": 50, "p95": 95, "p99": 99, "max": 100}
_DIGITS = 3


class Latencies:
    """Counts durations by their first three digits: within 0.5%, and at most 900 counts for each power of ten."""

    def __init__(self) -> None:
        self._groups: defaultdict[str, defaultdict[str, Counter[int]]] = defaultdict(lambda: defaultdict(Counter))

    def __call__(self, event: EndSpanEvent) -> None:
        if event.refused or event.duration_ns is None:
            return
        if call := paid_call(event):
            names, name = self._groups["model"], call.model.model_id
        elif isinstance(event, ToolExecutionResultEvent):
            names, name = self._groups["tool"], event.tool.name
        elif isinstance(event, AgentExecutionFinishedEvent):
            names, name = self._groups["agent"], event.conversational_component.name
        else:
            return
        # RunStats picks its names as calls start and we as they end, so we keep spare ones.
        counts = names[name if name in names or len(names) < 2 * MAX_NAMES else OTHER]
        counts[round(event.duration_ns, _DIGITS - len(str(event.duration_ns)))] += 1

    def percentiles(self, group: str, names: Collection[str]) -> dict[str, dict[str, int | None]]:
        """By nearest rank, for each of `names`. Any other name counts under `OTHER`."""
        merged: defaultdict[str, Counter[int]] = defaultdict(Counter)
        for name, counts in self._groups[group].items():
            merged[name if name in names else OTHER].update(counts)
        return {name: _percentiles(merged[name]) for name in names}


def _percentiles(counts: Counter[int]) -> dict[str, int | None]:
    durations, total = sorted(counts), counts.total()
    up_to = list(zip(durations, accumulate(counts[duration] for duration in durations), strict=True))
    return {
        key: next((duration for duration, seen in up_to if seen * 100 >= rank * total), None)
        for key, rank in _RANKS.items()
    }
