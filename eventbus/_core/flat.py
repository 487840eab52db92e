"""An event as a tracing dict: its envelope, its span and its own fields."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from eventbus._records.flatten import Column, Writer, columns_of, fill, masked_keys
from eventbus._records.masking.policy import MASK, MASKED, SHORT, UNMASKED, MaskingPolicy, check_masking, is_plain
from eventbus._records.record import Field, fields_of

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
_LIST_KEYS = ("span.agent_path", "tags")
_NO_SPAN = dict.fromkeys(_ID_KEYS), True


def choose_policy(mask_sensitive_information: bool, masking: MaskingPolicy | None) -> MaskingPolicy:
    if masking is None:
        # A policy passed in the flag's place would otherwise count as True, in silence.
        if isinstance(mask_sensitive_information, MaskingPolicy):
            return mask_sensitive_information
        return UNMASKED if mask_sensitive_information is False else MASKED
    return check_masking(masking)


def is_catalogued(cls: type) -> bool:
    return cls.__module__.startswith(("eventbus.events.", "eventbus._core."))


def catalogued_base(cls: type) -> type:
    return next(base for base in cls.__mro__ if is_catalogued(base))


def qualified_name(cls: type) -> str:
    # A spawned process imports the main module under another name.
    return f"{'__main__' if cls.__module__ == '__mp_main__' else cls.__module__}.{cls.__qualname__}"


def own_fields(cls: type) -> tuple[Field, ...]:
    return tuple(field for field in fields_of(cls) if field.name not in BASE_FIELDS)


class _Plan(NamedTuple):
    """What is fixed for a class."""

    class_keys: dict[str, str]
    columns: tuple[Column, ...]
    #: Its own keys under `MASKED`, if they are all content, as a chunk's is.
    all_masked: dict[str, str] | None


@functools.lru_cache(maxsize=1024)
def _plan(cls: type) -> _Plan:
    class_keys = {"event_type": cls.__name__}
    if not is_catalogued(cls):
        class_keys["event_class"] = qualified_name(cls)
        class_keys["catalogue_class"] = catalogued_base(cls).__name__
    columns = columns_of(cls, own_fields(cls))
    return _Plan(class_keys, columns, masked_keys(columns))


def to_tracing_info(event: Any, policy: MaskingPolicy) -> dict[str, Any]:
    class_keys, columns, all_masked = _plan(event.__class__)
    span, event_id, name, timestamp = event.span, event.event_id, event.name, event.timestamp
    span_keys, are_plain = _NO_SPAN if span is None else span._keys or keys_of_span(span)
    info = {**class_keys, "event_id": event_id, "name": name or class_keys["event_type"], "timestamp": timestamp}
    info.update(span_keys)
    for key in _LIST_KEYS:
        if key in info:
            info[key] = [*info[key]]
    # The envelope nearly always holds only short, plain text.
    are_plain = are_plain and event_id.isascii() and len(event_id) < SHORT and timestamp.bit_length() < 128
    are_plain = are_plain and (not name or is_plain(name))
    has_metadata, recorded = span is not None and span.metadata, event.__dict__.get("_recorded")
    if all_masked is not None and policy is MASKED and are_plain and not (has_metadata or recorded):
        info.update(all_masked)
        return info
    writer = Writer(policy, event._tool_names)
    if not (are_plain and writer.has_no_rules):
        for key, value in info.items():
            info[key] = writer.clear(key, value) if key == "name" or key in SPAN_KEYS else UNMASKED.apply(value)
    if has_metadata:
        add_metadata(info, span.metadata, writer)
    fill(info, columns, event, writer)
    # A rebuilt event remembers the class that it was written as, and the keys that no field took.
    if recorded:
        for key, value in recorded.items():
            info[UNMASKED.apply(key)] = UNMASKED.apply(value) if key in CLASS_KEYS else writer.content(key, value)
    return info


def keys_of_span(span: Any) -> tuple[dict[str, Any], bool]:
    """The span's keys, less the empty ones to keep recordings small, and whether they can be written as they are."""
    keys = {"trace_id": span.trace_id, "span_id": span.span_id, "parent_span_id": span.parent_span_id}
    for key, name in SPAN_KEYS.items():
        if value := getattr(span, name):
            keys[key] = value
    ids = span.trace_id + span.span_id + (span.parent_span_id or "")
    names = span.name, span.conversation_id or "", *span.agent_path, *span.tags
    span.__dict__["_keys"] = found = keys, ids.isascii() and len(ids) < SHORT and all(map(is_plain, names))
    return found


def add_metadata(info: dict[str, Any], metadata: Mapping[Any, Any], writer: Writer) -> None:
    for name, value in metadata.items():
        key = "metadata." + writer.key(name)
        ruled_as = f"metadata.{name}" if type(name) is str else key
        while key in info:  # two names may redact alike
            key += f"#{len(info)}"
        info[key] = MASK if writer.masks_all else writer.content(ruled_as, value)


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
            is_withheld = type(shown := unmasked.get(key, MASK)) is str and shown == MASK
            if name not in ours or ours[name] != safe or (unmasked is not theirs and is_withheld):
                info[name] = safe
        return info

    adapted.__doc__ = override.__doc__
    return adapted
