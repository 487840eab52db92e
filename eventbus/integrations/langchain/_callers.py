"""What LangChain's callbacks leave out, read from the call that made them.

No callback is given the graph, or told of a pause between two nodes, and early versions withhold a tool call's id.
Where a version's code looks otherwise, these functions say so once, and the run's metadata is all there is.
"""

import inspect
import sys
from types import FrameType

from eventbus._support.log import private_field, warn_not_found
from eventbus.adapters import field_at

_DISPATCHERS = ("eventbus.integrations._langchain.", "langchain_core.callbacks.")
_AGENT_FACTORIES = ("create_agent.", "create_react_agent.")


def _caller_in(package: str) -> FrameType | None:
    """The frame that started the run whose callback this is, if it belongs to that package."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (module := str(frame.f_globals.get("__name__"))).startswith(_DISPATCHERS):
        frame = frame.f_back
    return frame if frame and module.startswith(package) else None


def _local(frame: FrameType, name: str, loss: str) -> object:
    if name not in (variables := frame.f_locals):
        warn_not_found(f"the variable {name} in {frame.f_code.co_qualname}", loss)
    return variables.get(name)


def tool_call_id() -> object:
    """None also for a callback that no tool made, as an application may make one by hand."""
    frame = _caller_in("langchain_core.tools.")
    return frame and _local(frame, "tool_call_id", "tool spans lack the model's id for the call")


def is_awaited() -> bool:
    """Whether a coroutine made this callback. Another handler may start a plain run in the midst of an async start."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not str(frame.f_globals.get("__name__")).startswith("langchain_core.callbacks."):
        frame = frame.f_back
    return frame is not None and bool(frame.f_code.co_flags & inspect.CO_COROUTINE)


def is_model_stream() -> bool:
    frame = _caller_in("langchain_core.language_models.")
    return frame is not None and frame.f_code.co_name in ("stream", "astream")


class GraphCall:
    """One run of a graph."""

    def __init__(self, frame: FrameType) -> None:
        self._frame = frame

    @property
    def is_agent(self) -> bool:
        """A prebuilt agent is a plain graph, whose model node is a function that its factory has defined."""
        loss = "a prebuilt agent may be recorded as a flow"
        graph = _local(self._frame, "self", loss)
        nodes = graph and private_field(graph, "nodes", loss)
        names = (field_at(nodes, node, "bound", "func", "__qualname__") for node in ("model", "agent"))
        return any(str(name).startswith(_AGENT_FACTORIES) for name in names)

    @property
    def pause(self) -> str | None:
        """Once the graph has returned: the kind of breakpoint that it stopped at, if any."""
        loss = "a graph that stops at a breakpoint is recorded as finished"
        loop = _local(self._frame, "loop", loss)
        status = loop and private_field(loop, "status", loss)
        return str(status) if status in ("interrupt_before", "interrupt_after") else None


def warn_of_hidden_graph() -> None:
    """For a run whose metadata says that it is a graph's, though `graph_call` found none."""
    warn_not_found("LangGraph among a callback's callers", "prebuilt agents and breakpoints may not be recognised")


def graph_call() -> GraphCall | None:
    frame = _caller_in("langgraph.pregel")
    return GraphCall(frame) if frame and frame.f_code.co_name in ("stream", "astream") else None
