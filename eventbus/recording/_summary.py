"""What a run and its spans cost, and the words that the terminal and the page both use for them."""

from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

import eventbus
from eventbus import MASKED, ChargeEvent, EndSpanEvent, Event, JobLostEvent, StartSpanEvent, paid_call
from eventbus._core.event import catalogue_classes
from eventbus._formats.values import sum_known
from eventbus._spans.conversation import common_length
from eventbus._spend.prices import Prices, to_decimal, to_units
from eventbus._spend.stats import RunStats
from eventbus._spend.totals import Totals
from eventbus._text import TROUBLE, Description, clip, counted, escape, format_cost, format_duration, format_tokens
from eventbus.recording._lines import with_lists
from eventbus.recording._outcomes import NEVER_ENDED, STOPPED, UNKNOWN, http_response_in
from eventbus.recording._tree import Node, Run, count_errors, in_order_heard


class Outlay(NamedTuple):
    """Unknown is None, never 0."""

    cost: Decimal | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    #: Some call is not in `cost`, or only a part of it is.
    is_partial: bool = False

    def plus(self, other: "Outlay") -> "Outlay":
        costs = [to_units(cost) for cost in (self.cost, other.cost) if cost is not None]
        tokens = sum_known(self.input_tokens, other.input_tokens), sum_known(self.output_tokens, other.output_tokens)
        return Outlay(to_decimal(sum(costs)) if costs else None, *tokens, self.is_partial or other.is_partial)

    def with_zeros(self) -> "Outlay":
        """Where no call is missing, what is absent is 0."""
        return self if self.is_partial else Outlay(Decimal(0), 0, 0).plus(self)

    def fields(self) -> dict[str, Any]:
        """As runs and spans give it to users."""
        cost, sent, received, is_partial = self.with_zeros()
        return {"input_tokens": sent, "output_tokens": received, "cost": cost, "cost_is_partial": is_partial}


def totals_of(events: Iterable[Event], prices: Prices) -> RunStats:
    """The spend that a live listener had. The starts say what replaces what, so order matters."""
    stats = RunStats(prices=prices)
    for event in sorted(filter(is_spending, events), key=in_order_heard):
        if type(event) is eventbus.LlmGenerationRequestEvent:
            event = with_lists(event, {"messages": ()})  # counting each call's whole history would be slow
        stats(event)
    return stats


def is_spending(event: Event) -> bool:
    return isinstance(event, ChargeEvent | JobLostEvent) or paid_call(event) is not None


def spend_of(totals: Totals, is_cut: bool = False) -> Outlay:
    gaps = totals.calls_missing_price + totals.calls_partly_priced + unfinished_calls(totals)
    return Outlay(totals.cost, totals.usage.input_tokens, totals.usage.output_tokens, gaps > 0 or is_cut)


def unfinished_calls(totals: Totals) -> int:
    return totals.llm_calls.unfinished + totals.model_calls.unfinished


def run_spend(run: Run, prices: Prices) -> Outlay:
    return spend_of(totals_of(run.events, prices), run.is_cut)


def own_spend(node: Node, prices: Prices) -> Outlay:
    """Without its children's, so that the nodes of a run add up to it."""
    is_own = node.is_span or node.end or isinstance(node.start, ChargeEvent | JobLostEvent)
    if not (is_own and any(map(is_spending, node.events))):
        return Outlay()
    totals = totals_of(node.events, prices)
    return Outlay() if node.is_covered and totals.calls_missing_usage else spend_of(totals)


def spend_by_node(run: Run, prices: Prices) -> dict[Node, Outlay]:
    """Each node's, with everything inside it."""
    spends: dict[Node, Outlay] = {}
    nothing = Outlay()
    for node in reversed(run.nodes):
        spend = own_spend(node, prices)
        for child in node.children:
            if spends[child] != nothing:
                spend = spend.plus(spends[child])
        spends[node] = spend
    return spends


_NOTABLE = (ChargeEvent, eventbus.CustomEvent, eventbus.FeedbackEvent, eventbus.ProgressEvent, eventbus.TextEvent)


def is_notable(event: Event) -> bool:
    """Whether an event says something that the span around it does not. Users' own events always do."""
    if isinstance(event, eventbus.CustomEvent) and event.name == "resume":  # `resume`'s notes to itself
        return False
    return isinstance(event, _NOTABLE + TROUBLE) or type(event).__name__ not in catalogue_classes


def label_of(node: Node) -> str:
    if node.subject:
        return Description(node.subject, MASKED).label + _response_in(node)
    return escape(clip(node.span.name, 100)) if node.span else counted(len(node.events), "chunk")


def kind_and_name(node: Node) -> tuple[str, str]:
    """As in ("tool", "search"), with the name as it was recorded."""
    event: Any = node.subject
    if event is None:
        return ("span", node.span.name) if node.span else ("event", "chunks")
    if call := paid_call(event):
        return "llm" if call.operation == "chat" else call.operation, call.model.model_id
    kind, _, name = (label := Description(event, MASKED).label).partition(" ")
    if isinstance(event, eventbus.ChargeEvent | eventbus.FeedbackEvent):
        return kind, event.name or ""
    if not isinstance(event, StartSpanEvent | EndSpanEvent):
        return "event", label
    if type(event) in (StartSpanEvent, EndSpanEvent) or not name:
        return "span", event.name or label
    return kind, node.span.name if node.is_span and node.span and node.span.name else name


def _response_in(node: Node) -> str:
    """The route and the status, which tell one web request from another."""
    for event in (*node.events, *(child.start for child in node.children if child.start)) if node.is_span else ():
        if info := http_response_in(event):
            route, status = (escape(clip(str(info.get(key) or ""), 100)) for key in ("route", "status_code"))
            return f" {route} ({status})" if route else f" ({status})"
    return ""


def remark_on(node: Node, run: Run) -> str:
    """What the recording lacks of a span."""
    if not node.is_span:
        return ""
    if node.state == UNKNOWN:
        return "start and end not recorded"
    return "parent not recorded" if node in run.orphans else "" if node.start else "start not recorded"


def usage_of(run: Run, prices: Prices) -> list[str]:
    """Tokens and cost, with what is missing from them. Nothing where no paid call ended and nothing was charged."""
    events = list(filter(is_spending, run.events))
    totals = totals_of(events, prices)
    cost = format_spend(spend_of(totals, run.is_cut))
    if not any(isinstance(event, EndSpanEvent) and not event.refused for event in events):
        return [] if totals.cost is None and not totals.jobs_lost else [cost]
    tokens = format_tokens(totals.usage)
    if tokens == "unknown":
        return ["usage unknown"] + ([] if totals.cost is None else [cost])
    if missing := totals.calls_missing_usage + unfinished_calls(totals):
        tokens += f" ({counted(missing, 'call')} without usage)"
    partly = f" ({counted(totals.calls_partly_priced, 'call')} partly priced)" if totals.calls_partly_priced else ""
    return [tokens, (cost or "cost unknown") + partly]


def format_spend(spend: Outlay) -> str:
    if spend.cost is None:
        return "cost unknown" if spend.is_partial else ""
    return ("at least " if spend.is_partial else "") + format_cost(spend.cost)


def cost_in(spend: Outlay) -> str:
    """Nothing where not even the tokens are known."""
    return "" if spend[:3] == (None, None, None) else format_spend(spend)


def heading_of(run: Run) -> list[str]:
    """Its id, its time and its tags."""
    title = f"trace {escape(clip(run.trace_id, 100))}" if run.trace_id else "outside any span"
    return [title, format_time(run.began), *(escape(clip(tag, 100)) for tag in run.tags)]


def duration_of(node: Node) -> str:
    if node.state == NEVER_ENDED:
        return f"> {format_duration(node.ended - node.began)}" if node.ended > node.began else ""
    return format_duration(node.end.duration_ns) if node.end and node.end.duration_ns is not None else ""


def length_of(run: Run) -> str:
    return ("> " if run.state == NEVER_ENDED else "") + format_duration(run.duration_ns) if run.duration_ns else ""


def verdict_of(run: Run) -> str:
    stop = f"stopped by {escape(clip(run.stopped_by, 100))}" if run.stopped_by else ""
    if run.state == STOPPED:
        return stop
    if run.state != "ok":
        word = {"error": "failed", UNKNOWN: "run not recorded"}.get(run.state, run.state)
        return f"{word}, {stop}" if stop else word
    errors = count_errors(run)
    unended = sum(node.state == NEVER_ENDED for node in run.nodes)
    refused = sum(node.state == "refused" for node in run.nodes)
    remarks = [
        errors and f"{counted(errors, 'error')} handled",
        refused and f"{counted(refused, 'call')} refused",
        unended and f"{counted(unended, 'span')} never ended",
    ]
    return ", ".join(["ok", *(remark for remark in remarks if remark)])


def ending_of(node: Node) -> str:
    """As in "failed (KeyError)"."""
    word = "failed" if node.state == "error" else node.state
    reason = (node.end and node.end.stopped_by) or (node.exception and node.exception.type_name)
    return f"{word} ({escape(clip(reason, 100))})" if reason else word


def cause_of(node: Node) -> tuple[str, str]:
    """A heading for a run's cause, and what happened where."""
    heading = {"error": "root cause", NEVER_ENDED: "last seen"}.get(node.state, "stopped")
    what = f"{escape(clip(node.exception.type_name, 100))} " if node.exception else ""
    if isinstance(node.start, eventbus.ExceptionRaisedEvent):
        return heading, what + (f"in {escape(clip(node.span.name, 100))}" if node.span else "outside any span")
    return heading, f"{what}in {label_of(node)}" if what else label_of(node)


def format_time(nanoseconds: int) -> str:
    try:
        return f"{datetime.fromtimestamp(nanoseconds // 10**9, UTC):%Y-%m-%d %H:%M:%S} UTC"
    except (OverflowError, OSError, ValueError):
        return "unknown time"


def excerpts(old: str, new: str, lead_in: int, length: int) -> list[str]:
    """Both texts, from a little before their first difference."""
    start = max(common_length(old, new) - lead_in, 0)
    return ["…" * (start > 0) + clip(text[start:], length) for text in (old, new)]
