"""Recognises LangGraph's graphs, agents and unknown tools, for which LangChain has no callbacks of their own."""

from collections.abc import Iterator
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from eventbus import ToolRequest
from eventbus._formats.values import text_or_none
from eventbus.adapters import tool_request
from eventbus.integrations.langchain._callers import GraphCall, warn_of_hidden_graph

_CREATE_AGENT = "langchain_create_agent"


def is_graph(metadata: dict[str, Any], call: GraphCall | None) -> bool:
    """Every run inside a graph names its node, so a subgraph counts as a step."""
    is_marked = metadata.get("ls_integration") in ("langgraph", _CREATE_AGENT)
    is_outermost = (call is not None or is_marked) and "langgraph_node" not in metadata
    if is_outermost and call is None:
        warn_of_hidden_graph()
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
