"""A tracing dict as a typed event again. Nothing that the data names is imported or run."""

from collections.abc import Mapping
from typing import Any

from eventbus._core.event import Event, catalogue_classes, user_classes
from eventbus._core.span import Span
from eventbus._core.tracing import flat
from eventbus._masking.marker import MASK, WITHHELD
from eventbus._records.frozen import EMPTY, FrozenDict
from eventbus._records.unflatten import assemble, take_fields


def from_tracing_info(info: Mapping[str, Any]) -> Event:
    """Rebuild an event. A masked field comes back as a marker, for which `is_masked` is true.

    Raises `ValueError` if the mapping is not a tracing dict.
    """
    if not isinstance(info, Mapping):
        raise TypeError(f"from_tracing_info takes a mapping, not {type(info).__name__}")
    for key, kind in (("event_type", str), ("event_id", str), ("timestamp", int)):
        if not isinstance(info.get(key), kind):
            raise ValueError(f"not a tracing dict: {key!r} is missing or is not {kind.__name__}")
    if "event_class" not in info:
        return _build(_find_catalogued(info["event_type"]), info)
    own_class = _find_user_class(str(info["event_class"]))
    for cls in (own_class, _find_catalogued(str(info.get("catalogue_class")))):
        try:
            if cls:
                return _build(cls, info)
        except ValueError:
            continue  # the class has changed since, or its own to_tracing_info left a field out
    return _build(Event, info)


def _build(cls: type[Event], info: Mapping[str, Any]) -> Event:
    keys = dict(info)
    keys.pop("format_version", None)
    written_as = {key: str(keys.pop(key)) for key in flat.CLASS_KEYS if key in keys}
    name = keys.pop("name", None)
    values = {
        "name": None if name in (None, cls.__name__) else str(name),
        "event_id": keys.pop("event_id"),
        "timestamp": keys.pop("timestamp"),
        "span": _take_span(keys),
    }
    event: Event = assemble(cls, values | take_fields(flat.own_fields(cls), keys, "", cls._tracing_keys))
    if keys or len(written_as) > 1 or written_as["event_type"] != cls.__name__:
        event.__dict__["_recorded"] = {str(key): value for key, value in keys.items()} | written_as
    return event


def _take_span(keys: dict[str, Any]) -> Span | None:
    ids = {key: keys.pop(key, None) for key in ("trace_id", "span_id", "parent_span_id")}
    if ids["span_id"] is None:
        return None
    fields = {name: keys.pop(key) for key, name in flat.SPAN_KEYS.items() if key in keys}
    for name in ("tags", "agent_path"):
        if fields.get(name) == MASK:
            fields[name] = (MASK,)
    metadata = {key[9:]: keys.pop(key) for key in list(keys) if isinstance(key, str) and key.startswith("metadata.")}
    try:
        span = Span(**{"name": "", **ids, **fields})
    except TypeError as error:
        raise ValueError(f"the tracing dict has a bad value: {error}") from None
    marked = FrozenDict({name: WITHHELD if value == MASK else value for name, value in metadata.items()})
    span.__dict__["metadata"] = marked or EMPTY
    return span


def _find_catalogued(name: str) -> type[Event]:
    """An unknown name, from a newer version perhaps, gives a plain `Event` that keeps every key."""
    return catalogue_classes.get(name, Event)


def _find_user_class(name: str) -> type[Event] | None:
    newest_first = (ref() for ref in user_classes.get(name.rpartition(".")[2], ()))
    return next((cls for cls in newest_first if cls and flat.qualified_name(cls) == name), None)
