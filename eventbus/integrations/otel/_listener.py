"""Turns the bus's spans into OpenTelemetry spans, with the same ids and times."""

import functools
import weakref
from collections.abc import Iterable
from typing import Self

from opentelemetry import metrics, trace

import eventbus
from eventbus import MASKED, EndSpanEvent, Event, EventListener, MaskingPolicy, Span, StartSpanEvent, paid_call
from eventbus._records.masking.policy import check_masking
from eventbus._spend.calls import bill_for_charge
from eventbus._spend.prices import Prices
from eventbus._text.describe import CHUNKS
from eventbus.integrations.otel import _conventions
from eventbus.integrations.otel._conventions import MODEL, OPERATION, PROVIDER, UNKNOWN_PROVIDER, Description
from eventbus.integrations.otel._metrics import Counting, ModelMetrics, Settlements
from eventbus.integrations.otel._spans import BusTracer, OpenSpan, SpanTable, context_of

# Later chunks of one call are not timed, so that an endless stream holds no more memory.
_MAX_CHUNKS = 200_000


class OpenTelemetryListener(EventListener):
    """Exports spans and model metrics through the given providers, or else the global ones.

    One listener can serve every request and thread. Past `max_open_spans`, the span that has been
    silent for longest is exported as unfinished.

    `prices` are as for `RunStats`. Each of `tag_prefixes`, such as "tenant", is a label of the counters, and a label
    has up to `max_label_values` values. `time_chunks=False` leaves out the histogram of the time between chunks.
    """

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        *,
        masking: MaskingPolicy = MASKED,
        max_open_spans: int = 10_000,
        prices: Prices = None,
        tag_prefixes: Iterable[str] = (),
        max_label_values: int = 100,
        time_chunks: bool = True,
    ) -> None:
        for name, given, method in (("tracer", tracer_provider, "get_tracer"), ("meter", meter_provider, "get_meter")):
            if given is not None and not hasattr(given, method):
                raise TypeError(f"{name}_provider must be a {name.title()}Provider, not {type(given).__name__}")
        check_masking(masking)
        for name, limit in (("max_open_spans", max_open_spans), ("max_label_values", max_label_values)):
            if not isinstance(limit, int) or limit < 1:
                raise ValueError(f"{name} must be an integer of at least 1")
        self._tracer = BusTracer(tracer_provider)
        self._metrics = ModelMetrics(meter_provider) if meter_provider else _global_metrics()
        self._counting = Counting(self._metrics.counters, tag_prefixes, max_label_values)
        self._settlements = Settlements(self._metrics, self._counting, prices)
        self._times_chunks = time_chunks
        self._max_chunks = _MAX_CHUNKS if time_chunks else 1
        self._masking = masking
        self._spans = SpanTable(max_open_spans)
        weakref.finalize(self, self._spans.end_unfinished).atexit = False

    @property
    def first_chunk_only(self) -> bool:  # type: ignore[override]
        """Only the histogram of the time between chunks needs the others."""
        return not (self._times_chunks and self._metrics.is_on)

    def __call__(self, event: Event) -> None:
        if isinstance(event, CHUNKS):
            self._time_chunk(event)
        elif isinstance(event, EndSpanEvent):
            self._end(event, event.span if event.owns_span is True else None)
        elif isinstance(event, StartSpanEvent) and event.owns_span is True and event.span:
            self._start(event, event.span)
        elif isinstance(event, eventbus.ChargeEvent):
            self._add_charge(event)
        else:
            self._add_event(event)

    def outer_traceparent(self) -> str | None:
        """The application's current OpenTelemetry span, as the `traceparent` that a root span continues."""
        context = trace.get_current_span().get_span_context()
        if not context.is_valid:
            return None
        return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"

    def close(self) -> None:
        """Export the spans that are still open, as unfinished. The providers are left running."""
        self._spans.end_unfinished()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, event: StartSpanEvent, span: Span) -> None:
        key, now = (span.trace_id, span.span_id), event.timestamp
        if self._spans.touch(key, now):
            return  # this listener is in two blocks
        description = _conventions.describe_span(event, event.to_tracing_info(masking=self._masking))
        times, is_agent = None, isinstance(event, eventbus.AgentExecutionStartedEvent)
        if is_agent:
            # The conventions require an agent's provider, which only its model calls can tell.
            description.attributes[PROVIDER] = UNKNOWN_PROVIDER
        elif paid_call(event):
            times, description = [now], self._settlements.open(event, description)
        parent = self._spans.touch((span.trace_id, span.parent_span_id or ""), now)
        opened = OpenSpan(
            self._export(description, span, now, parent), now, now, description.attributes, times, is_agent
        )
        if parent:
            opened.agent = parent if parent.is_agent else parent.agent
        if count := self._spans.add(key, opened):
            eventbus.report_dropped(self, count, "max_open_spans was reached, so a span was exported as unfinished")

    def _end(self, event: EndSpanEvent, owned: Span | None) -> None:
        span = owned or _span_for(event)
        key = (span.trace_id, span.span_id)
        opened = self._spans.remove(key)
        earlier = None if opened else self._spans.ended(key)
        if earlier and not earlier.was_unfinished:
            return  # this listener is in two blocks
        info = event.to_tracing_info(masking=self._masking)
        description = _conventions.describe_span(event, info)
        if paid_call(event):
            description = self._settle(event, description, opened)
        if event.refused and self._metrics.is_on:
            self._counting.count_refusal(description.attributes)
        elif isinstance(event, eventbus.ToolExecutionResultEvent) and self._metrics.is_on:
            self._counting.count_tool_call(description.attributes)
        if earlier:
            return
        if opened:
            exported, started_at = opened.exported, opened.started_at
            opened.update(description.attributes)
        else:
            # Recorded by hand, or its start came before the recording began.
            started_at = event.timestamp - (max(event.duration_ns, 0) if isinstance(event.duration_ns, int) else 0)
            exported = self._export(description, span, started_at)
            self._spans.remember(key, exported)
        if event.outcome == "error":
            message = info.get("exception.message")
            exported.set_status(trace.StatusCode.ERROR, None if message in (None, eventbus.MASK) else str(message))
        exported.end(max(started_at, event.timestamp))

    def _settle(self, end: EndSpanEvent, ending: Description, opened: OpenSpan | None) -> Description:
        call, settled = self._settlements.close(end, ending, (opened and opened.times) or ())
        if opened and call.is_withdrawn:
            opened.exported.update_name(settled.name)
        elif opened and opened.agent and call.bill.operation == "chat" and not (end.refused or call.is_afterwards):
            opened.agent.update({PROVIDER: ending.attributes[PROVIDER]})
        return settled

    def _time_chunk(self, event: Event) -> None:
        span, now = event.span, event.timestamp
        opened = span and self._spans.touch((span.trace_id, span.span_id), now)
        times = opened.times if opened else None
        # The same time again means that this listener is in two blocks.
        if times and (len(times) == 1 or (times[-1] != now and len(times) <= self._max_chunks)):
            times.append(now)

    def _add_charge(self, event: eventbus.ChargeEvent) -> None:
        """As a span, because a span's events are capped, and a sum must have them all."""
        span = _span_for(event)
        if not self._spans.ended(key := (span.trace_id, span.span_id)):
            description = _conventions.describe_charge(event.to_tracing_info(masking=self._masking))
            exported = self._export(description, span, event.timestamp)
            self._spans.remember(key, exported)
            exported.end(event.timestamp)
            if self._metrics.is_on:
                labels = {OPERATION: "charge", MODEL: description.name.partition(" ")[2]}
                self._counting.count_bill(bill_for_charge(event), description.attributes | labels)

    def _add_event(self, event: Event) -> None:
        opened = self._spans.touch((event.span.trace_id, event.span.span_id), event.timestamp) if event.span else None
        if opened and not opened.exported.is_recording():
            return
        info = event.to_tracing_info(masking=self._masking)
        description = _conventions.describe_event(event, info, inside_its_span=opened is not None)
        if opened:
            opened.exported.add_event(description.name, description.attributes, event.timestamp)
        else:
            self._export(description, _span_for(event), event.timestamp).end(event.timestamp)

    def _export(
        self, description: Description, span: Span, started_at: int, parent: OpenSpan | None = None
    ) -> trace.Span:
        key = (span.trace_id, span.parent_span_id or "")
        context = None
        if parent := parent or self._spans.touch(key, started_at):
            context = parent.context
        elif ended := self._spans.ended(key):
            context = context_of(ended.context)
        exported = self._tracer.start(description, span, started_at, context)
        if exported is None:
            eventbus.report_dropped(self, 1, "it was given no tracer provider, and no global one is set")
            return trace.INVALID_SPAN
        return exported


def _span_for(event: Event) -> Span:
    """A span for an event that has none of its own. It has no name, and nobody can have its `traceparent`."""
    if event.span is None:
        return Span("", event.event_id, event.event_id)
    span = Span("", event.span.trace_id, event.event_id, event.span.span_id, sampled=event.span.sampled)
    span.__dict__["_random_flag"] = event.span._random_flag
    return span


@functools.cache
def _global_metrics() -> ModelMetrics:
    """Shared, because until a global provider is set the API keeps every meter that it hands out."""
    return ModelMetrics(None)
