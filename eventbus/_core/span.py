"""The span record, the W3C `traceparent` header, and which span is current."""

import re
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Annotated, Any, ClassVar, Self

import attrs

from eventbus._core import sources
from eventbus._records.annotations import Accepts, Convert, Public, wrong_type
from eventbus._records.bundled import bundled
from eventbus._records.record import EMPTY, FrozenDict, Payload
from eventbus._support.fork import after_fork

SAMPLED, RANDOM_TRACE_ID = 1, 2
_TRACEPARENT = r"[ \t]*(?!ff)([0-9a-f]{2})-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-([0-9a-f]{2})(-.*?)?[ \t]*"


def remote_parent(header: object) -> dict[str, Any]:
    """The fields of a span that continues this trace. None of them if the header is malformed."""
    if isinstance(header, bytes):
        header = header.decode("latin-1")
    match = re.fullmatch(_TRACEPARENT, header) if isinstance(header, str) else None
    # Later versions may add fields, but version 00 has none.
    if match is None or (match[1] == "00" and match[5]):
        return {}
    # The standard has any other flag cleared by whoever does not know it.
    flags = int(match[4], 16)
    ids = {"trace_id": match[2], "parent_span_id": match[3], "has_remote_parent": True}
    return ids | {"sampled": bool(flags & SAMPLED), "_random_flag": flags & RANDOM_TRACE_ID}


Metadata = FrozenDict  # the name in stored pickles of events


def as_metadata(value: object) -> FrozenDict:
    if not isinstance(value, Mapping):
        raise wrong_type("a mapping for metadata", value)
    return FrozenDict(value)


@bundled
class Span(Payload):
    """Where an event happened. It keeps no events, so memory stays flat."""

    name: Public[str]
    trace_id: Public[str] = attrs.field(factory=sources.new_trace_id)
    span_id: Public[str] = attrs.field(factory=sources.new_span_id)
    parent_span_id: Public[str | None] = None
    tags: Public[Accepts[tuple[str, ...]]] = attrs.field(default=())
    metadata: Annotated[Mapping[str, Any], Convert(as_metadata)] = attrs.field(factory=lambda: EMPTY)
    conversation_id: Public[str | None] = None
    agent_path: Public[Accepts[tuple[str, ...]]] = attrs.field(default=())
    # What an incoming traceparent said. Exporters need these; recordings do not keep them.
    sampled: Public[bool] = True
    has_remote_parent: Public[bool] = False
    # Its flag for a random trace id, which is only passed on.
    _random_flag: ClassVar[int] = 0
    # Its keys in a tracing dict, once those have been made.
    _keys: ClassVar[Any] = None
    # Whom a guard's lasting stop holds: the innermost agent, or else the conversation of a model call or its tool.
    _agent: ClassVar[Any] = None
    _conversation: ClassVar[Any] = None

    @property
    def traceparent(self) -> str:
        """The W3C header value with which another process continues this trace."""
        return f"00-{self.trace_id}-{self.span_id}-{self._trace_flags:02x}"

    @property
    def _trace_flags(self) -> int:
        return self._random_flag | (SAMPLED if self.sampled else 0)

    @classmethod
    def _coerce(cls, value: Any) -> Self:
        if not isinstance(value, cls):
            raise wrong_type("a Span", value)
        return value

    def __getstate__(self) -> dict[str, Any]:
        return self._values() | {"_random_flag": self._random_flag}  # without the listeners that heard it start


class Lifetime:
    """Ending is a mark and not a reset of the variable, so it holds in every copy of the context."""

    is_open = True
    #: For a tool span: a weak reference to its request, since contexts keep this object after the span's end.
    tool_request: Any = None


class Frame:
    """Makes a span current while `lifetime` lasts. After that, the frame around it speaks."""

    __slots__ = ("lifetime", "outer", "span")

    def __init__(self, span: Span | None, lifetime: Lifetime, outer: Any) -> None:
        self.span = span
        self.lifetime = lifetime
        self.outer: Frame = outer


NO_FRAME = Frame(None, Lifetime(), None)
#: No span either, for work that is a run of its own even under `eventbus run`.
OWN_RUN = Frame(None, Lifetime(), None)
frame_var: ContextVar[Frame] = ContextVar("eventbus.span", default=NO_FRAME)
# The seat of the model span that a request made here would join. See `_spans/paid.py`.
seat_var: ContextVar[Any] = ContextVar("eventbus.model_span", default=None)


@after_fork
def _leave_spans() -> None:
    frame_var.set(NO_FRAME)
    seat_var.set(None)


def live_frame() -> Frame:
    frame = frame_var.get()
    while not frame.lifetime.is_open:
        frame = frame.outer
    return frame


def get_current_span() -> Span | None:
    """Return the innermost span that is open here, if any."""
    return live_frame().span
