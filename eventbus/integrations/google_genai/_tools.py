"""Automatic function calling. The library shows any error to the model, so each span is around its own `try`."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from eventbus import ToolNotFoundEvent, ToolRequest, record_event, tool_span
from eventbus.adapters import ToolAnswer, denial_in, field_at, refusal_in, tool_request

_failures: ContextVar[list[BaseException] | None] = ContextVar("eventbus_google_genai_failures", default=None)


def each_call(response: Any, functions: Any, *, is_async: bool) -> Iterator[tuple[ToolRequest | None, Any]]:
    """Each function call, with a reply that holds it alone. The request is None where no function will run."""
    candidate = response.candidates[0] if response.candidates else None
    for part in field_at(candidate, "content", "parts") or ():
        if candidate and (call := part.function_call):
            content = candidate.content.model_copy(update={"parts": [part]})
            alone = response.model_copy(update={"candidates": [candidate.model_copy(update={"content": content})]})
            request = tool_request(call.name, call.args, call.id)
            if call.name not in functions:
                record_event(ToolNotFoundEvent(tool_request=request))
            yield request if call.name in functions and (is_async or call.args is not None) else None, alone


class ObservedToolCall:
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
        except ToolAnswer as answer:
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
        answer = (field_at(self._parts[-1], "function_response", "response") if self._parts else None) or {}
        block.set_result(answer.get("result", answer.get("error")))
        failure = self._failures[0] if self._failures else None
        if "error" in answer:
            block.set_outcome("error")
        refusal = refusal_in(failure)
        block.end(refusal or failure)
        if refusal and not denial_in(refusal):
            raise refusal

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)


def _answered_by(answer: ToolAnswer, function: Any) -> Callable[..., Any]:
    """The library converts arguments by a function's signature, and names the function in an error."""

    def give(*args: Any, **kwargs: Any) -> Any:
        return answer.give()

    return functools.wraps(function, updated=())(give) if callable(function) else give


def noting_failure(*args: Any, **kwargs: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (failures := _failures.get()) is not None:
            is_wrapped = type(error).__name__ == "FunctionInvocationError"
            failures.append(error.__context__ or error if is_wrapped else error)
        raise
