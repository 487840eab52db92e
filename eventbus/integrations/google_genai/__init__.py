"""Records the calls of the `google-genai` SDK. It has no hooks, so this wraps what sends each paid request."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from eventbus import LlmModel, Undo
from eventbus._formats.interactions import InteractionReply
from eventbus._formats.routes import Route, route_of
from eventbus._formats.values import plain
from eventbus._support.optional import require
from eventbus.adapters import Adapter, Patches, around, contained, field_at, provider_of
from eventbus.integrations._beneath import hear_requests_beneath, left_to_the_wire
from eventbus.integrations.google_genai import _tools
from eventbus.integrations.google_genai._exchange import GenaiExchange, start_exchange

__all__ = ["instrument", "uninstrument"]

_genai = require("google.genai", "google-genai", __name__)
# The library gives only a path, and it is a path of this API wherever the client sends it.
_HOST = "generativelanguage.googleapis.com"
_Function = Callable[..., Any]
_Hook = Iterator[_Function | None]
#: The open exchanges, by the id of a request's body or of an interaction's stream.
_open: weakref.WeakValueDictionary[int, GenaiExchange] = weakref.WeakValueDictionary()


def _provider(client: Any) -> str:
    return "gcp.vertex_ai" if field_at(client, "vertexai") else "gcp.gemini"


def _request(client: Any, http_method: str, path: str, request_dict: Any, *others: Any, **options: Any) -> _Hook:
    call = None
    with contained("a google-genai request"):
        path = "/" + path.partition("?")[0]
        if http_method.upper() == "POST" and (route := route_of(_HOST, path, lambda: request_dict)):
            _open[id(request_dict)] = call = start_exchange(route, _provider(client))
    yield from _until_answered(call)


def _interaction(resource: Any, prepared: Any, *others: Any, **options: Any) -> _Hook:
    call = None
    with contained("a google-genai request"):
        # Older releases keep no client here.
        provider = provider_of(resource.sdk_configuration.server_url) or _provider(field_at(resource, "_api_client"))
        body = plain(field_at(prepared.request, "body") or prepared.body)
        model = LlmModel(str(field_at(body, "model") or field_at(body, "agent") or "unknown"))
        call = start_exchange(Route(InteractionReply(), model, body), provider)
    yield from _until_answered(call)


def _until_answered(call: GenaiExchange | None) -> _Hook:
    try:
        yield functools.partial(_answered, call) if call else None
    except BaseException as error:
        if call:
            call.end(error)
        raise


def _answered(call: GenaiExchange, reply: Any) -> Any:
    if not inspect.isgenerator(reply):  # a generator sends its request at its first step
        call.block.expect_no_request()
    if hasattr(reply, "generator"):  # an interaction's stream
        reply.generator, _open[id(reply)] = call.watch(reply.generator), call
    elif hasattr(reply, "__next__") or hasattr(reply, "__anext__"):
        return call.watch(reply)
    else:
        call.take_whole(reply)
    return reply


def _attempt(client: Any, http_request: Any, *others: Any, **options: Any) -> _Hook:
    call = _open.get(id(http_request.data))
    if call and call.failure:
        call.retry(*call.failure)
        call.block.check_guards()
    try:
        yield None
    except Exception as error:
        if call:
            call.failure = (call.failure[0] if call.failure else 0) + 1, error
        raise


def _when_heard(hook: Callable[..., _Hook]) -> Callable[[_Function], _Function]:
    return around(hook, lambda: _adapter.is_heard)


def _wrap_generator(send: _Function) -> _Function:
    heard = _when_heard(_request)(send)

    def observed(*args: Any, **kwargs: Any) -> Iterator[Any]:  # its request is sent at the first step
        yield from heard(*args, **kwargs)

    return observed


def _wrap_tools(run: _Function) -> _Function:
    def observed(response: Any, function_map: Any) -> Any:
        if not _adapter.is_heard:
            return run(response, function_map)
        parts: list[Any] = []
        for request, alone in _tools.each_call(response, function_map, is_async=False):
            with _tools.ObservedToolCall(request, function_map, parts) as functions:
                parts += run(alone, functions)
        return parts

    return observed


def _wrap_tools_async(run: _Function) -> _Function:
    async def observed(response: Any, function_map: Any) -> Any:
        if not _adapter.is_heard:
            return await run(response, function_map)
        parts: list[Any] = []
        for request, alone in _tools.each_call(response, function_map, is_async=True):
            async with _tools.ObservedToolCall(request, function_map, parts) as functions:
                parts += await run(alone, functions)
        return parts

    return observed


def _closing(stream: Any) -> _Hook:
    if call := _open.pop(id(stream), None):
        call.closed()
    yield None


@contained("google-genai's interactions")
def _observe_interactions(module: Any) -> None:
    patches = Patches()
    for resource in (module.GeminiNextGenInteractions, module.AsyncGeminiNextGenInteractions):
        patches.wrap(resource, "_send_create_once", _when_heard(_interaction))
    for name in ("GeminiNextGenDecisions", "AsyncGeminiNextGenDecisions"):
        if hasattr(module, name):  # older releases have no decisions
            patches.wrap(getattr(module, name), "create", _when_heard(left_to_the_wire))
    for stream in (module.eventstreaming.Stream, module.eventstreaming.AsyncStream):
        patches.wrap(stream, "close", around(_closing, lambda: _open))


@functools.cache
def _observe_interactions_when_loaded() -> None:
    """The library loads interactions and decisions on first use, which is slow. Their wrappers stay, and lie idle."""
    require("wrapt", "wrapt", __name__).register_post_import_hook(
        _observe_interactions, "google.genai._gaos.google_genai"
    )


def _install(patches: Patches) -> None:
    hear_requests_beneath(patches)
    client, functions = _genai._api_client.BaseApiClient, _genai._extra_utils
    patches.wrap(client, "request_streamed", _wrap_generator)
    for name in ("request", "async_request", "async_request_streamed"):
        patches.wrap(client, name, _when_heard(_request))
    for name in ("_request_once", "_async_request_once"):
        patches.wrap(client, name, _when_heard(_attempt))
    patches.wrap(functions, "get_function_response_parts", _wrap_tools)
    patches.wrap(functions, "get_function_response_parts_async", _wrap_tools_async)
    for name in ("invoke_function_from_dict_args", "invoke_function_from_dict_args_async"):
        patches.wrap(functions, name, _when_heard(_tools.noting_failure))
    _observe_interactions_when_loaded()


_adapter = Adapter("google-genai", _install, floor="2.34")


def instrument() -> Undo:
    """Observe every `google.genai` client, also those that exist already."""
    return _adapter.instrument()


def uninstrument() -> None:
    """Undo every `instrument()` call. Requests that have started are reported to their end."""
    _adapter.uninstrument()
