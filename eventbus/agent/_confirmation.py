"""The mark on a tool that must not run until someone has agreed."""

import functools
import inspect
import sys
import traceback
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# The modules through which other frameworks call tools.
_TOOL_RUNNERS = (
    "agents.tool",
    "autogen_core.tools",
    "crewai.tools",
    "fastmcp.tools",
    "google.adk.tools",
    "google.genai",
    "langchain_core.tools",
    "llama_index.core.tools",
    "mcp.server",
    "pydantic_ai",
    "smolagents",
    "wayflowcore.tools",
)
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
