"""Writes AG-UI events, and keeps the protocol's rules on what may be open, reused and closed."""

import collections
import dataclasses
from typing import Any

from ag_ui import core as ag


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
    def __init__(self) -> None:
        self.run = Lane()
        self.timestamp: int | None = None
        self._pending: list[ag.BaseEvent] = []
        self._uses = collections.Counter[str]()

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

    def write_reasoning(self, lane: Lane, wanted_id: str, text: str) -> None:
        message_id = self.unique(wanted_id)
        self.write(ag.ReasoningStartEvent, lane, message_id=message_id)
        self.write(ag.ReasoningMessageStartEvent, lane, message_id=message_id, role="reasoning")
        self.write(ag.ReasoningMessageContentEvent, lane, message_id=message_id, delta=text)
        self.write(ag.ReasoningMessageEndEvent, lane, message_id=message_id)
        self.write(ag.ReasoningEndEvent, lane, message_id=message_id)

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
