"""A service that calls another one and a process pool. Run as `python -m`, with the arguments read below."""

import contextlib
import functools
import multiprocessing
import socket
import sys
from concurrent.futures import ProcessPoolExecutor

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import eventbus
from eventbus.integrations.otel import OpenTelemetryListener
from eventbus.recording import Recorder

SOCKET, RECORDING, RECEIVER, PROVIDER = sys.argv[1:]


@functools.cache
def provider_and_listeners():
    """A forked worker inherits these, open spans and all. A spawned one makes its own."""
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{RECEIVER}/v1/traces"), schedule_delay_millis=20))
    if PROVIDER == "global":
        trace.set_tracer_provider(provider)
    return provider, [Recorder(RECORDING), OpenTelemetryListener(provider)]


def crunch(name, traceparent):
    provider, listeners = provider_and_listeners()
    with eventbus.register_event_listeners(listeners), eventbus.step_span(name, traceparent=traceparent):
        eventbus.tool_span(f"tool in {name}").start().end()
    listeners[1].close()
    provider.force_flush()


def serve():
    import httpx
    import uvicorn
    from fastapi import FastAPI

    from eventbus.integrations.asgi import EventBusMiddleware

    app = FastAPI()
    app.add_middleware(EventBusMiddleware, listeners=provider_and_listeners()[1])

    @app.get("/front")
    def front(back: str):
        with eventbus.agent_span("planner"):
            with eventbus.tool_span("ask back") as call:
                httpx.post(f"{back}/back", headers={"traceparent": call.span.traceparent}, timeout=60)
            for method in ("fork", "spawn"):
                pool = ProcessPoolExecutor(1, multiprocessing.get_context(method))
                with eventbus.span(f"{method} pool") as block, pool:
                    pool.submit(crunch, f"{method} job", block.span.traceparent).result()

    @app.post("/back")
    async def back():
        eventbus.llm_span("remote-model", "hi").start().end()

    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([socket.socket(fileno=int(SOCKET))])


if __name__ == "__main__":
    serve()
