"""The base class of every event."""

import weakref
from typing import Any, ClassVar, TypeVar, dataclass_transform

import attrs

from eventbus._core import flat, sources
from eventbus._core.span import Span, frame_var, get_current_span
from eventbus._records.annotations import PUBLIC, Hint, Public, own_annotations, read_hint
from eventbus._records.bundled import INLINE_DEFAULT, bundled, trusted
from eventbus._records.masking.policy import MaskingPolicy
from eventbus._records.record import Record, fields_of, wrap_override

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


def trace_of(event: Event) -> str | None:
    return event.span.trace_id if event.span else None


def span_id_of(event: Event) -> str | None:
    return event.span.span_id if event.span else None
