"""A whole run exported to OpenTelemetry."""

import time
from collections.abc import Iterator

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import NoOpTracerProvider, SpanKind, Tracer

import eventbus
from benchmarks import ours
from benchmarks.harness import Contender, Row, compare, cost_over
from benchmarks.tracing_peers import Dropping
from eventbus.integrations.otel import OpenTelemetryListener


def sdk_run(tracer: Tracer) -> None:
    """The spans of `agent_run`, with the conventions' attributes, as an application would make them itself."""
    model, tool = ours.MODEL, ours.TOOL
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "helper", "gen_ai.provider.name": "openai"}
    with tracer.start_as_current_span("invoke_agent helper", attributes=agent):
        for _ in range(ours.TURNS):
            request = {
                "gen_ai.operation.name": "chat",
                "gen_ai.provider.name": model.provider,
                "gen_ai.request.model": model.model_id,
            }
            with tracer.start_as_current_span(f"chat {model.model_id}", None, SpanKind.CLIENT, request) as span:
                reply = {
                    "gen_ai.response.finish_reasons": ["stop"],
                    "gen_ai.usage.input_tokens": ours.INPUT_TOKENS,
                    "gen_ai.usage.output_tokens": ours.OUTPUT_TOKENS,
                }
                span.set_attributes(reply)
            call = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool, "gen_ai.tool.call.id": "1"}
            with tracer.start_as_current_span(f"execute_tool {tool}", attributes=call):
                pass


def heard_by(listener: eventbus.Listener) -> Contender:
    def runs(count: int) -> None:
        with eventbus.register_event_listeners([listener], raise_errors=True):
            for _ in range(count):
                ours.agent_run()

    return runs


def run() -> Iterator[Row]:
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Dropping()))
    tracer = provider.get_tracer("benchmark")

    def by_hand(count: int) -> None:
        for _ in range(count):
            sdk_run(tracer)

    contenders = {
        "sdk": by_hand,
        "bus": heard_by(OpenTelemetryListener(provider)),
        "no sdk": heard_by(OpenTelemetryListener(NoOpTracerProvider())),
        "alone": heard_by(eventbus.GenericEventListener((eventbus.StartSpanEvent, eventbus.EndSpanEvent), id)),
    }
    times = compare(contenders, rounds=25, clock=time.process_time)
    provider.shutdown()
    work, baseline = "A whole run through `OpenTelemetryListener`", "the SDK making the same 7 spans"
    yield cost_over(work, times["bus"], baseline, times["sdk"], at_most=3)
    parts = {
        "the run itself, with a listener of its spans that does nothing": times["alone"],
        "the listener's own work": times["no sdk"] - times["alone"],
        "the SDK, with the listener's attributes": times["bus"] - times["no sdk"],
    }
    for part, seconds in parts.items():
        yield cost_over(f"Of that, {part}", seconds, "those", times["sdk"])
