"""`ask_for_usage`, `outside_blocks`, and the warning of a limit that guards nothing."""

import asyncio
import concurrent.futures
import contextlib
import json

import pytest

import eventbus as bus
from eventbus.adapters import refusal_in
from eventbus.listeners import Budget, BudgetExceeded
from tests.adapters.driver import all_drivers
from tests.adapters.run import Run
from tests.ledger import Reply
from tests.support import run_program
from tests.wire.canned import ASK, ASK_STREAM, CHAT, Response, scripted
from tests.wire.readers import for_each_library, for_each_reader, httpx_streamed, httpx_whole, read

WITHOUT_USAGE = ASK | {"stream": True}


@pytest.fixture
def asking():
    with bus.instrument(libraries="all", ask_for_usage=True):
        yield


@for_each_reader
@pytest.mark.parametrize("is_chunked", [True, False])
def test_a_stream_is_asked_for_usage_and_the_application_sees_no_more(reader, canned, asking, is_chunked):
    sent = scripted(ASK_STREAM)
    content = b"".join(sent.pieces)
    canned.responses = [
        Response([content[at : at + 7] for at in range(0, len(content), 7)], sent.headers, 200, is_chunked)
    ]
    with Run().listening() as run:
        assert read(reader, canned.url + CHAT, WITHOUT_USAGE) == b"".join([*sent.pieces[:-2], sent.pieces[-1]])

    assert (json.loads(canned.bodies[0]), run.totals) == (ASK_STREAM, (1, 10, 100))


def test_a_very_long_event_is_passed_on_as_it_comes(asking):
    httpx, sent = pytest.importorskip("httpx"), scripted(ASK_STREAM, Reply("a" * 2**21))
    content, given = b"".join(sent.pieces), []

    def pieces():
        for at in range(0, len(content), 2**16):
            given.append(at)
            yield content[at : at + 2**16]

    client = httpx.Client(
        transport=httpx.MockTransport(lambda _: httpx.Response(200, headers=sent.headers, content=pieces()))
    )
    with Run().listening() as run, client.stream("POST", f"http://127.0.0.1{CHAT}", json=WITHOUT_USAGE) as response:
        got = [(len(given), piece) for piece in response.iter_bytes()]

    assert b"".join(piece for _, piece in got) == b"".join([*sent.pieces[:-2], sent.pieces[-1]])
    assert (got[1][0] < 5, run.totals) == (True, (1, 10, 100))


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (ASK, {}),
        (ASK_STREAM, {}),
        (WITHOUT_USAGE | {"stream_options": {"include_usage": False}}, {}),
        (WITHOUT_USAGE, {"X-Amz-Date": "1"}),
        (WITHOUT_USAGE, {"Signature": "1"}),
    ],
)
def test_a_request_that_has_chosen_or_is_signed_is_left_alone(ledger, asking, body, headers):
    with Run().listening():
        response = pytest.importorskip("httpx").post(ledger.url + CHAT, json=body, headers=headers, timeout=60)

    assert ledger.requests[0].body == response.request.content
    assert (b"prompt_tokens" in response.content) == (body in (ASK, ASK_STREAM))


def test_without_the_option_such_a_stream_is_a_gap(ledger, wire):
    with Run().listening() as run:
        read(httpx_streamed, ledger.url + CHAT, WITHOUT_USAGE)

    assert (ledger.requests[0].json, run.stats.calls_missing_usage) == (WITHOUT_USAGE, 1)


@pytest.mark.parametrize("libraries", [["http"], ["openai"], "all"])
@pytest.mark.parametrize("ask_for_usage", [False, True])
@pytest.mark.filterwarnings("ignore::DeprecationWarning:inspect")  # LlamaIndex inspects its own pydantic models
def test_a_token_budget_stops_a_llama_index_agent_with_or_without_usage(ledger, libraries, ask_for_usage):
    llms = pytest.importorskip("llama_index.llms.openai")
    from llama_index.core.agent.workflow import FunctionAgent

    def lookup(city: str) -> str:
        """Look up the weather."""
        return "sunny"

    async def run_agent():
        llm = llms.OpenAI("gpt-4o", api_base=f"{ledger.url}/v1", api_key="none", max_retries=0)
        return str(await FunctionAgent(llm=llm, tools=[lookup]).run("Weather?"))

    ledger.script = lambda request: Reply(tool_calls=[("lookup", {"city": "Lima"})] * (len(request.tool_results) < 4))
    with (
        bus.instrument(libraries=libraries, ask_for_usage=ask_for_usage),
        Run().listening(Budget(tokens=200)) as run,
        pytest.raises(Exception) as raised,
    ):
        asyncio.run(run_agent())

    assert isinstance(refusal_in(raised.value), BudgetExceeded)
    if ask_for_usage:
        assert run.totals == ledger.totals == (2, 20, 200)
    else:
        assert run.stats.calls_missing_usage == ledger.calls < 5


@pytest.mark.parametrize(
    "name",
    "plain.Httpx plain.Requests plain.Aiohttp bedrock.Converse bedrock.AsyncInvoke openai.Chat".split(),
)
def test_a_call_that_no_block_hears_is_refused_and_not_sent(ledger, name):
    for module in all_drivers()[name].needs:
        pytest.importorskip(module)
    with (
        contextlib.closing(all_drivers()[name]()) as driver,
        bus.instrument(libraries="all", outside_blocks="refuse"),
        Run().listening() as run,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        with pytest.raises(bus.RunStopped, match=r"no block hears the model call at .*\.py:\d+"):
            pool.submit(bus.detach(driver.tell), ledger.url).result()
        assert ledger.requests == []
        pool.submit(driver.tell, ledger.url).result()

    assert run.totals == ledger.totals == (1, 10, 100)


@for_each_library
def test_other_traffic_passes_outside_blocks(reader, canned):
    canned.responses = [Response([b"sent"])]
    with bus.instrument(libraries=["http"], outside_blocks="refuse"):
        assert read(reader, f"{canned.url}/v1/messages", {"to": "+1"}) == b"sent"


def test_a_call_outside_blocks_is_logged_once_for_each_place(ledger, caplog):
    httpx = pytest.importorskip("httpx")
    with bus.instrument(libraries=["http"], outside_blocks="warn"):
        for _ in range(2):
            httpx.post(ledger.url + CHAT, json=ASK, timeout=60)
            httpx.post(ledger.url + CHAT, json=ASK, timeout=60)
        with Run().listening():
            httpx.post(ledger.url + CHAT, json=ASK, timeout=60)
    read(httpx_whole, ledger.url + CHAT, ASK)

    warnings = [record.getMessage() for record in caplog.records if record.name == "eventbus"]
    assert (ledger.calls, len(warnings), len(set(warnings))) == (6, 2, 2)
    assert all(f"{__file__}:" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("options", "error"), [({"outside_blocks": "deny"}, ValueError), ({"ask_for_usage": "yes"}, TypeError)]
)
def test_a_wrong_option_is_named(options, error):
    with pytest.raises(error, match=next(iter(options))):
        bus.instrument(libraries=["http"], **options)


@pytest.mark.parametrize(
    ("before", "listener", "calls"),
    [
        ("", "Budget(llm_calls=9)", 1),
        ("", "Quota('a', tokens=9999, store='quota.db')", 1),
        ("eventbus.propagate_to_threads()", "LoopGuard()", 1),
        ("with scripted_models([]): pass", "eventbus.GenericEventListener(eventbus.Event, SecretGuard())", 1),
        ("eventbus.instrument()", "RunStats(prices=False)", 1),
        ("", "RunStats(prices=False)", 0),
        ("eventbus.uninstrument()", "Budget(llm_calls=9)", 0),
        ("eventbus.instrument(libraries=['threads'])", "Budget(llm_calls=9)", 0),
    ],
)
def test_a_limit_or_a_guard_turns_observing_on_unless_the_program_has_chosen(ledger, before, listener, calls):
    pytest.importorskip("httpx")
    printed = run_program(f"""
        import httpx, eventbus
        from eventbus.listeners import Budget, LoopGuard, Quota, RunStats, SecretGuard
        from eventbus.testing import scripted_models
        {before}
        with eventbus.register_event_listeners([{listener}, stats := RunStats(prices=False)]):
            httpx.post("{ledger.url}{CHAT}", json={ASK})
        print(stats.llm_calls.total)
    """)

    assert (printed, ledger.calls) == (str(calls), 1)


@pytest.mark.parametrize(
    ("host", "option", "is_asked"),
    [("api.openai.com", None, True), ("api.openai.com", False, False), ("my.gateway", None, False)],
)
def test_a_stream_is_asked_for_its_usage_on_the_hosts_that_accept_that(host, option, is_asked):
    httpx, bodies = pytest.importorskip("httpx"), []

    def answer(request):
        bodies.append(json.loads(request.content))
        response = scripted(bodies[-1])
        return httpx.Response(200, headers=response.headers, content=iter(response.pieces))

    client = httpx.Client(transport=httpx.MockTransport(answer))
    with bus.instrument(libraries=["http"], ask_for_usage=option), Run().listening() as run:
        got = client.post(f"https://{host}{CHAT}", json=ASK | {"stream": True}).content

    assert ("stream_options" in bodies[0], run.stats.calls_missing_usage) == (is_asked, not is_asked)
    assert b"prompt_tokens" not in got


def test_clients_that_are_imported_later_are_heard(ledger):
    for module in ("requests", "aiohttp", "aiobotocore", "boto3"):
        pytest.importorskip(module)
    printed = run_program(f"""
        import contextlib, sys
        import eventbus
        from eventbus.listeners import RunStats
        from tests.adapters.drivers import bedrock, plain
        eventbus.instrument(libraries="all")
        assert not sys.modules.keys() & {{"httpx", "requests", "aiohttp", "botocore"}}
        with eventbus.register_event_listeners([stats := RunStats(prices=False)]):
            for kind in (plain.Httpx, plain.Requests, plain.Aiohttp, bedrock.Converse, bedrock.AsyncConverse):
                with contextlib.closing(kind()) as driver:
                    driver.tell({ledger.url!r})
        print(stats.usage.total_tokens)
    """)

    assert printed == "550"
