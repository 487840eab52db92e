"""The span record, and which span is current."""

import os
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Annotated, Any, NoReturn, Self

import attrs

from eventbus._core import sources
from eventbus._records.annotations import Accepts, Convert, Public
from eventbus._records.bundled import bundled
from eventbus._records.converters import wrong_type
from eventbus._records.payload import Payload


class Metadata(dict[str, Any]):
    """Read-only, because a span shares it with its children."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a span's metadata is read-only; pass metadata= to a child span")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[str, Any]]]:
        return Metadata, (dict(self),)


def as_metadata(value: object) -> Metadata:
    if not isinstance(value, Mapping):
        raise wrong_type("a mapping for metadata", value)
    return Metadata(value)


NO_METADATA = Metadata()


@bundled
class Span(Payload):
    """Where an event happened. It keeps no events, so memory stays flat."""

    name: Public[str]
    trace_id: Public[str] = attrs.field(factory=sources.new_trace_id)
    span_id: Public[str] = attrs.field(factory=sources.new_span_id)
    parent_span_id: Public[str | None] = None
    tags: Public[Accepts[tuple[str, ...]]] = attrs.field(default=())
    metadata: Annotated[Mapping[str, Any], Convert(as_metadata)] = attrs.field(factory=lambda: NO_METADATA)
    conversation_id: Public[str | None] = None
    agent_path: Public[Accepts[tuple[str, ...]]] = attrs.field(default=())
    # What an incoming traceparent said. Exporters need these; recordings do not keep them.
    sampled: Public[bool] = True
    has_remote_parent: Public[bool] = False

    @property
    def traceparent(self) -> str:
        """The W3C header value with which another process continues this trace."""
        return f"00-{self.trace_id}-{self.span_id}-{'01' if self.sampled else '00'}"

    @classmethod
    def _coerce(cls, value: Any) -> Self:
        if not isinstance(value, cls):
            raise wrong_type("a Span", value)
        return value

    def __getstate__(self) -> dict[str, Any]:
        return self._values()  # without the listeners that heard it start


# What makes a span current: the span, a list that is emptied when it ends, and the frame around it.
# Ending is a mark and not a reset of the variable, so it holds in every copy of the context.
Frame = tuple[Span | None, list[int], Any]

NO_FRAME: Frame = (None, [0], None)
frame_var: ContextVar[Frame] = ContextVar("eventbus.span", default=NO_FRAME)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: frame_var.set(NO_FRAME))


def live_frame() -> Frame:
    frame = frame_var.get()
    while not frame[1]:
        frame = frame[2]
    return frame


def get_current_span() -> Span | None:
    """Return the innermost span that is open here, if any."""
    return live_frame()[0]
