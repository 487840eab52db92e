"""One run as the page's script gets it. Rows are lists, whose order `viewer/recording.js` knows."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from eventbus import (
    MASK,
    MASKED,
    ChargeEvent,
    EndSpanEvent,
    Event,
    FeedbackEvent,
    MaskingPolicy,
    StartSpanEvent,
    is_masked,
    paid_call,
)
from eventbus._spend.prices import Prices
from eventbus._text.describe import CHUNKS, Description
from eventbus._text.terminal import counted
from eventbus.recording import _summary as summary
from eventbus.recording._report.page_hint import hint_in
from eventbus.recording._report.page_pool import Pool
from eventbus.recording._report.page_shares import Owner, leads_of, shares_of
from eventbus.recording._report.page_timeline import bars_of
from eventbus.recording._summary import Outlay, own_spend, spend_by_node
from eventbus.recording._tree import Node, Run, walk

_KINDS = frozenset("agent flow conversation llm tool confirm retriever context step".split())
# Said once for each span, not again for each of its events.
_SPAN_PREFIXES = ("span.", "metadata.")
_SAID_BY_THE_TREE = frozenset({"trace_id", "span_id", "parent_span_id", "timestamp"})
# These differ in every event. Without them, the rest of one is mostly a repeat.
_UNIQUE_KEYS = ("event_id", "duration_ns")


class RunWriter:
    def __init__(self, pool: Pool, masking: MaskingPolicy, prices: Prices, on_node: Callable[[], None]) -> None:
        self._add = pool.add
        self._masking = masking
        self._prices = prices
        self._on_node = on_node

    def write(self, run: Run, spend: Outlay) -> list[Any]:
        bars, spends = bars_of(run), spend_by_node(run, self._prices)
        own_spends = {node: own_spend(node, self._prices) for node in run.nodes}
        shares = shares_of(run, spend, own_spends)
        hint, name = "", "outside any span"
        rows: list[list[Any]] = []
        tags: dict[str, None] = {}
        feedback = []
        for node, depth in walk(run.roots):
            events = list(_traced(node, self._masking))
            span = _take_span_keys([info for _, info in events])
            tags |= dict.fromkeys(span["tags"] if isinstance(span.get("tags"), list) else ())
            hint = hint or (hint_in(events[0][1]) if events and isinstance(node.start, StartSpanEvent) else "")
            facts = self._facts(node, run)
            if run.trace_id and not rows:
                name = facts["name"]
            if isinstance(node.start, FeedbackEvent):
                feedback.append([len(rows), facts["name"], events[0][1].get("score")])
            own = [index for index, (event, _) in enumerate(events) if event is node.start or event is node.end]
            rows.append(
                [
                    node.span.span_id if node.is_span and node.span else None,
                    *bars[node],
                    summary.duration_of(node),
                    self._add(_note(node)),
                    self._add(summary.format_spend(spends[node])),
                    self._add(facts | {"depth": depth, "own": own, "span": span}),
                    *(self._event(info, event.timestamp - run.began) for event, info in events),
                ]
            )
            self._on_node()
        facts = {
            "name": name,
            "state": run.state,
            "verdict": summary.verdict_of(run),
            "failed": run.has_failure,
            "isPartial": spend.is_partial,
            "tags": list(tags),
            "models": list(dict.fromkeys(owner.model for owner in shares if owner.model)),
            "feedback": feedback,
            "cause": run.cause and [run.nodes.index(run.cause), *summary.cause_of(run.cause)],
        }
        # Feedback and other events that came later would squeeze the work into a corner.
        ends = (bar.end for node, bar in bars.items() if bar.length is not None or node.ended <= run.ended)
        return [
            run.trace_id,
            str(run.began),
            max(ends, default=0),
            run.duration_ns,
            _dollars(spend),
            summary.length_of(run),
            self._add(summary.format_spend(spend)),
            self._add(" · ".join(summary.usage_of(run, self._prices))),
            self._add(hint),
            self._add(facts),
            [[self._owner(owner, part), _dollars(part)] for owner, part in shares.items()],
            {lead: [run.nodes.index(node), figure] for lead, node, figure in leads_of(run, own_spends, bars)},
            rows,
        ]

    def _owner(self, owner: Owner, part: Outlay) -> int:
        return self._add({"model": owner.model, "tags": list(owner.tags), "isPartial": part.is_partial})

    def _facts(self, node: Node, run: Run) -> dict[str, Any]:
        kind, name = _kind_and_name(node)
        facts: dict[str, Any] = {"kind": kind, "name": name, "state": node.state}
        if remark := summary.remark_on(node, run):
            facts["remark"] = remark
        if node.span and node in run.orphans:
            facts["parentId"] = node.span.parent_span_id
        if node.subject and paid_call(node.subject):
            facts["isPaid"] = True
            if node.children:
                facts["ownCost"] = summary.cost_of(node, self._prices)
        return facts

    def _event(self, info: dict[str, Any], offset: int) -> list[Any]:
        unique = [info.pop(key, None) for key in _UNIQUE_KEYS]
        return [offset, self._add(info), *(unique if unique[-1] is not None else unique[:-1])]


def _dollars(spend: Outlay) -> str | None:
    return None if spend.cost is None else f"{spend.cost:f}"


def _traced(node: Node, masking: MaskingPolicy) -> Iterator[tuple[Event, dict[str, Any]]]:
    """A node's events with their tracing dicts. The first chunk of a stream stands for all of it."""
    for _, group in itertools.groupby(node.events, _stream_of):
        first, *rest = group
        info = first.to_tracing_info(masking=masking)
        if rest:
            key = "chunk" if hasattr(first, "chunk") else "content"
            if info.get(key, MASK) != MASK:
                info[key] = _joined([getattr(chunk, key) for chunk in (first, *rest)], key, masking)
            info["chunk_count"] = 1 + len(rest)
        yield first, info


def _stream_of(event: Event) -> object:
    if type(event) not in CHUNKS:
        return id(event)
    request = getattr(event, "tool_request", None)
    return type(event), request and request.tool_request_id


def _joined(pieces: list[Any], key: str, masking: MaskingPolicy) -> Any:
    if any(map(is_masked, pieces)):
        return MASK
    return masking.apply("".join(pieces) if all(isinstance(piece, str) for piece in pieces) else pieces, key)


def _take_span_keys(infos: list[dict[str, Any]]) -> dict[str, Any]:
    span = {}
    for info in infos:
        for key in list(info):
            if key in _SAID_BY_THE_TREE:
                del info[key]
            elif key == "tags" or key.startswith(_SPAN_PREFIXES):
                span[key] = info.pop(key)
    return span


def _kind_and_name(node: Node) -> tuple[str, str]:
    label, event = summary.label_of(node), node.subject
    kind, _, name = label.partition(" ")
    if isinstance(event, ChargeEvent | FeedbackEvent):
        return kind, name or kind
    if isinstance(event, StartSpanEvent | EndSpanEvent) and event.name != label:
        if kind in _KINDS:
            return kind, name
        if call := paid_call(event):
            return (kind, name) if kind == call.operation else ("model", label)
    return "span" if node.is_span else "event", label


def _note(node: Node) -> str:
    """The one thing worth the little room beside a name."""
    event = node.subject
    if event and not isinstance(event, StartSpanEvent | EndSpanEvent):
        return "" if isinstance(event, ChargeEvent) else " · ".join(Description(event, MASKED).facts())
    if node.end and node.end.stopped_by:
        return node.end.stopped_by
    if node.exception:
        return node.exception.type_name
    usage = call.token_usage if event and (call := paid_call(event)) else None
    return counted(usage.total_tokens, "token") if usage and usage.total_tokens is not None else ""
