"""Web requests."""

import contextlib
import gc
import http.client
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from opentelemetry.sdk.trace import TracerProvider

import eventbus
from benchmarks.harness import Contender, Row, compare, cost_over
from eventbus.agent import AgentExecutor, ScriptedModel
from eventbus.integrations.agui import agui_response
from eventbus.integrations.asgi import EventBusMiddleware
from eventbus.integrations.otel import OpenTelemetryListener
from eventbus.listeners import RunStats
from eventbus.recording import Recorder
from tests.web.servers import serving

WARM_UP, REQUESTS = 1000, 10_000


def run() -> Iterator[Row]:
    yield from middleware_cost()
    yield memory()


def make_app() -> FastAPI:
    app = FastAPI()

    @app.get("/")
    async def index() -> str:
        return "ok"

    @app.get("/chat")
    async def chat() -> Any:
        model = ScriptedModel(["a short answer"], usage=eventbus.TokenUsage(10, 3))
        return agui_response(AgentExecutor(model).stream_events("hi"))

    return app


def requesting(url: str, path: str) -> Contender:
    def request(count: int) -> None:
        with contextlib.closing(http.client.HTTPConnection(url.removeprefix("http://"))) as client:
            for _ in range(count):
                client.request("GET", path)
                response = client.getresponse()
                if response.status != 200 or b"RUN_ERROR" in response.read():
                    raise RuntimeError(f"a request for {path} failed")

    return request


def block_and_span(app: FastAPI) -> Any:
    """The least that any middleware must do."""

    async def serve(scope: Any, receive: Any, send: Any) -> None:
        async with eventbus.register_event_listeners([RunStats()]), eventbus.span("request"):
            await app(scope, receive, send)

    return serve


def middleware_cost() -> Iterator[Row]:
    apps = {
        "bare": make_app(),
        "observed": EventBusMiddleware(make_app(), lambda scope: [RunStats()]),
        "least": block_and_span(make_app()),
    }
    with contextlib.ExitStack() as servers:
        contenders = {name: requesting(servers.enter_context(serving(app)), "/") for name, app in apps.items()}
        times = compare(contenders, rounds=25, round_seconds=0.1, clock=time.process_time)
    work = "A request to an empty endpoint, with the middleware and a `RunStats`"
    yield cost_over(work, times["observed"], "one without", times["bare"])
    yield cost_over("Of that, a block with a `RunStats` and a span", times["least"], "one without", times["bare"])


def live_allocations() -> int:
    gc.collect()
    return sys.getallocatedblocks()


def memory() -> Row:
    """Anything kept for each request would add at least one allocation for each."""
    exporter = OpenTelemetryListener(TracerProvider())
    with (
        tempfile.TemporaryDirectory() as folder,
        Recorder(Path(folder, "run.jsonl")) as recorder,
        serving(EventBusMiddleware(make_app(), lambda scope: [RunStats(), recorder, exporter])) as url,
    ):
        request = requesting(url, "/chat")
        request(WARM_UP)
        before = live_allocations()
        request(REQUESTS)
        growth = live_allocations() - before
    work = f"{REQUESTS:,} streamed AG-UI runs on one connection, each counted, recorded and exported"
    result = f"{growth:+,} live allocations, from {before:,}"
    return Row(work, result, f"< {REQUESTS // 10:,}", growth < REQUESTS // 10)
