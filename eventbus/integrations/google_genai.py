"""Records the calls of the `google-genai` SDK. It has no hooks, so this wraps what sends each paid request."""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from eventbus import RetryEvent, Undo
from eventbus._support.optional import require
from eventbus.adapters import Adapter, Patches, contained, field_at, provider_of
from eventbus.integrations._google_genai import tools
from eventbus.integrations._google_genai.call import Call
from eventbus.integrations._google_genai.interactions import Interaction
from eventbus.integrations._google_genai.models import start_call

__all__ = ["instrument", "uninstrument"]

_genai = require("google.genai", "google-genai", __name__)
_Function = Callable[..., Any]
#: By the id of a request's body, or of an interaction's stream.
_open: weakref.WeakValueDictionary[int, Call] = weakref.WeakValueDictionary()


def _provider(client: Any) -> str:
    return "gcp.vertex_ai" if field_at(client, "vertexai") else "gcp.gemini"


def _start(client: Any, http_method: str, path: str, request_dict: Any, *others: Any, **options: Any) -> Call | None:
    if _adapter.is_heard:
        with contained("a google-genai request"):
            if call := start_call(_provider(client), path, request_dict):
                _open[id(request_dict)] = call
                return call
    return None


def _start_interaction(resource: Any, prepared: Any, *others: Any, **options: Any) -> Call | None:
    if _adapter.is_heard:
        with contained("a google-genai request"):
            # Older releases keep no client here.
            provider = provider_of(resource.sdk_configuration.server_url) or _provider(
                field_at(resource, "_api_client")
            )
            return Interaction(provider, field_at(prepared.request, "body") or prepared.body)
    return None


def _answered(call: Call, reply: Any) -> Any:
    if hasattr(reply, "__next__") or hasattr(reply, "__anext__"):
        if not hasattr(reply, "generator"):
            return call.watch(reply)
        reply.generator, _open[id(reply)] = call.watch(reply.generator), call
    else:
        call.take(reply)
        call.end()
    return reply


def _wrap_send(start: Callable[..., Call | None], send: _Function) -> _Function:
    def observed(*args: Any, **kwargs: Any) -> Any:
        if (call := start(*args, **kwargs)) is None:
            return send(*args, **kwargs)
        with call.ending_on_error():
            return _answered(call, send(*args, **kwargs))

    return observed


def _wrap_send_async(start: Callable[..., Call | None], send: _Function) -> _Function:
    async def observed(*args: Any, **kwargs: Any) -> Any:
        if (call := start(*args, **kwargs)) is None:
            return await send(*args, **kwargs)
        with call.ending_on_error():
            return _answered(call, await send(*args, **kwargs))

    return observed


def _wrap_generator(send: _Function) -> _Function:
    def observed(*args: Any, **kwargs: Any) -> Iterator[Any]:  # its request is sent at the first step
        yield from _wrap_send(_start, send)(*args, **kwargs)

    return observed


@contextmanager
def _attempt(http_request: Any) -> Iterator[None]:
    call = _open.get(id(http_request.data))
    if call and call.failure:
        call.block.record(RetryEvent, attempt=call.failure[0], exception=call.failure[1])
        call.block.check_guards()
    try:
        yield
    except Exception as error:
        if call:
            call.failure = (call.failure[0] if call.failure else 0) + 1, error
        raise


def _wrap_try(send: _Function) -> _Function:
    def observed(client: Any, http_request: Any, *args: Any, **kwargs: Any) -> Any:
        with _attempt(http_request):
            return send(client, http_request, *args, **kwargs)

    return observed


def _wrap_try_async(send: _Function) -> _Function:
    async def observed(client: Any, http_request: Any, *args: Any, **kwargs: Any) -> Any:
        with _attempt(http_request):
            return await send(client, http_request, *args, **kwargs)

    return observed


def _wrap_tools(run: _Function) -> _Function:
    def observed(response: Any, function_map: Any) -> Any:
        if not _adapter.is_heard:
            return run(response, function_map)
        parts: list[Any] = []
        for request, alone in tools.each_call(response, function_map, is_async=False):
            with tools.running(request, parts):
                parts += run(alone, function_map)
        return parts

    return observed


def _wrap_tools_async(run: _Function) -> _Function:
    async def observed(response: Any, function_map: Any) -> Any:
        if not _adapter.is_heard:
            return await run(response, function_map)
        parts: list[Any] = []
        for request, alone in tools.each_call(response, function_map, is_async=True):
            with tools.running(request, parts):
                parts += await run(alone, function_map)
        return parts

    return observed


def _wrap_close(close: _Function) -> _Function:
    def observed(stream: Any) -> Any:
        if call := _open.pop(id(stream), None):
            call.abandon()
        return close(stream)

    return observed


@contained("google-genai's interactions")
def _observe_interactions(module: Any) -> None:
    patches = Patches()
    for resource, stream, wrap in (
        (module.GeminiNextGenInteractions, module.eventstreaming.Stream, _wrap_send),
        (module.AsyncGeminiNextGenInteractions, module.eventstreaming.AsyncStream, _wrap_send_async),
    ):
        patches.wrap(resource, "_send_create_once", functools.partial(wrap, _start_interaction))
        patches.wrap(stream, "close", _wrap_close)


@functools.cache
def _observe_interactions_when_loaded() -> None:
    """The library loads them on first use, as that takes a second. These wrappers stay, and lie idle."""
    require("wrapt", "wrapt", __name__).register_post_import_hook(
        _observe_interactions, "google.genai._gaos.google_genai"
    )


def _install(patches: Patches) -> None:
    client, functions = _genai._api_client.BaseApiClient, _genai._extra_utils
    patches.wrap(client, "request", functools.partial(_wrap_send, _start))
    patches.wrap(client, "request_streamed", _wrap_generator)
    patches.wrap(client, "async_request", functools.partial(_wrap_send_async, _start))
    patches.wrap(client, "async_request_streamed", functools.partial(_wrap_send_async, _start))
    patches.wrap(client, "_request_once", _wrap_try)
    patches.wrap(client, "_async_request_once", _wrap_try_async)
    patches.wrap(functions, "get_function_response_parts", _wrap_tools)
    patches.wrap(functions, "get_function_response_parts_async", _wrap_tools_async)
    patches.wrap(functions, "invoke_function_from_dict_args", tools.wrap_invoke)
    patches.wrap(functions, "invoke_function_from_dict_args_async", tools.wrap_invoke_async)
    _observe_interactions_when_loaded()


_adapter = Adapter("google-genai", _install, floor="2.34")


def instrument() -> Undo:
    """Observe every `google.genai` client, also those that exist already."""
    return _adapter.instrument()


def uninstrument() -> None:
    """Undo every `instrument()` call. Requests that have started are reported to their end."""
    _adapter.uninstrument()
