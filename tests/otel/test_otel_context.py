"""Ids, parents, sampling and the listener's own memory."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
from opentelemetry import trace
from opentelemetry.propagate import extract
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ParentBased, TraceIdRatioBased

import eventbus
from eventbus import register_event_listeners, span
from eventbus.integrations.otel import OpenTelemetryListener

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Backend:
    def __init__(self, **options):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False, **options)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.provider.get_tracer("application")

    def listening(self, **options):
        return register_event_listeners([OpenTelemetryListener(self.provider, **options)], raise_errors=True)

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def __getitem__(self, name):
        (found,) = [each for each in self.spans if each.name == name]
        return found


@pytest.fixture
def backend():
    return Backend()


def header_of(exported):
    return f"00-{exported.context.trace_id:032x}-{exported.context.span_id:016x}-{exported.context.trace_flags:02x}"


def test_exported_spans_have_the_ids_in_their_traceparent(backend):
    generator = backend.provider.id_generator
    with backend.listening(), span("outer") as outer, span("inner") as inner:
        pass
    assert (header_of(backend["outer"]), backend["outer"].parent) == (outer.span.traceparent, None)
    assert header_of(backend["inner"]) == inner.span.traceparent
    assert backend["inner"].parent.span_id == backend["outer"].context.span_id
    assert backend.provider.id_generator is backend.tracer.id_generator is generator


def test_a_root_span_joins_the_applications_trace_and_its_traceparent_says_so(backend):
    with backend.tracer.start_as_current_span("app") as app, backend.listening(), span("root"), span("inner") as inner:
        assert trace.get_current_span() is app
    assert backend["root"].parent == backend["app"].context
    assert backend["inner"].parent.span_id == backend["root"].context.span_id
    assert header_of(backend["inner"]) == inner.span.traceparent


def test_a_listener_that_comes_too_late_to_choose_the_trace_still_nests_and_warns(backend, caplog):
    with span("unheard"), backend.tracer.start_as_current_span("app"), backend.listening(), span("ours"), span("inner"):
        pass
    assert backend["ours"].parent == backend["app"].context
    assert backend["inner"].context.trace_id == backend["app"].context.trace_id
    assert caplog.text.count("its traceparent names another trace") == 1


def test_an_incoming_traceparent_wins_over_an_unrelated_current_span(backend):
    with backend.tracer.start_as_current_span("worker loop"), backend.listening():
        span("job", traceparent=f"00-{TRACE}-{PARENT}-01").start().end()
    parent = backend["job"].parent
    assert (parent.trace_id, parent.span_id, parent.is_remote) == (int(TRACE, 16), int(PARENT, 16), True)


def test_a_span_nests_under_the_server_span_that_continued_the_same_header(backend):
    header = f"00-{TRACE}-{PARENT}-01"
    with backend.tracer.start_as_current_span("server", extract({"traceparent": header})), backend.listening():
        span("request", traceparent=header).start().end()
    assert backend["request"].parent == backend["server"].context


def test_bound_work_keeps_its_parent_after_that_has_ended(backend):
    with backend.listening(), span("request"):
        later = eventbus.bind(lambda: span("later").start().end())
    with backend.tracer.start_as_current_span("someone else"):
        later()
    assert backend["later"].parent.span_id == backend["request"].context.span_id


def test_replayed_spans_stay_out_of_the_current_trace(backend):
    events = []
    with register_event_listeners([events.append]), span("old") as old:
        pass
    with backend.tracer.start_as_current_span("importer"), backend.listening():
        for event in events:
            eventbus.record_event(eventbus.from_tracing_info(event.to_tracing_info()))
    assert (header_of(backend["old"]), backend["old"].parent) == (old.span.traceparent, None)


def test_a_caller_that_does_not_sample_is_obeyed(backend):
    with backend.listening():
        for flags in ("00", "03"):
            with span(flags, traceparent=f"00-{TRACE}-{PARENT}-{flags}"), span(f"in {flags}"):
                pass
    assert [each.name for each in backend.spans] == ["in 03", "03"]


def test_two_processes_with_the_documented_sampler_keep_the_same_traces():
    ratio = TraceIdRatioBased(0.5)
    first, second = (Backend(sampler=ParentBased(ratio, remote_parent_sampled=ratio)) for _ in range(2))
    for _ in range(100):
        with first.listening(), span("caller"), span("call") as call:
            pass
        with second.listening(), span("callee", traceparent=call.span.traceparent):
            pass
    kept = {each.context.trace_id for each in first.spans}
    assert 0 < len(kept) < 100
    assert len(first.spans) == 2 * len(kept)
    assert {each.context.trace_id for each in second.spans} == kept


def test_a_provider_that_chooses_its_own_ids_keeps_parents_right_and_warns(backend, caplog):
    class Wrapped:
        def get_tracer(self, name):
            return self

        def start_span(self, *arguments, **options):
            return backend.tracer.start_span(*arguments, **options)

    with register_event_listeners([OpenTelemetryListener(Wrapped())]), span("outer"), span("inner"):
        pass
    assert backend["inner"].parent.span_id == backend["outer"].context.span_id
    assert caplog.text.count("does not let eventbus choose span ids") == 1


def test_spans_that_never_end_are_bounded_and_exported_once(backend, drops):
    with backend.listening(max_open_spans=3), span("busy"):
        leaked = [span(f"leak {number}").start() for number in range(5)]
        assert [each.name for each in backend.spans] == ["leak 0", "leak 1", "leak 2"]
        leaked[0].end()
    assert backend["leak 0"].attributes["eventbus.outcome"] == "unfinished"
    assert backend["busy"].attributes["eventbus.outcome"] == "ok"
    assert sum(count for count, _ in drops) == 3


def test_closing_or_dropping_the_listener_exports_what_is_open(backend):
    with OpenTelemetryListener(backend.provider) as listener, register_event_listeners([listener]):
        span("closed").start()
    with backend.listening():
        span("dropped").start()
    gc.collect()
    assert [(each.name, each.attributes["eventbus.outcome"]) for each in backend.spans] == [
        ("closed", "unfinished"),
        ("dropped", "unfinished"),
    ]


def test_a_listener_in_two_blocks_exports_and_counts_a_span_once(backend):
    reader = InMemoryMetricReader()
    listener = OpenTelemetryListener(backend.provider, MeterProvider([reader], shutdown_on_exit=False))
    with register_event_listeners([listener]), register_event_listeners([listener]), eventbus.llm_span("m", "hi"):
        pass
    duration, unpriced = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    assert [point.value for point in unpriced.data.data_points] == [1]
    assert (len(backend.spans), duration.data.data_points[0].count) == (1, 1)


def test_threads_share_one_listener(backend):
    def work(number):
        with span(f"task {number}"), span(f"inner {number}") as inner:
            return inner.span

    with backend.listening(), span("root"), eventbus.ThreadPoolExecutor(8) as pool:
        inner = list(pool.map(work, range(200)))
    exported = {header_of(each): each for each in backend.spans}
    assert [exported[each.traceparent].parent.span_id for each in inner] == [int(s.parent_span_id, 16) for s in inner]


def test_a_missing_global_provider_is_reported_and_a_late_one_is_used():
    program = """
import eventbus
from eventbus.integrations.otel import OpenTelemetryListener
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
with eventbus.register_event_listeners([OpenTelemetryListener()], raise_errors=True):
    eventbus.span("early").start().end()
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
    with eventbus.span("late") as late:
        print(late.span.span_id)
"""
    root = Path(eventbus.__file__).parents[1]
    run = subprocess.run([sys.executable, "-c", program], cwd=root, capture_output=True, text=True, check=True)
    assert "no global one is set" in run.stderr
    assert f'"span_id": "0x{run.stdout.split()[0]}"' in run.stdout


@pytest.mark.parametrize(
    "options", [{"tracer_provider": "otlp"}, {"meter_provider": 1}, {"masking": False}, {"max_open_spans": 0}]
)
def test_a_bad_argument_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        OpenTelemetryListener(**options)
