"""The way back from flat tracing keys to field values. Runs no constructor of a user's class."""

import functools
import typing
from collections.abc import Callable
from typing import Any

from eventbus._records.annotations import Hint, read_hint
from eventbus._records.flatten import EXCEPTION_PARTS, holds_exception
from eventbus._records.layout import Field, fields_of
from eventbus._records.masking.exceptions import RecordedError
from eventbus._records.masking.values import MASK, WITHHELD
from eventbus._records.record import Record

_ABSENT: Any = object()
_new, _set_dict = object.__new__, vars(Record)["__dict__"].__set__

# How to read one field: its name and key, the type that needs no reviving, its value if the key is missing, the
# function that gathers it from several keys if it has them, and the field. Plain tuples, because they unpack fastest.
Step = tuple[str, str, Any, Any, Callable[[dict[str, Any], Any], Any] | None, Field]


@functools.lru_cache(maxsize=1024)
def _assembly(cls: Any) -> tuple[tuple[Field, ...], bool]:
    """The fields whose default the class itself does not hold, and whether any field is a slot or a property."""
    held = [(field, getattr(cls, field.name, _ABSENT)) for field in fields_of(cls)]
    is_ours = cls.__module__.startswith("eventbus.")  # a user's subclass may have changed a default
    needed = tuple(field for field, value in held if not (is_ours and field.default and _is_constant(value)))
    return needed, any(hasattr(type(value), "__set__") for _, value in held)


def _is_constant(attribute: Any) -> bool:
    return attribute is not _ABSENT and not hasattr(type(attribute), "__get__")


def assemble(cls: Any, values: dict[str, Any]) -> Any:
    """`values` is used up."""
    needed, has_slots = _assembly(cls)
    for field in needed:
        if field.name not in values:
            if not field.default:
                raise ValueError(f"the tracing dict lacks {field.key!r}, which {cls.__name__} needs")
            values[field.name] = field.default()
    record = _new(cls)
    if has_slots:
        for name, value in values.items():
            object.__setattr__(record, name, value)
    else:
        _set_dict(record, values)
    return record


def steps_for(fields: tuple[Field, ...], prefix: str, renamed: dict[str, str]) -> tuple[Step, ...]:
    return tuple(_step(field, prefix, renamed) for field in fields)


def _step(field: Field, prefix: str, renamed: dict[str, str]) -> Step:
    key, gather = prefix + field.key, None
    if holds_exception(field):
        gather = _exception_gatherer(field, key)
    elif field.payload:
        gather = _payload_gatherer(field, key, renamed)
    is_none = field.hint.optional and (not field.default or (field.payload and not prefix))
    return field.name, renamed.get(key, key), field.hint.type, None if is_none else _ABSENT, gather, field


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


def _exception_gatherer(field: Field, key: str) -> Callable[[dict[str, Any], Any], Any]:
    type_key = f"{key}.type"

    def gather(keys: dict[str, Any], whole: Any) -> Any:
        if type_key in keys:
            return _take_exception(keys, key)
        return whole if whole is _ABSENT else _revive(field, whole)

    return gather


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


def _take_exception(keys: dict[str, Any], key: str) -> RecordedError:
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
    if not isinstance(value, list):
        return value
    arguments = typing.get_args(hint.type)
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
