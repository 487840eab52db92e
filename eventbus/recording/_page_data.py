"""Runs as the page's script gets them. `viewer/recording.js` reads them back."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import eventbus as bus
from eventbus._spend.calls import value_under
from eventbus._spend.prices import Prices, to_decimal
from eventbus._support.encoding import to_json_text
from eventbus._text import CHUNKS, Description, as_text, clip, counted, escape, format_cost, format_duration
from eventbus.recording import _summary as summary
from eventbus.recording._explain import CallParts
from eventbus.recording._lines import Tracer
from eventbus.recording._outcomes import is_failure
from eventbus.recording._prompt_parts import OTHER, OUTPUT
from eventbus.recording._summary import Outlay, own_spend, run_spend, spend_by_node
from eventbus.recording._tree import Node, Run, walk

_LIST, _LONG_INTEGER, _KEYS, _JOINED = -1, -2, -3, -4
_STRETCH = 32


class Place(int):
    """Stands for a value that is in the pool already."""


class ValueTable:
    """The values of a page, each written once however often it recurs, and known by its place in `entries`.

    A list is `[-1, *places]`, and a dict is `[place of its keys, *places]`. A long list is joined from stretches, so a
    history that grows by one message a call costs a few bytes for each repeat. Text stays readable, so that a page can
    be searched for a secret before it is shared.
    """

    def __init__(self) -> None:
        self.entries: list[str] = []
        #: In bytes, as the entries are ASCII.
        self.size = 0
        self.places: dict[Any, Place] = {}

    def add(self, value: Any) -> Place:
        """Takes JSON data."""
        if isinstance(value, str):
            return self._place(value)
        if isinstance(value, Place):
            return value
        if isinstance(value, dict):
            return self._place((self._place((_KEYS, *value)), *map(self.add, value.values())))
        if isinstance(value, list):
            return self.add_list(list(map(self.add, value)))
        if isinstance(value, int) and abs(value) >= 2**53:  # JavaScript would round a long id
            return self._place((_LONG_INTEGER, str(value)))
        return self._place(value, (type(value), value))  # 1, 1.0 and True are equal

    def add_list(self, places: Sequence[int], stretch: int = _STRETCH) -> Place:
        if len(places) <= stretch:
            return self._place((_LIST, *places))
        stretches = (self.add_list(places[at : at + stretch]) for at in range(0, len(places), stretch))
        return self._place((_JOINED, *stretches))

    def copy(self, place: int, keys: list[Any], copied: dict[int, Place]) -> Place:
        """Take a value from another pool, whose `places` have these keys."""
        if place not in copied:
            if isinstance(key := keys[place], str) or key[0] in (_KEYS, _LONG_INTEGER):
                copied[place] = self._place(key)
            elif isinstance(key[0], type):
                copied[place] = self._place(key[1], key)
            else:
                copied[place] = self._place(tuple([one if one < 0 else self.copy(one, keys, copied) for one in key]))
        return copied[place]

    def _place(self, entry: object, key: object = None) -> Place:
        key = key or entry
        if (place := self.places.get(key)) is None:
            place = self.places[key] = Place(len(self.entries))
            self.entries.append(text := to_json(entry))
            self.size += len(text) + 1
        return place

    def truncate(self, count: int) -> None:
        """Forget all but the first `count` entries."""
        while len(self.entries) > count:
            self.size -= len(self.entries.pop()) + 1
            self.places.popitem()


def to_json(value: object) -> str:
    # Without "<", no text can end the script element or open a comment in it.
    return to_json_text(value).replace("<", "\\u003c")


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


def shares_of(run: Run, whole: Outlay, own: dict[Node, Outlay]) -> dict[tuple[str | None, ...], Outlay]:
    """The run's cost by a model, which a charge lacks, followed by at most one tag for each prefix."""
    prefixes = list(dict.fromkeys(tag[: tag.index(":") + 1] for tag in run.tags if ":" in tag))

    @functools.cache
    def owners(tags: tuple[str, ...]) -> list[str]:
        return [prefix + value for prefix in prefixes if (value := value_under(prefix, tags, run.tags)) is not None]

    shares: dict[tuple[str | None, ...], Outlay] = {}
    for node, spend in own.items():
        if spend != Outlay():
            call = node.subject and bus.paid_call(node.subject)
            key = call.model.model_id if call else None, *owners(node.span.tags if node.span else ())
            shares[key] = shares.get(key, Outlay()).plus(spend)
    # What the run lacks and no node accounts for may belong to any share.
    if run.is_cut or (whole.is_partial and not any(spend.is_partial for spend in shares.values())):
        return {key: spend._replace(is_partial=True) for key, spend in shares.items()}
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
        messages = (item for item in value if isinstance(item, dict))
        asked = [one for one in messages if one.get("role") == "user" or one.get("type") == "human"]
        return " ".join(filter(None, map(_gist, asked[-1:] or value[:10])))
    return "" if value is None or value == bus.MASK else as_text(value)


# These differ in every event. Without them, the rest of one is mostly a repeat.
_UNIQUE_KEYS = ("event_id", "duration_ns")
# Said once for each span, not again for each of its events.
_SPAN_PREFIXES = ("span.", "metadata.")
_SAID_BY_THE_TREE = frozenset({"trace_id", "span_id", "parent_span_id", "timestamp"})


class RunWriter:
    def __init__(self, run: Run, pool: ValueTable, masking: bus.MaskingPolicy, prices: Prices) -> None:
        self._run, self._pool, self._masking, self._prices = run, pool, masking, prices
        # It remembers each message's place, so that a history is masked and stored once.
        self._tracer = Tracer(masking, lambda message: b"%d" % pool.add(message))
        self._hint = ""

    def write(self, calls: dict[str, CallParts]) -> tuple[str, Place]:
        """What is the run's alone, as JSON, and the rest as a list in the pool. `calls` are by the id of their end."""
        run, prices = self._run, self._prices
        bars, spend, spends = bars_of(run), run_spend(run, prices), spend_by_node(run, prices)
        own_spends = {node: own_spend(node, prices) for node in run.nodes}
        shares = shares_of(run, spend, own_spends)
        rows: list[list[Any]] = []
        values, feedback = [], []
        for node, depth in walk(run.roots):
            events = list(self._traced(node))
            facts = self._facts(node) | {"depth": depth, "span": _take_span_keys([info for _, info in events])}
            facts["own"] = [at for at, (event, _) in enumerate(events) if event is node.start or event is node.end]
            if isinstance(node.start, bus.FeedbackEvent):
                feedback.append([len(rows), facts["name"], events[0][1].get("score")])
            span_id = node.span.span_id if node.is_span and node.span else None
            stamps = [[one.timestamp - run.began, *(info.pop(k, None) for k in _UNIQUE_KEYS)] for one, info in events]
            rows.append([span_id, *bars[node], summary.duration_of(node), *stamps])
            texts = [_note(node), summary.format_spend(spends[node])]
            values.append(self._pool.add([*texts, facts, *(info for _, info in events)]))
        failed_at = _time_of_failure(run)
        facts = {
            "name": _kind_and_name(run.nodes[0])[1] if run.trace_id else "outside any span",
            "state": run.state,
            "outcomes": sorted(run.facts.outcomes),
            "verdict": summary.verdict_of(run),
            "isPartial": spend.is_partial,
            "tags": list(run.tags),
            "models": run.facts.models,
            "feedback": feedback,
            "cause": run.cause and [run.nodes.index(run.cause), *summary.cause_of(run.cause)],
        }
        owners = [{"model": key[0], "tags": [*key[1:]], "isPartial": part.is_partial} for key, part in shares.items()]
        head = [facts, summary.format_spend(spend), " · ".join(summary.usage_of(run, prices)), self._hint, owners]
        # Feedback and other events that came later would squeeze the work into a corner.
        ends = (bar.end for node, bar in bars.items() if bar.length is not None or node.ended <= run.ended)
        own = [
            run.trace_id,
            str(run.began),
            None if failed_at is None else failed_at - run.began,
            max(ends, default=0),
            run.duration_ns,
            summary.length_of(run),
            [None if part.cost is None else f"{part.cost:f}" for part in (spend, *shares.values())],
            {lead: [run.nodes.index(node), figure] for lead, node, figure in leads_of(run, own_spends, bars)},
            _picture(run, calls),
            rows,
        ]
        values.insert(0, self._pool.add(head))
        return to_json(own), self._pool.add_list(values, stretch=len(values))

    def _facts(self, node: Node) -> dict[str, Any]:
        kind, name = _kind_and_name(node)
        facts: dict[str, Any] = {"kind": kind, "name": name, "state": node.state}
        if remark := summary.remark_on(node, self._run):
            facts["remark"] = remark
        if node.span and node in self._run.orphans:
            facts["parentId"] = node.span.parent_span_id
        if node.subject and bus.paid_call(node.subject):
            facts["isPaid"] = True
            if node.children:
                facts["ownCost"] = summary.cost_in(own_spend(node, self._prices))
        return facts

    def _traced(self, node: Node) -> Iterator[tuple[bus.Event, dict[str, Any]]]:
        """A node's events with their tracing dicts. The first chunk of a stream stands for all of it."""
        for _, group in itertools.groupby(node.events, _stream_of):
            first, *rest = group
            info, lists = self._tracer.split(first)
            if not self._hint and isinstance(first, bus.StartSpanEvent):
                self._hint = hint_in(first.to_tracing_info(masking=self._masking) if "messages" in lists else info)
            for name, places in lists.items():
                (info if name in info else info["prompt"])[name] = self._pool.add_list(list(map(int, places)))
            if rest:
                key = "chunk" if hasattr(first, "chunk") else "content"
                if info.get(key, bus.MASK) != bus.MASK:
                    info[key] = _joined([getattr(chunk, key) for chunk in (first, *rest)], key, self._masking)
                info["chunk_count"] = 1 + len(rest)
            yield first, info


def _time_of_failure(run: Run) -> int | None:
    """That of its cause, or else of the first failure that it got over."""
    if not run.facts.went_wrong:
        return None
    failures = (event.timestamp for event in run.events if is_failure(event))
    return run.cause.ended if run.cause else min(failures, default=run.ended)


def _picture(run: Run, calls: dict[str, CallParts]) -> list[Any] | None:
    """The parts with their costs. Then each call's row, its tokens and cached tokens of each part, and its loss."""
    shown = {at: call for at, node in enumerate(run.nodes) if node.end and (call := calls.get(node.end.event_id))}
    parts = list(dict.fromkeys(part for call in shown.values() for part, tokens in call.tokens.items() if tokens))
    if len(shown) < 2 or not {*parts} - {OTHER, OUTPUT}:
        return None
    costs = [sum(call.cost.get(part, 0) for call in shown.values()) for part in parts]
    bars = [
        [at, [call.tokens.get(part, 0) for part in parts], [call.cached.get(part, 0) for part in parts]]
        + ([call.loss.describe()] if call.loss else [])
        for at, call in shown.items()
    ]
    return [parts, [f"{to_decimal(cost):f}" for cost in costs], bars]


def _stream_of(event: bus.Event) -> object:
    if type(event) not in CHUNKS:
        return id(event)
    request = getattr(event, "tool_request", None)
    return type(event), request and request.tool_request_id


def _joined(pieces: list[Any], key: str, masking: bus.MaskingPolicy) -> Any:
    if any(map(bus.is_masked, pieces)):
        return bus.MASK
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
    """A plain span goes by its whole label, which has a web request's route."""
    kind, name = summary.kind_and_name(node)
    return kind, summary.label_of(node) if kind in ("span", "event") else escape(clip(name or kind, 100))


def _note(node: Node) -> str:
    """The one thing worth the little room beside a name."""
    event = node.subject
    if event and not isinstance(event, bus.StartSpanEvent | bus.EndSpanEvent):
        return "" if isinstance(event, bus.ChargeEvent) else " · ".join(Description(event, bus.MASKED).facts())
    if node.end and node.end.stopped_by:
        return node.end.stopped_by
    if node.exception:
        return node.exception.type_name
    usage = call.token_usage if event and (call := bus.paid_call(event)) else None
    return counted(usage.total_tokens, "token") if usage and usage.total_tokens is not None else ""
