"""How two runs differ, span by span, for `diff` to put into text or JSON."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from eventbus import MASK, MaskingPolicy
from eventbus._spend.prices import Prices
from eventbus._text.terminal import format_count
from eventbus.recording._report import summary
from eventbus.recording._report.behaviour import ARGUMENTS, align_tools
from eventbus.recording._report.comparing import Change, Pair, align, changed_content, content_of
from eventbus.recording._report.pairing import Partners
from eventbus.recording._report.spend import own_spend
from eventbus.recording._report.tree import Node


class Row(NamedTuple):
    pair: Pair
    #: "added", "dropped", "changed" or "same".
    kind: str
    #: How its course differs, and how its size does.
    course: list[str]
    size: list[str]
    content: list[Change]
    differs_at_start: bool = True

    @property
    def label(self) -> str:
        return " → ".join(dict.fromkeys(summary.label_of(node) for node in self.pair[:2] if node))


class Shown(NamedTuple):
    """A change in content under a masking policy. Each value is JSON text, or None where that side has none."""

    field: str
    old: str | None
    new: str | None

    @property
    def is_hidden(self) -> bool:
        return self.old == self.new


class Comparison:
    def __init__(self, runs: Partners, prices: Prices, *, tools_only: bool) -> None:
        self.runs = runs
        self.tools_only = tools_only
        pairs = (align_tools if tools_only else align)(runs.old, runs.new)
        self.rows = [_compare_tools(pair) if tools_only else _compare(pair, prices) for pair in pairs]
        self.differs = any(row.kind != "same" for row in self.rows)
        self.first = _first_difference(self.rows)


def _first_difference(rows: list[Row]) -> Row | None:
    """In the order of the work: a span's result comes after all that is inside it. Tokens are the last resort."""
    differ_at_end: list[Row] = []
    for row in rows:
        if differ_at_end and row.pair.depth <= differ_at_end[-1].pair.depth:
            break
        if row.differs_at_start:
            return row
        if row.course or row.content or (row.kind == "changed" and not row.size):
            differ_at_end.append(row)
    return differ_at_end[-1] if differ_at_end else next((row for row in rows if row.size), None)


def _compare(pair: Pair, prices: Prices) -> Row:
    old, new = pair.old, pair.new
    if not (old and new):
        return _alone(pair, prices)
    course = ["moved"] * pair.is_moved + _changed(summary.ending_of(old), summary.ending_of(new))
    spends = own_spend(old, prices), own_spend(new, prices)
    size = [
        *(f"{text} in" for text in _changed(*(format_count(spend.input_tokens) for spend in spends))),
        *(f"{text} out" for text in _changed(*(format_count(spend.output_tokens) for spend in spends))),
        *_changed(*(summary.format_spend(spend) or "no cost" for spend in spends)),
    ]
    content = list(changed_content(old, new))
    is_another = summary.kind_and_name(old) != summary.kind_and_name(new)
    at_start = is_another or pair.is_moved or any(change.is_input for change in content)
    is_same = not (course or size or content) and _label_to_compare(old) == _label_to_compare(new)
    return Row(pair, "same" if is_same else "changed", course, size, content, at_start)


def _label_to_compare(node: Node) -> str:
    """A conversation's label holds its id, which is new in every run."""
    kind, name = summary.kind_and_name(node)
    return f"{kind} {name}" if kind == "conversation" else summary.label_of(node)


def _compare_tools(pair: Pair) -> Row:
    old, new = pair.old, pair.new
    if not (old and new):
        return _alone(pair, False)
    course = ["moved"] * pair.is_moved + _changed(summary.ending_of(old), summary.ending_of(new))
    content = [change for change in changed_content(old, new) if change.key == ARGUMENTS]
    return Row(pair, "changed" if course or content else "same", course, [], content, bool(course or content))


def _alone(pair: Pair, prices: Prices) -> Row:
    node = pair.old or pair.new
    assert node
    facts = [summary.ending_of(node) if node.state != "ok" else "", summary.cost_of(node, prices)]
    return Row(pair, "added" if pair.new else "dropped", [], list(filter(None, facts)), [])


def _changed(old: str, new: str) -> list[str]:
    return [] if old == new else [f"{old} → {new}"]


def shown_content(row: Row, masking: MaskingPolicy) -> Iterator[Shown]:
    for key, path, _ in row.content:
        old, new = (_text_at(content_of(node, masking).get(key), path) for node in row.pair[:2] if node)
        # A policy that hides the difference may hide the names on its path too.
        steps = masking.apply(list(path), key) if path and old != new else ()
        yield Shown(key + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps), old, new)


def _text_at(value: Any, path: tuple[str | int, ...]) -> str | None:
    try:
        for part in path:
            value = value if value == MASK else value[part]
    except (LookupError, TypeError):
        return None
    return json.dumps(value, ensure_ascii=False)
