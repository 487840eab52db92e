"""A WayFlow listener that records each event as ours, with a span of ours for each of WayFlow's."""

from collections.abc import Callable
from typing import Any

import eventbus as bus
from eventbus.adapters import OpenRuns, Patches, contained, denial_in, field_at
from eventbus.integrations.wayflow import _payloads as read
from eventbus.integrations.wayflow._gates import Gates

# For each class of span: what the names of its two events start with, and our block for it.
_SPANS: dict[str, tuple[str, Callable[[Any], bus.SpanBlock]]] = {
    "LlmGenerationSpan": ("Llm", lambda s: bus.llm_span(read.model(s.llm), read.prompt(s.prompt)).as_request()),
    "ToolExecutionSpan": ("ToolExecution", lambda s: bus.tool_span(read.tool(s.tool), read.request(s.tool_request))),
    "StepInvocationSpan": ("Step", lambda s: bus.step_span(s.step.name, s.inputs)),
    "ContextProviderExecutionSpan": ("Context", lambda s: bus.context_provider_span(s.context_provider.name)),
    "AgentExecutionSpan": ("Agent", lambda s: bus.agent_span(read.component(s.conversational_component))),
    "FlowExecutionSpan": ("Flow", lambda s: bus.flow_span(read.component(s.conversational_component))),
    "ConversationSpan": ("ConversationExecution", lambda s: bus.conversation_span(s.conversation.conversation_id)),
    "Span": ("ConversationalComponent", lambda s: bus.span(s.name or type(s).__name__)),
}
# A run that waits for the user's next message has done its turn. Any other wait is a pause within the turn.
_TURN_IS_OVER = ("finished", "user_message_request")


def set_status(block: bus.RunSpanBlock, status: Any) -> None:
    name, last = read.status(status), field_at(status, "message")
    block.set_status(name)
    block.set_result(last.content if last else field_at(status, "output_values"))
    if name not in _TURN_IS_OVER:
        block.set_outcome("interrupted")


class Listener:
    """`library` is the module `wayflowcore.tracing.span`, and `events` is `wayflowcore.events.event`."""

    def __init__(self, library: Any, events: Any, is_heard: Callable[[], bool], patches: Patches) -> None:
        self._library, self._events, self._is_heard = library, events, is_heard
        self._runs: OpenRuns[Any] = OpenRuns()
        self._gates = Gates(library, patches)

    @contained("a WayFlow event")
    def __call__(self, event: Any) -> None:
        kind = next(cls.__name__ for cls in type(event).__mro__ if cls.__module__ == self._events.__name__)
        span: Any = getattr(event, "span", None)
        prefix, make_block = _SPANS[next((c.__name__ for c in type(span).__mro__ if c.__name__ in _SPANS), "Span")]
        # A chunk, a confirmation or a client's tool is also a start or an end, and names the span around it.
        is_own = span and kind.startswith((prefix, "StartSpan", "EndSpan")) and "Chunk" not in kind
        if is_own and isinstance(event, self._events.EndSpanEvent):
            self._finish(span, event)
        elif not self._is_heard():
            return
        elif is_own and not self._runs.get(span.span_id):
            self._gates.start(span, block := make_block(span))
            self._runs.add(span.span_id, block)
            # A model's span may be suspended in a stream, where its consumer's work is not part of it.
            block.expect_request(own_chunks=True) if isinstance(block, bus.LlmSpanBlock) else block.make_current()
        elif kind != "ExceptionRaisedEvent":  # our spans report exceptions
            self._record(kind, event)
            result = field_at(event, "message", "tool_result", "content")
            if isinstance(result, bus.RunStopped) and not denial_in(result):
                raise result  # WayFlow has made a refusal into a tool's result, and would carry on

    def model_call(self) -> bus.LlmSpanBlock | None:
        """The innermost open span here, if it is a model's."""
        blocks = (self._runs.get(span.span_id) for span in reversed(self._library.get_active_span_stack()))
        block = next(filter(None, blocks), None)
        return block if isinstance(block, bus.LlmSpanBlock) else None

    def end(self, span: Any, error: BaseException | None) -> None:
        if block := self._runs.pop(span.span_id):
            block.end(error)

    def _finish(self, span: Any, event: Any) -> None:
        if (block := self._runs.pop(span.span_id)) is None:
            return
        output = field_at(event, "tool_result", "content")
        failure = output if isinstance(output, Exception) else None  # WayFlow makes a tool's error its result
        with contained("the result of a WayFlow span"):
            if status := field_at(event, "execution_status"):
                set_status(block, status)
            elif reply := field_at(event, "completion"):
                block.set_result(read.completion(reply))
            elif result := field_at(event, "step_result"):
                block.set_result(read.step_result(result))
            elif failure is None:
                block.set_result(getattr(event, "output", output))
        block.end(failure)

    def _record(self, kind: str, event: Any) -> None:
        ours: Any = bus.CustomEvent if kind == "Event" else getattr(bus, kind)
        call = self.model_call() if kind.startswith("ConversationMessageStream") else None
        if not bus.has_listeners(ours) or (call and kind.endswith("ChunkEvent")):  # a model's stream records its own
            return
        names = (type(event) if kind == "Event" else getattr(self._events, kind)).__dataclass_fields__
        given = {name: getattr(event, name) for name in names if name not in ("name", "event_id", "timestamp", "span")}
        if kind == "Event":
            return bus.record_event(ours(name=event.name or type(event).__name__, data=given))
        fields = {name: read.READERS.get(name, _same)(value) for name, value in given.items() if value is not None}
        call.record(ours, **fields) if call else bus.record_event(ours(**fields))


def _same(value: object) -> object:
    return value
