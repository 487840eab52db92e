"""Derives each bundled field's check and shorthand from its annotation."""

import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal

from eventbus._records.annotations import Convert, Hint, copy_container, read_hint
from eventbus._records.masking.values import Withheld

Converter = Callable[[Any], Any]


def converter_for(label: str, hint: Hint) -> Converter | None:
    """Return a converter whose errors name the field, or None if the field takes anything."""
    convert = _conversion(hint)
    if convert is None or convert is copy_container:  # neither can fail
        return convert

    def convert_field(value: Any) -> Any:
        try:
            return None if value is None and hint.optional else convert(value)
        except (TypeError, ValueError) as error:
            raise (ValueError if isinstance(error, ValueError) else TypeError)(f"{label}: {error}") from None

    return convert_field


def _conversion(hint: Hint) -> Converter | None:
    if custom := hint.mark(Convert):
        return custom.function
    kind = typing.get_origin(hint.type) or hint.type
    arguments = typing.get_args(hint.type)
    if kind is Any:
        return None
    if kind is Literal:
        return lambda value: _one_of(arguments, value)
    if kind is Mapping:
        return copy_mapping
    if kind is tuple:
        convert_item = _conversion(read_hint(arguments[0]))
        return lambda value: copy_sequence(value, convert_item)
    if hasattr(kind, "_coerce"):
        return typing.cast(Converter, kind._coerce)
    return lambda value: _instance_of(kind, value)


def wrong_type(expected: str, value: object) -> TypeError:
    # Only the type is shown: the value may be a secret.
    return TypeError(f"expected {expected}, got {type(value).__name__}")


def _instance_of(kind: type, value: object) -> object:
    accepted = (int, float) if kind is float else kind
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise wrong_type(kind.__name__, value)
    return value


def _one_of(choices: tuple[object, ...], value: object) -> object:
    if value not in choices:
        raise ValueError(f"expected one of {', '.join(map(repr, choices))}")
    return value


def copy_mapping(value: object) -> object:
    if type(value) is dict or isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Withheld):
        return value
    raise wrong_type("a mapping", value)


def copy_sequence(value: object, convert_item: Converter | None) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(convert_item, value) if convert_item else value)
    if isinstance(value, Withheld):
        return value
    raise wrong_type("a list", value)
