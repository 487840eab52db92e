"""Plain functions as tools: their description for the model, and calling them without blocking the loop."""

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
import threading
import typing
from collections.abc import Callable
from typing import Any

from eventbus import Tool, ToolRequest

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def normalize(name: str) -> str:
    return name.strip().replace(" ", "_")


class FunctionTool:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function) or not hasattr(function, "__name__"):
            raise TypeError(
                f"a tool is a function with a name, not {type(function).__name__}; for an agent, use as_tool()"
            )
        self.function = function
        self.needs_confirmation = getattr(function, "needs_confirmation", False)
        self._signature = inspect.signature(function)
        named = [
            each
            for each in self._signature.parameters.values()
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        schema = {
            "type": "object",
            "properties": {each.name: _schema_of(each.annotation) for each in named},
            "required": [each.name for each in named if each.default is each.empty],
        }
        self.tool = Tool(normalize(function.__name__), inspect.getdoc(function), schema)

    def prepare(self, request: ToolRequest) -> Callable[[], Any]:
        """Raises ValueError if the arguments do not fit."""
        if list(request.args) == ["arguments"] and "arguments" not in self._signature.parameters:
            raise ValueError(f"the arguments for {self.tool.name} are not a JSON object")
        try:
            self._signature.bind(**request.args)
        except TypeError as error:
            raise ValueError(f"the arguments for {self.tool.name} do not fit: {error}") from None
        return functools.partial(self.function, **request.args)


def _schema_of(annotation: Any) -> dict[str, str]:
    kind = typing.get_origin(annotation) or annotation
    return next(({"type": name} for cls, name in _JSON_TYPES.items() if kind in (cls, cls.__name__)), {})


async def call(function: Callable[[], Any]) -> Any:
    """Await an async function, or run a plain one in a thread that inherits the block."""
    result = function() if inspect.iscoroutinefunction(function) else await _in_thread(function)
    return await result if inspect.isawaitable(result) else result


async def _in_thread(function: Callable[[], Any]) -> Any:
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def work() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except StopIteration as error:  # an asyncio future cannot hold this one
                future.set_exception(RuntimeError(f"the function raised {error!r}"))
            except BaseException as error:
                future.set_exception(error)

    # Not a pool's thread: asyncio.run() and the interpreter's exit would both wait for a hung tool.
    threading.Thread(target=contextvars.copy_context().run, args=[work], name="eventbus tool", daemon=True).start()
    return await asyncio.wrap_future(future)
