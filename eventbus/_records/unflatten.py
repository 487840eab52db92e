"""The way back from flat tracing keys to field values. Runs no constructor of a user's class."""

import typing
from typing import Any

from eventbus._masking.exceptions import RecordedError
from eventbus._masking.marker import MASK, WITHHELD
from eventbus._records.annotations import Hint, read_hint
from eventbus._records.flatten import EXCEPTION_PARTS, holds_exception
from eventbus._records.layout import Field, fields_of

_ABSENT: Any = object()


def assemble(cls: Any, values: dict[str, Any]) -> Any:
    record = object.__new__(cls)
    for field in fields_of(cls):
        if field.name in values:
            object.__setattr__(record, field.name, values[field.name])
        elif field.default:
            object.__setattr__(record, field.name, field.default())
        else:
            raise ValueError(f"the tracing dict lacks {field.key!r}, which {cls.__name__} needs")
    return record


def take_fields(
    fields: tuple[Field, ...], keys: dict[str, Any], prefix: str, renamed: dict[str, str]
) -> dict[str, Any]:
    """Remove these fields' keys from `keys`, and return their values by field name."""
    values = {}
    for field in fields:
        key = prefix + field.key
        value = keys.pop(renamed.get(key, key), _ABSENT)
        if holds_exception(field) and f"{key}.type" in keys:
            value = _take_exception(keys, key)
        elif field.payload and (value is _ABSENT or field.payload._traced_whole):
            value = _take_payload(field, keys, key, value, renamed)
        elif value is not _ABSENT:
            value = _revive(field, value)
        if value is not _ABSENT:
            values[field.name] = value
        elif field.hint.optional and (not field.default or (field.payload and not prefix)):
            values[field.name] = None
    return values


def _take_payload(field: Field, keys: dict[str, Any], key: str, whole: Any, renamed: dict[str, str]) -> Any:
    payload = field.payload
    values = take_fields(fields_of(payload), keys, f"{key}.", renamed)
    if whole is not _ABSENT:
        return assemble(payload, _from_nested(payload, whole)._values() | values)
    return assemble(payload, values) if values else _ABSENT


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
    if type(value) is field.hint.type and value != MASK:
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
        return _from_nested(hint.type, value)
    arguments = typing.get_args(hint.type)
    if isinstance(value, list) and arguments and hasattr((item := read_hint(arguments[0])).type, "_coerce"):
        return [_with_payloads(item, element) for element in value]
    return value


def _from_nested(payload: Any, value: Any) -> Any:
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
