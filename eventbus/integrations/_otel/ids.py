"""Makes the SDK use the bus's ids, which are the ones that a `traceparent` and a recording carry."""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from opentelemetry.trace import Tracer

_wanted: ContextVar[tuple[int, int] | None] = ContextVar("eventbus.otel.ids", default=None)


def as_number(text: str, digits: int) -> int:
    """An id as OpenTelemetry holds it. Text of another form, such as an event's id, is hashed."""
    if len(text) == digits and re.fullmatch("[0-9a-f]+", text) and (number := int(text, 16)):
        return number
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=digits // 2).digest()) or 1


class _BusIds:
    """An `IdGenerator` in form. It does not inherit from one, so that the API alone is enough to import this."""

    def __init__(self, fallback: Any) -> None:
        self._fallback = fallback

    def generate_trace_id(self) -> int:
        wanted = _wanted.get()
        return wanted[0] if wanted else int(self._fallback.generate_trace_id())

    def generate_span_id(self) -> int:
        wanted = _wanted.get()
        return wanted[1] if wanted else int(self._fallback.generate_span_id())

    def is_trace_id_random(self) -> bool:
        return False  # a replayed or hand-made id need not be


@contextlib.contextmanager
def using_ids(tracer: Tracer, trace_id: int, span_id: int) -> Iterator[None]:
    """The SDK gives each tracer its own generator, so the provider and its other tracers are left as they are."""
    generator = getattr(tracer, "id_generator", None)
    if generator is not None and not isinstance(generator, _BusIds):
        with contextlib.suppress(AttributeError):  # the caller checks which id the span got
            setattr(tracer, "id_generator", _BusIds(generator))  # noqa: B010
    token = _wanted.set((trace_id, span_id))
    try:
        yield
    finally:
        _wanted.reset(token)
