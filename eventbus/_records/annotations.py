"""What a field's annotation says: its marks, and for a bundled field its check and its shorthand."""

import builtins
import inspect
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from eventbus._records.masking.policy import Withheld

_Held = TypeVar("_Held")

PUBLIC = "public"
SPARSE = "left out of tracing dicts when None or EMPTY"
FRAGMENT = "may hold part of a secret, which redaction cannot recognise"
TOOL_NAME = "a model may have made it up, so it is content unless its event holds a tool of that name"

Public: TypeAlias = Annotated[_Held, PUBLIC]


class Key(NamedTuple):
    """The field's tracing key, where that is not its name."""

    name: str


class Convert(NamedTuple):
    """Replaces the conversion that the field's type implies."""

    function: Callable[[Any], Any]


def copy_container(value: Any) -> object:
    # By type(), because isinstance() raises for a dead proxy and wakes a lazy one.
    kind = type(value)
    return dict(value) if issubclass(kind, dict) else list(value) if issubclass(kind, list) else value


# Anything. A dict or list is copied one level deep, so that later changes do not rewrite the past.
Copied: TypeAlias = Annotated[Any, Convert(copy_container)]

if TYPE_CHECKING:

    class Accepts(Generic[_Held]):
        """Tells a type checker that the constructor also takes shorthands for what the attribute holds.

        They are `Any` because mypy gives a frozen subclass's inherited attributes the constructor's type.
        """

        def __get__(self, instance: object, owner: object) -> _Held: ...
        def __set__(self, instance: object, value: _Held | Any) -> None: ...

else:

    class Accepts:
        def __class_getitem__(cls, held):
            return held


class Hint(NamedTuple):
    type: Any
    optional: bool
    marks: tuple[object, ...]

    def mark(self, kind: "builtins.type[_Held]") -> _Held | None:
        return next((mark for mark in self.marks if isinstance(mark, kind)), None)


def read_hint(annotation: Any) -> Hint:
    """Split an annotation into its type, whether it allows None, and its marks."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        inner = read_hint(arguments[0])
        return inner._replace(marks=inner.marks + arguments[1:])
    if origin in (typing.Union, types.UnionType) and len(arguments) == 2 and type(None) in arguments:
        return read_hint(arguments[arguments[0] is type(None)])._replace(optional=True)
    return Hint(annotation, False, ())


def own_annotations(cls: type) -> dict[str, Any]:
    """The class's own instance annotations, each resolved if it can be and `Any` if not."""
    if sys.version_info >= (3, 14):
        import annotationlib

        written = annotationlib.get_annotations(cls, format=annotationlib.Format.FORWARDREF)
    else:
        written = inspect.get_annotations(cls)
    return {name: _resolve(cls, hint) for name, hint in written.items() if not _is_pseudo_field(hint)}


def _is_pseudo_field(annotation: object) -> bool:
    if isinstance(annotation, str):
        name = annotation.partition("[")[0].rpartition(".")[2]
        return name in ("ClassVar", "InitVar", "KW_ONLY")
    is_class_variable = (typing.get_origin(annotation) or annotation) is typing.ClassVar
    return is_class_variable or type(annotation).__module__ == "dataclasses"


def _resolve(cls: type, annotation: object) -> Any:
    if not isinstance(annotation, str):
        return annotation
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    holder = types.SimpleNamespace(__annotations__={"field": annotation})
    try:
        return typing.get_type_hints(holder, module, include_extras=True)["field"]
    except Exception:  # a name that exists only for the type checker, or only inside a function
        return Any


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


def _instance_of(kind: type, value: object, expected: str = "") -> object:
    accepted = (int, float) if kind is float else kind
    if not isinstance(value, accepted) or (isinstance(value, bool) and kind is not bool):
        raise wrong_type(expected or kind.__name__, value)
    return value


def _one_of(choices: tuple[object, ...], value: object) -> object:
    if value not in choices:
        raise ValueError(f"expected one of {', '.join(map(repr, choices))}")
    return value


def copy_mapping(value: object) -> object:
    return dict(value) if isinstance(value, dict | Mapping) else _instance_of(Withheld, value, "a mapping")


def copy_sequence(value: object, convert_item: Converter | None) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(convert_item, value) if convert_item and value else value)
    return _instance_of(Withheld, value, "a list")
