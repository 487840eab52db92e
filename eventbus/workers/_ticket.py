"""A ticket: where to report, and under which span. It is safe in a header, a command line or the environment."""

import base64
from typing import Any, NamedTuple

from eventbus import Event, MaskingPolicy, Span, get_current_span
from eventbus.workers import _wire as wire
from eventbus.workers._seats import offer_seat

_PREFIX = "eventbus1."
_MAX_CHARACTERS = 1 << 17
MAX_DESTINATIONS = 16


class Destination(NamedTuple):
    #: "local" or "redis".
    transport: str
    #: The process that issued the invitation: its socket's path, or its name in Redis.
    home: str
    #: An invitation's path.
    secret: str


class OfferedSeat(NamedTuple):
    """A model span at home that may stand for the job's first request."""

    operation: str
    span_id: str


class Ticket(NamedTuple):
    destinations: list[Destination]
    span: Span | None
    model_span: OfferedSeat | None = None

    @classmethod
    def here(cls, destinations: list[Destination]) -> "Ticket":
        offered = offer_seat()
        return cls(destinations, get_current_span(), offered and OfferedSeat(*offered))

    def to_text(self, masking: MaskingPolicy) -> str:
        span = self.span and wire.pack_event(Event(span=self.span, event_id="", timestamp=0), masking)
        data = {"to": self.destinations, "span": span, "model_span": self.model_span}
        return _PREFIX + base64.urlsafe_b64encode(wire.encode(data).encode()).decode()

    @classmethod
    def from_text(cls, text: Any) -> "Ticket":
        """Raises `ValueError`, whose text does not quote the ticket."""
        try:
            text = (text.decode() if isinstance(text, bytes) else text).strip()
            if len(text) <= _MAX_CHARACTERS and text.startswith(_PREFIX):
                data = wire.decode(base64.urlsafe_b64decode(text.removeprefix(_PREFIX)))
                destinations = [Destination(*map(str, each[:3])) for each in data["to"][:MAX_DESTINATIONS]]
                if destinations:
                    span = wire.unpack_event(*data["span"][:2]).span if data["span"] else None
                    around = data.get("model_span")
                    return cls(destinations, span, OfferedSeat(*map(str, around[:2])) if around else None)
        except (AttributeError, LookupError, TypeError, ValueError):
            pass
        raise ValueError("its ticket is malformed")
