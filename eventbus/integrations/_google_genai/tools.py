"""Automatic function calling. The library shows any error to the model, so each span is around its own `try`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from eventbus import ToolNotFoundEvent, ToolRequest, record_event, tool_span
from eventbus._formats.usage import field_at
from eventbus.adapters import refusal_in, tool_request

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


@contextmanager
def running(request: ToolRequest | None, parts: list[Any]) -> Iterator[None]:
    """The span of one call, which adds its answer to `parts`. A refusal that the library swallowed is raised."""
    if request is None:
        yield
        return
    failures: list[BaseException] = []
    with tool_span(request.name, request) as block:
        token = _failures.set(failures)
        try:
            yield
        finally:
            _failures.reset(token)
        answer = (field_at(parts[-1], "function_response", "response") if parts else None) or {}
        block.set_result(answer.get("result", answer.get("error")))
        if failures:
            if refusal := refusal_in(failures[0]):
                raise refusal
            block.end(failures[0])
        elif "error" in answer:
            block.set_outcome("error")


def noting_failure(*args: Any, **kwargs: Any) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (failures := _failures.get()) is not None:
            is_wrapped = type(error).__name__ == "FunctionInvocationError"
            failures.append(error.__context__ or error if is_wrapped else error)
        raise
