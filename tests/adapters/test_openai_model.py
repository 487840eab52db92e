"""The reference agent's model for OpenAI-compatible servers."""

import asyncio
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from eventbus import LlmGenerationResponseEvent, Prompt, RetryEvent
from eventbus.agent import AgentExecutor
from eventbus.integrations import instrument
from eventbus.integrations.openai import OpenAIModel
from tests.adapters import sdk_samples as samples
from tests.adapters.sdk_samples import CHAT, Server, listening, respond


def weather(city: str) -> dict:
    """Get the weather."""
    return {"sky": "clear"}


@pytest.fixture
def loopback():
    """A real server's URL, and the headers of each request that it has had."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            seen.append(self.headers)
            self.rfile.read(int(self.headers["content-length"]))
            body = b"".join(CHAT.stream(calls_tool=False))
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body))

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", seen
        server.shutdown()


def generate(model):
    return asyncio.run(model.generate(Prompt("hi"), lambda text: None))


@pytest.mark.parametrize("is_instrumented", [False, True])
def test_an_agent_calls_a_tool_and_each_request_is_one_span(is_instrumented):
    server = Server(respond({}, 429, retry_after_ms="1"), CHAT.stream(), CHAT.stream(calls_tool=False))
    model = OpenAIModel("model", client=CHAT.client(server, is_async=True, max_retries=1), temperature=0)
    with instrument() if is_instrumented else contextlib.nullcontext(), listening() as heard:
        outcome = asyncio.run(AgentExecutor(model, [weather]).run("Weather?"))

    assert (outcome.answer, heard.chunks) == (samples.TEXT, samples.WORDS * 2)
    ends = heard.of(LlmGenerationResponseEvent)
    assert [event.completion.token_usage for event in ends] == [samples.USAGE] * 2
    assert [event.span for event in heard.of(RetryEvent)] == [ends[0].span] * is_instrumented
    sent = json.loads(server.requests[-1].content)
    assert (sent["temperature"], sent["tools"][0]["function"]["name"]) == (0, "weather")
    _, call, answer = sent["messages"]
    assert call["tool_calls"][0]["function"] == {"name": "weather", "arguments": '{"city": "Bogotá"}'}
    assert (answer["tool_call_id"], json.loads(answer["content"])) == ("call-1", {"sky": "clear"})


def test_called_outside_an_agent_it_is_reported_like_any_sdk_call():
    with instrument(), listening() as heard:
        generate(OpenAIModel("model", client=CHAT.client(Server(CHAT.stream()), is_async=True)))
    assert heard.response.completion.token_usage == samples.USAGE


def test_it_serves_several_event_loops_in_turn_and_at_once(loopback):
    model = OpenAIModel("model", base_url=loopback[0])
    with ThreadPoolExecutor(3) as pool:
        assert [str(reply) for reply in pool.map(generate, [model] * 6)] == [samples.TEXT] * 6


@pytest.mark.parametrize("api_key", [None, "mine"])
def test_what_the_environment_holds_for_openai_is_not_sent_to_a_base_url(loopback, monkeypatch, api_key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: Bearer ambient\nX-Gateway-Key: ambient")
    url, seen = loopback
    generate(OpenAIModel("model", base_url=url, api_key=api_key))
    assert "ambient" not in str(seen[0])
    assert seen[0]["authorization"] == f"Bearer {api_key or 'none'}"


def test_without_a_base_url_the_environment_applies(loopback, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", loopback[0])
    monkeypatch.setenv("OPENAI_API_KEY", "ambient")
    generate(OpenAIModel("model"))
    assert loopback[1][0]["authorization"] == "Bearer ambient"


def test_a_reply_that_is_cut_off_is_an_error():
    with pytest.raises(ConnectionError, match="ended before"):
        generate(OpenAIModel("model", client=CHAT.client(Server(CHAT.stream()[:2]), is_async=True)))


def test_a_servers_own_options_are_sent_too():
    server = Server(CHAT.stream())
    client = CHAT.client(server, is_async=True)
    generate(OpenAIModel("model", client=client, extra_body={"top_k": 3}, stream_options=None, tool_choice="auto"))
    assert json.loads(server.requests[0].content).keys() == {"model", "messages", "stream", "top_k"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "OPENAI_API_KEY"),
        ({"base_url": "localhost:8080"}, "must start with http"),
        ({"client": CHAT.client(Server())}, "AsyncOpenAI"),
        ({"client": CHAT.client(Server(), is_async=True), "api_key": "k"}, "either client"),
        ({"api_key": "k", "stream": False}, "stream is not a generation option"),
    ],
)
def test_bad_arguments_are_named(options, message, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with pytest.raises((TypeError, ValueError), match=message):
        OpenAIModel("model", **options)
