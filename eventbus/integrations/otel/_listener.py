"""Turns the bus's spans into OpenTelemetry spans, with the same ids and times, and its calls into metrics."""

import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Self

from opentelemetry import metrics, trace

import eventbus
from eventbus import MASK, MASKED, EndSpanEvent, Event, EventListener, MaskingPolicy, Span, StartSpanEvent
from eventbus._records.masking.policy import check_masking
from eventbus._spend.calls import BilledCall, Biller, CallCost, CallState, bill_for_charge, value_under
from eventbus._spend.prices import Prices
from eventbus._spend.stats import OTHER
from eventbus._support.fork import new_lock
from eventbus._support.log import Once, warn
from eventbus._text import CHUNKS
from eventbus.integrations.otel import _conventions
from eventbus.integrations.otel._conventions import (
    COUNTS,
    MODEL,
    OPERATION,
    PROVIDER,
    TOOL,
    USAGE,
    Attributes,
    SpanData,
)
from eventbus.integrations.otel._spans import OpenSpan, Spans

_TOKEN_BUCKETS = [4**power for power in range(14)]
_SECOND_BUCKETS = [0.01 * 2**power for power in range(14)]
_DIMENSIONS = (OPERATION, PROVIDER, MODEL, "gen_ai.response.model")
# A client can choose a model's name or a tag, and a back end keeps each label's value for as long as its series.
_MAX_CHARACTERS = 200


class _Instruments:
    def __init__(self, provider: metrics.MeterProvider | None) -> None:
        meter = metrics.get_meter("eventbus", meter_provider=provider)

        def histogram(name: str, unit: str, description: str) -> metrics.Histogram:
            buckets = _SECOND_BUCKETS if unit == "s" else _TOKEN_BUCKETS
            name = f"gen_ai.client.{name}"
            return meter.create_histogram(name, unit, description, explicit_bucket_boundaries_advisory=buckets)

        self.tokens = histogram("token.usage", "{token}", "Tokens that a model call used")
        self.duration = histogram("operation.duration", "s", "How long a model call took")
        self.first_chunk = histogram("operation.time_to_first_chunk", "s", "The wait for a stream's first chunk")
        self.later_chunk = histogram("operation.time_per_output_chunk", "s", "The wait for each later chunk")
        self.cost = meter.create_counter("eventbus.cost", "{USD}", "US dollars for paid calls and charges")
        self.unpriced = meter.create_counter("eventbus.unpriced_calls", "{call}", "Paid calls with a partial cost")
        self.tool_calls = meter.create_counter("eventbus.tool_calls", "{call}", "Tool calls that ended")
        self.refusals = meter.create_counter("eventbus.refusals", "{span}", "Spans that a guard refused")


# Shared, because until a global provider is set the API keeps every meter that it hands out.
_global_instruments = functools.cache(lambda: _Instruments(None))


class Metrics:
    """One listener's metrics. They are read from the attributes of spans, so that labels obey the masking policy."""

    def __init__(self, provider: metrics.MeterProvider | None, tag_prefixes: Iterable[str], max_values: int) -> None:
        prefixes = [tag_prefixes] if isinstance(tag_prefixes, str) else list(tag_prefixes)
        if not all(isinstance(prefix, str) and prefix.removesuffix(":") for prefix in prefixes):
            raise TypeError('tag_prefixes is a list of names, as in ["tenant"] for the tag "tenant:acme"')
        self._provider = provider
        self._instruments = _Instruments(provider) if provider else _global_instruments()
        self._prefixes = {f"tag.{name}": f"{name}:" for name in (prefix.removesuffix(":") for prefix in prefixes)}
        self._max_values = max_values
        self._values: dict[str, set[str]] = {}
        self._lock = new_lock()
        self._is_first = Once()

    @property
    def is_on(self) -> bool:
        """False while the provider is one of the API's own, which record nothing. A global one may be set later."""
        return not type(self._provider or metrics.get_meter_provider()).__module__.startswith("opentelemetry.metrics")

    def record_call(self, attributes: Attributes, duration_ns: int | None, times: Sequence[int]) -> None:
        """`times` are those of the call's start and of its chunks."""
        dimensions = {key: attributes[key] for key in _DIMENSIONS if key in attributes}
        for kind in ("input", "output"):
            if isinstance(count := attributes.get(f"{USAGE}{kind}_tokens"), int):
                self._instruments.tokens.record(count, {**dimensions, "gen_ai.token.type": kind})
        if isinstance(duration_ns, int):
            failure = {"error.type": attributes["error.type"]} if "error.type" in attributes else {}
            self._instruments.duration.record(duration_ns / 1e9, dimensions | failure)
        histogram = self._instruments.first_chunk
        for earlier, later in itertools.pairwise(times):
            histogram.record((later - earlier) / 1e9 if later > earlier else 0.0, dimensions)
            histogram = self._instruments.later_chunk

    def count_bill(self, bill: CallCost, attributes: Attributes) -> None:
        labels = self._labels(attributes, OPERATION, PROVIDER, MODEL)
        if bill.cost is not None:
            self._instruments.cost.add(max(float(bill.cost), 0.0), labels)  # a counter cannot go down
        if bill.is_partial:
            has_usage = bill.usage is not None and bill.usage.total_tokens is not None
            lacks = "part" if bill.cost is not None else "price" if has_usage else "usage"
            self._instruments.unpriced.add(1, labels | {"eventbus.lacks": lacks})

    def count_tool_call(self, attributes: Attributes) -> None:
        self._instruments.tool_calls.add(1, self._labels(attributes, TOOL, "eventbus.outcome"))

    def count_refusal(self, attributes: Attributes) -> None:
        self._instruments.refusals.add(1, self._labels(attributes, "eventbus.stopped_by", OPERATION, PROVIDER, MODEL))

    def _labels(self, attributes: Attributes, *keys: str) -> dict[str, str]:
        """An absent label is empty, since Prometheus wants all of a metric's series to have the same ones."""
        tags = given if isinstance(given := attributes.get("eventbus.tags"), list) else ()
        labels = {key: attributes.get(key) for key in keys}
        labels |= {key: value_under(prefix, tags, ()) for key, prefix in self._prefixes.items()}
        return {key: self._capped(key, str(value)[:_MAX_CHARACTERS]) if value else "" for key, value in labels.items()}

    def _capped(self, key: str, value: str) -> str:
        with self._lock:
            known = self._values.setdefault(key, set())
            if value in known or len(known) < self._max_values:
                known.add(value)
                return value
        if self._is_first(key):
            warn("The label %s has reached max_label_values, so further values are counted as %s.", key, OTHER)
        return OTHER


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
        self._metrics = Metrics(meter_provider, tag_prefixes, max_label_values)
        self._biller = Biller(prices)
        self._times_chunks = time_chunks
        self._max_chunks = _MAX_CHUNKS if time_chunks else 1
        self._masking = masking
        self._spans = Spans(tracer_provider, max_open_spans)
        weakref.finalize(self, self._spans.end_all).atexit = False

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
        self._spans.end_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, event: StartSpanEvent, span: Span) -> None:
        if self._spans.touch((span.trace_id, span.span_id), now := event.timestamp):
            return  # this listener is in two blocks
        description, times = _conventions.describe_span(event, self._masking), None
        if is_agent := isinstance(event, eventbus.AgentExecutionStartedEvent):
            # The conventions require an agent's provider, which only its model calls can tell.
            description.attributes[PROVIDER] = _conventions.UNKNOWN_PROVIDER
        elif isinstance(event, _conventions.PAID):
            description, times = _named(self._biller.open(event), description), [now]
        opened = self._export(description, span, now)
        opened.is_agent, opened.times = is_agent, times
        if self._spans.keep_open(opened):
            eventbus.report_dropped(self, 1, "max_open_spans was reached, so a span was exported as unfinished")

    def _end(self, event: EndSpanEvent, owned: Span | None) -> None:
        span = owned or _span_for(event)
        opened = self._spans.remove(key := (span.trace_id, span.span_id))
        earlier = None if opened else self._spans.ended.get(key)
        if earlier and not earlier.was_unfinished:
            return  # this listener is in two blocks
        description = _conventions.describe_span(event, self._masking)
        if event.refused and self._metrics.is_on:
            self._metrics.count_refusal(description.attributes)
        elif isinstance(event, eventbus.ToolExecutionResultEvent) and self._metrics.is_on:
            self._metrics.count_tool_call(description.attributes)
        if isinstance(event, _conventions.PAID):
            description = self._settle(event, description, opened)
        if earlier:
            return
        if opened:
            opened.update(description.attributes)
        else:  # it was recorded by hand, or its start came before the recording began
            duration_ns = max(event.duration_ns, 0) if isinstance(event.duration_ns, int) else 0
            self._spans.remember(opened := self._export(description, span, event.timestamp - duration_ns))
        if event.outcome == "error":
            message = event.to_tracing_info(masking=self._masking).get("exception.message")
            opened.exported.set_status(trace.StatusCode.ERROR, None if message in (None, MASK) else str(message))
        opened.exported.end(max(opened.started_at, event.timestamp))

    def _settle(self, end: EndSpanEvent, ending: SpanData, opened: OpenSpan | None) -> SpanData:
        """Record a paid call's metrics, and return what its span should say, so that its spend is exported once."""
        attributes, (call, bill) = ending.attributes, self._biller.close(end)
        if call.state is CallState.REFUSED:
            return ending
        is_replayed = "eventbus.replayed" in attributes
        if call.state is CallState.COVERED or call.corrects or is_replayed:
            # The span keeps only the usage that its bill has. Another span has the rest.
            bill = None if is_replayed else bill
            for ours, theirs in COUNTS.items():
                if attributes.pop(USAGE + theirs, None) is not None and bill and bill.usage:
                    attributes[USAGE + theirs] = getattr(bill.usage, ours)
        if bill and bill.cost is not None:
            attributes["eventbus.cost"] = float(bill.cost)
        if bill and bill.is_partial:
            attributes["eventbus.cost_is_partial"] = True
        is_the_request = not (call.is_withdrawn or call.is_afterwards)
        is_timed = is_the_request and not is_replayed
        times = opened.times or () if opened and is_timed else ()
        if self._metrics.is_on:
            self._metrics.record_call(attributes, end.duration_ns if is_timed else None, times)
            if bill:
                self._metrics.count_bill(bill, attributes)
        if len(times) > 1:
            attributes[_conventions.STREAM] = True
            attributes["gen_ai.response.time_to_first_chunk"] = max(times[1] - times[0], 0) / 1e9
        if opened and opened.agent and is_the_request and call.bill.operation == "chat":
            opened.agent.update({PROVIDER: attributes[PROVIDER]})
        ending = _named(call, ending)
        if opened and call.is_withdrawn:
            opened.exported.update_name(ending.name)
        return ending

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
        if (span.trace_id, span.span_id) not in self._spans.ended:
            description = _conventions.describe_charge(event.to_tracing_info(masking=self._masking))
            self._spans.remember(charge := self._export(description, span, event.timestamp))
            charge.exported.end(event.timestamp)
            if self._metrics.is_on:
                labels = {OPERATION: "charge", MODEL: description.name.partition(" ")[2]}
                self._metrics.count_bill(bill_for_charge(event), description.attributes | labels)

    def _add_event(self, event: Event) -> None:
        opened = self._spans.touch((event.span.trace_id, event.span.span_id), event.timestamp) if event.span else None
        if opened and not opened.exported.is_recording():
            return
        info = event.to_tracing_info(masking=self._masking)
        description = _conventions.describe_event(event, info, inside_its_span=opened is not None)
        if opened:
            opened.exported.add_event(description.name, description.attributes, event.timestamp)
        else:
            self._export(description, _span_for(event), event.timestamp).exported.end(event.timestamp)

    def _export(self, description: SpanData, span: Span, started_at: int) -> OpenSpan:
        opened = self._spans.start(description, span, started_at)
        if self._spans.tracer is None:
            eventbus.report_dropped(self, 1, "it was given no tracer provider, and no global one is set")
        return opened


def _named(call: BilledCall, description: SpanData) -> SpanData:
    """Back ends count calls by the operation, which cannot be taken off a span once it has started."""
    role = "wrapper" if call.is_withdrawn else "late_usage" if call.completes else None
    if role is None:
        return description
    attributes = description.attributes
    changes = {OPERATION: role, "eventbus.operation": attributes[OPERATION]}
    return SpanData(f"{role} {attributes.get(MODEL, '')}".strip(), description.kind, attributes | changes)


def _span_for(event: Event) -> Span:
    """A span for an event that has none of its own. It has no name, and nobody can have its `traceparent`."""
    if event.span is None:
        return Span("", event.event_id, event.event_id)
    span = Span("", event.span.trace_id, event.event_id, event.span.span_id, sampled=event.span.sampled)
    span.__dict__["_random_flag"] = event.span._random_flag
    return span
