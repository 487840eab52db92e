"""Totals in rows that add up: by a tag's prefix, a metadata key, day, hour, route, model, agent or tool."""

from collections import Counter
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from typing import Any

from eventbus import Event, Span, is_masked
from eventbus._spend.calls import value_under
from eventbus._spend.prices import Prices, to_decimal, to_units
from eventbus._spend.stats import OTHER
from eventbus._text.describe import as_text
from eventbus.cli._filters import resolve, trace_of
from eventbus.listeners import RunStats, Totals
from eventbus.recording._outcomes import STOPPED, RunFacts
from eventbus.recording._summary import unfinished_calls

NONE = "(none)"
MASKED_VALUE = "(masked)"
#: `RunStats` has rows for these.
CALL_KEYS = ("model", "agent", "tool")
_PERIODS = {"day": "%Y-%m-%d", "hour": "%Y-%m-%d %H:00"}
_BUILT_IN = (*_PERIODS, "route", *CALL_KEYS)
_RUN_COUNTS = ("runs", "failed_runs", "stopped_runs")
_GAPS = ("calls_missing_usage", "calls_missing_price", "calls_partly_priced", "calls_unfinished")
COLUMNS = (*_RUN_COUNTS, "llm_calls", "model_calls", "tool_calls", "input_tokens", "output_tokens", "cost", *_GAPS)

Key = tuple[str, ...]


class Groups:
    """Hears the events twice: in `survey`, and in `add` once every run is known."""

    def __init__(self, keys: list[str], prices: Prices) -> None:
        self.keys = [key.lower() if key.lower() in _BUILT_IN else key for key in keys]
        self._call_key = next((key for key in self.keys if key in CALL_KEYS), None)
        self._prices = prices
        self._folded_keys = {key.rstrip(":").casefold() for key in keys}
        #: Whether each metadata key was ever revealed, and each run's values of those that were asked for.
        self._metadata_keys: dict[str, bool] = {}
        self._metadata: dict[str, set[tuple[str, str]]] = {}
        self._names: list[str] = []
        self._runs: dict[str | None, RunFacts] = {}
        self._stats: dict[Key, RunStats] = {}
        self._members: dict[Key, set[RunFacts]] = {}
        self._last: tuple[Span, Key] | None = None

    def survey(self, event: Event) -> None:
        if span := event.span:
            for name, value in span.metadata.items():
                self._metadata_keys[name] = self._metadata_keys.get(name) or not is_masked(value)
                if name.casefold() in self._folded_keys and not is_masked(value):
                    self._metadata.setdefault(span.trace_id, set()).add((name, as_text(value)))

    def begin(self, runs: dict[str | None, RunFacts]) -> None:
        self._runs = runs
        prefixes = {tag.partition(":")[0] for run in runs.values() for tag in run.named("tag") if ":" in tag}
        self._names = [self._resolve(key, prefixes) for key in self.keys if key not in CALL_KEYS]

    def add(self, event: Event) -> None:
        span, run = event.span, self._runs[trace_of(event)]
        if span and self._last and self._last[0] is span:
            key = self._last[1]
        else:
            key = tuple(self._value(name, event, run) for name in self._names)
            self._members.setdefault(key, set()).add(run)
            self._last = (span, key) if span else None
        if key not in self._stats:
            self._stats[key] = RunStats(prices=self._prices)
        self._stats[key](event)

    def rows(self) -> list[tuple[Key, dict[str, Any]]]:
        """By time where that comes first, and else the costliest first. Rows without a key come last."""
        rows = [row for key in self._stats for row in self._rows_of(key)]
        is_by_time = self.keys[0] in _PERIODS
        rows.sort(key=lambda row: (row[0][0] * is_by_time, NONE in row[0], -row[1]["cost"], -row[1]["runs"], row[0]))
        return [(key, _with_unknowns(counts)) for key, counts in rows]

    def _resolve(self, key: str, prefixes: Collection[str]) -> str:
        """A tag's prefix is returned with its colon, and a metadata key with a dot before it."""
        if key in _BUILT_IN:
            return key
        known = {*prefixes} if key.endswith(":") else {*prefixes, *self._metadata_keys, *_BUILT_IN}
        name = resolve(key.rstrip(":"), known, "tag prefix or metadata key")
        if name in prefixes:
            return f"{name}:"
        if not self._metadata_keys.get(name):
            raise ValueError(f"the metadata {name!r} is masked in the recording; reveal it there, or make it a tag")
        return f".{name}"

    def _value(self, name: str, event: Event, run: RunFacts) -> str:
        """A span's own value comes first, so that a job which serves several tenants is split among them."""
        span = event.span
        if name in _PERIODS:
            began = run.began if span and run.began is not None else event.timestamp
            return datetime.fromtimestamp(max(began, 0) // 10**9, UTC).strftime(_PERIODS[name])
        if name == "route":
            return (span and run.route) or NONE
        if span is None:
            return NONE
        if not name.startswith("."):
            tagged = value_under(name, span.tags, run.named("tag"))
            return NONE if tagged is None else tagged
        if (value := span.metadata.get(name[1:])) is not None:
            return MASKED_VALUE if is_masked(value) else as_text(value)
        values = [text for key, text in self._metadata.get(span.trace_id, ()) if key == name[1:] and text]
        return values[0] if len(values) == 1 else NONE

    def _rows_of(self, key: Key) -> Iterator[tuple[Key, Counter[str]]]:
        stats, runs = self._stats[key], [run for run in self._members[key] if run.trace_id]
        rest = _counts(stats)
        if self._call_key is None:
            rest.update(_run_counts(runs))
            yield key, rest
            return
        rows = {name: _counts(row) for name, row in getattr(stats, f"by_{self._call_key}").items()}
        for counts in rows.values():
            rest.subtract(counts)
        rows[NONE] = rest
        for run in runs:
            names = {name if name in rows else OTHER for name in run.named(self._call_key)} & rows.keys()
            for name in names or [NONE]:
                rows[name].update(_run_counts([run]))
        place = self.keys.index(self._call_key)
        yield from (((*key[:place], name, *key[place:]), row) for name, row in rows.items() if any(row.values()))


def _run_counts(runs: list[RunFacts]) -> dict[str, int]:
    states = Counter(run.state for run in runs)
    return {"runs": len(runs), "failed_runs": states["error"], "stopped_runs": states[STOPPED]}


def _counts(totals: Totals) -> Counter[str]:
    """Whole numbers, so that what is left for the row without a key is exact."""
    counts = {name: getattr(totals, name).total for name in ("llm_calls", "model_calls", "tool_calls")}
    counts |= {name: getattr(totals.usage, name) or 0 for name in ("input_tokens", "output_tokens")}
    counts |= {name: getattr(totals, name) for name in _GAPS[:3]}
    counts |= {"calls_unfinished": unfinished_calls(totals), "cost": to_units(totals.cost) if totals.cost else 0}
    return Counter(counts)


def _with_unknowns(counts: Counter[str]) -> dict[str, Any]:
    row: dict[str, Any] = {name: counts[name] for name in COLUMNS}
    row["cost"] = to_decimal(row["cost"])
    for name, gap in (("input_tokens", "usage"), ("output_tokens", "usage"), ("cost", "price")):
        if not row[name] and (counts[f"calls_missing_{gap}"] or counts["calls_unfinished"]):
            row[name] = None
    return row
