"""With both adapters on, one real request is one response event with usage."""

import asyncio
import json

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool

from eventbus import LlmGenerationResponseEvent, RetryEvent, TokenUsage
from eventbus.integrations import instrument
from eventbus.listeners import Budget, BudgetExceeded
from tests.adapters import sdk_samples as samples
from tests.adapters.langchain_samples import Scripted, chat_model, tree
from tests.adapters.sdk_samples import CHAT, MESSAGES, RESPONSES, USAGE, Server, listening, read_all, respond

RUNS = {
    "invoke": lambda model: model.invoke("hi"),
    "ainvoke": lambda model: asyncio.run(model.ainvoke("hi")),
    "stream": lambda model: list(model.stream("hi")),
    "astream": lambda model: asyncio.run(read_all(model.astream("hi"))),
    "batch": lambda model: model.batch(["hi"] * 3),
    "abatch": lambda model: asyncio.run(model.abatch(["hi"] * 3)),
    "generate": lambda model: model.generate([[HumanMessage("hi")]] * 3),
    "agenerate": lambda model: asyncio.run(model.agenerate([[HumanMessage("hi")]] * 3)),
}


@pytest.fixture(autouse=True)
def instrumented():
    with instrument():
        yield


def usages(heard):
    return [event.completion.token_usage for event in heard.of(LlmGenerationResponseEvent)]


def ask_anthropic():
    return MESSAGES.create(MESSAGES.client(Server(MESSAGES.body()))).content[0].text


@pytest.mark.filterwarnings("ignore:Unexpected type for token usage")
@pytest.mark.parametrize("how", RUNS)
@pytest.mark.parametrize("api", [CHAT, RESPONSES], ids=["chat", "responses"])
def test_each_request_counts_once(how, api):
    server = Server(api.stream() if "stream" in how else api.body())
    model = chat_model(server, use_responses_api=api is RESPONSES)
    requests = 3 if "batch" in how or "generate" in how else 1
    with listening(Budget(llm_calls=requests)) as heard:
        RUNS[how](model)
        assert usages(heard) == [USAGE] * requests
        assert heard.chunks == (samples.WORDS if "stream" in how else [])
        with pytest.raises(BudgetExceeded):
            model.invoke("one too many")
    assert len(server.requests) == requests


def test_the_sdks_retries_land_in_langchains_span():
    with listening() as heard:
        chat_model(Server(respond({}, 429, retry_after_ms="1"), CHAT.body())).invoke("hi")
    assert [(event.attempt, event.span) for event in heard.of(RetryEvent)] == [(1, heard.response.span)]


def test_an_sdk_call_in_a_tool_is_a_span_under_it():
    @tool
    def ask() -> str:
        """Ask another model."""
        return ask_anthropic()

    with listening() as heard:
        ask.invoke({})
        asyncio.run(ask.ainvoke({}))
    assert (tree(heard), usages(heard)) == (["ask", "ask", "ask/model", "ask/model"], [USAGE] * 2)


def test_a_request_by_a_streams_consumer_is_its_own():
    with listening() as heard:
        stream = Scripted().stream("hi")
        next(stream)
        ask_anthropic()
        list(stream)
    assert tree(heard) == ["model", "scripted-1"]


def test_a_model_that_sends_two_requests_counts_both():
    with listening() as heard:
        Scripted(reply=lambda messages: AIMessage(ask_anthropic() + ask_anthropic())).invoke("hi")
    assert usages(heard) == [USAGE] * 2


def test_a_model_that_wraps_another_adds_no_tokens():
    with listening() as heard:
        Scripted(reply=chat_model(Server(CHAT.body())).invoke).invoke("hi")
    assert usages(heard) == [USAGE, TokenUsage(0, 0)]


def test_a_reply_from_langchains_cache_uses_no_tokens():
    model = chat_model(Server(CHAT.body()), cache=InMemoryCache())
    with listening() as heard:
        model.invoke("hi")
        model.invoke("hi")
        ask_anthropic()
    assert usages(heard) == [USAGE, TokenUsage(0, 0), USAGE]


def test_requests_in_and_after_a_failed_batch_are_not_lost():
    with listening() as heard:
        try:
            RUNS["generate"](chat_model(Server(CHAT.body(), respond({}, 400))))
        except CHAT.sdk.BadRequestError:
            ask_anthropic()
    assert usages(heard).count(USAGE) == 2


def test_the_request_is_the_same_as_without_listeners():
    server = Server(CHAT.body())
    chat_model(server).invoke("hi")
    with listening():
        chat_model(server).invoke("hi")
    assert json.loads(server.requests[0].content) == json.loads(server.requests[1].content)
