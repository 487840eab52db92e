"""One event as one line: its tracing dict, in JSON.

Under `MASKED`, most of a line is fixed by the event's class and span, and the rest is a few names and counts. So the
usual event is written with no dict made. Anything unusual takes the general way, which gives the same bytes.
"""

from collections.abc import Callable
from json.encoder import encode_basestring_ascii as quote
from typing import Any

from eventbus import MASK, MASKED, Event, MaskingPolicy, Span
from eventbus._core.errors import is_interruption
from eventbus._core.event import catalogue_classes
from eventbus._core.sources import format_uuid
from eventbus._core.tracing.flat import add_metadata, keys_of_span, own_fields
from eventbus._files.format import LINE_PREFIX
from eventbus._records.flatten import AS_GROUP, AS_PUBLIC, SHORT, Column, Writer, columns_of
from eventbus._records.frozen import EMPTY
from eventbus._records.payload import Payload
from eventbus._spend.money import Cost
from eventbus._spend.recorded import keys_for, recorded_cost
from eventbus._support.encoding import to_json, to_json_text

_PREFIX, _MASK = LINE_PREFIX.encode(), quote(MASK)
# A column as text: its key, how to read its value (None for content), whether None leaves it out, and a group's steps.
_Step = tuple[str, Callable[[Any], Any] | None, bool, Any]
# By class: what comes before the id, the name of an event that has none, and its own keys.
_forms: dict[type, tuple[str, str, tuple[_Step, ...]]] = {}


class _UnusualError(Exception):
    """A value needs the serializer's conversions or limits."""


def encode_line(event: Event, masking: MaskingPolicy, cost: Cost | None = None) -> bytes:
    """`cost` is that of the paid call which the event ends. One that was read from a recording is written again."""
    if cost := cost or ("_recorded" in event.__dict__ and recorded_cost(event)) or None:
        info, writer = event.to_tracing_info(masking=masking), Writer(masking)
        info = {key: value for key, value in info.items() if not key.startswith("recorded_cost")}
        return (
            _PREFIX
            + to_json(info | {key: writer.clear(key, value) for key, value in keys_for(cost).items()})[1:]
            + b"\n"
        )
    values, cls = event.__dict__, type(event)
    # An id of our own making needs no check, and an event that was read back, with its unknown keys, has none.
    if (
        masking is MASKED
        and "_id_bits" in values
        and (form := _forms.get(cls) or _form_of(cls))
        and (span := values["span"])
    ):
        opening, class_name, steps = form
        try:
            name = quote(values["name"]) if values.get("name") else class_name
            own_keys = _own_keys(steps, event)
            rest = f'"name":{name},"timestamp":{int(values["timestamp"])}{span._json or _span_keys(span)}{own_keys}'
        except Exception as error:
            if is_interruption(error):
                raise
        else:
            if len(rest) < 4 * SHORT and "\\ud" not in rest:  # the latter may be a lone surrogate
                return f'{opening}{format_uuid(values["_id_bits"])}",{rest}}}\n'.encode()
    return _PREFIX + to_json(event.to_tracing_info(masking=masking))[1:] + b"\n"


def _form_of(cls: type) -> tuple[str, str, tuple[_Step, ...]] | None:
    """None for a user's class, which may serialize itself."""
    if catalogue_classes.get(name := cls.__name__) is not cls:
        return None
    opening = f'{LINE_PREFIX}"event_type":"{name}","event_id":"'
    return _forms.setdefault(cls, (opening, quote(name), _steps(columns_of(cls, own_fields(cls)))))


def _steps(columns: tuple[Column, ...]) -> tuple[_Step, ...]:
    steps: list[_Step] = []
    for key, read, kind, sparse, parts in columns:
        opening = f",{quote(key)}:"
        if kind == AS_PUBLIC:
            steps.append((opening, read, sparse, None))
        elif kind == AS_GROUP:
            steps.append((opening, read, True, _steps(parts)))
        else:
            steps.append((opening + _MASK, read if sparse else None, sparse, ()))
    return tuple(steps)


def _own_keys(steps: tuple[_Step, ...], source: object) -> str:
    text = ""
    for opening, read, sparse, parts in steps:
        if read is None:
            text += opening
        elif (value := read(source)) is None or value is EMPTY:
            if not sparse:
                text += opening + ("null" if value is None else "{}")
        elif parts is None:
            if (cls := type(value)) is str:
                text += opening + quote(value)
            elif cls is bool:
                text += opening + ("true" if value else "false")
            elif cls is int and value.bit_length() < 128:
                text += f"{opening}{value}"
            else:
                raise _UnusualError
        elif not parts:
            text += opening
        elif isinstance(value, Payload):
            text += _own_keys(parts, value)
        else:
            raise _UnusualError
    return text


def _span_keys(span: Span) -> str:
    keys, _ = span._keys or keys_of_span(span)
    if span.metadata:
        add_metadata(keys := dict(keys), span.metadata, Writer(MASKED))
    span.__dict__["_json"] = text = f",{to_json_text(keys)[1:-1]}"
    return text
