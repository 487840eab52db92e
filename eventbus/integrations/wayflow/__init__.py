"""Records WayFlow's agents, flows and model calls."""

import contextlib
import inspect
from collections.abc import AsyncIterator
from typing import Any

import eventbus as bus
from eventbus import Undo
from eventbus._support.optional import require
from eventbus.adapters import Adapter, Patches, contained, openai_usage, provider_of
from eventbus.integrations._beneath import hear_requests_beneath
from eventbus.integrations.wayflow._listener import Listener, set_status

__all__ = ["instrument", "uninstrument"]


def _module(name: str) -> Any:
    return require(f"wayflowcore.{name}", "wayflowcore", "eventbus.integrations.wayflow")


# These are never undone, so that a span which is open when the adapter goes off still ends.
_lasting = Patches()
_listener = Listener(_module("tracing.span"), _module("events.event"), lambda: _adapter.is_heard, _lasting)


def _listeners(original: Any) -> Any:
    # WayFlow's own blocks reach one context only. Ours comes first, since a later one may raise.
    return [_listener, *original()] if bus.has_listeners() else original()


def _end_span(original: Any, span: Any, exception: BaseException | None = None) -> Any:
    # WayFlow's end events do not say how a span ended.
    _listener.end(span, exception)
    return original(span, exception)


async def _execute(original: Any, conversation: Any, *args: Any, **kwargs: Any) -> Any:
    outer = bus.get_current_span()
    if not _adapter.is_heard or (outer and outer.conversation_id is not None):
        return await original(conversation, *args, **kwargs)
    with bus.conversation_span(conversation.conversation_id or conversation.id) as block:
        status = await original(conversation, *args, **kwargs)
        with contained("a WayFlow conversation's status"):
            set_status(block, status)
        return status


def _stream(original: Any, *args: Any, **kwargs: Any) -> Any:
    return _with_chunks(original(*args, **kwargs)) if _adapter.is_heard else original(*args, **kwargs)


async def _with_chunks(stream: Any) -> AsyncIterator[Any]:
    """WayFlow has events only for the chunks that reach a conversation."""
    call = None
    async with contextlib.aclosing(stream):
        async for kind, message in stream:
            if call := call or _listener.model_call():
                call.expect_no_request()
                if kind.name == "TEXT_CHUNK" and message and message.content:
                    try:
                        call.add_chunk(message.content)
                    except bus.RunStopped as stop:
                        call.end(stop)
                        raise
            yield kind, message
            if call and not call.saw_request:  # WayFlow announces a stream before it sends the request
                call.expect_request(own_chunks=True)


async def _embed(original: Any, request_params: Any, **options: Any) -> Any:
    if not _adapter.is_heard:
        return await original(request_params, **options)
    model = bus.LlmModel(request_params["json"]["model"], provider_of(request_params["url"]))
    async with bus.model_span("embeddings", model, request_params["json"]["input"]).as_request() as block:
        reply = await original(request_params, **options)
        with contained("a WayFlow embedding's reply"):
            usage = openai_usage({**(reply.get("usage") or {}), "completion_tokens": 0})
            block.set_result([item["embedding"] for item in reply["data"]], token_usage=usage)
        return reply


def _thread_pool(original: Any, **options: Any) -> Any:
    # A synchronous call under a running loop, as in a notebook, moves to a thread that would have no listeners.
    return (bus.ThreadPoolExecutor if _adapter.is_heard else original)(**options)


def _install(patches: Patches) -> None:
    hear_requests_beneath(patches)

    def wrap(owner: Any, name: str, wrapper: Any, using: Patches = patches) -> None:
        using.wrap(owner, name, lambda original: _in_place_of(original, wrapper))

    wrap(_module("events.eventlistener"), "get_event_listeners", _listeners, _lasting)
    wrap(_module("tracing.span").Span, "end", _end_span, _lasting)
    wrap(_module("conversation").Conversation, "execute_async", _execute)
    wrap(_module("models.llmmodel").LlmModel, "stream_generate_async", _stream)
    wrap(_module("models.geminimodel").GeminiModel, "stream_generate_async", _stream)
    wrap(_module("embeddingmodels.openaicompatiblemodel"), "request_post_with_retries", _embed)
    wrap(_module("_utils.async_helpers"), "ThreadPoolExecutor", _thread_pool)
    bus.RunInterrupted.register(_module("executors._executor").ExecutionInterruptedException)


def _in_place_of(original: Any, wrapper: Any) -> Any:
    """WayFlow asks whether some functions are coroutine functions."""

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(original, *args, **kwargs)

    if inspect.iscoroutinefunction(wrapper):
        return call_async
    return lambda *args, **kwargs: wrapper(original, *args, **kwargs)


_adapter: Adapter = Adapter("wayflowcore", _install, floor="26.3.1")


def instrument() -> Undo:
    """Make every WayFlow run that starts inside a block report to it."""
    return _adapter.instrument()


def uninstrument() -> None:
    """Undo every `instrument()` call. Spans that have started are reported to their end."""
    _adapter.uninstrument()
