"""An estimate covers what a request shows of its bill, and a limit says so where it cannot."""

import uuid
from decimal import Decimal

import pytest

import eventbus as bus
from eventbus import LlmCompletion, LlmModel, Message, Prompt, TokenUsage, llm_span, model_span
from eventbus.listeners import Budget, BudgetExceeded, Price, Quota, RunStats
from tests.ledger import Ledger, Reply
from tests.spend.calls import ESTIMATE, PROMPT
from tests.support import run_program

openai = pytest.importorskip("openai")
QUESTION = {"model": "m", "messages": [{"role": "user", "content": "What is up now?"}], "max_tokens": 100}


@pytest.fixture(params=["budget", "quota"])
def guard_of(request, tmp_path):
    def make(**options):
        if request.param == "budget":
            return Budget(reserve=True, **options)
        return Quota("acme", period=None, store=tmp_path / "quotas.db", **options)

    return make


def reserved_for(block, guard):
    with bus.register_event_listeners([guard], raise_errors=True), block:
        return guard.reserved


def estimate_of(send):
    """The tokens that a request of the real SDK would reserve. It is refused, so nothing is sent."""
    client = openai.OpenAI(base_url="http://127.0.0.1:9/v1", api_key="none")
    budget = Budget(tokens=1, reserve=True)
    with bus.instrument(client), bus.register_event_listeners([budget]), pytest.raises(BudgetExceeded) as refusal:
        send(client)
    return refusal.value.estimate


def test_a_replys_schema_is_input():
    schema = {"name": "answer", "schema": {"description": "x" * 30_000}}
    chat = {"response_format": {"type": "json_schema", "json_schema": schema}}
    assert estimate_of(lambda client: client.chat.completions.create(**QUESTION, **chat)) > 10_100
    text = {"format": {"type": "json_schema", **schema}}
    assert (
        estimate_of(lambda client: client.responses.create(model="m", input="", max_output_tokens=1, text=text)) > 1e4
    )


@pytest.mark.parametrize(
    ("inputs", "least"), [([[7] * 8000] * 20, 160_000), (["word " * 6] * 30_000, 180_000)], ids=["tokens", "texts"]
)
def test_a_large_batch_is_estimated_whole(inputs, least):
    assert least <= reserved_for(model_span("embeddings", "m", inputs), Budget(tokens=10**9, reserve=True)).tokens


def test_a_row_between_two_numbers_is_no_list_of_tokens():
    block = model_span("embeddings", "m", [(17, "x" * 30_000, 3)])
    assert reserved_for(block, Budget(tokens=10**9, reserve=True)).tokens > 10_000


def test_each_image_and_each_prompt_has_its_output():
    assert estimate_of(lambda client: client.images.generate(model="gpt-image-1", prompt="", n=4)) == 4 * 6240 + 4
    several = {"model": "m", "prompt": ["a", "b", "c"], "max_tokens": 1000, "n": 2}
    assert 6000 < estimate_of(lambda client: client.completions.create(**several)) < 6100


def test_a_path_without_its_slash_is_a_call():
    assert estimate_of(lambda client: client.post("chat/completions", body=QUESTION, cast_to=object)) == ESTIMATE


def test_speech_is_estimated_by_its_characters(guard_of):
    pytest.importorskip("genai_prices")
    speech = model_span("speech", LlmModel("tts-1", "openai"), "x" * 1000)
    assert reserved_for(speech, guard_of(cost=1)).cost == Decimal("0.015")


def test_a_deployment_is_estimated_as_the_model_that_last_answered(guard_of):
    deployment, guard = str(uuid.uuid4()), guard_of(cost=1, prices={"real": Price(1, 1)})
    for _ in range(2):
        with bus.register_event_listeners([guard]), llm_span(deployment, [Message("hi")]) as call:
            call.set_result(LlmCompletion("", TokenUsage(1, 1), model_id="real"))

    assert reserved_for(llm_span(deployment, PROMPT), guard).cost == Decimal(ESTIMATE) / 10**6


@pytest.mark.parametrize(("cost", "reserved"), [("0.25", "0.25"), ("0.75", "0.25")])
def test_a_call_that_only_the_provider_prices_is_held_at_the_last_cost_and_locks_nobody_out(guard_of, cost, reserved):
    model, guard = str(uuid.uuid4()), guard_of(cost=1)
    with bus.register_event_listeners([guard]), llm_span(model, Prompt("hi")) as call:
        call.set_result(LlmCompletion("", TokenUsage(1, 1), reported_cost=cost))
    assert reserved_for(llm_span(model, PROMPT), guard).cost == Decimal(reserved)


@pytest.mark.parametrize("reserve_seconds", [600, 0])
def test_an_attempt_that_timed_out_is_a_gap_and_counts_at_its_estimate(guard_of, reserve_seconds, monkeypatch):
    monkeypatch.setattr(openai._base_client, "INITIAL_RETRY_DELAY", 0.001)
    replies = [Reply(delay=60), Reply(status=500), Reply(delay=60), Reply()]
    guard, stats = guard_of(tokens=1000, reserve_seconds=reserve_seconds), RunStats()
    with Ledger(lambda request: guard.reserved and replies.pop(0)) as ledger:
        client = openai.OpenAI(base_url=ledger.url + "/v1", api_key="none", timeout=1, max_retries=3)
        with bus.instrument(client), bus.register_event_listeners([guard, stats]):
            client.chat.completions.create(**QUESTION)

    assert (ledger.calls, stats.llm_calls.total, stats.usage.total_tokens, stats.calls_missing_usage) == (3, 1, 110, 2)
    assert (guard.estimated.tokens, guard.reserved.tokens) == (2 * ESTIMATE, 0)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_that_terminates_its_workers_loses_no_spend(method):
    program = f"""
        import multiprocessing
        import eventbus as bus
        from eventbus.listeners import Quota

        def job(number):
            quota = Quota("acme", tokens=10**6, period=None)
            with bus.register_event_listeners([quota]), bus.llm_span("m", "") as call:
                call.set_result(bus.LlmCompletion("", bus.TokenUsage(1, 2)))

        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(2) as pool:
                pool.map(job, range(8))
            quota = Quota("acme", tokens=10**6, period=None)
            print(quota.spent.tokens, quota.reserved.tokens)
    """
    assert run_program(program) == "24 0"
