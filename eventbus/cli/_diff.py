"""Compare two runs: where they first part, what was added or dropped, and the change in tokens, cost and time."""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import zip_longest
from typing import Any, NamedTuple

from eventbus import MASK, MaskingPolicy
from eventbus._files.inputs import Inputs
from eventbus._report import summary
from eventbus._report.comparing import Change, Pair, align, changed_content, content_of
from eventbus._report.spend import Spend, own_spend, run_spend
from eventbus._report.tree import UNKNOWN, Node, Run, build_runs
from eventbus._spend.prices import Prices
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
from eventbus.cli._inputs import add_files_argument, read_with_progress

_MARKS = {"added": ("+", "green"), "dropped": ("-", "red"), "changed": ("~", "yellow"), "same": (" ", "dim")}
_MAX_INDENT = 20
_EXCERPT, _LEAD_IN = 160, 40
_HOW = "name two files of one run each, or pick two runs with --trace A --trace B"


class _Row(NamedTuple):
    pair: Pair
    kind: str
    #: How its course differs, and how its size does.
    course: list[str]
    size: list[str]
    content: list[Change]
    differs_at_start: bool = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    parser.add_argument(
        "--trace", action="append", default=[], metavar="ID", help="the start of a run's id; give the old, then the new"
    )
    parser.add_argument(
        "--masking", choices=options.POLICIES, default="redacted", help="for changed content (default: redacted)"
    )
    options.add_price_option(parser)


def run(args: argparse.Namespace) -> int:
    if len(args.trace) not in (0, 2):
        raise argparse.ArgumentError(None, f"diff takes two runs, and --trace names {len(args.trace)}")
    old, new = _pick(args.files, [prefix.strip().lower() for prefix in args.trace])
    prices, color = dict(args.price), wants_color(sys.stdout)
    rows = [_compare(pair, prices) for pair in align(old, new)]
    first = _first_difference(rows)
    lines = [_heading("-", old), _heading("+", new), ""]
    for row in rows:
        mark, style = _MARKS[row.kind]
        indent = "  " * min(row.pair.depth, _MAX_INDENT)
        text = "  ".join(filter(None, [_label(row.pair), " · ".join(row.course + row.size)]))
        lines.append(paint(f"{mark} {indent}{text}", style, color) + "  <- first difference" * (row is first))
        lines += (f"  {indent}    {line}" for line in _content_lines(row, options.POLICIES[args.masking]))
    counts = Counter(row.kind for row in rows)
    tally = ", ".join(f"{counts[kind]:,} {kind}" for kind in ("added", "dropped", "changed"))
    lines += ["", f"first difference: {_label(first.pair)}" if first else "no difference in spans, tokens or content"]
    lines += [f"{'spans':<12}{tally}", *(f"{title:<12}{text}" for title, text in _totals(old, new, prices))]
    print(encodable("\n".join(lines), sys.stdout))
    return 0


def _first_difference(rows: list[_Row]) -> _Row | None:
    """In the order of the work: a span's result comes after all that is inside it. Tokens are the last resort."""
    differ_at_end: list[_Row] = []
    for row in rows:
        if differ_at_end and row.pair.depth <= differ_at_end[-1].pair.depth:
            break
        if row.differs_at_start:
            return row
        if row.course or row.content or (row.kind == "changed" and not row.size):
            differ_at_end.append(row)
    return differ_at_end[-1] if differ_at_end else next((row for row in rows if row.size), None)


def _pick(files: list[str], prefixes: list[str]) -> tuple[Run, Run]:
    if prefixes:
        runs = _read(files, tuple(prefixes))
        return _only(runs, prefixes[0]), _only(runs, prefixes[1])
    sides = [_read([file], ()) for file in files] if len(files) == 2 else [_read(files, ())]
    runs = [run for side in sides for run in side]
    if len(runs) != 2:
        found = " and ".join(counted(len(side), "run") for side in sides)
        raise ValueError(f"diff takes two runs, and found {found}; {_HOW}")
    return runs[0], runs[1]


def _read(files: list[str], prefixes: tuple[str, ...]) -> list[Run]:
    inputs = Inputs(files)
    inputs.warn_of_older_files()
    events = read_with_progress(inputs)
    if prefixes:
        events = (event for event in events if event.span and event.span.trace_id.lower().startswith(prefixes))
    runs = [run for run in build_runs(events, summary.is_notable) if run.state != UNKNOWN]
    return [run for run in runs if run.trace_id] or runs


def _only(runs: list[Run], prefix: str) -> Run:
    found = [run for run in runs if (run.trace_id or "").lower().startswith(prefix)]
    if not found:
        raise ValueError(f"no trace has an id that starts with {prefix}")
    if len(found) > 1:
        raise ValueError(f"{len(found):,} traces have an id that starts with {prefix}; give more of it")
    return found[0]


def _compare(pair: Pair, prices: Prices) -> _Row:
    old, new = pair.old, pair.new
    if not (old and new):
        node = old or new
        assert node
        facts = [_ending(node) if node.state != "ok" else "", summary.cost_of(node, prices)]
        return _Row(pair, "added" if new else "dropped", [], list(filter(None, facts)), [])
    course = ["moved"] * pair.is_moved + _changed(_ending(old), _ending(new))
    spends = own_spend(old, prices), own_spend(new, prices)
    size = [
        *(f"{text} in" for text in _changed(*(format_count(spend.input_tokens) for spend in spends))),
        *(f"{text} out" for text in _changed(*(format_count(spend.output_tokens) for spend in spends))),
        *_changed(*(summary.format_spend(spend) or "no cost" for spend in spends)),
    ]
    content = list(changed_content(old, new))
    is_another = summary.kind_and_name(old) != summary.kind_and_name(new)
    at_start = is_another or pair.is_moved or any(change.is_input for change in content)
    is_same = not (course or size or content) and summary.label_of(old) == summary.label_of(new)
    return _Row(pair, "same" if is_same else "changed", course, size, content, at_start)


def _changed(old: str, new: str) -> list[str]:
    return [] if old == new else [f"{old} → {new}"]


def _ending(node: Node) -> str:
    word = "failed" if node.state == "error" else node.state
    reason = (node.end and node.end.stopped_by) or (node.exception and node.exception.type_name)
    return f"{word} ({escape(clip(reason, 100))})" if reason else word


def _label(pair: Pair) -> str:
    return " → ".join(dict.fromkeys(summary.label_of(node) for node in (pair.old, pair.new) if node))


def _heading(mark: str, run: Run) -> str:
    title = f"trace {escape(clip(run.trace_id, 100))}" if run.trace_id else "outside any span"
    return "  ".join([f"{mark} {title}", summary.format_time(run.began), *summary.tags_of(run)])


def _content_lines(row: _Row, masking: MaskingPolicy) -> Iterator[str]:
    for key, path, _ in row.content:
        old, new = (_text_at(content_of(node, masking).get(key), path) for node in row.pair[:2] if node)
        if old == new:  # the policy hides the difference, and perhaps the names on its path
            yield f"{escape(key)}: differs in a part that is hidden"
            continue
        unlike = (at for at, (one, other) in enumerate(zip_longest(old, new)) if one != other)
        start = max(next(unlike) - _LEAD_IN, 0)
        yield escape(clip(key + "".join(map(_step, masking.apply(list(path), key) if path else ())), _EXCERPT)) + ":"
        for mark, text in (("-", old), ("+", new)):
            yield f"  {mark} {'…' * (start > 0)}{escape(clip(text[start:], _EXCERPT))}"


def _step(part: object) -> str:
    return f"[{part}]" if isinstance(part, int) else f".{part}"


def _text_at(value: Any, path: tuple[str | int, ...]) -> str:
    try:
        for part in path:
            value = value if value == MASK else value[part]
    except (LookupError, TypeError):
        return "(nothing)"
    return json.dumps(value, ensure_ascii=False)


def _totals(old: Run, new: Run, prices: Prices) -> Iterator[tuple[str, str]]:
    yield "outcome", " → ".join(dict.fromkeys(map(summary.verdict_of, (old, new))))
    spends = run_spend(old, prices), run_spend(new, prices)
    if any(spend != Spend() for spend in spends):
        before, after = (spend if spend.is_partial else Spend(Decimal(0), 0, 0).plus(spend) for spend in spends)
        yield "tokens in", _delta(before.input_tokens, after.input_tokens, format_count)
        yield "tokens out", _delta(before.output_tokens, after.output_tokens, format_count)
        if before.is_partial or after.is_partial:
            yield "cost", " → ".join(map(summary.format_spend, (before, after)))
        else:
            yield "cost", _delta(before.cost, after.cost, format_cost)
    yield "time", _delta(old.duration_ns, new.duration_ns, format_duration)


def _delta(old: Any, new: Any, form: Callable[[Any], str]) -> str:
    if old is None or new is None or old == new:
        return " → ".join(dict.fromkeys([form(old), form(new)]))
    share = f", {(new - old) / old:+.0%}" if old else ""
    return f"{form(old)} → {form(new)}  ({'+' if new > old else '-'}{form(abs(new - old))}{share})"
