"""The base class of every event, and the span in which it happens."""

import re
import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Annotated, Any, ClassVar, Self, TypeVar, dataclass_transform

import attrs

from eventbus._core import flat, sources
from eventbus._records.annotations import PUBLIC, Accepts, Convert, Hint, Public, own_annotations, read_hint, wrong_type
from eventbus._records.bundled import INLINE_DEFAULT, bundled, trusted
from eventbus._records.masking.policy import MaskingPolicy
from eventbus._records.record import EMPTY, FrozenDict, Payload, Record, fields_of, wrap_override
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


# What `from_tracing_info` may build. Both are by bare name: a slotted class gets its qualified name late.
catalogue_classes: "dict[str, type[Event]]" = {}
user_classes: "dict[str, list[weakref.ref[type[Event]]]]" = {}

_Event = TypeVar("_Event", bound="Event")


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(attrs.field,))
class _EventBase(Record):
    """Tells type checkers about inherited fields, whichever decorator a subclass uses."""

    _keyword_only: ClassVar[bool] = True


def _inline(statement: str) -> dict[str, object]:
    names = {"SOURCES": sources, "GET_FRAME": frame_var.get, "CURRENT_SPAN": get_current_span}
    return {INLINE_DEFAULT: (statement, names)}


@bundled
class Event(_EventBase):
    """Something that happened. Subclass it with `@attrs.frozen` or `@dataclass(frozen=True)`."""

    name: Public[str | None] = None
    event_id: Public[str] = attrs.field(
        factory=sources.new_uuid, metadata=_inline("values['_id_bits'] = SOURCES.random_bits(128)")
    )
    timestamp: Public[int] = attrs.field(
        factory=lambda: sources.wall_ns(), metadata=_inline("values['timestamp'] = SOURCES.wall_ns()")
    )
    span: Span | None = attrs.field(
        factory=get_current_span,
        metadata=_inline("at = GET_FRAME(); values['span'] = at.span if at.lifetime.is_open else CURRENT_SPAN()"),
    )

    # Whether a guard may stop the run at this event.
    _refusable: ClassVar[bool] = False
    # A method to call when the event is recorded, heard or not.
    _on_record: ClassVar[Any] = None
    # The same for when it arrives from a worker.
    _on_arrival: ClassVar[Any] = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name, annotation in own_annotations(cls).items():
            cls._check_field(name, read_hint(annotation), is_own=True)
        wrap_override(cls, "to_tracing_info", flat.adapt_override)
        if flat.is_catalogued(cls):
            catalogue_classes[cls.__name__] = cls
        else:
            namesakes = [ref for ref in user_classes.get(cls.__name__, ()) if ref()]
            user_classes[cls.__name__] = [weakref.ref(cls), *namesakes]

    @classmethod
    def _check_field(cls, name: str, hint: Hint, *, is_own: bool = False) -> None:
        """Called when the class is defined, and again with the fields that mixins and decorators add."""
        is_the_base_field = name in flat.BASE_FIELDS and (PUBLIC in hint.marks or hint.type is Span)
        if name in flat.RESERVED_KEYS and not (is_the_base_field and (name == "name" or not is_own)):
            raise TypeError(f"{cls.__name__}.{name} collides with a reserved tracing key; rename the field")

    def to_tracing_info(
        self, mask_sensitive_information: bool = True, *, masking: MaskingPolicy | None = None
    ) -> dict[str, Any]:
        """Return the event as a flat dict of strict JSON data. `masking` takes precedence over the flag."""
        if type(masking) is not MaskingPolicy:
            masking = flat.choose_policy(mask_sensitive_information, masking)
        return flat.to_tracing_info(self, masking)

    def __hash__(self) -> int:
        return hash(self.event_id)


class _FormattedId:
    """Formats an event's id when it is first read, which for most events is never."""

    def __get__(self, event: Event | None, owner: type) -> object:
        if event is None:
            return self
        formatted = event.__dict__["event_id"] = sources.format_uuid(event.__dict__["_id_bits"])
        return formatted


fields_of(Event)  # every event class inherits its being frozen
setattr(Event, "event_id", _FormattedId())  # noqa: B010


def trusted_event(cls: type[_Event], values: dict[str, Any]) -> _Event:
    """Build a bundled event from values that need no check. They include the span."""
    values["_id_bits"] = sources.random_bits(128)
    values["timestamp"] = sources.wall_ns()
    return trusted(cls, values)


def span_id_of(event: Event) -> str | None:
    return event.span.span_id if event.span else None


def trace_of(event: Event) -> str | None:
    return event.span.trace_id if event.span else None
