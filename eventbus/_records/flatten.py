"""The one serializer: a record's fields as flat, dotted tracing keys."""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

from eventbus._records.annotations import TOOL_NAME
from eventbus._records.layout import EMPTY, Field, fields_of
from eventbus._records.masking import exceptions
from eventbus._records.masking.policy import MaskingPolicy
from eventbus._records.masking.rules import SHORT, is_plain
from eventbus._records.masking.values import MASK, Walker, exception_text

AS_PUBLIC, AS_CONTENT, AS_FRAGMENT, AS_GROUP, AS_TOOL_NAME = range(5)
# The key, how to read its value, its kind, whether None leaves it out, and a group's columns.
# A group is an optional payload or an exception. Plain tuples, because they unpack fastest.
Column = tuple[str, Callable[[Any], Any], int, bool, Any]

_FEW_ROWS = 32

EXCEPTION_PARTS: dict[str, tuple[Callable[[BaseException], object], bool]] = {
    "type": (exceptions.type_name, True),
    "message": (exception_text, False),
    "traceback": (exceptions.traceback_text, False),
    "status_code": (exceptions.status_code, True),
    "is_timeout": (exceptions.is_timeout, True),
    "frames": (exceptions.frames, True),
}


def holds_exception(field: Field) -> bool:
    return isinstance(field.hint.type, type) and issubclass(field.hint.type, BaseException)


def columns_of(owner: Any, fields: tuple[Field, ...]) -> tuple[Column, ...]:
    return tuple(_columns(fields, "", "", owner._tracing_keys))


def _columns(fields: tuple[Field, ...], prefix: str, path: str, renamed: dict[str, str]) -> Iterator[Column]:
    for field in fields:
        key, read, payload = prefix + field.key, attrgetter(path + field.name), field.payload
        if holds_exception(field):
            parts = tuple(
                (f"{key}.{name}", read_part, AS_PUBLIC if is_public or field.public else AS_CONTENT, False, None)
                for name, (read_part, is_public) in EXCEPTION_PARTS.items()
            )
            yield key, read, AS_GROUP, True, parts
        elif TOOL_NAME in field.hint.marks:
            yield key, read, AS_TOOL_NAME, True, None
        elif payload is None or (field.public and field.hint.optional and not payload._always_flat):
            kind = AS_PUBLIC if field.public else AS_FRAGMENT if field.fragment else AS_CONTENT
            yield renamed.get(key, key), read, kind, field.sparse and key not in renamed, None
        else:
            inner = fields_of(payload)
            if payload._traced_whole:
                yield key, read, AS_CONTENT, field.hint.optional, None
                inner = tuple(each for each in inner if each.public)
            # A user's field is not checked, so like an optional one it may hold something else.
            if field.hint.optional or field.converter is None:
                yield key, read, AS_GROUP, True, tuple(_columns(inner, f"{key}.", "", renamed))
            else:
                yield from _columns(inner, f"{key}.", f"{path}{field.name}.", renamed)


def masked_keys(columns: tuple[Column, ...]) -> dict[str, str] | None:
    """What `fill` adds under `MASKED`, if that does not depend on the source."""
    is_fixed = all(kind != AS_PUBLIC and not sparse for _, _, kind, sparse, _ in columns)
    return {column[0]: MASK for column in columns} if is_fixed else None


def fill(info: dict[str, Any], columns: tuple[Column, ...], source: object, writer: "Writer") -> None:
    """Add the source's keys to `info`. Under `MASKED`, content is never looked into."""
    masks_all, has_no_rules = writer.masks_all, writer.has_no_rules
    for key, read, kind, sparse, parts in columns:
        if masks_all and kind and not sparse:
            info[key] = MASK
            continue
        try:
            value = read(source)
        except Exception as error:
            info[key] = f"[UNREADABLE: {type(error).__name__}]"
            continue
        if sparse and (value is None or value is EMPTY):
            continue
        if not kind or (kind == AS_TOOL_NAME and value in writer.tool_names()):
            is_as_it_is = has_no_rules and (
                is_plain(value)
                if (cls := type(value)) is str
                else (value is None or cls is bool or (cls is int and value.bit_length() < 128))
            )
            info[key] = value if is_as_it_is else writer.clear(key, value)
        elif kind == AS_GROUP and (issubclass(type(value), BaseException) or hasattr(type(value), "_coerce")):
            fill(info, parts, value, writer)
        else:
            info[key] = MASK if masks_all else writer.content(key, value, fragment=kind == AS_FRAGMENT)


def _is_plain_row(row: object) -> bool:
    """A name and two counts, as every request has in `new_parts`. Walking those was much of the cost of its keys."""
    if type(row) is not tuple or len(row) != 3:
        return False
    name, size, count = row
    return type(size) is type(count) is int and (size | count) >> 64 == 0 and type(name) is str and is_plain(name)


class Writer:
    """Applies a policy to the values of one event."""

    __slots__ = ("_clear_walker", "_walker", "has_no_rules", "masks_all", "policy", "tool_names")

    def __init__(self, policy: MaskingPolicy, tool_names: Callable[[], list[str]] = list) -> None:
        self.policy = policy
        self.tool_names = tool_names
        self.has_no_rules = policy._keeps_plain
        self.masks_all = self.has_no_rules and policy._content == "mask"
        self._walker: Walker | None = None
        self._clear_walker: Walker | None = None

    def key(self, name: object) -> str:
        """A name that the application chose, as part of a tracing key."""
        return self._for_clear_values().key(name, "keep" if self.policy._content == "keep" else "redact")

    def clear(self, key: str, value: object) -> Any:
        if self.has_no_rules and type(value) is tuple and len(value) < _FEW_ROWS and all(map(_is_plain_row, value)):
            return list(map(list, value))
        # No parent key's rule applies: hiding "completion" must not hide its token counts.
        return self._for_clear_values().entry(key, value, None)

    def _for_clear_values(self) -> Walker:
        # An allowance of their own, so that long content cannot crowd out names and counts.
        if self._clear_walker is None:
            self._clear_walker = Walker(self.policy, SHORT, self.tool_names())
        return self._clear_walker

    def content(self, key: str, value: object, *, fragment: bool = False) -> Any:
        rule = None if self.has_no_rules else self.policy._rule_for(key)
        treatment = rule or self.policy._content
        if fragment and rule != "keep" and treatment != "mask" and self.policy._redactor(treatment):
            return MASK
        if self._walker is None:
            self._walker = Walker(self.policy)
        return self._walker.entry(key, value, treatment, key.removeprefix("metadata."))
