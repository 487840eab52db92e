"""A call that is still open when its block closes, and what observing must leave as it is."""

import asyncio
import gc
import json

import pytest

import eventbus as bus
from eventbus.listeners import RunStats
from tests.adapters.run import Run
from tests.ledger import Reply
from tests.wire.canned import ASK, ASK_STREAM, CHAT, Response, scripted

openai = pytest.importorskip("openai")


@pytest.fixture(autouse=True)
def _observed():
    gc.disable()
    with bus.instrument(libraries=["http", "openai", "threads"]):
        yield
    gc.enable()


def client_of(ledger, kind=openai.OpenAI):
    return kind(base_url=ledger.url + "/v1", api_key="none")


@pytest.mark.parametrize("leaves_at_usage", [True, False])
def test_a_block_settles_the_async_stream_that_it_left(ledger, leaves_at_usage):
    async def leave(client):
        async for chunk in await client.chat.completions.create(**ASK_STREAM):
            if chunk.usage or not leaves_at_usage:
                return

    async def main():
        client = client_of(ledger, openai.AsyncOpenAI)
        with Run().listening() as run:
            for _ in range(3):
                await leave(client)
        return run

    (run := asyncio.run(main())).assert_each_span_ended_once()
    assert (run.stats.usage.total_tokens, run.stats.calls_missing_usage) == ((330, 0) if leaves_at_usage else (None, 3))


def test_a_dropped_async_stream_makes_asyncio_log_nothing(ledger, caplog):
    async def main():
        client = client_of(ledger, openai.AsyncOpenAI)
        with Run().listening():
            for _ in range(5):
                await anext(aiter(await client.chat.completions.create(**ASK_STREAM)))
                gc.collect()
                await asyncio.sleep(0.01)

    asyncio.run(main())
    assert len(caplog.records) <= 1  # httpx2 by itself logs one such error now and then


def test_a_stream_that_is_read_after_its_block_is_a_gap_there_and_billed_further_out(ledger):
    with Run().listening() as outer:
        with bus.register_event_listeners([inner := RunStats()]):
            stream = client_of(ledger).chat.completions.create(**ASK_STREAM)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)

    assert (text, inner.llm_calls.total, inner.calls_missing_usage) == ("It is sunny in Lima.", 1, 1)
    assert (outer.totals, outer.stats.calls_missing_usage) == (ledger.totals, 0)


def test_a_task_that_outlives_its_block_is_a_gap_unless_it_is_bound(ledger):
    ledger.script = lambda request: Reply(delay=0.2)

    async def main(wrap):
        client, before = client_of(ledger, openai.AsyncOpenAI), len(ledger.requests)
        with bus.register_event_listeners([stats := RunStats()]):
            task = asyncio.create_task(wrap(client.chat.completions.create(**ASK)))
            while len(ledger.requests) == before:
                await asyncio.sleep(0.001)
        await task
        return stats.calls_missing_usage, stats.usage.total_tokens

    assert [asyncio.run(main(wrap)) for wrap in (lambda work: work, bus.bind)] == [(1, None), (0, 110)]


def test_a_stream_that_a_pools_task_returns_to_its_block_is_one_whole_call(ledger):
    with Run().listening() as run, bus.ThreadPoolExecutor(1) as pool:
        list(pool.submit(client_of(ledger).chat.completions.create, **ASK_STREAM).result())

    assert run.totals == ledger.totals and run.stats.model_calls.total == 0


def by_langchain(ledger):
    chat_model = pytest.importorskip("langchain_openai").ChatOpenAI
    with bus.instrument(libraries=["langchain"]):
        chat_model(model="gpt-4o", base_url=ledger.url + "/v1", api_key="none").invoke("Hi")


@pytest.mark.parametrize("send", [lambda ledger: client_of(ledger).chat.completions.create(**ASK), by_langchain])
@pytest.mark.parametrize("usage", [bus.TokenUsage(10, 100), None, "no end"])
def test_a_start_by_hand_counts_once_under_an_adapter_with_the_wires_bill(ledger, send, usage):
    with bus.register_event_listeners([stats := RunStats()]):
        bus.record_event(bus.LlmGenerationRequestEvent(llm="gpt-4o", prompt="Hi"))
        send(ledger)
        if usage != "no end":
            bus.record_event(bus.LlmGenerationResponseEvent(llm="gpt-4o", completion=bus.LlmCompletion("Hi", usage)))

    assert (stats.llm_calls.total, stats.usage.total_tokens, stats.calls_missing_usage) == (1, 110, 0)


@pytest.mark.parametrize("status", [307, 308])
def test_a_redirect_that_httpx_follows_is_one_call(canned, status):
    canned.responses = [Response([], {"location": "/v2" + CHAT}, status), scripted(ASK)]
    with Run().listening() as run:
        pytest.importorskip("httpx").post(canned.url + CHAT, json=ASK, follow_redirects=True)

    assert (run.totals, run.stats.calls_missing_usage, run.stats.retries) == ((1, 10, 100), 0, 0)


def post_by_aiohttp(url, middlewares=(), **options):
    async def main():
        session = pytest.importorskip("aiohttp").ClientSession(middlewares=middlewares)
        async with session, session.post(url, json=ASK, **options) as response:
            await response.read()

    asyncio.run(main())


def test_an_aiohttp_middleware_that_sends_again_makes_two_calls(ledger):
    async def twice(request, send):
        await (await send(request)).read()
        return await send(request)

    with Run().listening() as run:
        post_by_aiohttp(ledger.url + CHAT, [twice])

    assert run.totals == ledger.totals == (2, 20, 200)


def test_aiohttp_still_sends_headers_that_are_an_iterator(ledger):
    with Run().listening():
        post_by_aiohttp(ledger.url + CHAT, headers=zip(["Authorization"], ["Bearer key"], strict=True))

    assert ledger.requests[0].headers["authorization"] == "Bearer key"


@pytest.mark.parametrize("read", [next, lambda raw: raw.data, lambda raw: json.dumps(raw.json())])
def test_each_way_to_read_a_raw_response_works_and_gives_the_bill(ledger, read):
    with Run().listening() as run:
        response = pytest.importorskip("requests").post(ledger.url + CHAT, json=ASK, stream=True)
        assert json.loads(read(response.raw))["usage"]["total_tokens"] == 110

    assert run.totals == ledger.totals


@pytest.mark.parametrize("library", ["httpx", "requests"])
def test_a_form_gives_its_model_and_so_its_price(canned, library):
    canned.responses = [Response([b'{"text": "Hello", "duration": 600}'], {"content-type": "application/json"})]
    form = {"data": {"model": "whisper-1"}, "files": {"file": ("a.wav", b"RIFF" * 100)}}
    with Run().listening(stats := RunStats()):
        pytest.importorskip(library).post(canned.url + "/v1/audio/transcriptions", **form)

    assert (list(stats.by_model), str(stats.cost)) == (["whisper-1"], "0.06")
