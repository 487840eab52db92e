"""Adds up a run: overall, and by model, agent and tool."""

import functools
from collections.abc import Iterable
from typing import Any

import attrs

import eventbus
from eventbus import EndSpanEvent, Event, EventListener, Message, PaidCall, StartSpanEvent, is_masked, paid_call
from eventbus._spend.prices import PriceList, Prices, to_units
from eventbus._spend.totals import Totals
from eventbus._support.bounded import Bounded
from eventbus._text.terminal import USAGE_FIELDS

MAX_NAMES = 1000
OTHER = "(other)"
PAID_KINDS = ("llm", "model")

_KINDS: dict[type[Event], str] = {
    eventbus.LlmGenerationRequestEvent: "llm",
    eventbus.LlmGenerationResponseEvent: "llm",
    eventbus.ModelCallStartEvent: "model",
    eventbus.ModelCallEndEvent: "model",
    eventbus.ChargeEvent: "charge",
    eventbus.ToolExecutionStartEvent: "tool",
    eventbus.ToolExecutionResultEvent: "tool",
    eventbus.AgentExecutionStartedEvent: "agent",
    eventbus.AgentExecutionFinishedEvent: "agent",
    eventbus.ConversationMessageStreamChunkEvent: "chunk",
    eventbus.ConversationMessageAddedEvent: "messages_added",
    eventbus.RetryEvent: "retries",
    eventbus.ToolNotFoundEvent: "tools_not_found",
}
_OUTCOMES = {"ok": "succeeded", "cancelled": "cancelled", "interrupted": "interrupted"}

_Amounts = dict[Any, Any]
_GAPS = ("missing_usage", "missing_price")


def kind_of(event: Event) -> str | None:
    event_class: type = type(event)
    return _kind_of_class(event_class)


@functools.lru_cache(maxsize=1024)
def _kind_of_class(event_class: type) -> str | None:
    return next((_KINDS[base] for base in event_class.__mro__ if base in _KINDS), None)


def is_pending(event: EndSpanEvent) -> bool:
    """Whether the call goes on after its span, as a background response does, so that its usage may yet come."""
    return getattr(getattr(event, "completion", None), "finish_reason", None) in ("queued", "in_progress")


@attrs.define
class _Work:
    """Whose rows an event belongs in."""

    model: str | None
    agent: str | None
    tool: str | None
    #: What its start added, to take back if a guard refuses it.
    added: _Amounts | None = None
    #: When a model call began, until its first chunk.
    waiting_since: int | None = None
    #: For late spend, the span that ended without it.
    reports_for: str | None = None
    #: Another span reports this one's usage, and perhaps counts as its call too.
    is_covered: bool = False
    is_replaced: bool = False


class RunStats(Totals, EventListener):
    """A listener whose totals can be read at any time, from any thread.

    `prices` maps model ids to a `Price`, and comes before genai-prices. `False` turns pricing off.
    """

    def __init__(self, *, prices: Prices = None) -> None:
        super().__init__()
        self._prices = PriceList(prices)
        self._open: Bounded[_Work] = Bounded()
        #: Calls that ended without usage, which may yet be reported, with what their ends added.
        self._gaps: Bounded[tuple[_Work, _Amounts]] = Bounded(limit=1000)
        self._models: dict[str, Totals] = {}
        self._agents: dict[str, Totals] = {}
        self._tools: dict[str, Totals] = {}

    @property
    def by_model(self) -> dict[str, Totals]:
        """A copy of the totals of each model that was asked for."""
        return self._copies(self._models)

    @property
    def by_agent(self) -> dict[str, Totals]:
        """A copy of each agent's totals. Work belongs to the innermost agent, so no row repeats another."""
        return self._copies(self._agents)

    @property
    def by_tool(self) -> dict[str, Totals]:
        """A copy of each tool's totals, with the model calls made inside it."""
        return self._copies(self._tools)

    def to_dict(self) -> dict[str, Any]:
        with self._lock:
            groups = {"by_model": self.by_model, "by_agent": self.by_agent, "by_tool": self.by_tool}
            totals = super().to_dict()
        return totals | {key: {name: row.to_dict() for name, row in rows.items()} for key, rows in groups.items()}

    def __call__(self, event: Event) -> None:
        self._hear(event)

    def _hear(self, event: Event) -> tuple[_Amounts, str | None]:
        """Count an event. Returns what it added, and the span whose usage it reports late."""
        kind = kind_of(event)
        # Outside the lock, because the first price loads a library.
        amounts = self._measure(event, kind) if kind else {}
        began = ended = event.timestamp
        with self._lock:
            if isinstance(event, StartSpanEvent):
                work = self._begin(event, kind, amounts)
            elif isinstance(event, EndSpanEvent):
                work = self._end(event, kind, amounts)
                if work.added is None:
                    began -= event.duration_ns or 0
            else:
                work = self._during(event, kind, amounts)
            self._count(work, amounts, began, ended)
        return amounts, work.reports_for

    def _count(self, work: _Work, amounts: _Amounts, began: int, ended: int) -> None:
        self._add(amounts, began, ended)
        if amounts:
            for rows, name in ((self._models, work.model), (self._agents, work.agent), (self._tools, work.tool)):
                if name is not None:
                    (rows.get(name) or _new_row(rows, name))._add(amounts, began, ended)

    def _measure(self, event: Any, kind: str) -> _Amounts:
        if isinstance(event, StartSpanEvent):
            return {(kind, "started", event.owns_span): 1} | (_measure_prompt(event) if kind == "llm" else {})
        if not isinstance(event, EndSpanEvent):
            if kind == "charge":
                return dict.fromkeys(("cost", "charges"), to_units(event.cost))
            return {} if kind == "chunk" else {kind: 1}
        if event.refused:
            return {(kind, "refused"): 1}
        amounts: _Amounts = {
            (kind, "ended", event.owns_span): 1,
            (kind, _OUTCOMES.get(event.outcome) or _kind_of_failure(event)): 1,
            (kind, "duration_ns"): event.duration_ns or 0,
        }
        if call := paid_call(event):
            amounts |= self._measure_bill(call, event.timestamp - (event.duration_ns or 0))
        return amounts | _measure_reply(event) if kind == "llm" else amounts

    def _measure_bill(self, call: PaidCall, requested_at_ns: int) -> _Amounts:
        usage, cost = call.token_usage, self._prices.cost_of(call, requested_at_ns)
        amounts: _Amounts = {"missing_price": 1} if cost is None else {"cost": cost.units}
        if cost and cost.is_partial:
            amounts["partly_priced"] = 1
        if usage is None or usage.total_tokens is None:
            amounts["missing_usage"] = 1
        if usage:
            amounts |= {name: count for name in USAGE_FIELDS if (count := getattr(usage, name)) is not None}
            amounts |= {("details", name): count for name, count in usage.details.items()}
        return amounts

    def _begin(self, event: Any, kind: str | None, amounts: _Amounts) -> _Work:
        work = self._locate(event, kind, event.owns_span)
        work.added, work.waiting_since = amounts, event.timestamp if kind == "llm" else None
        if kind in PAID_KINDS and event.replaces:
            if event._refusable:
                self._withdraw(event.replaces, event.timestamp)
            else:
                work.reports_for = event.replaces
        if event.owns_span or kind == "llm":
            self._open.add(_key(event, event.owns_span), work)
        return work

    def _withdraw(self, span_id: str, now: int) -> None:
        """A request inside this model span has a span of its own, so this one is no call."""
        if (work := self._open.get(span_id)) and work.added and not work.is_replaced:
            self._count(work, _negated(work.added), now, now)
            work.added, work.is_covered, work.is_replaced = {}, True, True

    def _end(self, event: EndSpanEvent, kind: str | None, amounts: _Amounts) -> _Work:
        if event.owns_span or kind == "llm":
            # A request recorded by hand is over at its response, or else with the span around it.
            self._open.pop(_key(event, False), None)
        work = self._open.pop(_key(event, True), None) if event.owns_span else None
        if work is None:
            return self._locate(event, kind, event.owns_span)
        if work.added and event.refused:
            amounts.update(_negated(work.added))
        if work.is_covered:
            _leave_to_the_other_span(amounts, kind if work.is_replaced else None)
        elif "missing_usage" in amounts and (event.outcome == "cancelled" or is_pending(event)):
            bill = {key: amount for key, amount in amounts.items() if key in _GAPS or key in USAGE_FIELDS}
            self._gaps.add(_key(event, True), (work, bill))
        elif work.reports_for and "missing_usage" not in amounts:
            self._close_gap(work.reports_for, event.timestamp)
        return work

    def _close_gap(self, span_id: str, now: int) -> None:
        if still_open := self._open.get(span_id):
            still_open.is_covered = True
        elif gap := self._gaps.pop(span_id, None):
            self._count(gap[0], _negated(gap[1]), now, now)

    def _during(self, event: Event, kind: str | None, amounts: _Amounts) -> _Work:
        work = self._open.get(_key(event, False)) or self._open.get(_key(event, True))
        if work is None:
            return self._locate(event, None, False)
        if kind == "chunk" and work.waiting_since is not None:
            amounts.update(streams=1, first_token_ns=max(event.timestamp - work.waiting_since, 0))
            work.waiting_since = None
        return work

    def _locate(self, event: Any, kind: str | None, owns_span: bool) -> _Work:
        span = event.span
        outer = span and self._open.get(span.parent_span_id if owns_span else span.span_id)
        agent = span.agent_path[-1] if span and span.agent_path else None
        return _Work(
            call.model.model_id if kind in PAID_KINDS and (call := paid_call(event)) else None,
            event.conversational_component.name if kind == "agent" else agent,
            event.tool.name if kind == "tool" else outer.tool if outer else None,
        )

    def _copies(self, rows: dict[str, Totals]) -> dict[str, Totals]:
        with self._lock:
            return {name: row._copy() for name, row in rows.copy().items()}


def _key(event: Event, owns_span: bool) -> object:
    span_id = event.span.span_id if event.span else ""
    return span_id if owns_span else ("by hand", span_id)


def _negated(amounts: _Amounts) -> _Amounts:
    return {key: -amount for key, amount in amounts.items()}


def _leave_to_the_other_span(amounts: _Amounts, kind: str | None) -> None:
    """Drop a call's gaps, and with `kind` its count as a call too. Usage that only it knows of stays."""
    has_usage = bool(amounts.get("input_tokens") or amounts.get("output_tokens"))
    for key in list(amounts):
        if (key in _GAPS and not has_usage) or (kind and (key == "bytes_received" or key[0] == kind)):
            del amounts[key]


def _new_row(rows: dict[str, Totals], name: str) -> Totals:
    return rows.setdefault(name if len(rows) < MAX_NAMES else OTHER, Totals())


def _kind_of_failure(event: EndSpanEvent) -> str:
    return "timed_out" if event.to_tracing_info().get("exception.is_timeout") is True else "failed"


def _measure_prompt(event: Any) -> _Amounts:
    size = None if is_masked(event.prompt) else _size(event.prompt.messages)
    return {"masked_prompts": 1} if size is None else {"messages_sent": len(event.prompt.messages), "bytes_sent": size}


def _measure_reply(event: Any) -> _Amounts:
    completion = event.completion
    size = None if is_masked(completion) else _size((completion.message, *completion.alternatives))
    return {"masked_replies": 1} if size is None else {"bytes_received": size}


def _size(messages: Iterable[Message]) -> int | None:
    size = 0
    for message in messages:
        if is_masked(message):
            return None
        text = str(message)
        size += len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
    return size
