"""What goes to the browser: events that keep the protocol's rules, each text once, and the run's usage."""

import dataclasses
import functools
from collections import Counter, deque
from typing import Any

from ag_ui import core as ag

from eventbus import UNMASKED, EndSpanEvent, Event, LlmModel, MaskingPolicy, PaidCall, TokenUsage
from eventbus._spend.calls import CallEntry, CallReader, CallState

# How many messages back a repeat is looked for.
_REMEMBERED = 256
# The protocol's name for each count, and ours.
_COUNTS = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "total_tokens": "total_tokens",
    "reasoning_tokens": "reasoning_tokens",
    "cached_input_tokens": "cached_tokens",
    "cache_write_input_tokens": "cache_write_tokens",
}


@dataclasses.dataclass(eq=False)
class Lane:
    """The run itself, or one sub-agent in it."""

    id: str | None = None
    outer: "Lane | None" = None
    is_open: bool = True
    messages: dict[str, None] = dataclasses.field(default_factory=dict)
    steps: dict[str, None] = dataclasses.field(default_factory=dict)
    subagents: dict["Lane", None] = dataclasses.field(default_factory=dict)

    def nearest_open(self) -> "Lane":
        """Work in a thread can outlive the sub-agent that started it."""
        return self if self.is_open or self.outer is None else self.outer.nearest_open()


class Wire:
    """Keeps the protocol's rules on what may be open, reused and closed."""

    def __init__(self) -> None:
        self.run = Lane()
        self.timestamp: int | None = None
        self._pending: list[ag.BaseEvent] = []
        self._uses = Counter[str]()

    def take(self) -> list[ag.BaseEvent]:
        taken, self._pending = self._pending, []
        return taken

    def write(self, event_class: type[ag.BaseEvent], lane: Lane | None = None, **fields: Any) -> None:
        if lane and (lane_id := lane.nearest_open().id):
            fields["subagent_run_id"] = lane_id
        self._pending.append(event_class(timestamp=self.timestamp, **fields))

    def unique(self, wanted: str) -> str:
        """Some models give every call the same id, and a client would merge those calls."""
        given = wanted
        while given in self._uses:
            self._uses[wanted] += 1
            given = f"{wanted}-{self._uses[wanted]}"
        self._uses[given] = 1
        return given

    def start_message(self, lane: Lane, wanted_id: str) -> str:
        message_id = self.unique(wanted_id)
        lane.messages[message_id] = None
        self.write(ag.TextMessageStartEvent, lane, message_id=message_id, role="assistant")
        return message_id

    def end_message(self, lane: Lane, message_id: str) -> None:
        if message_id in lane.messages:
            del lane.messages[message_id]
            self.write(ag.TextMessageEndEvent, lane, message_id=message_id)

    def start_step(self, lane: Lane, wanted_name: str) -> str:
        name, number = wanted_name, 1
        while name in lane.steps:
            number += 1
            name = f"{wanted_name} ({number})"
        lane.steps[name] = None
        self.write(ag.StepStartedEvent, lane, step_name=name)
        return name

    def end_step(self, lane: Lane, name: str) -> None:
        if name in lane.steps:
            del lane.steps[name]
            self.write(ag.StepFinishedEvent, lane, step_name=name)

    def start_subagent(self, outer: Lane, wanted_id: str, **fields: Any) -> Lane:
        lane = Lane(self.unique(wanted_id), outer)
        outer.subagents[lane] = None
        self.write(ag.SubagentStartedEvent, lane, parent_subagent_run_id=outer.id, **fields)
        return lane

    def end_subagent(self, lane: Lane, event_class: type[ag.BaseEvent], **fields: Any) -> None:
        if lane.is_open and lane.outer:
            self.end_all_in(lane)
            self.write(event_class, lane, **fields)
            lane.is_open = False
            del lane.outer.subagents[lane]

    def end_all_in(self, lane: Lane) -> None:
        for subagent in reversed([*lane.subagents]):
            self.end_subagent(subagent, ag.SubagentErrorEvent, message="Its caller ended first.", code="unfinished")
        for message_id in [*lane.messages]:
            self.end_message(lane, message_id)
        for name in reversed([*lane.steps]):
            self.end_step(lane, name)


@dataclasses.dataclass
class _Message:
    id: str
    lane: Lane
    # Of the model calls that are nested in one another, the one whose chunks are sent.
    depth: int = 0
    pieces: list[str] = dataclasses.field(default_factory=list)
    # The kinds of event that have carried it. A kind that comes again is a new message with the same words.
    carriers: set[str] = dataclasses.field(default_factory=set)


class Speech:
    """Sends each piece of the assistant's text once, though chunks, ends and added messages may all carry it.

    A speaker is the outermost model call around some text, or else the span that it was recorded in.
    """

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self.streaming: dict[str | None, _Message] = {}
        self._said: deque[tuple[str, _Message]] = deque(maxlen=_REMEMBERED)
        self._reasoned: deque[tuple[str, str]] = deque(maxlen=_REMEMBERED)

    def add_reasoning(self, speaker: str, lane: Lane, text: str, wanted_id: str) -> None:
        if (speaker, text) not in self._reasoned:
            self._reasoned.append((speaker, text))
            write = functools.partial(self._wire.write, lane=lane, message_id=self._wire.unique(wanted_id))
            write(ag.ReasoningStartEvent)
            write(ag.ReasoningMessageStartEvent, role="reasoning")
            write(ag.ReasoningMessageContentEvent, delta=text)
            write(ag.ReasoningMessageEndEvent)
            write(ag.ReasoningEndEvent)

    def add_chunk(self, speaker: str | None, depth: int, lane: Lane, text: str, wanted_id: str) -> None:
        if not text:
            return
        message = self.streaming.get(speaker)
        if message is None or not message.lane.is_open:
            message = self.streaming[speaker] = _Message(self._wire.start_message(lane, wanted_id), lane, depth)
        if message.depth == depth:
            self._write(message, text)

    def end_stream(self, speaker: str | None, carrier: str = "") -> str | None:
        """Close the message that is being streamed, if there is one, and return its id."""
        message = self.streaming.pop(speaker, None)
        return self._close(message, carrier) if message else None

    def add_whole(self, lane: Lane, text: str, carrier: str, wanted_id: str) -> str | None:
        """Send a message unless it has been sent, and return its id."""
        if not (words := text.strip()):
            return None
        for said, message in reversed(self._said):
            if message.lane is lane and said == words and carrier not in message.carriers:
                message.carriers.add(carrier)
                return message.id
        for streaming in self.streaming.values():
            if streaming.lane is lane and "".join(streaming.pieces).strip() == words and carrier != "call":
                return streaming.id
        message = _Message(self._wire.start_message(lane, wanted_id), lane)
        self._write(message, text)
        return self._close(message, carrier)

    def _write(self, message: _Message, text: str) -> None:
        message.pieces.append(text)
        # In clear, but made safe for JSON.
        self._wire.write(ag.TextMessageContentEvent, message.lane, message_id=message.id, delta=UNMASKED.apply(text))

    def _close(self, message: _Message, carrier: str) -> str:
        self._wire.end_message(message.lane, message.id)
        message.carriers.add(carrier)
        self._said.append(("".join(message.pieces).strip(), message))
        message.pieces.clear()
        return message.id


class Usage:
    """A run's token usage by model. The protocol cannot say "at least", so a count is exact or left out."""

    def __init__(self) -> None:
        self._reader: CallReader[None] = CallReader()
        self._calls: dict[str, CallEntry[None]] = {}

    def add(self, event: Event) -> CallEntry[None]:
        """Takes the start or the end of a paid call."""
        call = self._reader.close(event) if isinstance(event, EndSpanEvent) else self._reader.open(event)
        if isinstance(event, EndSpanEvent) or getattr(event, "owns_span", False):  # a start by hand never ends
            self._calls[call.id] = call
        return call

    def describe(self, masking: MaskingPolicy) -> list[ag.TokenUsage] | None:
        exact: dict[LlmModel, dict[str, int]] = {}
        for call in self._counted():
            so_far = exact.get(call.model, dict.fromkeys(_COUNTS, 0))
            exact[call.model] = {
                name: total + count
                for name, total in so_far.items()
                if isinstance(count := getattr(call.token_usage, _COUNTS[name], None), int)
            }
        described = [
            ag.TokenUsage(
                provider=llm.provider and masking._name(llm.provider),
                model=masking._name(llm.model_id),
                # The protocol refuses what JavaScript cannot count, and a bad figure must not end the stream.
                **{name: count for name, count in counts.items() if 0 <= count < 2**53},
            )
            for llm, counts in exact.items()
        ]
        return described or None

    def _counted(self) -> list[PaidCall]:
        """Without the spans that stand for a request which another span reports."""
        calls = [
            call.bill
            for call in self._calls.values()
            if call.state in (CallState.SETTLED, CallState.UNBILLED)
            or (call.state is CallState.OPEN and not call.is_covered)
        ]
        # A call that used nothing names no parts, which must not make those of the model's other calls unknown.
        in_use = {call.model for call in calls if _total(call.token_usage) != 0}
        return [call for call in calls if _total(call.token_usage) != 0 or call.model not in in_use]


def _total(usage: TokenUsage | None) -> int | None:
    return getattr(usage, "total_tokens", None)
