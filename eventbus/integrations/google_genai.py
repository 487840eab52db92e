"""The `google-genai` SDK: a hint to the wire around each request, and a span for each tool that it runs."""

import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from eventbus import ToolNotFoundEvent, ToolRequest, adapters, record_event, tool_span
from eventbus._support.patches import Function, require, when_imported
from eventbus._wire import switches
from eventbus._wire.sending import SdkCall, one_call_var
from eventbus.integrations._sdk import as_one_call

__all__ = ["instrument", "uninstrument"]

_genai = require("google.genai", "google-genai", __name__)


def _functions_to_run() -> frozenset[str]:
    """Those of the automatic calling loop that is making this request. It leaves its last reply's calls to the user."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module == "google.genai._extra_utils":  # one of a loop's functions has made this request
            break
        if module in ("google.genai.models", "google.genai.chats") and "function_map" in (loop := frame.f_locals):
            is_last = loop.get("is_last_remote_call_afc", loop.get("remaining_remote_calls_afc") == 1)
            return frozenset(() if is_last else loop["function_map"])
    return frozenset()


def _call_of(owner: Any, *args: Any, **kwargs: Any) -> SdkCall | None:
    """`owner` is the API's client, or a resource that may have one."""
    if not _adapter.is_on:
        return None
    is_vertex = adapters.field_at(owner, "vertexai") or adapters.field_at(owner, "_api_client", "vertexai")
    path = urlsplit(str(adapters.field_at(args[0], "url") or "") if args else "").path or "/interactions"
    provider, home = "gcp.vertex_ai" if is_vertex else "gcp.gemini", "generativelanguage.googleapis.com"
    return SdkCall("google", provider, home, path, {}, spanned_tools=_functions_to_run(), holds_last_piece=True)


def _trying(*args: Any, **kwargs: Any) -> Iterator[None]:
    """Around one try, so that a `RetryEvent` has the library's own error."""
    try:
        yield
    except _genai.errors.APIError as error:
        if (call := one_call_var.get()) and call.exchange:
            call.exchange.retry_error = error
        raise


_failures: ContextVar[list[BaseException] | None] = ContextVar("eventbus_google_genai_failures", default=None)


def _each_call(response: Any, functions: Any, *, is_async: bool) -> Iterator[tuple[ToolRequest | None, Any]]:
    """Each function call, with a reply that holds it alone. The request is None where no function will run."""
    candidate = response.candidates[0] if response.candidates else None
    for part in adapters.field_at(candidate, "content", "parts") or ():
        if candidate and (call := part.function_call):
            content = candidate.content.model_copy(update={"parts": [part]})
            alone = response.model_copy(update={"candidates": [candidate.model_copy(update={"content": content})]})
            request = adapters.tool_request(call.name, call.args, call.id)
            if call.name not in functions:
                record_event(ToolNotFoundEvent(tool_request=request))
            yield request if call.name in functions and (is_async or call.args is not None) else None, alone


class _ObservedToolCall:
    """A `with` or `async with` block around one call. It gives the functions with which the library is to make it.

    The library adds its answer to `parts`. A refusal that it has swallowed is raised.
    """

    def __init__(self, request: ToolRequest | None, functions: dict[str, Any], parts: list[Any]) -> None:
        self._block = tool_span(request.name, request) if request else None
        self._functions, self._parts = functions, parts
        self._failures: list[BaseException] = []

    def __enter__(self) -> dict[str, Any]:
        with self._starting():
            if self._block:
                self._block.__enter__()
        return self._functions

    async def __aenter__(self) -> dict[str, Any]:
        with self._starting():
            if self._block:
                await self._block.__aenter__()
        return self._functions

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except adapters.ToolAnswer as answer:
            if answer.stops_run or not self._block:
                raise
            name, self._block = self._block.span.name, None
            self._functions = {name: _answered_by(answer, self._functions[name])}
        self._token = _failures.set(self._failures)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _failures.reset(self._token)
        if not (block := self._block):
            return
        if error:
            return block.end(error)
        answer = (adapters.field_at(self._parts[-1], "function_response", "response") if self._parts else None) or {}
        block.set_result(answer.get("result", answer.get("error")))
        failure = self._failures[0] if self._failures else None
        if "error" in answer:
            block.set_outcome("error")
        refusal = adapters.refusal_in(failure)
        block.end(refusal or failure)
        if refusal and not adapters.denial_in(refusal):
            raise refusal

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)


def _answered_by(answer: adapters.ToolAnswer, function: Any) -> Callable[..., Any]:
    """The library converts arguments by a function's signature, and names the function in an error."""
    return functools.wraps(function, updated=())(lambda *args, **kwargs: answer.give())


def _noting_failure(*args: Any, **kwargs: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (failures := _failures.get()) is not None:
            is_wrapped = type(error).__name__ == "FunctionInvocationError"
            failures.append(error.__context__ or error if is_wrapped else error)
        raise


def _run_tools(run: Function, response: Any, function_map: Any) -> Any:
    parts: list[Any] = []
    for request, alone in _each_call(response, function_map, is_async=False):
        with _ObservedToolCall(request, function_map, parts) as functions:
            parts += run(alone, functions)
    return parts


async def _run_tools_async(run: Function, response: Any, function_map: Any) -> Any:
    parts: list[Any] = []
    for request, alone in _each_call(response, function_map, is_async=True):
        async with _ObservedToolCall(request, function_map, parts) as functions:
            parts += await run(alone, functions)
    return parts


@adapters.contained("google-genai's interactions")
def _observe_interactions(module: Any) -> None:
    """The library loads interactions and decisions on first use, which is slow. Their wrappers stay, and lie idle."""
    for name, method in (("Interactions", "_send_create_once"), ("Decisions", "create")):
        for resource in (f"GeminiNextGen{name}", f"AsyncGeminiNextGen{name}"):
            if name == "Interactions" or hasattr(module, resource):  # older releases have no decisions
                _lasting_patches.wrap(getattr(module, resource), method, functools.partial(as_one_call, _call_of))


def _install(patches: adapters.Patches) -> None:
    patches._undos.append(switches.turn_on())
    client, functions = _genai._api_client.BaseApiClient, _genai._extra_utils
    for name in ("_request", "_async_request"):
        patches.wrap(client, name, functools.partial(as_one_call, _call_of))
        _adapter._hook(client, f"{name}_once", _trying)
    _adapter._reroute(functions, "get_function_response_parts", _run_tools)
    _adapter._reroute(functions, "get_function_response_parts_async", _run_tools_async)
    for name in ("invoke_function_from_dict_args", "invoke_function_from_dict_args_async"):
        _adapter._hook(functions, name, _noting_failure)
    when_imported("google.genai._gaos.google_genai", _observe_interactions)


_lasting_patches = adapters.Patches()
_adapter = adapters.Adapter("google-genai", _install, floor="2.34")
instrument, uninstrument = _adapter.instrument, _adapter.uninstrument
