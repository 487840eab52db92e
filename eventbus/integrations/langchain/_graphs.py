"""What LangChain's callbacks leave out: which runs are graphs and agents, their breakpoints, and unknown tools.

No callback is given the graph, so it is read from the stack frame that made the callback. Where a version's code looks
otherwise, that is logged once, and the run's metadata is all there is.
"""

import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from eventbus import Tool, ToolRequest
from eventbus._formats.values import text_or_none
from eventbus._support.log import private_field, warn_not_found
from eventbus.adapters import field_at, tool_request

_DISPATCHERS = ("eventbus.integrations.langchain.", "eventbus._support.", "langchain_core.callbacks.")
_CREATE_AGENT = "langchain_create_agent"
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
    """The model's id for a tool's call, which early versions keep from the callback. None if no tool made that."""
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

    @functools.cached_property
    def is_agent(self) -> bool:
        """A prebuilt agent is a plain graph, whose model node is a function that its factory has defined."""
        loss = "a prebuilt agent may be recorded as a flow"
        graph = _local(self._frame, "self", loss)
        nodes = graph and private_field(graph, "nodes", loss)
        names = (field_at(nodes, node, "bound", "func", "__qualname__") for node in ("model", "agent"))
        return any(str(name).startswith(_AGENT_FACTORIES) for name in names)

    def tools_with_spans(self, offered: Sequence[Tool]) -> set[str] | None:
        """Those that a `ToolNode` of this graph runs, or None if it runs whatever the model may ask for."""
        names = self._tool_node_names
        runs_all = self.is_agent or (names and offered and all(tool.name in names for tool in offered))
        return None if runs_all else names

    @functools.cached_property
    def _tool_node_names(self) -> set[str]:
        nodes = [field_at(node, "bound") for node in (field_at(self._frame.f_locals, "self", "nodes") or {}).values()]
        nodes += [field_at(node, "runnable") for node in nodes]  # as `with_fallbacks` wraps one
        return {name for node in nodes for name in field_at(node, "tools_by_name") or ()}

    @property
    def pause(self) -> str | None:
        """Once the graph has returned: the kind of breakpoint that it stopped at, if any."""
        loss = "a graph that stops at a breakpoint is recorded as finished"
        loop = _local(self._frame, "loop", loss)
        status = loop and private_field(loop, "status", loss)
        return str(status) if status in ("interrupt_before", "interrupt_after") else None


def graph_call() -> GraphCall | None:
    frame = _caller_in("langgraph.pregel")
    return GraphCall(frame) if frame and frame.f_code.co_name in ("stream", "astream") else None


def is_graph(metadata: dict[str, Any], call: GraphCall | None) -> bool:
    """Every run inside a graph names its node, so a subgraph counts as a step."""
    is_marked = metadata.get("ls_integration") in ("langgraph", _CREATE_AGENT)
    is_outermost = (call is not None or is_marked) and "langgraph_node" not in metadata
    if is_outermost and call is None:
        warn_not_found("LangGraph among a callback's callers", "prebuilt agents and breakpoints may not be recognised")
    return is_outermost


def is_node(run: dict[str, Any]) -> bool:
    return any(str(tag).startswith("graph:step:") for tag in run.get("tags") or ())


def agent_name(name: str, run: dict[str, Any], call: GraphCall | None) -> str | None:
    """None unless the run is an agent. All that runs inside an agent inherits its marks, but not its name."""
    metadata = run.get("metadata") or {}
    marked = text_or_none(metadata.get("lc_agent_name"))
    is_prebuilt = call is not None and call.is_agent
    if is_graph(metadata, call):
        return marked or (name if is_prebuilt or metadata.get("ls_integration") == _CREATE_AGENT else None)
    return name if is_prebuilt or (name == marked and not is_node(run)) else None


def open_calls(inputs: object) -> list[Any]:
    """The tool calls in a run's input that have no answer yet."""
    calls: dict[object, Any] = {}
    for item in _items(inputs):
        if isinstance(item, ToolMessage):
            calls.pop(item.tool_call_id, None)
        else:
            calls.update({call["id"]: call for call in (item.tool_calls if isinstance(item, AIMessage) else [item])})
    return list(calls.values())


def unknown_tool_requests(inputs: object, outputs: object) -> list[ToolRequest]:
    """The calls that were open in a run's input, and that `ToolNode` has answered with its text for no such tool."""
    unknown = {
        (item.tool_call_id, item.name)
        for item in _items(outputs)
        if isinstance(item, ToolMessage)
        and item.status == "error"
        and str(item.content).startswith(f"Error: {item.name} is not a valid tool")
    }
    if not unknown:
        return []
    asked = [call for call in open_calls(inputs) if (call["id"], call["name"]) in unknown]
    return [tool_request(call["name"], call["args"], call["id"]) for call in asked]


def _items(value: object, depth: int = 3) -> Iterator[Any]:
    """The tool calls, and the messages that make or answer them, in each shape that `ToolNode` takes or gives."""
    bases = type(value).__mro__  # `isinstance` is slow for a Pydantic model
    if BaseMessage in bases:
        if AIMessage in bases or ToolMessage in bases:
            yield value
    elif isinstance(value, dict) and value.get("type") == "tool_call":
        yield value
    elif depth and isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _items(item, depth - 1)
    elif depth and "messages" in getattr(value, "__dict__", ()):  # a state that is a dataclass or a Pydantic model
        yield from _items(vars(value)["messages"], depth - 1)
