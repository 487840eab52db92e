"""Turns the bus's spans into OpenTelemetry spans, with the same ids and times."""

import functools
import logging
import weakref
from typing import Self

from opentelemetry import metrics, trace
from opentelemetry.context import Context

import eventbus
from eventbus import MASKED, EndSpanEvent, Event, EventListener, MaskingPolicy, Span, StartSpanEvent
from eventbus._masking.policy import check_masking
from eventbus._text.describe import CHUNKS
from eventbus.integrations._otel import conventions
from eventbus.integrations._otel.conventions import PROVIDER, UNKNOWN_PROVIDER, Description
from eventbus.integrations._otel.ids import as_number, using_ids
from eventbus.integrations._otel.metrics import ModelMetrics, dimensions_of
from eventbus.integrations._otel.table import OpenSpan, SpanTable

_FOREIGN_IDS = (
    "This tracer provider does not let eventbus choose span ids. Traces are right within this process, "
    "but work that continues a span's traceparent will not find its parent."
)
_FOREIGN_TRACE = (
    "A span was exported inside the current OpenTelemetry span's trace, but its traceparent names another trace, "
    "so work that continues it will not join. Register the OpenTelemetryListener before the outermost span starts."
)


class OpenTelemetryListener(EventListener):
    """Exports spans and model metrics through the given providers, or else the global ones.

    One listener can serve every request and thread. Past `max_open_spans`, the span that has been
    silent for longest is exported as unfinished.
    """

    def __init__(
        self,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        *,
        masking: MaskingPolicy = MASKED,
        max_open_spans: int = 10_000,
    ) -> None:
        for name, given, method in (("tracer", tracer_provider, "get_tracer"), ("meter", meter_provider, "get_meter")):
            if given is not None and not hasattr(given, method):
                raise TypeError(f"{name}_provider must be a {name.title()}Provider, not {type(given).__name__}")
        check_masking(masking)
        if not isinstance(max_open_spans, int) or max_open_spans < 1:
            raise ValueError("max_open_spans must be an integer of at least 1")
        self._tracer = tracer_provider.get_tracer("eventbus") if tracer_provider else None
        self._provider = tracer_provider
        self._metrics = ModelMetrics(meter_provider) if meter_provider else _global_metrics()
        self._masking = masking
        self._warnings: set[str] = set()
        self._spans = SpanTable(max_open_spans)
        weakref.finalize(self, self._spans.end_unfinished).atexit = False

    def __call__(self, event: Event) -> None:
        owned = event.span if getattr(event, "owns_span", False) is True else None
        if isinstance(event, EndSpanEvent):
            self._end(event, owned)
        elif isinstance(event, StartSpanEvent) and owned:
            self._start(event, owned)
        elif isinstance(event, CHUNKS):
            self._time_chunk(event)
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
        description = conventions.describe_span(event, event.to_tracing_info(masking=self._masking))
        opened = OpenSpan(self._export(description, span, now), now, now)
        if parent := self._spans.touch((span.trace_id, span.parent_span_id or ""), now):
            opened.agent = parent.agent
        if isinstance(event, eventbus.AgentExecutionStartedEvent):
            # The conventions require an agent's provider, which only its model calls can tell.
            opened.exported.set_attribute(PROVIDER, UNKNOWN_PROVIDER)
            opened.agent = opened.exported
        elif isinstance(event, eventbus.LlmGenerationRequestEvent):
            opened.dimensions = dimensions_of(description.attributes)
            if opened.agent and opened.agent.is_recording():
                opened.agent.set_attribute(PROVIDER, opened.dimensions[PROVIDER])
        if count := self._spans.add(key, opened):
            eventbus.report_dropped(self, count, "max_open_spans was reached, so a span was exported as unfinished")

    def _end(self, event: EndSpanEvent, span: Span | None) -> None:
        key = (span.trace_id, span.span_id) if span else ("", "")
        opened = self._spans.remove(key)
        earlier = None if opened else self._spans.ended(key)
        if earlier and not earlier.was_unfinished:
            return  # this listener is in two blocks
        info = event.to_tracing_info(masking=self._masking)
        description = conventions.describe_span(event, info)
        if isinstance(event, eventbus.LlmGenerationResponseEvent) and not event.refused:
            self._metrics.record_call(description.attributes, event.duration_ns)
        if earlier:
            return
        if opened:
            exported, started_at = opened.exported, opened.started_at
            exported.set_attributes(description.attributes)
        else:
            # Recorded by hand, or its start came before the recording began.
            started_at = event.timestamp - (max(event.duration_ns, 0) if isinstance(event.duration_ns, int) else 0)
            exported = self._export(description, span or _span_for(event), started_at)
            if span:
                self._spans.remember(key, exported)
        if event.outcome == "error":
            message = info.get("exception.message")
            exported.set_status(trace.StatusCode.ERROR, None if message in (None, eventbus.MASK) else str(message))
        exported.end(max(started_at, event.timestamp))

    def _enclosing(self, event: Event) -> OpenSpan | None:
        return self._spans.touch((event.span.trace_id, event.span.span_id), event.timestamp) if event.span else None

    def _time_chunk(self, event: Event) -> None:
        opened = self._enclosing(event)
        if opened is None or opened.dimensions is None or opened.last_chunk_at == event.timestamp:
            return
        previous, opened.last_chunk_at = opened.last_chunk_at, event.timestamp
        seconds = max(event.timestamp - (previous or opened.started_at), 0) / 1e9
        self._metrics.record_chunk(opened.dimensions, seconds, is_first=previous is None)
        if previous is None:
            first = {"gen_ai.request.stream": True, "gen_ai.response.time_to_first_chunk": seconds}
            opened.exported.set_attributes(first)

    def _add_event(self, event: Event) -> None:
        opened = self._enclosing(event)
        if opened and not opened.exported.is_recording():
            return
        info = event.to_tracing_info(masking=self._masking)
        description = conventions.describe_event(event, info, inside_its_span=opened is not None)
        if opened:
            opened.exported.add_event(description.name, description.attributes, event.timestamp)
        else:
            self._export(description, _span_for(event), event.timestamp).end(event.timestamp)

    def _export(self, description: Description, span: Span, started_at: int) -> trace.Span:
        tracer = self._find_tracer()
        if tracer is None:
            eventbus.report_dropped(self, 1, "it was given no tracer provider, and no global one is set")
            return trace.INVALID_SPAN
        trace_id, span_id = as_number(span.trace_id, 32), as_number(span.span_id, 16)
        parent = trace.set_span_in_context(trace.NonRecordingSpan(self._parent_of(span, started_at)), Context())
        with using_ids(tracer, trace_id, span_id):
            exported = tracer.start_span(
                description.name, parent, description.kind, description.attributes, start_time=started_at
            )
        if exported.is_recording() and span.name:
            if exported.get_span_context().span_id != span_id:
                self._warn_once(_FOREIGN_IDS)
            elif exported.get_span_context().trace_id != trace_id:
                self._warn_once(_FOREIGN_TRACE)
        return exported

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logging.getLogger("eventbus").warning(message)

    def _find_tracer(self) -> trace.Tracer | None:
        """The global provider may be set after this listener is made, and its stand-in would not take our ids."""
        if self._tracer is None or isinstance(self._tracer, trace.ProxyTracer):
            self._tracer = trace.get_tracer("eventbus", tracer_provider=self._provider)
        return None if isinstance(self._tracer, trace.ProxyTracer) else self._tracer

    def _parent_of(self, span: Span, started_at: int) -> trace.SpanContext:
        key = (span.trace_id, span.parent_span_id or "")
        if opened := self._spans.touch(key, started_at):
            return opened.exported.get_span_context()
        if ended := self._spans.ended(key):
            return ended.context
        current = trace.get_current_span()
        # A replayed span began before the current one did, and so is no child of it.
        could_enclose = current.get_span_context().is_valid and getattr(current, "start_time", 0) <= started_at
        if span.parent_span_id is None:
            return current.get_span_context() if could_enclose else trace.INVALID_SPAN_CONTEXT
        parent_id = as_number(span.parent_span_id, 16)
        # A web framework's own span may already have continued the same header.
        near = (current.get_span_context(), getattr(current, "parent", None))
        if could_enclose and (not span.has_remote_parent or any(each and each.span_id == parent_id for each in near)):
            return current.get_span_context()
        flags = trace.TraceFlags(trace.TraceFlags.SAMPLED if span.sampled else trace.TraceFlags.DEFAULT)
        return trace.SpanContext(as_number(span.trace_id, 32), parent_id, span.has_remote_parent, flags)


def _span_for(event: Event) -> Span:
    """A span for an event that has none of its own. It has no name, and nobody can have its `traceparent`."""
    if event.span is None:
        return Span("", event.event_id, event.event_id)
    return Span("", event.span.trace_id, event.event_id, event.span.span_id, sampled=event.span.sampled)


@functools.cache
def _global_metrics() -> ModelMetrics:
    """Shared, because until a global provider is set the API keeps every meter that it hands out."""
    return ModelMetrics(None)
