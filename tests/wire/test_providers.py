"""What single providers do differently, in their bills, their errors and their clients. Only mocks answer."""

import json
from decimal import Decimal

import pytest

import eventbus as bus
from eventbus.listeners import RunStats
from eventbus.testing import scripted_models
from tests.adapters.run import Run
from tests.ledger_vendors import aws_frame
from tests.wire.canned import ASK

httpx = pytest.importorskip("httpx")
pytestmark = pytest.mark.usefixtures("wire")
NOWHERE = "http://127.0.0.1:9"
STREAM, COUNTS = ASK | {"stream": True}, {"prompt_tokens": 1000, "completion_tokens": 100}
SAID = {"message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
CONVERSE = {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}
CONVERSED = {"stopReason": "end_turn", "usage": {"inputTokens": 1000, "outputTokens": 100}}
NOVA, CLAUDE = "amazon.nova-pro-v1:0", "anthropic.claude-sonnet-4-5-20250929-v1:0"


def heard(address, request, reply):
    """`reply` is a whole body, a stream's events in a list, or bytes."""
    if isinstance(reply, list):
        reply = b"".join(
            each if isinstance(each, bytes) else b"data: %s\n\n" % json.dumps(each).encode() for each in reply
        )
    answer = httpx.Response(200, **{"content" if isinstance(reply, bytes) else "json": reply})
    run = Run()
    run.stats = RunStats()  # with the listed prices
    with httpx.Client(transport=httpx.MockTransport(lambda request: answer)) as client, run.listening():
        client.post(f"https://{address}", json=request)
    return run, run.of(bus.EndSpanEvent)[-1]


def bedrock(model, region="us-east-1", method="converse"):
    return f"bedrock-runtime.{region}.amazonaws.com/model/{model}/{method}"


def test_mistrals_audio_is_billed_by_the_second_and_is_no_output():
    usage = {"prompt_audio_seconds": 203, "prompt_tokens": 4, "completion_tokens": 635, "total_tokens": 3264}
    request = ASK | {"model": "voxtral-small-2507"}
    run, end = heard("api.mistral.ai/v1/chat/completions", request, {"choices": [SAID], "usage": usage})

    assert (run.totals, end.completion.token_usage.details["input_audio_seconds"]) == ((1, 4, 635), 203)
    assert run.stats.cost > Decimal("0.24") * 203 / 3600


def test_a_transcription_that_is_sent_as_a_form_has_its_model_and_its_price():
    sender = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(200, json={"duration": 600})))
    sdk = pytest.importorskip("groq").Groq(api_key="none", http_client=sender)
    with Run().listening(stats := RunStats()) as run:
        sdk.audio.transcriptions.create(model="whisper-large-v3", file=("a.wav", b"\r\n--\r\n\r\n" * 99))

    assert run.of(bus.ModelCallStartEvent)[0].model == bus.LlmModel("whisper-large-v3", "groq")
    assert (stats.cost, stats.calls_partly_priced) == (Decimal("0.111") / 6, 0)


def test_a_video_has_its_model_on_any_host():
    run, end = heard("gateway.example/v1/videos", {"model": "sora-2", "prompt": "A cat"}, {"id": "v"})

    assert (end.operation, end.model.model_id, run.stats.calls_missing_usage) == ("video", "sora-2", 1)


def test_mistrals_priority_tier_is_not_priced_as_its_standard_one():
    reply = {"choices": [SAID], "usage": COUNTS | {"service_tier": "priority"}}
    run, end = heard("api.mistral.ai/v1/chat/completions", ASK | {"model": "mistral-small-latest"}, reply)

    assert (end.completion.service_tier, run.stats.calls_partly_priced) == ("priority", 1)


@pytest.mark.parametrize(
    ("model", "region", "is_exact"),
    [
        (NOVA, "us-west-2", True),
        (NOVA, "eu-west-2", False),
        (f"global.{CLAUDE}", "eu-west-2", True),
        (CLAUDE, "us-gov-west-1", False),
    ],
)
def test_bedrocks_list_price_is_exact_only_where_it_holds(model, region, is_exact):
    run, _ = heard(bedrock(model, region), CONVERSE, CONVERSED)

    assert (run.stats.cost > 0, run.stats.calls_partly_priced) == (True, not is_exact)


def test_a_guardrails_fee_is_named_as_missing_with_a_trace_or_without():
    units = {"topicPolicyUnits": 2, "contentPolicyUnits": 3, "sensitiveInformationPolicyFreeUnits": 7}
    checked = {"invocationMetrics": {"usage": units}}
    trace = {"trace": {"guardrail": {"inputAssessment": {"g": checked}, "outputAssessments": {"g": [checked]}}}}
    guarded, stopped = (
        CONVERSE | {"guardrailConfig": {"guardrailIdentifier": "g"}},
        {"amazon-bedrock-guardrailAction": "NONE"},
    )
    for address, request, reply, details in [
        (bedrock(NOVA), guarded, CONVERSED | trace, {"guardrail_units": 10}),
        (
            bedrock(NOVA, method="converse-stream"),
            guarded,
            aws_frame({"metadata": CONVERSED | trace}),
            {"guardrail_units": 10},
        ),
        (bedrock(NOVA), guarded, CONVERSED, {"unreported_guardrails": 1}),
        (bedrock(NOVA, method="invoke"), CONVERSE, CONVERSED | stopped, {"unreported_guardrails": 1}),
    ]:
        run, end = heard(address, request, reply)
        assert (end.completion.token_usage.details, run.stats.calls_partly_priced) == (details, 1)


@pytest.mark.parametrize(
    "noise",
    [
        b"event: ping\ndata: still here\n\n",
        b"data: still here\nevent: ping\n\n",
        b"data: keep-alive\n\n",
        b'data: {"choices": [{"delta": {"content": "caf\xe9"}}]}\n\n',
    ],
)
def test_a_ping_or_a_bad_byte_does_not_cost_the_usage(noise):
    events = [noise, {"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": COUNTS}]
    run, end = heard("api.openai.com/v1/chat/completions", STREAM, events)

    assert (run.totals, end.outcome) == ((1, 1000, 100), "ok")


def test_arguments_that_vertex_streams_make_one_call():
    def piece(path, **value):
        return {"partialArgs": [{"jsonPath": path, **value}], "willContinue": True}

    calls = [
        {"name": "plan", "willContinue": True},
        piece("$.stops[0].city", stringValue="Li", willContinue=True),
        piece("$.stops[0].city", stringValue="ma", willContinue=True),
        piece("$.stops[0].city"),
        piece("$.stops[1]['by air']", boolValue=False),
        piece("$.days", numberValue=0),
        piece("$.note", nullValue=None),
        {},
        {"name": "plan", "partialArgs": [{"jsonPath": "$.days", "numberValue": 2}]},
    ]
    events = [{"candidates": [{"content": {"parts": [{"functionCall": call}]}}]} for call in calls]
    address = "aiplatform.googleapis.com/v1/publishers/google/models/gemini-3-pro:streamGenerateContent?alt=sse"
    _, end = heard(address, {"contents": [{}]}, [*events, {"candidates": [{"finishReason": "STOP"}]}])

    first = {"stops": [{"city": "Lima"}, {"by air": False}], "days": 0, "note": None}
    asked = [(call.name, call.args) for call in end.completion.message.tool_requests]
    assert asked == [("plan", first), ("plan", {"days": 2})]


@pytest.mark.parametrize(
    ("path", "reply", "cause"),
    [
        (
            "/v1/chat/completions",
            [{"id": "1"}, {"x_groq": {"error": "over capacity"}}, b"data: [DONE]\n\n"],
            "capacity",
        ),
        ("/v1/chat/completions", [{"choices": [{"finish_reason": "error"}]}], "error"),
        ("/v1/chat/completions", {"choices": [SAID | {"finish_reason": "error"}]}, "error"),
        ("/v1/chat/completions", [{"choices": [{"error": {"code": 502}}]}, b"data: [DONE]\n\n"], "502"),
        ("/v1/chat/completions", {"choices": [SAID | {"error": {"code": 502}}]}, "502"),
        ("/v2/chat", {"finish_reason": "ERROR"}, "ERROR"),
        ("/v2/chat", [{"type": "message-end", "delta": {"finish_reason": "ERROR"}}], "ERROR"),
    ],
)
def test_an_error_after_status_200_fails_the_call(path, reply, cause):
    _, end = heard(f"gateway.example{path}", ASK | {"stream": isinstance(reply, list)}, reply)

    assert (end.outcome, cause in str(end.exception)) == ("error", True)


@pytest.mark.parametrize(
    ("path", "reply", "reason"),
    [
        ("/v1/messages", {"diagnostics": {"cache_miss_reason": {"type": "tools_changed"}}}, "tools_changed"),
        ("/v1/messages", {"diagnostics": {"cache_miss_reason": {"type": "unavailable"}}}, None),
        (
            "/v1/responses",
            {"prompt_cache_diagnostics": {"type": "cache_miss", "reason": "input_changed"}},
            "input_changed",
        ),
        ("/v1/responses", {"prompt_cache_diagnostics": {"type": "cache_hit"}}, None),
    ],
)
def test_a_providers_diagnosis_of_its_cache_is_kept(path, reply, reason):
    event = (
        {"type": "message_start", "message": reply}
        if "messages" in path
        else {"type": "response.completed", "response": reply}
    )
    for request, body in ((ASK, reply), (STREAM, [event])):
        assert (
            heard(f"gateway.example{path}", request | {"input": "Hi"}, body)[1].completion.cache_miss_reason == reason
        )


def test_snowflakes_empty_legacy_call_hides_no_real_one():
    call = {"id": "c1", "function": {"name": "lookup", "arguments": "{}"}}
    message = {"function_call": {"name": "", "arguments": ""}, "tool_calls": [call]}
    for request, reply in ((ASK, {"choices": [{"message": message}]}), (STREAM, [{"choices": [{"delta": message}]}])):
        _, end = heard("gateway.example/v1/chat/completions", request, reply)
        assert [call.name for call in end.completion.message.tool_requests] == ["lookup"]


def test_a_chat_on_a_databricks_endpoint_is_read():
    address = "mine.cloud.databricks.com/serving-endpoints/llama/invocations"
    run, end = heard(address, {"messages": ASK["messages"]}, {"choices": [SAID], "usage": COUNTS})

    assert (end.llm, run.totals) == (bus.LlmModel("llama", "databricks"), (1, 1000, 100))


def test_mistrals_client_reads_a_scripted_fim():
    sdk = pytest.importorskip("mistralai.client").Mistral(api_key="none", server_url=NOWHERE)
    with scripted_models(["return 1"] * 2):
        whole = sdk.fim.complete(model="codestral", prompt="def one():")
        pieces = [
            event.data.choices[0].delta.content or "" for event in sdk.fim.stream(model="codestral", prompt="def")
        ]

    assert whole.choices[0].message.content == "".join(pieces) == "return 1"


def test_coheres_clients_read_scripted_embeddings_of_each_type():
    cohere, ask = pytest.importorskip("cohere"), {"model": "m", "texts": ["a", "b"], "input_type": "search_query"}
    with scripted_models([]):
        first = cohere.Client("none", base_url=NOWHERE).embed(**ask, batching=False).embeddings
        types = ["int8", "uint8", "ubinary", "base64"]
        typed = cohere.ClientV2("none", base_url=NOWHERE).embed(**ask, embedding_types=types).embeddings

    assert [len(each) for each in (first, first[0], typed.int8[0], typed.ubinary[0])] == [2, 256, 256, 32]
    assert [value + 128 for value in typed.int8[1]] == typed.uint8[1] and typed.int8[0] != typed.int8[1]
    assert typed.float_ is None and isinstance(typed.base64[0], str)


def test_langchain_reads_a_scripted_stream_of_cohere_on_bedrock():
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    sdk = pytest.importorskip("boto3").client("bedrock-runtime", "us-east-1", endpoint_url=NOWHERE, **keys)
    llm = pytest.importorskip("langchain_aws").BedrockLLM(client=sdk, model="cohere.command-text-v14", **keys)
    with scripted_models(["Hello there"]):
        assert "".join(llm.stream("Hi")) == "Hello there"


def test_a_scripted_gemini_stream_without_alt_sse_is_one_list():
    with scripted_models(["Hello there"]), Run().listening() as run:
        pieces = httpx.post(f"{NOWHERE}/v1beta/models/m:streamGenerateContent", json={"contents": [{}]}).json()

    assert [piece["candidates"][0]["content"]["parts"][0]["text"] for piece in pieces] == ["Hello ", "there"]
    assert str(run.of(bus.LlmGenerationResponseEvent)[0].completion) == "Hello there"
