"""Print the totals of recordings by model, agent and tool, or by tenant, provider, month, day or route."""

import argparse
import csv
import io
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from datetime import UTC, datetime
from itertools import accumulate
from typing import Any

from eventbus import EndSpanEvent, Event, FeedbackEvent, StartSpanEvent, is_masked, paid_call
from eventbus._core.event import trace_of
from eventbus._spend.calls import value_under
from eventbus._spend.prices import Prices, to_decimal, to_units
from eventbus._spend.stats import MAX_NAMES, OTHER, kind_of
from eventbus._support.bounded import Bounded
from eventbus._text import as_text, clip, counted, encodable, escape, format_cost, format_count, format_duration
from eventbus.cli import _options as options
from eventbus.cli._filters import add_files_argument, add_filters, picked_events, resolve
from eventbus.cli._options import print_json, print_lines, say, styled
from eventbus.listeners import RunStats, Totals
from eventbus.recording._outcomes import STOPPED, RunFacts
from eventbus.recording._summary import unfinished_calls

NONE = "(none)"
# `RunStats` has rows for these.
_CALL_KEYS = ("model", "agent", "tool")
_PERIODS = {"month": "%Y-%m", "day": "%Y-%m-%d", "hour": "%Y-%m-%d %H:00"}
_BUILT_IN = (*_PERIODS, "route", "provider", *_CALL_KEYS)

Key = tuple[str, ...]


class _CallRows(RunStats):
    """Totals by a name and a provider, which take the place of `by_model`. All work is in one row, so they add up."""

    def __init__(self, call_key: str | None, prices: Prices) -> None:
        super().__init__(prices=prices)
        self._slot = None if call_key is None else _CALL_KEYS.index(call_key)
        #: The trace ids of each row.
        self.runs: dict[Key, set[str | None]] = {}

    def _locate(self, event: Any, kind: str | None, owns_span: bool) -> Any:
        names, call = super()._locate(event, kind, owns_span), paid_call(event)
        row = (self._slot is not None and names[self._slot]) or NONE, (call and call.model.provider) or NONE
        row = row if row in self.runs or len(self.runs) < MAX_NAMES - 1 else (OTHER, OTHER)
        self.runs.setdefault(row, set()).add(trace_of(event))
        return row, None, names[2]


class Groups:
    """Hears the events twice: in `survey`, and in `add` once every run is known."""

    def __init__(self, keys: list[str], prices: Prices) -> None:
        self.keys = [key.lower() if key.lower() in _BUILT_IN else key for key in keys]
        self._call_key = next((key for key in self.keys if key in _CALL_KEYS), None)
        self._prices = prices
        self._folded_keys = {key.rstrip(":").casefold() for key in keys}
        #: Whether each metadata key was ever revealed, and each run's values of those that were asked for.
        self._metadata_keys: dict[str, bool] = {}
        self._metadata: dict[str, set[tuple[str, str]]] = {}
        self._names: list[str] = []
        self._runs: dict[str | None, RunFacts] = {}
        self._stats: dict[Key, _CallRows] = {}

    def survey(self, event: Event) -> None:
        if span := event.span:
            for name, value in span.metadata.items():
                self._metadata_keys[name] = self._metadata_keys.get(name) or not is_masked(value)
                if name.casefold() in self._folded_keys and not is_masked(value):
                    self._metadata.setdefault(span.trace_id, set()).add((name, as_text(value)))

    def begin(self, runs: dict[str | None, RunFacts], picked: set[str | None]) -> None:
        self._runs = runs
        prefixes = {tag.partition(":")[0] for run in runs.values() for tag in run.named("tag") if ":" in tag}
        self._names = [self._resolve(key, prefixes) for key in self.keys if key not in ("provider", *_CALL_KEYS)]

    def add(self, event: Event) -> None:
        key = tuple(self._value(name, event, self._runs[trace_of(event)]) for name in self._names)
        if key not in self._stats:
            self._stats[key] = _CallRows(self._call_key, self._prices)
        self._stats[key](event)

    def rows(self) -> list[tuple[Key, dict[str, Any]]]:
        """By time where that comes first, and else the costliest first. Rows without a key come last."""
        rows = [row for key in self._stats for row in self._rows_of(key)]
        is_by_time = self.keys[0] in _PERIODS
        rows.sort(
            key=lambda row: (row[0][0] * is_by_time, NONE in row[0], -(row[1]["cost"] or 0), -row[1]["runs"], row[0])
        )
        return rows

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
            return "(masked)" if is_masked(value) else as_text(value)
        values = [text for key, text in self._metadata.get(span.trace_id, ()) if key == name[1:] and text]
        return values[0] if len(values) == 1 else NONE

    def _rows_of(self, key: Key) -> Iterator[tuple[Key, dict[str, Any]]]:
        stats = self._stats[key]
        totals: dict[Any, Totals] = stats.by_model
        joined: defaultdict[Key, list[Key]] = defaultdict(list)
        for name, provider in stats.runs:
            joined[name, provider if "provider" in self.keys else NONE].append((name, provider))
        runs = {row: set().union(*(stats.runs[part] for part in parts)) for row, parts in joined.items()}
        for (name, provider), parts in joined.items():
            # A run counts in a row without a name only if it has no row with one.
            named = (ids for row, ids in runs.items() if row.count(NONE) < (name, provider).count(NONE))
            own = [self._runs[trace_id] for trace_id in runs[name, provider].difference(*named) if trace_id]
            row = _row(own, [totals[part] for part in parts if part in totals])
            if any(row.values()) or not (self._call_key or "provider" in self.keys):
                row["provider"] = ",".join(sorted({part[1] for part in parts} - {NONE})) or None
                values, given = iter(key), {self._call_key: name, "provider": provider}
                yield tuple(given[one] if one in given else next(values) for one in self.keys), row


_COUNTS = ("llm_calls", "model_calls", "tool_calls")
_TOKENS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
_GAPS = ("calls_missing_usage", "calls_missing_price", "calls_partly_priced")


def _row(runs: list[RunFacts], parts: list[Totals]) -> dict[str, Any]:
    """A sum of 0 that lacks some call is unknown."""
    states, usages = Counter(run.state for run in runs), [part.usage for part in parts]
    gaps = {name: sum(getattr(part, name) for part in parts) for name in _GAPS}
    unfinished = gaps["calls_unfinished"] = sum(map(unfinished_calls, parts))
    no_tokens, no_cost = (None if gaps[name] or unfinished else 0 for name in _GAPS[:2])
    tokens = {name: sum(getattr(usage, name) or 0 for usage in usages) or no_tokens for name in _TOKENS}
    cost = sum(to_units(part.cost) for part in parts if part.cost) or no_cost
    return {
        "runs": len(runs),
        "failed_runs": states["error"],
        "stopped_runs": states[STOPPED],
        **{name: sum(getattr(part, name).total for part in parts) for name in _COUNTS},
        **{name: tokens[name] for name in _TOKENS[:2]},
        "cost": None if cost is None else to_decimal(cost),
        **{name: tokens[name] for name in _TOKENS[2:]},
        "provider": None,
        **gaps,
    }


_RANKS = {"p50": 50, "p95": 95, "p99": 99, "max": 100}
_DIGITS = 3


class Latencies:
    """Counts durations by their first three digits: within 0.5%, and at most 900 counts for each power of ten."""

    def __init__(self) -> None:
        self._groups: defaultdict[str, defaultdict[str, Counter[int]]] = defaultdict(lambda: defaultdict(Counter))

    def add(self, event: Any) -> None:
        kind, call = kind_of(type(event)), paid_call(event)
        is_timed = event.duration_ns is not None and not (event.refused or getattr(event, "replayed", None))
        if not (is_timed and (call or kind in ("tool", "agent"))):
            return
        if call:
            names, name = self._groups["model"], call.model.model_id
        elif kind == "tool":
            names, name = self._groups["tool"], event.tool.name
        else:
            names, name = self._groups["agent"], event.conversational_component.name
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

    def add(self, event: Event) -> None:
        if isinstance(event, StartSpanEvent | EndSpanEvent) and event.owns_span and (span := event.span):
            is_start = isinstance(event, StartSpanEvent)
            same, opposite = (self._starts, self._ends) if is_start else (self._ends, self._starts)
            if opposite.pop(span.span_id, None) is None and same.add(span.span_id, span.trace_id) and is_start:
                self._has_forgotten = True

    def warn(self) -> None:
        if runs := len(set(self._ends.values())):
            doubt = ", or too many spans were open to tell" * self._has_forgotten
            say(f"the totals may be too low: these files lack the beginning of {counted(runs, 'run')}{doubt}")


_CALLS = {"model": ("llm_calls", "model_calls"), "agent": ("agent_calls",), "tool": ("tool_calls",)}
_USAGE_HEADINGS = ["tokens in", "tokens out", "cost"]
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
        help=f"one table, by a tag's prefix, a metadata key or {', '.join(_BUILT_IN)}; as in day,tenant",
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
    if sum(key.lower() in _CALL_KEYS for key in keys) > 1:
        raise argparse.ArgumentError(None, f"--by takes only one of model, agent and tool, not {','.join(keys)}")
    groups = Groups(keys, dict(args.price)) if keys else None
    stats, latencies, cuts, count = RunStats(prices=dict(args.price)), Latencies(), Cuts(), 0
    for event in picked_events(args, groups):
        count += 1
        if isinstance(event, FeedbackEvent):  # it may come days later, and is no part of the duration
            continue
        stats(event)
        cuts.add(event)
        if isinstance(event, EndSpanEvent):
            latencies.add(event)
        if groups:
            groups.add(event)
    cuts.warn()
    if args.json:
        print_json(_report(count, stats, latencies, groups))
    elif groups and args.csv:
        print(encodable(_csv(groups), sys.stdout), end="")
    else:
        lines = [f"{'events':<13}{count:,}", str(stats)]
        if details := [f"{number:,} {name_cell(name)}" for name, number in stats.usage.details.items() if number]:
            lines.append(f"{'details':<13}{', '.join(details)}")
        tables = (_table(group, rows, latencies) for group in _CALLS if (rows := getattr(stats, f"by_{group}")))
        for table in [_group_table(groups)] if groups else tables:
            lines += ["", *aligned(list(table), len(keys) or 1)]
        print_lines(lines)
    return 0


def _report(count: int, stats: RunStats, latencies: Latencies, groups: Groups | None) -> dict[str, Any]:
    report = {"events": count, **stats.to_dict()}
    for group in _CALLS:
        rows = report[f"by_{group}"]
        for name, percentiles in latencies.percentiles(group, rows).items():
            rows[name]["latency_ns"] = percentiles
    if groups:
        report["rows"] = [{"by": dict(zip(groups.keys, key, strict=True)), **row} for key, row in groups.rows()]
    return report


def _csv(groups: Groups) -> str:
    columns = [name for name in _row([], []) if name != "provider" or name not in groups.keys]
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow([*map(_as_text_cell, groups.keys), *columns])
    for key, row in groups.rows():
        cost = None if row["cost"] is None else f"{row['cost']:f}"
        cells = row | {"cost": cost, "provider": _as_text_cell(row["provider"] or "")}
        writer.writerow([*map(_as_text_cell, key), *map(cells.get, columns)])
    return text.getvalue()


def _as_text_cell(name: str) -> str:
    """Where cells are split at semicolons, a formula may also begin after one."""
    parts = escape(name).split(";")
    return ";".join("'" * part.lstrip(' "').startswith(_FORMULA_STARTS) + part for part in parts)


def _group_table(groups: Groups) -> Iterator[list[str]]:
    yield [*map(name_cell, groups.keys), "runs", "failed", "stopped", "paid calls", "tool calls", *_USAGE_HEADINGS]
    for key, row in groups.rows():
        runs = row["runs"], row["failed_runs"], row["stopped_runs"]
        counts = *runs, row["llm_calls"] + row["model_calls"], row["tool_calls"]
        yield [*map(name_cell, key), *map(format_count, counts), *_usage_cells(row)]


def _table(group: str, rows: Mapping[str, Totals], latencies: Latencies) -> Iterator[list[str]]:
    has_usage = any(row.llm_calls.total or row.model_calls.total or row.cost for row in rows.values())
    yield [group, "calls", "failed", "p50", "p95", "p99", "max", *(_USAGE_HEADINGS * has_usage)]
    percentiles = latencies.percentiles(group, rows)
    calls = {name: [getattr(row, kind) for kind in _CALLS[group]] for name, row in rows.items()}
    totals = {name: sum(kind.total for kind in kinds) for name, kinds in calls.items()}
    for name in sorted(rows, key=lambda name: (-totals[name], name)):
        counts = totals[name], sum(kind.failed + kind.timed_out for kind in calls[name])
        times = ["-" if time is None else format_duration(time) for time in percentiles[name].values()]
        yield [name_cell(name), *map(format_count, counts), *times, *(_usage_of(rows[name]) if has_usage else [])]


def _usage_of(row: Totals) -> list[str]:
    if row.llm_calls.total or row.model_calls.total:
        return _usage_cells(_row([], [row]))
    return ["-", "-", format_cost(row.cost) if row.cost else "-"]


def _usage_cells(row: dict[str, Any]) -> list[str]:
    no_usage = row["calls_missing_usage"] + row["calls_unfinished"]
    unpriced = row["calls_missing_price"] + row["calls_partly_priced"] + row["calls_unfinished"]
    cells = [*((format_count(row[name]), no_usage) for name in _TOKENS[:2]), (format_cost(row["cost"]), unpriced)]
    return [f">= {text}" if missing and text != "unknown" else text for text, missing in cells]


def name_cell(name: str) -> str:
    return escape(clip(name, _MAX_NAME))


def aligned(table: list[list[str]], names: int) -> list[str]:
    """The first row is the heading. The first `names` columns hold text, and the others figures."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    heading, *body = (
        "  ".join([*map(str.ljust, row[:names], widths), *map(str.rjust, row[names:], widths[names:])]) for row in table
    )
    return [styled(heading, "bold"), *body]
