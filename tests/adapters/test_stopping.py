"""A call that has started is stopped before its next request, and admits what it does not know."""

import asyncio
import traceback

import httpx2
import pytest
from langchain_core.messages import AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGenerationChunk

from eventbus import (
    CancellationToken,
    EventListener,
    Fanout,
    GenericEventListener,
    LlmGenerationResponseEvent,
    RetryEvent,
    RunCancelled,
    TokenUsage,
)
from eventbus.agent import AgentExecutor
from eventbus.integrations import instrument
from eventbus.integrations.openai import OpenAIModel
from eventbus.listeners import Budget, BudgetExceeded, Price
from tests.adapters.langchain_samples import COUNTS, Scripted, chat_model, tree
from tests.adapters.sdk_marks import each_api, each_mode
from tests.adapters.sdk_samples import (
    CHAT,
    DONE,
    MESSAGES,
    USAGE,
    Server,
    chat_chunk,
    listening,
    respond,
    result,
    sse,
)

BUSY = respond({}, 500, retry_after_ms="1")
PROMPTS = [[HumanMessage("hi")]] * 3


@pytest.fixture(autouse=True)
def instrumented():
    with instrument():
        yield


def cancelling_at_retry():
    token = CancellationToken()
    return Fanout([token, GenericEventListener(RetryEvent, lambda event: token.cancel())])


def cancelling(token, reply):
    def answer():
        token.cancel()
        return reply()

    return answer


async def create(api, server, is_async, **options):
    return await result(api.create(api.client(server, is_async, max_retries=5, **options)))


@each_api
@each_mode
def test_a_token_cancelled_during_the_wait_stops_the_retry(api, is_async):
    server = Server(BUSY)
    with listening(cancelling_at_retry()) as heard, pytest.raises(RunCancelled):
        asyncio.run(create(api, server, is_async))
    assert (len(server.requests), heard.response.outcome, heard.response.refused) == (1, "cancelled", False)


def unreachable():
    raise httpx2.ConnectError("no route to secret-host")


@each_api
@each_mode
@pytest.mark.parametrize("failure", [BUSY, unreachable], ids=["status", "connection"])
def test_a_token_cancelled_during_an_attempt_spares_the_wait(api, is_async, failure):
    server = Server(cancelling(token := CancellationToken(), failure))
    with listening(token) as heard, pytest.raises(RunCancelled) as caught:
        asyncio.run(create(api, server, is_async, base_url="http://127.0.0.1:9/secret-path"))
    assert (len(server.requests), heard.of(RetryEvent), heard.response.outcome) == (1, [], "cancelled")
    assert "secret-" not in "".join(traceback.format_exception(caught.value, limit=0))


def run_agent(server):
    return asyncio.run(AgentExecutor(OpenAIModel("model", client=CHAT.client(server, True, max_retries=5))).run("hi"))


@pytest.mark.parametrize("ask", [run_agent, lambda server: chat_model(server).invoke("hi")], ids=["agent", "langchain"])
def test_retries_stop_in_a_span_that_is_not_the_sdks(ask):
    server = Server(BUSY)
    with listening(cancelling_at_retry()) as heard, pytest.raises(RunCancelled):
        ask(server)
    assert (len(server.requests), heard.response.outcome) == (1, "cancelled")


def test_a_guard_that_breaks_when_asked_does_not_break_the_agent():
    class Broken(EventListener):
        def __call__(self, event):
            pass

        def raise_if_stopped(self):
            raise KeyError

    with listening(Broken()) as heard:
        run_agent(Server(BUSY, CHAT.stream(calls_tool=False)))
    assert heard.response.outcome == "ok"


def test_a_token_stops_the_rest_of_a_generate():
    server = Server(cancelling(token := CancellationToken(), respond(CHAT.body())))
    with listening(token) as heard, pytest.raises(RunCancelled):
        chat_model(server).generate(PROMPTS)
    assert (len(server.requests), tree(heard)) == (1, ["model"] * 3)
    assert [event.completion.token_usage for event in heard.of(LlmGenerationResponseEvent)].count(USAGE) == 1


@pytest.mark.filterwarnings("ignore:Unexpected type for token usage")
def test_a_token_limit_sees_a_generate_at_its_end_and_a_batch_call_by_call():
    model = chat_model(server := Server(CHAT.body()))
    with listening(budget := Budget(tokens=1)):
        model.generate(PROMPTS)
    assert (len(server.requests), budget.spent.usage.total_tokens) == (3, 3 * USAGE.total_tokens)
    with listening(Budget(tokens=1)), pytest.raises(BudgetExceeded):
        model.batch(PROMPTS, {"max_concurrency": 1})
    assert len(server.requests) == 4


def read_and_close(api, pieces, count):
    with api.create(api.client(Server(pieces)), stream=True) as stream:
        for _ in range(count):
            next(stream)


def test_a_stream_closed_early_has_no_output_count_and_no_price():
    with listening(budget := Budget(tokens=999, prices={"model": Price(1, 1)})):
        read_and_close(MESSAGES, MESSAGES.stream(), MESSAGES.to_first_word)
    spent = budget.spent
    assert (spent.usage, spent.cost) == (TokenUsage(23, None, 12, 8), None)
    assert (spent.calls_missing_usage, spent.calls_missing_price) == (1, 1)
    assert budget.estimated.tokens > 0


def test_a_stream_closed_after_its_final_counts_keeps_them():
    with listening() as heard:
        read_and_close(MESSAGES, MESSAGES.stream(), len(MESSAGES.stream()) - 1)
    assert heard.response.completion.token_usage == USAGE


@pytest.mark.parametrize(("is_closed_early", "output"), [(True, None), (False, 1)])
def test_running_counts_in_a_chat_stream_hold_only_at_its_end(is_closed_early, output):
    chunk = {**chat_chunk({"content": "Hi"}), "usage": {"prompt_tokens": 5, "completion_tokens": 1}}
    with listening() as heard, CHAT.create(CHAT.client(Server(sse([chunk], DONE))), stream=True) as stream:
        next(stream) if is_closed_early else list(stream)
    assert heard.response.completion.token_usage == TokenUsage(5, output)


def test_running_counts_in_a_langchain_stream_hold_only_at_its_end():
    class Counting(Scripted):
        def _stream(self, *args, **options):
            yield ChatGenerationChunk(message=AIMessageChunk("Hi", usage_metadata=COUNTS))
            raise ConnectionError

    with listening() as heard, pytest.raises(ConnectionError):
        list(Counting().stream("hi"))
    assert heard.response.completion.token_usage == TokenUsage(7, None, 2)
