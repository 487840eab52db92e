"""What is a model call, and what is not. Providers' URLs are used only on a mock transport."""

import asyncio

import pytest

import eventbus as bus
from eventbus.listeners import Budget, BudgetExceeded
from tests.adapters.run import Run
from tests.wire.canned import ASK, Response

httpx = pytest.importorskip("httpx")
pytestmark = pytest.mark.usefixtures("wire")
BEDROCK = "bedrock-runtime.us-east-1.amazonaws.com"


def send(address, body, method="POST", headers=None):
    with httpx.Client(
        transport=httpx.MockTransport(lambda request: httpx.Response(200, headers=headers, json={}))
    ) as client:
        client.request(method, f"https://{address}", json=body)


@pytest.mark.parametrize(
    ("address", "body"),
    [
        ("sms.example/v1/messages", {"to": "+1", "messages": [{"text": "Hi"}]}),
        ("sms.example/v1/messages", {"model": "bulk", "messages": ["Hi"]}),
        ("survey.example/responses", {"input": "yes"}),
        ("shop.example/api/chat", {"messages": ASK["messages"]}),
        ("shop.example/orders", ASK),
        ("shop.example/v1/chat/completions", [1]),
        ("api.openai.com.example/v1/batches", {}),
        ("api.openai.com/v1/moderations", {"model": "m", "input": "Hi"}),
        ("api.openai.com/v1/traces/ingest", {}),
        ("api.anthropic.com/v1/messages/count_tokens", ASK),
        ("api.mistral.ai/telemetry/v1/traces", {}),
        ("huggingface.co/api/repos/create", {}),
        ("s3.us-east-1.amazonaws.com/bucket/messages", ASK),
        (f"{BEDROCK}/model/m/count-tokens", {"input": {}}),
    ],
)
def test_other_traffic_is_neither_heard_nor_refused(address, body):
    with Run().listening(Budget(llm_calls=0, tokens=0)) as run:
        send(address, body)
        send("api.openai.com/v1/batches", None, "GET")

    assert run.events == []


@pytest.mark.parametrize(
    ("address", "operation"),
    [
        ("api.openai.com/v1/batches", "batch"),
        ("api.openai.com/v1/threads/canary-id/runs", "assistant_run"),
        ("api.openai.com/v1/threads/runs", "assistant_run"),
        ("api.openai.com/v1/canary-id", "other"),
        ("api.anthropic.com/v1/messages/batches", "batch"),
        ("api.cohere.com/v2/rerank", "rerank"),
        ("api.mistral.ai/v1/ocr", "ocr"),
        (f"{BEDROCK}/async-invoke", "batch"),
        ("vpce-1.bedrock-runtime.us-east-1.vpce.amazonaws.com/async-invoke", "batch"),
    ],
)
def test_a_paid_request_that_no_format_reads_is_a_gap_and_can_be_refused(address, operation):
    with Run().listening() as run:
        send(address, {"query": "canary-text"})
    with Run().listening(Budget(llm_calls=0, tokens=0)), pytest.raises(BudgetExceeded):
        send(address, {})

    assert [event.operation for event in run.of(bus.ModelCallStartEvent)] == [operation]
    assert run.stats.calls_missing_usage == 1
    assert "canary-" not in repr(run.events)


def test_an_unknown_vendors_body_on_bedrock_has_its_model_and_usage():
    counts = {"x-amzn-bedrock-input-token-count": "7", "x-amzn-bedrock-output-token-count": "3"}
    with Run().listening() as run:
        send(f"{BEDROCK}/model/acme.new-v1/invoke", {"question": "Hi"}, headers=counts)

    assert (run.of(bus.StartSpanEvent)[0].span.name, run.totals) == ("acme.new-v1", (1, 7, 3))


def test_opentelemetrys_exporter_is_no_call(canned):
    exporters = pytest.importorskip("opentelemetry.exporter.otlp.proto.http.trace_exporter")
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor

    from eventbus.integrations.otel import OpenTelemetryListener

    canned.responses, provider = [Response([])], TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporters.OTLPSpanExporter(f"{canned.url}/v1/traces")))
    listener = OpenTelemetryListener(tracer_provider=provider)
    with bus.instrument(libraries=["http"], outside_blocks="refuse"):
        with Run().listening(listener, Budget(llm_calls=1)) as run:
            send("127.0.0.1/v1/chat/completions", ASK)
        provider.get_tracer("outside").start_span("no block").end()
    provider.shutdown()

    assert (len(canned.bodies), len(run.of(bus.StartSpanEvent))) == (2, 1)


def test_our_own_model_client_counts_once(ledger):
    pytest.importorskip("openai")
    from eventbus.agent import AgentExecutor
    from eventbus.integrations.openai import OpenAIModel

    with Run().listening() as run:
        asyncio.run(AgentExecutor(OpenAIModel("gpt-4o", base_url=f"{ledger.url}/v1", api_key="none")).run("Hi"))

    assert run.totals == ledger.totals == (1, 10, 100)
