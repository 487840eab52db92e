"""What one event adds to the totals, whichever listener hears it."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import eventbus
from eventbus import EndSpanEvent, Event, Message, PaidCall, StartSpanEvent, is_masked, paid_call
from eventbus._spend.prices import Cost, PriceList, to_units
from eventbus._text.terminal import USAGE_FIELDS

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
    duration_ns = event.duration_ns or 0
    outcome = _OUTCOMES.get(event.outcome) or _kind_of_failure(event)
    amounts = {(kind, "ended", event.owns_span): 1, (kind, outcome): 1, (kind, "duration_ns"): duration_ns}
    if kind in PAID_KINDS and (call := paid_call(event)):
        _add_bill(amounts, call, prices.cost_at(event, call))
        if kind == "llm":
            _add_reply(amounts, event)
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


def _kind_of_failure(event: EndSpanEvent) -> str:
    return "timed_out" if event.to_tracing_info().get("exception.is_timeout") is True else "failed"


def _add_prompt(amounts: Amounts, event: Any) -> None:
    messages = event.prompt.messages
    if is_masked(messages) or (size := _size(messages)) is None:
        amounts["masked_prompts"] = 1
    else:
        amounts["messages_sent"], amounts["bytes_sent"] = len(messages), size


def _add_reply(amounts: Amounts, event: Any) -> None:
    if (size := _size((event.completion.message, *event.completion.alternatives))) is None:
        amounts["masked_replies"] = 1
    else:
        amounts["bytes_received"] = size


def _size(messages: Iterable[Message]) -> int | None:
    size = 0
    for message in messages:
        if type(text := getattr(message, "content", None)) is not str:
            if is_masked(message):
                return None
            text = str(message)
        size += len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
    return size
