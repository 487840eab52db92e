"""One span block for each pair of start and end events, apart from those of paid calls."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, Unpack

from eventbus import events
from eventbus._core import sources
from eventbus._core.errors import ToolAnswer
from eventbus._core.event import trusted_event
from eventbus._core.span import Span, live_frame
from eventbus._records.annotations import wrong_type
from eventbus._spans.block import Actor, SpanBlock, SpanOptions, own_stop, watch_stops

MessageLike: TypeAlias = events.Message | str | Mapping[str, Any]


_Arguments: TypeAlias = events.ToolRequest | Mapping[str, Any] | None
_Component: TypeAlias = events.ConversationalComponent | str
_Fields: TypeAlias = dict[str, Any]
_Pair: TypeAlias = tuple[type[events.StartSpanEvent], type[events.EndSpanEvent]]
_tool_named: Callable[[str], events.Tool] = functools.lru_cache(maxsize=256)(events.Tool)


class ToolSpanBlock(SpanBlock):
    """The result is whatever the tool returned. Without one, it is the list of chunks so far, if any."""

    def __init__(self, tool: Any, args: Any, options: SpanOptions) -> None:
        self._tool = tool = _tool_named(tool) if type(tool) is str else events.Tool._coerce(tool)
        args = {} if args is None else args
        self._request = args if isinstance(args, events.ToolRequest) else events.ToolRequest(tool.name, args)
        self._chunks: list[object] = []
        SpanBlock.__init__(self, tool.name, options)
        self._lifetime.tool_request = weakref.ref(self._request)

    def add_chunk(self, content: object) -> None:
        """Record part of the result. A guard may raise here to stop the tool."""
        self._chunks.append(content)
        chunk_class = events.ToolExecutionStreamingChunkReceivedEvent
        self.record(chunk_class, tool=self._tool, tool_request=self._request, content=content)

    def _record_end(self, error: BaseException | None, started_at: int, refused: bool) -> None:
        if refused and isinstance(error, ToolAnswer) and error.stands_in:
            self._result, error, refused = error._result, error._error, False
        SpanBlock._record_end(self, error, started_at, refused)

    def _start_event(self, span: Span) -> events.StartSpanEvent:
        fields = {"tool": self._tool, "tool_request": self._request, "span": span, "owns_span": True}
        start = trusted_event(events.ToolExecutionStartEvent, fields)
        self._scope.note_tool(start)
        return start

    def _end_event(self, fields: dict[str, Any]) -> events.EndSpanEvent:
        result = (self._chunks or None) if self._result is None else self._result
        content = result.content if type(result) is events.ToolResult else result
        fields["tool"] = self._tool
        fields["tool_result"] = events.ToolResult(content, self._request.tool_request_id)
        return trusted_event(events.ToolExecutionResultEvent, fields)


def current_tool_request() -> events.ToolRequest | None:
    """The call that the current span stands for, if that is a tool span."""
    frame = live_frame()
    # `bind` adds a frame of its own, so the tool span's frame may lie further out.
    while frame.span and frame.lifetime.tool_request is None and frame.outer.span is frame.span:
        frame = frame.outer
    return frame.lifetime.tool_request() if frame.lifetime.tool_request else None


class _ConfirmationBlock(ToolSpanBlock):
    def _start_event(self, span: Span) -> events.StartSpanEvent:
        start_class = events.ToolConfirmationRequestStartEvent
        return start_class(tool=self._tool, tool_request=self._request, span=span, owns_span=True)

    def _end_event(self, fields: dict[str, Any]) -> events.EndSpanEvent:
        request, answer = self._request, self._result
        if isinstance(answer, events.ToolRequest):
            request = answer
        elif answer is not None:
            reason = answer if isinstance(answer, str) else None
            confirmed = reason is None and bool(answer)
            request = events.ToolRequest(request.name, request.args, request.tool_request_id, confirmed, reason)
        return events.ToolConfirmationRequestEndEvent(tool=self._tool, tool_request=request, **fields)


class _PairBlock(SpanBlock):
    """A span whose start and end events name the same subject, and whose end has one field for the result."""

    def __init__(
        self, name: str, options: SpanOptions, pair: _Pair, both: _Fields, start: _Fields, end: _Fields
    ) -> None:
        """`end` has the field for the result, if there is one, with what it holds until that is set."""
        super().__init__(name, options)
        self._pair, self._subject, self._inputs = pair, both, start
        self._result_field, self._result = next(iter(end.items()), ("", None))

    def _start_event(self, span: Span) -> events.StartSpanEvent:
        return self._pair[0](span=span, owns_span=True, **self._subject, **self._inputs)

    def _end_event(self, fields: dict[str, Any]) -> events.EndSpanEvent:
        if self._result_field:
            fields[self._result_field] = self._result
        return self._pair[1](**self._subject, **fields)


class RunSpanBlock(_PairBlock):
    """The block of an agent, a flow or a conversation."""

    _status: str | None = None
    _messages: tuple[events.Message, ...] = ()

    def set_status(self, execution_status: str) -> None:
        """Say why the run returned, if not because it finished: what it now waits for, say."""
        if not isinstance(execution_status, str):
            raise wrong_type("str for execution_status", execution_status)
        self._status = execution_status

    def set_messages(self, messages: Sequence[MessageLike]) -> None:
        """Set the messages that an agent's or a flow's end event carries."""
        self._messages = tuple(map(events.Message._coerce, messages))

    def _start_event(self, span: Span) -> events.StartSpanEvent:
        self._stops = watch_stops(span)
        if "conversation" in self._subject:
            span.__dict__["conversation_id"] = self._subject["conversation"].conversation_id
        elif self._pair[0] is events.AgentExecutionStartedEvent:
            span.__dict__["agent_path"] = (*span.agent_path, span.name)
            span.__dict__["_agent"] = Actor()
        return super()._start_event(span)

    def _end_event(self, fields: dict[str, Any]) -> events.EndSpanEvent:
        if self._stops and "outcome" not in fields and (reason := own_stop(self._stops, self._scope)):
            fields.update(outcome="cancelled", stopped_by=reason)
        outcome = fields.get("outcome", "ok")
        fields["execution_status"] = self._status or ("finished" if outcome == "ok" else outcome)
        if self._result_field:
            fields["messages"] = self._messages
        return super()._end_event(fields)


def span(name: str, **options: Unpack[SpanOptions]) -> SpanBlock:
    """A span of no particular kind. Its end event has no field for a result; `step_span`'s has."""
    if not isinstance(name, str):
        raise wrong_type("str for the span's name", name)
    return SpanBlock(name, options)


def tool_span(tool: events.Tool | str, args: _Arguments = None, **options: Unpack[SpanOptions]) -> ToolSpanBlock:
    """A tool call. Pass a `ToolRequest` for `args` to keep the model's id for the call."""
    return ToolSpanBlock(tool, args, options)


def tool_confirmation_span(
    tool: events.Tool | str, args: _Arguments = None, **options: Unpack[SpanOptions]
) -> SpanBlock:
    """Asking whether a tool may run. The result is True, False, or the reason for refusing as text."""
    return _ConfirmationBlock(tool, args, options)


def step_span(step: events.Step | str, inputs: object = None, **options: Unpack[SpanOptions]) -> SpanBlock:
    """A step. The result is its outputs, or a `StepResult`."""
    step = events.Step._coerce(step)
    pair = events.StepInvocationStartEvent, events.StepInvocationResultEvent
    given = {"inputs": {} if inputs is None else inputs}
    return _PairBlock(step.name, options, pair, {"step": step}, given, {"step_result": {}})


def retrieval_span(retriever: events.Retriever | str, query: object, **options: Unpack[SpanOptions]) -> SpanBlock:
    """A search. The result is the documents."""
    retriever = events.Retriever._coerce(retriever)
    pair = events.RetrievalStartEvent, events.RetrievalResultEvent
    return _PairBlock(retriever.name, options, pair, {"retriever": retriever}, {"query": query}, {"documents": []})


def context_provider_span(context_provider: events.ContextProvider | str, **options: Unpack[SpanOptions]) -> SpanBlock:
    """Fetching context for an assistant. The result is that context."""
    provider = events.ContextProvider._coerce(context_provider)
    pair = events.ContextProviderExecutionRequestEvent, events.ContextProviderExecutionResultEvent
    return _PairBlock(provider.name, options, pair, {"context_provider": provider}, {}, {"output": ""})


def _component_block(kind: str, component: Any, inputs: object, pair: _Pair, options: SpanOptions) -> RunSpanBlock:
    if type(component) is str:  # converted once here, or each event would make its own copy
        component = events.ConversationalComponent(component, type=kind)
    component = events.ConversationalComponent._coerce(component)
    subject = {"conversational_component": component}
    return RunSpanBlock(component.name, options, pair, subject, {"inputs": inputs}, {"output": None})


def agent_span(name: _Component, inputs: object = None, **options: Unpack[SpanOptions]) -> RunSpanBlock:
    """An agent's run. Its name joins the `agent_path` of this span and of those inside it."""
    pair = events.AgentExecutionStartedEvent, events.AgentExecutionFinishedEvent
    return _component_block("agent", name, inputs, pair, options)


def flow_span(name: _Component, inputs: object = None, **options: Unpack[SpanOptions]) -> RunSpanBlock:
    """A flow's run."""
    pair = events.FlowExecutionStartedEvent, events.FlowExecutionFinishedEvent
    return _component_block("flow", name, inputs, pair, options)


def conversation_span(
    conversation: events.Conversation | str | None = None, **options: Unpack[SpanOptions]
) -> RunSpanBlock:
    """A conversation. Its id, generated if left out, is the `conversation_id` of every span inside it."""
    conversation = events.Conversation._coerce(sources.new_uuid() if conversation is None else conversation)
    pair = events.ConversationExecutionStartedEvent, events.ConversationExecutionFinishedEvent
    return RunSpanBlock(conversation.name or "conversation", options, pair, {"conversation": conversation}, {}, {})
