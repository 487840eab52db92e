"""The middleware under uvicorn and FastAPI."""

import asyncio
import contextlib
import gc
import http.client
import json
import weakref

import httpx
import pytest
from fastapi import BackgroundTasks, FastAPI, HTTPException, Request, WebSocket
from fastapi.responses import StreamingResponse
from websockets.sync.client import connect

import eventbus
from eventbus import UNMASKED, TextEvent, record_event
from eventbus.integrations.asgi import EventBusMiddleware, HttpResponseEvent
from eventbus.listeners import RunStats
from tests.web.servers import serving, wait_until

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
HEADER = f"00-{TRACE}-{PARENT}-01"


def note(text):
    record_event(TextEvent(text=text))


def notes(events):
    return [event.text for event in events if isinstance(event, TextEvent)]


class Site:
    """`requests` holds each request's events, in the order in which the requests came."""

    def __init__(self, **options):
        self.app, self.requests = FastAPI(), []
        self.app.add_middleware(EventBusMiddleware, **{"listeners": self.listeners, **options})
        self.app.get("/")(lambda: note("index"))

    def listeners(self, scope):
        self.requests.append(events := [])
        return [events.append]

    def get(self, path="/", **options):
        with serving(self.app) as url:
            return httpx.get(url + path, **options)


@pytest.fixture
def site():
    return Site()


def test_200_concurrent_streams_each_get_their_own_events_and_totals_on_kept_alive_connections():
    app, heard, everyone, ports = FastAPI(), {}, asyncio.Barrier(200), set()

    def listeners(scope):
        ports.add(scope["client"][1])
        scope["state"]["stats"] = stats = RunStats()
        return [stats, heard.setdefault(int(scope["path"][1:]), []).append]

    def call_model(number):
        with eventbus.llm_span("m", str(number)) as call:
            call.set_result(eventbus.LlmCompletion("ok", eventbus.TokenUsage(number, 1)))
            note(str(number))

    @app.get("/{number}")
    async def stream(number: int, request: Request):
        async def body():
            for _ in range(2):
                call_model(number)
                yield " "
                await everyone.wait()  # all 200 are in the middle of their streams
            await asyncio.to_thread(call_model, number)
            usage = request.state.stats.usage
            yield json.dumps([usage.input_tokens, usage.output_tokens])

        return StreamingResponse(body())

    with serving(EventBusMiddleware(app, listeners)) as url, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(contextlib.closing(http.client.HTTPConnection(url[7:]))) for _ in range(200)]
        for first in (0, 200):
            for number, client in enumerate(clients, first):
                client.request("GET", f"/{number}")
            for number, client in enumerate(clients, first):
                assert json.load(client.getresponse()) == [3 * number, 3]
    assert len(ports) == 200
    for number, events in heard.items():
        assert (notes(events), len(events)) == ([str(number)] * 3, 12)
        assert {event.span.trace_id for event in events} == {events[0].span.trace_id}
    assert len({events[0].span.trace_id for events in heard.values()}) == 400


def test_the_block_covers_sync_endpoints_sync_generators_and_background_tasks(site):
    async def later():
        note("async task")

    @site.app.get("/sync")
    def endpoint(tasks: BackgroundTasks):
        def body():
            for word in ("one", "two", "three"):
                note(word)
                yield word

        note("endpoint")
        tasks.add_task(note, "sync task")
        tasks.add_task(later)
        return StreamingResponse(body())

    assert site.get("/sync").text == "onetwothree"
    (events,) = site.requests
    assert notes(events) == ["endpoint", "one", "two", "three", "sync task", "async task"]
    assert all(event.span is events[0].span for event in events)
    assert events[-1].outcome == "ok"


def test_a_traced_sync_generator_keeps_its_span_between_threads(site):
    @eventbus.traced
    def body():
        for word in ("one", "two"):
            note(word)
            yield word

    site.app.get("/stream")(lambda: StreamingResponse(body()))
    site.get("/stream")
    assert [event.span.name for event in site.requests[0] if isinstance(event, TextEvent)] == ["body", "body"]


def test_the_block_lasts_as_long_as_a_websocket(site):
    @site.app.websocket("/socket")
    async def echo(socket: WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            note(text)
            await socket.send_text(text)

    with serving(site.app) as url:
        url = f"ws{url[4:]}/socket"
        with connect(url, proxy=None, additional_headers={"traceparent": HEADER}) as a, connect(url, proxy=None) as b:
            for client, text in ((a, "a1"), (b, "b1"), (a, "a2")):
                client.send(text)
                assert client.recv() == text
    first, second = site.requests
    assert (notes(first), notes(second)) == (["a1", "a2"], ["b1"])
    assert (first[-1].span.name, first[-1].span.trace_id, first[-1].outcome) == ("WebSocket", TRACE, "ok")


def test_a_request_inherits_nothing_from_the_code_that_started_the_server(site):
    outer = []
    with eventbus.register_event_listeners([outer.append]), eventbus.span("start-up"):
        with serving(site.app, around=eventbus.bind) as url:
            httpx.get(url)
        assert len(outer) == 1
    assert (notes(site.requests[0]), site.requests[0][0].span.parent_span_id) == (["index"], None)


def test_nothing_that_the_client_sent_is_recorded(site):
    @site.app.post("/reset/{token}")
    async def reset(token: str, request: Request):
        await request.body()

    with serving(site.app) as url:
        httpx.post(f"{url}/reset/hush?key=hush", headers={"authorization": "hush"}, content="hush")
        httpx.request("HUSH", f"{url}/hush")
    recorded = [event.to_tracing_info(masking=UNMASKED) for events in site.requests for event in events]
    assert "hush" not in json.dumps(recorded).lower()
    responses = [(e.span.name, e.status_code, e.route) for _, e, _ in site.requests if isinstance(e, HttpResponseEvent)]
    assert responses == [("HTTP POST", 200, "/reset/{token}"), ("HTTP", 404, None)]


def test_only_a_well_formed_traceparent_is_continued(site):
    good = [HEADER, f"00-{TRACE}-{PARENT}-03", f"01-{TRACE}-{PARENT}-01-more"]
    bad = ["", "nonsense", HEADER.upper(), HEADER[:-1], f"{HEADER}-more", f"ff{HEADER[2:]}", f"{HEADER[:-1]}é"]
    bad += [HEADER.replace(TRACE, "0" * 32), HEADER.replace(PARENT, "0" * 16), HEADER * 200]
    with serving(site.app) as url, httpx.Client() as client:
        for values in [[value] for value in good + bad] + [[HEADER, HEADER]]:
            assert client.get(url, headers=[(b"traceparent", value.encode()) for value in values]).status_code == 200
    spans = [(events[0].span.trace_id == TRACE, events[0].span.parent_span_id) for events in site.requests]
    assert spans == [(True, PARENT)] * len(good) + [(False, None)] * (len(bad) + 1)


def test_the_span_can_be_renamed():
    site = Site(span_name=lambda scope: f"api {scope['method']}")
    site.get()
    assert site.requests[0][0].span.name == "api GET"


@pytest.mark.parametrize(
    ("error", "status", "outcome"),
    [(KeyError("x"), 500, "error"), (HTTPException(503), 503, "error"), (HTTPException(404), 404, "ok")],
)
def test_the_root_span_fails_when_the_server_does(site, error, status, outcome):
    @site.app.get("/fail")
    async def fail():
        raise error

    assert site.get("/fail").status_code == status
    assert site.requests[0][-1].outcome == outcome
    assert site.requests[0][-1].exception is (error if status == 500 else None)


def test_a_client_that_leaves_during_its_upload_is_no_failure(site):
    @site.app.post("/upload")
    async def upload(request: Request):
        await request.body()

    with serving(site.app) as url, contextlib.closing(http.client.HTTPConnection(url[7:])) as client:
        client.request("POST", "/upload", headers={"content-length": "10"})
        wait_until(lambda: site.requests)
    assert [type(event) for event in site.requests[0]] == [eventbus.StartSpanEvent, eventbus.EndSpanEvent]
    assert site.requests[0][-1].outcome == "cancelled"


def test_a_tripped_guard_refuses_the_request_at_its_root_span():
    token, heard = eventbus.CancellationToken(), []
    token.cancel()
    assert Site(listeners=[token, heard.append]).get().status_code == 500
    assert (notes(heard), heard[-1].refused) == ([], True)


def test_the_factory_and_the_listeners_may_be_async():
    heard = []

    async def slow(event):
        await asyncio.sleep(0.01)
        heard.append(event)

    async def listeners(scope):
        return [slow]

    Site(listeners=listeners).get()
    assert (notes(heard), heard[-1].outcome) == (["index"], "ok")


@pytest.mark.parametrize("listeners", [lambda scope: 1 / 0, lambda scope: None, lambda scope: [RunStats]])
def test_a_broken_factory_is_reported_and_the_request_may_be_served(listeners, drops, caplog):
    assert Site(listeners=listeners, span_name=lambda scope: 1 / 0, on_listeners_error="serve").get().status_code == 200
    assert "went unheard" in drops[0][1]
    assert "listeners function failed" in caplog.text
    assert "span_name function failed" in caplog.text


def test_a_finished_request_lets_go_of_its_listeners_while_its_connection_stays_open():
    alive = weakref.WeakSet()

    def listeners(scope):
        alive.add(listener := lambda event: None)
        return [listener]

    with serving(Site(listeners=listeners).app) as url, httpx.Client() as client:
        assert [client.get(url).status_code for _ in range(20)] == [200] * 20
        wait_until(lambda: (gc.collect(), not alive)[1])


@pytest.mark.parametrize("listeners", [RunStats(), [RunStats], None])
def test_bad_listeners_are_refused_at_once(listeners):
    with pytest.raises(TypeError, match="listener"):
        EventBusMiddleware(FastAPI(), listeners)
