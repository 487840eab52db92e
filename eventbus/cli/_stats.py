"""Print the totals of recordings by model, agent and tool, or by tenant, day, hour or route."""

import argparse
import csv
import io
import json
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from itertools import accumulate, islice
from typing import Any

from eventbus import (
    AgentExecutionFinishedEvent,
    EndSpanEvent,
    Event,
    FeedbackEvent,
    Span,
    StartSpanEvent,
    ToolExecutionResultEvent,
    is_masked,
    paid_call,
)
from eventbus._spend.calls import value_under
from eventbus._spend.prices import Prices, to_decimal, to_units
from eventbus._spend.stats import MAX_NAMES, OTHER
from eventbus._support.bounded import Bounded
from eventbus._text.describe import as_text
from eventbus._text.terminal import (
    clip,
    counted,
    encodable,
    escape,
    format_cost,
    format_count,
    format_duration,
    paint,
    wants_color,
)
from eventbus.cli import _options as options
from eventbus.cli._filters import Selection, add_files_argument, add_filters, resolve, trace_of
from eventbus.cli._status import say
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

    def begin(self, runs: dict[str | None, RunFacts], picked: set[str | None]) -> None:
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


class Cuts:
    """Pairs each span's start with its end, in either order, as files may be given in any."""

    def __init__(self) -> None:
        self._starts: Bounded[str] = Bounded()
        self._ends: Bounded[str] = Bounded()
        self._has_forgotten = False

    def add(self, event: StartSpanEvent | EndSpanEvent) -> None:
        if event.owns_span and (span := event.span):
            is_start = isinstance(event, StartSpanEvent)
            same, opposite = (self._starts, self._ends) if is_start else (self._ends, self._starts)
            if opposite.pop(span.span_id, None) is None and same.add(span.span_id, span.trace_id) and is_start:
                self._has_forgotten = True

    def warning(self) -> str | None:
        if not (runs := len(set(self._ends.values()))):
            return None
        doubt = ", or too many spans were open to tell" * self._has_forgotten
        return f"the totals may be too low: these files lack the beginning of {counted(runs, 'run')}{doubt}"


_CALLS = {"model": ("llm_calls", "model_calls"), "agent": ("agent_calls",), "tool": ("tool_calls",)}
_USAGE_HEADINGS = ["tokens in", "tokens out", "cost"]
_BATCH = 100
_MAX_NAME = 60
# What makes a spreadsheet take a cell for a formula, with the full-width forms.
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    parser.add_argument(
        "--by",
        action="extend",
        default=[],
        type=_keys,
        metavar="KEY",
        help="one table, by a tag's prefix, a metadata key, day, hour, route, model, agent or tool; as in day,tenant",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    form.add_argument("--csv", action="store_true", help="print the table of --by (default: model) as CSV")
    options.add_price_option(parser)
    add_filters(parser)


def _keys(text: str) -> list[str]:
    keys = [key.strip() for key in text.split(",")]
    if not all(keys):
        raise argparse.ArgumentTypeError(f"{text!r} has an empty key")
    return keys


def run(args: argparse.Namespace) -> int:
    keys = list(dict.fromkeys(args.by or ["model"] * args.csv))
    if sum(key.lower() in CALL_KEYS for key in keys) > 1:
        raise argparse.ArgumentError(None, f"--by takes only one of model, agent and tool, not {','.join(keys)}")
    groups = Groups(keys, dict(args.price)) if keys else None
    stats, latencies, cuts, count = RunStats(prices=dict(args.price)), Latencies(), Cuts(), 0
    events = Selection(args, groups).events()
    # Reading and counting take turns, which is quicker than switching between them at each event.
    while batch := list(islice(events, _BATCH)):
        count += len(batch)
        for event in batch:
            if isinstance(event, FeedbackEvent):  # it may come days later, and is no part of the duration
                continue
            stats(event)
            if isinstance(event, EndSpanEvent):
                latencies(event)
                cuts.add(event)
            elif isinstance(event, StartSpanEvent):
                cuts.add(event)
            if groups:
                groups.add(event)
    if warning := cuts.warning():
        say(warning)
    if args.json:
        print(json.dumps(_report(count, stats, latencies, groups), indent=2))
    elif groups and args.csv:
        print(encodable(_csv(groups), sys.stdout), end="")
    else:
        lines = [f"{'events':<13}{count:,}", str(stats), *_details(stats)]
        for table in [_group_table(groups)] if groups else _call_tables(stats, latencies):
            heading, *body = _aligned(list(table), len(keys) or 1)
            lines += ["", paint(heading, "bold", wants_color(sys.stdout)), *body]
        print(encodable("\n".join(lines), sys.stdout))
    return 0


def _report(count: int, stats: RunStats, latencies: Latencies, groups: Groups | None) -> dict[str, Any]:
    report = {"events": count, **stats.to_dict()}
    for group in _CALLS:
        rows = report[f"by_{group}"]
        for name, percentiles in latencies.percentiles(group, rows).items():
            rows[name]["latency_ns"] = percentiles
    if groups:
        report["rows"] = [{"by": dict(zip(groups.keys, key, strict=True)), **_plain(row)} for key, row in groups.rows()]
    return report


def _plain(row: dict[str, Any]) -> dict[str, Any]:
    return {name: f"{value:f}" if isinstance(value, Decimal) else value for name, value in row.items()}


def _csv(groups: Groups) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow([*map(_as_text_cell, groups.keys), *COLUMNS])
    writer.writerows([*map(_as_text_cell, key), *_plain(row).values()] for key, row in groups.rows())
    return text.getvalue()


def _as_text_cell(name: str) -> str:
    """Where cells are split at semicolons, a formula may also begin after one."""
    parts = escape(name).split(";")
    return ";".join("'" * part.lstrip(' "').startswith(_FORMULA_STARTS) + part for part in parts)


def _details(stats: RunStats) -> Iterator[str]:
    counts = [f"{count:,} {_name(name)}" for name, count in stats.usage.details.items() if count]
    if counts:
        yield f"{'details':<13}{', '.join(counts)}"


def _group_table(groups: Groups) -> Iterator[list[str]]:
    yield [*map(_name, groups.keys), "runs", "failed", "stopped", "paid calls", "tool calls", *_USAGE_HEADINGS]
    for key, row in groups.rows():
        runs = row["runs"], row["failed_runs"], row["stopped_runs"]
        counts = *runs, row["llm_calls"] + row["model_calls"], row["tool_calls"]
        without_usage = row["calls_missing_usage"] + row["calls_unfinished"]
        unpriced = row["calls_missing_price"] + row["calls_partly_priced"] + row["calls_unfinished"]
        usage = _usage_cells(row["input_tokens"], row["output_tokens"], row["cost"], without_usage, unpriced)
        yield [*map(_name, key), *map(format_count, counts), *usage]


def _call_tables(stats: RunStats, latencies: Latencies) -> list[Iterable[list[str]]]:
    return [_table(group, rows, latencies) for group in _CALLS if (rows := getattr(stats, f"by_{group}"))]


def _table(group: str, rows: Mapping[str, Totals], latencies: Latencies) -> Iterator[list[str]]:
    has_usage = any(map(_has_spent, rows.values()))
    yield [group, "calls", "failed", "p50", "p95", "p99", "max", *(_USAGE_HEADINGS * has_usage)]
    percentiles = latencies.percentiles(group, rows)
    calls = {name: [getattr(row, kind) for kind in _CALLS[group]] for name, row in rows.items()}
    totals = {name: sum(kind.total for kind in kinds) for name, kinds in calls.items()}
    for name in sorted(rows, key=lambda name: (-totals[name], name)):
        counts = totals[name], sum(kind.failed + kind.timed_out for kind in calls[name])
        times = ["-" if time is None else format_duration(time) for time in percentiles[name].values()]
        yield [_name(name), *map(format_count, counts), *times, *(_usage_of(rows[name]) if has_usage else [])]


def _has_spent(row: Totals) -> bool:
    return bool(row.llm_calls.total or row.model_calls.total or row.cost)


def _usage_of(row: Totals) -> list[str]:
    if not (row.llm_calls.total or row.model_calls.total):
        return ["-", "-", format_cost(row.cost) if row.cost else "-"]
    usage, unfinished = row.usage, unfinished_calls(row)
    unpriced = row.calls_missing_price + row.calls_partly_priced + unfinished
    return _usage_cells(
        usage.input_tokens, usage.output_tokens, row.cost, row.calls_missing_usage + unfinished, unpriced
    )


def _usage_cells(sent: int | None, got: int | None, cost: Decimal | None, no_usage: int, unpriced: int) -> list[str]:
    cells = [(format_count(sent), no_usage), (format_count(got), no_usage), (format_cost(cost), unpriced)]
    return [f">= {text}" if missing and text != "unknown" else text for text, missing in cells]


def _name(name: str) -> str:
    return escape(clip(name, _MAX_NAME))


def _aligned(table: list[list[str]], names: int) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        yield "  ".join([*map(str.ljust, row[:names], widths), *map(str.rjust, row[names:], widths[names:])])
