"""A tracing dict as a typed event again. Nothing that the data names is imported or run.

A count, cost or duration that no real event can have becomes unknown. The annotations say which keys hold numbers.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from eventbus._core import flat
from eventbus._core.event import Event, catalogue_classes, user_classes
from eventbus._core.flat import own_fields
from eventbus._core.span import Span
from eventbus._records.flatten import Step, assemble, steps_for, take_fields
from eventbus._records.masking.policy import MASK, WITHHELD
from eventbus._records.record import Field, FrozenDict, fields_of

_MAX_COUNT = 10**12
_MAX_SECONDS = 10 * 365 * 86400


class Number(NamedTuple):
    """A key that holds a number, or a dict that has numbers `inside`."""

    key: str
    is_possible: Callable[[Any], bool]
    #: What replaces an impossible value. A field that cannot be None comes back as the marker for a masked value.
    unknown: str | None = None
    inside: "tuple[Number, ...]" = ()


def numbers_of(cls: Any) -> tuple[Number, ...]:
    return tuple(_numbers_in(own_fields(cls), "", cls._tracing_keys))


def forget_impossible(keys: dict[str, Any], numbers: tuple[Number, ...]) -> list[str]:
    """Changes `keys`, but no dict inside it, and returns the keys whose values were impossible."""
    found = []
    for key, is_possible, unknown, inside in numbers:
        if (value := keys.get(key)) is None or is_possible(value) or value == MASK:
            continue
        if inside and type(value) is dict:
            keys[key] = value = dict(value)
            found += [f"{key}.{inner}" for inner in forget_impossible(value, inside)]
        elif type(value) is float and value.is_integer() and is_possible(int(value)):
            keys[key] = int(value)
        else:
            keys[key] = unknown
            found.append(key)
            # One wrong count leaves the others of that usage in doubt, and half a usage would be summed as it is.
            if (group := key.rpartition(".")[0]).endswith("token_usage"):
                keys |= {other.key: None for other in numbers if other.key.startswith(f"{group}.")}
    return found


def _numbers_in(fields: tuple[Field, ...], prefix: str, renamed: dict[str, str]) -> Iterator[Number]:
    for field in fields:
        key = prefix + field.key
        if not field.converter:  # a user's own field may hold any number
            continue
        if field.payload and (inside := tuple(_numbers_in(fields_of(field.payload), "", {}))):
            is_whole = (lambda _: False) if field.public else (lambda value: type(value) is not dict)
            yield Number(key, is_whole, None, inside)
            yield from _numbers_in(fields_of(field.payload), f"{key}.", renamed)
        elif field.public and (is_possible := _test_for(field)):
            can_be_none = field.hint.optional or field.name == "details"
            yield Number(renamed.get(key, key), is_possible, None if can_be_none else MASK)


def _test_for(field: Field) -> Callable[[Any], bool] | None:
    kind = field.hint.type
    if kind is int:
        limit = _MAX_SECONDS * 10**9 if field.name.endswith("_ns") else _MAX_COUNT
        return lambda value: type(value) is int and 0 <= value <= limit
    if kind is float:
        low, high = (0, _MAX_SECONDS) if field.name.endswith("_seconds") else (-sys.float_info.max, sys.float_info.max)
        return lambda value: type(value) in (int, float) and low <= value <= high
    if kind is Decimal:
        return functools.partial(_converts, field)
    if field.name == "details":
        return lambda value: _converts(field, value) and all(count <= _MAX_COUNT for count in value.values())
    return None


def _converts(field: Field, value: object) -> bool:
    try:
        return field.converter is not None and field.converter(value) is not None
    except (TypeError, ValueError):
        return False


# By span id: what a span was built from, and the span.
KnownSpans = dict[str, tuple[tuple[Any, ...], Span]]

_MAX_KNOWN_SPANS = 1000
_SPAN_KEYS = {"trace_id": "trace_id", "span_id": "span_id", "parent_span_id": "parent_span_id"} | flat.SPAN_KEYS
_ABSENT: Any = object()
_IF_MISSING = (None, None, None, *[_ABSENT] * len(flat.SPAN_KEYS))


def from_tracing_info(info: Mapping[str, Any]) -> Event:
    """Rebuild an event. A masked field comes back as a marker, for which `is_masked` is true.

    An impossible count, cost or duration comes back unknown. Raises `ValueError` if the mapping is not a tracing dict.
    """
    if not isinstance(info, Mapping):
        raise TypeError(f"from_tracing_info takes a mapping, not {type(info).__name__}")
    return rebuild(dict(info), {}, [])


def rebuild(keys: dict[str, Any], spans: KnownSpans, impossible: list[str]) -> Event:
    """`keys` is used up. A reader of many events passes the same `spans` each time, so that each is built once.

    `impossible` gets the keys whose numbers were made unknown.
    """
    event_type = keys.get("event_type")
    if not (type(event_type) is type(keys.get("event_id")) is str and type(keys.get("timestamp")) is int):
        for key, kind in (("event_type", str), ("event_id", str), ("timestamp", int)):
            if not isinstance(keys.get(key), kind):
                raise ValueError(f"not a tracing dict: {key!r} is missing or is not {kind.__name__}")
    keys.pop("format_version", None)
    # An unknown name, from a newer version perhaps, gives a plain `Event` that keeps every key.
    if "event_class" not in keys:
        return _build(catalogue_classes.get(keys["event_type"], Event), keys, spans, impossible)
    own_class = _find_user_class(str(keys["event_class"]))
    for cls in (own_class, catalogue_classes.get(str(keys.get("catalogue_class")))):
        try:
            if cls:
                return _build(cls, keys.copy(), spans, impossible)
        except ValueError:
            continue  # the class has changed since, or its own to_tracing_info left a field out
    return _build(Event, keys, spans, impossible)


@functools.lru_cache(maxsize=1024)
def _plan_of(cls: Any) -> tuple[tuple[Step, ...], tuple[Number, ...]]:
    return steps_for(flat.own_fields(cls), "", cls._tracing_keys), numbers_of(cls)


def _build(cls: Any, keys: dict[str, Any], spans: KnownSpans, impossible: list[str]) -> Event:
    steps, numbers = _plan_of(cls)
    if numbers:
        impossible[:] = forget_impossible(keys, numbers)
    take, class_name = keys.pop, cls.__name__
    event_type, name = take("event_type"), take("name", None)
    span_values = tuple(map(take, _SPAN_KEYS, _IF_MISSING))
    values = take_fields(steps, keys)
    values["name"] = None if name is None or name == class_name else str(name)
    values["event_id"] = take("event_id")
    values["timestamp"] = take("timestamp")
    if span_values[1] is None:
        values["span"] = None
        keys |= {key: value for key, value in zip(flat.SPAN_KEYS, span_values[3:], strict=True) if value is not _ABSENT}
    else:
        source = span_values, _take_metadata(keys) if keys else None
        known = spans.get(span_values[1]) if type(span_values[1]) is str else None
        values["span"] = known[1] if known and known[0] == source else _new_span(*source, spans)
    event: Event = assemble(cls, values)
    if keys or event_type != class_name:
        written_as = {"event_type": event_type} | {key: str(take(key)) for key in flat.CLASS_KEYS if key in keys}
        event.__dict__["_recorded"] = {str(key): value for key, value in keys.items()} | written_as
    return event


def _take_metadata(keys: dict[str, Any]) -> dict[str, Any] | None:
    names = [key for key in keys if isinstance(key, str) and key.startswith("metadata.")]
    return {key[9:]: keys.pop(key) for key in names} or None


def _new_span(values: tuple[Any, ...], metadata: dict[str, Any] | None, spans: KnownSpans) -> Span:
    fields = {name: value for name, value in zip(_SPAN_KEYS.values(), values, strict=True) if value is not _ABSENT}
    for name in ("tags", "agent_path"):
        if fields.get(name) == MASK:
            fields[name] = (MASK,)
    fields.setdefault("name", "")
    try:
        span = Span(**fields)
    except TypeError as error:
        raise ValueError(f"the tracing dict has a bad value: {error}") from None
    if metadata:
        marked = {name: WITHHELD if value == MASK else value for name, value in metadata.items()}
        span.__dict__["metadata"] = FrozenDict(marked)
    if len(spans) >= _MAX_KNOWN_SPANS:
        spans.clear()
    spans[span.span_id] = (values, metadata), span
    return span


def _find_user_class(name: str) -> type[Event] | None:
    newest_first = (ref() for ref in user_classes.get(name.rpartition(".")[2], ()))
    return next((cls for cls in newest_first if cls and flat.qualified_name(cls) == name), None)
