"""Tools: requests, results, confirmation and streaming."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeAlias

import attrs

from eventbus._core import sources
from eventbus._core.event import Event
from eventbus._core.scope import scope_var
from eventbus._records.annotations import FRAGMENT, SPARSE, TOOL_NAME, Accepts, Convert, Copied, Key, Public
from eventbus._records.bundled import bundled
from eventbus._records.record import Payload
from eventbus._support.fork import lazy_import
from eventbus.events._base import EndSpanEvent, Flag, StartSpanEvent


@bundled
class Tool(Payload):
    """A tool. `parameters` is the JSON schema of its arguments."""

    name: Public[str]
    description: Annotated[str | None, SPARSE] = None
    parameters: Annotated[Mapping[str, Any] | None, SPARSE] = None

    @classmethod
    def _from_mapping(cls, fields: Mapping[str, Any]) -> Self:
        """Also reads the tool definitions of OpenAI and Anthropic."""
        inner = fields["function"] if isinstance(fields.get("function"), Mapping) else fields
        name: Any = inner.get("name", inner.get("type"))
        return cls(name, inner.get("description"), inner.get("parameters", inner.get("input_schema")))

    def _tool_names(self) -> list[str]:
        return [self.name]


@bundled
class ToolRequest(Payload):
    """One call of a tool. Its id is generated if left out."""

    name: Annotated[str, TOOL_NAME]
    args: Annotated[Mapping[str, Any], Key("inputs")] = attrs.field(factory=dict)
    tool_request_id: Annotated[Public[str], Key("id")] = attrs.field(factory=sources.new_request_id)
    confirmed: Annotated[Public[bool | None], Key("tool_execution_confirmed"), SPARSE] = None
    rejection_reason: Annotated[str | None, Key("tool_rejection_reason"), SPARSE] = None

    @classmethod
    def _from_mapping(cls, fields: Mapping[str, Any]) -> Self:
        """Also reads the tool calls of OpenAI and LangChain."""
        given = {**fields, **fields.get("function", {})}
        for foreign in ("function", "type", "index"):
            given.pop(foreign, None)
        if request_id := given.pop("id", None):
            given["tool_request_id"] = request_id
        if "arguments" in given:
            given["args"] = _parse_arguments(given.pop("arguments"))
        return cls(**given)


def _parse_arguments(arguments: object) -> object:
    if isinstance(arguments, str):
        with lazy_import():
            import json

        try:
            parsed = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            parsed = None
        return parsed if isinstance(parsed, dict) else {"arguments": arguments}
    return arguments


@bundled
class ToolResult(Payload):
    """What a tool returned."""

    content: Annotated[Copied, Key("output")]
    tool_request_id: Public[str | None] = None

    _holds_mapping: ClassVar[bool] = True


def _as_request(value: Any) -> ToolRequest:
    """In an event, a mapping is the request's arguments. The event fills in the name."""
    return ToolRequest("", value) if isinstance(value, Mapping) else ToolRequest._coerce(value)


def _name_request(event: Any) -> None:
    if not event.tool_request.name:
        object.__setattr__(event, "tool_request", attrs.evolve(event.tool_request, name=event.tool.name))


_RequestField: TypeAlias = Annotated[Accepts[ToolRequest], Convert(_as_request)]


@bundled
class ToolExecutionStartEvent(StartSpanEvent):
    """A tool is about to run. An `inferred` one has run already: a request has answered a reply that asked for it."""

    tool: Accepts[Tool]
    tool_request: _RequestField
    inferred: Flag = None

    def _complete(self) -> None:
        _name_request(self)
        self._on_arrival()  # here for one that is recorded by hand, as `_on_record` would slow every tool's span

    def _on_arrival(self) -> None:
        if not self.inferred:
            scope_var.get().note_tool(self)

    @property
    def _refusable(self) -> bool:  # type: ignore[override]
        return not self.inferred


@bundled
class ToolExecutionResultEvent(EndSpanEvent):
    """A tool has returned, failed or been cancelled."""

    tool: Accepts[Tool]
    tool_result: Accepts[ToolResult]
    inferred: Flag = None


@bundled
class ToolExecutionStreamingChunkReceivedEvent(Event):
    """A running tool produced part of its result."""

    tool: Accepts[Tool]
    tool_request: _RequestField
    content: Annotated[Copied, FRAGMENT]

    _complete = _name_request
    _refusable: ClassVar[bool] = True
    _tracing_keys: ClassVar[dict[str, str]] = {"tool_request.id": "tool_request.tool_request_id"}


@bundled
class ToolConfirmationRequestStartEvent(StartSpanEvent):
    """Someone is being asked whether a tool may run."""

    tool: Accepts[Tool]
    tool_request: _RequestField

    _complete = _name_request


@bundled
class ToolConfirmationRequestEndEvent(EndSpanEvent):
    """The answer is in the request's `confirmed` and `rejection_reason`."""

    tool: Accepts[Tool]
    tool_request: _RequestField

    _complete = _name_request
    _tracing_keys: ClassVar[dict[str, str]] = {
        key: key for key in ("tool_request.tool_execution_confirmed", "tool_request.tool_rejection_reason")
    }


@bundled
class ToolNotFoundEvent(Event):
    """A model asked for a tool that does not exist."""

    tool_request: _RequestField
