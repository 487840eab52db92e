"""Starts OpenTelemetry spans with the bus's ids, under the right parents."""

from opentelemetry import trace
from opentelemetry.context import Context

from eventbus import Span
from eventbus._support.log import Once, warn
from eventbus.integrations.otel._conventions import Description
from eventbus.integrations.otel._ids import as_number, take_ids, wanted_ids

_FOREIGN_IDS = (
    "This tracer provider does not let eventbus choose span ids. Traces are right within this process, "
    "but work that continues a span's traceparent will not find its parent."
)
_FOREIGN_TRACE = (
    "A span was exported inside the current OpenTelemetry span's trace, but its traceparent names another trace, "
    "so work that continues it will not join. Register the OpenTelemetryListener before the outermost span starts."
)


class BusTracer:
    def __init__(self, provider: trace.TracerProvider | None) -> None:
        self._provider = provider
        self._tracer = _usable(provider.get_tracer("eventbus")) if provider else None
        self._is_first = Once()

    def start(self, description: Description, span: Span, started_at: int, parent: Context | None) -> trace.Span | None:
        """`parent` is left out if the bus's parent was not exported here. None means that there is no provider."""
        if self._tracer is None:
            self._tracer = _usable(trace.get_tracer("eventbus", tracer_provider=self._provider))
            if self._tracer is None:
                return None
        name, kind, attributes = description
        parent = parent or context_of(_outside_parent(span, started_at))
        trace_id, span_id = as_number(span.trace_id, 32), as_number(span.span_id, 16)
        token = wanted_ids.set((trace_id, span_id))
        try:
            exported = self._tracer.start_span(name, parent, kind, attributes, start_time=started_at)
        finally:
            wanted_ids.reset(token)
        given = exported.get_span_context()
        trouble = _FOREIGN_IDS if given.span_id != span_id else _FOREIGN_TRACE if given.trace_id != trace_id else None
        if trouble and span.name and exported.is_recording() and self._is_first(trouble):
            warn(trouble)
        return exported


def context_of(parent: trace.SpanContext) -> Context:
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())


def _usable(tracer: trace.Tracer) -> trace.Tracer | None:
    """The global provider may be set after the listener is made, and its stand-in would not take our ids."""
    if isinstance(tracer, trace.ProxyTracer):
        return None
    take_ids(tracer)
    return tracer


def _outside_parent(span: Span, started_at: int) -> trace.SpanContext:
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
    flags = trace.TraceFlags(span._trace_flags)
    return trace.SpanContext(as_number(span.trace_id, 32), parent_id, span.has_remote_parent, flags)
