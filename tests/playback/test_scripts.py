"""`scripted_models`, and the scope that it shares with playback."""

import asyncio
import concurrent.futures
import itertools
import multiprocessing
import pickle
import threading

import pytest

import eventbus as bus
from eventbus import LlmCompletion, TokenUsage, ToolRequest
from eventbus.listeners import Budget, BudgetExceeded, RunStats
from eventbus.testing import HttpError, PlaybackError, capture_events, scripted_models
from tests.playback.asking import agent, ask, client, embed, httpx, post


@pytest.fixture
def url(ledger):
    yield ledger.url
    assert ledger.requests == []


def test_a_script_answers_in_order_and_keeps_the_prompts(url):
    refunded = []
    script = [ToolRequest("refund", {"order": 7}), lambda prompt: f"Got {prompt.messages[-1]}."]
    with (
        scripted_models(script, usage=TokenUsage(10, 5)) as models,
        bus.register_event_listeners([stats := RunStats()]),
    ):
        assert agent(url, "Refund 7", {"refund": lambda order: refunded.append(order) or 42}) == "Got 42."
    assert (refunded, [len(prompt.messages) for prompt in models.prompts]) == ([7], [1, 3])
    assert (stats.llm_calls.total, stats.usage.total_tokens) == (2, 30)


def test_a_usage_that_the_script_does_not_give_is_unknown(url):
    with scripted_models(["a", LlmCompletion("b", TokenUsage(3, 4), "length")]), capture_events() as events:
        assert [ask(url, "hi"), ask(url, "hi")] == ["a", "b"]
    replies = [end.completion for end in events.of(bus.LlmGenerationResponseEvent)]
    assert [(each.token_usage, each.finish_reason) for each in replies] == [
        (None, "stop"),
        (TokenUsage(3, 4), "length"),
    ]


def test_a_guard_refuses_a_scripted_call_before_it_takes_an_answer(url):
    with scripted_models(["only"]):
        with bus.register_event_listeners([Budget(llm_calls=0)]), pytest.raises(BudgetExceeded):
            ask(url, "hi")
        assert ask(url, "hi") == "only"


def test_an_error_status_and_an_exception_reach_the_client(url):
    with scripted_models([HttpError(429), httpx.ReadTimeout("slow")]):
        assert post(url, "hi").status_code == 429
        with pytest.raises(httpx.ReadTimeout):
            ask(url, "hi")


def test_a_client_that_retries_takes_the_next_item(url):
    openai = pytest.importorskip("openai")
    with scripted_models([HttpError(503), "second"]), openai.OpenAI(base_url=url, api_key="none") as sdk:
        reply = sdk.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": "hi"}])
    assert reply.choices[0].message.content == "second"


@pytest.mark.parametrize("retries", [0, 2])
def test_a_request_with_no_answer_is_refused_through_an_sdk_that_would_wrap_it(url, retries):
    anthropic = pytest.importorskip("anthropic")
    sdk = anthropic.Anthropic(base_url=url, api_key="none", max_retries=retries)
    with pytest.raises(PlaybackError, match="no answer for request 1"), scripted_models([]) as models, sdk:  # noqa: SIM117
        with pytest.raises(PlaybackError):
            sdk.messages.create(model="claude", max_tokens=9, messages=[{"role": "user", "content": "hi"}])
    assert len(models.prompts) == 1


def test_leaving_the_block_raises_what_was_swallowed_or_wrapped(url):
    def wrapping():
        try:
            ask(url, "hi")
        except Exception as error:
            raise ValueError("wrapped") from error

    with pytest.raises(PlaybackError, match="no answer"), scripted_models([]):
        wrapping()


def test_unused_answers_fail_unless_the_script_is_endless_or_the_block_fails(url):
    with pytest.raises(PlaybackError, match="2 answers, and only 1"), scripted_models(["a", "b"]):
        ask(url, "hi")
    with scripted_models(itertools.repeat("a")):
        assert ask(url, "hi") == "a"
    with pytest.raises(KeyError), scripted_models(["a"]):
        raise KeyError


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: scripted_models([{"text": "a"}]), TypeError, "not dict"),
        (lambda: scripted_models(ToolRequest("a")), TypeError, "a script is a list"),
        (lambda: scripted_models([], usage=5), TypeError, "TokenUsage"),
        (lambda: scripted_models([HttpError(200)]), ValueError, "400 to 599"),
    ],
)
def test_a_bad_script_is_refused_at_once(make, error, cause):
    with pytest.raises(error, match=cause), make():
        pytest.fail("the block was entered")


def test_a_failing_function_is_not_taken_for_a_lost_connection(url):
    with pytest.raises(PlaybackError, match="ZeroDivisionError"), scripted_models([lambda prompt: 1 / 0]):
        ask(url, "hi")


def test_a_function_that_calls_a_model_takes_the_next_item_but_not_without_end(url):
    def judge(prompt):
        return ask(url, "Is it polite?") + "!"

    with scripted_models([judge, "Yes"]):
        assert ask(url, "hi") == "Yes!"
    with pytest.raises(PlaybackError, match="without end"), scripted_models(itertools.repeat(judge)):
        ask(url, "hi")
    with pytest.raises(PlaybackError, match="already executing"), scripted_models(map(str, (judge(n) for n in [1]))):
        ask(url, "hi")


def test_an_embedding_is_a_unit_vector_of_its_input_and_takes_no_item(url):
    with scripted_models([]):
        one, other, again = embed(url, "a", "b", "a", dimensions=8)
    assert one == again != other
    assert (len(one), sum(value**2 for value in one)) == (8, pytest.approx(1))


def test_a_paid_call_that_has_no_writer_is_refused(url):
    with pytest.raises(PlaybackError, match="image calls cannot be answered"), scripted_models([]):
        client().post(f"{url}/v1/images/generations", json={"model": "gpt-image-1", "prompt": "a cat"})


def test_other_traffic_passes_and_the_network_is_back_after_the_block(ledger):
    with scripted_models([]):
        assert client().post(f"{ledger.url}/orders", json={"messages": []}).status_code == 404
    assert (ask(ledger.url, "hi"), ledger.calls) == ("It is sunny in Lima.", 1)


def test_the_innermost_block_answers(url):
    with scripted_models(["outer"]):
        with scripted_models(["inner"]):
            assert ask(url, "hi") == "inner"
        assert ask(url, "hi") == "outer"


def test_20_blocks_in_threads_and_in_tasks_do_not_mix(url):
    all_open = threading.Barrier(20)

    def in_thread(number):
        with scripted_models([f"{number}a", f"{number}b"]):
            all_open.wait(60)
            return ask(url, "hi"), ask(url, "hi")

    async def in_task(number):
        with scripted_models([f"{number}a", f"{number}b"]):
            return await asyncio.to_thread(ask, url, "hi"), await asyncio.to_thread(ask, url, "hi")

    async def in_tasks():
        return await asyncio.gather(*map(in_task, range(20)))

    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        expected = [(f"{number}a", f"{number}b") for number in range(20)]
        assert list(pool.map(in_thread, range(20))) == expected == asyncio.run(in_tasks())


def test_a_pools_task_is_answered_and_work_with_no_block_is_refused(url):
    with pytest.raises(PlaybackError, match="inherited no scripted block"), scripted_models(["bound"]):  # noqa: SIM117
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert pool.submit(ask, url, "hi").result() == "bound"
            assert isinstance(pool.submit(bus.detach(ask), url, "hi").exception(), PlaybackError)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pools_worker_is_refused_in_the_block_and_free_after_it(ledger, method):
    with bus.instrument(libraries=["http"]), bus.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        with scripted_models([]):
            assert isinstance(pool.submit(ask, ledger.url, "hi").exception(), PlaybackError)
        assert ledger.requests == []
        assert pool.submit(ask, ledger.url, "hi").result() == "It is sunny in Lima."


def test_the_error_is_a_refusal_that_pickles():
    error = pickle.loads(pickle.dumps(PlaybackError("why")))
    assert isinstance(error, bus.RunStopped) and str(error) == "why"
