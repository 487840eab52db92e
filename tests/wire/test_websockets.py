"""Models over WebSockets, through the real clients, against a loopback server that keeps what it was sent."""

import asyncio
import contextlib
import json
import threading
from types import SimpleNamespace

import pytest

import eventbus as bus
from eventbus.listeners import Budget, BudgetExceeded, ToolPolicy
from eventbus.recording import resume
from eventbus.testing import PlaybackError, scripted_models
from tests.adapters.run import Run
from tests.ledger import Reply
from tests.wire.canned import scripted

servers = pytest.importorskip("websockets.sync.server")
clients = pytest.importorskip("websockets.sync.client")
ASK = {"type": "response.create", "model": "gpt-4o", "input": "Hi"}
ERROR = {"type": "error", "status": 400, "error": {"message": "bad request"}}


def events_for(ask):
    reply = Reply("Hello there", [("delete_file", {"path": "a"})] if ask["input"] == "tool" else [])
    pieces = scripted(ask | {"stream": True}, reply, "responses", "/v1/responses").pieces
    events = [ERROR] if ask["input"] == "error" else [json.loads(each.partition(b"data:")[2]) for each in pieces]
    return [event | {name: ask[name] for name in ask.keys() & {"stream_id"}} for event in events]


@pytest.fixture
def server():
    """The input says what it does. A request with "wait" is answered together with the next, event by event."""
    seen = SimpleNamespace(paths=[], asks=[])

    def serve(connection):
        seen.paths.append(connection.request.path)
        waiting = []
        for ask in map(json.loads, connection):
            seen.asks.append(ask)
            waiting += [events_for(ask)] if ask["type"] == "response.create" else []
            if ask["input"] != "wait":
                events = [event for together in zip(*waiting, strict=True) for event in together]
                for event in events[: -1 if ask["input"] == "cut" else None]:
                    connection.send(json.dumps(event))
                waiting.clear()
            if ask["input"] == "cut":
                return

    with servers.serve(serve, "127.0.0.1", 0) as listening:
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        seen.url = f"ws://127.0.0.1:{listening.socket.getsockname()[1]}/v1"
        yield seen


def is_last(kind):
    return kind in ("response.completed", "error")


def by_sdk(url, asks, got):
    with pytest.importorskip("openai").OpenAI(api_key="none", websocket_base_url=url).responses.connect() as socket:
        for ask in asks:
            socket.send(ask)
            for event in socket:
                got.append(event.type)
                if is_last(event.type):
                    break


async def by_async_sdk(url, asks, got):
    sdk = pytest.importorskip("openai").AsyncOpenAI(api_key="none", websocket_base_url=url)
    async with sdk.responses.connect() as socket:
        for ask in asks:
            await socket.send(ask)
            async with contextlib.aclosing(aiter(socket)) as events:
                async for event in events:
                    got.append(event.type)
                    if is_last(event.type):
                        break


async def by_aiohttp(url, asks, got):
    async with (
        pytest.importorskip("aiohttp").ClientSession() as session,
        session.ws_connect(f"{url}/responses") as socket,
    ):
        for ask in asks:
            await socket.send_json(ask)
            async for message in socket:
                got.append(message.json()["type"])
                if is_last(got[-1]):
                    break


def talk(client, server, *inputs, got=None):
    got = [] if got is None else got
    if asyncio.iscoroutine(work := client(server.url, [ASK | {"input": each} for each in inputs], got)):
        asyncio.run(work)
    return got


def sent_for(*inputs):
    return [event["type"] for each in inputs for event in events_for(ASK | {"input": each})]


def outcomes(run):
    return [end.outcome for end in run.of(bus.LlmGenerationResponseEvent)]


for_each_client = pytest.mark.parametrize("client", [by_sdk, by_async_sdk, by_aiohttp])


@for_each_client
def test_each_response_is_an_ordinary_call(client, server, wire):
    with Run().listening() as run:
        assert talk(client, server, "Hi", "error", "tool") == sent_for("Hi", "error", "tool")

    assert (run.totals, outcomes(run)) == ((3, 20, 200), ["ok", "error", "ok"])
    assert run.of(bus.LlmGenerationResponseEvent)[1].exception.status_code == 400
    assert [str(start.prompt) for start in run.of(bus.LlmGenerationRequestEvent)] == ["Hi", "error", "tool"]
    assert "".join(event.chunk for event in run.of(bus.ConversationMessageStreamChunkEvent)) == "Hello there" * 2


@for_each_client
def test_a_refused_response_is_not_sent(client, server, wire):
    with Run().listening(Budget(llm_calls=1)), pytest.raises(BudgetExceeded):
        talk(client, server, "Hi", "Again")

    assert server.asks == [ASK]


@for_each_client
def test_a_tool_call_is_judged_before_the_application_sees_it(client, server, wire):
    got = []
    with Run().listening(ToolPolicy(deny=["delete_file"])) as run, pytest.raises(bus.RunStopped):
        talk(client, server, "tool", got=got)
    with Run().listening(ToolPolicy(deny=["other"])):
        assert talk(client, server, "tool") == sent_for("tool")

    assert run.totals == (1, 10, 100)
    assert "response.output_text.delta" in got and not any("function_call" in kind or is_last(kind) for kind in got)


@for_each_client
def test_a_socket_that_closes_early_fails_its_call_with_a_gap(client, server, wire):
    with Run().listening() as run:
        assert talk(client, server, "cut") == sent_for("cut")[:-1]

    assert (outcomes(run), run.stats.calls_missing_usage) == (["error"], 1)


@for_each_client
def test_a_scripted_block_opens_no_socket(client, server):
    with pytest.raises(PlaybackError, match="WebSocket"), scripted_models([]):
        talk(client, server, "Hi")

    assert server.paths == []


def test_a_socket_that_is_older_than_the_tap_is_heard_and_refused_by_a_script(server):
    with clients.connect(f"{server.url}/responses") as socket:
        with pytest.raises(PlaybackError, match="WebSocket"), scripted_models(["Hello"]):
            socket.send(json.dumps(ASK))
        with bus.instrument(libraries=["http"]), Run().listening() as run:
            socket.send(json.dumps(ASK))
            [socket.recv() for _ in sent_for("Hi")]

    assert (run.totals, server.asks) == ((1, 10, 100), [ASK])


def test_a_resumed_run_stops_rather_than_pay_again(server, tmp_path):
    with resume(tmp_path / "job.jsonl"):
        talk(by_sdk, server, "Hi")
    with pytest.raises(bus.RunStopped, match="WebSocket"), resume(tmp_path / "job.jsonl"):
        talk(by_sdk, server, "Hi")

    assert server.asks == [ASK]


def test_responses_that_interleave_in_two_lanes_are_told_apart(server, wire):
    with clients.connect(f"{server.url}/responses") as socket, Run().listening() as run:
        socket.send(json.dumps(ASK | {"input": "wait", "stream_id": "a"}))
        socket.send(json.dumps(ASK | {"model": "other", "stream_id": "b"}))
        [socket.recv() for _ in sent_for("wait", "Hi")]

    chunks = run.of(bus.ConversationMessageStreamChunkEvent)
    for model in ("gpt-4o", "other"):
        assert "".join(each.chunk for each in chunks if each.span.name == model) == "Hello there"
    assert run.totals == (2, 20, 200)


def test_closing_with_a_reply_unread_and_steering_each_leave_a_gap(server, wire):
    with Run().listening() as run:
        with clients.connect(f"{server.url}/responses") as socket:
            socket.send(json.dumps(ASK | {"input": "wait"}))
            socket.send(json.dumps({"type": "response.steer", "input": "wait"}))
            with pytest.raises(TimeoutError):
                socket.recv(timeout=0)
            assert outcomes(run) == []
        assert (outcomes(run), run.stats.calls_missing_usage) == (["cancelled"], 2)


def open_realtime(url):
    sdk = pytest.importorskip("openai").OpenAI(api_key="none", websocket_base_url=url)
    sdk.realtime.connect(model="gpt-realtime").enter().close()


async def open_realtime_async(url):
    sdk = pytest.importorskip("openai").AsyncOpenAI(api_key="none", websocket_base_url=url)
    await (await sdk.realtime.connect(model="gpt-realtime").enter()).close()


async def open_live_by_aiohttp(url):
    address = url.replace("/v1", "/ws/google.ai.generativelanguage.v1beta.GenerativeService.BidiGenerateContent")
    async with pytest.importorskip("aiohttp").ClientSession() as session:
        await (await session.ws_connect(address, params={"model": "gpt-realtime", "key": "canary-key"})).close()


@pytest.mark.parametrize("opener", [open_realtime, open_realtime_async, open_live_by_aiohttp])
def test_opening_another_socket_to_a_model_is_a_paid_call_with_a_gap(opener, server, wire):
    def open_one():
        if asyncio.iscoroutine(work := opener(server.url)):
            asyncio.run(work)

    with Run().listening() as run:
        open_one()
    with Run().listening(Budget(llm_calls=0, tokens=0)), pytest.raises(BudgetExceeded):
        open_one()
    with pytest.raises(PlaybackError), scripted_models([]):
        open_one()

    [start] = run.of(bus.ModelCallStartEvent)
    assert (start.operation, start.model.model_id, run.stats.calls_missing_usage) == ("realtime", "gpt-realtime", 1)
    assert len(server.paths) == 1 and "canary-" not in repr(run.events)


def test_a_socket_to_another_product_is_left_alone(server, wire):
    with Run().listening(Budget(llm_calls=0, tokens=0)) as run, scripted_models([]):
        for path in ("/v1/chatroom", "/survey/responses"):
            with clients.connect(server.url.replace("/v1", path)) as socket:
                socket.send(json.dumps({"type": "answer", "input": "yes"}))

    assert run.events == []
