"""Turns the bus's events into AG-UI events."""

import dataclasses
from collections.abc import Callable
from typing import Any

from ag_ui import core as ag

import eventbus
from eventbus import EndSpanEvent, Event, MaskingPolicy, StartSpanEvent
from eventbus._text import as_text, unless_masked
from eventbus.integrations.agui._wire import Lane, Speech, Usage, Wire

_Finish = Callable[[Any], object]
_SUBJECT_KEYS = (
    "step.name conversational_component.name retriever.name context_provider.name tool.name model.model_id".split()
)
_RUN_ENDS = (
    eventbus.AgentExecutionFinishedEvent,
    eventbus.FlowExecutionFinishedEvent,
    eventbus.ConversationExecutionFinishedEvent,
)
_CONVERSATIONS = (eventbus.ConversationExecutionStartedEvent, eventbus.ConversationExecutionFinishedEvent)
_MESSAGES = (eventbus.ConversationMessageStreamEndedEvent, eventbus.ConversationMessageAddedEvent)


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a span stands in the run. Its children inherit this."""

    lane: Lane
    in_agent: bool = False
    tool_call_id: str | None = None
    # The outermost model call around it, and how many there are.
    speaker: str | None = None
    depth: int = 0


class Translator:
    def __init__(self, wire: Wire, masking: MaskingPolicy) -> None:
        self._wire = wire
        self._masking = masking
        self._speech = Speech(wire)
        self._top = _Place(wire.run)
        self._places: dict[str | None, _Place] = {}
        # What to do at each open span's end. Several starts by hand may wait under one key.
        self._finishes: dict[object, list[_Finish]] = {}
        self._hand_calls: list[tuple[str, str, _Finish]] = []
        self._asking_messages: dict[str, str | None] = {}
        self.usage = Usage()
        self.interrupts: list[ag.Interrupt] = []
        #: The guard that stopped the run, if a framework swallowed the refusal and returned as usual.
        self.stopped_by: str | None = None

    def add(self, event: Event) -> None:
        self._wire.timestamp = event.timestamp // 1_000_000
        span_id = event.span.span_id if event.span else None
        paid = self.usage.add(event) if eventbus.paid_call(event) else None
        if paid and isinstance(event, eventbus.ModelCallStartEvent) and (paid.is_afterwards or paid.withdraws):
            if paid.completes:
                self._speech.end_stream(paid.completes, "call")  # a stream that outlived that span is over
            if event.owns_span and event.span:  # it gets no step, as it only restates the spend of another span
                self._places[span_id] = self._place_of(event.span.parent_span_id)
            return
        if isinstance(event, StartSpanEvent) and event.owns_span and event.span:
            self._places[span_id] = self._start(event, self._place_of(event.span.parent_span_id), span_id)
            return
        place = self._place_of(span_id)
        speaker = place.speaker or span_id
        if isinstance(event, eventbus.ConversationMessageStreamChunkEvent):
            if self._is_audible(place):
                self._speech.add_chunk(speaker, place.depth, place.lane, event.chunk, event.event_id)
        elif isinstance(event, _MESSAGES):
            self._add_message(event, place, speaker)
        elif isinstance(event, StartSpanEvent):
            self._start(event, place, None)
        elif isinstance(event, EndSpanEvent):
            self._end(event, place, span_id)
        elif isinstance(event, eventbus.CustomEvent | eventbus.ProgressEvent):
            self._add_custom(event, place)

    def _place_of(self, span_id: str | None) -> _Place:
        place = self._places.get(span_id, self._top)
        return place if place.lane.is_open else dataclasses.replace(place, lane=place.lane.nearest_open())

    def _is_audible(self, place: _Place) -> bool:
        """What a tool's own model call says is part of the tool's work, and so is withheld like its result."""
        return place.tool_call_id is None or self._masking.content == "keep"

    def _start(self, event: StartSpanEvent, place: _Place, span_id: str | None) -> _Place:
        if isinstance(event, eventbus.LlmGenerationRequestEvent):
            return dataclasses.replace(place, speaker=place.speaker or span_id, depth=place.depth + 1)
        if isinstance(event, _CONVERSATIONS):
            return place
        info, lane = event.to_tracing_info(masking=self._masking), place.lane
        if isinstance(event, eventbus.ToolExecutionStartEvent):
            call_id, finish = self._start_call(lane, info, info.get("tool_request.id") or event.event_id)
            if span_id is None:
                self._hand_calls.append((event.tool.name, event.tool_request.tool_request_id, finish))
                return place
            place = _Place(lane, place.in_agent, call_id)
        elif isinstance(event, eventbus.AgentExecutionStartedEvent) and span_id:
            if not (place.in_agent or place.tool_call_id):
                return _Place(lane, in_agent=True)
            inner = self._wire.start_subagent(lane, span_id, name=_name(info), parent_tool_call_id=place.tool_call_id)
            place, finish = _Place(inner, in_agent=True), lambda end: self._end_subagent(inner, end)
        else:
            step = self._wire.start_step(lane, _name(info))
            finish = lambda end: self._wire.end_step(lane, step)  # noqa: E731
        self._finishes.setdefault(span_id or _hand_key(info), []).append(finish)
        return place

    def _end(self, event: EndSpanEvent, place: _Place, span_id: str | None) -> None:
        if isinstance(event, eventbus.LlmGenerationResponseEvent):
            self._end_model_call(event, place, span_id)
        elif event.owns_span:
            self._speech.end_stream(span_id)
            self._finish(span_id, event)
        elif isinstance(event, eventbus.ToolExecutionResultEvent):
            self._end_hand_call(event, place)
        else:
            self._finish(_hand_key(event.to_tracing_info(masking=self._masking)), event)
        if isinstance(event, _RUN_ENDS) and not (place.lane.id or place.tool_call_id):
            self.stopped_by = None if event.exception else event.stopped_by
        if event.outcome == "ok" and isinstance(event, eventbus.AgentExecutionFinishedEvent) and not place.lane.id:
            self.interrupts.clear()  # the agent dealt with the pause itself
        elif event.outcome == "interrupted":
            self._add_interrupts(event, place)

    def _add_interrupts(self, event: EndSpanEvent, place: _Place) -> None:
        """The innermost span that paused knows best why, and it ends first."""
        questions = _questions_in(event.exception, self._masking) or ({} if self.interrupts else {event.event_id: {}})
        known = {each.id for each in self.interrupts}
        reason = unless_masked(event.to_tracing_info(masking=self._masking).get("execution_status")) or "interrupted"
        self.interrupts += [
            ag.Interrupt(id=key, reason=str(reason), tool_call_id=place.tool_call_id, **fields)
            for key, fields in questions.items()
            if key not in known
        ]

    def _finish(self, key: object, event: EndSpanEvent) -> None:
        if waiting := self._finishes.get(key):
            waiting.pop(0)(event)
            if not waiting:
                del self._finishes[key]

    def _end_model_call(self, event: eventbus.LlmGenerationResponseEvent, place: _Place, span_id: str | None) -> None:
        reasoning = unless_masked(self._masking.apply(event.completion.reasoning, "completion.reasoning"))
        if reasoning and self._is_audible(place):
            speaker, wanted_id = place.speaker or event.event_id, f"{event.event_id}-reasoning"
            self._speech.add_reasoning(speaker, place.lane, as_text(reasoning), wanted_id)
        if event.completion.finish_reason == "in_progress" and span_id in self._speech.streaming:
            return  # the stream outlives the span, and its message goes on
        is_nested = place.depth > (1 if event.owns_span else 0)
        if is_nested or not self._is_audible(place) or eventbus.is_masked(event.completion.message):
            return
        reply = event.completion.message
        message_id = self._speech.end_stream(span_id, "call") or self._speech.add_whole(
            place.lane, str(reply), "call", event.event_id
        )
        self._asking_messages.update((request.tool_request_id, message_id) for request in reply.tool_requests)

    def _add_message(self, event: Any, place: _Place, speaker: str | None) -> None:
        was_added = isinstance(event, eventbus.ConversationMessageAddedEvent)
        if not was_added and place.speaker:
            return  # the model call's end closes its message
        if not was_added and self._speech.end_stream(speaker, "stream"):
            return
        is_assistant = getattr(event.message, "role", None) == "assistant"
        if is_assistant and self._is_audible(place) and not (was_added and event.streamed):
            self._speech.add_whole(place.lane, str(event.message), "added" if was_added else "stream", event.event_id)

    def _start_call(self, lane: Lane, info: dict[str, Any], request_id: str) -> tuple[str, _Finish]:
        call_id, arguments = self._wire.unique(request_id), info.get("tool_request.inputs", {})
        name, message_id = str(info.get("tool.name")), self._asking_messages.pop(request_id, None)
        # Clients expect an object, and a masked value is text.
        delta = as_text(arguments if isinstance(arguments, dict) else {"arguments": arguments})
        self._wire.write(
            ag.ToolCallStartEvent, lane, tool_call_id=call_id, tool_call_name=name, parent_message_id=message_id
        )
        self._wire.write(ag.ToolCallArgsEvent, lane, tool_call_id=call_id, delta=delta)
        self._wire.write(ag.ToolCallEndEvent, lane, tool_call_id=call_id)
        return call_id, lambda end: self._end_call(lane, call_id, end)

    def _end_call(self, lane: Lane, call_id: str, event: EndSpanEvent) -> None:
        if event.outcome == "interrupted":
            return  # its result comes in the run that resumes this one
        if event.outcome == "ok":
            content = as_text(event.to_tracing_info(masking=self._masking).get("tool_result.output"))
        else:
            content = "{code}: {message}".format_map(describe_error(event.exception, event.outcome, self._masking))
        message_id = self._wire.unique(event.event_id)
        self._wire.write(ag.ToolCallResultEvent, lane, message_id=message_id, tool_call_id=call_id, content=content)

    def _end_hand_call(self, event: eventbus.ToolExecutionResultEvent, place: _Place) -> None:
        """Pairs a result with the request that has its id, or else with the tool's oldest."""
        calls = [call for call in self._hand_calls if call[1] == event.tool_result.tool_request_id]
        if calls := calls or [call for call in self._hand_calls if call[0] == event.tool.name]:
            self._hand_calls.remove(calls[0])
            finish = calls[0][2]
        else:
            info = event.to_tracing_info(masking=self._masking)
            _, finish = self._start_call(place.lane, info, info.get("tool_result.tool_request_id") or event.event_id)
        finish(event)

    def _end_subagent(self, lane: Lane, event: EndSpanEvent) -> None:
        if event.outcome == "ok":
            result = unless_masked(event.to_tracing_info(masking=self._masking).get("output"))
            self._wire.end_subagent(lane, ag.SubagentFinishedEvent, result=result)
        elif event.outcome == "interrupted":
            self._wire.end_subagent(lane, ag.SubagentFinishedEvent, outcome=ag.SubagentFinishedSuspendedOutcome())
        else:
            failure = describe_error(event.exception, event.outcome, self._masking)
            self._wire.end_subagent(lane, ag.SubagentErrorEvent, **failure)

    def _add_custom(self, event: Event, place: _Place) -> None:
        info = event.to_tracing_info(masking=self._masking)
        name, value = str(info["name"]), info.get("data")
        if isinstance(event, eventbus.ProgressEvent):
            name, value = "progress", {"title": info.get("title"), "message": info.get("message")}
        self._wire.write(ag.CustomEvent, place.lane, name=name, value=value)


def _name(info: dict[str, Any]) -> str:
    if info.get("owns_span"):
        return str(info.get("span.name"))
    return str(next((info[key] for key in _SUBJECT_KEYS if key in info), info["name"]))


def _hand_key(info: dict[str, Any]) -> object:
    return info["span_id"], _name(info)


def describe_error(error: BaseException | None, outcome: str, masking: MaskingPolicy) -> dict[str, str]:
    """The `code` is the exception's type, and the `message` is its text if the policy allows that."""
    if error is None or outcome != "error":
        return {"code": outcome, "message": "It failed." if outcome == "error" else f"It was {outcome}."}
    info = eventbus.ExceptionRaisedEvent(exception=error, span=None).to_tracing_info(masking=masking)
    return {"code": str(info["exception.type"]), "message": str(info["exception.message"])}


def _questions_in(error: BaseException | None, masking: MaskingPolicy) -> dict[str, dict[str, Any]]:
    """What each of LangGraph's `interrupt()` calls asks, as an interrupt's fields, by the id that resumes it."""
    pauses = error.args[0] if isinstance(error, eventbus.RunInterrupted) and error.args else None
    questions: dict[str, dict[str, Any]] = {}
    for pause in pauses if isinstance(pauses, list | tuple) else ():
        if isinstance(getattr(pause, "id", None), str):
            value = unless_masked(masking.apply(getattr(pause, "value", None), "data"))
            is_text = value is None or isinstance(value, str)
            questions[pause.id] = {"message": value} if is_text else {"metadata": {"value": value}}
    return questions
