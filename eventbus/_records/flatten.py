"""The one serializer: a record's fields as flat, dotted tracing keys, and the way back."""

import functools
import typing
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

from eventbus._records.annotations import TOOL_NAME, Hint, read_hint
from eventbus._records.masking import exceptions
from eventbus._records.masking.exceptions import RecordedError
from eventbus._records.masking.policy import MASK, SHORT, WITHHELD, MaskingPolicy, Walker, exception_text, is_plain
from eventbus._records.record import EMPTY, Field, fields_of, new_object, set_dict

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


_ABSENT: Any = object()

# How to read one field: its name and key, the type that needs no reviving, its value if the key is missing, the
# function that gathers it from several keys if it has them, and the field. Plain tuples, because they unpack fastest.
Step = tuple[str, str, Any, Any, Callable[[dict[str, Any], Any], Any] | None, Field]


@functools.lru_cache(maxsize=1024)
def _assembly(cls: Any) -> tuple[tuple[Field, ...], bool]:
    """The fields whose default the class itself does not hold, and whether any field is a slot or a property."""
    held = [(field, getattr(cls, field.name, _ABSENT)) for field in fields_of(cls)]
    is_ours = cls.__module__.startswith("eventbus.")  # a user's subclass may have changed a default
    constant = {field.name for field, value in held if value is not _ABSENT and not hasattr(type(value), "__get__")}
    needed = tuple(field for field, _ in held if not (is_ours and field.default and field.name in constant))
    return needed, any(hasattr(type(value), "__set__") for _, value in held)


def assemble(cls: Any, values: dict[str, Any]) -> Any:
    """Runs no constructor of a user's class. `values` is used up."""
    needed, has_slots = _assembly(cls)
    for field in needed:
        if field.name not in values:
            if not field.default:
                raise ValueError(f"the tracing dict lacks {field.key!r}, which {cls.__name__} needs")
            values[field.name] = field.default()
    record = new_object(cls)
    if has_slots:
        for name, value in values.items():
            object.__setattr__(record, name, value)
    else:
        set_dict(record, values)
    return record


def steps_for(fields: tuple[Field, ...], prefix: str, renamed: dict[str, str]) -> tuple[Step, ...]:
    steps = []
    for field in fields:
        key = prefix + field.key
        gather = _payload_gatherer(field, key, renamed) if field.payload else None
        if holds_exception(field):
            gather = functools.partial(_take_exception, field, key)
        is_none = field.hint.optional and (not field.default or (field.payload and not prefix))
        steps.append((field.name, renamed.get(key, key), field.hint.type, None if is_none else _ABSENT, gather, field))
    return tuple(steps)


def take_fields(steps: tuple[Step, ...], keys: dict[str, Any]) -> dict[str, Any]:
    """Remove these fields' keys from `keys`, and return their values by field name."""
    values = {}
    for name, key, plain_type, if_missing, gather, field in steps:
        value = keys.pop(key, _ABSENT)
        if gather:
            value = gather(keys, value)
        elif value is _ABSENT:
            pass
        elif value == MASK:
            value = _revive(field, value) if field.public else WITHHELD
        elif type(value) is not plain_type and (value is not None or not field.hint.optional):
            value = _revive(field, value)
        if value is not _ABSENT or (value := if_missing) is None:
            values[name] = value
    return values


def _payload_gatherer(field: Field, key: str, renamed: dict[str, str]) -> Callable[[dict[str, Any], Any], Any]:
    payload = field.payload
    fields = fields_of(payload)
    steps = steps_for(fields, f"{key}.", renamed)
    # Beside a value that is traced whole stand only its public fields.
    public_steps = tuple(step for step, each in zip(steps, fields, strict=True) if each.public)
    withheld = _withheld(payload)._values() if payload._traced_whole else {}

    def gather(keys: dict[str, Any], whole: Any) -> Any:
        if whole is _ABSENT:
            return assemble(payload, values) if (values := take_fields(steps, keys)) else _ABSENT
        if not payload._traced_whole:
            return _revive(field, whole)
        inner = withheld if whole == MASK else from_nested(payload, whole)._values()
        return assemble(payload, inner | take_fields(public_steps, keys))

    return gather


def _take_exception(field: Field, key: str, keys: dict[str, Any], whole: Any) -> Any:
    if f"{key}.type" not in keys:
        return whole if whole is _ABSENT else _revive(field, whole)
    parts = {name: keys.pop(f"{key}.{name}", None) for name in EXCEPTION_PARTS}
    frames, status = parts["frames"], parts["status_code"]
    return RecordedError(
        str(parts["type"]),
        _marked(str(parts["message"] or "")),
        _marked(str(parts["traceback"] or "")),
        [frame for frame in frames if isinstance(frame, dict)] if isinstance(frames, list) else [],
        status if isinstance(status, int) else None,
        parts["is_timeout"] is True,
    )


def _marked(value: Any) -> Any:
    return WITHHELD if type(value) is str and value == MASK else value


def _revive(field: Field, value: Any) -> Any:
    if (type(value) is field.hint.type and value != MASK) or (value is None and field.hint.optional):
        return value
    value = _marked(value)
    if value is WITHHELD and not field.public:
        return _withheld(field.payload) if field.payload and field.payload._traced_whole else value
    try:
        value = _with_payloads(field.hint, value)
        return field.converter(value) if field.converter else value
    except (TypeError, ValueError) as error:
        if value is WITHHELD or "[TRUNCATED: " in str(value):
            # A hidden count is unknown. Cut content is there, but no longer has its shape.
            is_count = field.public and field.default and not isinstance(field.default(), str)
            return _ABSENT if is_count else WITHHELD
        raise ValueError(f"the tracing dict has a bad value: {error}") from None


def _with_payloads(hint: Hint, value: Any) -> Any:
    if isinstance(value, dict) and hasattr(hint.type, "_coerce"):
        return from_nested(hint.type, value)
    arguments = typing.get_args(hint.type) if isinstance(value, list) else ()
    if arguments and hasattr((item := read_hint(arguments[0])).type, "_coerce"):
        return [_with_payloads(item, element) for element in value]
    return value


def from_nested(payload: Any, value: Any) -> Any:
    if not isinstance(value, dict):
        if isinstance(value, str) and value != MASK and not value.startswith("["):  # not a marker
            return payload._coerce(value)
        return _withheld(payload)
    present = [field for field in fields_of(payload) if field.key in value]
    revived = {field.name: _revive(field, value[field.key]) for field in present}
    return assemble(payload, {name: part for name, part in revived.items() if part is not _ABSENT})


def _withheld(payload: Any) -> Any:
    """A payload that was masked whole. Its lists are markers too, as an empty one would be made up."""
    record = part = payload._coerce(WITHHELD)
    while part is not WITHHELD:
        first, *rest = fields_of(type(part))
        lists = [field for field in rest if typing.get_origin(field.hint.type) is tuple and not field.public]
        vars(part).update({field.name: WITHHELD for field in lists})
        part = getattr(part, first.name)
    return record
