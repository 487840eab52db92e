"""A ticket: where to report, and under which span. It is safe in a header, a command line or the environment."""

import base64
from typing import Any, NamedTuple

from eventbus import Event, MaskingPolicy, Span
from eventbus.workers import _wire as wire

_PREFIX = "eventbus1."
_MAX_CHARACTERS = 1 << 17
MAX_DESTINATIONS = 16


class Destination(NamedTuple):
    #: "local" or "redis".
    transport: str
    #: The process that issued the invitation: its socket's path, or its name in Redis.
    home: str
    secret: str


class Ticket(NamedTuple):
    destinations: list[Destination]
    span: Span | None

    def to_text(self, masking: MaskingPolicy) -> str:
        span = self.span and wire.pack_event(Event(span=self.span, event_id="", timestamp=0), masking)
        return (
            _PREFIX + base64.urlsafe_b64encode(wire.encode({"to": self.destinations, "span": span}).encode()).decode()
        )

    @classmethod
    def from_text(cls, text: Any) -> "Ticket":
        """Raises `ValueError`, whose text does not quote the ticket."""
        try:
            text = (text.decode() if isinstance(text, bytes) else text).strip()
            if len(text) <= _MAX_CHARACTERS and text.startswith(_PREFIX):
                data = wire.decode(base64.urlsafe_b64decode(text.removeprefix(_PREFIX)))
                destinations = [Destination(*map(str, each[:3])) for each in data["to"][:MAX_DESTINATIONS]]
                if destinations:
                    return cls(destinations, wire.unpack_event(*data["span"][:2]).span if data["span"] else None)
        except (AttributeError, LookupError, TypeError, ValueError):
            pass
        raise ValueError("its ticket is malformed")
