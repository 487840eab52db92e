"""The one serializer: a record's fields as flat, dotted tracing keys."""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from eventbus._masking import exceptions
from eventbus._masking.marker import MASK
from eventbus._masking.policy import MaskingPolicy
from eventbus._masking.values import Walker, exception_text
from eventbus._records.layout import Field, fields_of


class Column(NamedTuple):
    key: str
    read: Callable[[Any], Any]
    public: bool
    sparse: bool = False
    fragment: bool = False
    # For an optional payload or exception: the columns to fill from it when it is there.
    parts: "tuple[Column, ...] | None" = None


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
    return tuple(_columns(fields, "", "", owner._tracing_keys, public_only=False))


def _columns(
    fields: tuple[Field, ...], prefix: str, path: str, renamed: dict[str, str], *, public_only: bool
) -> Iterator[Column]:
    for field in fields:
        key, read = prefix + field.key, attrgetter(path + field.name)
        payload = field.payload
        if holds_exception(field):
            parts = (
                Column(f"{key}.{name}", get, clear or field.public) for name, (get, clear) in EXCEPTION_PARTS.items()
            )
            yield Column(key, read, False, parts=tuple(parts))
        elif payload is None or (field.public and field.hint.optional and not payload._always_flat):
            if field.public or not public_only:
                sparse = field.sparse and key not in renamed
                yield Column(renamed.get(key, key), read, field.public, sparse, field.fragment)
        elif field.public or not public_only:
            if payload._traced_whole:
                yield Column(key, read, False, field.hint.optional)
            # A user's field is not checked, so like an optional one it may hold something else.
            guarded = field.hint.optional or field.converter is None
            inner_path = "" if guarded else f"{path}{field.name}."
            inner = _columns(fields_of(payload), f"{key}.", inner_path, renamed, public_only=payload._traced_whole)
            if guarded:
                yield Column(key, read, False, parts=tuple(inner))
            else:
                yield from inner


def fill(info: dict[str, Any], columns: tuple[Column, ...], source: object, writer: "Writer") -> None:
    """Add the source's keys to `info`. Under `MASKED`, content is never even read."""
    masks_all, has_rules = writer.masks_all, writer.has_rules
    for key, read, public, sparse, fragment, parts in columns:
        if masks_all and not (public or sparse or parts):
            info[key] = MASK
            continue
        try:
            value = read(source)
        except Exception as error:
            info[key] = f"[UNREADABLE: {type(error).__name__}]"
            continue
        if value is None and (sparse or parts is not None):
            continue
        if parts is not None:
            if isinstance(value, BaseException) or hasattr(value, "_coerce"):
                fill(info, parts, value, writer)
            else:
                info[key] = writer.content(key, value)
        elif not public:
            info[key] = writer.content(key, value, fragment=fragment)
        elif not has_rules and (
            (value.isascii() and len(value) < 256)
            if type(value) is str
            else (value is None or type(value) is bool or (type(value) is int and value.bit_length() < 128))
        ):
            info[key] = value
        else:
            info[key] = writer.clear(key, value)


class Writer:
    """Applies a policy to the values of one event."""

    __slots__ = ("_clear_walker", "_walker", "has_rules", "masks_all", "policy")

    def __init__(self, policy: MaskingPolicy) -> None:
        self.policy = policy
        self.has_rules = bool(policy._by_key)
        self.masks_all = policy._content == "mask" and not self.has_rules
        self._walker: Walker | None = None
        self._clear_walker: Walker | None = None

    @property
    def walker(self) -> Walker:
        if self._walker is None:
            self._walker = Walker(self.policy)
        return self._walker

    def clear(self, key: str, value: object) -> Any:
        # An allowance of their own, so that long content cannot crowd out names and counts.
        if self._clear_walker is None:
            self._clear_walker = Walker(self.policy)
        # No parent key's rule applies: hiding "completion" must not hide its token counts.
        return self._clear_walker.entry(key, value, None)

    def content(self, key: str, value: object, *, fragment: bool = False) -> Any:
        rule = self.policy._rule_for(key)
        treatment = rule or self.policy._content
        redactor = None if treatment == "mask" else self.policy._redactor(treatment)
        if fragment and redactor and rule != "keep":
            return MASK
        if redactor and rule != "keep" and redactor.names.is_secret(key.rpartition(".")[2]):
            from eventbus._masking.redactor import hide

            return hide(value)
        return self.walker.entry(key, value, treatment)
