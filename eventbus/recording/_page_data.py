"""Runs as the page's script gets them. `viewer/recording.js` reads them back."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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
from eventbus._spend.calls import value_under
from eventbus._spend.prices import Prices
from eventbus._text.describe import CHUNKS, Description, as_text
from eventbus._text.terminal import counted, format_cost, format_duration
from eventbus.recording import _summary as summary
from eventbus.recording._summary import Outlay, own_spend, spend_by_node
from eventbus.recording._tree import Node, Run, walk

_LIST, _LONG_INTEGER, _KEYS = -1, -2, -3


class Pool:
    """A value is known by its place in `entries`.

    A list is `[-1, *places]`, and a dict is `[place of its keys, *places]`. So a history that grows by one
    message a call costs a few bytes for each repeat. Text stays readable, so that a page can be searched for a secret
    before it is shared.
    """

    def __init__(self) -> None:
        self.entries: list[str] = []
        #: In bytes, as the entries are ASCII.
        self.size = 0
        self._places: dict[object, int] = {}

    def add(self, value: Any) -> int:
        """Takes JSON data, and returns its place."""
        if isinstance(value, str):
            return self._place(value)
        if isinstance(value, dict):
            return self._place((self._place((_KEYS, *value)), *map(self.add, value.values())))
        if isinstance(value, list):
            return self._place((_LIST, *map(self.add, value)))
        if isinstance(value, int) and abs(value) >= 2**53:  # JavaScript would round a long id
            return self._place((_LONG_INTEGER, str(value)))
        return self._place(value, (type(value), value))  # 1, 1.0 and True are equal

    def _place(self, entry: object, key: object = None) -> int:
        key = key or entry
        if (place := self._places.get(key)) is None:
            place = self._places[key] = len(self.entries)
            self.entries.append(text := to_json(entry))
            self.size += len(text) + 1
        return place

    def truncate(self, count: int) -> None:
        """Forget all but the first `count` entries."""
        while len(self.entries) > count:
            self.size -= len(self.entries.pop()) + 1
            self._places.popitem()


_encode = json.JSONEncoder(separators=(",", ":")).encode


def to_json(value: object) -> str:
    # Without "<", no text can end the script element or open a comment in it.
    return _encode(value).replace("<", "\\u003c")


class Bar(NamedTuple):
    """In nanoseconds from the run's start. An event has no length."""

    at: int
    length: int | None

    @property
    def end(self) -> int:
        return self.at + (self.length or 0)


def bars_of(run: Run) -> dict[Node, Bar]:
    """A bar is as long as its label says. The timestamps, which are from another clock, only place it."""
    bars = {root: _bar(root, run) for root in run.roots}
    for parent in run.nodes:
        outer = bars.setdefault(parent, _bar(parent, run))
        for child in parent.children:
            bar = _bar(child, run)
            if parent.began <= child.began and child.ended <= parent.ended:
                bar = bar._replace(at=max(outer.at, min(bar.at, outer.end - (bar.length or 0))))
            bars[child] = bar
    return bars


def _bar(node: Node, run: Run) -> Bar:
    if node.end and node.end.duration_ns is not None:
        return Bar(node.began - run.began, max(node.end.duration_ns, 0))
    return Bar(node.began - run.began, node.ended - node.began if node.is_span or node.ended > node.began else None)


class Owner(NamedTuple):
    #: None for a charge or a lost job.
    model: str | None
    #: At most one for each prefix.
    tags: tuple[str, ...]


def shares_of(run: Run, whole: Outlay, own: dict[Node, Outlay]) -> dict[Owner, Outlay]:
    """They add up to the run's cost. `own` has each node's spend without its children's."""
    prefixes = list(dict.fromkeys(tag[: tag.index(":") + 1] for tag in run.tags if ":" in tag))
    resolved: dict[tuple[str, ...], tuple[str, ...]] = {}
    shares: dict[Owner, Outlay] = {}
    for node, spend in own.items():
        if spend != Outlay():
            tags = node.span.tags if node.span else ()
            if tags not in resolved:
                values = ((prefix, value_under(prefix, tags, run.tags)) for prefix in prefixes)
                resolved[tags] = tuple(prefix + value for prefix, value in values if value is not None)
            call = node.subject and paid_call(node.subject)
            owner = Owner(call.model.model_id if call else None, resolved[tags])
            shares[owner] = shares.get(owner, Outlay()).plus(spend)
    # What the run lacks and no node accounts for may belong to any share.
    if run.is_cut or (whole.is_partial and not any(spend.is_partial for spend in shares.values())):
        return {owner: spend._replace(is_partial=True) for owner, spend in shares.items()}
    return shares


def leads_of(run: Run, own: dict[Node, Outlay], bars: dict[Node, Bar]) -> Iterator[tuple[str, Node, str]]:
    """The costliest and the slowest node, each by its own part, or the outermost span would always be both."""
    if costs := {node: spend.cost for node, spend in own.items() if spend.cost}:
        node = max(costs, key=costs.__getitem__)
        yield "costliest", node, "≥ " * own[node].is_partial + format_cost(costs[node])
    if times := {node: time for node in run.nodes if (time := _own_time(node, bars))}:
        node = max(times, key=times.__getitem__)
        yield "slowest", node, format_duration(times[node]) + " of its own" * (times[node] != bars[node].length)


def _own_time(node: Node, bars: dict[Node, Bar]) -> int:
    """The part of its bar that no child's covers."""
    bar = bars[node]
    own, reached = bar.length or 0, bar.at
    for inner in sorted((bars[child] for child in node.children), key=lambda inner: inner.at):
        end = min(inner.end, bar.end)
        own -= max(end - max(inner.at, reached), 0)
        reached = max(reached, end)
    return max(own, 0)


_INPUT_KEYS = ("inputs", "prompt", "query", "input", "tool_request.inputs")
_LENGTH = 100


def hint_in(info: dict[str, Any]) -> str:
    words = " ".join(question_in(info)[: 10 * _LENGTH].split())
    return words if len(words) <= _LENGTH else words[:_LENGTH] + "…"


def question_in(info: dict[str, Any]) -> str:
    """Takes a tracing dict, so that masking holds."""
    return next(filter(None, (_gist(info.get(key)) for key in _INPUT_KEYS)), "")


def _gist(value: Any) -> str:
    """Of a chat, what the user said last. Of anything else, its values."""
    if isinstance(value, dict):
        if inner := value.get("messages") or value.get("content") or value.get("text"):
            return _gist(inner)
        gists = {key: gist for key, item in value.items() if (gist := _gist(item))}
        return "".join(gists.values()) if len(gists) == 1 else ", ".join(map(": ".join, gists.items()))
    if isinstance(value, list):
        asked = [item for item in value if isinstance(item, dict) and _is_users(item)]
        return " ".join(filter(None, map(_gist, asked[-1:] or value[:10])))
    return "" if value is None or value == MASK else as_text(value)


def _is_users(message: dict[str, Any]) -> bool:
    return message.get("role") == "user" or message.get("type") == "human"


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
