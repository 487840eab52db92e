"""What `diff` found, as lines for a terminal or as JSON data."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import reduce
from itertools import zip_longest
from typing import Any

from eventbus import MaskingPolicy, StartSpanEvent
from eventbus._spend.prices import Prices
from eventbus._text.terminal import clip, counted, escape, format_cost, format_count, format_duration, paint
from eventbus.recording._report import summary
from eventbus.recording._report.differences import Comparison, Row, shown_content
from eventbus.recording._report.page_hint import hint_in
from eventbus.recording._report.pairing import name_of_run
from eventbus.recording._report.spend import Spend, run_spend
from eventbus.recording._report.tree import Node, Run

_MARKS = {"added": ("+", "green"), "dropped": ("-", "red"), "changed": ("~", "yellow"), "same": (" ", "dim")}
_MAX_INDENT = 20
_EXCERPT, _LEAD_IN = 160, 40


class DiffText:
    def __init__(self, masking: MaskingPolicy, prices: Prices, color: bool) -> None:
        self._masking = masking
        self._prices = prices
        self._color = color

    def of_pair(self, comparison: Comparison) -> Iterator[str]:
        (old, new, _), first = comparison.runs, comparison.first
        yield from (_heading("-", old), _heading("+", new), "")
        for row in comparison.rows:
            mark, style = _MARKS[row.kind]
            indent = "  " * min(row.pair.depth, _MAX_INDENT)
            text = "  ".join(filter(None, [row.label, " · ".join(row.course + row.size)]))
            yield paint(f"{mark} {indent}{text}", style, self._color) + "  <- first difference" * (row is first)
            yield from (f"  {indent}    {line}" for line in self._content(row))
        compared = "tools, arguments or outcomes" if comparison.tools_only else "spans, tokens or content"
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
            yield paint(self._title(comparison.runs.new), "bold", self._color)
            yield from (*self.of_pair(comparison), "")
        for kind, side, runs in (("dropped", "old", only_old), ("added", "new", only_new)):
            if runs:
                mark, style = _MARKS[kind]
                yield paint(f"only in the {side} file", "bold", self._color)
                yield from (paint(f"{_heading(mark, run)}  {self._title(run)}", style, self._color) for run in runs)
                yield ""
        same, alone = len(comparisons) - len(differing), f"{len(only_old):,} only old, {len(only_new):,} only new"
        yield f"{'runs':<12}{same:,} the same, {len(differing):,} changed, {alone}"
        if by_order := sum(comparison.runs.is_by_order for comparison in comparisons):
            yield f"{'':<12}{counted(by_order, 'pair')} by name and order, for want of a recorded input"
        if comparisons and not comparisons[0].tools_only:
            olds, news = [one.runs.old for one in comparisons], [one.runs.new for one in comparisons]
            yield from self._spend(olds + only_old, news + only_new)

    def _title(self, run: Run) -> str:
        return "  ".join(filter(None, [escape(clip(name_of_run(run), 100)), escape(_hint(run, self._masking))]))

    def _content(self, row: Row) -> Iterator[str]:
        for change in shown_content(row, self._masking):
            if change.is_hidden:
                yield f"{escape(change.field)}: differs in a part that is hidden"
                continue
            old, new = change.old or "(nothing)", change.new or "(nothing)"
            unlike = (at for at, (one, other) in enumerate(zip_longest(old, new)) if one != other)
            start = max(next(unlike) - _LEAD_IN, 0)
            yield f"{escape(clip(change.field, _EXCERPT))}:"
            for mark, text in (("-", old), ("+", new)):
                yield f"  {mark} {'…' * (start > 0)}{escape(clip(text[start:], _EXCERPT))}"

    def _spend(self, olds: list[Run], news: list[Run]) -> Iterator[str]:
        spends = [reduce(Spend.plus, (run_spend(run, self._prices) for run in runs)) for runs in (olds, news)]
        if any(spend != Spend() for spend in spends):
            before, after = map(_with_zeros, spends)
            yield f"{'tokens in':<12}{_delta(before.input_tokens, after.input_tokens, format_count)}"
            yield f"{'tokens out':<12}{_delta(before.output_tokens, after.output_tokens, format_count)}"
            if before.is_partial or after.is_partial:
                yield f"{'cost':<12}{' → '.join(map(summary.format_spend, (before, after)))}"
            else:
                yield f"{'cost':<12}{_delta(before.cost, after.cost, format_cost)}"


class DiffData:
    def __init__(self, masking: MaskingPolicy, prices: Prices) -> None:
        self._masking = masking
        self._prices = prices

    def of_files(self, comparisons: list[Comparison], only_old: list[Run], only_new: list[Run]) -> dict[str, Any]:
        return {
            "pairs": list(map(self._pair, comparisons)),
            "only_old": list(map(self._run, only_old)),
            "only_new": list(map(self._run, only_new)),
        }

    def _pair(self, comparison: Comparison) -> dict[str, Any]:
        old, new, is_by_order = comparison.runs
        changes = [self._change(row, row is comparison.first) for row in comparison.rows if row.kind != "same"]
        runs = {"old": self._run(old), "new": self._run(new), "paired_by_order": is_by_order}
        return runs | {"differs": comparison.differs, "changes": changes}

    def _run(self, run: Run) -> dict[str, Any]:
        about = {"trace_id": run.trace_id, "name": name_of_run(run), "input": _hint(run, self._masking) or None}
        course = {"tags": list(run.tags), "outcome": run.state, "duration_ns": run.duration_ns}
        spend = _with_zeros(run_spend(run, self._prices))
        tokens = {"input_tokens": spend.input_tokens, "output_tokens": spend.output_tokens}
        cost = {"cost": None if spend.cost is None else f"{spend.cost:f}", "cost_is_partial": spend.is_partial}
        return about | course | tokens | cost

    def _change(self, row: Row, is_first: bool) -> dict[str, Any]:
        content = []
        for change in shown_content(row, self._masking):
            sides = () if change.is_hidden else (("old", change.old), ("new", change.new))
            content.append({"field": change.field} | {side: json.loads(text) for side, text in sides if text})
        spans = {"old": _span(row.pair.old), "new": _span(row.pair.new)}
        return {"change": row.kind, "is_first": is_first, **spans, "notes": row.course + row.size, "content": content}


def _span(node: Node | None) -> dict[str, Any] | None:
    if node is None:
        return None
    kind, name = summary.kind_and_name(node)
    span_id = node.span.span_id if node.span and node.is_span else None
    error = node.exception.type_name if node.exception else None
    return {"span_id": span_id, "kind": kind, "name": name, "outcome": node.state, "error": error}


def _hint(run: Run, masking: MaskingPolicy) -> str:
    starts = (node.start for node in run.nodes if isinstance(node.start, StartSpanEvent))
    return next(filter(None, (hint_in(start.to_tracing_info(masking=masking)) for start in starts)), "")


def _heading(mark: str, run: Run) -> str:
    title = f"trace {escape(clip(run.trace_id, 100))}" if run.trace_id else "outside any span"
    return "  ".join([f"{mark} {title}", summary.format_time(run.began), *summary.tags_of(run)])


def _with_zeros(spend: Spend) -> Spend:
    """Where no call is missing, what is absent is 0."""
    return spend if spend.is_partial else Spend(Decimal(0), 0, 0).plus(spend)


def _delta(old: Any, new: Any, form: Callable[[Any], str]) -> str:
    if old is None or new is None or old == new:
        return " → ".join(dict.fromkeys([form(old), form(new)]))
    share = f", {(new - old) / old:+.0%}" if old else ""
    return f"{form(old)} → {form(new)}  ({'+' if new > old else '-'}{form(abs(new - old))}{share})"
