"""Beside the peers."""

import asyncio
import contextvars
import statistics
import subprocess
import sys
import uuid
from collections.abc import Iterator
from importlib.metadata import version

import blinker
import psygnal
import pyee
from langchain_core.callbacks import BaseCallbackHandler, CallbackManagerForLLMRun
from langchain_core.language_models import GenericFakeChatModel
from llama_index_instrumentation.base import BaseEvent
from llama_index_instrumentation.dispatcher import Dispatcher
from llama_index_instrumentation.event_handlers import BaseEventHandler
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from wayflowcore.events import event as wayflow_events
from wayflowcore.events import eventlistener as wayflow

import eventbus
from benchmarks.harness import Contender, Row, compare, cost_over, faster_than
from benchmarks.ours import build_and_deliver, chunk_listeners, ignore, in_block

PEERS = "wayflowcore langchain-core llama-index-instrumentation opentelemetry-sdk blinker pyee psygnal".split()
READY = eventbus.ConversationMessageStreamChunkEvent(chunk="token")


def wayflow_chunks(uninterested: int) -> Contender:
    chunk_class, record = wayflow_events.ConversationMessageStreamChunkEvent, wayflow.record_event
    classes = [wayflow_events.ToolExecutionStartEvent] * uninterested + [chunk_class]
    listeners = [wayflow.GenericEventListener([cls], ignore) for cls in classes]

    def contender(count: int) -> None:
        with wayflow.register_event_listeners(listeners):
            for _ in range(count):
                record(chunk_class(chunk="token"))

    return contender


def langchain_tokens(count: int) -> None:
    class Handler(BaseCallbackHandler):
        def on_llm_new_token(self, token, **kwargs):
            pass

    manager = CallbackManagerForLLMRun(run_id=uuid.uuid4(), handlers=[Handler()], inheritable_handlers=[])
    for _ in range(count):
        manager.on_llm_new_token("token")


class LlamaChunk(BaseEvent):
    chunk: str


class LlamaHandler(BaseEventHandler):
    def handle(self, event, **kwargs):
        pass


def llama_index_chunks(count: int) -> None:
    dispatcher = Dispatcher(event_handlers=[LlamaHandler()], propagate=False)
    for _ in range(count):
        dispatcher.event(LlamaChunk(chunk="token"))


def chunk_rows() -> Iterator[Row]:
    times = compare(
        {
            "ours": in_block(chunk_listeners(), build_and_deliver),
            "ours+99": in_block(chunk_listeners(99), build_and_deliver),
            "wayflow": wayflow_chunks(0),
            "wayflow+99": wayflow_chunks(99),
            "langchain": langchain_tokens,
            "llama": llama_index_chunks,
        }
    )
    work = "Build a chunk event and deliver it to one listener"
    yield faster_than(work, times["ours"], "WayFlow", times["wayflow"], 4)
    yield faster_than(work, times["ours"], "LangChain, which builds no event", times["langchain"], 1)
    yield faster_than(work, times["ours"], "LlamaIndex", times["llama"])
    work = "The same, with 99 uninterested listeners"
    yield faster_than(work, times["ours+99"], "WayFlow", times["wayflow+99"], 25)
    yield cost_over(work, times["ours+99"], "having none", times["ours"], 1.1)


def emitting(emit, *args: object) -> Contender:
    def one_argument(count: int) -> None:
        (event,) = args
        for _ in range(count):
            emit(event)

    def two_arguments(count: int) -> None:
        name, event = args
        for _ in range(count):
            emit(name, event)

    return one_argument if len(args) == 1 else two_arguments


def ready_event_rows() -> Iterator[Row]:
    class Emitter:
        chunk = psygnal.Signal(object)

    blinker_signal, pyee_emitter, psygnal_emitter = blinker.Signal(), pyee.EventEmitter(), Emitter()
    blinker_signal.connect(ignore)
    pyee_emitter.on("chunk", ignore)
    psygnal_emitter.chunk.connect(ignore)
    get_listener = contextvars.ContextVar("listener", default=ignore).get

    def floor(event: object) -> None:
        get_listener()(event)

    peers = {
        "blinker": emitting(blinker_signal.send, READY),
        "pyee": emitting(pyee_emitter.emit, "chunk", READY),
        "psygnal": emitting(psygnal_emitter.chunk.emit, READY),
    }
    times = compare(
        {
            **peers,
            "ours": in_block(chunk_listeners(), emitting(eventbus.record_event, READY)),
            "emit_fast": emitting(psygnal_emitter.chunk.emit_fast, READY),
            "floor": emitting(floor, READY),
        }
    )
    work = "Deliver a ready event"
    for peer in peers:
        yield faster_than(work, times["ours"], peer, times[peer], 2)
    yield faster_than(work, times["ours"], "psygnal's `emit_fast`, which skips its checks", times["emit_fast"])
    yield cost_over(
        work, times["ours"], "the floor: a function that reads one variable and makes one call", times["floor"]
    )


def span_rows() -> Iterator[Row]:
    provider = TracerProvider()
    provider.add_span_processor(SpanProcessor())  # hears the start and the end and does nothing, as our listener does
    tracer = provider.get_tracer("benchmark")

    def otel_span(count: int) -> None:
        for _ in range(count):
            with tracer.start_as_current_span("search", attributes={"query": "weather"}) as span:
                span.set_attribute("result", "sunny")

    def tool_span(count: int) -> None:
        for _ in range(count):
            with eventbus.tool_span("search", {"query": "weather"}) as span:
                span.set_result("sunny")

    def search(query: str) -> str:
        return query

    times = compare(
        {
            "otel": otel_span,
            "span": in_block([ignore], tool_span),
            "traced": emitting(eventbus.traced(kind="tool")(search), "weather"),
            "bare": emitting(search, "weather"),
        }
    )
    peer = "an OpenTelemetry SDK span"
    yield faster_than("A tool span, start to end, one listener", times["span"], peer, times["otel"], 2.5)
    yield faster_than("A `@traced` call when nobody listens", times["traced"], peer, times["otel"], 50)
    yield cost_over("A `@traced` call when nobody listens", times["traced"], "a bare call", times["bare"])


def stream_rows() -> Iterator[Row]:
    def words(count: int) -> str:
        return " ".join(["token"] * (count // 2 + 1))  # LangChain's fake model streams each space as a token too

    async def ours(count: int) -> None:
        async def model() -> None:
            with eventbus.llm_span("model", "hi") as span:
                for word in words(count).split():
                    for token in (word, " "):
                        await eventbus.arecord_event(eventbus.ConversationMessageStreamChunkEvent(chunk=token))
                span.set_result(words(count))

        async for _ in eventbus.stream_events(model()):
            pass

    class Model(GenericFakeChatModel):
        async def _astream(self, messages, stop=None, run_manager=None, **kwargs):
            # The default would send each token through a thread, which is not LangChain's event cost.
            for chunk in self._stream(messages, stop):
                yield chunk

    async def langchain(count: int) -> None:
        async for _ in Model(messages=iter([words(count)])).astream_events("hi", version="v2"):
            pass

    contenders = {
        "ours": lambda count: asyncio.run(ours(count)),
        "langchain": lambda count: asyncio.run(langchain(count)),
    }
    times = compare(contenders, rounds=7, round_seconds=0.1)
    yield faster_than(
        "A token through `stream_events`", times["ours"], "LangChain's `astream_events`", times["langchain"], 10
    )


def import_rows() -> Iterator[Row]:
    samples: dict[str, list[float]] = {"eventbus": [], "opentelemetry.sdk.trace": []}
    for _ in range(15):
        for module, times in samples.items():
            program = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
            # -E, so that a setting in the environment cannot switch off the bytecode cache.
            times.append(float(subprocess.check_output([sys.executable, "-E", "-c", program])))
    ours, theirs = map(statistics.median, samples.values())
    yield faster_than("`import eventbus`", ours, "`import opentelemetry.sdk.trace`", theirs, 1)


def run() -> Iterator[Row]:
    for rows in (chunk_rows, ready_event_rows, span_rows, stream_rows, import_rows):
        yield from rows()
    yield Row("Versions", ", ".join(f"{peer} {version(peer)}" for peer in PEERS))
