"""Compare two runs, or two files of runs: where they part, what was added or dropped, and the change in cost."""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any, NamedTuple

from eventbus import MASK, MaskingPolicy, StartSpanEvent
from eventbus._spend.prices import Prices
from eventbus._text import clip, counted, escape, format_cost, format_count, format_duration
from eventbus.cli import _options as options
from eventbus.cli._filters import add_files_argument, read_with_progress
from eventbus.cli._options import print_json, print_lines, say, styled
from eventbus.recording import _summary as summary
from eventbus.recording._comparing import (
    ARGUMENTS,
    Difference,
    Pair,
    Partners,
    align,
    align_tools,
    changed_content,
    content_of,
    hides_arguments,
    name_of_run,
    pair_runs,
)
from eventbus.recording._outcomes import UNKNOWN
from eventbus.recording._page_data import hint_in
from eventbus.recording._reading import Inputs
from eventbus.recording._summary import Outlay, own_spend, run_spend
from eventbus.recording._tree import Node, Run, build_runs

_HOW = "name two files, the old and the new, or pick two runs with --trace A --trace B"
_BLIND = (
    "masked or redacted arguments were not compared; record with masking=UNMASKED,"
    ' or with a policy derived with reveal=["tool_request.inputs"]'
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    parser.add_argument(
        "--trace", action="append", default=[], metavar="ID", help="the start of a run's id; give the old, then the new"
    )
    parser.add_argument(
        "--behaviour",
        "--behavior",
        action="store_true",
        help="compare only which tools ran, with what arguments and outcomes",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    parser.add_argument("--exit-code", action="store_true", help="exit with 1 on a difference or hidden arguments")
    options.add_masking_option(parser, "for changed content")
    options.add_price_option(parser)


def run(args: argparse.Namespace) -> int:
    if len(args.trace) not in (0, 2):
        raise argparse.ArgumentError(None, f"diff takes two runs, and --trace names {len(args.trace)}")
    olds, news = _pick(args.files, [prefix.strip().lower() for prefix in args.trace])
    is_one_pair = len(olds) == len(news) == 1
    pairs, only_old, only_new = ([Partners(olds[0], news[0])], [], []) if is_one_pair else pair_runs(olds, news)
    report = Report(options.POLICIES[args.masking], dict(args.price))
    comparisons = [Comparison(pair, report.prices, tools_only=args.behaviour) for pair in pairs]
    differs = bool(only_old or only_new) or any(comparison.differs for comparison in comparisons)
    is_blind = any(comparison.is_blind for comparison in comparisons)
    if is_blind and (args.behaviour or args.exit_code):
        say(f"{'error' if args.exit_code else 'warning'}: {_BLIND}")
    if args.json:
        alone = {"only_old": list(map(report.run_data, only_old)), "only_new": list(map(report.run_data, only_new))}
        data = list(map(report.pair_data, comparisons))
        print_json({"differs": differs, "arguments_hidden": is_blind, "pairs": data, **alone})
    else:
        print_lines(report.of_pair(comparisons[0]) if is_one_pair else report.of_files(comparisons, only_old, only_new))
    return int((differs or is_blind) and args.exit_code)


def _pick(files: list[str], prefixes: list[str]) -> tuple[list[Run], list[Run]]:
    """The old runs and the new."""
    if prefixes:
        runs = _read(files, tuple(prefixes))
        return [_only(runs, prefixes[0])], [_only(runs, prefixes[1])]
    sides = [_read([file], ()) for file in files] if len(files) == 2 else [_read(files, ())]
    if len(sides) == 2 and all(sides):
        return sides[0], sides[1]
    runs = [run for side in sides for run in side]
    if len(runs) != 2:
        found = " and ".join(counted(len(side), "run") for side in sides)
        raise ValueError(f"diff found {found}; {_HOW}")
    return runs[:1], runs[1:]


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


class DiffRow(NamedTuple):
    pair: Pair
    #: "added", "dropped", "changed" or "same".
    kind: str
    #: How its course differs, and how its size does.
    course: list[str]
    size: list[str]
    content: list[Difference]
    differs_at_start: bool = True

    @property
    def label(self) -> str:
        return " → ".join(dict.fromkeys(summary.label_of(node) for node in self.pair[:2] if node))


class Comparison:
    def __init__(self, runs: Partners, prices: Prices, *, tools_only: bool) -> None:
        self.runs = runs
        self.tools_only = tools_only
        pairs = (align_tools if tools_only else align)(runs.old, runs.new)
        self.rows = [_compare(pair, False if tools_only else prices, tools_only) for pair in pairs]
        self.differs = any(row.kind != "same" for row in self.rows)
        self.is_blind = hides_arguments(runs.old) or hides_arguments(runs.new)
        self.first = _first_difference(self.rows)


def _first_difference(rows: list[DiffRow]) -> DiffRow | None:
    """In the order of the work: a span's result comes after all that is inside it. Tokens are the last resort."""
    differ_at_end: list[DiffRow] = []
    for row in rows:
        if differ_at_end and row.pair.depth <= differ_at_end[-1].pair.depth:
            break
        if row.differs_at_start:
            return row
        if row.course or row.content or (row.kind == "changed" and not row.size):
            differ_at_end.append(row)
    return differ_at_end[-1] if differ_at_end else next((row for row in rows if row.size), None)


def _compare(pair: Pair, prices: Prices, tools_only: bool) -> DiffRow:
    old, new = pair.old, pair.new
    if not (old and new):
        node = next(node for node in (old, new) if node)
        facts = [summary.ending_of(node) if node.state != "ok" else "", summary.cost_in(own_spend(node, prices))]
        return DiffRow(pair, "added" if new else "dropped", [], list(filter(None, facts)), [])
    course = ["moved"] * pair.is_moved + _changed(summary.ending_of(old), summary.ending_of(new))
    content = [change for change in changed_content(old, new) if change.key == ARGUMENTS or not tools_only]
    if tools_only:
        return DiffRow(pair, "changed" if course or content else "same", course, [], content, bool(course or content))
    spends = own_spend(old, prices), own_spend(new, prices)
    size = [
        *(f"{text} in" for text in _changed(*(format_count(spend.input_tokens) for spend in spends))),
        *(f"{text} out" for text in _changed(*(format_count(spend.output_tokens) for spend in spends))),
        *_changed(*(summary.format_spend(spend) or "no cost" for spend in spends)),
    ]
    is_another = (named := summary.kind_and_name(old)) != summary.kind_and_name(new)
    # A conversation's label holds its id, which is new in every run.
    is_relabelled = is_another or (named[0] != "conversation" and summary.label_of(old) != summary.label_of(new))
    at_start = is_another or pair.is_moved or any(change.is_input for change in content)
    is_changed = course or size or content or is_relabelled
    return DiffRow(pair, "changed" if is_changed else "same", course, size, content, at_start)


def _changed(old: str, new: str) -> list[str]:
    return [] if old == new else [f"{old} → {new}"]


def _text_at(value: Any, path: tuple[str | int, ...]) -> str | None:
    try:
        for part in path:
            value = json.loads(value) if isinstance(value, bytes) else value
            value = value if value == MASK else value[part]
    except (LookupError, TypeError):
        return None
    return json.dumps(value, ensure_ascii=False, default=json.loads)


_MARKS = {"added": ("+", "green"), "dropped": ("-", "red"), "changed": ("~", "yellow"), "same": (" ", "dim")}
_MAX_INDENT = 20
_EXCERPT, _LEAD_IN = 160, 40


class Report(NamedTuple):
    """Comparisons as lines of text, or as JSON data."""

    masking: MaskingPolicy
    prices: Prices

    def of_pair(self, comparison: Comparison) -> Iterator[str]:
        (old, new, _), first = comparison.runs, comparison.first
        yield from (_heading("-", old), _heading("+", new), "")
        for row in comparison.rows:
            mark, style = _MARKS[row.kind]
            indent = "  " * min(row.pair.depth, _MAX_INDENT)
            text = "  ".join(filter(None, [row.label, " · ".join(row.course + row.size)]))
            yield styled(f"{mark} {indent}{text}", style) + "  <- first difference" * (row is first)
            yield from (f"  {indent}    {line}" for line in self._content(row))
        behaviour = "tools or outcomes" if comparison.is_blind else "tools, arguments or outcomes"
        compared = behaviour if comparison.tools_only else "spans, tokens or content"
        yield from ("", f"first difference: {first.label}" if first else f"no difference in {compared}")
        counts = Counter(row.kind for row in comparison.rows)
        tally = ", ".join(f"{counts[kind]:,} {kind}" for kind in ("added", "dropped", "changed"))
        yield f"{'tool calls' if comparison.tools_only else 'spans':<12}{tally}"
        yield f"{'outcome':<12}{' → '.join(dict.fromkeys(map(summary.verdict_of, (old, new))))}"
        if not comparison.tools_only:
            yield from self._spend([old], [new])
            yield f"{'time':<12}{_delta(old.duration_ns, new.duration_ns, format_duration)}"

    def of_files(self, comparisons: list[Comparison], only_old: list[Run], only_new: list[Run]) -> Iterator[str]:
        """The pairs that differ, the runs with no partner, and a summary."""
        differing = [comparison for comparison in comparisons if comparison.differs]
        for comparison in differing:
            yield styled(self._title(comparison.runs.new), "bold")
            yield from (*self.of_pair(comparison), "")
        for kind, side, runs in (("dropped", "old", only_old), ("added", "new", only_new)):
            if runs:
                mark, style = _MARKS[kind]
                yield styled(f"only in the {side} file", "bold")
                yield from (styled(f"{_heading(mark, run)}  {self._title(run)}", style) for run in runs)
                yield ""
        same, alone = len(comparisons) - len(differing), f"{len(only_old):,} only old, {len(only_new):,} only new"
        yield f"{'runs':<12}{same:,} the same, {len(differing):,} changed, {alone}"
        if by_order := sum(comparison.runs.is_by_order for comparison in comparisons):
            yield f"{'':<12}{counted(by_order, 'pair')} by name and order, for want of a recorded input"
        if comparisons and not comparisons[0].tools_only:
            olds, news = [one.runs.old for one in comparisons], [one.runs.new for one in comparisons]
            yield from self._spend(olds + only_old, news + only_new)

    def _title(self, run: Run) -> str:
        return "  ".join(filter(None, [escape(clip(name_of_run(run), 100)), escape(self._hint(run))]))

    def _content(self, row: DiffRow) -> Iterator[str]:
        for field, old, new in self._shown_content(row):
            if old == new:
                yield f"{escape(field)}: differs in a part that is hidden"
                continue
            yield f"{escape(clip(field, _EXCERPT))}:"
            texts = summary.excerpts(old or "(nothing)", new or "(nothing)", _LEAD_IN, _EXCERPT)
            yield from (f"  {mark} {escape(text)}" for mark, text in zip("-+", texts, strict=True))

    def _spend(self, olds: list[Run], news: list[Run]) -> Iterator[str]:
        spends = [reduce(Outlay.plus, (run_spend(run, self.prices) for run in runs)) for runs in (olds, news)]
        if any(spend != Outlay() for spend in spends):
            before, after = (spend.with_zeros() for spend in spends)
            yield f"{'tokens in':<12}{_delta(before.input_tokens, after.input_tokens, format_count)}"
            yield f"{'tokens out':<12}{_delta(before.output_tokens, after.output_tokens, format_count)}"
            if before.is_partial or after.is_partial:
                yield f"{'cost':<12}{' → '.join(map(summary.format_spend, (before, after)))}"
            else:
                yield f"{'cost':<12}{_delta(before.cost, after.cost, format_cost)}"

    def pair_data(self, comparison: Comparison) -> dict[str, Any]:
        old, new, is_by_order = comparison.runs
        runs = {"old": self.run_data(old), "new": self.run_data(new)}
        changes = [self._change_data(row, row is comparison.first) for row in comparison.rows if row.kind != "same"]
        return runs | {"paired_by_order": is_by_order, "differs": comparison.differs, "changes": changes}

    def run_data(self, run: Run) -> dict[str, Any]:
        about = {"trace_id": run.trace_id, "name": name_of_run(run), "input": self._hint(run) or None}
        course = {"tags": list(run.tags), "outcome": run.state, "duration_ns": run.duration_ns}
        return about | course | run_spend(run, self.prices).fields()

    def _change_data(self, row: DiffRow, is_first: bool) -> dict[str, Any]:
        content = []
        for field, old, new in self._shown_content(row):
            sides = () if old == new else (("old", old), ("new", new))
            content.append({"field": field} | {side: json.loads(text) for side, text in sides if text})
        spans = {"old": _span_data(row.pair.old), "new": _span_data(row.pair.new)}
        return {"change": row.kind, "is_first": is_first, **spans, "notes": row.course + row.size, "content": content}

    def _shown_content(self, row: DiffRow) -> Iterator[tuple[str, str | None, str | None]]:
        """Each changed field, with each side's JSON if it has any. They are equal if the policy hides the change."""
        for key, path, _ in row.content:
            old, new = (_text_at(content_of(node, self.masking).get(key), path) for node in row.pair[:2] if node)
            # A policy that hides the difference may hide the names on its path too.
            steps = self.masking.apply(list(path), key) if path and old != new else ()
            yield (key + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps), old, new)

    def _hint(self, run: Run) -> str:
        starts = (node.start for node in run.nodes if isinstance(node.start, StartSpanEvent))
        return next(filter(None, (hint_in(start.to_tracing_info(masking=self.masking)) for start in starts)), "")


def _span_data(node: Node | None) -> dict[str, Any] | None:
    if node is None:
        return None
    kind, name = summary.kind_and_name(node)
    span_id = node.span.span_id if node.span and node.is_span else None
    error = node.exception.type_name if node.exception else None
    return {"span_id": span_id, "kind": kind, "name": name, "outcome": node.state, "error": error}


def _heading(mark: str, run: Run) -> str:
    return f"{mark} {'  '.join(summary.heading_of(run))}"


def _delta(old: Any, new: Any, form: Callable[[Any], str]) -> str:
    if old is None or new is None or old == new:
        return " → ".join(dict.fromkeys([form(old), form(new)]))
    share = f", {(new - old) / old:+.0%}" if old else ""
    return f"{form(old)} → {form(new)}  ({'+' if new > old else '-'}{form(abs(new - old))}{share})"
