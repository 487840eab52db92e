"""The shortest program is held to its limit. Each call costs $0.0125, so $0.05 pays for four."""

import asyncio
import contextlib
import functools
import uuid
from decimal import Decimal

import pytest

import eventbus as bus
from eventbus.listeners import Budget, BudgetExceeded, Quota, RunStats
from tests.ledger import Ledger, Reply

openai = pytest.importorskip("openai")
QUESTION = {
    "model": "gpt-4o",
    "messages": [{"role": "user", "content": "What is the weather like in Lima today? " * 100}],
}
REPLY = functools.partial(Reply, "The weather's sunny " * 200, input_tokens=1000, output_tokens=1000)


@pytest.fixture
def ledger():
    with Ledger(lambda request: REPLY()) as ledger, bus.instrument():
        yield ledger


@pytest.fixture
def create(ledger):
    with openai.OpenAI(base_url=ledger.url + "/v1", api_key="none") as client:
        yield lambda **options: client.chat.completions.create(**QUESTION | options)


@pytest.fixture(params=["budget", "quota"])
def five_cents(request, tmp_path):
    """A quota reserves, so its calls cap their output, which makes their estimates fit."""
    if request.param == "budget":
        return Budget(cost=0.05), {}
    return Quota("acme", cost=0.055, store=tmp_path / "q.db"), {"max_tokens": 1000}


def try_often(guard, call):
    with bus.register_event_listeners([guard, stats := RunStats()]):
        for _ in range(12):
            with contextlib.suppress(BudgetExceeded):
                call()
    return stats


def gather(ledger, *guards, **options):
    async def main():
        async with openai.AsyncOpenAI(base_url=ledger.url + "/v1", api_key="none") as client:
            calls = [client.chat.completions.create(**QUESTION | options) for _ in range(50)]
            return await asyncio.gather(*calls, return_exceptions=True)

    with bus.register_event_listeners(guards):
        return [result for result in asyncio.run(main()) if isinstance(result, BaseException)]


def test_streams_that_report_no_usage(ledger, create, five_cents):
    guard, options = five_cents
    stats = try_often(guard, lambda: list(create(stream=True, **options)))
    assert (ledger.calls, stats.calls_missing_usage, stats.cost, stats.is_whole) == (4, 4, None, False)


def test_streams_that_are_left_before_their_end(ledger, create, five_cents):
    def leave_early():
        with create(stream=True, stream_options={"include_usage": True}, **five_cents[1]) as stream:
            for _ in zip(range(597), stream, strict=False):
                pass

    stats = try_often(five_cents[0], leave_early)
    assert ledger.calls == stats.calls_missing_usage in (4, 5)  # each estimate lacks the few chunks that were not heard


def test_a_model_with_no_price(ledger, create, five_cents):
    try_often(five_cents[0], lambda: create(model="home-made"))
    assert ledger.calls == 1


def test_a_gateway_that_reports_a_cost_of_zero(ledger, create, five_cents):
    usage = {"prompt_tokens": 1000, "completion_tokens": 1000, "total_tokens": 2000, "cost": 0}
    choices = [{"index": 0, "message": {"role": "assistant", "content": "Sunny."}, "finish_reason": "stop"}]
    ledger.script = lambda request: Reply(raw={"id": "c", "model": "gpt-4o", "choices": choices, "usage": usage})
    stats = try_often(five_cents[0], lambda: create(**five_cents[1]))
    assert (len(ledger.requests), stats.cost) == (4, Decimal("0.05"))


def test_a_fan_out(ledger, five_cents):
    refusals = gather(ledger, five_cents[0], **five_cents[1])
    assert ledger.calls == 50 - len(refusals) in (4, 5)
    assert all(isinstance(each, BudgetExceeded) and not each.temporary for each in refusals)


def test_a_fan_out_over_threads(ledger, create, five_cents):
    with bus.register_event_listeners([five_cents[0]]), bus.ThreadPoolExecutor(20) as pool:
        jobs = [pool.submit(create, **five_cents[1]) for _ in range(50)]
    assert ledger.calls == sum(job.exception() is None for job in jobs) in (4, 5)


def test_a_fan_out_that_fits_is_sent_whole(ledger, tmp_path):
    quota, budget = Quota("acme", cost=1, store=tmp_path / "q.db"), Budget(cost="0.7")
    assert gather(ledger, budget, quota) == []
    assert (ledger.calls, quota.spent.cost, budget.spent.cost) == (50, Decimal("0.625"), Decimal("0.625"))


@pytest.mark.parametrize(("answers", "sent"), [(None, [1]), ("gpt-4o", [4, 5])], ids=["no price", "a deployment"])
def test_a_fan_out_to_a_name_with_no_price(ledger, five_cents, answers, sent):
    ledger.script = lambda request: REPLY(model=answers)
    gather(ledger, five_cents[0], model=str(uuid.uuid4()), **five_cents[1])
    assert ledger.calls in sent


def test_a_fan_out_through_langchain(ledger):
    chat = pytest.importorskip("langchain_openai").ChatOpenAI(model="gpt-4o", base_url=f"{ledger.url}/v1", api_key="no")
    with bus.instrument(), bus.register_event_listeners([Budget(cost=0.05)]), pytest.raises(BudgetExceeded):
        asyncio.run(chat.abatch(["Is it sunny?"] * 20))
    assert ledger.calls in (4, 5)


@pytest.mark.parametrize(("each_reply", "ran"), [(1, 3), (2, 2)])
def test_tools_that_a_hand_written_loop_runs(ledger, create, each_reply, ran):
    ledger.script = lambda request: Reply(tool_calls=[("search", {"page": n}) for n in range(each_reply)])
    messages, tools = [{"role": "user", "content": "Search."}], [{"type": "function", "function": {"name": "search"}}]
    with bus.register_event_listeners([budget := Budget(tool_calls=3)]), pytest.raises(BudgetExceeded) as refusal:
        for _ in range(10):
            reply = create(messages=messages, tools=tools).choices[0].message
            messages.append(reply.model_dump(exclude_none=True))
            messages += [{"role": "tool", "tool_call_id": call.id, "content": "none"} for call in reply.tool_calls]
    assert sum(message["role"] == "tool" for message in messages) == budget.spent.tool_calls.total == ran
    assert (refusal.value.limit, budget.tripped, budget.spent.calls_missing_usage) == ("tool_calls", True, 0)
