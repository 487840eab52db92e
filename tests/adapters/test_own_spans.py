"""An observed request inside the user's own model span counts once."""

import openai
import pytest

from eventbus import LlmCompletion, TokenUsage, instrument, llm_span, register_event_listeners, traced
from eventbus.listeners import RunStats
from tests.adapters.sdk_samples import APIS, QUESTION, USAGE, WORDS, Server, listening

every_api = pytest.mark.parametrize("api", APIS.values(), ids=APIS)


@pytest.fixture(autouse=True)
def instrumented():
    with instrument():
        yield


@every_api
def test_the_same_usage_set_by_hand_is_not_added(api):
    with listening(stats := RunStats()), llm_span("model", QUESTION) as call:
        api.create(api.client(Server(api.body())))
        call.set_result(LlmCompletion("", USAGE))
    assert (stats.llm_calls.total, stats.usage) == (1, USAGE)


@every_api
def test_a_stream_that_a_traced_function_returns_counts_once(api):
    ask = traced(kind="llm")(lambda: api.create(api.client(Server(api.stream())), stream=True))
    with listening(stats := RunStats()) as heard:
        list(ask())
    assert (stats.llm_calls.total, stats.usage, stats.calls_missing_usage, heard.chunks) == (1, USAGE, 0, WORDS)


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_real_models_call_counts_once(llm_url, is_inside):
    client = openai.OpenAI(base_url=f"{llm_url}/v1", api_key="unused")
    with register_event_listeners([stats := RunStats()]):
        own = llm_span("smollm2", QUESTION).start() if is_inside else None
        if own:
            own.make_current()
        usage = client.chat.completions.create(model="smollm2", messages=QUESTION, max_tokens=4).usage
        if own:
            own.set_result(LlmCompletion("", TokenUsage(usage.prompt_tokens, usage.completion_tokens)))
            own.end()
    assert (stats.llm_calls.total, stats.usage.total_tokens) == (1, usage.total_tokens)
