"""Every call style of both SDKs gives one span, and is otherwise unchanged."""

import asyncio
import gc
import json

import anthropic
import httpx
import openai
import pytest

from eventbus import (
    UNMASKED,
    CancellationToken,
    ExceptionRaisedEvent,
    GenericEventListener,
    LlmGenerationRequestEvent,
    LlmGenerationResponseEvent,
    LlmModel,
    RetryEvent,
    RunCancelled,
    StepInvocationStartEvent,
    ToolRequest,
    register_event_listeners,
    tool_span,
)
from eventbus.integrations import instrument
from eventbus.listeners import Budget, BudgetExceeded
from tests.adapters import sdk_samples as samples
from tests.adapters.sdk_marks import each_api, each_mode
from tests.adapters.sdk_samples import CHAT, MESSAGES, Server, listening, read_all, respond, result, within


async def create(resource, request):
    return await result(resource.create(**request))


async def parse(resource, request):
    return await result(resource.parse(**request))


async def raw(resource, request):
    return await result((await result(resource.with_raw_response.create(**request))).parse())


async def streaming_response(resource, request):
    return await within(resource.with_streaming_response.create(**request), lambda response: result(response.parse()))


async def stream(resource, request):
    items = await create(resource, {**request, "stream": True})
    return type(items), await read_all(items)


async def stream_helper(resource, request):
    return await within(resource.stream(**request), read_all)


async def stream_raw(resource, request):
    return await read_all(await raw(resource, {**request, "stream": True}))


async def stream_bytes(resource, request):
    manager = resource.with_streaming_response.create(**request, stream=True)
    return await within(manager, lambda response: read_all(response.iter_bytes()))


STREAMED = [stream, stream_helper, stream_raw, stream_bytes]
PARSE, STREAM_HELPER = (pytest.param(style, marks=pytest.mark.above_floor) for style in (parse, stream_helper))
STYLES = [create, PARSE, raw, streaming_response, stream, STREAM_HELPER, stream_raw, stream_bytes]


@each_api
@each_mode
@pytest.mark.parametrize("style", STYLES)
def test_one_call_is_one_span_and_is_not_changed(api, is_async, style):
    server = Server(api.stream() if style in STREAMED else api.body())
    client = api.client(server, is_async)
    plain = asyncio.run(style(api.resource(client), api.request))
    with instrument(client), listening() as heard:
        observed = asyncio.run(style(api.resource(client), api.request))

    assert repr(observed) == repr(plain)
    before, after = ((sent.url, sent.headers.raw, sent.content) for sent in server.requests)
    assert after == before
    start, *chunks, end = heard
    assert start.llm == end.llm == LlmModel("model", api.sdk.__name__)
    assert [(message.role, message.content) for message in start.prompt.messages] == [("user", "Weather?")]
    assert [event.chunk for event in chunks] == (samples.WORDS if style in STREAMED else [])
    assert {event.span.span_id for event in heard} == {start.span.span_id}
    assert (end.outcome, str(end.completion), end.completion.token_usage) == ("ok", samples.TEXT, samples.USAGE)
    assert end.completion.message.tool_requests == (ToolRequest("weather", {"city": "Bogotá"}, "call-1"),)
    assert (end.completion.model_id, end.completion.response_id) == ("model-2026", "reply-1")


@each_api
@each_mode
@pytest.mark.parametrize("style", [create, stream])
def test_each_retry_is_an_event_in_the_one_span(api, is_async, style, monkeypatch):
    monkeypatch.setattr(api.sdk._base_client, "INITIAL_RETRY_DELAY", 0.001)
    busy = respond({"error": {"message": "busy"}}, 429, retry_after_ms="2")
    server = Server(
        busy, samples.http.ConnectError, samples.http.ReadTimeout, api.stream() if style is stream else api.body()
    )
    client = api.client(server, is_async, max_retries=3)
    with instrument(client), listening() as heard:
        asyncio.run(style(api.resource(client), api.request))

    retries = heard.of(RetryEvent)
    assert [(event.attempt, type(event.exception).__name__) for event in retries] == [
        (1, "RateLimitError"),
        (2, "APIConnectionError"),
        (3, "APITimeoutError"),
    ]
    assert retries[0].wait_seconds == pytest.approx(0.002, abs=0.001)
    assert {event.span for event in retries} == {heard.response.span}
    assert (heard.response.outcome, heard.response.completion.token_usage) == ("ok", samples.USAGE)


@each_api
@each_mode
@pytest.mark.parametrize(
    ("reply", "error_name"),
    [(respond({"error": {}}, 400), "BadRequestError"), (samples.http.ConnectError, "APIConnectionError")],
)
def test_a_failed_call_ends_with_the_exception_that_the_caller_gets(api, is_async, reply, error_name):
    client = api.client(Server(reply), is_async)
    with instrument(client), listening() as heard, pytest.raises(api.sdk.APIError) as caught, tool_span("outer"):
        asyncio.run(create(api.resource(client), api.request))
    assert type(caught.value).__name__ == error_name
    assert (heard.response.outcome, heard.response.exception) == ("error", caught.value)
    assert heard.response.completion.token_usage is None
    assert [event.span for event in heard.of(ExceptionRaisedEvent)] == [heard.response.span]


@pytest.mark.above_floor
def test_usage_survives_a_reply_that_parse_rejects():
    client = CHAT.client(Server(samples.chat_body(finish_reason="length")))
    with instrument(client), listening() as heard, pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(**CHAT.request)
    assert (heard.response.outcome, heard.response.completion.token_usage) == ("error", samples.USAGE)


@each_api
@each_mode
@pytest.mark.parametrize("style", [create, STREAM_HELPER, streaming_response])
def test_guards_reach_the_caller_as_themselves_before_anything_is_sent(api, is_async, style):
    server = Server(api.stream() if style in STREAMED else api.body())
    client, token = api.client(server, is_async, max_retries=2), CancellationToken()
    token.cancel()
    with instrument(client):
        with listening(Budget(llm_calls=1)) as heard:
            asyncio.run(style(api.resource(client), api.request))
            with pytest.raises(BudgetExceeded):
                asyncio.run(style(api.resource(client), api.request))
        with listening(token), pytest.raises(RunCancelled):
            asyncio.run(style(api.resource(client), api.request))
    assert len(server.requests) == 1
    assert [event.refused for event in heard.of(LlmGenerationResponseEvent)] == [False, True]
    assert heard.of(RetryEvent) == []


@each_api
@pytest.mark.parametrize("style", [create, streaming_response])
@pytest.mark.parametrize("body", [b"<html>a proxy's page</html>", b"[1]", b'{"choices": 5, "content": 5, "output": 5}'])
def test_an_unreadable_reply_still_reaches_the_caller(api, style, body):
    client = api.client(Server(respond([body], content_type="text/html")))
    plain = asyncio.run(style(api.resource(client), api.request))
    with instrument(client), listening() as heard:
        assert repr(asyncio.run(style(api.resource(client), api.request))) == repr(plain)
    assert (heard.response.outcome, heard.response.completion.token_usage) == ("ok", None)


@each_api
def test_no_key_header_or_url_credential_is_recorded(api):
    secret = "hunter" + "2" * 8
    server = Server(respond({"error": {}}, 500, retry_after_ms="1"), respond({"error": {}}, 401))
    client = api.client(server, api_key=secret, base_url=f"http://me:{secret}@127.0.0.1:9", max_retries=1)
    hosted = {"type": "mcp", "server_label": "wiki", "headers": {"Authorization": secret}}
    hidden = {"mcp_servers": [{"authorization_token": secret}], "tools": [hosted], "temperature": 0.5}
    with instrument(client), listening() as heard, pytest.raises(api.sdk.AuthenticationError):
        api.create(client, extra_headers={"x-token": secret}, extra_query={"key": secret}, extra_body=hidden)
    assert len(heard.of(RetryEvent)) == 1
    assert heard[0].prompt.generation_config["temperature"] == 0.5
    assert [tool.name for tool in heard[0].prompt.tools] == ["mcp"]
    assert secret not in json.dumps([event.to_tracing_info(masking=UNMASKED) for event in heard])


@each_api
def test_nothing_is_parsed_or_wrapped_when_nobody_listens_for_model_calls(api):
    client = api.client(Server(api.stream()))

    def is_watched():
        body = api.create(client, stream=True).response.stream
        inner = [each for part in gc.get_referents(body) for each in (part, *gc.get_referents(part))]
        return any("Watched" in repr(type(each)) for each in [*inner, *gc.get_referents(*inner)])

    with instrument(client):
        assert not is_watched()
        with register_event_listeners([GenericEventListener(StepInvocationStartEvent, print)]):
            assert not is_watched()
        with listening():
            assert is_watched()


@pytest.mark.parametrize("api", [CHAT, MESSAGES], ids=["openai", "anthropic"])
def test_an_iterator_of_messages_is_sent_whole_and_recorded(api):
    server = Server(api.body())
    with instrument(), listening() as heard:
        api.create(api.client(server), messages=iter(samples.QUESTION))
    assert json.loads(server.requests[0].content)["messages"] == samples.QUESTION
    assert str(heard[0].prompt) == "Weather?"


def test_a_call_nests_under_a_span_of_another_kind():
    with instrument(), listening() as heard, tool_span("ask") as tool:
        CHAT.create(CHAT.client(Server(CHAT.body())))
    assert heard.response.span.parent_span_id == tool.span.span_id


def test_other_endpoints_are_left_alone():
    with instrument(), listening() as heard:
        MESSAGES.client(Server({"input_tokens": 3})).messages.count_tokens(model="m", messages=samples.QUESTION)
        CHAT.client(Server({"data": []})).chat.completions.list()
    assert heard == []


def test_azure_beta_and_cloud_clients_are_observed():
    server = Server(CHAT.body(), MESSAGES.body())
    azure = openai.AzureOpenAI(
        azure_endpoint="http://127.0.0.1:9", api_key="k", api_version="1", http_client=server.http_client()
    )
    vertex = anthropic.AnthropicVertex(
        region="r", project_id="p", access_token="t", base_url="http://127.0.0.1:9", http_client=server.http_client()
    )
    with instrument(azure), instrument(vertex), listening() as heard:
        CHAT.create(azure.with_options(timeout=5))
        vertex.with_options(timeout=5).beta.messages.create(**MESSAGES.request)
    assert [(event.llm, event.completion.token_usage) for event in heard.of(LlmGenerationResponseEvent)] == [
        (LlmModel("model", "azure.ai.openai"), samples.USAGE),
        (LlmModel("model", "gcp.vertex_ai"), samples.USAGE),
    ]


@pytest.mark.parametrize("style", [stream, stream_bytes])
def test_openai_on_a_plain_httpx_client_is_observed(style):
    transport = httpx.MockTransport(lambda request: httpx.Response(200, content=iter(CHAT.stream())))
    client = openai.OpenAI(api_key="k", base_url="http://127.0.0.1:9", http_client=httpx.Client(transport=transport))
    with instrument(client), listening() as heard:
        asyncio.run(style(client.chat.completions, CHAT.request))
    assert (heard.chunks, heard.response.completion.token_usage) == (samples.WORDS, samples.USAGE)


@pytest.mark.above_floor
def test_each_reply_that_middleware_asks_for_is_a_span():
    def ask_twice(request, call_next):
        call_next(request)
        return call_next(request)

    client = MESSAGES.client(Server(MESSAGES.body()))
    with instrument(client), listening() as heard:
        MESSAGES.create(client.with_middleware(ask_twice))
    assert [type(event) for event in heard] == [LlmGenerationRequestEvent, LlmGenerationResponseEvent] * 2
    assert [event.completion.token_usage for event in heard[1::2]] == [samples.USAGE] * 2
