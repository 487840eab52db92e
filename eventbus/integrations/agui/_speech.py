"""Sends each piece of the assistant's text once, however many events carry it.

One reply can come as chunks, at the end of its stream, at the end of its model call, and as an
added message; and from two nested model calls, when both a framework and its SDK are observed.
"""

import dataclasses
from collections import deque

from ag_ui import core as ag

from eventbus import UNMASKED
from eventbus.integrations.agui._wire import Lane, Wire

# How many messages back a repeat is looked for.
_REMEMBERED = 256


@dataclasses.dataclass
class _Message:
    id: str
    lane: Lane
    # Of the model calls that are nested in one another, the one whose chunks are sent.
    depth: int = 0
    pieces: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class _Said:
    lane: Lane
    text: str
    message_id: str
    # The kinds of event that have carried it. A kind that comes again is a new message with the same words.
    carriers: set[str]


class Speech:
    """A speaker is the outermost model call around some text, or else the span that it was recorded in."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._streaming: dict[str | None, _Message] = {}
        self._said: deque[_Said] = deque(maxlen=_REMEMBERED)
        self._reasoned: deque[tuple[str, str]] = deque(maxlen=_REMEMBERED)

    def add_reasoning(self, speaker: str, lane: Lane, text: str, wanted_id: str) -> None:
        if (speaker, text) not in self._reasoned:
            self._reasoned.append((speaker, text))
            self._wire.write_reasoning(lane, wanted_id, text)

    def is_streaming(self, speaker: str | None) -> bool:
        return speaker in self._streaming

    def add_chunk(self, speaker: str | None, depth: int, lane: Lane, text: str, wanted_id: str) -> None:
        if not text:
            return
        message = self._streaming.get(speaker)
        if message is None or not message.lane.is_open:
            message = self._streaming[speaker] = _Message(self._wire.start_message(lane, wanted_id), lane, depth)
        if message.depth == depth:
            self._write(message, text)

    def end_stream(self, speaker: str | None, carrier: str = "") -> str | None:
        """Close the message that is being streamed, if there is one, and return its id."""
        message = self._streaming.pop(speaker, None)
        return self._close(message, carrier) if message else None

    def add_whole(self, lane: Lane, text: str, carrier: str, wanted_id: str) -> str | None:
        """Send a message unless it has been sent, and return its id."""
        if not (words := text.strip()):
            return None
        for said in reversed(self._said):
            if said.lane is lane and said.text == words and carrier not in said.carriers:
                said.carriers.add(carrier)
                return said.message_id
        for streaming in self._streaming.values():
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
        self._said.append(_Said(message.lane, "".join(message.pieces).strip(), message.id, {carrier}))
        return message.id
