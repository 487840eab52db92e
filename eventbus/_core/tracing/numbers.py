"""Finds the counts, costs and durations in a tracing dict that no real event can have, and makes them unknown.

The annotations of the bundled classes say which keys hold numbers, so a new field needs no entry here.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from eventbus._core.tracing.flat import own_fields
from eventbus._masking.marker import MASK
from eventbus._records.layout import Field, fields_of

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
            yield Number(key, _is_nothing if field.public else _is_no_dict, None, inside)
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


def _is_nothing(value: object) -> bool:
    return value is None


def _is_no_dict(value: object) -> bool:
    return type(value) is not dict
