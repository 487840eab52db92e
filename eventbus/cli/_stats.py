"""Print the totals of recordings by model, agent and tool, or by tenant, day, hour or route."""

import argparse
import csv
import io
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import islice
from typing import Any

from eventbus import EndSpanEvent, FeedbackEvent, StartSpanEvent
from eventbus._text.terminal import (
    clip,
    encodable,
    escape,
    format_cost,
    format_count,
    format_duration,
    paint,
    wants_color,
)
from eventbus.cli import _options as options
from eventbus.cli._cuts import Cuts
from eventbus.cli._filters import Selection, add_files_argument, add_filters
from eventbus.cli._groups import CALL_KEYS, COLUMNS, Groups
from eventbus.cli._latency import Latencies
from eventbus.cli._status import say
from eventbus.listeners import RunStats, Totals
from eventbus.recording._summary import unfinished_calls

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
