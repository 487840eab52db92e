"""An event as a tracing dict: its envelope, its span and its own fields."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from eventbus._masking.marker import MASK
from eventbus._masking.policy import MASKED, UNMASKED, MaskingPolicy, check_masking
from eventbus._records.flatten import SHORT, Column, Writer, columns_of, fill
from eventbus._records.layout import Field, fields_of

BASE_FIELDS = ("name", "event_id", "timestamp", "span")
CLASS_KEYS = ("event_type", "event_class", "catalogue_class")
_ID_KEYS = ("trace_id", "span_id", "parent_span_id")
RESERVED_KEYS = frozenset({*BASE_FIELDS, *CLASS_KEYS, *_ID_KEYS, "tags", "metadata", "format_version"})

SPAN_KEYS = {
    "span.name": "name",
    "span.conversation_id": "conversation_id",
    "span.agent_path": "agent_path",
    "tags": "tags",
}


def choose_policy(mask_sensitive_information: bool, masking: MaskingPolicy | None) -> MaskingPolicy:
    if masking is None:
        # A policy passed in the flag's place would otherwise count as True, in silence.
        if isinstance(mask_sensitive_information, MaskingPolicy):
            return mask_sensitive_information
        return UNMASKED if mask_sensitive_information is False else MASKED
    return check_masking(masking)


def is_catalogued(cls: type) -> bool:
    return cls.__module__.startswith(("eventbus.events.", "eventbus._core."))


def qualified_name(cls: type) -> str:
    # A spawned process imports the main module under another name.
    return f"{'__main__' if cls.__module__ == '__mp_main__' else cls.__module__}.{cls.__qualname__}"


def own_fields(cls: type) -> tuple[Field, ...]:
    return tuple(field for field in fields_of(cls) if field.name not in BASE_FIELDS)


@functools.lru_cache(maxsize=1024)
def _plan(cls: type) -> tuple[dict[str, str], tuple[Column, ...]]:
    class_keys = {"event_type": cls.__name__}
    if not is_catalogued(cls):
        class_keys["event_class"] = qualified_name(cls)
        class_keys["catalogue_class"] = next(base for base in cls.__mro__ if is_catalogued(base)).__name__
    return class_keys, columns_of(cls, own_fields(cls))


def to_tracing_info(event: Any, policy: MaskingPolicy) -> dict[str, Any]:
    class_keys, columns = _plan(event.__class__)
    writer = Writer(policy)
    info: dict[str, Any] = class_keys.copy()
    info["event_id"] = event_id = event.event_id
    info["name"] = name = event.name or class_keys["event_type"]
    info["timestamp"] = timestamp = event.timestamp
    span = event.span
    if span is None:
        info["trace_id"] = info["span_id"] = info["parent_span_id"] = None
        texts = event_id + name
    else:
        texts = event_id + name + _add_span(info, span)
    # One check for the whole envelope, which nearly always holds only short, plain text.
    if not (writer.has_no_rules and texts.isascii() and len(texts) < SHORT and timestamp.bit_length() < 128):
        for key, value in info.items():
            info[key] = writer.clear(key, value) if key == "name" or key in SPAN_KEYS else UNMASKED.apply(value)
    if span is not None and span.metadata:
        _add_metadata(info, span.metadata, writer)
    fill(info, columns, event, writer)
    # A rebuilt event remembers the class that it was written as, and the keys that no field took.
    if recorded := event.__dict__.get("_recorded"):
        for key, value in recorded.items():
            info[UNMASKED.apply(key)] = UNMASKED.apply(value) if key in CLASS_KEYS else writer.content(key, value)
    return info


def _add_span(info: dict[str, Any], span: Any) -> str:
    """Add the span's keys, leaving out the empty ones to keep recordings small. Returns all their text."""
    info["trace_id"] = trace_id = span.trace_id
    info["span_id"] = span_id = span.span_id
    info["parent_span_id"] = parent_span_id = span.parent_span_id
    if name := span.name:
        info["span.name"] = name
    if conversation_id := span.conversation_id:
        info["span.conversation_id"] = conversation_id
    if agent_path := span.agent_path:
        info["span.agent_path"] = list(agent_path)
    if tags := span.tags:
        info["tags"] = list(tags)
    return "".join((trace_id, span_id, parent_span_id or "", name, conversation_id or "", *agent_path, *tags))


def _add_metadata(info: dict[str, Any], metadata: dict[Any, Any], writer: Writer) -> None:
    for name, value in metadata.items():
        key = "metadata." + writer.key(name)
        ruled_as = f"metadata.{name}" if type(name) is str else key
        while key in info:  # two names may redact alike
            key += f"#{len(info)}"
        info[key] = MASK if writer.masks_all else writer.content(ruled_as, value)


def _is_mask(value: object) -> bool:
    return type(value) is str and value == MASK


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
            # What it withholds even when asked for everything stays withheld under any policy.
            unmasked = override(self, mask_sensitive_information=False) if masks and policy is not MASKED else theirs
        except Exception as error:
            # Fail closed: the override may have been there to hide something.
            envelope = {key: value for key, value in info.items() if key in RESERVED_KEYS}
            return envelope | {"tracing_error": f"to_tracing_info raised {type(error).__name__}"}
        ours, writer = to_tracing_info(self, MASKED if masks else UNMASKED), Writer(policy)
        for key in ours.keys() - theirs.keys() - RESERVED_KEYS - SPAN_KEYS.keys():
            info.pop(key, None)
        for key, value in theirs.items():
            name = str(UNMASKED.apply(key))
            safe = writer.clear(name, value) if masks else writer.content(name, value)
            if name not in ours or ours[name] != safe or (_is_mask(unmasked.get(key, MASK)) and unmasked is not theirs):
                info[name] = safe
        return info

    adapted.__doc__ = override.__doc__
    return adapted
