"""Plain functions as tools: their description for the model, and calling them without blocking the loop."""

import asyncio
import concurrent.futures
import contextvars
import functools
import inspect
import sys
import threading
import traceback
import typing
import warnings
from collections.abc import Callable
from contextvars import ContextVar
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
        parameters = self._signature.parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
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


# The modules through which other frameworks call tools.
_TOOL_RUNNERS = """agents.tool autogen_core.tools crewai.tools fastmcp.tools google.adk.tools google.genai mcp.server
    langchain_core.tools llama_index.core.tools pydantic_ai smolagents wayflowcore.tools""".split()
# A tool that was handed to a thread or a task has only these above it, whoever handed it over.
_SCHEDULERS = ("anyio", "asyncio", "concurrent.futures")

_confirmed: ContextVar[object] = ContextVar("eventbus.confirmed_tool", default=None)


def needs_confirmation(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the tool, marked so that the agent asks its `confirm` function before each call.

    Nothing else asks. So it raises `PermissionError` as another framework's tool, and warns if it is called directly.
    """
    name = getattr(function, "__name__", type(function).__name__)
    # Decorators copy a function's attributes, so the key is found through them, and through a second mark.
    key = getattr(function, "_confirmation_key", None) or object()

    def call_plain(*args: Any, **kwargs: Any) -> Any:
        _check(name, key)
        return function(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        _check(name, key)
        return await function(*args, **kwargs)

    marked = call_async if inspect.iscoroutinefunction(function) else call_plain
    marked.__name__ = name
    functools.update_wrapper(marked, function)
    vars(marked).update(needs_confirmation=True, _confirmation_key=key)
    return marked


def allow(tool: Callable[..., Any]) -> None:
    """Let this tool run in the current task, which lasts for one call."""
    _confirmed.set(getattr(tool, "_confirmation_key", None))


def _check(name: str, key: object) -> None:
    if _confirmed.get() is key:
        return
    problem = f"the tool {name!r} needs confirmation, which only eventbus.agent.AgentExecutor asks for"
    if _is_called_as_a_tool():
        raise PermissionError(f"{problem}, so it was not run; replace the mark with ToolPolicy(confirm=...)")
    warnings.warn(f"{problem}, and it is running unconfirmed", RuntimeWarning, stacklevel=3)


def _is_called_as_a_tool() -> bool:
    modules = [f"{frame.f_globals.get('__name__')}." for frame, _ in traceback.walk_stack(sys._getframe())]
    callers = [module for module in modules if not module.startswith("eventbus.")]
    if any(module.startswith(f"{runner}.") for module in callers for runner in _TOOL_RUNNERS):
        return True
    is_scheduled = bool(callers) and callers[0].startswith(tuple(f"{name}." for name in _SCHEDULERS))
    return is_scheduled and any(runner in sys.modules for runner in _TOOL_RUNNERS)
