"""Recordings as runs and spans, and a run in a few figures."""

import html
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from operator import attrgetter
from typing import Any

import attrs

from eventbus import REDACTED, Event, FeedbackEvent, LlmGenerationResponseEvent, TokenUsage, paid_call
from eventbus._spend.prices import PriceList, Prices
from eventbus.recording import _summary as summary
from eventbus.recording._outcomes import RunFacts
from eventbus.recording._reading import Inputs, Sources
from eventbus.recording._tree import Node, Run, build_runs, walk

_EPOCH = datetime.fromtimestamp(0, UTC)
_TIME = attrgetter("timestamp")


@attrs.frozen(kw_only=True)
class RunSummary:
    """One trace. Unknown is None, never 0."""

    #: None for the events that were outside any span.
    trace_id: str | None
    #: That of its first span.
    name: str
    #: When it began, in nanoseconds since the epoch.
    timestamp: int
    duration_ns: int
    #: "ok", "error", "stopped", "cancelled", "interrupted", "never ended", or "unknown" if there is only feedback.
    outcome: str
    #: Whether it had an error, handled or not.
    failed: bool
    #: The guard that stopped work in it, such as "budget:cost".
    stopped_by: str | None
    tags: tuple[str, ...]
    route: str | None
    input_tokens: int | None
    output_tokens: int | None
    #: US dollars. A run without paid calls costs 0.
    cost: Decimal | None
    #: Whether `cost` lacks some call, or a part of one.
    cost_is_partial: bool

    def to_dict(self) -> dict[str, Any]:
        """One flat row for a table. The tag `tenant:acme` gives the column `tag_tenant`."""
        return _as_row({field.name: getattr(self, field.name) for field in attrs.fields(RunSummary)})


def summary_fields(run: RunFacts, spend: summary.Outlay) -> dict[str, Any]:
    return {
        "trace_id": run.trace_id,
        "name": run.name,
        "timestamp": run.began or 0,
        "duration_ns": run.duration_ns,
        "outcome": run.state,
        "failed": run.failed,
        "stopped_by": run.stopped_by,
        "tags": tuple(run.named("tag")),
        "route": run.route,
        **spend.fields(),
    }


def _as_row(fields: dict[str, Any]) -> dict[str, Any]:
    """With the types that data frames compute with: dollars as floats, and a `datetime`."""
    row = {name: float(value) if isinstance(value, Decimal) else value for name, value in fields.items()}
    row["timestamp"] = _EPOCH + timedelta(microseconds=row["timestamp"] // 1000)
    for prefix, colon, value in (tag.partition(":") for tag in fields["tags"]):
        if colon:
            column = f"tag_{prefix}"
            row[column] = f"{row[column]},{value}" if column in row else value
    return row | {"tags": ",".join(fields["tags"])}


@attrs.frozen(kw_only=True)
class RecordedSpan:
    """A span, or a call or a charge that was recorded by hand, which has no `span_id`."""

    trace_id: str | None
    span_id: str | None
    parent_span_id: str | None
    depth: int
    #: "agent", "llm", "tool", "embeddings", "charge" and so on, or "span".
    kind: str
    name: str
    timestamp: int
    duration_ns: int | None
    outcome: str
    #: The class of the exception that ended it.
    error: str | None
    tags: tuple[str, ...]
    provider: str | None
    response_id: str | None
    #: These six are its own, so that a run's spans add up to it.
    input_tokens: int | None
    cached_tokens: int | None
    cache_write_tokens: int | None
    output_tokens: int | None
    cost: Decimal | None
    cost_is_partial: bool
    #: With the spans inside it.
    total_cost: Decimal | None
    events: tuple[Event, ...] = attrs.field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """One flat row for a table."""
        return _as_row(attrs.asdict(self, recurse=False, filter=lambda field, _: field.name != "events"))


@attrs.frozen(kw_only=True)
class RecordedRun(RunSummary):
    """A run's summary, with its spans depth first, and its events by time. A notebook shows it as the viewer."""

    spans: tuple[RecordedSpan, ...] = attrs.field(repr=False)
    events: tuple[Event, ...] = attrs.field(repr=False)
    feedback: tuple[FeedbackEvent, ...] = attrs.field(repr=False)
    _tree: Run = attrs.field(repr=False, eq=False)
    _prices: Prices = attrs.field(repr=False, eq=False)

    def _repr_html_(self) -> str:
        from eventbus.recording._page import render_run

        page = render_run(self._tree, self.name, REDACTED, self._prices)
        # In a frame of its own, so that the page and the notebook cannot reach each other.
        frame = 'title="eventbus run" sandbox="allow-scripts" style="width:100%;height:36rem;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(page)}"></iframe>'


def read_runs(paths: Sources, *, prices: Prices = None) -> list[RecordedRun]:
    """The runs of recordings, oldest first and all in memory. Takes what `read_events` takes."""
    PriceList(prices)  # which checks them before a long read
    inputs = Inputs(paths)
    inputs.warn_of_older_files()
    return [_recorded_run(run, prices) for run in build_runs(inputs.events(), summary.is_notable)]


def _recorded_run(run: Run, prices: Prices) -> RecordedRun:
    events = sorted(run.events, key=_TIME)
    fields = summary_fields(run.facts, summary.run_spend(run, prices))
    fields["timestamp"] = run.began
    totals = summary.spend_by_node(run, prices)
    spans = [
        _recorded_span(node, depth, totals[node].with_zeros().cost, prices)
        for node, depth in walk(run.roots)
        if node.is_span or node.end or totals[node].cost is not None
    ]
    feedback = tuple(event for event in events if isinstance(event, FeedbackEvent))
    return RecordedRun(**fields, spans=tuple(spans), events=tuple(events), feedback=feedback, tree=run, prices=prices)


def _recorded_span(node: Node, depth: int, total_cost: Decimal | None, prices: Prices) -> RecordedSpan:
    span = node.span
    kind, name = summary.kind_and_name(node)
    notices = [event for child in node.children if not child.is_span for event in child.events]
    call, own = node.subject and paid_call(node.subject), summary.own_spend(node, prices).fields()
    usage = summary.totals_of(node.events, False).usage if call and own["input_tokens"] != 0 else TokenUsage(0, 0, 0, 0)
    return RecordedSpan(
        trace_id=span.trace_id if span else None,
        span_id=span.span_id if span and node.is_span else None,
        parent_span_id=(span.parent_span_id if node.is_span else span.span_id) if span else None,
        depth=depth,
        kind=kind,
        name=name,
        timestamp=node.began,
        duration_ns=node.end.duration_ns if node.end else None,
        outcome=node.state,
        error=node.exception.type_name if node.exception else None,
        tags=span.tags if span else (),
        provider=call.model.provider if call else None,
        response_id=node.end.completion.response_id if isinstance(node.end, LlmGenerationResponseEvent) else None,
        cached_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        **own,
        total_cost=total_cost,
        events=tuple(sorted([*node.events, *notices], key=_TIME)),
    )
