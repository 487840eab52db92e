"""An event as a tracing dict: its envelope, its span and its own fields."""

import functools
import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from eventbus._masking.marker import MASK
from eventbus._masking.policy import MASKED, UNMASKED, MaskingPolicy
from eventbus._records.flatten import Column, Writer, columns_of, fill
from eventbus._records.layout import Field, fields_of

_BASE_FIELDS = ("name", "event_id", "timestamp", "span")
CLASS_KEYS = ("event_type", "event_class", "catalogue_class")
_ID_KEYS = ("trace_id", "span_id", "parent_span_id")
RESERVED_KEYS = frozenset({*_BASE_FIELDS, *CLASS_KEYS, *_ID_KEYS, "tags", "metadata", "format_version"})

# Left out when empty, to keep recordings small.
SPAN_KEYS = {
    "span.name": "name",
    "span.conversation_id": "conversation_id",
    "span.agent_path": "agent_path",
    "tags": "tags",
}
_SPAN_COLUMNS = tuple(Column(key, attrgetter(name), True) for key, name in SPAN_KEYS.items())


def choose_policy(mask_sensitive_information: bool, masking: MaskingPolicy | None) -> MaskingPolicy:
    if masking is None:
        # A policy passed in the flag's place would otherwise count as True, in silence.
        if isinstance(mask_sensitive_information, MaskingPolicy):
            return mask_sensitive_information
        return UNMASKED if mask_sensitive_information is False else MASKED
    if not isinstance(masking, MaskingPolicy):
        raise TypeError(f"masking must be a MaskingPolicy such as REDACTED, not {type(masking).__name__}")
    return masking


def is_catalogued(cls: type) -> bool:
    return cls.__module__.startswith(("eventbus.events.", "eventbus._core."))


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def own_fields(cls: type) -> tuple[Field, ...]:
    return tuple(field for field in fields_of(cls) if field.name not in _BASE_FIELDS)


@functools.lru_cache(maxsize=1024)
def _plan(cls: type) -> tuple[dict[str, str], tuple[Column, ...]]:
    class_keys = {"event_type": cls.__name__}
    if not is_catalogued(cls):
        class_keys["event_class"] = qualified_name(cls)
        class_keys["catalogue_class"] = next(base for base in cls.__mro__ if is_catalogued(base)).__name__
    return class_keys, columns_of(cls, own_fields(cls))


def _printable(text: Any) -> Any:
    return text if text is None or (text.isascii() and len(text) < 256) else UNMASKED.apply(text)


def to_tracing_info(event: Any, policy: MaskingPolicy) -> dict[str, Any]:
    class_keys, columns = _plan(event.__class__)
    writer = Writer(policy)
    span = event.span
    timestamp = event.timestamp
    info = {
        **class_keys,
        "event_id": _printable(event.event_id),
        "name": _printable(event.name) or class_keys["event_type"],
        "timestamp": timestamp if timestamp.bit_length() < 128 else UNMASKED.apply(timestamp),
        "trace_id": None,
        "span_id": None,
        "parent_span_id": None,
    }
    if writer.has_rules:
        info["name"] = writer.clear("name", info["name"])
    if span is not None:
        _add_span(info, span, writer)
    fill(info, columns, event, writer)
    # A rebuilt event remembers the class that it was written as, and the keys that no field took.
    if recorded := event.__dict__.get("_recorded"):
        for key, value in recorded.items():
            if key in CLASS_KEYS:
                info[key] = _printable(value)
            else:
                info[_printable(key)] = writer.content(key, value)
    return info


def _add_span(info: dict[str, Any], span: Any, writer: Writer) -> None:
    # A span's events all say the same about it, so the default policy's version is kept on the span.
    keys = span.__dict__.get("_masked_keys") if writer.policy is MASKED else None
    if keys is None:
        keys = {key: _printable(getattr(span, key)) for key in _ID_KEYS}
        fill(keys, tuple(column for column in _SPAN_COLUMNS if column.read(span)), span, writer)
        for name, value in span.metadata.items():
            key = "metadata." + writer.walker.key(name, "keep" if writer.policy.content == "keep" else "redact")
            while key in keys:  # two names may redact alike
                key += f"#{len(keys)}"
            keys[key] = MASK if writer.masks_all else writer.content(key, value)
        if writer.policy is MASKED:
            span.__dict__["_masked_keys"] = keys
    info.update(keys)
    for key in ("tags", "span.agent_path"):
        if type(keys.get(key)) is list:
            info[key] = keys[key].copy()


def adapt_override(override: Callable[..., Any]) -> Callable[..., Any]:
    """Teach a WayFlow-style `to_tracing_info(mask_sensitive_information)` to take `masking=`."""
    if "masking" in inspect.signature(override).parameters:
        return override

    def adapted(self: Any, mask_sensitive_information: bool = True, *, masking: MaskingPolicy | None = None) -> Any:
        policy = choose_policy(mask_sensitive_information, masking)
        info = to_tracing_info(self, policy)
        # The override knows only all or nothing, so any policy but "keep" gets its masked form.
        masks = policy.content != "keep"
        try:
            theirs = dict(override(self, mask_sensitive_information=masks))
        except Exception as error:
            # Fail closed: the override may have been there to hide something.
            envelope = {key: value for key, value in info.items() if key in RESERVED_KEYS}
            return envelope | {"tracing_error": f"to_tracing_info raised {type(error).__name__}"}
        ours, writer = to_tracing_info(self, MASKED if masks else UNMASKED), Writer(policy)
        for key in ours.keys() - theirs.keys() - RESERVED_KEYS - SPAN_KEYS.keys():
            info.pop(key, None)
        for key, value in theirs.items():
            name = writer.walker.key(key, None)
            safe = writer.clear(name, value) if masks else writer.content(name, value)
            if name not in ours or ours[name] != safe:
                info[name] = safe
        return info

    adapted.__doc__ = override.__doc__
    return adapted
