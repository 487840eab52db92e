"""Makes the SDK use the bus's ids, which are the ones that a `traceparent` and a recording carry."""

import contextlib
import hashlib
import re
from contextvars import ContextVar
from typing import Any

from opentelemetry.trace import Tracer

_HEX = re.compile("[0-9a-f]+")
#: The trace id and the span id for the span that is being started here.
wanted_ids: ContextVar[tuple[int, int] | None] = ContextVar("eventbus.otel.ids", default=None)


def as_number(text: str, digits: int) -> int:
    """An id as OpenTelemetry holds it. Text of another form, such as an event's id, is hashed."""
    if len(text) == digits and _HEX.fullmatch(text) and (number := int(text, 16)):
        return number
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=digits // 2).digest()) or 1


class _BusIds:
    """An `IdGenerator` in form. It does not inherit from one, so that the API alone is enough to import this."""

    def __init__(self, fallback: Any) -> None:
        self._fallback = fallback

    def generate_trace_id(self) -> int:
        wanted = wanted_ids.get()
        return wanted[0] if wanted else int(self._fallback.generate_trace_id())

    def generate_span_id(self) -> int:
        wanted = wanted_ids.get()
        return wanted[1] if wanted else int(self._fallback.generate_span_id())

    def is_trace_id_random(self) -> bool:
        return False  # a replayed or hand-made id need not be


def take_ids(tracer: Tracer) -> None:
    """The SDK gives each tracer its own generator, so the provider and its other tracers are left as they are."""
    generator = getattr(tracer, "id_generator", None)
    if generator is not None and not isinstance(generator, _BusIds):
        with contextlib.suppress(AttributeError):  # the caller checks which id each span got
            setattr(tracer, "id_generator", _BusIds(generator))  # noqa: B010
