"""Print the totals of recordings by model, agent and tool, with latency percentiles."""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping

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
from eventbus.cli._filters import add_filters
from eventbus.cli._inputs import Selection, add_files_argument
from eventbus.cli._latency import Latencies
from eventbus.listeners import CallCounts, RunStats, Totals

_GROUPS = {"model": "llm_calls", "agent": "agent_calls", "tool": "tool_calls"}
_MAX_NAME = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    options.add_price_option(parser)
    add_filters(parser)


def run(args: argparse.Namespace) -> int:
    stats, latencies, count = RunStats(prices=dict(args.price)), Latencies(), 0
    for event in Selection(args).events():
        stats(event)
        latencies(event)
        count += 1
    if args.json:
        report = {"events": count, **stats.to_dict()}
        for group in _GROUPS:
            rows = report[f"by_{group}"]
            for name, percentiles in latencies.percentiles(group, rows).items():
                rows[name]["latency_ns"] = percentiles
        print(json.dumps(report, indent=2))
        return 0
    lines = [f"{'events':<13}{count:,}", str(stats)]
    for group in _GROUPS:
        if rows := getattr(stats, f"by_{group}"):
            heading, *body = _aligned(list(_table(group, rows, latencies)))
            lines += ["", paint(heading, "bold", wants_color(sys.stdout)), *body]
    print(encodable("\n".join(lines), sys.stdout))
    return 0


def _table(group: str, rows: Mapping[str, Totals], latencies: Latencies) -> Iterator[list[str]]:
    has_usage = any(row.llm_calls.total for row in rows.values())
    yield [group, "calls", "failed", "p50", "p95", "p99", "max", *(["tokens in", "tokens out", "cost"] * has_usage)]
    percentiles = latencies.percentiles(group, rows)
    calls: dict[str, CallCounts] = {name: getattr(row, _GROUPS[group]) for name, row in rows.items()}
    for name in sorted(rows, key=lambda name: (-calls[name].total, name)):
        counts = calls[name].total, calls[name].failed + calls[name].timed_out
        times = ["-" if time is None else format_duration(time) for time in percentiles[name].values()]
        usage = _usage_cells(rows[name]) if has_usage else []
        yield [escape(clip(name, _MAX_NAME)), *map(format_count, counts), *times, *usage]


def _usage_cells(row: Totals) -> list[str]:
    if not row.llm_calls.total:
        return ["-"] * 3
    cells = [
        (format_count(row.usage.input_tokens), row.calls_missing_usage),
        (format_count(row.usage.output_tokens), row.calls_missing_usage),
        (format_cost(row.cost), row.calls_missing_price),
    ]
    return [f">= {text}" if missing and text != "unknown" else text for text, missing in cells]


def _aligned(table: list[list[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    for name, *cells in table:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])
