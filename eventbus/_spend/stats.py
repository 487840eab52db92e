"""Adds up a run: overall, and by model, agent and tool."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import eventbus
from eventbus import EndSpanEvent, Event, EventListener, Message, PaidCall, StartSpanEvent, is_masked, paid_call
from eventbus._core.event import span_id_of
from eventbus._records.masking.exceptions import is_timeout
from eventbus._spend.calls import CallEntry, CallReader, CallState
from eventbus._spend.prices import Cost, PriceList, Prices, price_list, to_units
from eventbus._spend.totals import Sums, Totals
from eventbus._support.bounded import Bounded
from eventbus._text import USAGE_FIELDS

MAX_NAMES = 1000
OTHER = "(other)"
PAID_KINDS = ("llm", "model")
#: What an event adds to each count of the totals. Listeners share such a table, so none may change it.
Amounts = dict[Any, Any]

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
    eventbus.JobLostEvent: "jobs_lost",
    eventbus.RetryEvent: "retries",
    eventbus.ToolNotFoundEvent: "tools_not_found",
}
_UNSIZED = "", 0, 0
_OUTCOMES = {"ok": "succeeded", "cancelled": "cancelled", "interrupted": "interrupted"}
# The last paid event's measure is kept, because a budget and a RunStats often measure the same event in turn.
_latest: tuple[Callable[[], object], PriceList | None, Amounts] = (tuple, None, {})


@functools.lru_cache(maxsize=1024)
def _kind_of(event_class: type) -> str | None:
    return next((_KINDS[base] for base in event_class.__mro__ if base in _KINDS), None)


kind_of: Callable[[type], str | None] = _kind_of


def measure(event: Any, kind: str, prices: PriceList) -> Amounts:
    global _latest
    if kind not in PAID_KINDS:
        return _measure(event, kind, prices)
    measured, at_prices, amounts = _latest
    if measured() is not event or not (at_prices is prices or at_prices == prices):
        amounts = _measure(event, kind, prices)
        _latest = weakref.ref(event), prices, amounts
    return amounts


def _measure(event: Any, kind: str, prices: PriceList) -> Amounts:
    amounts: Amounts
    if isinstance(event, StartSpanEvent):
        if getattr(event, "replayed", None):
            return {}
        amounts = {(kind, "started", event.owns_span): 1}
        if kind == "llm":
            _add_prompt(amounts, event)
        return amounts
    if kind == "jobs_lost":
        return {kind: -1 if event.is_withdrawn else 1}
    if not isinstance(event, EndSpanEvent):
        return dict.fromkeys(("cost", "charges"), to_units(event.cost)) if kind == "charge" else {kind: 1}
    if event.refused:
        return {(kind, "refused"): 1}
    if getattr(event, "replayed", None):
        return {(kind, "replayed"): 1, "cost": 0} if prices.is_on else {(kind, "replayed"): 1}
    duration_ns = event.duration_ns or 0
    failure = "timed_out" if event.exception and is_timeout(event.exception) else "failed"
    outcome = _OUTCOMES.get(event.outcome, failure)
    amounts = {(kind, "ended", event.owns_span): 1, (kind, outcome): 1, (kind, "duration_ns"): duration_ns}
    if kind in PAID_KINDS and (call := paid_call(event)):
        _add_bill(amounts, call, prices.cost_at(event, call))
        if isinstance(event, eventbus.LlmGenerationResponseEvent):
            size = _size((event.completion.message, *event.completion.alternatives))
            amounts |= {"masked_replies": 1} if size is None else {"bytes_received": size}
    return amounts


def _add_bill(amounts: Amounts, call: PaidCall, cost: Cost | None) -> None:
    usage = call.token_usage
    if cost is None:
        amounts["missing_price"] = 1
    else:
        amounts["cost"] = cost.units
        if cost.is_partial:
            amounts["partly_priced"] = 1
    if usage is None or usage.total_tokens is None:
        amounts["missing_usage"] = 1
    if usage is not None:
        for name in USAGE_FIELDS:
            if (count := getattr(usage, name)) is not None:
                amounts[name] = count
        for name, quantity in usage.details.items():
            amounts["details", name] = quantity


def _add_prompt(amounts: Amounts, event: Any) -> None:
    messages = event.prompt.messages
    if is_masked(messages) or (size := _prompt_size(event, messages)) is None:
        amounts["masked_prompts"] = 1
    else:
        amounts["messages_sent"], amounts["bytes_sent"] = len(messages), size


def _prompt_size(start: Any, messages: Sequence[Message]) -> int | None:
    """A prompt's last message keeps the whole size, so that the conversation's next call measures only what is new."""
    kept = start.kept_messages if type(start.kept_messages) is int and 0 < start.kept_messages <= len(messages) else 0
    span_id, count, before = getattr(messages[kept - 1], "_prompt_size", _UNSIZED) if kept else _UNSIZED
    if (span_id, count) != (start.continues, kept):
        kept = before = 0
    if (size := _size(messages[kept:])) is None:
        return None
    if messages:
        messages[-1].__dict__["_prompt_size"] = span_id_of(start), len(messages), before + size
    return before + size


def _size(messages: Sequence[Message]) -> int | None:
    size = 0
    for message in messages:
        if type(text := getattr(message, "content", None)) is not str:
            if is_masked(message):
                return None
            text = str(message)
        size += len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
    return size


_GAPS = ("missing_usage", "missing_price")
_MAX_UNFILED = 48
_NOTHING: Amounts = {}
#: The names of the model, the agent and the tool whose totals an event belongs in.
_Rows = tuple[str | None, str | None, str | None]


class _Work:
    """What is remembered of an open span."""

    #: When a model call began. Its first chunk clears this.
    waiting_since: int | None = None

    def __init__(self, rows: _Rows, added: Amounts) -> None:
        self.rows = rows
        #: What the span's latest event added, which is taken back if the call is refused, withdrawn or corrected.
        self.added = added


class RunStats(Totals, EventListener):
    """A listener whose totals can be read at any time, from any thread.

    `prices` maps model ids to a `Price`, and comes before genai-prices. `False` turns pricing off.
    """

    first_chunk_only = _hears_once = True

    def __init__(self, *, prices: Prices = None) -> None:
        super().__init__()
        self._prices = price_list(prices)
        self._open: Bounded[_Work] = Bounded()
        self._paid: CallReader[_Work] = CallReader()
        # Requests that were recorded by hand, by the span around them. The table is made when first needed.
        self._by_hand: Bounded[_Work] | None = None
        # Most rows are never read, so an event is added to the totals at once, and to its rows only later.
        self._unfiled: list[tuple[_Rows, Amounts, int, int]] = []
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
        kind = kind_of(type(event))
        if isinstance(event, StartSpanEvent):
            self._begin(event, kind)
        elif isinstance(event, EndSpanEvent):
            self._end(event, kind)
        else:
            self._during(event, kind)

    def _begin(self, start: Any, kind: str | None) -> None:
        with self._lock:
            self._count_start(start, kind, self._open_call(start) if kind in PAID_KINDS else None)

    def _open_call(self, start: Any) -> CallEntry[_Work]:
        """Withdraw the call that this one replaces. A budget judges the new call between this and `_count_start`."""
        call = self._paid.open(start)
        if call.withdraws:
            self._take_back(call.withdraws.note, start.timestamp)
        return call

    def _count_start(self, start: Any, kind: str | None, call: CallEntry[_Work] | None) -> None:
        amounts, now = measure(start, kind, self._prices) if kind else _NOTHING, start.timestamp
        work = _Work(self._locate(start, kind, start.owns_span), amounts)
        if call:
            call.note, work.waiting_since = work, now if kind == "llm" and amounts else None
        if start.owns_span:
            self._open.add(span_id_of(start), work)
        elif kind == "llm":
            self._by_hand = self._by_hand or Bounded()
            self._by_hand.add(span_id_of(start), work)
        self._count(work.rows, amounts, now, now)

    def _take_back(self, work: _Work | None, now: int) -> None:
        if work:
            self._count(work.rows, {key: -amount for key, amount in work.added.items()}, now, now)
            work.added = _NOTHING

    def _end(self, end: EndSpanEvent, kind: str | None) -> CallEntry[_Work] | None:
        """Returns the event's paid call, if it has one."""
        # The event is measured outside the lock, because the first price loads a library.
        amounts, now = measure(end, kind, self._prices) if kind else _NOTHING, end.timestamp
        span_id = span_id_of(end)
        with self._lock:
            if self._by_hand and (end.owns_span or kind == "llm"):
                # A request recorded by hand is over at its response, or else with the span around it.
                self._by_hand.pop(span_id, None)
            work = self._open.pop(span_id, None) if end.owns_span else None
            began = now if work else now - (end.duration_ns or 0)
            work = work or _Work(self._locate(end, kind, end.owns_span), _NOTHING)
            if end.refused or (kind, "replayed") in amounts:
                self._take_back(work, now)
            if call := self._paid.close(end) if kind in PAID_KINDS else None:
                amounts = self._settle(call, work, amounts, kind, now)
            self._count(work.rows, amounts, began, now)
        return call

    def _settle(self, call: CallEntry[_Work], work: _Work, amounts: Amounts, kind: str | None, now: int) -> Amounts:
        """Return the part of an end's amounts that counts."""
        if call.corrects:
            self._take_back(call.corrects.note, now)
        if call.state is CallState.COVERED:
            left_out = (*_GAPS, "cost") if call.has_no_bill else _GAPS
            amounts = {key: amount for key, amount in amounts.items() if key not in left_out}
        elif call.state is CallState.UNBILLED:
            call.note, work.added = work, {key: amount for key, amount in amounts.items() if _is_of_the_bill(key)}
        if call.is_withdrawn:
            amounts = {key: amount for key, amount in amounts.items() if key != "bytes_received" and key[0] != kind}
        return amounts

    def _during(self, event: Event, kind: str | None) -> None:
        span_id, now = span_id_of(event), event.timestamp
        work = (self._by_hand and self._by_hand.get(span_id)) or self._open.get(span_id)
        if kind == "chunk" and work and work.waiting_since is None and now >= self._ended:
            self._ended = now  # a chunk after the first changes only this
            return
        amounts = _NOTHING if kind is None or kind == "chunk" else measure(event, kind, self._prices)
        with self._lock:
            if kind == "chunk" and work and work.waiting_since is not None:
                amounts, work.waiting_since = {"streams": 1, "first_token_ns": max(now - work.waiting_since, 0)}, None
            self._count(work.rows if work else self._locate(event, None, False), amounts, now, now)

    def _locate(self, event: Any, kind: str | None, owns_span: bool) -> _Rows:
        span = event.span
        outer = span and self._open.get(span.parent_span_id if owns_span else span.span_id)
        agent = span.agent_path[-1] if span and span.agent_path else None
        return (
            event.llm.model_id if kind == "llm" else event.model.model_id if kind == "model" else None,
            event.conversational_component.name if kind == "agent" else agent,
            event.tool.name if kind == "tool" else outer.rows[2] if outer else None,
        )

    def _count(self, rows: _Rows, amounts: Amounts, began: int, ended: int) -> None:
        self._add(amounts, began, ended)
        if amounts:
            self._unfiled.append((rows, amounts, began, ended))
            if len(self._unfiled) > _MAX_UNFILED:
                self._file()

    def _file(self) -> None:
        unfiled, self._unfiled = self._unfiled, []
        summed: dict[_Rows, Sums] = {}
        for names, amounts, began, ended in unfiled:
            (summed.get(names) or summed.setdefault(names, Sums()))._add(amounts, began, ended)
        for names, sums in summed.items():
            for rows, name in zip((self._models, self._agents, self._tools), names, strict=True):
                if name is not None:
                    row = rows.get(name) or rows.setdefault(name if len(rows) < MAX_NAMES else OTHER, Totals())
                    row._add(sums._counts, sums._began, sums._ended)

    def _copies(self, rows: dict[str, Totals]) -> dict[str, Totals]:
        with self._lock:
            self._file()
            return {name: row._copy() for name, row in rows.copy().items()}


def _is_of_the_bill(key: Any) -> bool:
    return key in _GAPS or key in USAGE_FIELDS or key in ("cost", "partly_priced") or key[0] == "details"
