"""The whole run's 7 spans in other tracers, with content, to an exporter that drops them. Nothing is sent anywhere."""

import os
from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from benchmarks.harness import Contender
from benchmarks.ours import ARGUMENTS, INPUT_TOKENS, MODEL, OUTPUT_TOKENS, PROMPT, REPLY, RESULT, TOOL, TURNS


class Dropping(SpanExporter):
    spans = 0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.spans += len(spans)
        return SpanExportResult.SUCCESS


def with_langfuse() -> Contender:
    os.environ["LANGFUSE_MEDIA_UPLOAD_ENABLED"] = "false"
    from langfuse import Langfuse

    exporter, provider = Dropping(), TracerProvider()
    keys = {"public_key": "none", "secret_key": "none", "base_url": "http://127.0.0.1:9"}
    observe = Langfuse(**keys, tracer_provider=provider, span_exporter=exporter).start_as_current_observation

    def runs(count: int) -> None:
        exporter.spans = 0
        for _ in range(count):
            with observe(name="helper", as_type="agent") as agent:
                for _ in range(TURNS):
                    with observe(name="chat", as_type="generation", model=MODEL.model_id, input=PROMPT) as call:
                        call.update(output=REPLY, usage_details={"input": INPUT_TOKENS, "output": OUTPUT_TOKENS})
                    with observe(name=TOOL, as_type="tool", input=ARGUMENTS) as tool:
                        tool.update(output=RESULT)
                agent.update(output=REPLY)
        provider.force_flush()  # so that its thread's work falls in its own round
        assert exporter.spans == 7 * count

    return runs


def with_logfire() -> Contender:
    import logfire

    processor = BatchSpanProcessor(exporter := Dropping())
    quiet = {"send_to_logfire": False, "console": False, "metrics": False, "local": True, "inspect_arguments": False}
    tracer = logfire.configure(**quiet, additional_span_processors=[processor])

    def runs(count: int) -> None:
        exporter.spans = 0
        for _ in range(count):
            with tracer.span("helper") as agent:
                for _ in range(TURNS):
                    with tracer.span("chat", model=MODEL.model_id, input=PROMPT) as call:
                        call.set_attributes(
                            {"output": REPLY, "input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
                        )
                    with tracer.span(TOOL, input=ARGUMENTS) as tool:
                        tool.set_attribute("output", RESULT)
                agent.set_attribute("output", REPLY)
        tracer.force_flush()
        assert exporter.spans >= 7 * count

    return runs
