"""Clients that leave. The collector is off, so nothing here is closed by luck."""

import asyncio
import contextlib
import gc
import time

import httpx
import pytest
from fastapi import FastAPI
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

import eventbus
from eventbus.integrations.asgi import EventBusMiddleware
from tests.web.servers import serving, wait_until


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def leave_early(app):
    with serving(app) as url, httpx.stream("GET", url) as response:
        next(response.iter_raw())


def outcomes(heard):
    """The last outcome under each name, given that every span has exactly one end."""
    ends = [event for event in heard if isinstance(event, eventbus.EndSpanEvent)]
    starts = [event for event in heard if isinstance(event, eventbus.StartSpanEvent)]
    assert sorted(event.span.span_id for event in ends) == sorted(event.span.span_id for event in starts)
    return {event.span.name: event.outcome for event in ends}


@eventbus.traced
def words():
    while True:
        yield "word"
        time.sleep(0.01)


@pytest.mark.parametrize("neighbour", [None, "gzip inside", "http middleware outside"])
def test_a_sync_generators_run_stops(neighbour):
    app, heard, stopped = FastAPI(), [], []

    def work():
        try:
            for _ in range(1000):
                with eventbus.llm_span("m", "hi"):
                    time.sleep(0.02)
        except eventbus.RunCancelled:
            stopped.append(True)

    def body():
        with eventbus.iter_events(work) as events:
            for event in events:
                yield event.event_id

    app.get("/")(lambda: StreamingResponse(body()))
    if neighbour == "gzip inside":
        app.add_middleware(GZipMiddleware)
    app.add_middleware(EventBusMiddleware, listeners=[heard.append])
    if neighbour == "http middleware outside":
        app.middleware("http")(lambda request, call_next: call_next(request))
    leave_early(app)
    assert stopped
    assert outcomes(heard)["HTTP GET"] == "cancelled"


@pytest.mark.parametrize("is_the_endpoint", [False, True])
def test_a_traced_sync_generators_span_ends(is_the_endpoint):
    app, heard = FastAPI(), []
    if is_the_endpoint:
        app.get("/", response_class=StreamingResponse)(words)
    else:
        app.get("/")(lambda: StreamingResponse(words()))
    leave_early(EventBusMiddleware(app, [heard.append]))
    assert outcomes(heard) == {"words": "cancelled", "HTTP GET": "cancelled"}


@eventbus.traced(name="words")
async def async_words():
    while True:
        yield "word"


@pytest.mark.parametrize("body", [words, async_words])
def test_a_generator_is_closed_under_a_server_whose_writes_fail(body):
    heard, scope = [], {"type": "http", "method": "GET", "asgi": {"spec_version": "2.4"}}

    async def send(message):
        if message.get("more_body"):
            raise BrokenPipeError

    with pytest.raises(ClientDisconnect):
        asyncio.run(EventBusMiddleware(StreamingResponse(body()), [heard.append])(scope, None, send))
    assert outcomes(heard) == {"words": "cancelled", "HTTP GET": "cancelled"}


def test_work_that_the_generator_does_not_own_goes_on():
    app, heard, jobs = FastAPI(), [], []

    async def save():
        await asyncio.to_thread(
            wait_until, lambda: isinstance(heard[-1], eventbus.EndSpanEvent) and heard[-1].span is heard[0].span
        )
        eventbus.span("save").start().end()

    @app.get("/")
    async def endpoint():
        jobs.append(asyncio.create_task(eventbus.bind(save())))
        return StreamingResponse(words())

    with serving(EventBusMiddleware(app, [heard.append])) as url:
        with httpx.stream("GET", url) as response:
            next(response.iter_raw())
        wait_until(jobs[0].done)
    assert outcomes(heard) == {"words": "cancelled", "HTTP GET": "cancelled", "save": "ok"}


def test_a_generator_that_fails_to_close_is_logged_and_spans_left_open_are_reported(caplog, drops, monkeypatch):
    monkeypatch.setattr("eventbus.integrations._web._WIND_DOWN_SECONDS", 0.05)
    app, heard = FastAPI(), []

    def body():
        eventbus.span("forgotten").start()
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: 1 / 0)
            yield from words()

    app.get("/")(lambda: StreamingResponse(body()))
    leave_early(EventBusMiddleware(app, [heard.append]))
    assert "failed to close" in caplog.text
    assert heard[-1].outcome == "cancelled"
    assert [(count, "still open" in reason) for count, reason in drops] == [(1, True)]
