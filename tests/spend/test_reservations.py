"""What holds for a reserving budget holds for a quota, on each store."""

import asyncio
import contextlib
import pickle
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import eventbus as bus
from eventbus import TokenUsage, register_event_listeners
from eventbus.listeners import Budget, BudgetExceeded, CostListener, Quota, QuotaExceeded, RunStats
from tests.ledger import Ledger, Reply
from tests.spend.calls import ESTIMATE, PRICES, PROMPT, USAGE, Rejected, begin, call, finish


@pytest.fixture(params=["budget", "sqlite", "redis"])
def limit(request, tmp_path):
    """Makes a guard and registers it."""
    with contextlib.ExitStack() as blocks:

        def make(reserve=True, **options):
            if request.param == "budget":
                guard = Budget(reserve=reserve, prices=PRICES, **options)
            else:
                is_file = request.param == "sqlite"
                store = tmp_path / "quotas.db" if is_file else request.getfixturevalue("redis_server").client()
                guard = Quota("acme", period=None, store=store, reserve=reserve, prices=PRICES, **options)
            blocks.enter_context(register_event_listeners([guard], raise_errors=True))
            return guard

        yield make


def tokens(guard):
    spent = guard.spent.usage.input_tokens if isinstance(guard, Budget) else guard.spent.tokens
    if isinstance(guard, Budget):
        spent = (spent or 0) + (guard.spent.usage.output_tokens or 0)
    return spent, guard.estimated.tokens, guard.reserved.tokens


def test_the_callers_own_calls_in_flight_refuse_it_at_once_and_only_for_now(limit):
    guard = limit(tokens=250)
    first, second = begin(), begin()
    with pytest.raises(BudgetExceeded, match="while other calls are in flight") as refusal:
        begin()
    assert (refusal.value.temporary, refusal.value.estimate, guard.tripped) == (True, ESTIMATE, False)
    assert tokens(guard) == (0, 0, 2 * ESTIMATE)
    finish(first, TokenUsage(10, 1))
    finish(second, TokenUsage(10, 1))
    call()
    call()
    with pytest.raises(BudgetExceeded, match="no room for this call's estimate of 113: 242 spent") as refusal:
        begin()
    assert (refusal.value.temporary, guard.tripped, tokens(guard)) == (False, isinstance(guard, Budget), (242, 0, 0))


def test_a_cost_limit_reserves_too(limit):
    guard = limit(cost="0.0003")
    first = begin()
    with pytest.raises(BudgetExceeded) as refusal:
        begin()
    assert (
        (refusal.value.limit, refusal.value.estimate)
        == ("cost", Decimal("0.000193081"))
        == ("cost", guard.reserved.cost)
    )
    finish(first)
    assert guard.spent.cost == Decimal("0.00019267")


def test_an_estimate_past_the_whole_limit_says_so(limit):
    limit(tokens=1000)
    with pytest.raises(BudgetExceeded, match="estimate of 4,105 is larger than the whole"):
        begin("hi")


def test_a_call_that_may_have_been_billed_is_settled_at_its_estimate(limit):
    guard = limit(tokens=300)
    begin().end(GeneratorExit())
    partial = begin()
    partial.set_result(bus.LlmCompletion("", TokenUsage(10)))
    partial.end(TimeoutError())
    assert tokens(guard) == (10, 2 * ESTIMATE - 10, 0)
    with pytest.raises(BudgetExceeded) as refusal:
        begin()
    assert (refusal.value.temporary, refusal.value.spent) == (False, 2 * ESTIMATE)


@pytest.mark.parametrize("reserve", [True, False])
def test_a_stream_that_is_left_counts_its_input_and_the_output_that_was_heard(limit, reserve):
    guard, stream = limit(tokens=1000, reserve=reserve), begin()
    stream.add_chunk("four" * 20)
    stream.end(GeneratorExit())
    assert (tokens(guard), guard.estimated.cost) == ((0, 10 + 20, 0), Decimal("0.00003963"))


def test_a_replayed_call_is_free_and_passes_a_spent_limit(limit):
    def replay(*, is_known_at_its_start):
        fields = {"llm": "m", "span": bus.Span("m"), "owns_span": True}
        bus.record_event(bus.LlmGenerationRequestEvent(prompt=PROMPT, replayed=is_known_at_its_start, **fields))
        bus.record_event(
            bus.LlmGenerationResponseEvent(completion=bus.LlmCompletion("", USAGE), replayed=True, **fields)
        )

    guard, stats, bills = limit(llm_calls=1, cost=1), RunStats(prices=PRICES), []
    with register_event_listeners([stats, CostListener(bills.append)]):
        replay(is_known_at_its_start=None)
        call()
        with pytest.raises(BudgetExceeded):
            call()
        replay(is_known_at_its_start=True)
    assert (tokens(guard), len(bills), str(stats.llm_calls)) == ((110, 0, 0), 1, "1, and 1 refused, and 2 replayed")
    assert (stats.usage, stats.cost, stats.messages_sent, stats.is_whole) == (USAGE, guard.spent.cost, 1, True)


def test_a_limit_or_a_total_in_two_blocks_counts_each_event_once(limit):
    guard, stats = limit(tokens=1000, llm_calls=2), RunStats()
    with register_event_listeners([stats]), register_event_listeners([guard, bus.Fanout([stats])]):
        call(), call()
    assert (tokens(guard), stats.llm_calls.total, stats.usage.total_tokens) == ((220, 0, 0), 2, 220)


@pytest.mark.parametrize("error", [Rejected(), ConnectionRefusedError()])
def test_a_rejected_call_gives_its_reservation_back(limit, error):
    guard = limit(tokens=ESTIMATE)
    begin().end(error)
    assert tokens(guard) == (0, 0, 0)


def test_a_call_that_another_guard_refuses_gives_it_back_too(limit):
    guard = limit(tokens=ESTIMATE, llm_calls=1)
    with register_event_listeners([Budget(llm_calls=0)]), pytest.raises(BudgetExceeded):
        begin()
    call()
    assert tokens(guard) == (110, 0, 0)


def test_an_expired_reservation_is_an_estimate_until_its_end_comes(limit):
    guard = limit(tokens=1000, reserve_seconds=0)
    slow = begin()
    assert tokens(guard) == (0, ESTIMATE, 0)
    finish(slow)
    assert tokens(guard) == (110, 0, 0)


@pytest.mark.parametrize("is_between_blocks", [False, True])
def test_a_request_inside_a_model_span_is_estimated_afresh(limit, is_between_blocks):
    guard = limit(tokens=5000, llm_calls=1)
    with bus.llm_span("m", "hi"), register_event_listeners([print]) if is_between_blocks else contextlib.nullcontext():
        assert tokens(guard) == (0, 0, 4105)
        request = bus.llm_span("m", PROMPT).as_request().start()
        assert tokens(guard) == (0, 0, ESTIMATE)
        finish(request)
    assert tokens(guard) == (110, 0, 0)
    with pytest.raises(BudgetExceeded, match=r"llm_calls .* 1 spent"):
        begin()


def test_a_request_that_outgrows_the_span_that_it_joins_is_refused(limit):
    guard, stats = limit(tokens=500), RunStats()
    with register_event_listeners([stats]), pytest.raises(BudgetExceeded), bus.llm_span("m", PROMPT):
        bus.llm_span("m", "no cap").as_request().start()
    assert (tokens(guard), stats.llm_calls.total, stats.llm_calls.refused) == ((0, 0, 0), 0, 1)


def test_usage_that_comes_late_replaces_the_estimate(limit):
    guard = limit(tokens=1000)
    with bus.llm_span("m", PROMPT):
        stream = bus.llm_span("m", PROMPT).as_request().start()
    assert tokens(guard) == (0, ESTIMATE, 0)
    finish(stream)
    assert tokens(guard) == (110, 0, 0)


def test_a_start_by_hand_reserves_nothing_and_its_end_is_spend(limit):
    guard = limit(tokens=100)
    bus.record_event(bus.LlmGenerationRequestEvent(llm="m", prompt="hi"))
    assert tokens(guard) == (0, 0, 0)
    bus.record_event(bus.LlmGenerationResponseEvent(llm="m", completion=bus.LlmCompletion("", USAGE)))
    with pytest.raises(BudgetExceeded, match="is reached: 110 spent"):
        bus.record_event(bus.LlmGenerationRequestEvent(llm="m", prompt="hi"))


def test_embeddings_and_charges_count_but_are_no_llm_calls(limit):
    guard = limit(cost=1, llm_calls=0)
    with bus.model_span("embeddings", "m", ["a" * 30]) as block:
        assert tokens(guard) == (0, 0, 14)
        block.set_result(TokenUsage(8))
    bus.record_event(bus.ChargeEvent(name="search", cost=1))
    with pytest.raises(BudgetExceeded, match="cost"):
        bus.model_span("embeddings", "m", "a").start()
    with bus.model_span("image", "m", already_spent=True) as block:
        block.set_result(TokenUsage(1, 1))
    assert tokens(guard) == (10, 0, 0)


def test_the_users_estimate_is_used_and_a_broken_one_does_not_lift_the_limit(limit, failures):
    guard = limit(tokens=1000, reserve=lambda start: TokenUsage(7) if start.max_output_tokens else 1 / 0)
    begin()
    assert tokens(guard) == (0, 0, 7)
    with pytest.raises(BudgetExceeded, match="4,105"):
        begin("hi")
    assert [type(error) for error in failures] == [ZeroDivisionError]


def test_the_estimate_survives_masking():
    with register_event_listeners([(heard := []).append]):
        begin()
    budget = Budget(tokens=1000, reserve=True)
    budget(bus.from_tracing_info(heard[0].to_tracing_info()))
    assert budget.reserved.tokens == ESTIMATE


ASK = {"model": "m", "messages": [{"role": "user", "content": "What is up now?"}], "max_tokens": 100}


def as_threads(work):
    with bus.ThreadPoolExecutor(200) as pool:
        return [job.exception() for job in [pool.submit(work) for _ in range(200)]]


def as_tasks(work):
    async def main():
        return await asyncio.gather(*(work() for _ in range(200)), return_exceptions=True)

    return asyncio.run(main())


def chat_model(url):
    chat = pytest.importorskip("langchain_openai").ChatOpenAI
    return chat(model="m", base_url=f"{url}/v1", api_key="none", max_tokens=100)


def fan_out(how, url):
    if how == "LangChain's batch":
        return chat_model(url).batch(["What is up now?"] * 200, {"max_concurrency": 50}, return_exceptions=True)
    library, way = how.split()
    sdk = pytest.importorskip(library)
    client_class = getattr(sdk, ("Async" if way == "tasks" else "") + {"openai": "OpenAI"}.get(library, "Anthropic"))
    client = client_class(base_url=url + ("/v1" if library == "openai" else ""), api_key="none")
    create = (client.chat.completions if library == "openai" else client.messages).create
    return (as_tasks if way == "tasks" else as_threads)(lambda: create(**ASK))


@pytest.mark.parametrize("how", ["openai tasks", "anthropic threads", "LangChain's batch"])
def test_200_parallel_calls_stay_within_the_limit_and_use_most_of_it(how):
    budget = Budget(tokens=1000, reserve=True)
    with Ledger(lambda request: Reply(delay=0.05)) as ledger, bus.instrument(), register_event_listeners([budget]):
        results = fan_out(how, ledger.url)
    assert 800 <= ledger.input_tokens + ledger.output_tokens == budget.spent.usage.total_tokens <= 1000
    assert sum(isinstance(result, BudgetExceeded) for result in results) == 200 - ledger.calls


def test_langchains_generate_stays_within_the_limit():
    budget = Budget(tokens=1000, reserve=True)
    with Ledger() as ledger, bus.instrument(), register_event_listeners([budget]), pytest.raises(BudgetExceeded):
        chat_model(ledger.url).generate([[pytest.importorskip("langchain_core.messages").HumanMessage("hi")]] * 200)
    assert (ledger.calls, budget.reserved.tokens, budget.estimated.tokens) == (0, 0, 0)


REFUSALS = [
    BudgetExceeded("tokens", 10, 11),
    BudgetExceeded("cost", Decimal(1), Decimal("0.5"), True, Decimal("0.25")),
    QuotaExceeded("cost", Decimal(1), Decimal("0.5"), True, Decimal("0.25"), "a:b", datetime(2030, 1, 1, tzinfo=UTC)),
]


def through_celery(error):
    backend = pytest.importorskip("celery").Celery(backend="cache+memory://", set_as_current=False).backend
    return backend.exception_to_python(backend.decode(backend.encode(backend.prepare_exception(error))))


@pytest.mark.parametrize("refusal", REFUSALS, ids=str)
@pytest.mark.parametrize("carry", [lambda error: pickle.loads(pickle.dumps(error)), through_celery])
def test_every_field_of_a_refusal_survives_the_way_to_another_process(refusal, carry):
    arrived = carry(refusal)
    assert (type(arrived), vars(arrived), str(arrived)) == (type(refusal), vars(refusal), str(refusal))
